//! The lane of a peer on rc or ud. It wraps the peer's socket, which carries the frames without a link.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::session::{Session, Shared};
use super::{Event as FabricEvent, Fabric, Fault, Role, Route, Transport};
use crate::frame::{Frame, Header, Sent};
use crate::lane::{Effort, Event, Fetched, Lane, Limits, Violation};
use crate::reliable::Reader;
use crate::tcp::SocketLane;

/// What a packet keeps free for a frame's header and fields.
const FRAME_OVERHEAD: usize = Header::LEN + 64;
/// The kind of the frames on the socket that pass between the two fabrics.
const FABRIC: u8 = 243;

/// The notice that the way to a peer has changed.
#[derive(Debug)]
pub struct Change {
    /// What has happened.
    pub what: Happened,
    /// Why the peer does not have each [`Transport`], as things stand then.
    pub faults: [Option<Fault>; 2],
    /// The links in use then, of which the first carries the frames.
    pub routes: Vec<Route>,
}

/// What a [`Change`] is about.
#[derive(Debug)]
pub enum Happened {
    /// Frames now go by this transport. Without one they take the socket if that is allowed, or wait.
    Carrier(Option<Transport>),
    /// A further rail has been added, or has failed for this reason.
    Rails(Option<Fault>),
    /// No path has passed its trials, so the lane is a plain socket for good.
    Refused,
    /// No path has reached the peer for too long.
    Lost,
    /// Memory could not be registered, and is copied through bounce buffers.
    Copying(Fault),
    /// The application's memory is registered anew for each message. The flag is set for only one of
    /// a context's peers.
    Uncached(Fault, bool),
}

/// A peer's place in a fabric. Dropping it ends all RDMA to and from that peer.
pub(super) struct Member {
    fabric: Arc<Mutex<Fabric>>,
    pub index: usize,
}

impl Member {
    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock()
    }

    pub fn with<R>(&self, act: impl FnOnce(&mut Session, &mut Shared) -> R) -> R {
        let mut fabric = self.fabric();
        let (session, shared) = fabric.session(self.index);
        act(session, shared)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.fabric().detach(self.index);
    }
}

/// Frames to and from one peer over a fabric, with its socket to fail over to.
pub struct VerbsLane {
    /// `None` once the fabric has refused the peer, or the lane is stopped.
    pub(super) member: Option<Member>,
    socket: SocketLane,
    /// `None` until the first trial has ended.
    has_link: Option<bool>,
    /// Counts the rc links that the peer has had. A new one may need new keys.
    pub(super) rc_links: u32,
    /// Messages of the fabric's that the socket has had no room for.
    unsent: VecDeque<Vec<u8>>,
    /// The peer's frames come on the socket as they are, and not through `reader`.
    reads_socket: bool,
    reader: Reader,
    effort: Effort,
    events: VecDeque<Event>,
}

impl VerbsLane {
    /// Has the fabric look for a path. A [`Change`] tells when frames may be sent.
    pub fn new(fabric: Arc<Mutex<Fabric>>, socket: SocketLane, role: Role) -> Self {
        let index = fabric.lock().attach(role);
        let mut lane = Self {
            member: Some(Member { fabric, index }),
            socket,
            has_link: None,
            rc_links: 0,
            unsent: VecDeque::new(),
            reads_socket: false,
            reader: Reader::default(),
            effort: Effort::default(),
            events: VecDeque::new(),
        };
        lane.take_events();
        lane.sort_socket_frames();
        lane
    }

    /// The index by which the fabric's events name this peer.
    pub fn index(&self) -> Option<usize> {
        self.member.as_ref().map(|member| member.index)
    }

    fn take_events(&mut self) {
        while let Some(event) =
            self.member.as_ref().and_then(|it| it.fabric().next_event_of(it.index))
        {
            self.on_event(event);
        }
    }

    /// Takes one of the fabric's events about this peer.
    pub fn on_event(&mut self, event: FabricEvent) {
        match event {
            FabricEvent::Bytes(bytes) => self.reader.push(bytes),
            FabricEvent::Rails(fault) => self.notify(Happened::Rails(fault)),
            FabricEvent::Moved => {}
            FabricEvent::Control => _ = self.flush(),
            FabricEvent::Transferred(id, end) => self.events.push_back(Event::Transferred(id, end)),
            FabricEvent::Carrier(transport) => {
                self.has_link = Some(transport.is_some());
                self.reads_socket = self.member.iter().all(|it| it.with(|it, _| it.reads_socket()));
                self.rc_links += u32::from(transport == Some(Transport::Rc));
                self.notify(Happened::Carrier(transport));
            }
            FabricEvent::Refused => {
                self.notify(Happened::Refused);
                let last_words = || self.member.as_ref()?.with(|session, _| session.next_control());
                self.unsent.extend(std::iter::from_fn(last_words));
                self.leave();
            }
            FabricEvent::Lost(fault) => {
                self.notify(Happened::Lost);
                let why = "no lane has reached it within UCR_PEER_TIMEOUT, and tcp is not allowed";
                self.events.push_back(Event::Lost(format!("{why}: {}", fault.reason)));
            }
            FabricEvent::Violated(it) => self.events.push_back(Event::Violated(Violation(it.0))),
        }
    }

    pub(super) fn notify(&mut self, what: Happened) {
        let Some(member) = &self.member else { return };
        let faults = Transport::ALL.map(|it| member.fabric().fault(member.index, it).cloned());
        let routes = member.with(|session, _| session.routes());
        self.events.push_back(Event::Notice(Box::new(Change { what, faults, routes })));
    }

    /// Hands the fabric's messages to the socket, and tells whether none is left.
    fn flush_control(&mut self) -> bool {
        let next = |member: &Member| member.fabric().next_control(member.index);
        while let Some(message) =
            self.unsent.pop_front().or_else(|| self.member.as_ref().and_then(next))
        {
            if self.socket.try_send(Header::new(FABRIC, 0), &[], &message) == Sent::Full {
                self.unsent.push_front(message);
                return false;
            }
        }
        true
    }

    /// Passes the socket's frames to the fabric, up to the first that is the reader's.
    fn sort_socket_frames(&mut self) {
        while let Some(member) = &self.member {
            // SAFETY: the frame is dropped before the socket is used again.
            let violation = match unsafe { self.socket.peek() } {
                Ok(Some(mut frame)) if frame.header.kind == FABRIC => {
                    member.fabric().on_control(member.index, &frame.take_vec());
                    self.reads_socket = member.with(|session, _| session.reads_socket());
                    self.socket.release(0);
                    self.take_events();
                    continue;
                }
                Ok(None) => return,
                Ok(Some(_)) => {
                    // The event that explains the frame may still wait in the fabric.
                    self.take_events();
                    if self.reads_socket {
                        return;
                    }
                    Violation("a frame does not belong on the socket")
                }
                Err(violation) => violation,
            };
            self.socket.channel.input = Default::default();
            self.events.push_back(Event::Violated(violation));
        }
    }

    /// Whether this side's frames go on the socket as they are.
    fn writes_socket(&self) -> bool {
        let bypasses =
            |it: &Member| self.reads_socket && it.with(|session, _| session.writes_socket());
        self.member.as_ref().is_none_or(bypasses)
    }

    /// Leaves the fabric, which ends all RDMA and gives its buffers back.
    fn leave(&mut self) {
        self.effort = self.take_effort();
        (self.member, self.reads_socket, self.reader) = (None, true, Reader::default());
    }
}

impl Lane for VerbsLane {
    /// A frame that is delivered whole fits one packet, so that it is read where it has arrived.
    fn limits(&self) -> Limits {
        let room = self
            .member
            .as_ref()
            .and_then(|it| it.with(|session, _| Some(session.active()?.room())));
        let linked = |room: usize| Limits {
            eager: 16 << 10,
            whole: room - FRAME_OVERHEAD,
            divisible: 64 << 10,
            is_memory: false,
        };
        match room {
            None if self.writes_socket() => self.socket.limits(),
            room => linked(room.unwrap_or(8 << 10)),
        }
    }

    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        if self.writes_socket() {
            // The peer has to hear first that such frames will come.
            let is_next = self.flush_control();
            return if is_next {
                self.socket.try_send(header, prefix, payload)
            } else {
                Sent::Full
            };
        }
        let (Some(member), Some(_)) = (&self.member, self.has_link) else { return Sent::Full };
        let sent = member.fabric().try_send(member.index, header, prefix, payload);
        // Without a link, the frame has still to be passed to the socket.
        if sent == Sent::Buffered && self.flush() { Sent::Gone } else { sent }
    }

    fn flush(&mut self) -> bool {
        self.flush_control()
            && self.socket.flush()
            && self.member.as_ref().is_none_or(|it| !it.fabric().has_unsent(it.index))
    }

    fn deliver(&mut self) -> bool {
        self.flush() && self.member.as_ref().is_none_or(|it| it.fabric().flush(it.index))
    }

    fn has_arrived(&mut self) -> bool {
        self.deliver() && self.socket.has_arrived()
    }

    fn end_round(&mut self, refused: bool) {
        self.socket.end_round(refused && self.writes_socket());
    }

    unsafe fn fetch(&mut self, landing: Option<*mut [u8]>) -> Fetched {
        // SAFETY: passed on to the caller.
        let fetched = unsafe { self.socket.fetch(landing) };
        self.sort_socket_frames();
        if let (Fetched::End(_), Some(member)) = (&fetched, &self.member) {
            // The peer's last frames may be in the completion queue.
            member.fabric().poll();
            self.take_events();
        }
        fetched
    }

    fn unfinished(&self) -> Option<Header> {
        self.socket.unfinished().filter(|_| self.reads_socket)
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        while self.reads_socket {
            // SAFETY: passed on to the caller.
            match unsafe { self.socket.peek() }? {
                // A side that has left the fabric may get its messages for a while yet.
                Some(frame) if frame.header.kind == FABRIC && self.member.is_none() => {
                    self.socket.release(0)
                }
                Some(frame) if frame.header.kind == FABRIC => self.sort_socket_frames(),
                other => return Ok(other),
            }
        }
        let next = self.reader.peek().map_err(|violation| Violation(violation.0))?;
        // SAFETY: the reader keeps the bytes until the calls that this function's contract rules out.
        Ok(next.map(|(header, bytes)| unsafe { Frame::new(header, bytes.as_ptr(), bytes.len()) }))
    }

    fn release(&mut self, len: usize) {
        if self.reads_socket {
            return self.socket.release(len);
        }
        // Whoever has peeked has copied the payload out.
        self.effort.copied += len as u64;
        self.reader.release(len);
    }

    fn take_effort(&mut self) -> Effort {
        let mut effort = std::mem::take(&mut self.effort);
        if let Some(member) = &self.member {
            let fabrics = member.with(|session, _| std::mem::take(&mut session.effort));
            let copied = effort.copied + fabrics.copied + self.reader.take_copied() as u64;
            effort = Effort { copied, ..fabrics };
        }
        effort
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front().or_else(|| self.socket.next_event())
    }

    fn is_on_socket(&self) -> bool {
        self.member.is_none() || self.has_link != Some(true)
    }

    fn stop(&mut self) {
        self.leave();
        self.socket.stop();
    }

    fn is_silent(&self, period: Duration) -> bool {
        self.socket.is_silent(period)
    }

    fn trim(&mut self) -> bool {
        self.reader.trim();
        self.socket.trim() & self.member.iter().all(|it| it.with(|it, _| it.outbound.trim()))
    }
}
