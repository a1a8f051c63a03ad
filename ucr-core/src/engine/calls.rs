//! Starting operations: what the public handles ask of the engine.

use std::rc::Rc;
use std::time::Duration;

use super::Engine;
use crate::error::{Error, Result};
use crate::proto::send::{self, Envelope};
use crate::proto::{mapped, origin, pump, receive};
use crate::state::arrival::Arrival;
use crate::state::credits::Cost;
use crate::state::id::{OpId, PeerId, Space};
use crate::state::kind::{self, Failure};
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Allocator, Ops, Received, Work};
use crate::state::peer::{self, Peer, Phase};
use crate::state::region::{Action, Grant, Step};
use crate::state::wire::Wire;

/// After a direct access of this size, the owner is checked for life at once.
pub const LONG_ACCESS_BYTES: usize = 1 << 20;

/// An operation that has succeeded already, or one that is in flight.
pub enum Started {
    /// A receive comes with the age of its message, as in `Op::age`.
    Done(Received, u64),
    Pending(OpId),
}

impl Started {
    /// An operation that has nothing to report.
    pub const DONE: Self = Self::with_value(0);

    #[inline(always)]
    pub const fn with_value(old: u64) -> Self {
        Self::Done(Received::of(old), 0)
    }
}

impl Engine {
    /// Sends what a call has just queued for a peer, and leaves the rest to `progress`.
    pub fn nudge(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else { return };
        if peer.phase == Phase::Ended {
            return self.peers.reap(id);
        }
        pump::pump(peer, &mut self.hub);
        self.hub.attend(peer);
    }

    pub(super) fn with_peer(
        &mut self,
        id: PeerId,
        start: impl FnOnce(&mut Peer, &mut Ops) -> OpId,
    ) -> Result<Started> {
        let op = start(self.peers.usable(id)?, &mut self.hub.ops);
        self.nudge(id);
        Ok(Started::Pending(op))
    }

    pub fn send(&mut self, id: PeerId, envelope: &Envelope, memory: Memory) -> Result<Started> {
        let peer = self.peers.usable(id)?;
        if memory.len() < peer.eager_below
            && !Cost::eager(envelope.header.len() + memory.len()).fits(peer.credits.available)
        {
            // A sender that never waits has not read the credit that came back.
            self.poll(Duration::ZERO);
            self.progress(false);
        }
        self.with_peer(id, |peer, ops| {
            let op = send::create(peer, ops, envelope, memory);
            peer.outbox.sends.push_back(op);
            op
        })
    }

    /// Starts a receive for the scope at this depth, or 0.
    #[inline(always)]
    pub fn receive(&mut self, scope: u32, space: Space, filter: Match, memory: Memory) -> Started {
        match self.receive_arrived(scope != 0, space, filter, &memory) {
            Some(received) => Started::Done(received, self.hub.ops.next_age()),
            None => Started::Pending(self.post(scope, space, filter, memory)),
        }
    }

    /// Like [`Self::receive`], but leaves the ring to a turn.
    #[inline(never)]
    pub fn post(&mut self, scope: u32, space: Space, filter: Match, memory: Memory) -> OpId {
        if !receive::can_only_wait(&mut self.peers, &mut self.hub, space, filter.source) {
            return self.receive_with(scope, space, filter, memory, None, false);
        }
        let op = self.hub.ops.create_in(scope, filter.source, filter.tag, memory);
        receive::enqueue(&mut self.hub.posted[space.index()], op, space, filter);
        op.id
    }

    #[inline(never)]
    pub fn receive_with(
        &mut self,
        scope: u32,
        space: Space,
        filter: Match,
        memory: Memory,
        allocator: Option<Allocator>,
        private: bool,
    ) -> OpId {
        let op = self.hub.ops.create_in(scope, filter.source, filter.tag, memory);
        (op.allocator, op.private) = (allocator, private);
        let id = op.id;
        if let Some(source) = receive::post(&mut self.peers, &mut self.hub, space, filter, id) {
            self.after_release(source);
        }
        id
    }

    /// A held message has been let go of, which may have left something to send or to free.
    #[inline(always)]
    fn after_release(&mut self, source: PeerId) {
        if self.peers.get(source).is_some_and(|peer| peer.is_unsettled()) {
            self.nudge(source);
        }
    }

    /// Receives a message that was taken out of matching.
    pub fn receive_held(&mut self, arrival: Arrival, memory: Memory) -> Started {
        let source = arrival.info.source;
        let id = self.hub.ops.create(source, 0, memory);
        receive::deliver_held(&mut self.peers, &mut self.hub, arrival, id);
        self.after_release(source);
        Started::Pending(id)
    }

    /// Lets go of a whole message that has been copied out.
    #[inline(always)]
    pub fn let_go(&mut self, arrival: Arrival) {
        let source = arrival.info.source;
        if let Some(peer) = self.peers.get(source) {
            receive::let_go(peer, &mut self.hub, arrival);
            if peer.is_unsettled() {
                self.nudge(source);
            }
        }
    }

    pub fn discard(&mut self, arrival: Arrival) {
        let source = arrival.info.source;
        if let Some(peer) = self.peers.get(source) {
            receive::discard(peer, &mut self.hub, arrival, Failure::Refused);
            self.after_release(source);
        }
    }

    pub(super) fn discard_unexpected(&mut self) {
        while let Some(arrival) = self
            .hub
            .unexpected
            .iter_mut()
            .find_map(|queue| queue.take(Match::any()))
            .or_else(|| self.hub.active.pop_front())
        {
            self.discard(arrival);
        }
    }

    /// An operation that ends when the peer is connected.
    pub fn await_connection(&mut self, id: PeerId) -> Result<Started> {
        let peer = self.peers.get(id).ok_or_else(peer::forgotten)?;
        if peer.lanes.message.is_some() {
            return Ok(Started::DONE);
        }
        self.with_peer(id, |peer, ops| {
            let op = ops.create(id, 0, Memory::EMPTY);
            peer.on_connect.retain(|&earlier| ops.pending(earlier).is_some());
            peer.on_connect.push(op);
            op
        })
    }

    pub fn open(&mut self, id: PeerId, token: u128) -> Result<Started> {
        self.with_peer(id, |peer, ops| {
            let op = ops.create(id, 0, Memory::EMPTY);
            ops.at(op).work = Work::Opening(token);
            peer.control(kind::OPEN, 0, op.0, origin::halves(token));
            op
        })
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
        (offset, local, len): (usize, *mut u8, usize),
    ) -> Option<Result<u64>> {
        self.glance();
        let peer = self.peers.get(id).filter(|it| it.is_open() && it.one_sided.steps.is_empty())?;
        let piece = [(offset, local, len)].into_iter();
        // SAFETY: passed on to the caller.
        unsafe { mapped::access(peer, grant, action, piece, || local.write_bytes(0, len)) }
    }

    /// `ranges` are nonempty, and have been checked against the grant.
    pub fn one_sided(
        &mut self,
        id: PeerId,
        grant: &Rc<Grant>,
        action: Action,
        ranges: &[(usize, usize)],
        memory: Memory,
    ) -> Result<Started> {
        self.glance();
        let peer = self.peers.usable(id)?;
        if ranges.is_empty() {
            return Ok(Started::DONE);
        } else if peer.one_sided.steps.is_empty()
            && let Some(old) = origin::directly(peer, grant, action, ranges, &memory)
        {
            if memory.len() >= LONG_ACCESS_BYTES {
                self.poll(Duration::ZERO);
                self.peers.usable(id)?;
            }
            return old.map(Started::with_value);
        }
        self.with_peer(id, |peer, ops| {
            origin::submit(peer, ops, grant.clone(), action, ranges.to_vec(), memory)
        })
    }

    pub fn fence(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id) {
            origin::fence_steps(peer);
        }
    }

    #[inline(always)]
    pub fn flush_one_sided(&mut self, id: PeerId) -> Result<Started> {
        let Peer { one_sided: queue, unseen, .. } = self.peers.usable(id)?;
        if queue.steps.is_empty() && queue.in_flight == 0 && unseen.is_empty() {
            return Ok(Started::DONE);
        }
        self.after_fence(id, Step::Flush, |peer, ops| {
            ops.create(id, peer.outbox.serial, Memory::EMPTY)
        })
    }

    pub fn notify(&mut self, id: PeerId, envelope: &Envelope, memory: Memory) -> Result<Started> {
        if let Some(cause) = self.peers.usable(id)?.unseen.first(u64::MAX) {
            return Err(origin::withheld(cause));
        }
        self.after_fence(id, Step::Notify, |peer, ops| send::create(peer, ops, envelope, memory))
    }

    #[inline(never)]
    fn after_fence(
        &mut self,
        id: PeerId,
        step: fn(OpId) -> Step,
        create: impl FnOnce(&mut Peer, &mut Ops) -> OpId,
    ) -> Result<Started> {
        self.with_peer(id, |peer, ops| {
            let op = create(peer, ops);
            origin::fence_steps(peer);
            peer.one_sided.steps.push_back(step(op));
            op
        })
    }

    /// Records the failure of an operation that could not start, until the program looks at it.
    #[cold]
    pub fn note_failure(&mut self, id: PeerId, error: Error) -> Error {
        let Some(peer) = self.peers.get(id) else { return error };
        // It counts as an operation, so that a flush which came before it does not report it.
        peer.outbox.serial += 1;
        peer.unseen.note(peer.outbox.serial, &error)
    }

    /// Whether the peer is this worker itself.
    pub fn is_looped(&mut self, id: PeerId) -> bool {
        self.peers.get(id).is_some_and(|peer| matches!(peer.wire, Wire::Looped(_)))
    }
}
