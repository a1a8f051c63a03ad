//! The leader's search through a peer's ranked paths: which to try next, and when. No I/O.

use std::time::{Duration, Instant};

use crate::sys::clock::Stopwatch;

/// The pause before lost paths are tried again. It doubles up to the last.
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
        // One more, for the first trial after a link that has just passed is lost.
        self.used <= paths + 1
    }

    /// The device has finished with a proposal.
    pub fn finished(&mut self, now: Instant) {
        self.last = Some(now);
    }
}

#[derive(Default)]
pub struct Search {
    /// When to try the next path. `None` during a trial, and when there is nothing to gain.
    pub due: Option<Instant>,
    attempts: u32,
    /// The rank of the next path to try.
    next: usize,
    /// The best rank that ever passed. The search repeats only until it is back at that rank.
    best: Option<usize>,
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
    /// The next rank before `limit`, with a number for the attempt.
    pub fn next(&mut self, limit: usize, now: Instant) -> Option<(usize, u32)> {
        if let (Some(outage), 0) = (&mut self.outage, self.next) {
            outage.is_last_round = outage.is_overdue(now);
        }
        let rank = Some(self.next).filter(|rank| *rank < limit)?;
        (self.next, self.attempts) = (rank + 1, self.attempts.wrapping_add(1));
        Some((rank, self.attempts))
    }

    /// The path that was tried last has passed.
    pub fn passed(&mut self, now: Instant) {
        let rank = self.next - 1;
        let best = self.best.map_or(rank, |best| best.min(rank));
        (self.best, self.outage) = (Some(best), None);
        self.end_round(now);
        self.due = self.due.filter(|_| rank > best);
    }

    /// The link in use has failed. With a `timeout`, the search ends if none passes in that time.
    pub fn lost(&mut self, timeout: Option<Duration>, now: Instant) {
        let watch = Stopwatch::default();
        let outage =
            |timeout| Outage { timeout, since: now, watch, read_at: now, is_last_round: false };
        (self.pause, self.outage) = (Duration::ZERO, timeout.map(outage));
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

    /// Ends a round.
    pub fn end_round(&mut self, now: Instant) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LAST_PAUSE);
        (self.next, self.due) = (0, Some(now + self.pause));
    }

    /// Whether the round that is ending was the last.
    pub fn is_exhausted(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.is_last_round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Loses the only path, whose trials then fail after three seconds each, in a process that is
    /// stopped for a while. Returns how long after the loss the last trial began.
    fn last_trial_after(stop: Duration) -> Duration {
        let (start, mut search) = (Instant::now(), Search::default());
        search.lost(Some(TIMEOUT), start);
        search.due = Some(start);
        let mut now = start + stop;
        loop {
            while !search.take_due(now) {
                now = search.deadline().unwrap();
            }
            let began = now;
            search.next(1, now).unwrap();
            while now < began + Duration::from_secs(3) {
                now = search.deadline().unwrap();
                assert!(!search.take_due(now));
            }
            assert_eq!(search.next(1, now), None);
            if search.is_exhausted() {
                return began - start;
            }
            search.end_round(now);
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
