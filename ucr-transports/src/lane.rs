//! The contract for ordered frames to and from one peer.

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use crate::bulk::Ending;
use crate::frame::{Frame, Header, Sent};
use crate::mm::{MmLane, Watch};
use crate::obstacle::Obstacle;

/// The sizes and habits of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Messages up to this size are best sent without asking the receiver.
    pub eager: usize,
    /// The most bytes of a message in a frame that is delivered whole. The frame's fields and an
    /// active message's header fit beside them.
    pub whole: usize,
    /// The best size for a [divisible](crate::frame::DIVISIBLE) frame.
    pub divisible: usize,
    /// Frames lie in memory that both sides see. So no descriptor reports room, a reader starts only
    /// on a frame that is complete, and frames that are left unread cost the reader nothing.
    pub is_memory: bool,
}

/// The peer has sent something that the protocol does not allow.
#[derive(Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// Why a lane has ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Reason {
    /// For people.
    pub text: String,
    /// What the system call returned, if one has failed.
    pub errno: Option<i32>,
}

impl Reason {
    /// A system call has failed, which means `what`.
    pub(crate) fn of(what: &str, error: &io::Error) -> Self {
        Self { text: format!("{what} ({error})"), errno: error.raw_os_error() }
    }
}

impl From<&str> for Reason {
    fn from(text: &str) -> Self {
        Self { text: text.into(), errno: None }
    }
}

/// What [`Lane::fetch`] has brought.
#[derive(Debug, PartialEq, Eq)]
pub enum Fetched {
    /// Nothing yet.
    Nothing,
    /// Bytes.
    Bytes {
        /// How many of them went straight to the caller's memory.
        landed: usize,
        /// More may be waiting.
        more: bool,
    },
    /// The peer will send nothing more, for this reason. Its earlier frames can still be read.
    End(Reason),
}

/// News from a lane that is not a frame.
#[derive(Debug)]
pub enum Event {
    /// The bulk transfer with this id has ended, and no device touches its memory any more.
    Transferred(u64, Ending),
    /// The peer can no longer be reached, for this reason.
    Lost(String),
    /// This process has run short of something that the lane needs.
    Starved(Reason),
    /// The peer has broken the lane's own protocol.
    Violated(Violation),
    /// A message from a `Buf` has taken a slower way, because of an obstacle in this process.
    Unshared(Obstacle),
    /// Something has changed that the report of the lanes shows. Whoever made the lane knows the type.
    Notice(Box<dyn Any + Send>),
}

/// What a lane and its bulk method have done beyond moving bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effort {
    /// How often they have registered memory with a device.
    pub registrations: u64,
    /// How often they have found it registered already.
    pub hits: u64,
    /// The bytes that they have copied.
    pub copied: u64,
}

/// How far a sleeper can rely on being woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// Whatever the next look does not find will wake it.
    Surely,
    /// A frame that is being written just now may do neither, so look once more a little later.
    Almost,
}

/// Carries frames in order. A lane registers its own descriptors with the worker's poller.
pub trait Lane: Any + Send {
    /// Its sizes and habits.
    fn limits(&self) -> Limits;

    /// Reserves room for a frame whose payload is `prefix` and then `payload`, and commits it.
    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent;

    /// Copies a payload ahead of its frame, and tells whether it has. The lane may drop it again.
    fn stage(&mut self, _payload: &[u8]) -> bool {
        false
    }

    /// Sends the payload that was staged last. False if that has been dropped, or there is no room.
    fn send_staged(&mut self, _: Header) -> bool {
        false
    }

    /// Sends a small frame that keeps its order only with others sent this way, with a descriptor if
    /// one is given. False, and nothing sent, if the lane cannot do that, or cannot do it now.
    fn send_aside(&mut self, _: Header, _payload: &[u8], _: Option<BorrowedFd>) -> bool {
        false
    }

    /// Moves buffered frames on, and tells whether none is left.
    fn flush(&mut self) -> bool;

    /// Like [`Self::flush`], and no frame would be lost if the lane were stopped.
    fn deliver(&mut self) -> bool {
        self.flush()
    }

    /// Whether the peer's host has every frame, so that this process's exit would lose none.
    fn has_arrived(&mut self) -> bool;

    /// Whether every frame is in memory that the peer's worker is sure to read.
    fn is_with_reader(&self) -> bool {
        false
    }

    /// Ends a round of sending. If a frame was `refused`, the poller is to report when there is room.
    fn end_round(&mut self, refused: bool);

    /// Takes what the system has for this lane. The next bytes of [`Self::unfinished`] go to `landing`.
    ///
    /// # Safety
    /// `landing` must be writable, and no frame of this lane may exist.
    unsafe fn fetch(&mut self, landing: Option<*mut [u8]>) -> Fetched;

    /// The header of the divisible frame that the next bytes belong to.
    fn unfinished(&self) -> Option<Header> {
        None
    }

    /// The next frame, which stays the next until it is released. It makes no system call.
    ///
    /// # Safety
    /// The frame must be dropped before the next `release`, `fetch`, `trim` or `stop`, and before the lane.
    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation>;

    /// Moves past the frame that [`Self::peek`] has returned, whose payload had `len` bytes.
    fn release(&mut self, len: usize);

    /// The descriptor that came with the frame which [`Self::peek`] has returned.
    fn take_file(&mut self) -> Option<OwnedFd> {
        None
    }

    /// The oldest event.
    fn next_event(&mut self) -> Option<Event>;

    /// What it has done since the last call, if it counts that.
    fn take_effort(&mut self) -> Effort {
        Effort::default()
    }

    /// What tells of a new frame without a call, if the lane is in memory.
    fn watch(&self) -> Option<Watch> {
        None
    }

    /// Brings a watch of this lane up to date.
    fn refresh(&self, _: &mut Watch) {}

    /// Whether frames are expected on a socket, which then has to be polled often.
    fn is_on_socket(&self) -> bool {
        false
    }

    /// Says whether the poller has to report that socket. If not, the caller fetches unasked.
    fn set_polled(&mut self, _: bool) {}

    /// Makes a new frame wake the poller, and with `for_room` freed room too. Look once more after it.
    fn arm(&mut self, _for_room: bool) -> Armed {
        Armed::Surely
    }

    /// Spares the peer the wake-ups, now that this side looks by itself.
    fn disarm(&mut self) {}

    /// Whether room that no descriptor reports has been freed since the lane last looked.
    fn has_made_room(&mut self) -> bool {
        false
    }

    /// Tells the peer's [`Self::is_with_reader`] whether this side takes frames. A side that stops
    /// must read the lane once more.
    fn set_reading(&mut self, _reading: bool) {}

    /// Ends all bulk transfers and sends nothing more. [`Self::fetch`] still reports the peer's end.
    fn stop(&mut self);

    /// Whether the peer is known to have stopped its end, although its frames may not say so yet.
    fn has_stopped_there(&self) -> bool {
        false
    }

    /// Whether the link is known to have been out for `period`, counted from the call that first
    /// found a packet unanswered. With zero: whether any packet is unanswered.
    fn is_silent(&self, _period: Duration) -> bool {
        false
    }

    /// Whether the peer's process has ended in a way that no descriptor reports. It is meant for
    /// about once a second.
    fn has_died_unseen(&self) -> bool {
        false
    }

    /// Frees the buffers of a lane that has gone quiet. False if that is worth trying again.
    fn trim(&mut self) -> bool {
        true
    }
}

/// The lane of a peer that is not connected yet, or no longer.
struct Unconnected;

impl Lane for Unconnected {
    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn try_send(&mut self, _: Header, _: &[u8], _: &[u8]) -> Sent {
        Sent::Full
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn has_arrived(&mut self) -> bool {
        true
    }

    fn end_round(&mut self, _: bool) {}

    unsafe fn fetch(&mut self, _: Option<*mut [u8]>) -> Fetched {
        Fetched::Nothing
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        Ok(None)
    }

    fn release(&mut self, _: usize) {}

    fn next_event(&mut self) -> Option<Event> {
        None
    }

    fn stop(&mut self) {}
}

/// Any lane. Shared memory has a variant of its own only so that its calls can be inlined.
#[expect(clippy::large_enum_variant, reason = "a pointer would cost every message a load")]
#[repr(usize)]
pub enum AnyLane {
    /// Shared memory with another worker.
    Inlined(MmLane),
    /// Any other.
    Boxed(Box<dyn Lane>),
}

impl Default for AnyLane {
    fn default() -> Self {
        Self::Boxed(Box::new(Unconnected))
    }
}

impl AnyLane {
    /// Whether this is more than the default, which carries nothing.
    pub fn is_connected(&self) -> bool {
        !(&**self as &dyn Any).is::<Unconnected>()
    }

    /// The lane as its own type, for the bulk methods that work beside it.
    #[inline(always)]
    pub fn downcast<L: Lane>(&mut self) -> Option<&mut L> {
        match self {
            Self::Inlined(lane) => (lane as &mut dyn Any).downcast_mut(),
            Self::Boxed(lane) => (&mut **lane as &mut dyn Any).downcast_mut(),
        }
    }

    /// Sends a frame only if that leaves the lane nothing to do, and needs no call.
    #[inline(always)]
    pub fn send_inline(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> bool {
        match self {
            Self::Inlined(lane) => lane.push(header, prefix, payload),
            Self::Boxed(_) => false,
        }
    }

    /// Whether the peer's next frame is likely to come in the cache line that this side wrote last.
    #[inline(always)]
    pub fn awaits_answer(&self) -> bool {
        matches!(self, Self::Inlined(lane) if lane.segment.awaits_reply())
    }

    /// Whether the frame just read came in that cache line, and none is [queued](Self::has_queued).
    #[inline(always)]
    pub fn has_read_last_answer(&self) -> bool {
        matches!(self, Self::Inlined(lane) if lane.segment.has_read_reply() && !lane.has_queued())
    }

    /// Whether shared memory has a frame elsewhere than in that cache line, which it leaves alone.
    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        matches!(self, Self::Inlined(lane) if lane.has_queued())
    }

    /// Whether the program has long been answering each of the peer's messages with one, so that a
    /// receive which it posts now will be waited for.
    #[inline(always)]
    pub fn is_in_rally(&mut self) -> bool {
        let Self::Inlined(lane) = self else { return false };
        lane.segment.is_in_rally()
    }

    /// Hints that a frame has probably just come, and will be answered.
    #[inline(always)]
    pub fn expect_answer(&self) {
        if let Self::Inlined(lane) = self {
            lane.segment.expect_reply();
        }
    }

    /// Hints that the next frame is probably the first of many.
    #[inline(always)]
    pub fn expect_frames(&self) {
        if let Self::Inlined(lane) = self {
            lane.segment.expect_frames();
        }
    }

    /// True only if [`Lane::next_event`] has nothing to report. It needs no call.
    #[inline(always)]
    pub fn is_uneventful(&self) -> bool {
        matches!(self, Self::Inlined(lane) if lane.is_uneventful())
    }

    /// Whether the frames that come next can be read with `INLINE` set.
    #[inline(always)]
    pub fn reads_inline(&self) -> bool {
        matches!(self, Self::Inlined(lane) if !lane.has_aside())
    }

    /// [`Lane::peek`]. With `INLINE` it finds only frames for which it needs no call.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn peek<const INLINE: bool>(&mut self) -> Result<Option<Frame>, Violation> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                _ if !INLINE => (**self).peek(),
                Self::Inlined(lane) => lane.peek_segment(),
                Self::Boxed(_) => Ok(None),
            }
        }
    }

    /// [`Lane::release`], for a frame that was found with the same `INLINE`.
    #[inline(always)]
    pub fn release<const INLINE: bool>(&mut self, len: usize) {
        match self {
            _ if !INLINE => (**self).release(len),
            Self::Inlined(lane) => lane.release_segment(len),
            Self::Boxed(_) => {}
        }
    }

    /// Whether [`Lane::peek`] has anything to report.
    #[inline(always)]
    pub fn is_readable(&mut self) -> bool {
        match self {
            Self::Inlined(lane) => lane.is_readable(),
            Self::Boxed(lane) => has_frame(&mut **lane),
        }
    }
}

#[inline(never)]
fn has_frame(lane: &mut dyn Lane) -> bool {
    // SAFETY: the frame is dropped at once.
    !matches!(unsafe { lane.peek() }, Ok(None))
}

impl Deref for AnyLane {
    type Target = dyn Lane;

    #[inline]
    fn deref(&self) -> &dyn Lane {
        match self {
            Self::Inlined(lane) => lane,
            Self::Boxed(lane) => &**lane,
        }
    }
}

impl DerefMut for AnyLane {
    #[inline]
    fn deref_mut(&mut self) -> &mut dyn Lane {
        match self {
            Self::Inlined(lane) => lane,
            Self::Boxed(lane) => &mut **lane,
        }
    }
}

impl Event {
    pub(crate) fn unwatched(error: io::Error) -> Self {
        Self::Starved(Reason::of("its socket cannot be watched", &error))
    }
}
