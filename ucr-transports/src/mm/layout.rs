//! Where things lie in a pair's segment.

use std::io;
use std::mem::offset_of;

use super::cells::AREA_BYTES;
use super::claim::Claim;
use super::doorbell::Doorbell;
use super::reply::Line;
use super::ring::Ring;
use super::status::Status;
use crate::bulk::MOST_SHARED;
use crate::sys::mapping::Mapping;

/// Where the payload areas start: a multiple of every page size.
const AREAS_OFFSET: usize = 64 << 10;
pub const SEGMENT_BYTES: usize = AREAS_OFFSET + 2 * AREA_BYTES;
const DIRECTION_STRIDE: usize = 28 << 10;
/// The smallest page size. A first-level cache picks a line's set by its offset in such a page.
const PAGE_BYTES: usize = 4096;
const BLOCK_BYTES: usize = 128;
const COLOURS: u8 = (PAGE_BYTES / BLOCK_BYTES - 1) as u8;
/// At least this many slots can be written before the others get their pages.
const LEAST_FIRST_SLOTS: usize = 8;
/// A reader looks this many slots past the last that was written.
const SLOTS_AHEAD: usize = 2;

/// All that concerns messages in one direction. Any bytes are a valid value.
#[repr(C)]
pub struct Direction {
    /// The consumer's.
    pub doorbell: Doorbell,
    /// The producer's.
    pub status: Status,
    /// Both sides use the first direction's.
    pub reply: Line,
    pub ring: Ring,
    pub claims: [Claim; MOST_SHARED],
}

const SLOTS_OFFSET: usize = offset_of!(Direction, ring) + BLOCK_BYTES;

#[cfg(not(loom))]
const _: () = assert!(
    align_of::<Direction>() == BLOCK_BYTES
        && size_of::<Direction>() + PAGE_BYTES <= DIRECTION_STRIDE
        && 2 * DIRECTION_STRIDE <= AREAS_OFFSET
);

/// A segment's directions start at a random place in their page, its *colour*. Otherwise the words
/// that a worker watches in all its quiet rings would share one cache set, and miss at every look.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    shift: usize,
}

impl Layout {
    /// Gives a new segment its colour, which is kept in its first byte.
    pub fn choose(mapping: &Mapping) -> io::Result<Self> {
        mapping.reserve(0, 1)?;
        let byte = getrandom::u32().unwrap_or(0) as u8;
        // SAFETY: the byte is mapped, and nobody else has the segment yet.
        unsafe { mapping.start().write(byte) };
        Self::reserve(mapping, byte)
    }

    /// Reads a segment's colour.
    pub fn of(mapping: &Mapping) -> io::Result<Self> {
        mapping.reserve(0, 1)?;
        // SAFETY: the byte is mapped. It is read once, and every value gives a layout within bounds.
        Self::reserve(mapping, unsafe { mapping.start().read_volatile() })
    }

    /// Gives what a quiet pair uses its pages.
    fn reserve(mapping: &Mapping, first_byte: u8) -> io::Result<Self> {
        let layout = Self { shift: (1 + usize::from(first_byte % COLOURS)) * BLOCK_BYTES };
        (0..2)
            .try_for_each(|index| mapping.reserve(layout.direction(index), layout.first_bytes()))?;
        Ok(layout)
    }

    pub fn direction(self, index: usize) -> usize {
        index * DIRECTION_STRIDE + self.shift
    }

    pub fn reply_line(self) -> usize {
        self.direction(0) + offset_of!(Direction, reply)
    }

    pub fn area(index: usize) -> usize {
        AREAS_OFFSET + index * AREA_BYTES
    }

    /// What a quiet pair uses of each direction: its flags and its first slots.
    fn first_bytes(self) -> usize {
        let least = SLOTS_OFFSET + (LEAST_FIRST_SLOTS + SLOTS_AHEAD) * BLOCK_BYTES;
        (self.shift + least).next_multiple_of(PAGE_BYTES) - self.shift
    }

    /// The slots that can be written within those.
    pub fn first_slots(self) -> u64 {
        ((self.first_bytes() - SLOTS_OFFSET) / BLOCK_BYTES - SLOTS_AHEAD) as u64
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn any_first_byte_gives_a_layout_within_bounds_and_the_colours_differ() {
        let mapping = Mapping::private(0, SEGMENT_BYTES).unwrap();
        let sets: HashSet<_> = (0..=u8::MAX)
            .map(|byte| {
                // SAFETY: the byte is mapped.
                unsafe { mapping.start().write(byte) };
                let layout = Layout::of(&mapping).unwrap();
                assert!(layout.direction(0) > 0 && layout.first_slots() >= 8);
                assert!(layout.direction(0) + size_of::<Direction>() <= layout.direction(1));
                assert!(layout.direction(1) + size_of::<Direction>() <= Layout::area(0));
                layout.reply_line() % PAGE_BYTES
            })
            .collect();
        assert_eq!(sets.len(), 31);
    }
}
