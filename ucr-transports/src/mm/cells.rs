//! Fixed places for payloads that are a little too long for a slot.
//!
//! In a byte ring, the consumer's hardware prefetcher runs on into the lines that the producer is
//! about to write, and takes them away again and again. So each slot has a cell of its own, far from
//! those of the slots around it. A cell is free whenever its slot is.

use super::ring::SLOTS;
use super::spill::SPILL_BYTES;

/// The cells of one size.
#[derive(Clone, Copy, Debug)]
pub struct Cells {
    /// Which of the sizes this is.
    pub class: usize,
    /// Where they start, counted from the start of the byte ring that they follow.
    pub start: usize,
    stride: usize,
}

/// The larger size takes 2 KiB and a frame's fields. Beyond that, `memcpy` writes whole lines
/// without fetching them, and the byte ring is as fast.
const SIZES: [Cells; 2] = [
    Cells { class: 0, start: SPILL_BYTES, stride: 512 },
    Cells { class: 1, start: SPILL_BYTES + (64 << 10), stride: 2176 },
];

/// A byte ring and its cells: a multiple of every page size.
pub const AREA_BYTES: usize = (SIZES[1].start + SIZES[1].size()).next_multiple_of(64 << 10);

impl Cells {
    /// The smallest that hold `len` bytes.
    #[inline]
    pub fn fitting(len: usize) -> Option<Self> {
        SIZES.into_iter().find(|cells| len <= cells.stride)
    }

    pub const fn size(self) -> usize {
        self.stride * SLOTS as usize
    }

    /// The cell of the slot at `position`.
    #[inline]
    pub fn offset(self, position: u64) -> usize {
        self.start + (position.reverse_bits() >> (64 - SLOTS.ilog2())) as usize * self.stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_cells_overlap() {
        let cells =
            |size: Cells| (0..SLOTS).map(move |position| (size.offset(position), size.stride));
        let mut all: Vec<_> =
            SIZES.into_iter().flat_map(cells).chain([(0, SPILL_BYTES), (AREA_BYTES, 0)]).collect();
        all.sort_unstable();
        assert!(all.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert_eq!(all.last(), Some(&(AREA_BYTES, 0)));
    }
}
