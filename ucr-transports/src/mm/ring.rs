//! A single-producer ring of fixed slots.
//!
//! A slot's first word says in which lap it was written, so the consumer polls the cache line that
//! also holds the payload, and never writes to a slot.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicU64, Padded, UnsafeCell};
use crate::copy::{prefetch_for_read, prefetch_for_write};
use crate::frame::Header;

/// Twice the customary window of 64 messages.
pub const SLOTS: u64 = if cfg!(loom) { 2 } else { 128 };
/// Payload that shares the header's cache line.
pub const FIRST_LINE_BYTES: usize = 48;
/// Payload that fits in a slot.
pub const INLINE_BYTES: usize = 112;

/// The peer wrote something to shared memory that the protocol does not allow.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

#[derive(Default)]
#[repr(C, align(128))]
struct Slot {
    /// From the lowest bits: lap (16), kind (8), flags (8), payload length (32).
    control: AtomicU64,
    word: AtomicU64,
    body: UnsafeCell<[u64; INLINE_BYTES / 8]>,
}

/// The shared part. All zeros is an empty ring.
#[repr(C)]
pub struct Ring {
    /// Slots that the consumer has finished with, as far as it has said.
    consumed: Padded,
    slots: [Slot; SLOTS as usize],
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Slot>() == 128 && size_of::<Ring>() == 129 * 128);

#[cfg(loom)]
impl Default for Ring {
    fn default() -> Self {
        Self { consumed: Padded::default(), slots: Default::default() }
    }
}

impl Ring {
    /// Calls `fetch` on the lines of the slot at `position` that a payload of `len` bytes takes.
    #[inline(always)]
    fn prefetch(&self, position: u64, len: usize, fetch: impl Fn(*const u8)) {
        let slot = (&raw const self.slots[(position % SLOTS) as usize]).cast::<u8>();
        fetch(slot);
        if len > FIRST_LINE_BYTES {
            fetch(slot.wrapping_add(64));
        }
    }
}

#[inline(always)]
fn lap(position: u64) -> u16 {
    (position / SLOTS + 1) as u16
}

/// The producer's private part.
#[derive(Debug)]
pub struct Producer {
    /// Slots written.
    pub position: u64,
    /// Slots known to be consumed.
    pub consumed: u64,
    /// The position up to which slots are known to be free.
    end: u64,
    /// The position from which slots have no pages yet.
    pub unbacked: u64,
}

impl Producer {
    pub fn new(unbacked: u64) -> Self {
        Self { position: 0, consumed: 0, end: 0, unbacked }
    }

    /// Reads how far the consumer has got. A value that cannot be true is ignored.
    #[cold]
    pub fn refresh(&mut self, ring: &Ring) {
        // Acquire: pairs with `Consumer::publish`, after which the slots may be overwritten.
        let consumed = ring.consumed.0.load(Acquire);
        if (self.consumed..=self.position).contains(&consumed) {
            self.consumed = consumed;
        }
        self.end = (self.consumed + SLOTS).min(self.unbacked);
    }

    /// Whether a slot is free.
    #[inline(always)]
    pub fn has_room(&mut self, ring: &Ring) -> bool {
        self.position < self.end || {
            self.refresh(ring);
            self.position < self.end
        }
    }

    /// Starts to take a later slot from the consumer's cache, for a payload of `len` bytes.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring, ahead: u64, len: usize) {
        ring.prefetch(self.position + ahead, len, prefetch_for_write);
    }

    /// Fills the slot that `has_room` found. `write` gets its [`INLINE_BYTES`] of body.
    #[inline(always)]
    pub fn push(&mut self, ring: &Ring, header: Header, len: usize, write: impl FnOnce(*mut u8)) {
        let position = self.position;
        self.position += 1;
        let slot = &ring.slots[(position % SLOTS) as usize];
        slot.body.with_mut(|body| write(body.cast()));
        slot.word.store(header.word, Relaxed);
        let kind = u64::from(header.kind) << 16 | u64::from(header.flags) << 24;
        // Release: pairs with the load in `Consumer::control`.
        slot.control.store(u64::from(lap(position)) | kind | (len as u64) << 32, Release);
    }
}

/// The consumer's private part.
#[derive(Debug, Default)]
pub struct Consumer {
    /// Slots read.
    pub position: u64,
}

impl Consumer {
    /// The next slot's header, payload length and body, if it has been written.
    #[inline(always)]
    pub fn peek(&self, ring: &Ring) -> Result<Option<(Header, usize, *const u8)>, Corrupt> {
        self.decode(ring, self.control(ring))
    }

    /// The first half of [`Self::peek`]: the next slot's first word.
    #[inline(always)]
    pub fn control(&self, ring: &Ring) -> u64 {
        // Acquire: pairs with the store in `Producer::push`.
        self.awaited(ring).0.load(Acquire)
    }

    /// The second half.
    #[inline(always)]
    pub fn decode(
        &self,
        ring: &Ring,
        control: u64,
    ) -> Result<Option<(Header, usize, *const u8)>, Corrupt> {
        let slot = &ring.slots[(self.position % SLOTS) as usize];
        if control as u16 != lap(self.position) {
            return if control as u16 == self.awaited(ring).1 { Ok(None) } else { Err(Corrupt) };
        }
        let (kind, flags) = ((control >> 16) as u8, (control >> 24) as u8);
        let header = Header { kind, flags, word: slot.word.load(Relaxed) };
        Ok(Some((header, (control >> 32) as usize, slot.body.with(|body| body.cast()))))
    }

    /// The word that the next slot's frame changes, and its low bits until then.
    #[inline(always)]
    pub fn awaited<'a>(&self, ring: &'a Ring) -> (&'a AtomicU64, u16) {
        (&ring.slots[(self.position % SLOTS) as usize].control, lap(self.position).wrapping_sub(1))
    }

    /// Starts to fetch a later slot, for a payload of `len` bytes.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring, ahead: u64, len: usize) {
        ring.prefetch(self.position + ahead, len, prefetch_for_read);
    }

    /// Moves past the slot that `peek` returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.position += 1;
    }

    /// Starts to take the cache line that [`Self::publish`] writes.
    #[inline]
    pub fn prepare_to_publish(ring: &Ring) {
        prefetch_for_write(&ring.consumed);
    }

    /// Lets the producer reuse every slot before the current one.
    #[inline]
    pub fn publish(&self, ring: &Ring) {
        // Release: pairs with the load in `Producer::refresh`.
        ring.consumed.0.store(self.position, Release);
    }
}
