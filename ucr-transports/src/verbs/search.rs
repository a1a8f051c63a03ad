//! The leader's search through a peer's ranked paths: which to try next, and when. No I/O.

use std::time::{Duration, Instant};

use super::Transport;
use super::fault::Cause;
use super::paths::{LARGEST_MTU, Path};
use crate::sys::clock::Stopwatch;

/// The best paths of each transport get this many trials before they are given up, since a first one
/// can fail for an address that is slow to resolve. The others get one, because a trial can block.
const FAVOURITES: usize = 2;
const TRIES: u8 = 4;
/// The pause before paths are tried again. It grows up to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LAST_PAUSE: Duration = Duration::from_secs(4);

/// The follower's limit on proposals. Each can block in the kernel for a second, while an address
/// is resolved, so the follower accepts one round of proposals and then demands the pause that a
/// correct leader makes.
#[derive(Default)]
pub struct RateLimit {
    used: usize,
    last: Option<Instant>,
}

impl RateLimit {
    /// Whether a proposal may be acted on, if a round has `paths` of them.
    pub fn take(&mut self, paths: usize, now: Instant) -> bool {
        if self.last.take_if(|last| now >= *last + FIRST_PAUSE).is_some() {
            self.used = 0;
        }
        self.used += 1;
        // A path can be tried for the stream and again as a further rail. One more is for the first
        // trial after a link that has just passed is lost.
        self.used <= 2 * paths + 1
    }

    /// The device has finished with a proposal.
    pub fn finished(&mut self, now: Instant) {
        self.last = Some(now);
    }
}

struct Candidate {
    path: Path,
    /// The trials that it may still fail. One that has passed is tried for ever.
    tries: Option<u8>,
}

#[derive(Default)]
pub struct Search {
    /// When to try the next path. `None` during a trial, and when there is nothing to gain.
    pub due: Option<Instant>,
    /// Best first.
    candidates: Vec<Candidate>,
    attempts: u32,
    /// The rank of the path that was tried last, and of the next to look at.
    current: usize,
    next: usize,
    /// The rounds that have ended.
    pub rounds: u32,
    pause: Duration,
    outage: Option<Outage>,
}

/// A period without a link, which has to end within the timeout.
struct Outage {
    timeout: Duration,
    since: Instant,
    watch: Stopwatch,
    read_at: Instant,
    /// The present round began after the timeout. An earlier one may fail for an outage that has
    /// ended in time.
    is_last_round: bool,
}

impl Outage {
    fn is_overdue(&mut self, now: Instant) -> bool {
        self.read_at = now;
        self.watch.read_at(now.saturating_duration_since(self.since)) >= self.timeout
    }
}

impl Search {
    pub fn new(paths: Vec<Path>) -> Self {
        let mut earlier = [0; 2];
        let candidate = |path: Path| {
            earlier[path.transport as usize] += 1;
            let tries = if earlier[path.transport as usize] <= FAVOURITES { TRIES } else { 1 };
            Candidate { path, tries: Some(tries) }
        };
        Self { candidates: paths.into_iter().map(candidate).collect(), ..Self::default() }
    }

    pub fn path_count(&self) -> usize {
        self.candidates.len()
    }

    pub fn has_path(&self, transport: Transport) -> bool {
        self.candidates.iter().any(|candidate| candidate.path.transport == transport)
    }

    /// The first rank from `first` on that is worth a trial, and the rail that it would `serve` as.
    fn find(&self, first: usize, serve: impl Fn(&Path) -> Option<u8>) -> Option<(usize, u8)> {
        let ranks = self.candidates.iter().enumerate().skip(first);
        let mut hopeful = ranks.filter(|(_, it)| it.tries != Some(0));
        hopeful.find_map(|(rank, it)| Some((rank, serve(&it.path)?)))
    }

    /// The next path of this round that would `serve`, as which rail, and a number for the attempt.
    pub fn next(
        &mut self,
        serve: impl Fn(&Path) -> Option<u8>,
        now: Instant,
    ) -> Option<(Path, u8, u32)> {
        if let (Some(outage), 0) = (&mut self.outage, self.next) {
            outage.is_last_round = outage.is_overdue(now);
        }
        let (rank, rail) = self.find(self.next, serve)?;
        (self.current, self.next, self.attempts) = (rank, rank + 1, self.attempts.wrapping_add(1));
        Some((self.candidates[rank].path.clone(), rail, self.attempts))
    }

    /// The path that was tried last has passed. The round goes on from it, since a bond can serve twice.
    pub fn passed(&mut self, now: Instant) {
        self.candidates[self.current].tries = None;
        self.outage = None;
        (self.next, self.due) = (self.current, Some(now));
    }

    /// The path that was tried last has failed. If small packets got through, `choked_at` is its MTU.
    pub fn failed(&mut self, cause: Cause, choked_at: Option<u32>) {
        let Candidate { path, tries } = &mut self.candidates[self.current];
        if let (Cause::Failed, Some(mtu @ 512..)) = (cause, choked_at) {
            // A switch without jumbo frames is by far the likeliest.
            (path.mtu, self.next) = ((mtu / 2).min(1024), self.current);
        } else if cause != Cause::Postponed {
            path.mtu = LARGEST_MTU;
            *tries =
                tries.map(|left| if cause == Cause::Failed { left.saturating_sub(1) } else { 0 });
        }
    }

    /// The stream's link has failed, so every path gets another trial, beginning at one that is known
    /// to work. With a `timeout`, the search ends if none passes in that time.
    pub fn lost(&mut self, working: Option<&Path>, timeout: Option<Duration>, now: Instant) {
        let watch = Stopwatch::default();
        let outage =
            |timeout| Outage { timeout, since: now, watch, read_at: now, is_last_round: false };
        (self.pause, self.outage) = (Duration::ZERO, timeout.map(outage));
        let spent = self.candidates.iter_mut().filter(|it| it.tries == Some(0));
        spent.for_each(|candidate| candidate.tries = Some(1));
        self.next = self.candidates.iter().position(|it| Some(&it.path) == working).unwrap_or(0);
    }

    /// When [`Self::take_due`] has to be called. An outage counts only while it is being watched.
    pub fn deadline(&self) -> Option<Instant> {
        let reading = self.outage.as_ref().map(|it| it.read_at + Stopwatch::LONGEST_GAP / 2);
        self.due.into_iter().chain(reading).min()
    }

    /// Whether it is time to try the next path.
    #[inline]
    pub fn take_due(&mut self, now: Instant) -> bool {
        self.outage.iter_mut().for_each(|outage| _ = outage.is_overdue(now));
        self.due.take_if(|due| *due <= now).is_some()
    }

    /// Ends a round, and tells whether another follows: whether any path that is left would `serve`.
    pub fn end_round(&mut self, serve: impl Fn(&Path) -> Option<u8>, now: Instant) -> bool {
        (self.next, self.rounds) = (0, self.rounds.saturating_add(1));
        self.due = self.find(0, serve).map(|_| {
            self.pause = (self.pause * 4).clamp(FIRST_PAUSE, LAST_PAUSE);
            now + self.pause
        });
        self.due.is_some()
    }

    /// A further rail has failed, so there is something to look for again.
    pub fn resume(&mut self, now: Instant) {
        self.due.get_or_insert(now + FIRST_PAUSE);
    }

    /// Whether the round that is ending was the last.
    pub fn is_exhausted(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.is_last_round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::tests::ranking::any_path;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Loses the only path, whose trials then fail after three seconds each, in a process that is
    /// stopped for a while. Returns how long after the loss the last trial began.
    fn last_trial_after(stop: Duration) -> Duration {
        let (start, mut search) = (Instant::now(), Search::new(vec![any_path()]));
        search.lost(None, Some(TIMEOUT), start);
        search.due = Some(start);
        let mut now = start + stop;
        loop {
            while !search.take_due(now) {
                now = search.deadline().unwrap();
            }
            let began = now;
            search.next(|_| Some(0), now).unwrap();
            while now < began + Duration::from_secs(3) {
                now = search.deadline().unwrap();
                assert!(!search.take_due(now));
            }
            assert_eq!(search.next(|_| Some(0), now), None);
            if search.is_exhausted() {
                return began - start;
            }
            assert!(search.end_round(|_| Some(0), now));
        }
    }

    #[test]
    fn the_last_trial_begins_after_the_timeout_and_a_stop_does_not_count() {
        for stop in [Duration::ZERO, 100 * TIMEOUT] {
            let running = last_trial_after(stop) - stop;
            assert!((TIMEOUT..2 * TIMEOUT).contains(&running), "{running:?}");
        }
    }
}
