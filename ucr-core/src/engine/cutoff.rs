//! Ending a turn early, so that a call keeps its deadline however much there is to do.

use std::time::{Duration, Instant};

/// What has arrived by the deadline counts, so even a turn that is late gets this long.
const LEAST_TIME: Duration = Duration::from_micros(500);

/// When a turn has to stop. The default never does, and reads no clock.
#[derive(Clone, Copy, Default)]
pub struct Cutoff {
    deadline: Option<Instant>,
    is_extended: bool,
}

impl Cutoff {
    #[inline(always)]
    pub fn at(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), is_extended: false }
    }

    /// Asked between two pieces of work.
    #[inline(always)]
    pub fn has_passed(&mut self) -> bool {
        let Some(deadline) = &mut self.deadline else { return false };
        let now = Instant::now();
        if !std::mem::replace(&mut self.is_extended, true) {
            *deadline = (now + LEAST_TIME).max(*deadline);
        }
        now >= *deadline
    }
}
