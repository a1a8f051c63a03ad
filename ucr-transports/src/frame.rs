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

/// The one kind of frame whose payload a lane may deliver in pieces, each under the same header.
pub const DIVISIBLE: u8 = 0xff;

/// A received frame, still in the lane's memory.
///
/// A peer may be able to write that memory, so the payload is only ever copied out: whatever is
/// checked has been read once.
#[derive(Debug)]
pub struct Frame {
    /// The header.
    pub header: Header,
    payload: *const u8,
    len: usize,
}

impl Frame {
    /// # Safety
    /// `payload` must stay readable for `len` bytes for as long as the frame exists.
    #[inline]
    pub unsafe fn new(header: Header, payload: *const u8, len: usize) -> Self {
        Self { header, payload, len }
    }

    /// The same frame, for a call that is rarely made. Passing it on whole would have the common path
    /// store it in memory.
    #[inline(always)]
    pub fn moved(self) -> Self {
        let Self { header: Header { kind, flags, word }, payload, len } = self;
        Self { header: Header { kind, flags, word }, payload, len }
    }

    /// Payload bytes not yet taken.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.len
    }

    /// Moves up to `len` payload bytes to `target`, and returns how many.
    ///
    /// # Safety
    /// `target` must be writable for `len` bytes.
    #[inline]
    pub unsafe fn take_into(&mut self, target: *mut u8, len: usize) -> usize {
        let len = len.min(self.len);
        // SAFETY: `new`'s and this function's contracts cover both ranges.
        unsafe {
            crate::copy::copy(self.payload, target, len);
            self.payload = self.payload.add(len);
        }
        self.len -= len;
        len
    }

    /// Fills `bytes` from the payload. False if that is too short.
    #[inline]
    pub fn take_exactly(&mut self, bytes: &mut [u8]) -> bool {
        // SAFETY: a slice is writable for its length.
        unsafe { self.take_into(bytes.as_mut_ptr(), bytes.len()) == bytes.len() }
    }

    /// Appends up to `len` payload bytes to `bytes`.
    #[inline(always)]
    pub fn take_onto(&mut self, bytes: &mut Vec<u8>, len: usize) {
        let len = len.min(self.len);
        bytes.reserve(len);
        // SAFETY: `len` bytes were just reserved, and `take_into` initializes all of them.
        unsafe {
            self.take_into(bytes.as_mut_ptr().add(bytes.len()), len);
            bytes.set_len(bytes.len() + len);
        }
    }

    /// Takes the rest of the payload.
    pub fn take_vec(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.take_onto(&mut bytes, self.len);
        bytes
    }
}
