//! Operations that end when a time has passed, for work that goes on without a call to wait in.

use std::collections::BTreeSet;
use std::time::Duration;

use ucr_transports::sys::clock;

use super::Engine;
use crate::proto::id::OpId;
use crate::proto::ops::Stage;

/// When each is due, and its operation. One that was cancelled stays until then.
#[derive(Default)]
pub struct Timers(BTreeSet<(Duration, u64)>);

impl Timers {
    pub(super) fn next(&self) -> Option<Duration> {
        self.0.first().map(|&(due, _)| due)
    }
}

impl Engine {
    /// The operation ends at the first tick of the coarse clock after `pause`.
    pub fn start_timer(&mut self, pause: Duration) -> OpId {
        let id = self.node.ops().create_outside(Stage::Timer);
        self.timers.0.insert((clock::precise() + pause, id.0));
        id
    }

    pub(super) fn end_timers(&mut self, now: Duration) {
        while let Some(&(_, id)) = self.timers.0.first().filter(|&&(due, _)| due <= now) {
            self.timers.0.pop_first();
            self.node.ops().complete_if_pending(OpId(id), || None);
        }
    }
}
