//! The producer's accounts for the byte ring that holds payloads too long for a cell.
//!
//! Each slot says where its payload is, so the consumer needs none of this.

use std::collections::VecDeque;

/// The byte ring's full size.
pub const SPILL_BYTES: usize = 512 << 10;
/// How much of it a pair's first payloads take.
const FIRST_BYTES: usize = 4 << 10;
/// Traffic grows it up to here, since a shorter one would have both cores work on the same lines.
/// It grows further only when it is full.
const STEADY_BYTES: usize = 128 << 10;

#[derive(Debug, Default)]
pub struct Spill {
    /// Ring position and offset of each payload that may be unread, oldest first.
    unread: VecDeque<(u64, usize)>,
    head: usize,
    /// Bytes whose pages are reserved.
    pub limit: usize,
}

impl Spill {
    /// Finds room for the payload of the slot at `position`, and returns its offset.
    #[inline]
    pub fn place(&mut self, position: u64, len: usize) -> Option<usize> {
        let len = len.next_multiple_of(64);
        let tail = self.unread.front().map(|&(_, offset)| offset);
        let offset = match tail {
            Some(tail) if self.head <= tail => (self.head + len <= tail).then_some(self.head),
            _ if self.head + len <= self.limit => Some(self.head),
            _ => (len <= tail.unwrap_or(self.limit)).then_some(0),
        }?;
        self.unread.push_back((position, offset));
        self.head = offset + len;
        Some(offset)
    }

    /// Frees the payloads of the slots before `consumed`.
    #[inline]
    pub fn reclaim(&mut self, consumed: u64) {
        while self.unread.front().is_some_and(|&(position, _)| position < consumed) {
            self.unread.pop_front();
        }
    }

    /// Whether it should grow rather than start again at the front for `len` more bytes.
    #[inline]
    pub fn is_outgrown(&self, len: usize) -> bool {
        self.limit < STEADY_BYTES && self.head + len.next_multiple_of(64) > self.limit
    }

    /// The limit to grow to for a payload of `len` bytes, unless this is the full size.
    pub fn next_limit(&self, len: usize) -> Option<usize> {
        let limit = (self.limit * 2).max(len.next_power_of_two()).max(FIRST_BYTES);
        (self.limit < SPILL_BYTES).then_some(limit)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn unread_payloads_never_overlap(steps in prop::collection::vec((113..33_000usize, 0..3u64), 1..200)) {
            let (mut spill, mut live, mut consumed) = (Spill::default(), Vec::<(u64, usize, usize)>::new(), 0);
            for (position, (len, read)) in (0..).zip(steps) {
                consumed = position.min(consumed + read);
                spill.reclaim(consumed);
                live.retain(|payload| payload.0 >= consumed);
                let Some(start) = spill.place(position, len) else {
                    prop_assert!(!live.is_empty() || spill.limit < len.next_multiple_of(64));
                    spill.limit = spill.next_limit(len).unwrap_or(spill.limit);
                    continue;
                };
                prop_assert!(start + len <= spill.limit);
                prop_assert!(live.iter().all(|&(_, from, to)| start + len <= from || to <= start));
                live.push((position, start, start + len));
            }
        }
    }
}
