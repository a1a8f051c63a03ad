//! One side's view of a pair's segment.

mod outside;
#[cfg(all(test, not(loom)))]
mod tests;

use crate::hint::unlikely;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use super::claim::Claim;
use super::doorbell::{self, Ringer};
use super::layout::{Direction, Layout, SEGMENT_BYTES};
use super::reply::{Line, Rally, Turn};
use super::ring::{Consumer, Corrupt, FIRST_LINE_BYTES, INLINE_BYTES, Producer, Ring};
use super::spill::Spill;
use super::status::Status;
use super::stores::Stores;
use super::sync::AtomicU64;
use super::watch::Watch;
use crate::bulk::MOST_SHARED;
use crate::copy::copy;
use crate::frame::{Frame, Header};
use crate::lane::Armed;
use crate::sys::mapping::Mapping;
use crate::sys::memfd;

/// The largest payload of one frame.
const MAX_PAYLOAD: usize = 66 << 10;
/// The consumer publishes its position after this many slots, or this many bytes of long payloads.
const PUBLISH_SLOTS: u64 = 32;
const PUBLISH_BYTES: usize = 16 << 10;
/// This many frames that follow each other in the ring are a burst.
const BURST_SLOTS: u64 = 16;
/// How many slots ahead the writer of short frames takes their cache lines, and their reader fetches them.
const WRITER_LEAD: u64 = 12;
const READER_LEAD: u64 = 4;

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

/// The same for a slot's body, with more than [`FIRST_LINE_BYTES`]. The line that the peer polls is
/// written last and in one go, or the peer would take it away in between.
///
/// # Safety
/// As for [`writer`].
#[inline(always)]
unsafe fn two_line_writer(prefix: &[u8], payload: &[u8]) -> impl FnOnce(*mut u8) {
    #[inline(always)]
    // SAFETY: passed on to the caller.
    |target| unsafe {
        let (first, second) = payload.split_at(FIRST_LINE_BYTES.saturating_sub(prefix.len()));
        copy(second.as_ptr(), target.add(prefix.len() + first.len()), second.len());
        compiler_fence(Ordering::Release);
        writer(prefix, first)(target);
    }
}

/// The rings of one pair, as one side sees them. It takes pages as its traffic needs them.
#[derive(Debug)]
pub struct Segment {
    outward: NonNull<Direction>,
    inward: NonNull<Direction>,
    line: NonNull<Line>,
    turn: Turn,
    rally: Rally,
    /// The frame that `peek` returned is on the reply line.
    peeked_reply: bool,
    /// The length of the last frame that came there.
    reply_len: usize,
    /// The producer's position when the last frame of more than a line was read.
    sent_by_then: u64,
    /// The same when the last frame was written to the reply line.
    sent_by_last_reply: u64,
    producer: Producer,
    consumer: Consumer,
    /// The position that the peer has been told, and the bytes of long payloads since.
    published: u64,
    unpublished: usize,
    ringer: Ringer,
    /// The outward and the inward payload area.
    areas: [*mut u8; 2],
    spill: Spill,
    stores: Stores,
    /// Which sizes of cell have their pages, and how many payloads have gone without.
    has_cells: [bool; 2],
    without_cells: u32,
    /// Pages of a file that is not a memfd stay reserved, or their return could raise SIGBUS.
    trimmable: bool,
    /// Why a frame can never be sent.
    pub(super) starved: Option<io::Error>,
    mapping: Arc<Mapping>,
}

// SAFETY: its pointers lead into its mapping, which belongs to the process and not to a thread.
unsafe impl Send for Segment {}

impl Segment {
    fn new(
        mapping: Mapping,
        layout: Layout,
        [outward, inward]: [usize; 2],
        trimmable: bool,
    ) -> io::Result<Self> {
        let first = NonNull::new(mapping.start()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: every offset lies within the mapping.
        let at = |offset| unsafe { first.add(offset) };
        Ok(Self {
            outward: at(layout.direction(outward)).cast(),
            inward: at(layout.direction(inward)).cast(),
            line: at(layout.reply_line()).cast(),
            // A looped segment never has it.
            turn: Turn::new(outward < inward),
            rally: Rally::default(),
            peeked_reply: false,
            reply_len: 0,
            sent_by_then: 0,
            sent_by_last_reply: 0,
            producer: Producer::new(layout.first_slots()),
            consumer: Consumer::default(),
            published: 0,
            unpublished: 0,
            ringer: Ringer::default(),
            areas: [outward, inward].map(|index| at(Layout::area(index)).as_ptr()),
            spill: Spill::default(),
            stores: Stores::default(),
            has_cells: [false; 2],
            without_cells: 0,
            trimmable,
            starved: None,
            mapping: mapping.into(),
        })
    }

    fn offset_of<T>(&self, part: *const T) -> usize {
        part.addr() - self.mapping.start().addr()
    }

    /// Makes a segment, and returns the file that the peer passes to [`attach`](Self::attach).
    ///
    /// Without memfd it is a nameless temporary file, at the last resort in `directory`.
    pub fn create(directory: Option<&Path>) -> io::Result<(Self, OwnedFd)> {
        let sealed = memfd::sealed_memory("ucr-ring", SEGMENT_BYTES, true);
        let trimmable = sealed.is_ok();
        let (file, mapping) =
            sealed.or_else(|_| memfd::temporary_memory(SEGMENT_BYTES, directory))?;
        let layout = Layout::choose(&mapping)?;
        Ok((Self::new(mapping, layout, [0, 1], trimmable)?, file))
    }

    /// Maps the peer's segment. Only a `trusted` peer may pass a file that it could shrink.
    pub fn attach(file: BorrowedFd, trusted: bool) -> io::Result<Self> {
        let sealed = Mapping::import(file, SEGMENT_BYTES, true, false);
        let trimmable = sealed.is_ok();
        let mapping = sealed.or_else(|_| Mapping::import(file, SEGMENT_BYTES, true, trusted))?;
        let layout = Layout::of(&mapping)?;
        Self::new(mapping, layout, [1, 0], trimmable)
    }

    /// A segment that receives what it sends.
    pub(super) fn looped() -> io::Result<Self> {
        let mapping = Mapping::private(0, SEGMENT_BYTES)?;
        let layout = Layout::choose(&mapping)?;
        Self::new(mapping, layout, [0, 0], false)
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

    /// Sends a frame whose payload is `prefix` and then `payload`, and tells whether the peer has to
    /// be woken. `None` if there is no room, as there never is for more than [`MAX_PAYLOAD`] bytes.
    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        header: Header,
        prefix: &[u8],
        payload: &[u8],
    ) -> Option<bool> {
        let (outward, _) = self.directions();
        let len = prefix.len() + payload.len();
        // SAFETY: it is called only with room for `len` bytes in the mapping, which no slice borrows.
        let write = unsafe { writer(prefix, payload) };
        if self.turn.held && len <= FIRST_LINE_BYTES {
            let line = self.line();
            self.turn.write(line, self.producer.position, header, len, write);
            if self.producer.position != self.sent_by_last_reply {
                self.expect_burst();
            }
        } else if self.turn.held && len <= INLINE_BYTES {
            // SAFETY: as above.
            let (line, write) = (self.line(), unsafe { two_line_writer(prefix, payload) });
            self.turn.write(line, self.producer.position, header, len, write);
        } else if !self.producer.has_room(&outward.ring) && !self.grow_ring() {
            return None;
        } else if len <= FIRST_LINE_BYTES {
            // A line taken early is often taken back by the consumer's look ahead, so it is asked
            // for again just before its turn.
            self.producer.prefetch(&outward.ring, WRITER_LEAD, len);
            self.producer.prefetch(&outward.ring, READER_LEAD - 1, len);
            self.producer.push(&outward.ring, header, len, write);
        } else if len <= INLINE_BYTES {
            self.producer.prefetch(&outward.ring, 2, len);
            self.producer.prefetch(&outward.ring, 1, len);
            // SAFETY: as above.
            let write = unsafe { two_line_writer(prefix, payload) };
            self.producer.push(&outward.ring, header, len, write);
        } else {
            let offset = self.write_outside(prefix, payload)?;
            self.push_outside(header, offset, len);
            self.prefetch_outside(len);
        }
        Some(self.ringer.must_wake(&outward.doorbell, doorbell::FRAME))
    }

    /// Prepares for a burst of frames, if one followed the previous frame on the reply line. A reader that
    /// had caught up has fetched the slots ahead, and each would hold the writer up in turn.
    #[cold]
    fn expect_burst(&mut self) {
        let position = self.producer.position;
        if position - std::mem::replace(&mut self.sent_by_last_reply, position) >= BURST_SLOTS {
            (0..WRITER_LEAD)
                .for_each(|ahead| self.producer.prefetch(&self.directions().0.ring, ahead, 0));
        }
    }

    /// Gives the rest of the slots their pages, if the first are used up. True if a slot is free then.
    #[cold]
    fn grow_ring(&mut self) -> bool {
        let ring = &self.directions().0.ring;
        if self.producer.position == self.producer.unbacked {
            match self.mapping.reserve(self.offset_of(ring), size_of::<Ring>()) {
                Ok(()) => self.producer.unbacked = u64::MAX,
                Err(error) => self.starved = Some(error),
            }
            return self.producer.has_room(ring);
        }
        false
    }

    /// Whether the peer has freed anything since this side last looked.
    pub(super) fn has_made_room(&mut self) -> bool {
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
    /// The frame must be dropped before the segment.
    #[inline(always)]
    pub(super) unsafe fn peek(&mut self) -> Result<Option<Frame>, Corrupt> {
        let ring = &self.directions().1.ring;
        // A copy stays in a register, where the field would be read again after each acquiring load.
        let consumer = Consumer { position: self.consumer.position };
        let control = consumer.control(ring);
        if unlikely(self.turn.is_offered(self.line())) {
            if let Some((header, len, body)) = self.turn.peek(self.line(), consumer.position)? {
                self.peeked_reply = true;
                self.reply_len = len;
                // SAFETY: the payload lies on the line.
                return Ok(Some(unsafe { Frame::new(header, body, len) }));
            }
            // A frame on the line that is not next must have one before it, which shows by now.
            consumer.peek(ring)?.ok_or(Corrupt)?;
        }
        let Some((header, len, body)) = consumer.decode(ring, control)? else {
            return Ok(None);
        };
        self.peeked_reply = false;
        // Without looking ahead, a stream waits for one cache miss after another. The distances are
        // the best that were measured.
        let payload = if !unlikely(len > FIRST_LINE_BYTES) {
            consumer.prefetch(ring, READER_LEAD, len);
            body
        } else if len <= INLINE_BYTES {
            if self.is_streaming() {
                consumer.prefetch(ring, 1, len);
            }
            body
        } else {
            self.look_outside(body, len)?
        };
        // SAFETY: the payload lies in a slot or in the payload area.
        Ok(Some(unsafe { Frame::new(header, payload, len) }))
    }

    /// Whether this side has sent nothing since it last asked. Otherwise the peer probably waits for
    /// answers, and looking ahead would only take away the lines that it is going to write.
    #[inline(always)]
    fn is_streaming(&mut self) -> bool {
        std::mem::replace(&mut self.sent_by_then, self.producer.position) == self.producer.position
    }

    /// Whether [`peek`](Self::peek) has anything to report.
    #[inline(always)]
    pub(super) fn is_readable(&self) -> bool {
        self.turn.is_offered(self.line()) || self.has_written_slot()
    }

    /// The same for the ring alone.
    #[inline(always)]
    pub(super) fn has_written_slot(&self) -> bool {
        let ring = &self.directions().1.ring;
        self.consumer.control(ring) as u16 != self.consumer.awaited(ring).1
    }

    /// Whether the two sides are using the reply line in turn, and the peer's turn is next.
    #[inline(always)]
    pub(crate) fn awaits_reply(&self) -> bool {
        self.peeked_reply && !self.turn.held
    }

    /// Whether the last frame came on the reply line.
    #[inline(always)]
    pub(crate) fn has_read_reply(&self) -> bool {
        self.peeked_reply
    }

    /// Whether a receive that is posted now should wait for the reply, although it need not.
    #[inline(always)]
    pub(crate) fn is_in_rally(&mut self) -> bool {
        self.awaits_reply() && self.rally.goes_on(self.turn.count(), self.producer.position)
    }

    /// Fetches the reply line for writing. Reading the peer's frame and answering it then cost one
    /// trip of the line instead of two.
    #[inline(always)]
    pub(crate) fn expect_reply(&self) {
        Turn::prefetch(self.line(), self.reply_len);
    }

    /// Starts to fetch the slots up to those that [`peek`](Self::peek) looks ahead to.
    #[inline(always)]
    pub(crate) fn expect_frames(&self) {
        (1..READER_LEAD)
            .for_each(|ahead| self.consumer.prefetch(&self.directions().1.ring, ahead, 0));
    }

    pub(super) fn watch(&self) -> Watch {
        let (words, quiet) = self.awaited();
        Watch { words, quiet, _mapping: self.mapping.clone() }
    }

    #[inline]
    pub(super) fn refresh_watch(&self, watch: &mut Watch) {
        if Arc::ptr_eq(&watch._mapping, &self.mapping) {
            (watch.words, watch.quiet) = self.awaited();
        }
    }

    #[inline]
    fn awaited(&self) -> ([*const AtomicU64; 2], [u16; 2]) {
        let slot = self.consumer.awaited(&self.directions().1.ring);
        let reply = self.turn.awaited(self.line());
        ([slot.0, reply.0], [slot.1, reply.1])
    }

    /// Moves past the frame that `peek` returned, whose payload had `len` bytes. True if it is time
    /// to ask [`is_due`](Self::is_due).
    #[inline(always)]
    pub(super) fn release(&mut self, len: usize) -> bool {
        if unlikely(self.peeked_reply) {
            self.turn.take();
            return false;
        }
        self.consumer.advance();
        let has_many_bytes = unlikely(len > INLINE_BYTES) && {
            self.unpublished += len;
            self.unpublished >= PUBLISH_BYTES
        };
        has_many_bytes || self.consumer.position.is_multiple_of(PUBLISH_SLOTS / 2)
    }

    /// Whether to [`publish`](Self::publish) now. If not, it will soon be, and the cache line for that
    /// is taken meanwhile: a store that waits for it holds up all that follow.
    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        let is_due = self.unpublished >= PUBLISH_BYTES
            || self.consumer.position.is_multiple_of(PUBLISH_SLOTS);
        if !is_due {
            Consumer::prepare_to_publish(&self.directions().1.ring);
        }
        is_due
    }

    /// Gives the slots that have been read back to the peer, and tells whether it has to be woken.
    #[inline(always)]
    pub(super) fn publish(&mut self) -> bool {
        let (outward, inward) = self.directions();
        self.unpublished = 0;
        std::mem::replace(&mut self.published, self.consumer.position) != self.consumer.position
            && {
                self.consumer.publish(&inward.ring);
                self.ringer.must_wake(&outward.doorbell, doorbell::ROOM)
            }
    }

    /// Asks to be woken for the next frame, and with `for_room` for freed room too.
    pub(super) fn arm(&mut self, for_room: bool) -> Armed {
        let (outward, inward) = self.directions();
        self.ringer.calm_down(&outward.doorbell);
        inward.doorbell.arm(doorbell::FRAME | if for_room { doorbell::ROOM } else { 0 })
    }

    pub(super) fn disarm(&mut self) {
        self.directions().1.doorbell.disarm();
    }

    /// Gives the claims on the messages that this side receives their pages.
    pub(crate) fn reserve_claims(&self) -> io::Result<()> {
        let claims = &self.directions().1.claims;
        self.mapping.reserve(self.offset_of(claims), size_of_val(claims))
    }

    /// A claim on a message that this side receives if `inward`, else on one that it sends.
    pub(crate) fn claim(&self, inward: bool, index: usize) -> &Claim {
        let directions = self.directions();
        &if inward { directions.1 } else { directions.0 }.claims[index % MOST_SHARED]
    }

    /// What this side tells the peer about itself.
    #[inline(always)]
    pub(crate) fn own_status(&self) -> &Status {
        &self.directions().0.status
    }

    /// What the peer says about itself.
    #[inline(always)]
    pub(crate) fn peer_status(&self) -> &Status {
        &self.directions().1.status
    }
}
