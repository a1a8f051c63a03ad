//! Starting one-sided operations.

use std::sync::Arc;

use super::Node;
use crate::error::{Error, Result};
use crate::proto::frames::Relocated;
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Started};
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::Grant;
use crate::proto::rma::origin::{self, Ranges, Step};
use crate::proto::tag::send::Envelope;

impl Node {
    /// Presents a key. The operation's product is an `Arc<Grant>`.
    pub fn open_window(&mut self, id: PeerId, key: u128) -> Result<Started> {
        self.start(id, |peer, ops| peer.origin.grants().open(&mut peer.conn.wire, ops, key))
    }

    /// Does a short operation on the spot, if the window is mapped for it and nothing comes first.
    ///
    /// # Safety
    /// The `len` bytes at `offset` lie within the grant, and `local` is the operation's memory for them.
    #[inline(always)]
    pub unsafe fn access_mapped(
        &mut self,
        id: PeerId,
        grant: &Grant,
        action: Action,
        piece: (usize, *mut u8, usize),
    ) -> Option<Result<u64>> {
        let peer = self.peers.get(id).filter(|peer| peer.conn.wire.is_open())?;
        // SAFETY: passed on to the caller.
        unsafe { peer.origin.access_mapped(&mut peer.conn, grant, action, piece) }
    }

    /// `ranges` have been checked against the grant.
    pub fn one_sided(
        &mut self,
        id: PeerId,
        access: (&Arc<Grant>, Action, &Ranges),
        memory: Memory,
    ) -> Result<Started> {
        self.usable(id)?;
        let peer = self.peers.get(id).ok_or_else(ops::forgotten)?;
        if access.2.is_empty() {
            return Ok(Started::DONE);
        }
        let was_settled = peer.origin.is_settled();
        match peer.origin.start(&mut peer.conn, &mut self.common.ops, access, memory) {
            Ok(result) => result.map(Started::with_value),
            Err(op) => {
                if was_settled {
                    peer.was_unflushed = true;
                    self.note_unflushed(id);
                }
                self.nudge(id);
                Ok(Started::Pending(op))
            }
        }
    }

    fn note_unflushed(&mut self, id: PeerId) {
        if self.unflushed.len() == self.unflushed.capacity() {
            self.prune_unflushed();
            self.unflushed.reserve(self.unflushed.len());
        }
        self.unflushed.push(id);
    }

    fn prune_unflushed(&mut self) {
        self.unflushed.sort_unstable();
        self.unflushed.dedup();
        self.unflushed.retain(|&id| {
            self.peers.get(id).is_some_and(|peer| {
                !peer.origin.is_settled() || peer.conn.delivery.first_unseen().is_some()
            })
        });
    }

    pub fn fence(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id) {
            peer.origin.fence(None);
        }
    }

    /// A fence for every peer that has one-sided operations in flight.
    pub fn fence_all(&mut self) {
        self.prune_unflushed();
        for &id in &self.unflushed {
            self.peers.get(id).into_iter().for_each(|peer| peer.origin.fence(None));
        }
    }

    /// Ends when the peer's one-sided operations so far have taken effect.
    #[inline(always)]
    pub fn flush_one_sided(&mut self, id: PeerId) -> Result<Started> {
        let peer = self.usable(id)?;
        if peer.origin.is_settled() && !peer.conn.delivery.may_have_unseen() {
            return Ok(Started::DONE);
        }
        self.start_flush_one_sided(id)
    }

    #[inline(never)]
    fn start_flush_one_sided(&mut self, id: PeerId) -> Result<Started> {
        self.start(id, |peer, ops| {
            let op = peer.conn.delivery.create_flush(&peer.conn.wire, ops);
            peer.origin.fence(Some(Step::Flush(op)));
            op
        })
    }

    /// The same for every peer. It costs nothing for those that have no such operations.
    pub fn flush_all_one_sided(&mut self) -> Started {
        self.prune_unflushed();
        let mut parts = Vec::new();
        if let Some(error) = self.peers.unseen.report(u64::MAX) {
            parts.push(self.failed_part(PeerId::ANY, error));
        }
        for id in self.unflushed.clone() {
            let peer = self.peers.get(id);
            let unseen = peer
                .filter(|it| it.conn.wire.is_retired())
                .map(|it| it.conn.delivery.report_unseen(u64::MAX));
            let started = match unseen {
                Some(unseen) => unseen.map_or(Ok(Started::DONE), Err),
                None => self.flush_one_sided(id).or_else(|_| self.flush(id)),
            };
            match started {
                Ok(Started::Pending(part)) => parts.push(part),
                Ok(Started::Done(..)) => {}
                Err(error) => parts.push(self.failed_part(id, error)),
            }
        }
        self.common.ops.join(&parts)
    }

    fn failed_part(&mut self, id: PeerId, error: Error) -> OpId {
        let part = self.common.ops.create(id, 0, Memory::EMPTY);
        self.common.ops.complete(part, Some(error));
        part
    }

    /// Sends a message once the peer's one-sided operations so far have taken effect.
    pub fn notify(&mut self, id: PeerId, envelope: &Envelope, memory: Memory) -> Result<Started> {
        if let Some(cause) = self.usable(id)?.conn.delivery.first_unseen() {
            return Err(origin::withheld(cause));
        }
        self.start(id, |peer, ops| {
            let op = peer.sender.create(&mut peer.conn, ops, envelope, memory);
            peer.origin.fence(Some(Step::Notify(op)));
            op
        })
    }

    /// Tells a peer that a window has new pages, with their file if it can. True if it has.
    pub fn tell_relocated(
        &mut self,
        id: PeerId,
        key: u128,
        steps: u64,
        file: Option<std::os::fd::BorrowedFd>,
    ) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let has_file = peer.target.admission().tell_relocated(
            &mut peer.conn.wire,
            Relocated { steps, key },
            file,
        );
        self.agenda.note(peer);
        has_file
    }
}
