//! A scripted lane and scripted bulk methods, for simulating several workers on one thread.
//!
//! A [`Link`] joins two sides, 0 and 1. Its holder, the script, plays the kernel, the network and the
//! devices: nothing but a frame in memory moves until it says so. All else is drawn from its seed.

mod bulk;
mod lane;

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

pub use self::bulk::Method;
use crate::bulk::Bulk;
use crate::frame::Header;
use crate::lane::{AnyLane, Event, Limits};

/// How a link behaves.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// What its lanes say of themselves. Unless they are in memory, they are like sockets.
    pub limits: Limits,
    /// The unread bytes that each direction holds. A socket buffers as many again in its process.
    pub room: usize,
    /// Of 256 frames that follow unread ones, about this many find no room all the same.
    pub refusals: u8,
    /// Of 256 transfers by a bulk method, about this many are refused or fail.
    pub failures: u8,
}

/// One side of a link, and what it has sent.
#[derive(Default)]
struct Side {
    /// In memory: the frames that the other side has not released.
    ring: VecDeque<(Header, Vec<u8>)>,
    /// On a socket: the bytes that are still in this process, under way, and at the other's host.
    backlog: Vec<u8>,
    flying: Vec<u8>,
    arrived: Vec<u8>,
    watches_room: bool,
    is_reading: bool,
    /// It sends nothing more, and the other's host has learnt of that.
    is_stopped: bool,
    has_hung_up: bool,
    is_dead: bool,
    withdrawals: u64,
    /// Invitations of this side can no longer be written to.
    has_shut_out: bool,
    transfers: VecDeque<bulk::Started>,
    events: VecDeque<Event>,
}

struct State {
    habits: Habits,
    rng: Rng,
    sides: [Side; 2],
    regions: Vec<bulk::Region>,
    claims: Vec<bulk::Claim>,
}

impl State {
    fn fails(&mut self) -> bool {
        self.rng.u8(..) < self.habits.failures
    }

    /// How many more bytes the kernel takes from this side's socket.
    fn socket_room(&self, side: usize) -> usize {
        let Side { flying, arrived, .. } = &self.sides[side];
        self.habits.room.saturating_sub(flying.len() + arrived.len())
    }
}

/// All that lies between two workers.
#[derive(Clone)]
pub struct Link(Arc<Mutex<State>>);

impl Link {
    /// A link on which nothing has been sent.
    pub fn new(habits: Habits, seed: u64) -> Self {
        let (sides, regions, claims) = Default::default();
        let state = State { habits, rng: Rng::with_seed(seed), sides, regions, claims };
        Self(Arc::new(Mutex::new(state)))
    }

    /// The lane of one side. The other may have been sending already.
    pub fn lane(&self, side: usize) -> AnyLane {
        AnyLane::Boxed(Box::new(lane::SimLane::new(self.clone(), side)))
    }

    /// A bulk method of one side.
    ///
    /// # Safety
    /// All memory that is described over this link must stay allocated while either side has a
    /// method. A real method would fault on freed memory, but this one copies with plain loads.
    pub unsafe fn method(&self, side: usize, method: Method) -> Box<dyn Bulk> {
        Box::new(bulk::SimBulk::new(self.clone(), side, method))
    }

    /// Carries up to `most` of a side's bytes to the other's host, and after the last of them the
    /// news that it has stopped. True if there was anything to carry.
    pub fn deliver(&self, side: usize, most: usize) -> bool {
        let sides = &mut self.0.lock().sides;
        let (is_heard, from) = (!sides[1 - side].is_stopped, &mut sides[side]);
        let len = most.min(from.flying.len());
        if is_heard {
            from.arrived.extend_from_slice(&from.flying[..len]);
        }
        from.flying.drain(..len);
        len > 0 || from.is_stopped && !std::mem::replace(&mut from.has_hung_up, true)
    }

    /// Has the device end the oldest transfer of a side. False if there is none.
    pub fn end_transfer(&self, side: usize) -> bool {
        self.0.lock().end_transfer(side).is_some()
    }

    /// Whether a poller would report this side's lane.
    pub fn is_ready(&self, side: usize) -> bool {
        let state = self.0.lock();
        let (ours, theirs) = (&state.sides[side], &state.sides[1 - side]);
        !theirs.arrived.is_empty()
            || theirs.has_hung_up
            || !ours.events.is_empty()
            || ours.watches_room && state.socket_room(side) > 0
    }

    /// Stops a side, whether or not its lane has been made. What it has buffered is lost.
    pub fn stop(&self, side: usize) {
        let ours = &mut self.0.lock().sides[side];
        (ours.is_stopped, ours.withdrawals) = (true, u64::MAX);
        (ours.backlog, ours.transfers) = Default::default();
    }

    /// Ends a side's process. Its socket may be reset, which loses bytes that are under way.
    pub fn kill(&self, side: usize) {
        let State { sides, rng, .. } = &mut *self.0.lock();
        let ours = &mut sides[side];
        ours.flying.truncate(rng.usize(..=ours.flying.len()));
        (ours.is_stopped, ours.is_dead) = (true, true);
        (ours.backlog, ours.transfers) = Default::default();
    }
}
