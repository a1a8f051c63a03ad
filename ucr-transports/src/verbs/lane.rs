//! The lane of a peer on rc or ud. It wraps the peer's socket, which carries the frames without a link.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::{Event as FabricEvent, Fabric, Fault, Role, Transport};
use crate::frame::{Frame, Header, Sent};
use crate::lane::{Event, Fetched, Lane, Limits, Violation};
use crate::reliable::Frames;
use crate::tcp::SocketLane;

/// The kind of the frames on the socket that pass between the two fabrics.
const FABRIC: u8 = 243;

/// The notice that the way to a peer has changed.
#[derive(Debug)]
pub struct Change {
    /// What has happened.
    pub what: Happened,
    /// Why the peer does not have each [`Transport`], as things stand then.
    pub faults: [Option<Fault>; 2],
}

/// What a [`Change`] is about.
#[derive(Debug)]
pub enum Happened {
    /// Frames now go by this transport. Without one they take the socket if that is allowed, or wait.
    Carrier(Option<Transport>),
    /// No path has passed its trial, so the lane is a plain socket for good.
    Refused,
    /// No path has reached the peer for too long.
    Lost,
    /// Memory could not be registered, and is copied through bounce buffers.
    Copying(Fault),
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

    pub fn downgrade(&self) -> Weak<Mutex<Fabric>> {
        Arc::downgrade(&self.fabric)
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
    /// A message of the fabric's that the socket had no room for.
    unsent: Option<Vec<u8>>,
    arrived: VecDeque<Frames>,
    /// How many bytes of the first of `arrived` have been read.
    read: usize,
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
            unsent: None,
            arrived: VecDeque::new(),
            read: 0,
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
            FabricEvent::Frames(frames) => self.arrived.push_back(frames),
            FabricEvent::Moved => {}
            FabricEvent::Control => _ = self.flush(),
            FabricEvent::Transferred(id, end) => self.events.push_back(Event::Transferred(id, end)),
            FabricEvent::Carrier(transport) => {
                self.has_link = Some(transport.is_some());
                self.rc_links += u32::from(transport == Some(Transport::Rc));
                self.notify(Happened::Carrier(transport));
            }
            FabricEvent::Refused => {
                self.notify(Happened::Refused);
                self.member = None;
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
        self.events.push_back(Event::Notice(Box::new(Change { what, faults })));
    }

    /// Passes the socket's frames to the fabric, for as long as the peer is in it.
    fn sort_socket_frames(&mut self) {
        while let Some(member) = &self.member {
            // SAFETY: the frame is dropped before the socket is used again.
            let violation = match unsafe { self.socket.peek() } {
                Ok(None) => return,
                Ok(Some(mut frame)) if frame.header.kind == FABRIC => {
                    member.fabric().on_control(member.index, &frame.take_vec());
                    self.socket.release(0);
                    self.take_events();
                    continue;
                }
                Ok(Some(_)) => Violation("a frame does not belong on the socket"),
                Err(violation) => violation,
            };
            self.socket.channel.input = Default::default();
            self.events.push_back(Event::Violated(violation));
        }
    }
}

impl Lane for VerbsLane {
    fn limits(&self) -> Limits {
        match self.member {
            Some(_) => Limits { eager: 16 << 10, divisible: 64 << 10, ..self.socket.limits() },
            None => self.socket.limits(),
        }
    }

    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let sent = match &self.member {
            None => return self.socket.try_send(header, prefix, payload),
            Some(_) if self.has_link.is_none() => return Sent::Full,
            Some(member) => member.fabric().try_send(member.index, header, prefix, payload),
        };
        // Without a link, the frame has still to be passed to the socket.
        if sent == Sent::Buffered && self.flush() { Sent::Gone } else { sent }
    }

    fn flush(&mut self) -> bool {
        let Some(member) = &self.member else { return self.socket.flush() };
        while let Some(message) =
            self.unsent.take().or_else(|| member.fabric().next_control(member.index))
        {
            if self.socket.try_send(Header::new(FABRIC, 0), &[], &message) == Sent::Full {
                self.unsent = Some(message);
                return false;
            }
        }
        self.socket.flush() && !member.fabric().has_unsent(member.index)
    }

    fn deliver(&mut self) -> bool {
        self.flush() && self.member.as_ref().is_none_or(|it| it.fabric().flush(it.index))
    }

    fn has_arrived(&mut self) -> bool {
        self.deliver() && self.socket.has_arrived()
    }

    fn end_round(&mut self, refused: bool) {
        self.socket.end_round(refused && self.member.is_none());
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
        self.socket.unfinished().filter(|_| self.member.is_none())
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        while let (Some(frames), Some(member)) = (self.arrived.front(), &self.member) {
            if let Some((header, payload)) = frames.at(self.read) {
                // SAFETY: the bytes stay until the next look, by this function's contract.
                return Ok(Some(unsafe { Frame::new(header, payload.as_ptr(), payload.len()) }));
            }
            self.read = 0;
            self.arrived.pop_front().into_iter().for_each(|it| member.fabric().recycle(it));
        }
        while self.member.is_none() {
            // SAFETY: passed on to the caller.
            match unsafe { self.socket.peek() }? {
                // A side without devices has settled on the socket before the peer's offer arrives.
                Some(frame) if frame.header.kind == FABRIC => self.socket.release(0),
                other => return Ok(other),
            }
        }
        Ok(None)
    }

    fn release(&mut self, len: usize) {
        match self.member {
            Some(_) => self.read += Header::LEN + len,
            None => self.socket.release(len),
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front().or_else(|| self.socket.next_event())
    }

    fn is_on_socket(&self) -> bool {
        self.member.is_none() || self.has_link != Some(true)
    }

    fn stop(&mut self) {
        self.member = None;
        self.socket.stop();
    }

    fn is_silent(&self, period: Duration) -> bool {
        self.socket.is_silent(period)
    }

    fn trim(&mut self) -> bool {
        self.socket.trim()
    }
}
