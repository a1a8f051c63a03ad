//! Starting sends, and ending them early.

use ucr_transports::frame::Sent;

use super::Node;
use crate::error::Result;
use crate::proto::credit::Cost;
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Stage, Started};
use crate::proto::tag::send::Envelope;

impl Node {
    /// Whether this is a send that its peer has been told of, and has not asked for.
    pub fn is_announced(&mut self, id: OpId) -> bool {
        let ops = &mut self.common.ops;
        let peer = ops.pending(id).and_then(|op| self.peers.get(op.info().source));
        peer.is_some_and(|peer| peer.sender.is_announced(&peer.conn.wire, ops, id))
    }

    /// The fast path: puts a small message straight into the lane's memory, or does nothing.
    #[inline(always)]
    pub fn send_inline(&mut self, id: PeerId, envelope: &Envelope, payload: &[u8]) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        peer.sender.send_inline(&mut peer.conn, envelope, payload)
    }

    /// Hands a small message to any lane, or does nothing.
    pub fn try_send(&mut self, id: PeerId, envelope: &Envelope, payload: &[u8]) -> Result<bool> {
        let peer = self.usable(id)?;
        let is_sent = peer.sender.try_send(&mut peer.conn, envelope, payload);
        self.attend(id);
        Ok(is_sent)
    }

    /// Whether a message of `len` bytes would be eager but for the credit.
    pub fn lacks_credit(&mut self, id: PeerId, len: usize) -> bool {
        self.peers.get(id).is_some_and(|peer| {
            len < peer.sender.eager_below() && !peer.conn.credit.covers(Cost::eager(len))
        })
    }

    /// A small message that the lane takes for good needs no operation.
    pub fn send(&mut self, id: PeerId, envelope: &Envelope, memory: Memory) -> Result<Started> {
        let peer = self.usable(id)?;
        let sent = memory.as_slice().and_then(|it| peer.sender.offer(&mut peer.conn, envelope, it));
        if sent == Some(Sent::Gone) {
            self.nudge(id);
            return Ok(Started::DONE);
        }
        let peer = self.peers.get(id).ok_or_else(ops::forgotten)?;
        let op = peer.sender.create(&mut peer.conn, &mut self.common.ops, envelope, memory);
        match sent {
            Some(sent) => peer.sender.on_left(&mut peer.conn, &mut self.common.ops, op, sent),
            None if peer.sender.announce_at_once(&mut peer.conn, &mut self.common.ops, op) => {
                self.agenda.note(peer);
                return Ok(Started::Pending(op));
            }
            None => peer.sender.enqueue(op),
        }
        self.nudge(id);
        Ok(Started::Pending(op))
    }

    /// Frees the memory of an operation whose caller is unwinding. True if it goes on without.
    pub fn interrupt(&mut self, id: OpId) -> bool {
        let ops = &mut self.common.ops;
        let Some((stage, source)) = ops.pending(id).map(|op| (op.stage(), op.info().source)) else {
            return false;
        };
        let (Stage::Sending { .. }, Some(peer)) = (stage, self.peers.get(source)) else {
            self.cancel(id, true);
            return false;
        };
        let goes_on = peer.sender.interrupt(&mut peer.conn, ops, id);
        self.agenda.note(peer);
        goes_on
    }

    /// A send's place among its peer's operations, and whether the application has cancelled it.
    pub fn send_status(&mut self, id: OpId) -> Option<(u64, bool)> {
        let peer = self.peers.get(self.common.ops.pending(id)?.info().source)?;
        peer.sender.status(&peer.conn.wire, &mut self.common.ops, id)
    }

    /// Tells the receiver that a scope's end waits for this send. False if it is not announced yet.
    pub fn tell_awaited(&mut self, id: OpId) -> bool {
        let Some(peer) = self.peers.get(self.common.ops.at(id).info().source) else { return true };
        let is_told = peer.sender.tell_awaited(&mut peer.conn.wire, &mut self.common.ops, id);
        self.agenda.note(peer);
        is_told
    }
}
