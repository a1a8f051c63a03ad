//! Everything about one peer: choosing a path, carrying the stream, failing over and coming back.
//!
//! One side leads: it proposes paths in their order, and tells the follower which one passed. Both
//! sides therefore always agree on the link, and on whether there is one at all.

use std::collections::VecDeque;
use std::time::Instant;

use super::Transport;
use super::control::{Control, End, Offer};
use super::fault::{Cause, Fault};
use super::link::Link;
use super::paths::{self, Path};
use super::ports::Ports;
use super::queues::Counters;
use super::rdma::Ending;
use super::search::{RateLimit, Search};
use crate::reliable::{Frames, Inbound, Outbound, Packet, Violation};

/// Bytes of the stream in one control message, and between acknowledgements on the socket.
const SOCKET_PIECE: usize = 32 << 10;
/// The most control messages that may wait for the socket. A correct peer never causes so many.
const MAX_QUEUED_CONTROL: usize = 1 << 16;

/// This side's part towards one peer.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    /// True on exactly one side.
    pub leads: bool,
    /// Whether the peer may use RDMA on this process's registered memory.
    pub trusts: bool,
    /// Whether the socket may carry the stream while there is no link. The same on both sides.
    pub socket_carries: bool,
}

/// What the worker has to know or do about a peer.
#[derive(Debug)]
pub enum Event {
    /// [`Fabric::next_control`](super::Fabric::next_control) has something for the peer's socket.
    Control,
    /// From now on the stream goes by this transport, or with `None` by the socket or not at all.
    /// The first such event says that frames may be sent.
    Carrier(Option<Transport>),
    /// No path passed its trial, so the fabric will never carry anything for this peer.
    Refused,
    /// The stream has moved on since a frame was refused or held, or a flush was unfinished.
    Moved,
    /// These frames have arrived.
    Frames(Frames),
    /// The transfer with this id has ended. No device touches its memory now.
    Transferred(u64, Ending),
    /// The peer has had no lane for too long.
    Lost(Fault),
    /// The peer broke the protocol.
    Violated(Violation),
}

/// What all of a worker's sessions use.
pub struct Shared {
    pub ports: Ports,
    pub events: VecDeque<(usize, Event)>,
    pub counters: Counters,
    /// Buffers that the worker has given back.
    pub spare: Vec<Frames>,
    pub now: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Waiting for the peer's offer.
    Greeting,
    Choosing,
    Running,
    /// Refused, lost or violated: nothing happens any more.
    Over,
}

pub struct Session {
    index: usize,
    role: Role,
    phase: Phase,
    offer: Offer,
    paths: Vec<Path>,
    search: Search,
    proposals: RateLimit,
    pub active: Option<Link>,
    trial: Option<Link>,
    /// The token of the link before `active`. The device may have acknowledged packets on it that
    /// are read only now, and their sender may have gone.
    former_token: Option<u64>,
    /// For each transport, why it was last refused or lost.
    pub faults: [Option<Fault>; 2],
    pub outbound: Outbound,
    inbound: Inbound,
    /// The position last acknowledged on the socket.
    reported: u64,
    violation: Option<Violation>,
    /// Messages for the socket, and whether the worker was told of them.
    control_queue: VecDeque<Vec<u8>>,
    announced: bool,
    /// Where the stream stood when the worker began to wait for it.
    awaited: Option<[u64; 3]>,
    /// Whether the fabric has this session on its list to serve.
    pub listed: bool,
}

impl Session {
    pub fn new(index: usize, role: Role, shared: &mut Shared) -> Self {
        let offer = shared.ports.offer(shared.now);
        let mut session = Self {
            index,
            role,
            phase: Phase::Greeting,
            faults: offer.lacks.clone(),
            offer,
            paths: Vec::new(),
            search: Search::default(),
            proposals: RateLimit::default(),
            active: None,
            trial: None,
            former_token: None,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            reported: 0,
            violation: None,
            control_queue: VecDeque::new(),
            announced: false,
            awaited: None,
            listed: false,
        };
        session.send_control(&Control::Offer(session.offer.clone()), shared);
        if session.offer.ports.is_empty() {
            session.end(Event::Refused, shared);
        }
        session
    }

    fn send_control(&mut self, message: &Control, shared: &mut Shared) {
        self.control_queue.push_back(message.encode());
        self.announce(shared);
        if self.control_queue.len() > MAX_QUEUED_CONTROL {
            self.violation = Some(Violation("it keeps asking and never reads the answers"));
        }
    }

    fn announce(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.announced, true) {
            shared.events.push_back((self.index, Event::Control));
        }
    }

    /// The next message for the socket. Pieces of the stream are taken only here, and not queued,
    /// so that a full socket stops the sender.
    pub fn next_control(&mut self) -> Option<Vec<u8>> {
        let message = self.control_queue.pop_front().or_else(|| {
            let range = (self.is_on_socket() && self.outbound.unsent() > 0)
                .then(|| self.outbound.take(SOCKET_PIECE))?;
            let mut message = Control::Data(range.start, &[]).encode();
            let header = message.len();
            message.resize(header + (range.end - range.start) as usize, 0);
            self.outbound.copy(range.start, &mut message[header..]);
            Some(message)
        });
        self.announced &= message.is_some();
        message
    }

    pub fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.active.iter_mut().chain(&mut self.trial)
    }

    fn close(&self, link: Option<Link>, shared: &mut Shared) {
        let Some(link) = link else { return };
        let port = shared.ports.find(link.local.domain);
        let undone = link.close(port, shared.now).into_iter();
        shared
            .events
            .extend(undone.map(|(id, ending)| (self.index, Event::Transferred(id, ending))));
    }

    pub fn close_links(&mut self, shared: &mut Shared) {
        for link in [self.active.take(), self.trial.take()] {
            self.close(link, shared);
        }
    }

    fn end(&mut self, event: Event, shared: &mut Shared) {
        self.close_links(shared);
        (self.phase, self.search) = (Phase::Over, Search::default());
        shared.events.push_back((self.index, event));
    }

    fn progress(&self) -> [u64; 3] {
        let delivered = self.active.as_ref().map_or(0, |link| link.delivered);
        [self.outbound.unsent(), self.outbound.acknowledged(), delivered]
    }

    /// Asks for an [`Event::Moved`] when the stream next advances.
    pub fn await_move(&mut self) {
        self.awaited.get_or_insert(self.progress());
    }

    /// Whether the stream goes through the socket at present.
    pub fn is_on_socket(&self) -> bool {
        self.phase == Phase::Running && self.active.is_none() && self.role.socket_carries
    }

    /// Records a packet. Acting on it is left to [`Self::serve`], because no link may be closed
    /// while its buffers are being read.
    pub fn on_packet(&mut self, packet: &Packet, bytes: &[u8], now: Instant) {
        let bytes = if packet.has(Packet::PADDED) { &[] } else { bytes };
        let mut links = self.active.iter_mut().chain(&mut self.trial);
        let result = match links.find(|link| link.local.terms.token == packet.token) {
            Some(link) => {
                link.received_stream |= !bytes.is_empty();
                link.receive(packet, &mut self.outbound, self.role.leads, now)
            }
            None if self.former_token == Some(packet.token) => Ok(()),
            None => return,
        };
        let result = result.and_then(|()| self.inbound.accept(packet.position, bytes));
        self.violation = self.violation.or(result.err());
    }

    pub fn on_control(&mut self, bytes: &[u8], shared: &mut Shared) {
        if self.phase == Phase::Over {
            return;
        }
        let message = Control::decode(bytes).ok_or(Violation("it sent a malformed verbs message"));
        if let Err(violation) = message.and_then(|message| self.handle_control(message, shared)) {
            self.end(Event::Violated(violation), shared);
        }
    }

    fn handle_control(&mut self, message: Control, shared: &mut Shared) -> Result<(), Violation> {
        let on_trial =
            |session: &Self, attempt| session.trial.as_ref().is_some_and(|l| l.attempt == attempt);
        match (message, self.phase, self.role.leads) {
            (Control::Offer(theirs), Phase::Greeting, _) => self.compare(&theirs, shared),
            (Control::Propose(attempt, path, end), Phase::Choosing | Phase::Running, false) => {
                let previous = self.trial.take();
                self.close(previous, shared);
                let offered = |port: &paths::PortOffer| {
                    port.name == path.local && port.transports[path.transport as usize]
                };
                if !self.offer.ports.iter().any(offered) {
                    return Err(Violation("it proposed a port that was not offered"));
                }
                if !self.proposals.take(self.paths.len(), shared.now) {
                    let fault = Fault::new(Cause::Failed, "paths were proposed too often");
                    self.send_control(&Control::Down(attempt, path.transport, fault), shared);
                    return Ok(());
                }
                if self.begin_trial(path, attempt, shared).is_some() {
                    self.connect_trial(end, shared);
                }
                self.proposals.finished(Instant::now());
            }
            (Control::Accept(attempt, end), _, true) if on_trial(self, attempt) => {
                self.connect_trial(end, shared);
            }
            (Control::Chosen(attempt), _, false) if on_trial(self, attempt) => self.promote(shared),
            // The leader has chosen a link that has since failed here, and will hear of that.
            (Control::Chosen(_), Phase::Choosing, false) => self.switch(None, shared),
            (Control::Accept(..), _, true) | (Control::Chosen(_), _, false) => {}
            (Control::Down(attempt, transport, fault), ..) => {
                shared.ports.check();
                self.lose(attempt, transport, fault.at("on the peer"), shared);
            }
            (Control::Exhausted, _, false) => self.give_up(shared),
            (Control::Probe(attempt), ..) => {
                shared.ports.check();
                self.send_control(&Control::ProbeReply(attempt), shared);
            }
            (Control::ProbeReply(attempt), ..) => {
                self.links()
                    .filter(|link| link.attempt == attempt)
                    .for_each(|l| l.on_probe_reply(shared.now));
            }
            (Control::Data(position, bytes), Phase::Running, _) => {
                self.inbound.accept(position, bytes)?;
                if self.inbound.received() - self.reported >= SOCKET_PIECE as u64 {
                    self.reported = self.inbound.received();
                    self.send_control(&Control::Received(self.reported), shared);
                }
            }
            (Control::Received(position), ..) => self.outbound.acknowledge(position)?,
            _ => return Err(Violation("it sent a verbs message out of turn")),
        }
        Ok(())
    }

    fn compare(&mut self, theirs: &Offer, shared: &mut Shared) {
        self.paths = paths::rank(&self.offer.ports, &theirs.ports);
        for transport in Transport::ALL {
            if self.paths.iter().all(|path| path.transport != transport) {
                let reason = "the two sides share no link layer, kind of GID or partition";
                let lack = theirs.lacks[transport as usize].as_ref().map(|f| f.at("on the peer"));
                let fault = lack.unwrap_or_else(|| Fault::new(Cause::NoPath, reason));
                self.faults[transport as usize].get_or_insert(fault);
            }
        }
        self.phase = Phase::Choosing;
        if self.paths.is_empty() {
            self.end(Event::Refused, shared);
        } else {
            self.search.due = self.role.leads.then_some(shared.now);
        }
    }

    /// Makes this end of `path`, or tells the peer why not.
    fn begin_trial(&mut self, path: Path, attempt: u32, shared: &mut Shared) -> Option<End> {
        let transport = path.transport;
        match shared.ports.link(path, attempt, self.index, self.role.trusts) {
            Ok(link) => Some(self.trial.insert(link).local),
            Err(fault) => {
                self.send_control(&Control::Down(attempt, transport, fault.clone()), shared);
                self.record_fault(transport, fault);
                None
            }
        }
    }

    fn connect_trial(&mut self, remote: End, shared: &mut Shared) {
        let Some(link) = self.trial.as_mut().filter(|link| link.remote.is_none()) else { return };
        let Some(port) = shared.ports.find(link.local.domain) else { return };
        let result = link.connect(port, remote, self.role.leads);
        link.note(result);
        if let (None, false) = (&link.fault, self.role.leads) {
            let accept = Control::Accept(link.attempt, link.local);
            self.send_control(&accept, shared);
        }
    }

    fn promote(&mut self, shared: &mut Shared) {
        let Some(link) = self.trial.take() else { return };
        self.faults[link.path.transport as usize] = None;
        if self.role.leads {
            self.send_control(&Control::Chosen(link.attempt), shared);
            self.search.passed(shared.now);
        }
        self.switch(Some(link), shared);
    }

    fn switch(&mut self, link: Option<Link>, shared: &mut Shared) {
        let carrier = link.as_ref().map(|link| link.path.transport);
        shared.events.push_back((self.index, Event::Carrier(carrier)));
        let previous = std::mem::replace(&mut self.active, link);
        self.former_token =
            previous.as_ref().map(|link| link.local.terms.token).or(self.former_token);
        self.close(previous, shared);
        self.outbound.rewind();
        self.phase = Phase::Running;
    }

    fn record_fault(&mut self, transport: Transport, fault: Fault) {
        if self.active.as_ref().is_none_or(|link| link.path.transport != transport) {
            self.faults[transport as usize] = Some(fault);
        }
    }

    fn lose(&mut self, attempt: u32, transport: Transport, fault: Fault, shared: &mut Shared) {
        let trial = self.trial.take_if(|link| link.attempt == attempt);
        let mut search_on = trial.is_some();
        self.close(trial, shared);
        if self.active.as_ref().is_some_and(|link| link.attempt == attempt) {
            self.switch(None, shared);
            let is_limited = self.role.leads && !self.role.socket_carries;
            self.search.lost(is_limited.then_some(shared.ports.settings.peer_timeout), shared.now);
            search_on = self.trial.is_none();
        }
        self.record_fault(transport, fault);
        if search_on && self.role.leads {
            self.search.due = Some(shared.now);
        }
    }

    /// Proposes the next path that beats the active one, or ends this round.
    fn search(&mut self, shared: &mut Shared) {
        let is_active = |path: &Path| self.active.as_ref().is_some_and(|link| link.path == *path);
        let limit = self.paths.iter().position(is_active).unwrap_or(self.paths.len());
        while let Some((rank, attempt)) = self.search.next(limit, shared.now) {
            let path = self.paths[rank].clone();
            if let Some(end) = self.begin_trial(path.clone(), attempt, shared) {
                let path = Path { local: path.remote, remote: path.local, ..path };
                return self.send_control(&Control::Propose(attempt, path, end), shared);
            }
        }
        if self.phase == Phase::Choosing || self.search.is_exhausted() {
            self.send_control(&Control::Exhausted, shared);
            return self.give_up(shared);
        }
        self.search.end_round(shared.now);
    }

    fn give_up(&mut self, shared: &mut Shared) {
        let faults = self.faults.iter().flatten();
        let event = match faults.min_by_key(|fault| fault.cause == Cause::Disabled) {
            Some(fault) if self.phase == Phase::Running => Event::Lost(fault.clone()),
            _ if self.phase == Phase::Running => {
                Event::Violated(Violation("it gave up a sound link"))
            }
            _ => Event::Refused,
        };
        self.end(event, shared);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let links = self.active.iter().chain(&self.trial);
        links.filter_map(Link::deadline).chain(self.search.deadline()).min()
    }

    /// Does all that can be done now. True if it has to be called again even if no event or timer
    /// asks for that.
    pub fn serve(&mut self, shared: &mut Shared) -> bool {
        if self.phase == Phase::Over {
            return false;
        }
        // The leader's stream can arrive before its `Chosen` message on the socket, and proves just
        // as well that the trial has passed.
        let passed =
            |link: &Link| link.received_stream || self.role.leads && link.has_passed_trial();
        if self.trial.as_ref().is_some_and(passed) {
            self.promote(shared);
        }
        let frames = self.inbound.take(|| shared.spare.pop().unwrap_or_default());
        match self.violation.map_or(frames, Err) {
            Ok(frames) => shared.events.extend(frames.map(|f| (self.index, Event::Frames(f)))),
            Err(violation) => self.end(Event::Violated(violation), shared),
        }
        let crowded_out = self.drive(true, shared) | self.drive(false, shared);
        if self.search.take_due(shared.now) {
            self.search(shared);
        }
        if self.is_on_socket() && self.outbound.unsent() > 0 {
            self.announce(shared);
        }
        if self.awaited.is_some_and(|then| then != self.progress()) {
            self.awaited = None;
            shared.events.push_back((self.index, Event::Moved));
        }
        crowded_out
    }

    fn drive(&mut self, active: bool, shared: &mut Shared) -> bool {
        let Some(link) = (if active { &mut self.active } else { &mut self.trial }) else {
            return false;
        };
        let Some(port) = shared.ports.find(link.local.domain) else { return false };
        let (attempt, now) = (link.attempt, shared.now);
        let mut probe = false;
        if link.fault.is_none() && port.fault.is_none() {
            let mut result = link.pump(port, &mut self.outbound, active, now, &mut shared.counters);
            if let Some(wanted) = link.watch(port, self.role.leads, now) {
                probe = wanted;
                result = result.and(link.pump(
                    port,
                    &mut self.outbound,
                    active,
                    now,
                    &mut shared.counters,
                ));
            }
            link.note(result);
        }
        if link.fault.is_some() {
            // The port's state says more than a failed request does.
            port.check();
        }
        let crowded_out = link.is_crowded_out(port);
        if let Some(fault) = port.fault.as_ref().or(link.fault.as_ref()).cloned() {
            let transport = link.path.transport;
            self.send_control(&Control::Down(attempt, transport, fault.clone()), shared);
            self.lose(attempt, transport, fault, shared);
        } else if probe {
            self.send_control(&Control::Probe(attempt), shared);
        }
        crowded_out
    }
}
