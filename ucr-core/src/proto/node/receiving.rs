//! Starting receives, and what a worker does with the messages that it holds.

use ucr_transports::copy::copy;
use ucr_transports::lane::AnyLane;

use super::Node;
use crate::error::Result;
use crate::proto::frames::Failure;
use crate::proto::id::{OpId, PeerId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{Allocator, Received};
use crate::proto::peer::{Common, Peer};
use crate::proto::tag::arrival::Arrival;
use crate::proto::tag::filter::Match;
use crate::proto::tag::inbox::{Newcomer, discard_payload};
use crate::proto::wire::Phase;

impl Node {
    /// How many receives wait that no message has passed over.
    #[inline(always)]
    pub fn in_line(&self, space: Space) -> usize {
        self.common.inbox.in_line(space)
    }

    /// The oldest held message that `filter` accepts.
    #[inline(always)]
    pub fn peek(&mut self, space: Space, filter: Match) -> Option<Received> {
        self.common.inbox.peek(space, filter)
    }

    /// Takes that message out of matching.
    pub fn take(&mut self, space: Space, filter: Match) -> Option<Arrival> {
        self.common.inbox.take(space, filter)
    }

    /// Copies that message out and lets go of it, if it is here and fits.
    ///
    /// # Safety
    /// The room is writable.
    #[inline(never)]
    pub unsafe fn take_whole(
        &mut self,
        (space, source): (Space, PeerId),
        (tag, mask): (u64, u64),
        room: *mut [u8],
    ) -> Option<Received> {
        let filter = Match { mask, tag, source };
        let arrival = self.common.inbox.take_whole(space, filter, room.len())?;
        let (received, payload) = (arrival.received(), arrival.parts().1.unwrap_or_default());
        // SAFETY: it fits, and the caller vouches for the rest.
        unsafe { copy(payload.as_ptr(), room.cast(), payload.len()) };
        self.let_go(arrival);
        Some(received)
    }

    /// Reads a peer's lane for a receive that is being posted, and for which no message is held.
    /// `wait` may first wait for a frame, and tells whether to go on.
    #[inline(always)]
    pub fn read_for(
        &mut self,
        id: PeerId,
        newcomer: Newcomer,
        wait: impl FnOnce(&mut AnyLane) -> bool,
    ) -> Option<Received> {
        let peer = self.peers.get(id)?;
        if !wait(peer.wire().lane()) {
            return None;
        }
        let received = peer.read_for(&mut self.common, newcomer);
        self.agenda.note(peer);
        received
    }

    /// Whether a message from this source, or from any, may still come.
    #[inline(always)]
    fn may_come(&mut self, source: PeerId) -> bool {
        match source {
            PeerId::ANY => self.job_abort.is_none(),
            _ => self.peers.get(source).is_some_and(|peer| !peer.wire().has_finished_sending()),
        }
    }

    /// Why no message will come from this source, if none will. With `is_needed`, that is a failure
    /// for which a rank gets the blame.
    fn check_source(&mut self, source: PeerId, is_needed: bool) -> Result<()> {
        match (self.may_come(source), source, self.peers.get(source)) {
            (true, ..) => Ok(()),
            (_, PeerId::ANY, _) => self.job_abort.clone().map_or(Ok(()), Err),
            (_, _, Some(peer)) if !is_needed => Err(peer.wire().refusal()),
            _ => Err(self.refuse(source)),
        }
    }

    /// The same for a probe that has found nothing, which counts as waiting for that source.
    pub fn note_probe(&mut self, source: PeerId, is_needed: bool) -> Result<()> {
        self.common.inbox.note_probe(Some(source));
        self.check_source(source, is_needed)
    }

    /// Starts a receive for the scope at this depth, or for none at 0.
    #[inline(always)]
    pub fn post(&mut self, scope: u32, space: Space, filter: Match, memory: Memory) -> OpId {
        match memory.whole() {
            Some(run) => {
                self.post_run(scope, (space, filter.source), (filter.tag, filter.mask), run)
            }
            None => self.post_with(scope, (space, filter.copied()), memory, None, false),
        }
    }

    /// All comes in words and pairs: a structure would be copied through the stack, and that waits
    /// for the last message's copy.
    #[inline(never)]
    fn post_run(
        &mut self,
        scope: u32,
        (space, source): (Space, PeerId),
        (tag, mask): (u64, u64),
        run: *mut [u8],
    ) -> OpId {
        let filter = Match { mask, tag, source };
        // SAFETY: it is the caller's `Memory`, put together again.
        let memory = unsafe { Memory::new(run.cast::<u8>(), run.len()) };
        if self.peek(space, filter).is_some() || !self.may_come(filter.source) {
            return self.post_with(scope, (space, filter), memory, None, false);
        }
        let op = self.common.ops.create_in(scope, filter.source, filter.tag, memory);
        self.common.inbox.post(op, space, filter);
        op.id()
    }

    /// The same for a receive that may allocate its own memory, or have a deadline.
    #[inline(never)]
    pub fn post_with(
        &mut self,
        scope: u32,
        (space, filter): (Space, Match),
        memory: Memory,
        allocator: Option<Allocator>,
        has_deadline: bool,
    ) -> OpId {
        let op = self.common.ops.create_in(scope, filter.source, filter.tag, memory);
        op.configure(allocator, has_deadline);
        let id = op.id();
        if let Some(arrival) = self.take(space, filter) {
            self.deliver(arrival, id);
        } else if let Err(error) = self.check_source(filter.source, true) {
            self.common.ops.complete(id, Some(error));
        } else {
            self.common.inbox.post(self.common.ops.at(id), space, filter);
        }
        id
    }

    pub(super) fn deliver(&mut self, arrival: Arrival, id: OpId) {
        let source = arrival.received().source;
        let from = self.peers.get(source).map(Peer::source);
        self.common.inbox.deliver(from, &mut self.common.ops, arrival, id);
        self.after_letting_go(source);
    }

    /// A held message has been let go of, which may have left something to send or to forget.
    #[inline(always)]
    fn after_letting_go(&mut self, source: PeerId) {
        let wire = self.peers.get(source).map(Peer::wire);
        if wire.is_some_and(|wire| wire.has_work() || wire.phase() == Phase::Ended) {
            self.nudge(source);
        }
    }

    /// Receives a message that was taken out of matching.
    pub fn receive_taken(&mut self, arrival: Arrival, memory: Memory) -> OpId {
        let id = self.common.ops.create(arrival.received().source, 0, memory);
        self.deliver(arrival, id);
        id
    }

    /// Lets go of a whole message that has been copied out.
    #[inline(always)]
    pub fn let_go(&mut self, arrival: Arrival) {
        let source = arrival.received().source;
        if let Some(peer) = self.peers.get(source) {
            self.common.inbox.let_go(&mut peer.conn, arrival);
            if peer.wire().has_work() || peer.wire().phase() == Phase::Ended {
                self.nudge(source);
            }
        }
    }

    /// Drops a message, and tells a sender that still waits.
    #[inline]
    pub fn discard(&mut self, arrival: Arrival) {
        let (source, Common { ops, inbox, .. }) = (arrival.received().source, &mut self.common);
        match self.peers.get(source) {
            _ if arrival.parts().1.is_some() => return self.let_go(arrival),
            Some(peer) => inbox.discard(&mut peer.conn, ops, arrival, Failure::Refused),
            None => discard_payload(ops, &arrival),
        }
        self.after_letting_go(source);
    }

    /// Drops every message from this source, or from any, that no receive or handler has been given.
    pub(super) fn discard_held(&mut self, source: PeerId) {
        self.common.inbox.take_all(source).into_iter().for_each(|arrival| self.discard(arrival));
    }

    #[inline(always)]
    pub fn active_count(&self) -> usize {
        self.common.inbox.active_count()
    }

    /// The next active message for a handler.
    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Arrival> {
        self.common.inbox.next_active()
    }

    /// Keeps an active message whose handler is missing or running, until its id is resumed.
    pub fn park_active(&mut self, arrival: Arrival) {
        self.common.inbox.park_active(arrival);
    }

    pub fn resume_active(&mut self, id: u16) {
        self.common.inbox.resume_active(id);
    }
}
