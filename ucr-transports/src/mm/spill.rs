//! The producer's accounts for the byte ring that holds payloads too long for a cell.
//!
//! Each slot says where its payload is, so the consumer needs none of this.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The byte ring's full size.
pub const SPILL_BYTES: usize = 1 << 20;
/// How much of it a pair's first payloads take.
const FIRST_BYTES: usize = 4 << 10;
/// A ring that is no longer than this is one of many, or has had little traffic.
pub const SHORT_BYTES: usize = 16 << 10;
/// Traffic grows it up to here, since a shorter one would have both cores work on the same lines.
const STEADY_BYTES: usize = 128 << 10;
/// After this many laps it takes its full size, if it gets a [`Permit`]. Lines have then left the
/// consumer's own cache before they are written again, which saves a third of the time.
const BUSY_LAPS: u32 = 8;
/// Without a permit it grows only when it is full, and up to here.
const UNPERMITTED_BYTES: usize = 512 << 10;

/// A lap does not count if this many of other rings have come since the last. The thread's rings are
/// then long enough together, and growing them all would push their lines out of the shared cache.
const LAPS_OF_OTHERS: u32 = (UNPERMITTED_BYTES / STEADY_BYTES) as u32 - 1;
/// After this many, a ring grows only when it is full. A rank that talks to all others in turn would
/// otherwise spend its time on new pages and cache misses, and the job its memory.
const LAPS_OF_MANY: u32 = 12;

thread_local! {
    /// The laps that rings without their full size have ended in this thread.
    static ALL_LAPS: Cell<u32> = const { Cell::new(0) };
}

/// The permits that are left in this process.
static PERMITS: AtomicUsize = AtomicUsize::new(8);

/// Lets one ring grow for speed alone. There are few, so that memory does not follow the job's size.
#[derive(Debug)]
struct Permit(&'static AtomicUsize);

impl Permit {
    fn take(left: &'static AtomicUsize) -> Option<Self> {
        left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok().map(|_| Self(left))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct Spill {
    /// Ring position and offset of each payload that may be unread, oldest first.
    unread: VecDeque<(u64, usize)>,
    head: usize,
    /// The offset and length of a payload that has no slot yet. The next one takes its room.
    staged: Option<(usize, usize)>,
    /// Bytes whose pages are reserved.
    pub limit: usize,
    laps: u32,
    /// What [`ALL_LAPS`] was after the last of those.
    last_lap: u32,
    permit: Option<Permit>,
}

impl Spill {
    /// Finds room for a payload, and returns its offset.
    #[inline]
    pub fn stage(&mut self, len: usize) -> Option<usize> {
        let room = len.next_multiple_of(64);
        let tail = self.unread.front().map(|&(_, offset)| offset);
        let offset = match tail {
            Some(tail) if self.head <= tail => (self.head + room <= tail).then_some(self.head),
            _ if self.head + room <= self.limit => Some(self.head),
            _ => (room <= tail.unwrap_or(self.limit)).then_some(0),
        };
        self.staged = offset.map(|offset| (offset, len));
        offset
    }

    /// Gives the staged payload to the slot at `position`, and returns its offset and length.
    #[inline]
    pub fn commit(&mut self, position: u64) -> Option<(usize, usize)> {
        let (offset, len) = self.staged.take()?;
        self.unread.push_back((position, offset));
        self.head = offset + len.next_multiple_of(64);
        Some((offset, len))
    }

    /// Frees the payloads of the slots before `consumed`.
    #[inline]
    pub fn reclaim(&mut self, consumed: u64) {
        while self.unread.front().is_some_and(|&(position, _)| position < consumed) {
            self.unread.pop_front();
        }
    }

    /// Whether it should grow rather than start again at the front for `len` more bytes. Only one that
    /// `can_shrink` gets a permit, since another would keep it for life.
    #[inline]
    pub fn is_outgrown(&mut self, len: usize, can_shrink: bool) -> bool {
        self.head + len.next_multiple_of(64) > self.limit
            && match self.limit {
                ..STEADY_BYTES => self.end_lap() < LAPS_OF_MANY,
                STEADY_BYTES..SPILL_BYTES => can_shrink && self.deserves_more(&PERMITS),
                _ => false,
            }
    }

    /// Notes that there was no memory to grow with.
    pub fn stay(&mut self) {
        (self.laps, self.permit) = (0, None);
    }

    /// Counts a lap that is about to end, and returns how many of other rings have come since the last.
    fn end_lap(&mut self) -> u32 {
        let all_laps = ALL_LAPS.replace(ALL_LAPS.get().wrapping_add(1));
        all_laps.wrapping_sub(std::mem::replace(&mut self.last_lap, ALL_LAPS.get()))
    }

    /// Counts a lap too.
    fn deserves_more(&mut self, permits: &'static AtomicUsize) -> bool {
        let is_busy = self.end_lap() < LAPS_OF_OTHERS;
        self.laps = if is_busy { self.laps.saturating_add(1) } else { 1 };
        if self.laps >= BUSY_LAPS && self.permit.is_none() {
            self.permit = Permit::take(permits);
        }
        self.permit.is_some()
    }

    /// The limit to grow to for a payload of `len` bytes, unless it may not grow.
    pub fn next_limit(&self, len: usize) -> Option<usize> {
        let limit = (self.limit * 2).max(len.next_power_of_two()).max(FIRST_BYTES);
        let most = if self.permit.is_some() { SPILL_BYTES } else { UNPERMITTED_BYTES };
        (self.limit < most).then_some(limit)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_so_many_busy_rings_grow_and_one_that_ends_makes_way() {
        static TWO: AtomicUsize = AtomicUsize::new(2);
        let steady = |_| Spill { limit: STEADY_BYTES, ..Spill::default() };
        let mut rings: Vec<_> = (0..3).map(steady).collect();
        let grows_at = |ring: &mut Spill| (1..100).find(|_| ring.deserves_more(&TWO));
        let laps: Vec<_> = rings.iter_mut().map(grows_at).collect();
        assert_eq!(laps, [Some(BUSY_LAPS), Some(BUSY_LAPS), None]);
        rings[0] = Spill::default();
        assert_eq!(grows_at(&mut rings[2]), Some(1));
        rings[1].stay();
        assert_eq!(grows_at(&mut rings[0]), Some(BUSY_LAPS));
    }

    #[test]
    fn rings_that_are_used_in_turn_grow_only_if_they_are_few() {
        static ENOUGH: AtomicUsize = AtomicUsize::new(usize::MAX);
        let grown = |count: usize| {
            let mut rings = Vec::from_iter((0..count).map(|_| Spill::default()));
            let mut lap =
                || rings.iter_mut().map(|it| it.deserves_more(&ENOUGH)).filter(|&it| it).count();
            (0..100).map(|_| lap()).max()
        };
        assert_eq!([1, 3, 4, 7].map(grown), [1, 3, 0, 0].map(Some));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn unread_payloads_never_overlap(steps in prop::collection::vec((113..33_000usize, 0..3u64), 1..200)) {
            let (mut spill, mut live, mut consumed) = (Spill::default(), Vec::<(u64, usize, usize)>::new(), 0);
            for (position, (len, read)) in (0..).zip(steps) {
                consumed = position.min(consumed + read);
                spill.reclaim(consumed);
                live.retain(|payload| payload.0 >= consumed);
                // One that is staged and never sent must leave no trace.
                spill.stage(len / 2 + 20_000);
                let Some(start) = spill.stage(len) else {
                    prop_assert_eq!(spill.commit(position), None);
                    prop_assert!(!live.is_empty() || spill.limit < len.next_multiple_of(64));
                    spill.limit = spill.next_limit(len).unwrap_or(spill.limit);
                    continue;
                };
                prop_assert_eq!(spill.commit(position), Some((start, len)));
                prop_assert!(start + len <= spill.limit);
                prop_assert!(live.iter().all(|&(_, from, to)| start + len <= from || to <= start));
                live.push((position, start, start + len));
            }
        }
    }
}
