//! Timing the links that have stopped answering.
//!
//! A lane tells how long its link has been out by the kernel's time. This adds that the worker must
//! also have been running for that long.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::error::ErrorKind;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::proto::wire::Wire;

/// Each look costs a few system calls for each silent link.
const LOOK_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Outages {
    /// When each silent link was first found so.
    since: BTreeMap<PeerId, Duration>,
    next_look: Duration,
}

impl Outages {
    pub fn any(&self) -> bool {
        !self.since.is_empty()
    }

    /// Starts to time a link if it has left a packet unanswered.
    pub fn look_at(&mut self, wire: &mut Wire, now: Duration) {
        if wire.lane().is_silent(Duration::ZERO) {
            self.since.entry(wire.id()).or_insert(now);
        }
    }

    /// Forgets the links that have answered, and fails those that have been out for `timeout`.
    pub fn on_time(&mut self, node: &mut Node, now: Duration, timeout: Duration) {
        if now < self.next_look {
            return;
        }
        self.next_look = now + LOOK_PERIOD;
        // To a lane, zero asks only whether a packet is on its way.
        let period = timeout.max(Duration::from_nanos(1));
        self.since.retain(|&id, &mut since| {
            let Some(wire) = node.peer(id).map(|peer| peer.wire()) else { return false };
            if !wire.lane().is_silent(period) || now - since < timeout {
                return wire.lane().is_silent(Duration::ZERO);
            }
            let cause = "the link to it is cut: no answer within UCR_PEER_TIMEOUT";
            wire.fail(ErrorKind::PeerLost, format_args!("{cause} ({timeout:?})"));
            node.attend(id);
            false
        });
    }
}
