//! The sending end of a stream of frames, which keeps every byte until it is acknowledged.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{Buffer, Violation};
use crate::frame::Header;

/// The most payload in one frame, in bytes.
const MAX_FRAME: usize = 512 << 10;
/// No frame is added once this many bytes are unacknowledged. That is more than any window has in
/// flight.
const KEPT_LIMIT: u64 = 1280 << 10;
/// No frame is added once this many bytes wait for their first transmission.
const UNSENT_LIMIT: u64 = 64 << 10;
/// How far a correct sender can be ahead of the receiver, in bytes.
pub(super) const LEAD_LIMIT: usize = KEPT_LIMIT as usize + Header::LEN + MAX_FRAME;

/// The bytes that one packet will carry, unless the path changes.
struct Segment {
    position: u64,
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Segment {
    fn end(&self) -> u64 {
        self.position + self.range.len() as u64
    }
}

/// The stream from the last acknowledged byte on.
#[derive(Default)]
pub struct Outbound {
    segments: VecDeque<Segment>,
    /// The buffer that is being filled, and how many of its bytes are taken.
    tail: Option<(Arc<Buffer>, usize)>,
    acknowledged: u64,
    sent: u64,
    end: u64,
}

impl Outbound {
    /// Whether [`Self::push`] may be called.
    pub fn has_room(&self) -> bool {
        self.end - self.acknowledged < KEPT_LIMIT && self.unsent() < UNSENT_LIMIT
    }

    /// Appends a frame whose payload is `prefix` and `payload`, for packets that hold `room` bytes.
    /// A frame that fits one packet is not cut, so that its receiver need not put it together.
    ///
    /// The `supply` gives buffers of at least `room` bytes.
    pub fn push(
        &mut self,
        header: Header,
        [prefix, payload]: [&[u8]; 2],
        room: usize,
        mut supply: impl FnMut() -> Buffer,
    ) {
        let len = prefix.len() + payload.len();
        debug_assert!(len <= MAX_FRAME);
        let mut left = Header::LEN + len;
        let mut space = self.space_in_last(room);
        if space < left && left <= room {
            space = 0;
        }
        for mut part in [&header.encode(len as u32), prefix, payload] {
            while !part.is_empty() {
                if space == 0 {
                    space = self.begin_segment(left.min(room), &mut supply).min(room);
                }
                let now;
                (now, part) = part.split_at(part.len().min(space));
                self.append(now);
                (space, left) = (space - now.len(), left - now.len());
            }
        }
    }

    /// How many bytes can join the last segment, if that has not begun to leave.
    fn space_in_last(&self, room: usize) -> usize {
        match (self.segments.back(), &self.tail) {
            (Some(last), Some((buffer, taken))) if last.position >= self.sent => {
                room.saturating_sub(last.range.len()).min(buffer.size() - taken)
            }
            _ => 0,
        }
    }

    /// Returns how many bytes its buffer has left, which is at least `need`.
    fn begin_segment(&mut self, need: usize, supply: impl FnOnce() -> Buffer) -> usize {
        self.tail.take_if(|(buffer, taken)| buffer.size() - *taken < need);
        let (buffer, taken) = self.tail.get_or_insert_with(|| (Arc::new(supply()), 0));
        let range = *taken..*taken;
        self.segments.push_back(Segment { position: self.end, buffer: buffer.clone(), range });
        buffer.size() - *taken
    }

    fn append(&mut self, bytes: &[u8]) {
        let (Some((buffer, taken)), Some(last)) = (&mut self.tail, self.segments.back_mut()) else {
            unreachable!("a segment has been begun");
        };
        assert!(bytes.len() <= buffer.size() - *taken);
        // SAFETY: the range lies in the buffer, and no segment has it yet, so nothing reads it.
        unsafe { crate::copy::copy(bytes.as_ptr(), buffer.start().add(*taken), bytes.len()) };
        *taken += bytes.len();
        (last.range.end, self.end) = (*taken, self.end + bytes.len() as u64);
    }

    /// The position after the last byte.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The position before which the peer has everything.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Bytes that the current path has not taken yet.
    pub fn unsent(&self) -> u64 {
        self.end - self.sent
    }

    /// Whether the peer has acknowledged everything.
    pub fn is_empty(&self) -> bool {
        self.acknowledged == self.end
    }

    fn segment_at(&self, position: u64) -> Option<&Segment> {
        let last = self.segments.back().filter(|last| last.position <= position);
        last.or_else(|| self.segments.get(self.segments.partition_point(|it| it.end() <= position)))
    }

    /// Hands up to `limit` unsent bytes to the current path. They lie side by side in one buffer.
    pub fn take(&mut self, limit: usize) -> Range<u64> {
        let start = self.sent;
        self.sent = self.segment_at(start).map_or(start, Segment::end).min(start + limit as u64);
        start..self.sent
    }

    /// The part of `range` that is not acknowledged.
    pub fn still_kept(&self, range: &Range<u64>) -> Range<u64> {
        range.start.max(self.acknowledged).min(range.end)..range.end
    }

    /// Where the kept bytes of a range that has been taken lie. `None` if it is empty.
    pub fn locate(&self, range: &Range<u64>) -> Option<(&Arc<Buffer>, Range<usize>)> {
        let segment = self.segment_at(range.start).filter(|_| !range.is_empty())?;
        let start = segment.range.start + (range.start - segment.position) as usize;
        Some((&segment.buffer, start..start + (range.end - range.start) as usize))
    }

    /// Forgets the bytes before `position`.
    pub fn acknowledge(&mut self, position: u64) -> Result<(), Violation> {
        if position > self.end {
            return Err(Violation("it acknowledged bytes that were never sent"));
        }
        if position > self.acknowledged {
            while self.segments.pop_front_if(|first| first.end() <= position).is_some() {}
            self.acknowledged = position;
            self.sent = self.sent.max(position);
        }
        Ok(())
    }

    /// Starts again from the last acknowledged byte, for a new path. The old path gets its buffers
    /// back, since they would keep its device open. Returns how many bytes that has copied.
    pub fn rewind(&mut self) -> usize {
        (self.sent, self.tail) = (self.acknowledged, None);
        let lent = self.segments.iter_mut().filter(|segment| segment.buffer.key().is_some());
        let copy = |segment: &mut Segment| {
            let bytes = segment.buffer.read(segment.range.clone());
            (segment.range, segment.buffer) = (0..bytes.len(), Buffer::plain(bytes.into()).into());
            segment.range.len()
        };
        lent.map(copy).sum()
    }

    /// Lets go of all memory, if nothing is kept. False if something is.
    pub fn trim(&mut self) -> bool {
        if self.is_empty() {
            (self.segments, self.tail) = Default::default();
        }
        self.is_empty()
    }
}
