//! A message that no receive has taken yet.

use crate::proto::credit::Cost;
use crate::proto::id::{OpId, Space};
use crate::proto::ops::Received;
use crate::proto::trim::{IN_USE, Trim};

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
    /// Its place among all arrivals.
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
        /// The sixteenths of it that receives have spent in vain.
        wasted: u8,
        /// A copy has come in place of the descriptions.
        is_carried: bool,
    },
    /// A receive has given it back, and this operation keeps it.
    Salvaged {
        keeper: OpId,
    },
}

impl Contents {
    /// A message whose payload is here, and still empty.
    pub(super) fn new(space: Space, info: Received, cost: Cost) -> Self {
        Self { space, info, age: 0, bytes: Vec::new(), payload: Payload::Here, cost }
    }

    /// Boxes it with room for `room` bytes, unless there is no memory for that.
    pub(super) fn allocate(mut self, room: usize) -> Option<Arrival> {
        let mut place = Vec::new();
        self.bytes.try_reserve_exact(room).and_then(|()| place.try_reserve_exact(1)).ok()?;
        place.push(self);
        // SAFETY: a slice of one item has that item's layout.
        Some(unsafe { Box::from_raw(Box::into_raw(place.into_boxed_slice()).cast()) })
    }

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

const CLASSES: usize = 18;

/// Spare arrivals by their buffer's power of two, so that steady traffic allocates nothing.
#[derive(Default)]
pub(super) struct Pool([Vec<Arrival>; CLASSES]);

impl Pool {
    const SMALLEST_BYTES: usize = 32;
    const BYTES_PER_CLASS: usize = 1 << 20;
    const BUFFERS_PER_CLASS: usize = 1024;

    /// The least size from `room` on whose buffer can be used again for as much.
    #[inline(always)]
    pub fn size_for(room: usize) -> usize {
        if room >> (CLASSES - 1) > 0 {
            room
        } else {
            room.max(Self::SMALLEST_BYTES).next_power_of_two()
        }
    }

    /// A spare arrival whose payload is here, still empty, with room for `room` bytes.
    #[inline(always)]
    pub fn take(
        &mut self,
        space: Space,
        info: Received,
        cost: Cost,
        room: usize,
    ) -> Option<Arrival> {
        let mut arrival = match room {
            // A branch, so that the commonest size need not wait for the arithmetic.
            ..=Self::SMALLEST_BYTES => self.0[Self::SMALLEST_BYTES.ilog2() as usize].pop(),
            _ => self.0.get_mut(room.checked_next_power_of_two()?.ilog2() as usize)?.pop(),
        }?;
        (arrival.space, arrival.info, arrival.cost) = (space, info.copied(), cost);
        arrival.payload = Payload::Here;
        Some(arrival)
    }

    /// Frees all but a few buffers of each size.
    pub fn sweep(&mut self) {
        for (class, spare) in self.0.iter_mut().enumerate() {
            spare.truncate((Self::BUFFERS_PER_CLASS / 8).min(Self::BYTES_PER_CLASS >> (class + 4)));
            spare.trim(IN_USE);
        }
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
