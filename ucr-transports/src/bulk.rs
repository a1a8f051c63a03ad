//! The contract for moving a range of bytes between two processes without frames.

use std::any::Any;
use std::ops::Range;

use smallvec::SmallVec;

use crate::lane::AnyLane;
pub use crate::mm::{MappedWindow, Passed, Reached, WindowPages};
pub use crate::obstacle::Obstacle;
pub use crate::verbs::{Direction, Ending, Piece};

/// What a method costs, and how it is used best.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Names the method on the wire.
    pub id: u8,
    /// Shorter messages are quicker in frames.
    pub from_bytes: usize,
    /// From this size on it pays for the sender to copy a part, by a [`SharedCopy`].
    pub shared_from_bytes: usize,
    /// Such a message is best cut into this many chunks.
    pub chunks: usize,
    /// The reader is quicker than a sender that helps, and so should never wait for it.
    pub outruns_sender: bool,
    /// Whether it beats frames depends on where the two processes run, so both have to be timed.
    pub varies: bool,
    /// A device does the copying. The memory cannot be had back until that has ended.
    pub is_asynchronous: bool,
    /// It counts as zero-copy in the report of the lanes.
    pub is_zero_copy: bool,
}

/// Where some memory is, as each method of its owner describes it. Only that method reads its part.
#[derive(Clone, Debug, Default)]
pub struct Descriptions(SmallVec<[u8; 64]>);

/// One method's part of [`Descriptions`].
#[derive(Clone, Copy, Debug)]
pub struct Description<'a>(&'a [[u8; 8]]);

impl Description<'_> {
    /// `N` words from the one at `index` on.
    pub fn words<const N: usize>(self, index: usize) -> Option<[u64; N]> {
        Some(self.0.get(index..)?.first_chunk()?.map(u64::from_le_bytes))
    }
}

impl Descriptions {
    /// No honest peer sends more.
    pub const MOST_BYTES: usize = 512;

    /// Takes what a peer has sent. A part that is malformed is never found.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    /// What to send.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Adds a method's part: its id, the number of words, and the words.
    #[inline]
    pub fn push(&mut self, id: u8, words: &[u64]) {
        self.0.extend_from_slice(&[id, words.len() as u8]);
        words.iter().for_each(|word| self.0.extend_from_slice(&word.to_le_bytes()));
    }

    /// The part of the method with this id.
    #[inline]
    pub fn find(&self, id: u8) -> Option<Description<'_>> {
        let mut rest = &self.0[..];
        loop {
            let (&[found, count], after) = rest.split_first_chunk()?;
            let words;
            (words, rest) = after.split_at_checked(usize::from(count) * 8)?;
            if found == id {
                return Some(Description(words.as_chunks().0));
            }
        }
    }
}

/// Keeps described memory within the peer's reach. Dropping it, on any thread, ends that for a window.
/// A message's may stay in reach unless it is [revoked](Bulk::revoke).
pub type Exposure = Box<dyn Any + Send>;

/// A window, as its owner shows it to a method.
pub struct WindowMemory<'a> {
    /// Its bytes.
    pub bytes: *mut [u8],
    /// The address of a word that holds `stamp` until the window is revoked, and one more word.
    pub stamp_address: u64,
    /// That value.
    pub stamp: u64,
    /// Peers may read it.
    pub readable: bool,
    /// Peers may write it.
    pub writable: bool,
    /// What has been set up for it so far, for any peer. It is dropped with the window.
    pub exposures: &'a mut Vec<Exposure>,
}

/// Bytes to move between this process and described memory.
pub struct Transfer<'a> {
    /// Comes back in [`Event::Transferred`](crate::lane::Event::Transferred).
    pub id: u64,
    /// Which way they go.
    pub direction: Direction,
    /// The other side.
    pub remote: Description<'a>,
    /// What to move. None is empty.
    pub pieces: &'a [Piece],
    /// The local bytes are likely to lie in one allocation, so it pays to register their whole span.
    /// If that span has a hole, the registration fails and the bytes are copied.
    pub is_one_allocation: bool,
}

/// How far a method has got with a [`Transfer`]. It takes the pieces from the front.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    /// This many bytes have moved.
    Done(usize),
    /// This many are moving, until the lane reports the end of the transfer.
    Started(usize),
    /// It cannot. Local memory that was to be written may hold rubbish.
    Refused,
}

/// Moves bytes straight between the memories of two processes.
///
/// Every call gets the lane to the same peer. A method that fails for good stops offering itself,
/// and leaves a notice with that lane.
pub trait Bulk: Send {
    /// Its costs.
    fn costs(&self) -> Costs;

    /// Adds its description of a message, which consists of these nonempty runs, if it has one.
    ///
    /// # Safety
    /// The runs stay readable until the exposure is dropped and the message has been received or
    /// [withdrawn](Self::withdraw).
    unsafe fn describe(
        &mut self,
        lane: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure>;

    /// Adds its description of a window, if it has one.
    ///
    /// # Safety
    /// The bytes stay valid until the window's exposures are dropped.
    unsafe fn describe_window(&mut self, _: &mut AnyLane, _: WindowMemory, _: &mut Descriptions) {}

    /// Whether it can move the first `len` bytes of the described memory in this direction.
    fn reaches(&mut self, _: &mut AnyLane, _: Description, _: Direction, len: usize) -> bool;

    /// Moves bytes, or starts to.
    ///
    /// # Safety
    /// The local pieces must be valid for that direction: for the call, or if it has started
    /// anything, until that has ended or the lane is stopped.
    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved;

    /// Warns the peer that memory which has been described to it is about to be reused.
    fn withdraw(&mut self, _: &mut AnyLane) {}

    /// Takes a message that has not been received out of the peer's reach, if the exposure is its own.
    fn revoke(&mut self, _: &mut AnyLane, _: &mut Exposure) {}

    /// Whether what has been read so far was read before the peer could have reused that memory.
    fn is_intact(&self, _: &mut AnyLane, _: Description) -> bool {
        true
    }

    /// Changes whenever the peer might now describe a window differently.
    fn epoch(&self, _: &mut AnyLane) -> u32 {
        0
    }

    /// How a sender can help with the copying, if it can.
    fn shared_copy(&mut self) -> Option<&mut dyn SharedCopy> {
        None
    }

    /// Lets go of what is no longer used. It is called about once a second.
    fn sweep(&mut self, _: &mut AnyLane) {}
}

/// The most messages in one direction that can be shared at once.
pub const MOST_SHARED: usize = 64;
/// The most chunks that a shared message may be cut into.
pub const MOST_CHUNKS: usize = u16::MAX as usize;
/// The most chunks in one [`SharedCopy::write`].
pub const MOST_WRITTEN: usize = 8;

/// A receiver's invitation to write into its memory. Only the method reads the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invitation(pub [u64; 3]);

/// A part of a message that its sender has taken to write.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// Names the message's target.
    pub invitation: Invitation,
    /// Where in the message it lies.
    pub offset: usize,
    /// Its bytes.
    pub data: &'a [u8],
}

/// Lets both sides copy one message: the receiver takes chunks from the front, the sender from the back.
pub trait SharedCopy {
    /// Whether the peer can write this process's memory.
    fn may_invite(&self) -> bool;

    /// Offers the sender these chunks of the memory at `target`. Any before them are the receiver's.
    ///
    /// # Safety
    /// The memory stays writable until the invitation is closed, and the sender has reported the
    /// chunks that it took or has been [shut out](Self::shut_out).
    unsafe fn invite(
        &mut self,
        _: &mut AnyLane,
        target: *mut u8,
        chunks: Range<u16>,
    ) -> Option<Invitation>;

    /// The receiver takes the first chunk that is left, if there is one.
    fn take_front(&mut self, _: &mut AnyLane, _: Invitation) -> bool;

    /// The receiver ends an invitation, and learns the first chunk that the sender took.
    fn close(&mut self, _: &mut AnyLane, _: Invitation) -> u16;

    /// The sender takes the last chunk that is left, if there is one and it can write, and learns
    /// how many are left then.
    fn take_back(&mut self, _: &mut AnyLane, _: Invitation) -> Option<u16>;

    /// The sender writes chunks that it has taken, of one message or of several. After an error,
    /// which is a nonzero code for the receiver, none of them counts as written.
    ///
    /// # Safety
    /// The receiver may be this process, so the ranges must be ones that it has offered.
    unsafe fn write(&mut self, _: &mut AnyLane, chunks: &[Chunk]) -> Result<(), u32>;

    /// The receiver learns that the sender's write has failed with this code.
    fn on_failed_write(&mut self, _: &mut AnyLane, code: u32);

    /// Stops the writes that have not begun, and tells whether none is under way. All invitations
    /// must be closed. If the peer `is_gone`, no write is to come.
    fn shut_out(&mut self, is_gone: bool) -> bool;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_finds_its_own_words_and_a_cut_part_is_not_found() {
        let mut descriptions = Descriptions::default();
        descriptions.push(1, &[7]);
        descriptions.push(2, &[8, 9]);
        let words = |all: &Descriptions, id| all.find(id)?.words::<2>(0);
        assert_eq!([1, 2, 3].map(|id| words(&descriptions, id)), [None, Some([8, 9]), None]);
        let cut = Descriptions::from_bytes(descriptions.as_bytes().split_last().unwrap().1);
        assert_eq!((cut.find(1).is_some(), cut.find(2).is_some()), (true, false));
    }
}
