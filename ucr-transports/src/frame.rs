//! The unit that every lane carries: a 16-byte header and a payload.

/// What a frame says about itself. Lanes carry `kind`, `flags` and `word` without reading them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Which protocol step this is.
    pub kind: u8,
    /// Qualifies `kind`.
    pub flags: u8,
    /// A tag or an operation's id.
    pub word: u64,
}

impl Header {
    /// Bytes that a header takes on a network lane.
    pub const LEN: usize = 16;

    /// A header without flags.
    #[inline]
    pub const fn new(kind: u8, word: u64) -> Self {
        Self { kind, flags: 0, word }
    }

    /// Encodes the header of a frame with `len` bytes of payload.
    #[inline]
    pub fn encode(self, len: u32) -> [u8; Self::LEN] {
        let first = u64::from(len) | u64::from(self.kind) << 32 | u64::from(self.flags) << 40;
        (u128::from(first) | u128::from(self.word) << 64).to_le_bytes()
    }

    /// Decodes a header and its payload's length.
    #[inline]
    pub fn decode(bytes: [u8; Self::LEN]) -> (Self, u32) {
        let bits = u128::from_le_bytes(bytes);
        let (kind, flags, word) = ((bits >> 32) as u8, (bits >> 40) as u8, (bits >> 64) as u64);
        (Self { kind, flags, word }, bits as u32)
    }
}

/// What became of a frame that was offered to a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It is on its way and needs nothing more from this process.
    Gone,
    /// The lane took a copy, which moves on only while the worker progresses.
    Buffered,
    /// The lane has no room and took nothing.
    Full,
}
