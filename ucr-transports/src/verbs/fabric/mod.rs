//! What a worker calls: all its verbs peers behind one descriptor and one queue of events.

mod remote;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use slab::Slab;

use super::abi::*;
use super::device::DeviceEvent;
use super::fault::{Cause, Fault};
use super::library::Library;
use super::port::Profile;
use super::ports::Ports;
use super::queues::{Counters, Label};
use super::rdma::Ending;
use super::session::{Event, Role, Session, Shared};
use super::{Settings, Transport};
use crate::frame::{Header, Sent};
use crate::reliable::{Frames, Packet};

/// How often a worker that is awake checks whether its devices are still there.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Completions taken with one call.
const BATCH: usize = 32;

/// A worker's rc and ud lanes. Peers are named by the index that [`Self::attach`] gives.
pub struct Fabric {
    /// Declared first, so that links end before their ports.
    sessions: Slab<Session>,
    shared: Shared,
    /// The sessions that have something to do.
    listed: Vec<usize>,
    /// No session has an earlier deadline.
    deadline: Option<Instant>,
    next_check: Instant,
    completions: Box<[ibv_wc; BATCH]>,
    fork_safe: Option<bool>,
}

impl Fabric {
    /// Loads libibverbs if the settings allow rc or ud. Devices are opened as peers need them.
    pub fn new(settings: Settings) -> Self {
        let unwanted = Fault::new(Cause::Disabled, "UCR_TLS excludes it");
        let library =
            if settings.transports.contains(&true) { Library::get() } else { Err(unwanted) };
        Self::with_library(library, settings)
    }

    pub(super) fn with_library(
        library: Result<&'static Library, Fault>,
        settings: Settings,
    ) -> Self {
        let shared = Shared {
            ports: Ports::new(library, settings),
            events: VecDeque::new(),
            counters: Counters::default(),
            spare: Vec::new(),
            now: Instant::now(),
        };
        Self {
            sessions: Slab::new(),
            shared,
            listed: Vec::new(),
            deadline: None,
            next_check: Instant::now(),
            completions: Box::new([ibv_wc::default(); BATCH]),
            fork_safe: None,
        }
    }

    /// Starts looking for a path to a peer, whose fabric does the same. It ends in
    /// [`Event::Carrier`] or [`Event::Refused`], alike on both sides.
    pub fn attach(&mut self, role: Role) -> usize {
        self.shared.now = Instant::now();
        let session = Session::new(self.sessions.vacant_key(), role, &mut self.shared);
        self.sessions.insert(session)
    }

    /// Forgets a peer and its events. No device touches the memory of its transfers afterwards.
    pub fn detach(&mut self, peer: usize) {
        self.shared.now = Instant::now();
        self.sessions.remove(peer).close_links(&mut self.shared);
        self.shared.events.retain(|(about, _)| *about != peer);
        self.listed.retain(|listed| *listed != peer);
    }

    /// Whether any peer is attached.
    pub fn has_peers(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// The oldest event, with its peer.
    pub fn next_event(&mut self) -> Option<(usize, Event)> {
        self.shared.events.pop_front()
    }

    /// The oldest event of one peer.
    pub fn next_event_of(&mut self, peer: usize) -> Option<Event> {
        let position = self.shared.events.iter().position(|(about, _)| *about == peer)?;
        self.shared.events.remove(position).map(|(_, event)| event)
    }

    /// Takes back the buffer of [`Event::Frames`], for reuse.
    pub fn recycle(&mut self, frames: Frames) {
        if self.shared.spare.len() < BATCH {
            self.shared.spare.push(frames);
        }
    }

    /// Why a peer does not have `transport`, if there is a reason beyond having a better one.
    pub fn fault(&self, peer: usize, transport: Transport) -> Option<&Fault> {
        self.sessions[peer].faults[transport as usize].as_ref()
    }

    /// What this worker has asked of its devices so far.
    pub fn counters(&self) -> Counters {
        self.shared.counters
    }

    /// The next message to send to the peer's fabric over the socket. [`Event::Control`] comes again
    /// only after this has given `None`.
    pub fn next_control(&mut self, peer: usize) -> Option<Vec<u8>> {
        self.sessions[peer].next_control()
    }

    /// Takes a message that the peer's fabric sent over the socket.
    pub fn on_control(&mut self, peer: usize, message: &[u8]) {
        // Packets that have arrived are taken first, because the message may close their link.
        self.poll();
        self.sessions[peer].on_control(message, &mut self.shared);
        self.serve(peer);
    }

    /// Offers a frame of at most [`MAX_FRAME`](crate::reliable::MAX_FRAME) bytes.
    pub fn try_send(&mut self, peer: usize, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let session = &mut self.sessions[peer];
        if !session.outbound.has_room() {
            session.await_move();
            return Sent::Full;
        }
        session.outbound.push(header, prefix, payload);
        self.shared.now = Instant::now();
        self.serve(peer);
        if self.has_unsent(peer) { Sent::Buffered } else { Sent::Gone }
    }

    /// Whether frames wait for credits or for a lane. If so, [`Event::Moved`] follows.
    pub fn has_unsent(&mut self, peer: usize) -> bool {
        let session = &mut self.sessions[peer];
        (session.outbound.unsent() > 0).then(|| session.await_move()).is_some()
    }

    /// Whether every frame is in the peer's memory or with the socket. If not, asks the peer to
    /// confirm early.
    pub fn flush(&mut self, peer: usize) -> bool {
        let session = &mut self.sessions[peer];
        let (on_socket, stream) = (session.is_on_socket(), &session.outbound);
        let delivered = session.active.as_ref().is_some_and(|link| link.delivered == stream.end());
        if delivered || stream.is_empty() || on_socket && stream.unsent() == 0 {
            return true;
        }
        let unsent = stream.unsent();
        session.await_move();
        if let (Some(link), 0) = (&mut session.active, unsent) {
            link.confirm();
            self.shared.now = Instant::now();
            self.serve(peer);
        }
        false
    }

    /// Takes completions, runs timers and sends what has become possible. True if any completed.
    pub fn poll(&mut self) -> bool {
        self.shared.now = Instant::now();
        if self.shared.now >= self.next_check {
            self.next_check = self.shared.now + CHECK_INTERVAL;
            self.shared.ports.check();
        }
        let mut any = false;
        for port in 0..self.shared.ports.open.len() {
            any |= self.drain(port);
        }
        if self.deadline.take_if(|due| *due <= self.shared.now).is_some() {
            self.list_all();
        }
        let failed = self.shared.ports.open.iter().position(|port| port.fault.is_some());
        if failed.is_some() {
            self.list_all();
        }
        let count = self.listed.len();
        for position in 0..count {
            let peer = self.listed[position];
            self.sessions[peer].listed = false;
            self.serve(peer);
        }
        self.listed.drain(..count);
        failed.into_iter().for_each(|index| self.shared.ports.close(index));
        any || failed.is_some()
    }

    fn list(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.sessions[peer].listed, true) {
            self.listed.push(peer);
        }
    }

    fn list_all(&mut self) {
        let unlisted = self.sessions.iter_mut().filter(|(_, session)| !session.listed);
        for (peer, session) in unlisted {
            session.listed = true;
            self.listed.push(peer);
        }
    }

    fn serve(&mut self, peer: usize) {
        let session = &mut self.sessions[peer];
        let again = session.serve(&mut self.shared);
        self.deadline = self.deadline.into_iter().chain(session.deadline()).min();
        if again {
            self.list(peer);
        }
    }

    /// Empties a port's completion queue. The loop ends, because no receive is posted meanwhile.
    fn drain(&mut self, port: usize) -> bool {
        let mut any = false;
        loop {
            let open = &mut self.shared.ports.open[port];
            let polled = open.cq.poll(&mut *self.completions).map(<[_]>::len);
            let count = *polled.as_ref().unwrap_or(&0);
            open.note(polled.map(drop));
            for index in 0..count {
                self.complete(port, self.completions[index]);
            }
            any |= count > 0;
            if count < BATCH {
                break;
            }
        }
        self.shared.ports.open[port].destroy_retired(self.shared.now);
        if any {
            self.shared.ports.open[port].repost(&mut self.shared.counters);
        }
        any
    }

    fn complete(&mut self, port: usize, completion: ibv_wc) {
        let (label, is_receive, slot) = Label::of(&completion);
        let (port, now) = (&mut self.shared.ports.open[port], self.shared.now);
        if label.peer() == Label::PORT {
            let Some((packet, bytes)) = port.complete(&completion).and_then(Packet::decode) else {
                return;
            };
            let peer = Label(packet.token).peer();
            let Some(session) = self.sessions.get_mut(peer) else { return };
            session.on_packet(&packet, bytes, now);
            return self.list(peer);
        }
        let peer = label.peer();
        let Some(session) = self.sessions.get_mut(peer) else { return };
        let Some(link) = session.links().find(|link| link.label == label) else { return };
        if completion.status != IBV_WC_SUCCESS {
            if completion.status == IBV_WC_REM_ACCESS_ERR && !is_receive {
                link.transfers.refuse();
            }
            link.note(Err(port.device().failure(&completion)));
        } else if !is_receive {
            let events = &mut self.shared.events;
            link.complete(slot, |id| {
                events.push_back((peer, Event::Transferred(id, Ending::Done)))
            });
        } else if let Some(mut buffers) = link.swap_buffers(None) {
            let packet = Packet::decode(buffers.take(slot, completion.byte_len as usize));
            packet.into_iter().for_each(|(packet, bytes)| session.on_packet(&packet, bytes, now));
            let link = session.links().find(|link| link.label == label);
            link.and_then(|link| link.swap_buffers(Some(buffers)));
        }
        self.list(peer);
    }

    /// Becomes readable when [`Self::on_readable`] has work. It exists from the first [`Self::attach`]
    /// that finds a usable port.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.shared.ports.descriptor()
    }

    /// When [`Self::poll`] has to be called even if nothing arrives.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Makes the next completion wake the descriptor. False if there is work to do first.
    pub fn arm(&mut self) -> bool {
        for port in &mut self.shared.ports.open {
            port.note(port.cq.arm());
        }
        !self.poll() && self.shared.events.is_empty()
    }

    /// Takes the devices' notices and events, and then polls.
    pub fn on_readable(&mut self) -> bool {
        for index in 0..self.shared.ports.open.len() {
            let ports = &mut self.shared.ports;
            let port = &mut ports.open[index];
            port.cq.take_notices();
            while let Some(event) = port.device().next_event() {
                match event {
                    DeviceEvent::Harmless => {}
                    DeviceEvent::QueuePair(label, fault) if Label(label).peer() != Label::PORT => {
                        let session = self.sessions.get_mut(Label(label).peer());
                        let links = session.into_iter().flat_map(Session::links);
                        links
                            .filter(|link| link.label.0 == label)
                            .for_each(|l| l.note(Err(fault.clone())));
                        self.deadline = Some(self.shared.now);
                    }
                    DeviceEvent::QueuePair(label, fault) => {
                        port.fail_datagrams(Label(label), fault)
                    }
                    DeviceEvent::Fatal(fault) => {
                        port.note(Err(fault));
                        break;
                    }
                    DeviceEvent::Port => {
                        let profile =
                            Profile::read(port.device(), port.name.number, &ports.settings);
                        let changed = Fault::new(Cause::PortDown, "the port's addresses changed");
                        let same = profile.map(|profile| profile == port.profile);
                        port.note(same.and_then(|same| same.then_some(()).ok_or(changed)));
                    }
                }
            }
        }
        self.poll()
    }
}
