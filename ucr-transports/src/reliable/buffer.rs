//! Memory that holds a part of the stream.

use std::ops::{Deref, Range};
use std::sync::Arc;

/// Owns the memory of lent [`Buffer`]s.
pub trait Lender: Send + Sync {
    /// The buffer that began at `start` has been dropped.
    fn take_back(&self, start: *mut u8, key: u32);
}

/// Initialized bytes that go back to where they came from when dropped.
pub struct Buffer {
    bytes: *mut [u8],
    /// The lender, and the key by which its device knows the bytes.
    loan: Option<(Arc<dyn Lender>, u32)>,
}

// SAFETY: the bytes belong to the buffer, and whoever writes them through `start` answers for that.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Ordinary memory, which no device knows.
    pub fn plain(bytes: Box<[u8]>) -> Self {
        Self { bytes: Box::into_raw(bytes), loan: None }
    }

    /// # Safety
    /// The bytes are initialized, and are left to this buffer until the lender takes them back.
    pub unsafe fn lent(bytes: *mut [u8], lender: Arc<dyn Lender>, key: u32) -> Self {
        Self { bytes, loan: Some((lender, key)) }
    }

    /// The key by which a device knows the bytes, if one does.
    pub fn key(&self) -> Option<u32> {
        self.loan.as_ref().map(|(_, key)| *key)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The first byte. Nothing may write a range while a slice of that range exists.
    pub fn start(&self) -> *mut u8 {
        self.bytes.cast()
    }

    /// Some of the bytes.
    pub fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.size());
        // SAFETY: the range lies in the buffer, and writers keep out of it by the rule of `start`.
        unsafe { std::slice::from_raw_parts(self.start().add(range.start), range.len()) }
    }

    /// All of the bytes.
    pub fn write(&mut self) -> &mut [u8] {
        // SAFETY: they are initialized and this buffer's alone.
        unsafe { &mut *self.bytes }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.loan {
            Some((lender, key)) => lender.take_back(self.start(), *key),
            // SAFETY: without a lender, the bytes are the box that `plain` took.
            None => drop(unsafe { Box::from_raw(self.bytes) }),
        }
    }
}

/// Bytes of the stream, in the buffer that they have arrived in.
pub struct Arrived {
    buffer: Buffer,
    range: Range<usize>,
}

impl Arrived {
    /// The bytes in `range` of the buffer.
    pub fn new(buffer: Buffer, range: Range<usize>) -> Self {
        Self { buffer, range }
    }

    /// A copy of bytes whose own memory cannot be kept.
    pub fn copy_of(bytes: &[u8]) -> Self {
        Self::new(Buffer::plain(bytes.into()), 0..bytes.len())
    }

    /// Whether they still lie where a device has put them.
    pub fn is_in_place(&self) -> bool {
        self.buffer.key().is_some()
    }

    /// Leaves out the first `count` bytes, or all.
    pub fn skip(&mut self, count: usize) {
        self.range.start += count.min(self.range.len());
    }
}

impl Deref for Arrived {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.read(self.range.clone())
    }
}

impl std::fmt::Debug for Arrived {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
