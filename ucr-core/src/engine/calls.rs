//! The calls that start an operation and have the scheduler look at something on the way.

use std::sync::Arc;
use std::time::Duration;
use ucr_transports::hint::unlikely;

use super::Engine;
use crate::error::Result;
use crate::proto::id::{PeerId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{Received, Started, Watcher};
use crate::proto::peer::Peer;
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::Grant;
use crate::proto::tag::filter::Match;
use crate::proto::tag::inbox::Newcomer;
use crate::proto::tag::send::Envelope;

/// After a direct access of this size, the owner is checked for life at once.
pub const LONG_ACCESS_BYTES: usize = 1 << 20;
/// While receives are in line, one new one in this many looks at the ring. A look at an empty slot
/// takes its cache line from the sender.
const POSTS_PER_LOOK: usize = 8;
/// Every receive of up to this many bytes looks, since such messages are sent faster than received.
const SHORT_BYTES: usize = 48;

/// Whether a receive waits for its message before it looks at the ring.
#[derive(Clone, Copy)]
enum Wait {
    No,
    /// Only while the program trades messages with the peer, one for one.
    InRally,
    AMoment,
}

impl Engine {
    /// Dials a peer that was left to its first use.
    #[inline]
    pub fn dial_if_dormant(&mut self, id: PeerId) {
        if self.connector.is_dormant(id) {
            self.wire_up(|connector, node| connector.dial_dormant(node, id));
        }
    }

    pub fn send(&mut self, id: PeerId, envelope: &Envelope, memory: Memory) -> Result<Started> {
        // A sender that never waits has not read the credit that has come back.
        if self.node.lacks_credit(id, envelope.header.len().saturating_add(memory.len())) {
            if self.node.peer(id).is_some_and(|peer| peer.wire().limits().is_memory) {
                self.read_ring(id);
            } else {
                self.poll_fabric(false);
                self.node.fetch(id);
            }
        }
        self.node.send(id, envelope, memory)
    }

    /// Points the turns at the ring of a source that a receive names.
    #[inline(always)]
    fn expect(&mut self, source: PeerId) {
        if unlikely((source != self.rings.recent()) & (source != PeerId::ANY)) {
            self.rings.favour(&mut self.node, source);
        }
    }

    /// Reads the recent ring for a receive that is being posted. That counts as a turn.
    #[inline(always)]
    fn read_for(
        &mut self,
        space: Space,
        filter: Match,
        memory: &Memory,
        wait: Wait,
    ) -> Option<Received> {
        if self.node.peek(space, filter).is_some() {
            return None;
        }
        self.expect(filter.source);
        let received = self.node.read_for(
            self.rings.recent(),
            Newcomer::new(space, filter, memory)?,
            #[inline(always)]
            |lane| match wait {
                Wait::No => true,
                Wait::InRally => !lane.is_in_rally() || self.rings.await_answer(lane),
                Wait::AMoment => self.rings.spin(lane, &mut self.pace),
            },
        )?;
        self.pace.count_message(received.len);
        Some(received)
    }

    /// Starts a receive for the scope at this depth, or for none at 0. If a task `may_await` it, it
    /// is now and then left to wait, so that the task yields.
    #[inline(always)]
    pub fn receive(
        &mut self,
        scope: (u32, bool),
        space: Space,
        filter: Match,
        memory: Memory,
    ) -> Started {
        self.receive_after(Wait::No, scope, space, filter, memory)
    }

    /// Starts a receive that ends in the queue of completions, unless its message is here. Its caller
    /// may be a binding's blocking call, which has no other way to wait.
    #[inline(always)]
    pub fn post_receive(&mut self, filter: Match, memory: Memory, token: u64) -> Started {
        // Only the library's own handles are in another space, and a constant is quicker.
        let space = Space::User;
        if let Some(room) = memory.whole().filter(|_| self.node.peek(space, filter).is_some())
            // SAFETY: it is the memory of a receive.
            && let Some(received) = unsafe { self.node.take_whole((space, filter.source), (filter.tag, filter.mask), room) }
        {
            return Started::Done(received, 0);
        }
        let started = self.receive_after(Wait::InRally, (0, false), space, filter, memory);
        if let Started::Pending(id) = started {
            self.node.ops().watch(id, Watcher::Queue(token));
        }
        started
    }

    #[inline(always)]
    fn receive_after(
        &mut self,
        wait: Wait,
        (scope, may_await): (u32, bool),
        space: Space,
        filter: Match,
        memory: Memory,
    ) -> Started {
        if (memory.len() <= SHORT_BYTES || self.is_time_to_look(space))
            && (!unlikely(self.pace.is_due()) || !may_await && self.look_around_in_passing())
            && let Some(received) = self.read_for(space, filter, &memory, wait)
        {
            return Started::Done(received, self.node.ops().next_age());
        }
        Started::Pending(self.node.post(scope, space, filter, memory))
    }

    #[inline(always)]
    fn is_time_to_look(&self, space: Space) -> bool {
        let in_line = self.node.in_line(space);
        in_line == 0 || in_line % POSTS_PER_LOOK == POSTS_PER_LOOK - 1
    }

    /// Looks around for a call that is not a turn. False if that is left to a wait, which also runs
    /// the handlers.
    #[cold]
    #[inline(never)]
    fn look_around_in_passing(&mut self) -> bool {
        !self.pace.prefers_network() && !self.node.has_news() && {
            self.look_around(false);
            !self.node.has_news()
        }
    }

    /// Serves a blocking receive whose message is on a ring, or comes within a moment if it `spins`.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        space: Space,
        filter: Match,
        memory: &Memory,
        spins: bool,
    ) -> Option<Received> {
        if self.pace.is_due() && !self.look_around_in_passing() || !self.may_spin() {
            return None;
        }
        self.read_for(space, filter, memory, if spins { Wait::AMoment } else { Wait::No })
    }

    /// Whether the message for a receive can only come on its source's ring, which is empty, and nothing
    /// else needs this worker.
    pub fn awaits_ring(&mut self, space: Space, filter: Match) -> bool {
        let is_empty = |peer: &mut Peer| {
            let wire = peer.wire();
            wire.is_open() && wire.limits().is_memory && !wire.lane().is_readable()
        };
        self.may_spin()
            && self.node.peer(filter.source).is_some_and(is_empty)
            && self.node.peek(space, filter).is_none()
    }

    /// [`Self::receive_now`] for a worker that shares its CPU. Each of its calls may come after a long
    /// time, so it looks around only once for each tick of the clock.
    pub fn receive_from_ring(
        &mut self,
        space: Space,
        filter: Match,
        memory: &Memory,
    ) -> Option<Received> {
        self.keep_time();
        self.may_spin().then(|| self.read_for(space, filter, memory, Wait::No))?
    }

    /// Reads every ring, and does nothing else.
    #[inline]
    pub fn read_all_rings(&mut self) -> bool {
        let recent = self.rings.recent();
        (self.rings.len() > 1 && self.read_all_quiet())
            | (self.node.is_readable(recent) && self.read_ring(recent))
    }

    /// A turn that is sure to look at every ring.
    pub fn progress_everywhere(&mut self) -> bool {
        self.read_all_quiet() | self.progress(true)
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
        self.keep_time();
        // SAFETY: passed on to the caller.
        unsafe { self.node.access_mapped(id, grant, action, piece) }
    }

    /// `ranges` are nonempty, and have been checked against the grant.
    pub fn one_sided(
        &mut self,
        id: PeerId,
        access: (&Arc<Grant>, Action, &[(usize, usize)]),
        memory: Memory,
    ) -> Result<Started> {
        self.keep_time();
        let len = memory.len();
        let started = self.node.one_sided(id, access, memory)?;
        if len >= LONG_ACCESS_BYTES && matches!(started, Started::Done(..)) {
            self.poll(Duration::ZERO);
            self.node.usable(id)?;
        }
        Ok(started)
    }
}
