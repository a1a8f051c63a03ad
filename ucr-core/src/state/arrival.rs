//! A message that no receive has taken yet.

use std::rc::Rc;

use super::credits::Cost;
use super::id::Space;
use super::ops::{Received, Salvage};
use super::transfer::Announcement;

/// The longest header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 1024;

pub struct Arrival {
    pub space: Space,
    pub info: Received,
    /// An active message's header, then the payload if it is here.
    pub bytes: Vec<u8>,
    pub payload: Payload,
    pub cost: Cost,
}

pub enum Payload {
    Here,
    Announced(Announcement),
    Salvaged(Rc<Salvage>),
}

impl Arrival {
    /// The header, and the payload if it is here.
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

/// Buffers for arrivals by powers of two, so that steady traffic allocates nothing.
#[derive(Default)]
pub struct Pool([Vec<Vec<u8>>; 18]);

impl Pool {
    const SMALLEST_BYTES: usize = 32;
    const BYTES_PER_CLASS: usize = 1 << 20;
    const BUFFERS_PER_CLASS: usize = 1024;

    /// An empty buffer with room for a frame's payload.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        let size = len.max(Self::SMALLEST_BYTES).next_power_of_two();
        self.0
            .get_mut(size.ilog2() as usize)
            .and_then(Vec::pop)
            .unwrap_or_else(|| Vec::with_capacity(size))
    }

    pub fn give(&mut self, mut buffer: Vec<u8>) {
        let size = buffer.capacity();
        if let Some(class) = size.checked_ilog2().and_then(|class| self.0.get_mut(class as usize))
            && class.len() < Self::BUFFERS_PER_CLASS.min(Self::BYTES_PER_CLASS / size)
        {
            buffer.clear();
            class.push(buffer);
        }
    }
}
