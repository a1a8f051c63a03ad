//! A message that no receive has taken yet.

use std::collections::VecDeque;
use std::rc::Rc;

use super::credits::Cost;
use super::id::{OpId, Space};
use super::ops::Received;
use super::salvage::Salvage;
use super::transfer::Announcement;

/// The longest header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 1024;

/// Boxed and pooled, so that it moves as one word and keeps its buffer from use to use.
pub type Arrival = Box<Held>;

pub struct Held {
    pub space: Space,
    pub info: Received,
    /// Its place among all arrivals. An active message, which cannot be given back, has 0.
    pub age: u64,
    /// An active message's header, then the payload if it is here.
    pub bytes: Vec<u8>,
    pub payload: Payload,
    pub cost: Cost,
}

#[derive(Default)]
pub enum Payload {
    #[default]
    Here,
    Announced(Announcement),
    Salvaged(Rc<Salvage>),
}

impl Held {
    /// What its receive reports. For an active message the tag is the handler's id.
    #[inline]
    pub fn received(&self) -> Received {
        let tag = if self.space == Space::Active { self.info.tag & 0xffff } else { self.info.tag };
        Received { tag, ..self.info }
    }

    /// Whether it is the announcement of this operation of its sender.
    pub fn is_send(&self, id: OpId) -> bool {
        matches!(self.payload, Payload::Announced(from) if from.send == id)
    }

    /// The header, and the payload if it is here.
    #[inline]
    pub fn parts(&self) -> (&[u8], Option<&[u8]>) {
        let (header, payload) = self.bytes.split_at(header_len(self.space, self.info.tag));
        (header, matches!(self.payload, Payload::Here).then_some(payload))
    }
}

/// An active message's tag holds its handler's id, and above that its header's length.
pub fn active_tag(id: u16, header: &[u8]) -> u64 {
    u64::from(id) | (header.len() as u64) << 16
}

#[inline]
pub fn header_len(space: Space, tag: u64) -> usize {
    if space == Space::Active { usize::from((tag >> 16) as u16) } else { 0 }
}

/// Arrivals in order. There is mostly at most one, which a deque is too slow for.
#[derive(Default)]
pub struct Queue {
    /// `None` only if `rest` is empty.
    first: Option<Arrival>,
    rest: VecDeque<Arrival>,
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    #[inline(always)]
    pub fn push_back(&mut self, arrival: Arrival) {
        match self.first {
            None => self.first = Some(arrival),
            Some(_) => self.rest.push_back(arrival),
        }
    }

    pub fn push_front(&mut self, arrival: Arrival) {
        if let Some(second) = self.first.replace(arrival) {
            self.rest.push_front(second);
        }
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<Arrival> {
        std::mem::replace(&mut self.first, self.rest.pop_front())
    }
}

/// Spare arrivals by their buffer's power of two, so that steady traffic allocates nothing.
#[derive(Default)]
pub struct Pool([Vec<Arrival>; 18]);

impl Pool {
    const SMALLEST_BYTES: usize = 32;
    const BYTES_PER_CLASS: usize = 1 << 20;
    const BUFFERS_PER_CLASS: usize = 1024;

    /// An arrival whose payload is here, still empty, with room for `room` bytes.
    #[inline(always)]
    pub fn take(&mut self, space: Space, info: Received, cost: Cost, room: usize) -> Arrival {
        let size = room.max(Self::SMALLEST_BYTES).next_power_of_two();
        let spare = match room {
            // A branch, so that the commonest size need not wait for the arithmetic.
            ..=Self::SMALLEST_BYTES => self.0[Self::SMALLEST_BYTES.ilog2() as usize].pop(),
            _ => self.0.get_mut(size.ilog2() as usize).and_then(Vec::pop),
        };
        let Some(mut arrival) = spare else {
            return Box::new(Held {
                space,
                info,
                age: 0,
                bytes: Vec::with_capacity(size),
                payload: Payload::Here,
                cost,
            });
        };
        (arrival.space, arrival.info, arrival.cost) = (space, info, cost);
        arrival
    }

    /// The caller has taken its `payload`.
    #[inline(always)]
    pub fn give(&mut self, arrival: Arrival) {
        match arrival.bytes.capacity() {
            Self::SMALLEST_BYTES => self.give_to(Self::SMALLEST_BYTES.ilog2(), arrival),
            size => self.give_to((size | 1).ilog2(), arrival),
        }
    }

    #[inline(always)]
    fn give_to(&mut self, class: u32, mut arrival: Arrival) {
        if let Some(spare) = self.0.get_mut(class as usize)
            && spare.len() < Self::BUFFERS_PER_CLASS.min(Self::BYTES_PER_CLASS >> class)
        {
            arrival.bytes.clear();
            spare.push(arrival);
        }
    }
}
