//! When a receive may take its message straight from a ring, without an entry in any table.
//!
//! Each message taken this way counts as a turn, so the rest of the worker is served all the same.

use super::{Engine, TURNS_PER_LOOK};
use crate::proto::{dispatch, express};
use crate::state::hub::Hub;
use crate::state::id::{PeerId, Space};
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::Received;
use crate::state::peer::{Peer, Peers};

/// A blocking call watches one ring for a few microseconds before it serves everything in turn.
const LOOKS: u32 = 128;
/// While receives wait, one new one in this many looks at the ring. A look at an empty slot takes
/// its cache line from the sender.
const POSTS_PER_LOOK: usize = 8;

/// The peer whose ring a receive from `source` would read.
#[inline(always)]
fn sender<'a>(peers: &'a mut Peers, hub: &Hub, source: PeerId) -> Option<&'a mut Peer> {
    let source = match hub.hot[..] {
        [only] if source == PeerId::ANY => only,
        _ => source,
    };
    peers.get(source).filter(|peer| peer.hot && !peer.busy && peer.fault.is_none())
}

impl Engine {
    #[inline(always)]
    fn is_due_a_turn(&self) -> bool {
        self.turns.wrapping_add(1).is_multiple_of(TURNS_PER_LOOK)
    }

    #[inline(always)]
    fn must_look_elsewhere(&self) -> bool {
        self.on_sockets | self.hub.on_fabric || self.is_due_a_turn()
    }

    /// Whether nothing but shared memory needs attention.
    #[inline(always)]
    fn has_only_rings(&self) -> bool {
        !self.must_look_elsewhere() && !self.hub.has_news()
    }

    /// A turn that first waits a moment for a frame, if only one ring can bring anything.
    #[inline(always)]
    pub fn watch(&mut self) -> bool {
        if self.has_only_rings()
            && let Some(peer) = sender(&mut self.peers, &self.hub, PeerId::ANY)
            && !peer.readable
            && peer.wire.link().is_some_and(|link| link.watch(LOOKS))
        {
            (self.ring_turn, self.idle_turns, peer.idle_ticks) = (self.turns, 0, 0);
            self.turns = self.turns.wrapping_add(1);
            read_ring(peer, &mut self.hub);
            if peer.busy | peer.readable {
                let id = peer.id;
                self.serve_rest(id);
            }
            return true;
        }
        self.progress(false)
    }

    /// Serves a blocking receive, if nothing else needs attention.
    #[inline(always)]
    pub fn receive_express(
        &mut self,
        space: Space,
        filter: Match,
        memory: &Memory,
        spin: bool,
    ) -> Option<Received> {
        let hub = &self.hub;
        let first =
            hub.posted[space.index()].is_empty() && hub.unexpected[space.index()].is_empty();
        if !first || !self.has_only_rings() {
            return None;
        }
        let peer = sender(&mut self.peers, hub, filter.source)?;
        (self.turns, self.idle_turns, peer.idle_ticks) = (self.turns.wrapping_add(1), 0, 0);
        if !peer.wire.link()?.watch(if spin { LOOKS } else { 0 }) {
            return None;
        }
        // SAFETY: it is a receive's memory.
        unsafe { express::receive(peer, space, filter, memory.whole()?) }
    }

    /// Serves a new receive whose message is the next in the ring.
    #[inline(always)]
    pub(super) fn receive_arrived(
        &mut self,
        scoped: bool,
        space: Space,
        filter: Match,
        memory: &Memory,
    ) -> Option<Received> {
        if !self.hub.posted[space.index()].is_empty()
            && !self.catch_up(scoped, space, filter.source)
            || !self.hub.unexpected[space.index()].is_empty()
            || self.must_look_elsewhere()
        {
            return None;
        }
        let peer = sender(&mut self.peers, &self.hub, filter.source)?;
        // SAFETY: it is a receive's memory.
        let received = unsafe { express::receive(peer, space, filter, memory.whole()?) }?;
        (self.turns, self.idle_turns, peer.idle_ticks) = (self.turns.wrapping_add(1), 0, 0);
        Some(received)
    }

    /// Now and then fills the receives that wait, and tells whether none is left.
    #[inline(always)]
    fn catch_up(&mut self, scoped: bool, space: Space, source: PeerId) -> bool {
        let waiting = self.hub.posted[Space::User.index()].in_order().len();
        waiting % POSTS_PER_LOOK == POSTS_PER_LOOK - 1
            && space == Space::User
            && self.fill_waiting(scoped, source)
    }

    #[inline(never)]
    fn fill_waiting(&mut self, scoped: bool, source: PeerId) -> bool {
        if !self.is_due_a_turn() {
            let Some(peer) = sender(&mut self.peers, &self.hub, source) else { return false };
            express::fill_posted(peer, &mut self.hub);
        } else if scoped && !self.hub.has_news() {
            // Otherwise the turn is left to a wait, which runs handlers and lets a task yield.
            self.progress(false);
        }
        self.hub.posted[Space::User.index()].is_empty()
    }
}

/// Out of line, so that an idle turn stays small.
#[inline(never)]
pub(super) fn read_ring(peer: &mut Peer, hub: &mut Hub) {
    let awaited = !hub.posted[Space::User.index()].is_empty();
    if !(awaited && express::fill_posted(peer, hub) || express::hold_active(peer, hub)) {
        dispatch::read_ring(peer, hub);
    }
}
