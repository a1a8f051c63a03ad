//! A clock that is cheap enough to read while spinning.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Time since boot, at the resolution of the scheduler's tick (1 to 10 ms).
#[inline]
pub fn coarse() -> Duration {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// The same time, at the full resolution. Reading it takes several times as long.
#[inline]
pub fn precise() -> Duration {
    let now = clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// A reading of the [coarse] clock that is good only for telling whether that has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tick(u64);

impl Tick {
    /// The present one.
    #[inline(always)]
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        Self((now.tv_sec as u64) << 32 | now.tv_nsec as u64)
    }
}

/// Time for timeouts, which leaves out the periods in which this process was stopped.
///
/// Without a signal handler a stop shows only as a gap between two readings. So whoever waits for a
/// timeout reads this at least every [`Self::LONGEST_GAP`], and no longer gap counts for more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    read_at: Duration,
    elapsed: Duration,
}

impl Stopwatch {
    /// The most that the time between two readings counts for.
    pub const LONGEST_GAP: Duration = Duration::from_millis(250);

    /// A stopwatch that shows zero now.
    pub fn start() -> Self {
        Self { read_at: precise(), elapsed: Duration::ZERO }
    }

    /// The time that has counted so far.
    pub fn read(&mut self) -> Duration {
        self.read_at(precise())
    }

    /// The same for a caller that has read the clock.
    pub fn read_at(&mut self, now: Duration) -> Duration {
        self.elapsed += now.saturating_sub(self.read_at).min(Self::LONGEST_GAP);
        self.read_at = self.read_at.max(now);
        self.elapsed
    }
}
