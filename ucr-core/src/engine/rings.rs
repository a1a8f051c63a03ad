//! The lanes in shared memory that a worker looks at by itself.
//!
//! One of them is the *recent* one, which is looked at in every turn. For the others there is one dense
//! array of watches, so a quiet ring costs two loads and no look-up. Beyond [`MOST_IDLE`] rings, idle
//! ones are *parked*: their peers ring the doorbell, which the poller reports.

use std::collections::HashSet;

use ucr_transports::lane::AnyLane;
use ucr_transports::mm::Watch;

use super::first_look::FirstLook;
use super::pace::Pace;
use super::patience::Patience;
use crate::proto::id::PeerId;
use crate::proto::node::Node;

/// This many rings are watched however idle they are.
pub const MOST_IDLE: usize = 96;
/// A ring is idle after this many ticks of the coarse clock without a frame.
const IDLE_TICKS: u32 = 3;
/// How many watches an idle turn looks at.
const SLICE: usize = 6;
/// A wait spins on the rings this often before it takes whole turns.
const SPINS: u32 = 128;
/// After this many waits that the recent ring has ended, it is expected to end the next too.
const STREAK: u32 = 32;
/// Such a wait looks at other rings as it begins, when no answer can be there yet, and then not for
/// this many spins.
const UNDIVIDED_SPINS: u32 = 32;
/// A wait for an answer outlasts a peer that yields its CPU twice first, as MPICH does.
const ANSWER_SPINS: u32 = 192;

struct Ring {
    watch: Watch,
    peer: PeerId,
    /// The tick in which it last had work.
    active_at: u32,
}

pub struct Rings {
    watched: Vec<Ring>,
    /// By the peer's index: its place in `watched`, if it is there.
    places: Vec<usize>,
    parked: HashSet<PeerId>,
    /// [`PeerId::ANY`] if there is none. Its watch is stale, and ignored.
    recent: PeerId,
    /// Where the next search starts, so that each ring has its turn.
    cursor: usize,
    /// How many watches have been looked at since the last [`Self::search_rest`].
    searched: usize,
    /// Waits since the recent ring last changed.
    streak: u32,
    first_look: FirstLook,
    patience: Patience,
    tick: u32,
}

impl Default for Rings {
    fn default() -> Self {
        let (watched, places, parked) = Default::default();
        Self {
            watched,
            places,
            parked,
            recent: PeerId::ANY,
            cursor: 0,
            searched: 0,
            streak: 0,
            first_look: FirstLook::default(),
            patience: Patience::default(),
            tick: 0,
        }
    }
}

impl Rings {
    #[inline(always)]
    pub fn recent(&self) -> PeerId {
        self.recent
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.watched.len()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    fn place(&self, peer: PeerId) -> Option<usize> {
        let place = *self.places.get(peer.index())?;
        self.watched.get(place).is_some_and(|ring| ring.peer == peer).then_some(place)
    }

    /// The watched peers, each with whether it is idle.
    pub fn peers(&self) -> impl Iterator<Item = (PeerId, bool)> {
        let is_idle = |ring: &Ring| {
            ring.peer != self.recent && self.tick.wrapping_sub(ring.active_at) > IDLE_TICKS
        };
        self.watched.iter().map(move |ring| (ring.peer, is_idle(ring)))
    }

    pub fn on_tick(&mut self) {
        self.tick = self.tick.wrapping_add(1);
    }

    /// Notes that a peer has work, and watches its lane from now on if that is a ring.
    pub fn note_active(&mut self, node: &mut Node, id: PeerId) {
        let Some(wire) = node.peer(id).map(|peer| peer.wire()) else { return };
        if !wire.limits().is_memory || wire.fault().is_some() {
            return;
        }
        if let Some(place) = self.place(id) {
            let ring = &mut self.watched[place];
            ring.active_at = self.tick;
            wire.lane().refresh(&mut ring.watch);
        } else if let Some(watch) = wire.lane().watch() {
            wire.lane().disarm();
            self.parked.remove(&id);
            self.places.resize(self.places.len().max(id.index() + 1), 0);
            self.places[id.index()] = self.watched.len();
            self.watched.push(Ring { watch, peer: id, active_at: self.tick });
            if self.recent == PeerId::ANY {
                self.recent = id;
                node.bring_near(id);
            }
        }
    }

    /// Makes a watched peer the recent one.
    #[cold]
    #[inline(never)]
    pub fn favour(&mut self, node: &mut Node, id: PeerId) {
        if self.place(id).is_some() {
            let former = std::mem::replace(&mut self.recent, id);
            self.streak = 0;
            node.bring_near(id);
            self.note_active(node, former);
            node.peer(id).into_iter().for_each(|peer| peer.wire().lane().disarm());
        }
    }

    /// Stops watching a peer. If it is to be `parked`, its doorbell must be armed.
    pub fn remove(&mut self, node: &mut Node, id: PeerId, parked: bool) {
        if let Some(place) = self.place(id) {
            self.watched.swap_remove(place);
            self.watched.get(place).inspect(|moved| self.places[moved.peer.index()] = place);
        }
        if self.recent == id {
            self.recent = self.watched.first().map_or(PeerId::ANY, |ring| ring.peer);
            node.bring_near(self.recent);
        }
        _ = if parked { self.parked.insert(id) } else { self.parked.remove(&id) };
    }

    /// Looks at the next few quiet rings, and returns one that may have a frame.
    #[inline(always)]
    pub fn search_slice(&mut self) -> Option<PeerId> {
        if self.watched.len() <= 1 { None } else { self.search(SLICE) }
    }

    /// Spins for a moment until the recent ring's `lane` has a frame. It gives up early if another
    /// ring may have one. Each pause counts as a turn, which takes about as long.
    #[inline(always)]
    pub fn spin(&mut self, lane: &mut AnyLane, pace: &mut Pace) -> bool {
        let is_expected = self.streak == STREAK || self.watched.len() == 1;
        let is_timed = is_expected && lane.awaits_answer();
        // Even this look could take the answer's cache line away from the peer.
        let has_frame = if is_timed { lane.has_queued() } else { lane.is_readable() };
        if has_frame {
            return true;
        } else if self.finds_other() {
            return false;
        }
        if is_timed {
            pace.count_turns(self.first_look.pauses());
            self.first_look.wait();
            lane.expect_answer();
        }
        self.streak += u32::from(!is_expected);
        for spins in 0..SPINS {
            if lane.is_readable() {
                self.first_look.learn(if is_timed { spins } else { 0 });
                return true;
            } else if (!is_expected || spins >= UNDIVIDED_SPINS) && self.finds_other() {
                return false;
            }
            pace.count_turns(1);
            std::hint::spin_loop();
        }
        self.first_look.learn(SPINS);
        false
    }

    /// A wait for an answer that is due, which does not look before its time.
    #[inline(always)]
    pub fn await_answer(&mut self, lane: &mut AnyLane) -> bool {
        if !self.patience.waits() {
            return lane.is_readable();
        }
        self.first_look.wait();
        lane.expect_answer();
        for spins in 0..ANSWER_SPINS {
            if lane.is_readable() {
                self.patience.note_answer();
                self.first_look.learn(spins);
                return true;
            }
            std::hint::spin_loop();
        }
        self.patience.note_miss();
        self.first_look.learn(SPINS);
        false
    }

    /// Whether one of the next few quiet rings may have a frame. The next search then finds it first.
    #[inline(always)]
    fn finds_other(&mut self) -> bool {
        self.search_slice().is_some() && {
            (self.cursor, self.searched) = (self.cursor - 1, self.searched - 1);
            true
        }
    }

    /// Looks at up to `most` watches, and stops at one that is raised.
    #[inline(never)]
    fn search(&mut self, most: usize) -> Option<PeerId> {
        let start = if self.cursor < self.watched.len() { self.cursor } else { 0 };
        let rings = &self.watched[start..self.watched.len().min(start + most)];
        let found = rings.iter().position(|it| it.watch.is_raised() && it.peer != self.recent);
        let count = found.map_or(rings.len(), |found| found + 1);
        (self.cursor, self.searched) = (start + count, self.searched.saturating_add(count));
        found.map(|found| rings[found].peer)
    }

    /// Has the next [`Self::search_rest`] look at every ring.
    pub fn forget_searches(&mut self) {
        self.searched = 0;
    }

    /// Goes on through the quiet rings that have not been looked at since it last returned `None`,
    /// and returns the next that may have a frame.
    pub fn search_rest(&mut self) -> Option<PeerId> {
        while let left @ 1.. = self.watched.len().saturating_sub(self.searched) {
            if let Some(peer) = self.search(left) {
                return Some(peer);
            }
        }
        self.searched = 0;
        None
    }
}
