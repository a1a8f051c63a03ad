//! The two ends of a stream of frames.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

use super::Violation;
use crate::frame::Header;

/// The most payload in one frame, in bytes.
pub const MAX_FRAME: usize = 128 << 10;
/// No frame is added once this many bytes are unacknowledged. That is more than any window has in
/// flight.
const KEPT_LIMIT: usize = 512 << 10;
/// No frame is added once this many bytes wait for their first transmission.
const UNSENT_LIMIT: u64 = 64 << 10;
/// How far a correct sender can be ahead of the receiver, in bytes.
const LEAD_LIMIT: usize = KEPT_LIMIT + Header::LEN + MAX_FRAME;

/// The sending end, which keeps every byte until it is acknowledged.
#[derive(Debug, Default)]
pub struct Outbound {
    /// The stream from `acknowledged` on.
    kept: VecDeque<u8>,
    acknowledged: u64,
    sent: u64,
}

impl Outbound {
    /// Whether [`Self::push`] may be called.
    pub fn has_room(&self) -> bool {
        self.kept.len() < KEPT_LIMIT && self.unsent() < UNSENT_LIMIT
    }

    /// Appends a frame whose payload is `prefix` and `payload`, at most [`MAX_FRAME`] bytes in all.
    pub fn push(&mut self, header: Header, prefix: &[u8], payload: &[u8]) {
        let len = prefix.len() + payload.len();
        debug_assert!(len <= MAX_FRAME);
        self.kept.extend(&header.encode(len as u32));
        self.kept.extend(prefix);
        self.kept.extend(payload);
    }

    /// The position after the last byte.
    pub fn end(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }

    /// The position before which the peer has everything.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Bytes that the current path has not taken yet.
    pub fn unsent(&self) -> u64 {
        self.end() - self.sent
    }

    /// Whether the peer has acknowledged everything.
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Hands up to `limit` unsent bytes to the current path.
    pub fn take(&mut self, limit: usize) -> Range<u64> {
        let start = self.sent;
        self.sent += self.unsent().min(limit as u64);
        start..self.sent
    }

    /// The part of `range` that is not acknowledged.
    pub fn still_kept(&self, range: &Range<u64>) -> Range<u64> {
        range.start.max(self.acknowledged).min(range.end)..range.end
    }

    /// Fills `target` with the kept bytes from position `start` on.
    pub fn copy(&self, start: u64, target: &mut [u8]) {
        if target.is_empty() {
            return;
        }
        let skip = (start - self.acknowledged) as usize;
        let (front, back) = self.kept.as_slices();
        let back = &back[skip.saturating_sub(front.len())..];
        let front = front.get(skip..).unwrap_or_default();
        let (first, second) = target.split_at_mut(front.len().min(target.len()));
        first.copy_from_slice(&front[..first.len()]);
        second.copy_from_slice(&back[..second.len()]);
    }

    /// Forgets the bytes before `position`.
    pub fn acknowledge(&mut self, position: u64) -> Result<(), Violation> {
        if position > self.end() {
            return Err(Violation("it acknowledged bytes that were never sent"));
        }
        if position > self.acknowledged {
            self.kept.drain(..(position - self.acknowledged) as usize);
            self.acknowledged = position;
            self.sent = self.sent.max(position);
        }
        Ok(())
    }

    /// Starts again from the last acknowledged byte, for a new path.
    pub fn rewind(&mut self) {
        self.sent = self.acknowledged;
    }
}

/// The receiving end, which orders pieces of the stream and cuts it into frames.
#[derive(Debug, Default)]
pub struct Inbound {
    /// The bytes before `received` that were not yet taken. They begin with a header.
    ordered: Vec<u8>,
    received: u64,
    /// Pieces that overtook others, by position.
    early: BTreeMap<u64, Vec<u8>>,
    early_bytes: usize,
}

impl Inbound {
    /// The position before which nothing is missing.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Takes the piece that begins at `start`. Pieces may repeat and overlap.
    pub fn accept(&mut self, start: u64, piece: &[u8]) -> Result<(), Violation> {
        if piece.is_empty() {
            return Ok(());
        }
        if start > self.received {
            return self.hold(start, piece);
        }
        self.append(start, piece);
        while let Some(entry) = self.early.first_entry().filter(|e| *e.key() <= self.received) {
            let (start, piece) = entry.remove_entry();
            self.early_bytes -= piece.len();
            self.append(start, &piece);
        }
        Ok(())
    }

    fn append(&mut self, start: u64, piece: &[u8]) {
        let new = piece.get((self.received - start) as usize..).unwrap_or_default();
        self.ordered.extend_from_slice(new);
        self.received += new.len() as u64;
    }

    #[cold]
    fn hold(&mut self, start: u64, piece: &[u8]) -> Result<(), Violation> {
        // Successive paths cut the stream at different places, so held pieces can overlap.
        if start - self.received > LEAD_LIMIT as u64 || self.early_bytes > 8 * LEAD_LIMIT {
            return Err(Violation("it sent far beyond its window"));
        }
        let held = self.early.entry(start).or_default();
        let new = piece.get(held.len()..).unwrap_or_default();
        held.extend_from_slice(new);
        self.early_bytes += new.len();
        Ok(())
    }

    /// Removes the complete frames, if there are any. `spare` supplies the next buffer.
    pub fn take(&mut self, spare: impl FnOnce() -> Frames) -> Result<Option<Frames>, Violation> {
        let mut complete = 0;
        while let Some((header, rest)) = self.ordered[complete..].split_first_chunk() {
            let len = Header::decode(*header).1 as usize;
            if len > MAX_FRAME {
                return Err(Violation("it sent a frame above the size limit"));
            }
            if len > rest.len() {
                break;
            }
            complete += Header::LEN + len;
        }
        if complete == 0 {
            return Ok(None);
        }
        let Frames(mut frames) = spare();
        frames.clear();
        frames.extend_from_slice(&self.ordered[complete..]);
        mem::swap(&mut frames, &mut self.ordered);
        frames.truncate(complete);
        Ok(Some(Frames(frames)))
    }
}

/// Complete frames from one peer, in order.
#[derive(Debug, Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    /// The header and the payload of the frame that starts at this byte.
    pub fn at(&self, offset: usize) -> Option<(Header, &[u8])> {
        let (header, after) = self.0.get(offset..)?.split_first_chunk()?;
        let (header, len) = Header::decode(*header);
        Some((header, after.get(..len as usize)?))
    }

    /// Each frame's header and payload.
    pub fn iter(&self) -> impl Iterator<Item = (Header, &[u8])> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            self.at(offset).inspect(|(_, it)| offset += Header::LEN + it.len())
        })
    }
}
