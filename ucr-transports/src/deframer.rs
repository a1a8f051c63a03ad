//! Cutting a byte stream into frames. No I/O.

use crate::frame::{DIVISIBLE, Frame, Header};

/// The largest payload of a frame that is delivered whole.
pub const MAX_PAYLOAD: usize = 68 << 10;
/// The buffer starts this small, so that a stranger or an idle peer costs little.
const FIRST_BYTES: usize = 1 << 10;
/// Busy streams grow it up to here, to take many frames per read.
const MOST_BYTES: usize = 128 << 10;

/// The stream announced a frame longer than [`MAX_PAYLOAD`].
#[derive(Debug, PartialEq, Eq)]
pub struct Oversized;

/// Bytes read but not yet handed out as frames.
#[derive(Debug, Default)]
pub struct Deframer {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The last read filled the buffer.
    crowded: bool,
    /// A divisible frame, and how much of its payload is still to come.
    open: Option<(Header, usize)>,
}

impl Deframer {
    /// Room for the next read. It is at least a header long once the frames have been taken.
    pub fn spare(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if std::mem::take(&mut self.crowded) || self.buffer.is_empty() {
            self.buffer.resize((self.buffer.len() * 4).clamp(FIRST_BYTES, MOST_BYTES), 0);
        }
        &mut self.buffer[self.end..]
    }

    /// Records that `landed` bytes of the open frame went elsewhere, and `buffered` into `spare`.
    pub fn advance(&mut self, landed: usize, buffered: usize) {
        self.open =
            self.open.map(|(header, left)| (header, left - landed)).filter(|open| open.1 > 0);
        self.end = (self.end + buffered).min(self.buffer.len());
        self.crowded = self.end == self.buffer.len();
    }

    /// How many bytes have been read and not handed out.
    pub fn buffered(&self) -> usize {
        self.end - self.start
    }

    /// The divisible frame that the next bytes of the stream belong to, and how many do.
    pub fn open(&self) -> Option<(Header, usize)> {
        self.open.filter(|_| self.start == self.end)
    }

    /// The next frame's header and length, how much of its payload is here, and where that starts.
    fn parse(&self) -> Result<Option<(Header, usize, usize, usize)>, Oversized> {
        let waiting = &self.buffer[self.start..self.end];
        let (header, len, skip) = match (self.open, waiting.first_chunk()) {
            (Some(_), _) if waiting.is_empty() => return Ok(None),
            (Some((header, left)), _) => (header, left, 0),
            (None, Some(&bytes)) => {
                let (header, len) = Header::decode(bytes);
                (header, len as usize, Header::LEN)
            }
            (None, None) => return Ok(None),
        };
        let here = len.min(waiting.len() - skip);
        if header.kind != DIVISIBLE && len > MAX_PAYLOAD {
            return Err(Oversized);
        }
        Ok((header.kind == DIVISIBLE || here == len).then_some((
            header,
            len,
            here,
            self.start + skip,
        )))
    }

    /// The next whole frame, or the next piece of a divisible one.
    ///
    /// # Safety
    /// The frame must be dropped before the next `spare` or `trim`, and before `self`.
    pub unsafe fn peek(&self) -> Result<Option<Frame>, Oversized> {
        // SAFETY: the buffer holds `here` bytes there until the calls that the caller rules out.
        Ok(self.parse()?.map(|(header, _, here, start)| unsafe {
            Frame::new(header, self.buffer[start..].as_ptr(), here)
        }))
    }

    /// Moves past what [`Self::peek`] returns.
    pub fn release(&mut self) {
        if let Ok(Some((header, len, here, start))) = self.parse() {
            (self.open, self.start) = ((here < len).then_some((header, len - here)), start + here);
        }
    }

    /// [`Self::peek`] and [`Self::release`] in one.
    ///
    /// # Safety
    /// As for `peek`.
    pub unsafe fn next_frame(&mut self) -> Result<Option<Frame>, Oversized> {
        // SAFETY: passed on to the caller.
        unsafe { self.peek() }.inspect(|_| self.release())
    }

    /// Frees the buffer if it is empty.
    pub fn trim(&mut self) {
        if self.start == self.end {
            *self = Self { open: self.open, ..Self::default() };
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn frames_survive_any_cutting(
            frames in prop::collection::vec((any::<bool>(), prop_oneof![0..40usize, 0..MAX_PAYLOAD]), 1..12),
            cuts in prop::collection::vec(1..9000usize, 1..8),
        ) {
            let payload = |at: usize| (0..frames[at].1).map(|byte| (byte + at) as u8).collect::<Vec<_>>();
            let mut stream = Vec::new();
            for (at, &(divisible, len)) in frames.iter().enumerate() {
                stream.extend(Header::new(if divisible { DIVISIBLE } else { 1 }, at as u64).encode(len as u32));
                stream.extend(payload(at));
            }
            let (mut deframer, mut rest) = (Deframer::default(), &stream[..]);
            let mut pieces = vec![Vec::new(); frames.len()];
            for cut in cuts.iter().cycle() {
                let spare = deframer.spare();
                let count = spare.len().min(*cut).min(rest.len());
                spare[..count].copy_from_slice(&rest[..count]);
                deframer.advance(0, count);
                rest = &rest[count..];
                // SAFETY: each frame is dropped within its iteration.
                while let Some(mut frame) = unsafe { deframer.next_frame() }.unwrap() {
                    pieces[frame.header.word as usize].push(frame.take_vec());
                }
                if count == 0 { break }
            }
            for (at, pieces) in pieces.iter().enumerate() {
                prop_assert!(pieces.len() == 1 || frames[at].0);
                prop_assert_eq!(pieces.concat(), payload(at));
            }
        }
    }
}
