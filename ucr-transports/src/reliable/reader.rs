//! Cutting the pieces of a stream into frames, where they lie.

use std::collections::VecDeque;

use super::{Arrived, Violation};
use crate::deframer::MAX_PAYLOAD;
use crate::frame::{DIVISIBLE, Header};

/// Lends out the frames of a stream. Only an indivisible frame that spans two pieces is copied.
#[derive(Debug, Default)]
pub struct Reader {
    /// None is empty.
    pieces: VecDeque<Arrived>,
    /// The header that has been read, and how much of its payload has not been released.
    open: Option<(Header, usize)>,
    /// What has come of a header or a payload that spans pieces.
    gathered: Vec<u8>,
    copied: usize,
}

impl Reader {
    /// Adds the next piece of the stream.
    pub fn push(&mut self, piece: Arrived) {
        self.pieces.extend(Some(piece).filter(|piece| !piece.is_empty()));
    }

    /// How many bytes have been gathered since the last call.
    pub fn take_copied(&mut self) -> usize {
        std::mem::take(&mut self.copied)
    }

    /// The next `len` bytes, once they have all come.
    fn side_by_side(&mut self, len: usize) -> Option<&[u8]> {
        if self.gathered.is_empty() && self.pieces.front().is_some_and(|it| it.len() >= len) {
            return self.pieces.front().map(|piece| &piece[..len]);
        }
        while self.gathered.len() < len {
            let piece = self.pieces.front()?;
            let count = piece.len().min(len - self.gathered.len());
            self.gathered.extend_from_slice(&piece[..count]);
            self.copied += count;
            self.skip_in_first(count);
        }
        Some(&self.gathered)
    }

    fn skip_in_first(&mut self, count: usize) {
        self.pieces.pop_front_if(|piece| {
            piece.skip(count);
            piece.is_empty()
        });
    }

    /// Moves past the `len` bytes that have been looked at last.
    fn consume(&mut self, len: usize) {
        match self.gathered.is_empty() {
            true => self.skip_in_first(len),
            false => self.gathered.clear(),
        }
    }

    /// The next whole frame, or the next part of a divisible one. It stays the next until released.
    pub fn peek(&mut self) -> Result<Option<(Header, &[u8])>, Violation> {
        if self.open.is_none()
            && let Some(&bytes) = self.side_by_side(Header::LEN).and_then(<[u8]>::first_chunk)
        {
            let (header, len) = Header::decode(bytes);
            self.open = Some((header, len as usize));
            self.consume(Header::LEN);
        }
        let Some((header, left)) = self.open else { return Ok(None) };
        let payload = match header.kind {
            DIVISIBLE if left > 0 => self.pieces.front().map(|it| &it[..left.min(it.len())]),
            _ if left > MAX_PAYLOAD => {
                return Err(Violation("it sent a frame above the size limit"));
            }
            _ => self.side_by_side(left),
        };
        Ok(payload.map(|payload| (header, payload)))
    }

    /// Moves past what [`Self::peek`] has returned, whose payload had `len` bytes.
    pub fn release(&mut self, len: usize) {
        self.open = self.open.map(|(header, left)| (header, left - len)).filter(|open| open.1 > 0);
        self.consume(len);
    }

    /// Frees what an idle reader does not need.
    pub fn trim(&mut self) {
        self.gathered.shrink_to_fit();
        self.pieces.shrink_to_fit();
    }
}
