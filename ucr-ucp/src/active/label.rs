//! What precedes the client's header in each of the engine's active messages.
//!
//! UCP's active messages and streams all use one of the engine's ids, and so keep one order.

/// The engine's id.
pub const CHANNEL: u16 = 0;

pub const LEN: usize = 8;

/// The sender wants the handler to have an endpoint to reply on.
pub const REPLY: u16 = 1 << 0;
/// The handler gets the data, and never a descriptor for it.
pub const WHOLE: u16 = 1 << 1;
/// The handler gets a descriptor if it can take one.
pub const DESCRIBED: u16 = 1 << 2;
/// The payload is a part of a stream.
pub const STREAM: u16 = 1 << 3;
/// The payload is the header of the sender's next message, and too long for the engine's.
pub const IS_HEADER: u16 = 1 << 4;
/// This is that next message.
pub const FOLLOWS_HEADER: u16 = 1 << 5;

#[derive(Clone, Copy)]
pub struct Label {
    pub id: u16,
    pub flags: u16,
    /// That of the receiver's endpoint.
    pub ordinal: u32,
}

impl Label {
    #[inline(always)]
    pub fn has(self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub fn to_bytes(self) -> [u8; LEN] {
        (u64::from(self.id) | u64::from(self.flags) << 16 | u64::from(self.ordinal) << 32)
            .to_le_bytes()
    }

    #[inline(always)]
    pub fn of(header: &[u8]) -> Option<Self> {
        let word = u64::from_le_bytes(*header.first_chunk()?);
        Some(Self { id: word as u16, flags: (word >> 16) as u16, ordinal: (word >> 32) as u32 })
    }
}
