//! What a worker calls: all its verbs peers behind one descriptor and one queue of events.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::Transport;
use super::abi::*;
use super::adapters::Adapters;
use super::fault::Fault;
use super::label::Label;
use super::memory::Registration;
use super::ports::{Harm, Ports};
use super::rdma::Transfer;
use super::sends::Counters;
use super::session::{Event, Role, Session, Shared};
use crate::frame::{Header, Sent};

/// How long a worker sleeps at most while it has a port that cannot wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How often a worker that is awake checks whether its devices are still there, and takes back
/// credits that its peers do not use.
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
}

impl Fabric {
    /// Ports are opened as peers need them.
    pub fn new(adapters: Arc<Adapters>) -> Self {
        let shared = Shared {
            ports: Ports::new(adapters),
            events: VecDeque::new(),
            counters: Counters::default(),
            now: Instant::now(),
        };
        Self {
            sessions: Slab::new(),
            shared,
            listed: Vec::new(),
            deadline: None,
            next_check: Instant::now(),
            completions: Box::new([ibv_wc::default(); BATCH]),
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

    /// A peer's session, and what its calls need.
    pub(super) fn session(&mut self, peer: usize) -> (&mut Session, &mut Shared) {
        (&mut self.sessions[peer], &mut self.shared)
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

    /// Offers a frame for the peer's stream.
    pub fn try_send(&mut self, peer: usize, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let session = &mut self.sessions[peer];
        if !session.outbound.has_room() {
            session.await_move();
            return Sent::Full;
        }
        session.push(header, [prefix, payload], &mut self.shared);
        self.shared.now = Instant::now();
        self.serve(peer);
        if self.has_unsent(peer) { Sent::Buffered } else { Sent::Gone }
    }

    /// Starts a transfer, which ends in [`Event::Transferred`]. An error says that its memory could
    /// not be registered: it goes ahead all the same, through bounce buffers.
    ///
    /// # Safety
    /// The pieces stay valid, and for a read writable, until that event or [`Self::detach`], on
    /// whichever thread has the fabric.
    pub unsafe fn transfer(&mut self, peer: usize, transfer: Transfer) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        let result = unsafe { self.sessions[peer].transfer(transfer, &mut self.shared) };
        self.shared.now = Instant::now();
        self.serve(peer);
        result
    }

    /// Takes memory that has been shown to a peer out of its reach, at once.
    pub(super) fn revoke(&mut self, peer: usize, registrations: Vec<Arc<Registration>>) {
        if !self.shared.ports.adapters.registry.revoke(registrations) {
            self.sessions[peer].disown_keys();
            self.shared.now = Instant::now();
            self.serve(peer);
        }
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
        let delivered = session.active().map(|link| link.delivered);
        let (on_socket, stream) = (session.is_on_socket(), &session.outbound);
        if delivered == Some(stream.end()) || stream.is_empty() || on_socket && stream.unsent() == 0
        {
            return true;
        }
        let unsent = stream.unsent();
        session.await_move();
        if let (Some(link), 0) = (session.active(), unsent) {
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
            for link in self.sessions.iter_mut().flat_map(|(_, session)| session.links()) {
                self.shared.ports.find(link.port).into_iter().for_each(|port| link.sweep(port));
            }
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
            let count = self.shared.ports.open[port].poll(&mut *self.completions);
            for index in 0..count {
                self.complete(port, self.completions[index]);
            }
            any |= count > 0;
            if count < BATCH {
                break;
            }
        }
        if any {
            self.shared.ports.open[port].repost(&mut self.shared.counters);
        }
        any
    }

    fn complete(&mut self, port: usize, completion: ibv_wc) {
        let (label, is_receive, slot) = Label::of(&completion);
        let (port, now) = (&mut self.shared.ports.open[port], self.shared.now);
        if label.peer() == Label::PORT {
            let Some(received) = port.complete(&completion) else { return };
            let peer = Label(received.0.token).peer();
            let Some(session) = self.sessions.get_mut(peer) else { return };
            session.on_packet(received, now);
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
            session.complete(label, slot, &mut self.shared);
        } else if let Some(received) = link.take_received(slot, completion.byte_len as usize) {
            session.on_packet(received, now);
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
        let is_deaf = self.shared.ports.open.iter().any(|port| port.cq.channel().is_none());
        self.deadline.into_iter().chain(is_deaf.then(|| self.shared.now + POLL_INTERVAL)).min()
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
        for (port, harm) in self.shared.ports.take_events() {
            let links = self.sessions.iter_mut().flat_map(|(_, session)| session.links());
            for link in links.filter(|link| link.port == port) {
                match &harm {
                    Harm::QueuePair(number, fault) if link.local.queue_pair == *number => {
                        link.note(Err(fault.clone()))
                    }
                    Harm::QueuePair(..) => {}
                    Harm::Gids => link.check_gid(),
                }
            }
            self.deadline = Some(self.shared.now);
        }
        self.poll()
    }
}
