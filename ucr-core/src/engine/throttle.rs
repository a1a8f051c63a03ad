//! Noticing that a cgroup's CPU quota runs out, so that waits stop spending it.

use std::time::Duration;

use ucr_transports::sys::cgroup::CpuQuota;

use crate::wireup::local::Host;

/// How often the statistics of a quota are read. That takes tens of microseconds.
const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// How long waits stay thrifty. Thrift may be all that keeps the quota from running out, so it
/// has to last much longer than the period in which a relapse is noticed.
const THRIFT_PERIOD: Duration = Duration::from_secs(30);
/// A worker that looks around this often for each tick of the clock spins, rather than calling in
/// between pieces of work. It also has to look once for each millisecond, which a rare wait does not.
const LOOKS_OF_A_SPINNER: u32 = 16;

#[derive(Default)]
pub struct Throttle {
    next_check: Duration,
    thrifty_until: Option<Duration>,
    /// At the last check: each quota's count of periods in which it ran out, and the worker's looks.
    periods: Vec<Option<u64>>,
    looks: u32,
    /// The ticks since then in which the worker has progressed.
    ticks: u32,
}

impl Throttle {
    /// Whether a quota has run out lately.
    pub fn is_thrifty(&self) -> bool {
        self.thrifty_until.is_some()
    }

    pub(super) fn on_tick(&mut self, host: &Host, now: Duration, looks: u32) {
        self.ticks = self.ticks.saturating_add(1);
        if host.quotas.is_empty() || now < self.next_check {
            return;
        }
        let passed =
            now - std::mem::replace(&mut self.next_check, now + CHECK_PERIOD) + CHECK_PERIOD;
        let periods = Vec::from_iter(host.quotas.iter().map(CpuQuota::throttled_periods));
        let before = std::mem::replace(&mut self.periods, periods);
        let looked = looks.wrapping_sub(std::mem::replace(&mut self.looks, looks));
        let has_spun = looked / std::mem::take(&mut self.ticks) >= LOOKS_OF_A_SPINNER
            && u128::from(looked) >= passed.as_millis();
        self.thrifty_until.take_if(|until| now >= *until);
        for (quota, (before, after)) in host.quotas.iter().zip(before.iter().zip(&self.periods)) {
            if before.is_some() && before < after {
                self.thrifty_until = Some(now + THRIFT_PERIOD);
                has_spun.then(|| host.adviser.note_throttling(quota));
            }
        }
    }
}
