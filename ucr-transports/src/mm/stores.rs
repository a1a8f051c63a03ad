//! How long payloads are written to a byte ring: through the cache, or past it.
//!
//! Between cores that share no cache, a line that is written has to be taken from the reader's cache,
//! and is then fetched back from the writer's. Non-temporal stores, which go to memory, are up to three
//! times as fast there, and half as fast between cores that do share one. The scheduler or a hypervisor
//! may move either side, so the writer times both kinds now and then.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use crate::copy::{copy, copy_past_cache};
use crate::sys::clock;

/// The bytes before the first trial. The writes of a ring's first laps take page faults.
const FIRST_RUN_BYTES: usize = 256 << 10;
/// Each trial that changes nothing doubles the run up to this, which keeps their cost below 1%.
const LONGEST_RUN_BYTES: usize = 16 << 20;
/// A trial that finds no payload like its first among this many starts again.
const TRIAL_PAYLOADS: u32 = 16;
/// The reader too is slowed by stores that bypass the cache, so they have to be this much faster.
const BYPASS_HANDICAP: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Cached,
    Bypassing,
}

impl Kind {
    fn other(self) -> Self {
        if self == Self::Cached { Self::Bypassing } else { Self::Cached }
    }

    /// # Safety
    /// `target` must be writable for the payload, and not overlap it.
    #[inline(always)]
    unsafe fn write(self, payload: &[u8], target: *mut u8) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Cached => copy(payload.as_ptr(), target, payload.len()),
                Self::Bypassing => copy_past_cache(payload, target),
            }
        }
    }
}

/// The first half of a trial, which has timed the kind that is in use.
#[derive(Clone, Copy, Debug)]
struct Trial {
    len: usize,
    cost: f64,
    payloads_left: u32,
}

#[derive(Debug)]
pub struct Stores {
    kind: Kind,
    /// Bytes until the next trial, out of `run`.
    left: usize,
    run: usize,
    trial: Option<Trial>,
    /// The other kind has won the last trial. It takes over after two, since one may be interrupted.
    is_in_doubt: bool,
}

impl Default for Stores {
    fn default() -> Self {
        let run = FIRST_RUN_BYTES;
        Self { kind: Kind::Cached, left: run, run, trial: None, is_in_doubt: false }
    }
}

impl Stores {
    /// Copies a payload to the ring. A releasing store that follows publishes it.
    ///
    /// # Safety
    /// `target` must be writable for the payload, and not overlap it.
    #[inline(always)]
    pub unsafe fn write(&mut self, payload: &[u8], target: *mut u8) {
        // SAFETY: passed on to the caller.
        let write = |kind: Kind| unsafe { kind.write(payload, target) };
        self.choose(payload.len(), write, |kind| {
            // The barriers keep earlier stores out of the time, and the last of these in it.
            fence(Ordering::SeqCst);
            let start = clock::precise();
            write(kind);
            fence(Ordering::SeqCst);
            clock::precise().saturating_sub(start)
        });
    }

    /// Calls one of the two for a payload of `len` bytes.
    #[inline(always)]
    fn choose(&mut self, len: usize, write: impl Fn(Kind), time: impl Fn(Kind) -> Duration) {
        if self.left > 0 || !self.take_part_in_trial(len, time) {
            self.left = self.left.saturating_sub(len);
            write(self.kind);
        }
    }

    /// False if the payload is of no use to the trial, and so has not been written.
    #[cold]
    fn take_part_in_trial(&mut self, len: usize, time: impl Fn(Kind) -> Duration) -> bool {
        let cost = |kind| {
            let handicap = if kind == Kind::Bypassing { BYPASS_HANDICAP } else { 1.0 };
            time(kind).as_secs_f64() * handicap / len as f64
        };
        match self.trial.take().filter(|trial| trial.payloads_left > 0) {
            None => {
                let cost = cost(self.kind);
                self.trial = Some(Trial { len, cost, payloads_left: TRIAL_PAYLOADS });
            }
            // Each kind has a fixed cost too, so only payloads of about one length can be compared.
            Some(trial) if len.max(trial.len) / 2 >= len.min(trial.len) => {
                self.trial = Some(Trial { payloads_left: trial.payloads_left - 1, ..trial });
                return false;
            }
            Some(trial) => self.conclude(cost(self.kind.other()) < trial.cost),
        }
        true
    }

    fn conclude(&mut self, has_other_won: bool) {
        match (has_other_won, std::mem::take(&mut self.is_in_doubt)) {
            (false, _) => self.run = (2 * self.run).min(LONGEST_RUN_BYTES),
            (true, false) => return self.is_in_doubt = true,
            (true, true) => (self.kind, self.run) = (self.kind.other(), FIRST_RUN_BYTES),
        }
        self.left = self.run;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The share of the payloads that bypass the cache, if `nanos` is what each kind takes for a KiB.
    fn bypassing_share(stores: &mut Stores, lens: &[usize], nanos: impl Fn(Kind) -> u64) -> f64 {
        let (count, bypassing) = (100_000, Cell::new(0));
        let write = |kind| bypassing.update(|it| it + usize::from(kind == Kind::Bypassing));
        for &len in lens.iter().cycle().take(count) {
            stores.choose(len, write, |kind| {
                write(kind);
                Duration::from_nanos(nanos(kind) * len as u64 / 1024)
            });
        }
        bypassing.get() as f64 / count as f64
    }

    fn near(kind: Kind) -> u64 {
        if kind == Kind::Cached { 40 } else { 90 }
    }

    fn far(kind: Kind) -> u64 {
        if kind == Kind::Cached { 200 } else { 90 }
    }

    #[test]
    fn it_follows_the_faster_kind_when_the_cores_move() {
        for lens in [&[64 << 10][..], &[4 << 10, 64 << 10, 20_000]] {
            let mut stores = Stores::default();
            assert!(bypassing_share(&mut stores, lens, near) < 0.005);
            assert!(bypassing_share(&mut stores, lens, far) > 0.98);
            assert!(bypassing_share(&mut stores, lens, near) < 0.02);
        }
    }

    #[test]
    fn one_interrupted_write_changes_nothing() {
        let timed = Cell::new(0);
        let sometimes_interrupted = |kind| {
            timed.update(|it| it + 1);
            if timed.get() % 8 == 1 { 5000 } else { near(kind) }
        };
        assert!(bypassing_share(&mut Stores::default(), &[64 << 10], sometimes_interrupted) < 0.01);
    }
}
