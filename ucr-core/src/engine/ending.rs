//! Flushing, closing and aborting a connection, and the end of the whole worker.

use std::time::{Duration, Instant};

use super::{Engine, Started};
use crate::error::{Error, ErrorKind, Result};
use crate::log::log;
use crate::proto::{cancel, close, dispatch, ending, eviction, flush, job_abort};
use crate::state::id::{OpId, PeerId};
use crate::state::memory::Memory;
use crate::state::peer::{self, Peer, Phase};

impl Engine {
    pub fn flush(&mut self, id: PeerId) -> Result<Started> {
        if self.peers.get(id).is_some_and(|peer| !peer.takes_operations()) {
            return self.await_retirement(id, close::verdict, |peer| &mut peer.on_close);
        }
        self.with_peer(id, flush::begin)
    }

    /// Asks a network peer for a receipt if one is lacking, and gives it one if it is owed.
    pub fn exchange_receipts(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id).filter(|peer| peer.is_open()) {
            flush::ask(peer);
            self.nudge(id);
        }
    }

    /// Whether the peer would lose no message that has left if this process exited now.
    pub fn has_arrived(&mut self, id: PeerId) -> bool {
        self.peers.get(id).is_none_or(|peer| {
            peer.fault.is_some() || peer.delivery.is_confirmed() || peer.wire.has_arrived()
        })
    }

    /// An operation that ends with the peer, and succeeds if that is a close in order.
    pub fn await_end(&mut self, id: PeerId) -> Result<Started> {
        self.await_retirement(id, |peer| close::in_order(peer), |peer| &mut peer.on_end)
    }

    fn await_retirement(
        &mut self,
        id: PeerId,
        result: fn(&mut Peer) -> Result<()>,
        list: fn(&mut Peer) -> &mut Vec<OpId>,
    ) -> Result<Started> {
        let peer = self.peers.get(id).ok_or_else(peer::forgotten)?;
        if let Phase::Draining | Phase::Ended = peer.phase {
            return result(peer).map(|()| Started::DONE).inspect_err(|_| _ = self.peers.blame(id));
        }
        let op = self.hub.ops.create(id, 0, Memory::EMPTY);
        list(peer).retain(|&earlier| self.hub.ops.pending(earlier).is_some());
        list(peer).push(op);
        Ok(Started::Pending(op))
    }

    pub fn close(&mut self, id: PeerId) -> Result<Started> {
        self.begin_close(id);
        self.flush(id)
    }

    fn begin_close(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id).filter(|peer| peer.takes_operations()) {
            close::begin(peer, &self.hub, false);
            self.schedule.note_close();
            self.nudge(id);
        }
    }

    /// Closes a stranger, to whom nothing can lead back, whereas `connect` finds any other peer again.
    pub fn on_last_handle(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.stranger) {
            if self.sleep.armed {
                self.sleep.rouse();
            }
            self.begin_close(id);
        }
        self.peers.reap(id);
    }

    /// Ends a connection at once, drops the peer's messages, and tells whether it has lost all means
    /// to write this process's memory. Calling it again tries again.
    pub fn abort(&mut self, id: PeerId) -> Result<()> {
        let Some(peer) = self.peers.get(id) else { return Ok(()) };
        peer.closed_on_purpose = true;
        peer.aborted |= peer.phase != Phase::Ended;
        peer.fail(ErrorKind::Closed, "the endpoint was aborted");
        self.retire(id);
        let Some(peer) = self.peers.get(id) else { return Ok(()) };
        ending::discard_held(peer, &mut self.hub);
        close::has_let_go(peer)
    }

    /// Takes down a peer that has a fault.
    #[cold]
    pub(super) fn retire(&mut self, id: PeerId) {
        self.connector.forget(&self.hub, id);
        self.network.remove(&id);
        let Some(peer) = self.peers.get(id) else { return };
        if !matches!(peer.phase, Phase::Draining | Phase::Ended) {
            dispatch::stop_reading(peer, &mut self.hub);
            self.peers.name_first_failure(id);
            job_abort::take_effect(&mut self.peers, &mut self.hub, id);
        }
        eviction::evict(&mut self.peers, &mut self.hub, id);
        let Some(peer) = self.peers.get(id) else { return };
        if self.hub.dropping && !peer.gone && has_undelivered(peer) {
            let remedy = "call flush first, or raise UCR_CLOSE_TIMEOUT";
            log!(warn, "{}: the worker ends before its messages have arrived; {remedy}", peer.name);
        }
        let failed_operations = ending::retire(peer, &mut self.hub);
        peer.hot = false;
        if failed_operations {
            self.peers.blame(id);
        }
        // The list may be under iteration, which then skips a peer for one turn.
        self.hub.hot.retain(|&other| other != id);
        self.peers.reap(id);
    }

    /// Closes every connection, and waits up to `UCR_CLOSE_TIMEOUT` for what has not arrived.
    pub fn linger(&mut self) {
        self.hub.dropping = true;
        for link in self.peers.iter().filter_map(|peer| peer.wire.link()) {
            link.own_status().set_reading(false);
        }
        for door in self.connector.doors.table.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            // A peer that this side still has messages for may be the one whose dial wins the race.
            if self.peers.iter().all(|peer| peer.phase != Phase::Connecting) {
                self.connector.doors.close(door, &self.hub.poller);
            }
        }
        self.discard_unexpected();
        let deadline = Instant::now().checked_add(self.hub.config.close_timeout);
        loop {
            for id in self.peers.iter().map(|peer| peer.id).collect::<Vec<_>>() {
                self.begin_close(id);
            }
            let worked = self.progress(true);
            if self.peers.iter().all(has_left)
                || deadline.is_some_and(|deadline| Instant::now() >= deadline)
            {
                break;
            } else if !worked {
                self.doze(Duration::from_millis(1));
            }
        }
        self.fail_all(&Error::new(ErrorKind::Closed, "the worker was dropped"));
    }

    /// Ends every connection and every operation that can be ended.
    pub fn fail_all(&mut self, error: &Error) {
        let unfinished = self.peers.iter().filter(|peer| peer.phase != Phase::Ended);
        for id in unfinished.map(|peer| peer.id).collect::<Vec<_>>() {
            if let Some(peer) = self.peers.get(id) {
                peer.fault.get_or_insert_with(|| error.clone());
                self.retire(id);
            }
        }
        for id in self.hub.ops.all_pending(|op| op.info.source == PeerId::ANY) {
            if !cancel::unpost(&mut self.hub, id, || error.clone()) {
                self.hub.ops.complete(id, Some(error.clone()));
            }
        }
    }
}

/// Whether this process can exit without the peer losing anything.
fn has_left(peer: &mut Peer) -> bool {
    match peer.phase {
        Phase::Ended => true,
        Phase::Closing { said_bye: true, .. } => {
            peer.outbox.control.is_empty() && peer.wire.has_arrived()
        }
        _ => false,
    }
}

fn has_undelivered(peer: &mut Peer) -> bool {
    peer.outbox.unfinished > 0 || !peer.delivery.is_confirmed() && !peer.wire.has_arrived()
}
