//! A message that no receive has taken yet.

use std::collections::VecDeque;

use crate::proto::credit::Cost;
use crate::proto::id::{OpId, Space};
use crate::proto::ops::Received;

/// The longest header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 1024;

/// What an active message has in the place of a tag.
#[derive(Clone, Copy)]
pub struct ActiveTag {
    pub handler: u16,
    pub header_len: u16,
}

impl ActiveTag {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        u64::from(self.handler) | u64::from(self.header_len) << 16
    }

    #[inline(always)]
    pub fn decode(tag: u64) -> Self {
        Self { handler: tag as u16, header_len: (tag >> 16) as u16 }
    }
}

/// How long the header of a message with this tag is.
#[inline(always)]
pub(super) fn header_len(space: Space, tag: u64) -> usize {
    if space == Space::Active { ActiveTag::decode(tag).header_len.into() } else { 0 }
}

/// Boxed and pooled, so that it moves as one word and keeps its buffer from use to use.
pub type Arrival = Box<Contents>;

pub struct Contents {
    pub(super) space: Space,
    pub(super) info: Received,
    /// Its place among all arrivals. An active message, which cannot be given back, has 0.
    pub(super) age: u64,
    /// An active message's header, then the payload if it is here, or else its descriptions.
    pub(super) bytes: Vec<u8>,
    pub(super) payload: Payload,
    pub(super) cost: Cost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Payload {
    Here,
    /// It waits at the sender.
    Announced {
        send: OpId,
        /// The sender can help to copy it.
        helps: bool,
    },
    /// A receive has given it back, and this operation keeps it.
    Salvaged {
        keeper: OpId,
    },
}

impl Contents {
    /// What its receive reports. For an active message the tag is the handler's id.
    #[inline(always)]
    pub fn received(&self) -> Received {
        match self.space {
            Space::Active => {
                Received { tag: ActiveTag::decode(self.info.tag).handler.into(), ..self.info }
            }
            _ => self.info,
        }
    }

    /// Whether it is the announcement of this operation of its sender.
    pub(super) fn is_send(&self, id: OpId) -> bool {
        matches!(self.payload, Payload::Announced { send, .. } if send == id)
    }

    /// The header, and the payload if it is here.
    #[inline(always)]
    pub fn parts(&self) -> (&[u8], Option<&[u8]>) {
        let (header, rest) = self.split();
        (header, matches!(self.payload, Payload::Here).then_some(rest))
    }

    #[inline(always)]
    pub(super) fn split(&self) -> (&[u8], &[u8]) {
        self.bytes.split_at(header_len(self.space, self.info.tag))
    }
}

/// Arrivals in order. There is mostly at most one, which a deque is too slow for.
#[derive(Default)]
pub(super) struct Queue {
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
pub(super) struct Pool([Vec<Arrival>; 18]);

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
            ..=Self::SMALLEST_BYTES => self.0.get_mut(Self::SMALLEST_BYTES.ilog2() as usize),
            _ => self.0.get_mut(size.ilog2() as usize),
        };
        let capacity = if spare.is_some() { size } else { room };
        let Some(mut arrival) = spare.and_then(Vec::pop) else {
            let bytes = Vec::with_capacity(capacity);
            return Box::new(Contents { space, info, age: 0, bytes, payload: Payload::Here, cost });
        };
        (arrival.space, arrival.info, arrival.cost) = (space, info, cost);
        arrival.payload = Payload::Here;
        arrival
    }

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
