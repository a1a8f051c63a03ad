//! One side's view of a pair's segment.

mod outside;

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
use super::ring::{Consumer, Corrupt, FIRST_LINE_BYTES, INLINE_BYTES, Producer, Ring, SLOTS};
use super::spill::Spill;
use super::status::Status;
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
/// The consumer publishes its position after this many bytes, where a slot counts as [`SLOT_COST`].
const PUBLISH_BYTES: usize = 16 << 10;
const SLOT_COST: usize = PUBLISH_BYTES / SLOTS as usize * 4;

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
    producer: Producer,
    consumer: Consumer,
    unpublished: usize,
    ringer: Ringer,
    /// The outward and the inward payload area.
    areas: [*mut u8; 2],
    spill: Spill,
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
            producer: Producer::new(layout.first_slots()),
            consumer: Consumer::default(),
            unpublished: 0,
            ringer: Ringer::default(),
            areas: [outward, inward].map(|index| at(Layout::area(index)).as_ptr()),
            spill: Spill::default(),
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
        } else if self.turn.held && len <= INLINE_BYTES {
            // SAFETY: as above.
            let (line, write) = (self.line(), unsafe { two_line_writer(prefix, payload) });
            self.turn.write(line, self.producer.position, header, len, write);
        } else if !self.producer.has_room(&outward.ring) && !self.grow_ring() {
            return None;
        } else if len <= FIRST_LINE_BYTES {
            // Measured: a line taken early is often taken back by the consumer's hardware
            // prefetcher, so it is asked for again just before its turn.
            self.producer.prefetch(&outward.ring, 8, len);
            self.producer.prefetch(&outward.ring, 2, len);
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
        if self.turn.is_offered(self.line()) {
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
        let payload = if len <= FIRST_LINE_BYTES {
            consumer.prefetch(ring, 2, len);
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
        let ring = &self.directions().1.ring;
        self.turn.is_offered(self.line())
            || self.consumer.control(ring) as u16 != self.consumer.awaited(ring).1
    }

    /// Whether the two sides are using the reply line in turn, and the peer's turn is next.
    #[inline(always)]
    pub(crate) fn awaits_reply(&self) -> bool {
        self.peeked_reply && !self.turn.held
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
    /// to [`publish`](Self::publish).
    #[inline(always)]
    pub(super) fn release(&mut self, len: usize) -> bool {
        if self.peeked_reply {
            self.turn.take();
            return false;
        }
        self.consumer.advance();
        self.unpublished += len.max(SLOT_COST);
        self.unpublished >= PUBLISH_BYTES
    }

    /// Gives the slots that have been read back to the peer, and tells whether it has to be woken.
    #[inline(always)]
    pub(super) fn publish(&mut self) -> bool {
        let (outward, inward) = self.directions();
        std::mem::take(&mut self.unpublished) > 0 && {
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::os::fd::AsFd;

    use rustix::param::page_size;

    use super::*;

    #[test]
    fn a_reply_that_follows_no_frame_is_junk() {
        let (mut leader, file) = Segment::create(None).unwrap();
        let mut follower = Segment::attach(file.as_fd(), false).unwrap();
        leader.producer.position = 3;
        assert!(leader.try_send(Header::new(1, 0), &[], &[]).is_some());
        // SAFETY: no frame comes of it.
        assert_eq!(unsafe { follower.peek() }.err(), Some(Corrupt));
    }

    #[test]
    fn answers_up_to_a_slots_length_take_no_slot() {
        let (leader, file) = Segment::create(None).unwrap();
        let mut sides = [leader, Segment::attach(file.as_fd(), false).unwrap()];
        for len in 0..=INLINE_BYTES + 1 {
            let bytes: Vec<u8> = (0..len).map(|at| (at + len) as u8).collect();
            let (prefix, payload) = bytes.split_at(len * 7 % (len + 1));
            assert!(sides[0].try_send(Header::new(1, 0), prefix, payload).is_some());
            // SAFETY: the frame is dropped at once.
            assert_eq!(unsafe { sides[1].peek() }.unwrap().unwrap().take_vec(), bytes);
            sides[1].release(len);
            assert_eq!(sides[0].producer.position, u64::from(len > INLINE_BYTES));
            sides.swap(0, 1);
        }
    }

    #[test]
    fn only_a_payload_that_has_to_be_sent_starves_the_lane() {
        let (file, mapping) = memfd::temporary_memory(SEGMENT_BYTES, None).unwrap();
        let layout = Layout::choose(&mapping).unwrap();
        let mut segment = Segment::new(mapping, layout, [0, 1], false).unwrap();
        // No page can be had beyond the end of the file.
        rustix::fs::ftruncate(&file, Layout::area(0) as u64).unwrap();
        assert!(!segment.stage(&[7; 32 << 10]) && segment.starved.is_none());
        assert!(segment.try_send(Header::new(1, 0), &[], &[7; 32 << 10]).is_none());
        assert!(segment.starved.is_some());
    }

    #[test]
    fn a_pair_takes_pages_as_its_traffic_needs_them() {
        let (mut leader, file) = Segment::create(None).unwrap();
        let mut follower = Segment::attach(file.as_fd(), false).unwrap();
        let pages = || rustix::fs::fstat(&file).unwrap().st_blocks as usize * 512 / page_size();
        let mut pass = |len| {
            assert!(leader.try_send(Header::new(1, 0), &[], &vec![7; len]).is_some());
            // SAFETY: the frame is dropped at once.
            assert_eq!(unsafe { follower.peek() }.unwrap().unwrap().take_vec(), vec![7; len]);
            follower.release(len);
            follower.publish();
        };
        pass(1024);
        assert!(pages() <= 5, "{} pages", pages());
        (0..300).for_each(|_| pass(4096));
        assert!(pages() * page_size() >= 128 << 10);
    }
}
