//! The leader's search through a peer's ranked paths: which to try next, and when. No I/O.

use std::time::{Duration, Instant};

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
    down_since: Option<Instant>,
}

impl Search {
    /// The next rank before `limit`, with a number for the attempt.
    pub fn next(&mut self, limit: usize) -> Option<(usize, u32)> {
        let rank = Some(self.next).filter(|rank| *rank < limit)?;
        (self.next, self.attempts) = (rank + 1, self.attempts.wrapping_add(1));
        Some((rank, self.attempts))
    }

    /// The path that was tried last has passed.
    pub fn passed(&mut self, now: Instant) {
        let rank = self.next - 1;
        let best = self.best.map_or(rank, |best| best.min(rank));
        (self.best, self.down_since) = (Some(best), None);
        self.end_round(now);
        self.due = self.due.filter(|_| rank > best);
    }

    /// The link in use has failed.
    pub fn lost(&mut self, now: Instant) {
        (self.pause, self.down_since) = (Duration::ZERO, Some(now));
    }

    /// Ends a round.
    pub fn end_round(&mut self, now: Instant) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LAST_PAUSE);
        (self.next, self.due) = (0, Some(now + self.pause));
    }

    /// Whether there has been no link for `timeout`.
    pub fn is_overdue(&self, timeout: Duration, now: Instant) -> bool {
        self.down_since.is_some_and(|since| now - since >= timeout)
    }
}
