//! The leader's commitment to a socket, with which it hands the pair's segment over.
//!
//! The kernel limits the descriptors that one user has in flight on all unix sockets together, to the
//! sender's `RLIMIT_NOFILE`. Some hundred ranks that connect at once reach that. A worker that has been
//! refused lets its handshakes wait in a queue, and tries again whenever a descriptor may have arrived.

use std::collections::VecDeque;
use std::time::Duration;

use super::Connector;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::wireup::attempt::Awaiting;
use crate::wireup::establish;

/// A worker that can pass no descriptor for this long takes the shortage for a lasting one.
const PATIENCE: Duration = Duration::from_secs(1);
/// It waits this much longer for each peer that it has, since those compete with it for the room.
const PATIENCE_PER_PEER: Duration = Duration::from_millis(100);
/// A refusal that comes this long after the patience has ended belongs to a new shortage.
const LAPSE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Handovers {
    waiting: VecDeque<PeerId>,
    /// The last try has been refused, so further handshakes wait without one.
    is_blocked: bool,
    /// Until when refusals are outwaited. It is set at the first, and cleared by a success.
    patient_until: Option<Duration>,
}

impl Connector {
    /// Commits to an attempt on which both sides are proved, unless its segment has to wait.
    pub(super) fn commit(&mut self, node: &mut Node, id: PeerId, index: usize) -> Option<()> {
        let (attempt, dial) = (&mut self.attempts[index], self.dials.get_mut(&id)?);
        let (Awaiting::Commit { profile, .. }, handovers) =
            (&attempt.awaiting, &mut self.handovers)
        else {
            return None;
        };
        let is_queued = handovers.is_blocked && attempt.channel.is_local();
        handovers.patient_until.take_if(|until| self.now > *until + LAPSE);
        let may_wait = handovers.patient_until.is_none_or(|until| self.now < until);
        let commit = || establish::commit(&self.local, &mut attempt.channel, profile, may_wait);
        let Some(prepared) = (!is_queued).then(commit).flatten() else {
            let until = || self.now + PATIENCE + PATIENCE_PER_PEER * node.peers().count() as u32;
            handovers.patient_until.get_or_insert_with(until);
            handovers.is_blocked = true;
            if !std::mem::replace(&mut dial.awaits_handover, true) {
                handovers.waiting.push_back(id);
            }
            return None;
        };
        if prepared.segment.is_some() {
            handovers.patient_until = None;
        }
        (attempt.awaiting, dial.committed) = (Awaiting::Ready(prepared.into()), Some(index));
        node.peer(id).map(|peer| peer.commit())
    }

    /// Lets the handshakes that wait go on, up to the first that is refused again.
    pub(super) fn resume_handovers(&mut self, node: &mut Node) {
        self.handovers.is_blocked = false;
        while !self.handovers.is_blocked
            && let Some(id) = self.handovers.waiting.pop_front()
        {
            self.dials.entry(id).and_modify(|dial| dial.awaits_handover = false);
            self.carry_on(node, id);
        }
    }
}
