//! The receiving end of a stream, which puts its pieces in order.

use std::collections::{BTreeMap, VecDeque};

use super::outbound::LEAD_LIMIT;
use super::{Arrived, Violation};

/// Pieces on their way to a [`Reader`](super::Reader).
#[derive(Debug, Default)]
pub struct Inbound {
    /// The bytes before `received` that were not yet taken.
    ordered: VecDeque<Arrived>,
    received: u64,
    /// Pieces that overtook others, by position. They are copies, since the wait can be long.
    early: BTreeMap<u64, Vec<u8>>,
    early_bytes: usize,
}

impl Inbound {
    /// The position before which nothing is missing.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Takes the piece that begins at `start`. Pieces may repeat and overlap.
    pub fn accept(&mut self, start: u64, piece: Arrived) -> Result<(), Violation> {
        if start > self.received {
            return self.hold(start, &piece);
        }
        self.append(start, piece);
        while let Some(entry) = self.early.first_entry().filter(|e| *e.key() <= self.received) {
            let (start, piece) = entry.remove_entry();
            self.early_bytes -= piece.len();
            let range = 0..piece.len();
            self.append(start, Arrived::new(super::Buffer::plain(piece.into()), range));
        }
        Ok(())
    }

    fn append(&mut self, start: u64, mut piece: Arrived) {
        piece.skip((self.received - start) as usize);
        if !piece.is_empty() {
            self.received += piece.len() as u64;
            self.ordered.push_back(piece);
        }
    }

    #[cold]
    fn hold(&mut self, start: u64, piece: &[u8]) -> Result<(), Violation> {
        // Successive paths cut the stream at different places, so held pieces can overlap.
        if start - self.received > LEAD_LIMIT as u64 || self.early_bytes > 4 * LEAD_LIMIT {
            return Err(Violation("it sent far beyond its window"));
        }
        if !piece.is_empty() {
            let held = self.early.entry(start).or_default();
            let new = piece.get(held.len()..).unwrap_or_default();
            held.extend_from_slice(new);
            self.early_bytes += new.len();
        }
        Ok(())
    }

    /// Removes the next piece of the stream.
    pub fn take(&mut self) -> Option<Arrived> {
        self.ordered.pop_front()
    }
}
