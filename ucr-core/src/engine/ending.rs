//! Closing, aborting and retiring a connection, and the end of the whole worker.

use std::time::{Duration, Instant};

use super::{Awaited, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::PeerId;
use crate::proto::ops::Started;
use crate::proto::peer::Peer;
use crate::proto::wire::Phase;

/// How often a worker that is being dropped looks for peers whose handshake has ended meanwhile.
const NEWCOMER_PERIOD: Duration = Duration::from_millis(50);

impl Engine {
    pub fn close(&mut self, id: PeerId) -> Result<Started> {
        self.node.begin_close(id, self.stopwatch.read());
        self.node.flush(id)
    }

    /// Closes a stranger, to whom nothing can lead back, whereas `connect` finds any other peer again.
    /// A peer that neither side has dialled is simply forgotten.
    pub fn on_last_handle(&mut self, id: PeerId) {
        if self.connector.is_untouched(id)
            || self.node.peer(id).is_some_and(|it| it.identity().is_stranger)
        {
            self.sleep.rouse_if_armed();
            self.node.begin_close(id, self.stopwatch.read());
        }
        self.node.reap(id);
    }

    /// Ends a connection at once, drops the peer's messages, and tells whether it has lost all means
    /// to write this process's memory. Calling it again tries again.
    pub fn abort(&mut self, id: PeerId) -> Result<()> {
        self.node.begin_abort(id);
        self.retire(id);
        self.node.finish_abort(id)
    }

    /// Takes down a peer that has a fault.
    #[cold]
    pub(super) fn retire(&mut self, id: PeerId) {
        self.connector.forget(id);
        self.on_sockets.remove(&id);
        self.rings.remove(&mut self.node, id, false);
        self.node.begin_retirement(id);
        self.evict(id);
        self.node.retire(id);
    }

    fn peer_ids(&mut self) -> Vec<PeerId> {
        self.node.peers().map(|peer| peer.id()).collect()
    }

    /// Closes every connection, and waits up to `UCR_CLOSE_TIMEOUT` for what has not arrived.
    pub fn linger(&mut self) {
        self.activity.call = Some((Awaited::Condition(&"drop of the worker"), Instant::now()));
        self.node.stop_receiving();
        // A peer that this side still has messages for may be the one whose dial wins the race.
        let connector = &self.connector;
        if self
            .node
            .peers()
            .all(|it| it.wire().phase() != Phase::Connecting || connector.is_untouched(it.id()))
        {
            self.connector.shut_down();
        }
        let deadline = self.now().saturating_add(self.connector.local.host.config.close_timeout);
        while self.wait_for_peers(deadline) {}
        self.connector.shut_down();
        self.fail_all(&Error::new(ErrorKind::Closed, "the worker was dropped"));
    }

    /// Closes the connections that there are, and waits a while for them. False when all have been
    /// left, or at the deadline.
    ///
    /// Each turn asks about one peer only, so that the work is linear in their number.
    fn wait_for_peers(&mut self, deadline: Duration) -> bool {
        let (mut waiting, start) = (self.peer_ids(), self.now());
        waiting.iter().for_each(|&id| self.node.begin_close(id, start));
        loop {
            let worked = self.progress_everywhere();
            let mut has_left = |id: &mut PeerId| self.node.peer(*id).is_none_or(Peer::has_left);
            while waiting.pop_if(&mut has_left).is_some() {}
            let now = self.now();
            if now >= deadline || waiting.is_empty() && self.node.peers().all(Peer::has_left) {
                return false;
            } else if waiting.is_empty() || now >= start + NEWCOMER_PERIOD {
                return true;
            } else if !worked {
                self.doze(Duration::from_millis(1));
            }
        }
    }

    /// Ends every connection and every operation that can be ended.
    pub fn fail_all(&mut self, error: &Error) {
        for id in self.peer_ids() {
            if let Some(wire) =
                self.node.peer(id).map(|peer| peer.wire()).filter(|it| it.phase() != Phase::Ended)
            {
                wire.fail_with(error.clone());
                self.retire(id);
            }
        }
        self.node.fail_peerless(error);
    }
}
