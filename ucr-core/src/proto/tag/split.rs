//! Where a message is cut when both sides copy it, so that they finish together.
//!
//! The sender starts later, its writes cost more than reads, and either core may be the slower. What
//! that adds up to depends on the kernel and on the host, so the cut follows the earlier messages.

use ucr_transports::bulk::MOST_CHUNKS;

/// This bounds the time that one turn spends on one peer. An uneven cut adds up to half as much.
const LONGEST_CHUNK_BYTES: usize = 2 << 20;
/// Chunks start at multiples of this.
const ALIGNMENT: usize = 512;
/// Each message moves the cut by this part of its length.
const STEP_PARTS: isize = 256;
/// The cut is at most this part away from the middle.
const MOST_PARTS: isize = 4;

/// The lengths of a message's first chunk, and of each later one. Neither is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunks {
    pub first: usize,
    pub later: usize,
}

impl Chunks {
    pub const LONGEST: Self = Self { first: LONGEST_CHUNK_BYTES, later: LONGEST_CHUNK_BYTES };

    /// At least `count` of equal length, for `len` bytes.
    pub fn equal(len: usize, count: usize) -> Self {
        let wanted = len.div_ceil(count.max(1)).min(LONGEST_CHUNK_BYTES);
        let each = wanted.max(len.div_ceil(MOST_CHUNKS)).max(1).next_multiple_of(ALIGNMENT);
        Self { first: each, later: each }
    }

    pub fn count(self, len: usize) -> usize {
        1 + len.saturating_sub(self.first).div_ceil(self.later)
    }

    pub fn start_of(self, index: usize) -> usize {
        let later = |before: usize| self.first.saturating_add(before.saturating_mul(self.later));
        index.checked_sub(1).map_or(0, later)
    }

    /// The start of the chunk that holds the byte at `offset`.
    pub fn start_at(self, offset: usize) -> usize {
        offset.checked_sub(self.first).map_or(0, |beyond| offset - beyond % self.later)
    }

    /// The length of that chunk, unless the message ends within it.
    pub fn len_at(self, offset: usize) -> usize {
        if offset < self.first { self.first } else { self.later }
    }
}

/// How much more than half of a message its receiver copies, or how much less.
#[derive(Default)]
pub struct Balance(isize);

impl Balance {
    fn bytes(&self, len: usize) -> isize {
        let most = len.cast_signed() / MOST_PARTS;
        self.0.clamp(-most, most)
    }

    /// Like [`Chunks::equal`], but two are cut where both sides should finish together.
    pub fn chunks(&self, len: usize, count: usize) -> Chunks {
        let equal = Chunks::equal(len, count);
        if equal.count(len) != 2 {
            return equal;
        }
        let first = (len / 2).saturating_add_signed(self.bytes(len)).next_multiple_of(ALIGNMENT);
        Chunks { first, later: len.saturating_sub(first).max(1) }
    }

    /// Learns whether the sender's report was there when the receiver had copied its part.
    pub fn learn(&mut self, len: usize, was_sender_first: bool) {
        let step = len.cast_signed() / STEP_PARTS;
        self.0 = self.bytes(len) + if was_sender_first { -step } else { step };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_settles_where_both_finish_together_and_stays_within_its_bounds() {
        let (mut balance, len) = (Balance::default(), 128 << 10);
        for (even, expected) in [(74_000, 74_000), (50_000, 50_000), (len, 96 << 10), (0, 32 << 10)]
        {
            (0..200).for_each(|_| balance.learn(len, balance.chunks(len, 2).first >= even));
            assert!(balance.chunks(len, 2).first.abs_diff(expected) <= 1024, "{even}");
        }
    }

    #[test]
    fn both_sides_find_the_same_chunks() {
        let lens = [1, 513, 600, 1025, 100_000, (4 << 20) + 1, 1 << 40];
        for (len, lead) in lens.into_iter().flat_map(|len| [-9000, 0, 9000].map(|it| (len, it))) {
            let chunks = Balance(lead).chunks(len, 2);
            let (count, mut end) = (chunks.count(len), len);
            assert!(count <= MOST_CHUNKS);
            for index in (0..count).rev() {
                let start = chunks.start_at(end - 1);
                assert_eq!(start, chunks.start_of(index));
                assert_eq!(len.min(start + chunks.len_at(start)), end);
                end = start;
            }
            assert_eq!(end, 0);
        }
    }
}
