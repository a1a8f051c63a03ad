//! Chooses between a bulk method and frames, by what each has just achieved.
//!
//! Which is faster depends on whether the two cores share a cache, which changes as the scheduler
//! or a hypervisor moves them. So each size class runs its better route, and now and then tries
//! the other.

use std::time::Duration;

use ucr_transports::bulk::MOST_SHARED;

/// How a large payload travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    /// Straight from the sender's memory.
    #[default]
    Direct,
    /// In frames on the message lane.
    Frames,
}

/// A block of messages is timed as one, and holds about this much.
const BLOCK_BYTES: usize = 2 << 20;
/// A trial has two blocks, since the first finds the caches as the other route left them.
const TRIAL_BLOCKS: usize = 2;
/// A route that keeps winning runs this many blocks between trials, which keeps their cost near 1%.
const LONGEST_RUN_BLOCKS: usize = 256;
/// A speed that changes by this factor has not done so by chance.
const LEAP_FACTOR: f64 = 1.5;
/// Classes double from 16 KiB; the last holds everything from 32 MiB.
const CLASSES: usize = 12;

/// Messages that are timed as one.
#[derive(Clone, Copy, Debug, Default)]
struct Block {
    messages: usize,
    bytes: usize,
    time: Duration,
}

/// Why a class is using its route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Run {
    /// It won the last trial.
    #[default]
    Settled,
    /// These are the first few messages of a trial, which ends with them if all are far too slow.
    Probe,
    Trial,
}

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    route: Route,
    run: Run,
    /// Messages that the current run may still start.
    left: usize,
    run_blocks: usize,
    block: Block,
    /// Seconds per byte in the current run's last two blocks.
    recent: [Option<f64>; 2],
    /// The same for a probe's quickest message.
    quickest: Option<f64>,
    /// What the other route achieved when it last ran.
    rival: Option<f64>,
}

impl Class {
    /// The better of two blocks, since one may have been preempted.
    fn cost(&self) -> Option<f64> {
        self.recent.into_iter().flatten().reduce(f64::min)
    }

    fn switch(&mut self) {
        self.rival = self.cost();
        self.route = if self.route == Route::Direct { Route::Frames } else { Route::Direct };
    }

    fn next_run(&mut self, len: usize) {
        let block = block_messages(len);
        let (trial, probe) = (block * TRIAL_BLOCKS, (block / 4).max(2));
        let is_promising = self.quickest < self.rival.map(|rival| rival * LEAP_FACTOR);
        match self.run {
            Run::Settled if self.run_blocks == 0 => self.run_blocks = TRIAL_BLOCKS,
            Run::Settled => {
                // The first trial is slow while the ring gets its pages.
                let probes = self.run_blocks > TRIAL_BLOCKS && probe < trial;
                self.run = if probes { Run::Probe } else { Run::Trial };
                self.switch();
            }
            Run::Probe if is_promising => {
                return (self.run, self.left) = (Run::Trial, trial - probe);
            }
            Run::Trial if self.cost() < self.rival => {
                (self.run, self.run_blocks) = (Run::Settled, 8 * TRIAL_BLOCKS);
            }
            Run::Probe | Run::Trial => {
                (self.run, self.run_blocks) =
                    (Run::Settled, (self.run_blocks * 8).min(LONGEST_RUN_BLOCKS));
                self.switch();
            }
        }
        self.left = match self.run {
            Run::Settled => block * self.run_blocks,
            Run::Probe => probe,
            Run::Trial => trial,
        };
        (self.block, self.recent, self.quickest) = Default::default();
    }
}

fn block_messages(len: usize) -> usize {
    (BLOCK_BYTES >> len.max(1).ilog2()).clamp(1, 32)
}

#[derive(Debug, Default)]
pub struct Tuner {
    /// Empty until the first large message, to keep idle peers small.
    classes: Vec<Class>,
    in_flight: usize,
    /// Since when the time is owed to the next message that finishes.
    mark: Option<Duration>,
    /// The lengths of the messages that have finished since the time was last told.
    finished: Vec<usize>,
}

impl Tuner {
    fn class(&mut self, len: usize) -> &mut Class {
        self.classes.resize(CLASSES, Class::default());
        &mut self.classes[((len >> 14).max(1).ilog2() as usize).min(CLASSES - 1)]
    }

    /// The route for a message that starts now. `None` while the last run's messages finish,
    /// since overlapping runs would be timed together.
    pub fn start(&mut self, len: usize) -> Option<Route> {
        let idle = self.in_flight == 0;
        let class = self.class(len);
        if class.left == 0 {
            idle.then(|| class.next_run(len))?;
        }
        class.left -= 1;
        let route = class.route;
        self.in_flight += 1;
        if idle {
            self.mark = None;
        }
        Some(route)
    }

    /// Ends a message that [`Self::start`] began.
    pub fn finish(&mut self, len: usize) {
        self.finished.push(len);
    }

    /// Whether a message has started or finished that has no time yet.
    #[inline]
    pub fn awaits_time(&self) -> bool {
        !self.finished.is_empty() || self.in_flight > 0 && self.mark.is_none()
    }

    /// Gives those their time.
    pub fn note_time(&mut self, now: Duration) {
        self.mark.get_or_insert(now);
        while let Some(len) = self.finished.pop() {
            self.account(len, now);
        }
    }

    fn account(&mut self, len: usize, now: Duration) {
        self.in_flight -= 1;
        let took = self.mark.replace(now).map_or(Duration::ZERO, |mark| now.saturating_sub(mark));
        let in_flight = self.in_flight;
        let class = self.class(len);
        if class.run == Run::Probe {
            let cost = took.as_secs_f64() / len as f64;
            class.quickest = Some(class.quickest.map_or(cost, |quickest| quickest.min(cost)));
        }
        let Block { messages, bytes, time } = class.block;
        let (messages, bytes, time) = (messages + 1, bytes + len, time + took);
        class.block = Block { messages, bytes, time };
        // Direct copies overlap and end in bursts, so a block must dwarf what is left half done.
        let half_done = if class.route == Route::Direct { in_flight } else { 0 };
        if messages < block_messages(len) || half_done > 0 && messages < 4 * MOST_SHARED {
            return;
        }
        let before = class.cost();
        class.block = Block::default();
        class.recent = [class.recent[1], Some(time.as_secs_f64() / bytes as f64)];
        // When its own speed leaps, the cores have moved, and the rival's figure is stale.
        let has_leapt = |(old, new): (f64, f64)| old.max(new) > old.min(new) * LEAP_FACTOR;
        if class.run == Run::Settled && before.zip(class.cost()).is_some_and(has_leapt) {
            class.left = class.left.min(block_messages(len));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(tuner: &mut Tuner, now: Duration) -> Option<Route> {
        tuner.start(1 << 20).inspect(|_| tuner.note_time(now))
    }

    fn finish(tuner: &mut Tuner, now: Duration) {
        tuner.finish(1 << 20);
        tuner.note_time(now);
    }

    #[test]
    fn direct_copies_that_end_in_bursts_are_not_taken_for_quick() {
        let (mut tuner, mut now, mut direct) = (Tuner::default(), Duration::ZERO, 0);
        for _ in 0..500 {
            let started: Vec<_> = (0..4).map_while(|_| start(&mut tuner, now)).collect();
            for (place, &route) in started.iter().enumerate() {
                // Direct takes 50 microseconds on average, and frames take 40.
                let micros = if route == Route::Direct { [90, 90, 10, 10][place] } else { 40 };
                now += Duration::from_micros(micros);
                finish(&mut tuner, now);
                direct += usize::from(route == Route::Direct);
            }
        }
        assert!(direct < 100, "{direct} of 2000 went direct");
    }

    #[test]
    fn bursts_are_not_taken_for_a_move_of_the_cores() {
        let (mut tuner, mut now, mut in_frames) = (Tuner::default(), Duration::ZERO, 0);
        for _ in 0..100 {
            let started: Vec<_> = (0..16).map_while(|_| start(&mut tuner, now)).collect();
            for (place, &route) in started.iter().enumerate() {
                let direct = if place % 8 == 0 { 330 } else { 10 };
                now += Duration::from_micros(if route == Route::Direct { direct } else { 150 });
                finish(&mut tuner, now);
                in_frames += usize::from(route == Route::Frames);
            }
        }
        assert!(in_frames <= 5 * 4, "{in_frames} went in frames, which is more than five trials");
    }

    /// The share of 1 MiB messages that went direct, when the routes take these microseconds.
    fn direct_share(tuner: &mut Tuner, now: &mut Duration, direct: u64, frames: u64) -> f64 {
        let send = |_: &u32| {
            let went_direct = start(tuner, *now) == Some(Route::Direct);
            *now += Duration::from_micros(if went_direct { direct } else { frames });
            finish(tuner, *now);
            went_direct
        };
        (0..1000).filter(send).count() as f64 / 1000.0
    }

    #[test]
    fn it_follows_the_faster_route_when_the_cores_move() {
        let (mut tuner, mut now) = (Tuner::default(), Duration::ZERO);
        assert!(direct_share(&mut tuner, &mut now, 55, 30) < 0.03);
        assert!(direct_share(&mut tuner, &mut now, 55, 120) > 0.96);
    }

    #[test]
    fn a_route_that_is_far_slower_gets_only_a_probe_after_its_first_trial() {
        let (mut tuner, mut now) = (Tuner::default(), Duration::ZERO);
        // Trials start at the 5th, the 41st, and then after 256 and 512 more messages.
        assert_eq!(direct_share(&mut tuner, &mut now, 55, 150), (1000 - 4 - 3 * 2) as f64 / 1000.0);
    }

    #[test]
    fn a_run_ends_before_the_next_begins() {
        let (mut tuner, now) = (Tuner::default(), Duration::ZERO);
        let run: Vec<_> = std::iter::from_fn(|| start(&mut tuner, now)).collect();
        assert_eq!(run, [Route::Direct; 4]);
        run.iter().for_each(|_| finish(&mut tuner, now));
        assert_eq!(start(&mut tuner, now), Some(Route::Frames));
    }
}
