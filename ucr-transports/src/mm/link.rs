//! One side's view of a pair's segment.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr::NonNull;

use super::baton::{Baton, Line};
use super::bell::{self, Bell};
use super::cells::{AREA_BYTES, Cells};
use super::claim::{CLAIMS, Claim};
use super::ring::{Consumer, Corrupt, FIRST_LINE_BYTES, INLINE_BYTES, Producer, Ring, SLOTS};
use super::spill::Spill;
use super::status::Status;
use crate::copy::{copy, prefetch_for_read, prefetch_for_write};
use crate::frame::{Frame, Header};
use crate::sys::mapping::{self, Mapping};

/// The largest payload of one frame.
pub const MAX_PAYLOAD: usize = 66 << 10;
/// The consumer publishes its position after this many bytes, where a slot counts as [`SLOT_COST`].
const PUBLISH_BYTES: usize = 16 << 10;
const SLOT_COST: usize = PUBLISH_BYTES / SLOTS as usize * 4;
/// A longer copy has enough cache misses of its own under way at once.
const MOST_PREFETCHED_BYTES: usize = 512;
/// A pair that exchanges only a few payloads is spared the memory of the cells.
const PAYLOADS_BEFORE_CELLS: u32 = 32;
/// Where the byte rings start: a multiple of every page size.
const SPILL_OFFSET: usize = 64 << 10;
const SEGMENT_BYTES: usize = SPILL_OFFSET + 2 * AREA_BYTES;

/// Two directions and the baton's line.
const HEAD_BYTES: usize = 2 * size_of::<Direction>() + size_of::<Line>();

/// All that concerns messages in one direction. Any bytes are a valid value.
#[repr(C)]
struct Direction {
    /// The consumer's.
    bell: Bell,
    /// The producer's.
    status: Status,
    claims: [Claim; CLAIMS],
    ring: Ring,
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Direction>() == 163 * 128 && HEAD_BYTES <= SPILL_OFFSET);

/// Something that copies both parts to the place that it is given.
///
/// # Safety
/// That place must be writable for both.
#[inline(always)]
unsafe fn writer(prefix: &[u8], payload: &[u8]) -> impl FnOnce(*mut u8) {
    #[inline(always)]
    // SAFETY: passed on to the caller.
    |target| unsafe {
        copy(prefix.as_ptr(), target, prefix.len());
        copy(payload.as_ptr(), target.add(prefix.len()), payload.len());
    }
}

/// Frames to and from one peer through shared memory.
#[derive(Debug)]
pub struct Link {
    outward: NonNull<Direction>,
    inward: NonNull<Direction>,
    line: NonNull<Line>,
    baton: Baton,
    /// The frame that `peek` returned is the baton's.
    peeked_baton: bool,
    producer: Producer,
    consumer: Consumer,
    unpublished: usize,
    /// Both processes are registered for `membarrier`, and whoever sleeps calls it.
    pub sleeper_pays: bool,
    /// The peer sleeps, and must be woken through the socket.
    pub kick: bool,
    spill: Spill,
    /// Which sizes of cell have their pages, and how many payloads have gone without.
    has_cells: [bool; 2],
    without_cells: u32,
    spill_offsets: [usize; 2],
    /// Pages of a file that is not a memfd stay reserved, or their return could raise SIGBUS.
    trimmable: bool,
    /// Why the byte ring could not get its first pages.
    pub starved: Option<io::Error>,
    mapping: Mapping,
}

impl Link {
    fn new(mapping: Mapping, [outward, inward]: [usize; 2], trimmable: bool) -> io::Result<Self> {
        mapping.reserve(0, HEAD_BYTES)?;
        let direction =
            |index| NonNull::new(mapping.start().cast::<Direction>().wrapping_add(index));
        Ok(Self {
            outward: direction(outward).ok_or(io::ErrorKind::OutOfMemory)?,
            inward: direction(inward).ok_or(io::ErrorKind::OutOfMemory)?,
            line: direction(2).ok_or(io::ErrorKind::OutOfMemory)?.cast(),
            // A looped link never holds it.
            baton: Baton::new(outward < inward),
            peeked_baton: false,
            producer: Producer::default(),
            consumer: Consumer::default(),
            unpublished: 0,
            sleeper_pays: false,
            kick: false,
            spill: Spill::default(),
            has_cells: [false; 2],
            without_cells: 0,
            spill_offsets: [outward, inward].map(|index| SPILL_OFFSET + index * AREA_BYTES),
            trimmable,
            starved: None,
            mapping,
        })
    }

    /// Makes a segment, and returns the file that the peer passes to [`attach`](Self::attach).
    ///
    /// Without memfd it is a nameless temporary file, at the last resort in `directory`.
    pub fn create(directory: Option<&Path>) -> io::Result<(Self, OwnedFd)> {
        let sealed = mapping::sealed_memory("ucr-ring", SEGMENT_BYTES, true);
        let trimmable = sealed.is_ok();
        let (file, mapping) =
            sealed.or_else(|_| mapping::temporary_memory(SEGMENT_BYTES, directory))?;
        Ok((Self::new(mapping, [0, 1], trimmable)?, file))
    }

    /// Maps the peer's segment. Only a `trusted` peer may pass a file that it could shrink.
    pub fn attach(file: BorrowedFd, trusted: bool) -> io::Result<Self> {
        let sealed = Mapping::import(file, SEGMENT_BYTES, true, false);
        let trimmable = sealed.is_ok();
        Self::new(
            sealed.or_else(|_| Mapping::import(file, SEGMENT_BYTES, true, trusted))?,
            [1, 0],
            trimmable,
        )
    }

    /// A link that receives what it sends.
    pub fn looped() -> io::Result<Self> {
        let link = Self::new(Mapping::private(0, SEGMENT_BYTES)?, [0, 0], false)?;
        Ok(Self { sleeper_pays: true, ..link })
    }

    /// The lifetime is free so that the other fields stay usable; no caller lets it outlive `self`.
    #[inline(always)]
    fn directions<'a>(&self) -> (&'a Direction, &'a Direction) {
        // SAFETY: both lie in `mapping`, aligned, and consist of atomics and cells alone.
        unsafe { (self.outward.as_ref(), self.inward.as_ref()) }
    }

    #[inline(always)]
    fn line<'a>(&self) -> &'a Line {
        // SAFETY: as for `directions`.
        unsafe { self.line.as_ref() }
    }

    /// Sends a frame whose payload is `prefix` and then `payload`, if there is room.
    ///
    /// There never is for more than [`MAX_PAYLOAD`] bytes.
    #[inline(always)]
    pub fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> bool {
        let (outward, _) = self.directions();
        let len = prefix.len() + payload.len();
        // SAFETY: it is called only with room for `len` bytes in the mapping, which no slice borrows.
        let write = unsafe { writer(prefix, payload) };
        if self.baton.held && len <= FIRST_LINE_BYTES {
            let line = self.line();
            self.baton.pass(line, self.producer.position, header, len, write);
        } else if !self.producer.has_room(&outward.ring) {
            return false;
        } else if len <= FIRST_LINE_BYTES {
            // Measured: a line taken early is often taken back by the consumer's hardware
            // prefetcher, so it is asked for again just before its turn.
            self.producer.prefetch(&outward.ring, 8, len);
            self.producer.prefetch(&outward.ring, 2, len);
            self.producer.push(&outward.ring, header, len, write);
        } else if len <= INLINE_BYTES {
            self.producer.prefetch(&outward.ring, 3, len);
            self.producer.push(&outward.ring, header, len, write);
        } else {
            let Some(offset) = self.write_outside(prefix, payload) else { return false };
            // SAFETY: a slot's body is aligned and longer than a word.
            let write = |body: *mut u8| unsafe { body.cast::<u64>().write(offset as u64) };
            self.producer.push(&outward.ring, header, len, write);
            self.prefetch_outside(len);
        }
        if outward.bell.wants_kick(bell::FRAME, self.sleeper_pays) {
            self.kick = true;
        }
        true
    }

    /// Puts the next slot's payload in its cell or in the byte ring, and returns its offset there.
    fn write_outside(&mut self, prefix: &[u8], payload: &[u8]) -> Option<usize> {
        let len = prefix.len() + payload.len();
        let offset = match Cells::fitting(len) {
            Some(cells) if self.has_cells[cells.class] || self.reserve_cells(cells) => {
                cells.offset(self.producer.position)
            }
            _ => self.place(len)?,
        };
        // SAFETY: there is room for `len` bytes at `offset`.
        unsafe { writer(prefix, payload)(self.outward_area().add(offset)) };
        Some(offset)
    }

    fn prefetch_outside(&self, len: usize) {
        self.producer.prefetch(&self.directions().0.ring, 1, 0);
        if let Some(cells) = Cells::fitting(len).filter(|cells| self.has_cells[cells.class]) {
            let later = self.outward_area().wrapping_add(cells.offset(self.producer.position + 3));
            (0..len).step_by(64).for_each(|at| prefetch_for_write(later.wrapping_add(at)));
        }
    }

    fn outward_area(&self) -> *mut u8 {
        self.mapping.start().wrapping_add(self.spill_offsets[0])
    }

    #[cold]
    fn reserve_cells(&mut self, cells: Cells) -> bool {
        self.without_cells = self.without_cells.saturating_add(1);
        self.has_cells[cells.class] = self.without_cells > PAYLOADS_BEFORE_CELLS
            && self.mapping.reserve(self.spill_offsets[0] + cells.start, cells.size()).is_ok();
        self.has_cells[cells.class]
    }

    fn place(&mut self, len: usize) -> Option<usize> {
        if len > MAX_PAYLOAD {
            return None;
        }
        self.spill.reclaim(self.producer.consumed);
        self.spill.place(self.producer.position, len).or_else(|| {
            self.refresh();
            self.spill.place(self.producer.position, len).or_else(|| self.grow_and_place(len))
        })
    }

    #[cold]
    fn grow_and_place(&mut self, len: usize) -> Option<usize> {
        let limit = self.spill.next_limit()?;
        match self.mapping.reserve(self.spill_offsets[0], limit) {
            Ok(()) => self.spill.limit = limit,
            Err(error) if self.spill.limit == 0 => self.starved = Some(error),
            Err(_) => {}
        }
        self.spill.place(self.producer.position, len)
    }

    /// Whether the peer has freed anything since this side last looked.
    pub fn has_made_room(&mut self) -> bool {
        let before = self.producer.consumed;
        self.refresh();
        self.producer.consumed != before
    }

    fn refresh(&mut self) {
        self.producer.refresh(&self.directions().0.ring);
        self.spill.reclaim(self.producer.consumed);
    }

    /// The next frame, which stays the next until [`release`](Self::release).
    ///
    /// # Safety
    /// The frame must be dropped before the link.
    #[inline(always)]
    pub unsafe fn peek(&mut self) -> Result<Option<Frame>, Corrupt> {
        let slot = self.consumer.peek(&self.directions().1.ring)?;
        let passed = self.baton.peek(self.line(), self.consumer.position)?;
        self.peeked_baton = passed.is_some();
        let Some((header, len, body)) = passed.or(slot) else { return self.check_empty() };
        // SAFETY: the payload lies in a slot, the line or the byte ring.
        Ok(Some(unsafe { Frame::new(header, self.locate(body, len)?, len) }))
    }

    /// Where the `len` bytes of the frame with this body are.
    #[inline(always)]
    fn locate(&self, body: *const u8, len: usize) -> Result<*const u8, Corrupt> {
        if len <= INLINE_BYTES {
            return Ok(body);
        }
        // SAFETY: only a slot has such a length, and its body is aligned and longer than a word.
        let offset = unsafe { body.cast::<u64>().read_volatile() };
        if len > MAX_PAYLOAD || offset > (AREA_BYTES - len) as u64 {
            return Err(Corrupt);
        }
        Ok(self.mapping.start().wrapping_add(self.spill_offsets[1] + offset as usize))
    }

    /// Copies out and releases the next frame, if it has this kind and flags and `target` has a place
    /// for its word and length, which are returned. Anything else is left for [`peek`](Self::peek).
    ///
    /// # Safety
    /// The place must be writable for that length.
    #[inline(always)]
    pub unsafe fn take(
        &mut self,
        (kind, flags): (u8, u8),
        mut target: impl FnMut(u64, usize) -> Option<*mut u8>,
    ) -> Option<(u64, usize)> {
        let slot = self.consumer.peek_kind(&self.directions().1.ring, kind, flags);
        if let Some((header, len, body)) =
            self.baton.peek(self.line(), self.consumer.position).ok()?
        {
            if (header.kind, header.flags) != (kind, flags) {
                return None;
            }
            // SAFETY: the line holds `len` bytes, and the caller vouches for the place.
            unsafe { copy(body, target(header.word, len)?, len) };
            self.baton.take();
            return Some((header.word, len));
        }
        let (word, len, body) = slot?;
        let (payload, place) = (self.locate(body, len).ok()?, target(word, len)?);
        // Without looking ahead, a stream waits for one cache miss after another. The distances are
        // the best that were measured.
        // SAFETY: as above, for the slot or the byte ring.
        unsafe {
            if len <= FIRST_LINE_BYTES {
                self.consumer.prefetch(&self.directions().1.ring, 2, len);
                copy(payload, place, len);
            } else if len <= INLINE_BYTES {
                self.consumer.prefetch(&self.directions().1.ring, 1, len);
                copy(payload, place, len);
            } else {
                self.copy_looking_ahead(payload, place, len);
            }
        }
        self.release_slot(len);
        Some((word, len))
    }

    /// Copies the next frame's payload, while a short one of the frame after it is being fetched.
    ///
    /// # Safety
    /// As for [`copy`].
    #[inline(never)]
    unsafe fn copy_looking_ahead(&self, payload: *const u8, place: *mut u8, len: usize) {
        let following = Consumer { position: self.consumer.position + 1 };
        if len <= MOST_PREFETCHED_BYTES
            && let Ok(Some((_, len @ ..=MOST_PREFETCHED_BYTES, body))) =
                following.peek(&self.directions().1.ring)
            && let Ok(ahead) = self.locate(body, len)
        {
            (0..len).step_by(64).for_each(|at| prefetch_for_read(ahead.wrapping_add(at)));
        }
        // SAFETY: passed on to the caller.
        unsafe { std::ptr::copy_nonoverlapping(payload, place, len) };
    }

    /// A frame on the line that is not next must have one before it, which shows by now.
    #[inline(always)]
    fn check_empty(&self) -> Result<Option<Frame>, Corrupt> {
        let waiting = self.baton.is_offered(self.line())
            && self.baton.peek(self.line(), self.consumer.position)?.is_none();
        if waiting && self.consumer.peek(&self.directions().1.ring)?.is_none() {
            Err(Corrupt)
        } else {
            Ok(None)
        }
    }

    /// Whether [`peek`](Self::peek) has anything to report.
    #[inline(always)]
    pub fn is_readable(&self) -> bool {
        self.baton.is_offered(self.line())
            || !matches!(self.consumer.peek(&self.directions().1.ring), Ok(None))
    }

    /// Like [`Self::is_readable`], but looks up to `looks` more times until it is.
    #[inline(always)]
    pub fn watch(&self, looks: u32) -> bool {
        let mut looks = looks;
        while !self.is_readable() {
            let Some(left) = looks.checked_sub(1) else { return false };
            looks = left;
            // Measured: looking more often takes the line from a peer that is about to write it.
            std::hint::spin_loop();
        }
        true
    }

    /// Moves past the frame that `peek` returned, whose payload had `len` bytes.
    #[inline(always)]
    pub fn release(&mut self, len: usize) {
        if self.peeked_baton { self.baton.take() } else { self.release_slot(len) }
    }

    #[inline(always)]
    fn release_slot(&mut self, len: usize) {
        self.consumer.advance();
        self.unpublished += len.max(SLOT_COST);
        if self.unpublished >= PUBLISH_BYTES {
            self.publish();
        }
    }

    #[inline(never)]
    fn publish(&mut self) {
        let (outward, inward) = self.directions();
        self.unpublished = 0;
        self.consumer.publish(&inward.ring);
        self.kick |= outward.bell.wants_kick(bell::ROOM, self.sleeper_pays);
    }

    /// Asks to be kicked for the next frame, and for freed room if `blocked`.
    ///
    /// With `sleeper_pays`, a heavy barrier must follow. Then look at the link once more.
    pub fn arm(&mut self, blocked: bool) {
        if self.unpublished > 0 {
            self.publish();
        }
        self.directions().1.bell.arm(if blocked { bell::FRAME | bell::ROOM } else { bell::FRAME });
    }

    /// Spares the peer its kicks while this side polls.
    pub fn disarm(&mut self) {
        self.directions().1.bell.arm(0);
    }

    /// Gives back the pages of the byte ring and the cells if all has been read. True if it has none now.
    pub fn trim(&mut self) -> bool {
        // The peer's own trim waits for this, and a side that only polls never arms.
        if self.unpublished > 0 {
            self.publish();
        }
        self.refresh();
        let holds_pages =
            self.trimmable && (self.spill.limit > 0 || self.has_cells.contains(&true));
        if holds_pages && self.producer.consumed != self.producer.position {
            return false;
        } else if holds_pages {
            self.mapping.release(self.spill_offsets[0], AREA_BYTES);
            (self.spill, self.has_cells, self.without_cells) = Default::default();
        }
        true
    }

    /// A claim on a message that this side receives if `inward`, else on one that it sends.
    pub fn claim(&self, inward: bool, index: usize) -> &Claim {
        let directions = self.directions();
        &if inward { directions.1 } else { directions.0 }.claims[index % CLAIMS]
    }

    /// What this side tells the peer about itself.
    #[inline(always)]
    pub fn own_status(&self) -> &Status {
        &self.directions().0.status
    }

    /// What the peer says about itself.
    #[inline(always)]
    pub fn peer_status(&self) -> &Status {
        &self.directions().1.status
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_reply_that_follows_no_frame_is_junk() {
        let (mut leader, file) = Link::create(None).unwrap();
        let mut follower = Link::attach(file.as_fd(), false).unwrap();
        leader.producer.position = 3;
        assert!(leader.try_send(Header::new(1, 0), &[], &[]));
        // SAFETY: no frame comes of it.
        assert_eq!(unsafe { follower.peek() }.err(), Some(Corrupt));
    }
}
