//! Flushing, closing and aborting a connection, and the end of the whole worker.

use std::time::Duration;

use super::{Milestone, Node};
use crate::error::{Error, Result};
use crate::proto::frames::JobAbort;
use crate::proto::id::PeerId;
use crate::proto::ops::{self, Stage, Started};

impl Node {
    /// Ends when the operations so far have, and the peer's worker has every message among them.
    pub fn flush(&mut self, id: PeerId) -> Result<Started> {
        if self.peers.get(id).is_some_and(|peer| !peer.wire().takes_operations()) {
            return self.wait_for(id, Milestone::Closed);
        }
        self.start(id, |peer, ops| peer.conn.delivery.flush(&peer.conn.wire, ops))
    }

    /// Asks a peer for a receipt if one is lacking, and gives it one if it is owed. Returns the count
    /// that the receipt will confirm.
    pub fn exchange_receipts(&mut self, id: PeerId) -> u64 {
        let Some(peer) = self.peers.get(id) else { return 0 };
        let sent = peer.conn.delivery.sent();
        if peer.conn.wire.is_open() {
            peer.conn.delivery.ask(&mut peer.conn.wire);
            self.nudge(id);
        }
        sent
    }

    /// Ends when a receipt shows that the peer's worker has all that has left for it.
    pub fn await_receipt(&mut self, id: PeerId) -> Result<Started> {
        self.start(id, |peer, ops| peer.conn.delivery.await_receipt(&mut peer.conn.wire, ops))
    }

    /// An operation that ends at a milestone in the life of a connection.
    pub fn wait_for(&mut self, id: PeerId, milestone: Milestone) -> Result<Started> {
        let peer = self.peers.get(id).ok_or_else(ops::forgotten)?;
        if milestone == Milestone::Connected {
            if peer.conn.meter.message_lane().is_some() {
                return Ok(Started::DONE);
            }
            return self
                .start(id, |peer, ops| peer.closing.wait_for(&peer.conn.wire, ops, milestone));
        } else if peer.wire().is_retired() {
            let verdict = peer.closing.verdict(&mut peer.conn, milestone, u64::MAX);
            return verdict.map(|()| Started::DONE).inspect_err(|_| _ = self.blame(id));
        }
        Ok(Started::Pending(peer.closing.wait_for(
            &peer.conn.wire,
            &mut self.common.ops,
            milestone,
        )))
    }

    /// Lets no new operation start. The connection ends when the earlier ones have, or at the timeout.
    pub fn begin_close(&mut self, id: PeerId, now: Duration) {
        if let Some(peer) = self.peers.get(id).filter(|peer| peer.conn.wire.takes_operations()) {
            peer.closing
                .begin(&mut peer.conn.wire, now.saturating_add(self.common.settings.close_timeout));
            self.closing.push(id);
            self.nudge(id);
        }
    }

    /// Tells a rank that this one ends the job.
    pub fn abort_job(&mut self, id: PeerId, exit_code: u8) -> Result<()> {
        self.usable(id)?.wire().send(JobAbort { exit_code: exit_code.into() });
        self.attend(id);
        Ok(())
    }

    /// Dooms a connection for the application. [`Self::finish_abort`] follows its retirement.
    pub fn begin_abort(&mut self, id: PeerId) {
        self.peers.get(id).into_iter().for_each(|peer| peer.closing.abort(&mut peer.conn.wire));
    }

    /// Drops the peer's messages, and tells whether it has lost all means to write this process's memory.
    pub fn finish_abort(&mut self, id: PeerId) -> Result<()> {
        self.discard_held(id);
        self.peers.get(id).map_or(Ok(()), |peer| peer.closing.has_let_go(&peer.conn.wire))
    }

    /// The first step of taking down a peer that has a fault: reads what its lane still holds.
    pub fn begin_retirement(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id).filter(|peer| !peer.conn.wire.is_retired()) {
            peer.stop_reading(&mut self.common);
            self.name_first_failure(id);
            self.honour_job_abort(id);
        }
    }

    /// The second: ends its operations and drops its lane. A peer that may still be writing to a
    /// receive's memory stays [draining](crate::proto::wire::Phase::Draining), and is retired again later.
    pub fn retire(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.retire(&mut self.common)) {
            self.blame(id);
        }
        self.peers.reap(id);
    }

    /// Takes no message from now on, since the worker is being dropped.
    pub fn stop_receiving(&mut self) {
        self.common.inbox.close();
        self.peers.iter().for_each(|peer| peer.wire().lane().set_reading(false));
        self.discard_held(PeerId::ANY);
    }

    /// Fails the operations that concern no particular peer.
    pub fn fail_peerless(&mut self, error: &Error) {
        let ops = &mut self.common.ops;
        self.common.inbox.fail_receives(ops, PeerId::ANY, error);
        for id in
            ops.all_pending(|op| op.info().source == PeerId::ANY && op.stage() == Stage::Waiting)
        {
            ops.complete(id, Some(error.clone()));
        }
    }
}
