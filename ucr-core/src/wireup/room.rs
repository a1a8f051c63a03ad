//! The room for the handshakes of callers that have not shown the worker's secret.
//!
//! Nobody is disturbed while there is room. When there is none and another caller waits, the socket
//! that has been silent longest makes way. An honest one is told so, and dials again.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ucr_transports::sys::descriptor::{self, Allowance, Counted};
use ucr_transports::sys::socket::Socket;

/// The room of all the workers of this process.
static UNPROVED: Allowance = Allowance::one_in(4);
/// Bounds their memory however many descriptors the process may have.
const MOST_SOCKETS: u64 = 4096;
/// Each listener may have this many sockets in any case, so that a flood at one blocks no other.
pub const ALWAYS_ALLOWED: usize = 4;
/// A socket makes way only when it has been silent for this long.
pub const GRACE: Duration = Duration::from_millis(500);
/// Once a whole roomful has had to make way, the grace is only this much for each socket in the
/// room. So a kernel's queue of 4096 callers passes through within a second.
const HURRIED_GRACE: Duration = Duration::from_micros(200);
const SHORTEST_GRACE: Duration = Duration::from_millis(5);

/// Whether strangers have all the descriptors of an allowance.
pub fn is_spent(allowance: &Allowance) -> bool {
    allowance.taken() >= allowance.most().min(MOST_SOCKETS)
}

/// Whether a socket has taken one of the last descriptors, which are left to the application.
pub fn is_reserved(socket: &Socket) -> bool {
    descriptor::is_among_last(socket, 16)
}

/// When an attempt last made a step, and its index.
pub type Place = (Duration, usize);

struct Occupant {
    listener: usize,
    is_reserved: bool,
    _counted: Counted,
}

#[derive(Default)]
pub struct Room {
    occupants: BTreeMap<Place, Occupant>,
    /// How many of them came through each listener, and how many have a reserved descriptor.
    by_listener: HashMap<usize, usize>,
    reserved: usize,
    /// How many have had to make way since the last calm, and when the last one did.
    evicted: usize,
    evicted_at: Duration,
}

impl Room {
    pub fn len(&self) -> usize {
        self.occupants.len()
    }

    pub fn enter(&mut self, place: Place, listener: usize, socket: &Socket) {
        let is_reserved = is_reserved(socket);
        *self.by_listener.entry(listener).or_default() += 1;
        self.reserved += usize::from(is_reserved);
        self.occupants
            .insert(place, Occupant { listener, is_reserved, _counted: UNPROVED.count() });
    }

    /// Does nothing for an attempt that is not in the room.
    pub fn leave(&mut self, place: Place) {
        if let Some(Occupant { listener, is_reserved, .. }) = self.occupants.remove(&place) {
            self.by_listener.entry(listener).and_modify(|count| *count -= 1);
            self.reserved -= usize::from(is_reserved);
        }
    }

    pub fn note_step(&mut self, place: Place, now: Duration) {
        if let Some(occupant) = self.occupants.remove(&place) {
            self.occupants.insert((now, place.1), occupant);
        }
    }

    pub fn is_full_for(&self, listener: usize) -> bool {
        self.by_listener.get(&listener).is_some_and(|&count| count >= ALWAYS_ALLOWED)
            && (self.reserved > 0 || is_spent(&UNPROVED))
    }

    /// The attempt that is the next to make way, and from when on.
    pub fn next_to_go(&self, now: Duration) -> Option<(Place, Duration)> {
        let (&place, _) = self.occupants.first_key_value()?;
        let grace = match self.evicted >= self.len() && !self.is_calm(now) {
            true => (HURRIED_GRACE * self.len() as u32).clamp(SHORTEST_GRACE, GRACE),
            false => GRACE,
        };
        Some((place, place.0 + grace))
    }

    pub fn note_eviction(&mut self, now: Duration) {
        self.evicted = if self.is_calm(now) { 1 } else { self.evicted + 1 };
        self.evicted_at = now;
    }

    fn is_calm(&self, now: Duration) -> bool {
        now > self.evicted_at + 2 * GRACE
    }
}
