//! How both sides share the copying of one message: each takes chunks from its own end.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicU64;
use crate::bulk::MOST_CHUNKS;

/// The unclaimed chunks of one message, and the ticket of its [`Offer`].
///
/// Only the word's own order matters: frames on the ring order the copied bytes. Its value decides
/// who copies, never where, since each side keeps its own count.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Claim(AtomicU64);

/// The chunks of a message that either side may take. A claim's offers are numbered from 1, and each
/// is closed before the next is made.
///
/// An offer is open as soon as the one before it is closed. So making it needs no store, which
/// would take the cache line from the sender just before that needs it.
#[derive(Clone, Debug)]
pub struct Offer {
    pub ticket: u32,
    pub chunks: Range<u16>,
}

impl Offer {
    fn word(&self, left: &Range<u16>) -> u64 {
        u64::from(self.ticket) << 32 | u64::from(left.start) << 16 | u64::from(left.end)
    }

    /// Its chunks that are unclaimed according to `word`.
    fn left(&self, word: u64) -> Range<u16> {
        match self.ticket.wrapping_sub((word >> 32) as u32) {
            0 => (word >> 16) as u16..word as u16,
            1 => self.chunks.clone(),
            _ => 0..0,
        }
    }
}

impl Claim {
    /// Returns how many chunks are left after this one.
    ///
    /// Retries are bounded by the chunks that an honest peer can take, so none can hold this side.
    fn take(&self, offer: &Offer, step: fn(&mut Range<u16>) -> Option<u16>) -> Option<u16> {
        let mut word = self.0.load(Relaxed);
        for _ in 0..=MOST_CHUNKS {
            let mut left = offer.left(word);
            step(&mut left)?;
            match self.0.compare_exchange(word, offer.word(&left), Relaxed, Relaxed) {
                Ok(_) => return Some(left.end - left.start),
                Err(changed) => word = changed,
            }
        }
        None
    }

    /// The receiver takes the first unclaimed chunk, if there is one.
    pub fn take_front(&self, offer: &Offer) -> bool {
        self.take(offer, Range::next).is_some()
    }

    /// The sender takes the last unclaimed chunk, if there is one, and learns how many are left.
    pub fn take_back(&self, offer: &Offer) -> Option<u16> {
        self.take(offer, Range::next_back)
    }

    /// The receiver ends the offer, and learns the first of the chunks that the sender took.
    pub fn close(&self, offer: &Offer) -> u16 {
        let word = self.0.load(Relaxed);
        let left = offer.left(word);
        if left.is_empty() && word == offer.word(&left) {
            return left.end;
        }
        offer.left(self.0.swap(offer.word(&(0..0)), Relaxed)).end
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_offer_ends_with_its_close_whether_or_not_it_was_used() {
        let claim = Claim(AtomicU64::new(u64::from(u32::MAX - 2) << 32));
        let offers = [(u32::MAX - 1, 1..1), (u32::MAX, 0..2), (0, 1..2), (1, 1..4)];
        let [empty, unused, used_up, shared] =
            offers.map(|(ticket, chunks)| Offer { ticket, chunks });
        assert_eq!((claim.close(&empty), claim.close(&unused)), (1, 2));
        assert_eq!(claim.take_back(&unused), None);
        assert_eq!(claim.take_back(&used_up), Some(0));
        assert_eq!((claim.take_front(&used_up), claim.close(&used_up)), (false, 1));
        assert_eq!(claim.take_back(&shared), Some(2));
        assert_eq!((claim.take_back(&used_up), claim.take_back(&unused)), (None, None));
        assert_eq!((claim.take_front(&shared), claim.close(&shared)), (true, 3));
    }
}
