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
