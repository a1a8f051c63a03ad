//! The room for the handshakes of callers that have not shown the worker's secret.
//!
//! Nobody is disturbed while there is room. When there is none and another caller waits, the socket
//! that has been silent longest makes way. An honest caller is told so, and dials again.
//!
//! The workers' own listeners have one room and the application's another. A local client passes
//! through both, and would otherwise wait for the place that it holds itself.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ucr_transports::sys::descriptor::{self, Allowance, Counted};
use ucr_transports::sys::socket::Socket;

/// All the workers of this process share these.
static AT_OWN_LISTENERS: Allowance = Allowance::one_in(8);
static AT_PUBLIC_LISTENERS: Allowance = Allowance::one_in(4);
/// Bounds the memory of each however many descriptors the process may have.
const MOST_SOCKETS: u64 = 4096;
/// Each listener may have this many sockets in any case, so that a flood at one blocks no other.
pub const ALWAYS_ALLOWED: usize = 4;
/// A socket makes way only when it has been silent for this long.
pub const GRACE: Duration = Duration::from_millis(500);
/// Once a whole roomful has had to make way, the grace is only this much for each socket in the
/// room. So a kernel's queue of 4096 callers passes through within a second.
const HURRIED_GRACE: Duration = Duration::from_micros(200);
const SHORTEST_GRACE: Duration = Duration::from_millis(5);
/// A handshake that succeeds makes up for this many evictions. Haste would only slow a crowd of
/// honest callers down.
const EVICTIONS_PER_SUCCESS: usize = 4;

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

pub struct Rooms([Room; 2]);

impl Default for Rooms {
    fn default() -> Self {
        Self([&AT_OWN_LISTENERS, &AT_PUBLIC_LISTENERS].map(|allowance| {
            let (occupants, by_listener, reserved, evicted, evicted_at) = Default::default();
            Room { allowance, occupants, by_listener, reserved, evicted, evicted_at }
        }))
    }
}

impl Rooms {
    pub fn get(&mut self, is_public: bool) -> &mut Room {
        &mut self.0[usize::from(is_public)]
    }

    pub fn occupants(&self) -> usize {
        self.0.iter().map(Room::len).sum()
    }

    /// Like the next two, this does nothing for an attempt that is in neither room.
    pub fn leave(&mut self, place: Place) {
        self.0.iter_mut().for_each(|room| _ = room.leave(place));
    }

    /// Lets an attempt leave that has shown the worker's secret, or has become a connection.
    pub fn note_success(&mut self, place: Place) {
        if self.0.iter_mut().any(|room| room.leave(place)) {
            for room in &mut self.0 {
                room.evicted = room.evicted.saturating_sub(EVICTIONS_PER_SUCCESS);
            }
        }
    }

    pub fn note_step(&mut self, place: Place, now: Duration) {
        for Room { occupants, .. } in &mut self.0 {
            if let Some(occupant) = occupants.remove(&place) {
                occupants.insert((now, place.1), occupant);
            }
        }
    }
}

pub struct Room {
    allowance: &'static Allowance,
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
            .insert(place, Occupant { listener, is_reserved, _counted: self.allowance.count() });
    }

    fn leave(&mut self, place: Place) -> bool {
        let Some(Occupant { listener, is_reserved, .. }) = self.occupants.remove(&place) else {
            return false;
        };
        self.by_listener.entry(listener).and_modify(|count| *count -= 1);
        self.reserved -= usize::from(is_reserved);
        true
    }

    pub fn is_full_for(&self, listener: usize) -> bool {
        self.by_listener.get(&listener).is_some_and(|&count| count >= ALWAYS_ALLOWED)
            && (self.reserved > 0 || is_spent(self.allowance))
    }

    /// The attempt that is the next to make way, and from when on.
    pub fn next_to_go(&self, now: Duration) -> Option<(usize, Duration)> {
        let (&place, _) = self.occupants.first_key_value()?;
        let grace = match self.evicted >= self.len() && !self.is_calm(now) {
            true => (HURRIED_GRACE * self.len() as u32).clamp(SHORTEST_GRACE, GRACE),
            false => GRACE,
        };
        Some((place.1, place.0 + grace))
    }

    pub fn note_eviction(&mut self, now: Duration) {
        self.evicted = if self.is_calm(now) { 1 } else { (self.evicted + 1).min(2 * self.len()) };
        self.evicted_at = now;
    }

    fn is_calm(&self, now: Duration) -> bool {
        now > self.evicted_at + 2 * GRACE
    }
}
