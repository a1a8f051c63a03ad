//! What waits for room on a peer's lane.

use std::collections::VecDeque;
use std::ops::Range;

use ucr_transports::frame::{Header, Sent};

use super::id::OpId;
use super::wire::Wire;

const MOST_WORDS: usize = 8;

/// A few words as the bytes of a frame.
#[derive(Clone, Copy)]
pub struct Words {
    words: [[u8; 8]; MOST_WORDS],
    count: usize,
}

impl Words {
    #[inline]
    pub fn new<const N: usize>(values: [u64; N]) -> Self {
        let mut words = [[0; 8]; MOST_WORDS];
        words[..N].copy_from_slice(&values.map(u64::to_le_bytes));
        Self { words, count: N }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.words[..self.count].as_flattened()
    }
}

/// Where the bytes of a [`Stream`] come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Send(OpId),
    /// The window with this token.
    Window(u128),
}

/// A range that the peer has asked for in `DATA` frames.
pub struct Stream {
    pub source: Source,
    pub range: Range<usize>,
    /// The peer's operation.
    pub target: OpId,
}

/// A flush that waits for the operations before it.
pub struct Flush {
    pub op: OpId,
    pub serial: u64,
    pub unfinished: usize,
}

#[derive(Default)]
pub struct Outbox {
    /// Answers and other small frames, which pass everything else.
    pub control: VecDeque<(Header, Words)>,
    /// Sends in the order in which they must match.
    pub sends: VecDeque<OpId>,
    pub streams: VecDeque<Stream>,
    /// Sends that complete when the lane's own buffer is empty.
    pub buffered: Vec<OpId>,
    pub flushes: Vec<Flush>,
    /// Sends and one-sided operations that have been started, and how many are not done.
    pub serial: u64,
    pub unfinished: usize,
    /// The lane refused a frame since the last pump began.
    pub blocked: bool,
    /// It refused a message that the application still has, and will offer again when woken.
    pub wants_room: bool,
}

impl Outbox {
    /// Offers a frame to the lane, and notes a refusal.
    #[inline]
    pub fn offer(
        &mut self,
        wire: &mut Wire,
        header: Header,
        prefix: &[u8],
        payload: &[u8],
    ) -> Option<Sent> {
        let sent = wire.try_send(header, prefix, payload);
        self.blocked |= sent == Sent::Full;
        (sent != Sent::Full).then_some(sent)
    }

    /// Counts a new operation, and returns its serial number.
    pub fn begin(&mut self) -> u64 {
        self.unfinished += 1;
        self.serial += 1;
        self.serial
    }

    /// Counts the operation with this serial number as done.
    pub fn end(&mut self, serial: u64) {
        self.unfinished -= 1;
        self.flushes
            .iter_mut()
            .filter(|flush| serial <= flush.serial)
            .for_each(|flush| flush.unfinished -= 1);
    }
}
