//! The mm lane: a segment, and a unix socket for wake-ups and descriptors.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::segment::Segment;
use super::watch::Watch;
use crate::frame::{Frame, Header, Sent};
use crate::lane::{Armed, Event, Fetched, Lane, Limits, Reason, Violation};
use crate::sys::descriptor::{Allowance, Allowed};
use crate::sys::mapping::Mapping;
use crate::sys::{pidfd, socket};
use crate::tcp::SocketLane;

/// The lane's own frames on the socket: look at the ring; map this file of the heap; unmap it.
const WAKE: u8 = 240;
pub(super) const SHARE: u8 = 241;
pub(super) const UNSHARE: u8 = 242;
/// The flag on a frame that comes with a descriptor.
const WITH_FILE: u8 = 0x80;
/// The socket is not read further while this many of its frames wait, each perhaps with a descriptor.
const MOST_ASIDE: usize = 8;
/// Files of the peer's heap that are mapped at once. Messages from further ones go another way.
const MOST_ARENAS: usize = 256;

/// Peers beyond these are left to [`Lane::has_died_unseen`].
static PIDFDS: Allowance = Allowance::one_in(16);

/// A frame that has come on the socket.
struct Aside {
    header: Header,
    payload: Vec<u8>,
    file: Option<OwnedFd>,
}

/// Frames to and from one peer through shared memory.
pub struct MmLane {
    pub(crate) segment: Segment,
    aside: VecDeque<Aside>,
    /// The frame that `peek` returned is the first of `aside`.
    peeked_aside: bool,
    /// The owner's steps of moving windows that this side has heard of.
    pub(super) moves_heard: u64,
    /// The owner of a window runs `membarrier` before it moves one, which spares accesses a barrier.
    pub(super) owner_fences: bool,
    /// `None` if the peer is this worker.
    socket: Option<SocketLane>,
    /// Tells at once when the peer's process ends, even while a forked child holds its socket.
    pidfd: Option<Allowed>,
    /// Files of the peer's heap by their id. `None` if the peer is not trusted with that.
    pub(super) arenas: Option<Vec<(u64, Mapping)>>,
    pub(crate) events: VecDeque<Event>,
    stopped: bool,
}

/// What a lane needs to know of its peer.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The peer has this worker's address, as against being a listener's client.
    pub trusted: bool,
    /// Both processes are registered for `membarrier`.
    pub have_membarrier: bool,
    /// What the poller is to report when the peer's process ends.
    pub exit_token: u64,
}

impl MmLane {
    /// A lane to another worker.
    pub fn new(segment: Segment, socket: SocketLane, terms: Terms) -> Self {
        let mut lane = Self::looped(segment);
        let pidfd = pidfd::of_peer(socket.channel.socket()).ok().and_then(|it| PIDFDS.keep(it));
        lane.pidfd = pidfd.filter(|it| socket.poller.add(it, terms.exit_token, false).is_ok());
        (lane.socket, lane.arenas) = (Some(socket), terms.trusted.then(Vec::new));
        lane.owner_fences = terms.have_membarrier;
        lane
    }

    /// A lane that receives what it sends.
    pub fn to_self() -> io::Result<Self> {
        Segment::looped().map(Self::looped)
    }

    fn looped(segment: Segment) -> Self {
        Self {
            segment,
            aside: VecDeque::new(),
            peeked_aside: false,
            moves_heard: 0,
            owner_fences: true,
            socket: None,
            pidfd: None,
            arenas: None,
            events: VecDeque::new(),
            stopped: false,
        }
    }

    pub(super) fn is_looped(&self) -> bool {
        self.socket.is_none()
    }

    /// Puts a frame into the ring, if there is room.
    #[inline(always)]
    pub(crate) fn push(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> bool {
        let Some(must_wake) = self.segment.try_send(header, prefix, payload) else { return false };
        if must_wake {
            self.wake();
        }
        true
    }

    #[cold]
    fn wake(&mut self) {
        // A socket too full to take this is readable already.
        if let Some(socket) = &mut self.socket
            && socket.flush()
        {
            socket.channel.send(Header::new(WAKE, 0), &[], &[]);
        }
    }

    #[inline]
    fn publish(&mut self) {
        if self.segment.publish() {
            self.wake();
        }
    }

    /// Whether [`Lane::peek`] has anything to report.
    #[inline(always)]
    pub(crate) fn is_readable(&self) -> bool {
        self.segment.is_readable() || self.has_aside()
    }

    /// The same apart from the reply line.
    #[inline(always)]
    pub(crate) fn has_queued(&self) -> bool {
        self.segment.has_written_slot() || self.has_aside()
    }

    #[inline(always)]
    pub(crate) fn has_aside(&self) -> bool {
        !self.aside.is_empty()
    }

    #[inline(always)]
    pub(crate) fn is_uneventful(&self) -> bool {
        self.segment.starved.is_none()
            && self.events.is_empty()
            && self.socket.as_ref().is_none_or(SocketLane::is_watched)
    }

    /// [`Lane::peek`] for the segment alone.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn peek_segment(&mut self) -> Result<Option<Frame>, Violation> {
        // SAFETY: passed on to the caller.
        unsafe { self.segment.peek() }.map_err(|_| Violation("its shared ring holds junk"))
    }

    #[inline(always)]
    pub(crate) fn release_segment(&mut self, len: usize) {
        if self.segment.release(len) {
            self.publish_if_due();
        }
    }

    #[cold]
    #[inline(never)]
    fn publish_if_due(&mut self) {
        if self.segment.is_due() {
            self.publish();
        }
    }

    /// Sorts the frames that have been read from the socket.
    fn sort_socket_frames(&mut self) {
        let Some(SocketLane { channel, .. }) = &mut self.socket else { return };
        // SAFETY: each frame is dropped before the channel is used again.
        while let Some(next) = unsafe { channel.input.next_frame() }.transpose() {
            let Ok((header, payload)) = next.map(|mut frame| (frame.header, frame.take_vec()))
            else {
                channel.input = Default::default();
                return self.events.push_back(Event::Violated(Violation("a frame is too long")));
            };
            let file = (header.flags & WITH_FILE != 0).then(|| channel.take_file()).flatten();
            match (header.kind, &mut self.arenas) {
                _ if self.stopped => {}
                (SHARE, Some(arenas)) if arenas.len() < MOST_ARENAS => {
                    let size = payload.first_chunk().map_or(0, |size| u64::from_le_bytes(*size));
                    let map =
                        |file: OwnedFd| Mapping::import(file.as_fd(), size as _, false, false);
                    arenas.extend(file.and_then(|file| Some((header.word, map(file).ok()?))));
                }
                (UNSHARE, Some(arenas)) => arenas.retain(|(id, _)| *id != header.word),
                (WAKE | SHARE | UNSHARE, _) => {}
                _ => {
                    let header = Header { flags: header.flags & !WITH_FILE, ..header };
                    self.aside.push_back(Aside { header, payload, file });
                }
            }
        }
    }
}

impl Lane for MmLane {
    fn limits(&self) -> Limits {
        Limits { eager: 64 << 10, whole: 64 << 10, divisible: 64 << 10, is_memory: true }
    }

    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        if self.push(header, prefix, payload) { Sent::Gone } else { Sent::Full }
    }

    fn stage(&mut self, payload: &[u8]) -> bool {
        self.segment.stage(payload)
    }

    fn send_staged(&mut self, header: Header) -> bool {
        let must_wake = self.segment.send_staged(header);
        if must_wake == Some(true) {
            self.wake();
        }
        must_wake.is_some()
    }

    fn send_aside(&mut self, header: Header, payload: &[u8], file: Option<BorrowedFd>) -> bool {
        let Some(SocketLane { channel, .. }) = &mut self.socket else { return false };
        match file {
            Some(file) => channel
                .send_file(Header { flags: header.flags | WITH_FILE, ..header }, payload, file)
                .is_ok(),
            None => channel.send(header, &[], payload) != Sent::Full,
        }
    }

    fn flush(&mut self) -> bool {
        self.socket.as_mut().is_none_or(SocketLane::flush)
    }

    fn has_arrived(&mut self) -> bool {
        true
    }

    fn is_with_reader(&self) -> bool {
        self.socket.as_ref().is_none_or(|socket| {
            self.segment.peer_status().is_reading()
                && socket::is_peer_there(
                    socket.channel.socket(),
                    self.pidfd.as_ref().map(AsFd::as_fd),
                )
        })
    }

    fn end_round(&mut self, _: bool) {
        self.socket.iter_mut().for_each(|socket| socket.end_round(false));
    }

    unsafe fn fetch(&mut self, _: Option<*mut [u8]>) -> Fetched {
        let Some(socket) = self.socket.as_mut().filter(|_| self.aside.len() < MOST_ASIDE) else {
            return Fetched::Nothing;
        };
        // SAFETY: there is no landing, and the socket's frames have all been copied.
        let fetched = unsafe { socket.fetch(None) };
        self.sort_socket_frames();
        fetched
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        // The socket comes first, or a ring that is never empty would keep its frames waiting.
        self.peeked_aside = self.has_aside();
        // SAFETY: a payload stays until the release, and the caller vouches for the rest.
        unsafe {
            match self.aside.front() {
                Some(Aside { header, payload, .. }) => {
                    Ok(Some(Frame::new(*header, payload.as_ptr(), payload.len())))
                }
                None => self.peek_segment(),
            }
        }
    }

    fn release(&mut self, len: usize) {
        match std::mem::take(&mut self.peeked_aside) {
            true => _ = self.aside.pop_front(),
            false => self.release_segment(len),
        }
    }

    fn take_file(&mut self) -> Option<OwnedFd> {
        self.aside.front_mut().filter(|_| self.peeked_aside)?.file.take()
    }

    fn next_event(&mut self) -> Option<Event> {
        if let Some(error) = self.segment.starved.take() {
            return Some(Event::Starved(Reason::of(
                "no memory is left for the shared ring",
                &error,
            )));
        }
        self.events.pop_front().or_else(|| self.socket.as_mut()?.next_event())
    }

    fn watch(&self) -> Option<Watch> {
        Some(self.segment.watch())
    }

    fn refresh(&self, watch: &mut Watch) {
        self.segment.refresh_watch(watch);
    }

    fn arm(&mut self, for_room: bool) -> Armed {
        if self.is_looped() {
            return Armed::Surely;
        }
        self.publish();
        self.segment.arm(for_room)
    }

    fn disarm(&mut self) {
        self.segment.disarm();
    }

    fn has_made_room(&mut self) -> bool {
        self.segment.has_made_room()
    }

    fn set_reading(&mut self, reading: bool) {
        self.segment.own_status().set_reading(reading);
    }

    fn stop(&mut self) {
        self.segment.own_status().withdraw_for_good();
        self.socket.iter_mut().for_each(SocketLane::stop);
        (self.stopped, self.peeked_aside) = (true, false);
        self.aside.clear();
    }

    fn has_stopped_there(&self) -> bool {
        self.segment.peer_status().has_withdrawn_for_good()
    }

    fn has_died_unseen(&self) -> bool {
        let unwatched = self.socket.as_ref().filter(|_| self.pidfd.is_none());
        unwatched.is_some_and(|it| pidfd::has_peer_ended(it.channel.socket()) == Some(true))
    }

    fn trim(&mut self) -> bool {
        self.socket.iter_mut().for_each(|socket| _ = socket.trim());
        // The peer's own trim waits for this, and a side that only polls never arms.
        self.publish();
        self.segment.trim()
    }
}

impl Drop for MmLane {
    fn drop(&mut self) {
        if let (Some(socket), Some(pidfd)) = (&self.socket, &self.pidfd) {
            socket.poller.remove(pidfd);
        }
    }
}
