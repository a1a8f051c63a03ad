//! How both sides share the copying of one message: each takes chunks from its own end.

use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicU64;
use crate::bulk::MOST_CHUNKS;
use crate::copy::prefetch_for_write;

/// The unclaimed chunks `front..back` of one message, and a ticket that tells it from earlier ones.
///
/// Only the word's own order matters: frames on the ring order the copied bytes. Its value decides
/// who copies, never where, since each side keeps its own count.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Claim(AtomicU64);

fn pack(ticket: u32, front: u16, back: u16) -> u64 {
    u64::from(ticket) << 32 | u64::from(front) << 16 | u64::from(back)
}

fn unpack(word: u64) -> (u32, u16, u16) {
    ((word >> 32) as u32, (word >> 16) as u16, word as u16)
}

impl Claim {
    /// The receiver offers `chunks` chunks.
    pub fn open(&self, ticket: u32, chunks: u16) {
        self.0.store(pack(ticket, 0, chunks), Relaxed);
    }

    /// Returns how many chunks are left after this one.
    ///
    /// Retries are bounded by the chunks that an honest peer can take, so none can hold this side.
    fn take(&self, ticket: u32, step: impl Fn(u16, u16) -> (u16, u16)) -> Option<u16> {
        let mut word = self.0.load(Relaxed);
        for _ in 0..=MOST_CHUNKS {
            let (current, front, back) = unpack(word);
            if current != ticket || front >= back {
                break;
            }
            let (front, back) = step(front, back);
            match self.0.compare_exchange(word, pack(ticket, front, back), Relaxed, Relaxed) {
                Ok(_) => return Some(back - front),
                Err(changed) => word = changed,
            }
        }
        None
    }

    /// The receiver takes the first unclaimed chunk, if there is one.
    pub fn take_front(&self, ticket: u32) -> bool {
        self.take(ticket, |front, back| (front + 1, back)).is_some()
    }

    /// The sender takes the last unclaimed chunk, if there is one, and learns how many are left.
    pub fn take_back(&self, ticket: u32) -> Option<u16> {
        self.take(ticket, |front, back| (front, back - 1))
    }

    /// The receiver ends the offer, and learns the first of the chunks that the sender took.
    pub fn close(&self) -> u16 {
        let (_, front, back) = unpack(self.0.load(Relaxed));
        if front < back {
            return unpack(self.0.swap(0, Relaxed)).2;
        }
        // Nothing is left to take, so only the next offer needs the line, and not just now.
        prefetch_for_write(self);
        back
    }
}
