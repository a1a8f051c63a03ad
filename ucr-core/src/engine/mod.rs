//! The loop that drives a worker: it serves the peers, and looks at the sockets and the clock.

mod calls;
mod ending;
mod express;
mod fabric;
mod housekeeping;
mod sleep;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ucr_transports::heap::Heap;
use ucr_transports::sys::clock;
use ucr_transports::sys::poller::Poller;

pub use self::calls::{LONG_ACCESS_BYTES, Started};
use self::housekeeping::Schedule;
use self::sleep::Sleep;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::probe::Facts;
use crate::proto::{dispatch, pump, push, rendezvous};
use crate::state::hub::Hub;
use crate::state::id::{PeerId, Token};
use crate::state::peer::{Peers, Phase};
use crate::wireup::connector::{Connector, Scene};
use crate::wireup::doors::Doors;
use crate::wireup::local::Local;
use crate::wireup::random;

/// With only shared memory in use, the sockets are polled after this many idle turns in a row: long
/// enough that a ping-pong never gets there.
const IDLE_TURNS_PER_POLL: u32 = 512;
/// And after this many turns of any kind, so that a cold peer is heard beside a busy one.
const TURNS_PER_POLL: u32 = 16384;
/// A busy worker looks at the clock after this many turns.
const TURNS_PER_LOOK: u32 = 256;
/// With sockets in use too, they are polled after this many turns while a ring is busy.
const TURNS_PER_SOCKET_POLL: u32 = 16;

pub struct Engine {
    pub peers: Peers,
    pub hub: Hub,
    pub connector: Connector,
    pub sleep: Sleep,
    schedule: Schedule,
    turns: u32,
    idle_turns: u32,
    /// The turn in which a ring last had a frame.
    ring_turn: u32,
    /// Messages or handshakes are expected on sockets.
    on_sockets: bool,
    /// The peers whose messages come on a socket.
    network: BTreeSet<PeerId>,
    tokens: Vec<u64>,
}

impl Engine {
    pub fn new(config: Arc<Config>, facts: Facts, heap: Arc<Heap>) -> Result<Self> {
        let poller = Poller::new().map_err(|error| Error::system("create a poller", error))?;
        let mut local = Local::new(config.clone(), facts)?;
        let doors = Doors::open(&mut local, &poller)?;
        Ok(Self {
            peers: Peers::new(random()? as u64),
            hub: Hub::new(poller, heap, config),
            connector: Connector::new(local, doors),
            sleep: Sleep::default(),
            schedule: Schedule::default(),
            turns: 0,
            idle_turns: 0,
            ring_turn: 0,
            on_sockets: false,
            network: BTreeSet::new(),
            tokens: Vec::new(),
        })
    }

    /// Runs a step of wire-up.
    pub fn wire_up<T>(&mut self, step: impl FnOnce(&mut Connector, &mut Scene) -> T) -> T {
        let result =
            step(&mut self.connector, &mut Scene { peers: &mut self.peers, hub: &mut self.hub });
        self.on_sockets = true;
        self.schedule.hurry();
        result
    }

    /// One turn. With `look`, an idle turn also checks whether the clock has moved.
    #[inline(always)]
    pub fn progress(&mut self, look: bool) -> bool {
        let worked = self.serve_hot();
        self.turns = self.turns.wrapping_add(1);
        self.idle_turns = if worked { 0 } else { self.idle_turns.wrapping_add(1) };
        let due = self.turns.is_multiple_of(TURNS_PER_LOOK)
            || !worked && (look || self.idle_turns.is_multiple_of(IDLE_TURNS_PER_POLL));
        if due || self.on_sockets | self.hub.on_fabric {
            self.look_around(due, worked) | worked
        } else {
            worked
        }
    }

    #[inline(always)]
    fn serve_hot(&mut self) -> bool {
        let (mut worked, mut index) = (false, 0);
        while let Some(&id) = self.hub.hot.get(index) {
            index += 1;
            let Some(peer) = self.peers.get(id) else { continue };
            if peer.wire.link().is_some_and(|link| link.is_readable()) && peer.fault.is_none() {
                (worked, self.ring_turn, peer.idle_ticks) = (true, self.turns, 0);
                express::read_ring(peer, &mut self.hub);
            }
            if peer.busy | peer.readable {
                worked |= self.serve_rest(id);
            }
        }
        worked
    }

    /// A peer's turn, apart from its ring.
    fn serve_rest(&mut self, id: PeerId) -> bool {
        let (Some(peer), hub) = (self.peers.get(id), &mut self.hub) else { return false };
        let mut worked = std::mem::take(&mut peer.readable) && dispatch::read_socket(peer, hub);
        if peer.busy {
            worked |= pump::pump(peer, hub);
        }
        if peer.fault.is_none() {
            worked |= push::push(peer, &mut hub.ops) | rendezvous::pull(peer, &mut hub.ops);
        }
        if worked {
            peer.idle_ticks = 0;
        }
        if peer.fault.is_some() {
            self.retire(id);
            return true;
        } else if let Phase::Closing { .. } = peer.phase {
            // The peer may have begun it.
            self.schedule.note_close();
        }
        worked
    }

    #[inline(never)]
    fn look_around(&mut self, due: bool, worked: bool) -> bool {
        if self.hub.on_fabric && self.serve_fabric(false) {
            // Answers leave in this same turn.
            self.serve_hot();
            self.idle_turns = 0;
            self.look_at_sockets(due, true);
            return true;
        }
        self.look_at_sockets(due, worked)
    }

    fn look_at_sockets(&mut self, due: bool, worked: bool) -> bool {
        let ring_busy = self.turns.wrapping_sub(self.ring_turn) < IDLE_TURNS_PER_POLL;
        let socket_turn = self.turns.is_multiple_of(TURNS_PER_SOCKET_POLL);
        let idle_long = !worked && self.idle_turns.is_multiple_of(IDLE_TURNS_PER_POLL);
        if due && self.schedule.has_ticked(clock::coarse()) {
            self.poll(Duration::ZERO) | self.on_tick()
        } else if self.on_sockets && socket_turn
            || idle_long
            || self.turns.is_multiple_of(TURNS_PER_POLL)
        {
            self.poll(Duration::ZERO)
        } else if !self.on_sockets || ring_busy || worked {
            false
        } else if let (1, Some(&only), false) =
            (self.network.len(), self.network.first(), self.connector.is_active())
        {
            // Reading the only socket outright saves asking the poller first.
            self.on_socket(only);
            self.serve_rest(only)
        } else {
            self.poll(Duration::ZERO)
        }
    }

    /// Notices a dead peer within a clock tick, for callers that otherwise need no progress.
    #[inline]
    pub fn glance(&mut self) {
        if self.schedule.has_ticked(clock::coarse()) {
            self.poll(Duration::ZERO);
            self.on_tick();
        }
    }

    fn on_socket(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id) {
            peer.readable = true;
            peer.busy |= peer.watching_writes;
            self.hub.attend(peer);
        }
    }

    /// Waits up to `timeout` for the sockets, handles them, and tells whether anything happened.
    pub fn poll(&mut self, timeout: Duration) -> bool {
        let mut tokens = std::mem::take(&mut self.tokens);
        if let Err(error) = self.hub.poller.wait(timeout, &mut tokens) {
            self.fail_all(&Error::system("wait for the sockets", error));
        }
        let any = !tokens.is_empty();
        let mut worked = false;
        for token in tokens.drain(..).map(Token::decode) {
            worked |=
                !matches!(token, Token::Socket(_) | Token::Wake | Token::Timer | Token::Fabric);
            match token {
                Token::Timer => {}
                Token::Wake => worked |= self.sleep.silence(),
                Token::Door(door) => {
                    self.wire_up(|connector, scene| connector.on_door(scene, door))
                }
                Token::Attempt(index) => {
                    self.wire_up(|connector, scene| connector.on_attempt(scene, index))
                }
                Token::Socket(id) => self.on_socket(id),
                Token::Fabric => worked |= self.serve_fabric(true),
                Token::Exit(id) => {
                    if let Some(peer) = self.peers.get(id) {
                        dispatch::hang_up(
                            peer,
                            &mut self.hub,
                            "the peer has exited or died without closing the endpoint",
                        );
                        self.hub.attend(peer);
                    }
                }
            }
        }
        self.tokens = tokens;
        worked |= self.hub.on_fabric && self.serve_fabric(false);
        if worked {
            self.note_network_peers();
        }
        any && self.serve_hot() || worked
    }

    /// New peers are hot, so this finds them without a walk through all.
    fn note_network_peers(&mut self) {
        for &id in &self.hub.hot {
            match self.peers.get(id).is_some_and(|peer| peer.wire.is_on_socket()) {
                true => self.network.insert(id),
                false => self.network.remove(&id),
            };
        }
        self.on_sockets = !self.network.is_empty() || self.connector.is_active();
    }
}
