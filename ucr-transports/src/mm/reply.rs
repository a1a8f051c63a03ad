//! One slot that the two sides write in turn, for replies. Most take only its first cache line.
//!
//! Through rings, a reply has to take a line away from the side that polls it, and then that side
//! fetches it back. Written to the line that the request just came in, it saves most of one of
//! those trips. Whoever read the line last has the turn, and may write one short frame there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{Corrupt, FIRST_LINE_BYTES, INLINE_BYTES, SLOTS};
use super::sync::{AtomicU64, UnsafeCell};
use crate::copy::prefetch_for_write;
use crate::frame::Header;

/// The shared line. All zeros means that nobody has written it.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Line {
    /// From the lowest bits: frame's number (16), kind (8), flags (8), payload length (16), and the position
    /// in the writer's ring that the frame comes before (16).
    control: AtomicU64,
    word: AtomicU64,
    body: UnsafeCell<[u64; INLINE_BYTES / 8]>,
}

/// One side's private part.
#[derive(Debug)]
pub struct Turn {
    /// The number of the last frame written or read. It is a whole word, which reads back fastest.
    count: u64,
    pub held: bool,
}

impl Turn {
    pub fn new(held: bool) -> Self {
        Self { count: 0, held }
    }

    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Writes a frame that comes before the ring's slot at `position`, and gives the turn up.
    #[inline(always)]
    pub fn write(
        &mut self,
        line: &Line,
        position: u64,
        header: Header,
        len: usize,
        write: impl FnOnce(*mut u8),
    ) {
        (self.count, self.held) = (self.count.wrapping_add(1), false);
        let kind = u64::from(header.kind) << 16 | u64::from(header.flags) << 24;
        let control = (self.count & 0xffff) | kind | (len as u64) << 32 | position << 48;
        line.body.with_mut(|body| write(body.cast()));
        line.word.store(header.word, Relaxed);
        // Release: pairs with the load in `peek`, and so also follows this side's last read.
        line.control.store(control, Release);
    }

    /// The word that the other side's next frame changes, and its low bits until then.
    #[inline(always)]
    pub fn awaited<'a>(&self, line: &'a Line) -> (&'a AtomicU64, u16) {
        (&line.control, self.count as u16)
    }

    /// Whether the other side has written the line.
    #[inline(always)]
    pub fn is_offered(&self, line: &Line) -> bool {
        line.control.load(Relaxed) as u16 != self.count as u16
    }

    /// The line's frame, if it comes next for a reader at `position` in the ring.
    ///
    /// Look at that slot first: a slot that shows was written after any frame that precedes it.
    #[inline(always)]
    pub fn peek(
        &self,
        line: &Line,
        position: u64,
    ) -> Result<Option<(Header, usize, *const u8)>, Corrupt> {
        // Acquire: pairs with the store in `write`.
        let control = line.control.load(Acquire);
        if control as u16 == self.count as u16 {
            return Ok(None);
        }
        let (len, ahead) = (
            usize::from((control >> 32) as u16),
            ((control >> 48) as u16).wrapping_sub(position as u16),
        );
        if self.held
            || control as u16 != self.count.wrapping_add(1) as u16
            || len > INLINE_BYTES
            || u64::from(ahead) > SLOTS
        {
            return Err(Corrupt);
        }
        let header = Header {
            kind: (control >> 16) as u8,
            flags: (control >> 24) as u8,
            word: line.word.load(Relaxed),
        };
        Ok((ahead == 0).then(|| (header, len, line.body.with(|body| body.cast()))))
    }

    /// Fetches the part of the line that a frame of `len` bytes takes, for writing.
    #[inline(always)]
    pub fn prefetch(line: &Line, len: usize) {
        prefetch_for_write(&line.control);
        if len > FIRST_LINE_BYTES {
            prefetch_for_write((&raw const line.control).wrapping_byte_add(64));
        }
    }

    /// Takes the turn, after reading the frame that `peek` returned.
    #[inline(always)]
    pub fn take(&mut self) {
        (self.count, self.held) = (self.count.wrapping_add(1), true);
    }
}

/// Tells a program that answers each message from one that posts a receive and then sends.
///
/// Waiting in the receive speeds the first up. It would hold the second's send back, and so make it
/// look like the first. Left alone, the second soon sends out of turn, which takes the ring.
#[derive(Debug, Default)]
pub struct Rally {
    /// The line's count and the ring's position at the last question.
    last: (u64, u64),
    /// How many questions in a row have found the ring unused.
    length: u32,
}

impl Rally {
    /// A rally counts from this length on.
    const LEAST: u32 = 8;
    /// One receive in this many does not wait, to see what the program does next.
    const TRIAL_PERIOD: u32 = 32;

    /// True at most once for each frame on the line.
    #[inline(always)]
    pub fn goes_on(&mut self, count: u64, position: u64) -> bool {
        let (last_count, last_position) = std::mem::replace(&mut self.last, (count, position));
        if (count, position) == (last_count, last_position) {
            return false;
        }
        self.length = if position == last_position { self.length.wrapping_add(1) } else { 0 };
        self.length >= Self::LEAST && !self.length.is_multiple_of(Self::TRIAL_PERIOD)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_rally_is_tried_now_and_then_and_ends_with_a_frame_on_the_ring() {
        let mut rally = Rally::default();
        let skipped: Vec<_> = (1..=70).filter(|turn| !rally.goes_on(2 * turn, 0)).collect();
        assert_eq!(skipped, [1, 2, 3, 4, 5, 6, 7, 32, 64]);
        assert!(!rally.goes_on(140, 0), "a second receive after the same send");
        assert!(rally.goes_on(142, 0) && !rally.goes_on(144, 1) && !rally.goes_on(146, 1));
    }
}
