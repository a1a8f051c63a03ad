//! Everything about one peer: carrying the stream, failing over and coming back.

mod choosing;
mod remote;

use std::collections::VecDeque;
use std::time::Instant;

use slab::Slab;

use self::remote::Unfinished;
use super::Transport;
use super::address::PortName;
use super::control::{Control, Offer};
use super::fault::Fault;
use super::link::{Link, Turn};
use super::paths::LARGEST_MTU;
use super::ports::Ports;
use super::rdma::Ending;
use super::receives::Received;
use super::search::{RateLimit, Search};
use super::sends::Counters;
use super::watchdog::Tick;
use crate::frame::Header;
use crate::lane::Effort;
use crate::reliable::{Arrived, Buffer, Inbound, Outbound, Violation};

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
    /// Whether the socket may carry frames while there is no link. The same on both sides.
    pub socket_carries: bool,
}

/// A link that is in use, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its transport.
    pub transport: Transport,
    /// This side's port and the peer's.
    pub ports: [String; 2],
    /// Its MTU, if that is lower than the ports' because larger packets did not get through.
    pub lowered_mtu: Option<u32>,
}

/// What the worker has to know or do about a peer.
#[derive(Debug)]
pub enum Event {
    /// [`Fabric::next_control`](super::Fabric::next_control) has something for the peer's socket.
    Control,
    /// From now on frames go by this transport, or with `None` by the socket or not at all.
    /// The first such event says that frames may be sent.
    Carrier(Option<Transport>),
    /// A further rail has been added, or has failed for this reason.
    Rails(Option<Fault>),
    /// No path passed its trials, so the fabric will never carry anything for this peer.
    Refused,
    /// The stream has moved on since a frame was refused or held, or a flush was unfinished.
    Moved,
    /// These bytes are the next of the peer's stream.
    Bytes(Arrived),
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
    pub now: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Waiting for the peer's offer.
    Greeting,
    Choosing,
    /// No path has passed yet, and frames go through the socket as on the tcp lane.
    Meanwhile,
    /// Frames go into the stream.
    Running,
    /// Refused, lost or violated: nothing happens any more.
    Over,
}

pub struct Session {
    index: usize,
    role: Role,
    phase: Phase,
    /// The peer's frames come on the socket as they are, and not in its stream.
    reads_socket: bool,
    offer: Offer,
    /// The most links that both sides want.
    max_rails: usize,
    /// When the peer's offer came.
    began: Instant,
    search: Search,
    proposals: RateLimit,
    /// The links in use. The first carries the stream, and the others end with it.
    rails: Vec<Link>,
    trial: Option<Link>,
    /// The flow label of the first rail. Those of the others follow it.
    flow: u16,
    /// The serial numbers of devices, each with the number that keys for it have towards this peer.
    domains: Vec<(u32, u32)>,
    last_domain: u32,
    transfers: Slab<Unfinished>,
    /// The token of the link that carried the stream before. The device may have acknowledged packets
    /// on it that are read only now, and their sender may have gone.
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
    pub effort: Effort,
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
            reads_socket: false,
            faults: offer.lacks.clone(),
            offer,
            max_rails: 1,
            began: shared.now,
            search: Search::default(),
            proposals: RateLimit::default(),
            rails: Vec::new(),
            trial: None,
            // Any will do, but it has to vary, lie below 2^14 and not be 0.
            flow: (getrandom::u32().unwrap_or(0) % 2047 + 1) as u16 * 8,
            domains: Vec::new(),
            last_domain: 0,
            transfers: Slab::new(),
            former_token: None,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            reported: 0,
            violation: None,
            control_queue: VecDeque::new(),
            announced: false,
            awaited: None,
            effort: Effort::default(),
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
            let range = self.is_on_socket().then(|| self.outbound.take(SOCKET_PIECE))?;
            let (buffer, bytes) = self.outbound.locate(&range)?;
            Some(Control::Data(range.start, buffer.read(bytes)).encode())
        });
        self.announced &= message.is_some();
        message
    }

    /// The link that carries the stream.
    pub fn active(&mut self) -> Option<&mut Link> {
        self.rails.first_mut()
    }

    pub fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.rails.iter_mut().chain(&mut self.trial)
    }

    pub fn routes(&self) -> Vec<Route> {
        let route = |link: &Link| {
            let path = &link.plan.path;
            let ports = [&path.local.port, &path.remote.port].map(PortName::to_string);
            let lowered_mtu = Some(path.mtu).filter(|mtu| *mtu < LARGEST_MTU);
            Route { transport: path.transport, ports, lowered_mtu }
        };
        self.rails.iter().map(route).collect()
    }

    fn close(&mut self, links: impl IntoIterator<Item = Link>, shared: &mut Shared) {
        for link in links {
            let port = shared.ports.find(link.port);
            for (key, ending) in link.close(port) {
                self.end_part(key, ending, shared);
            }
        }
    }

    pub fn close_links(&mut self, shared: &mut Shared) {
        let links = std::mem::take(&mut self.rails).into_iter().chain(self.trial.take());
        self.close(links, shared);
    }

    fn end(&mut self, event: Event, shared: &mut Shared) {
        self.close_links(shared);
        self.outbound.rewind();
        (self.phase, self.search) = (Phase::Over, Search::default());
        shared.events.push_back((self.index, event));
    }

    fn progress(&self) -> [u64; 3] {
        let delivered = self.rails.first().map_or(0, |link| link.delivered);
        [self.outbound.unsent(), self.outbound.acknowledged(), delivered]
    }

    /// Asks for an [`Event::Moved`] when the stream next advances.
    pub fn await_move(&mut self) {
        self.awaited.get_or_insert(self.progress());
    }

    /// Whether the stream goes through the socket at present.
    pub fn is_on_socket(&self) -> bool {
        self.phase == Phase::Running && self.rails.is_empty() && self.role.socket_carries
    }

    /// Whether the peer's frames come on the socket as they are.
    pub fn reads_socket(&self) -> bool {
        self.reads_socket
    }

    /// Whether this side's frames go on the socket as they are.
    pub fn writes_socket(&self) -> bool {
        // A search that has ended in vain leaves them there, also before the lane has heard of that.
        self.reads_socket && self.phase != Phase::Running
    }

    /// Adds a frame to the stream, in memory that the link sends from if there is any.
    pub fn push(&mut self, header: Header, payload: [&[u8]; 2], shared: &mut Shared) {
        let link = self.rails.first();
        let room = link.map_or(SOCKET_PIECE, Link::room);
        let supply = || {
            let registered = link.and_then(|link| shared.ports.find(link.port)?.pool.take());
            registered.unwrap_or_else(|| Buffer::plain(vec![0; room].into()))
        };
        self.outbound.push(header, payload, room, supply);
        self.effort.copied += (Header::LEN + payload[0].len() + payload[1].len()) as u64;
    }

    /// Records a packet. Acting on it is left to [`Self::serve`].
    pub fn on_packet(&mut self, (packet, bytes): Received, now: Instant) {
        let mut links = self.rails.iter_mut().chain(&mut self.trial);
        let mut result = match links.find(|link| link.local.terms.token == packet.token) {
            Some(link) => {
                link.received_stream |= bytes.is_some();
                link.receive(&packet, &mut self.outbound, self.role.leads, now)
            }
            None if self.former_token == Some(packet.token) => Ok(()),
            None => return,
        };
        if let (Ok(()), Some(bytes)) = (result, bytes) {
            let is_early = packet.position > self.inbound.received();
            let copies = u64::from(!bytes.is_in_place()) + u64::from(is_early);
            self.effort.copied += copies * bytes.len() as u64;
            result = self.inbound.accept(packet.position, bytes);
        }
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
        match message {
            Control::Probe(attempt) => {
                shared.ports.open.iter_mut().for_each(|port| port.check_lately(shared.now));
                self.send_control(&Control::ProbeReply(attempt), shared);
            }
            Control::ProbeReply(attempt) => {
                let probed = self.links().filter(|link| link.plan.attempt == attempt);
                probed.for_each(|link| link.on_probe_reply(shared.now));
            }
            Control::Data(position, bytes) if self.phase == Phase::Running => {
                self.inbound.accept(position, Arrived::copy_of(bytes))?;
                if self.inbound.received() - self.reported >= SOCKET_PIECE as u64 {
                    self.reported = self.inbound.received();
                    self.send_control(&Control::Received(self.reported), shared);
                }
            }
            Control::Received(position) => self.outbound.acknowledge(position)?,
            message => return self.negotiate(message, shared),
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        let links = self.rails.iter().chain(&self.trial);
        links.filter_map(Link::deadline).chain(self.search.deadline()).min()
    }

    /// Does all that can be done now. True if it has to be called again even if no event or timer
    /// asks for that.
    pub fn serve(&mut self, shared: &mut Shared) -> bool {
        if self.phase == Phase::Over {
            return false;
        }
        self.judge_trial(shared);
        if let Some(violation) = self.violation {
            self.end(Event::Violated(violation), shared);
        }
        while let Some(bytes) = self.inbound.take() {
            shared.events.push_back((self.index, Event::Bytes(bytes)));
        }
        // A link that fails takes only later ones with it.
        let places = (0..=self.rails.len()).rev();
        let is_crowded_out = places.fold(false, |any, place| any | self.drive(place, shared));
        if self.search.take_due(shared.now) {
            self.propose(shared);
        }
        if self.is_on_socket() && self.outbound.unsent() > 0 {
            self.announce(shared);
        }
        if self.awaited.is_some_and(|then| then != self.progress()) {
            self.awaited = None;
            shared.events.push_back((self.index, Event::Moved));
        }
        is_crowded_out
    }

    /// Sends on one of [`Self::links`], and closes it if it has failed.
    fn drive(&mut self, place: usize, shared: &mut Shared) -> bool {
        let Some(link) = self.rails.iter_mut().chain(&mut self.trial).nth(place) else {
            return false;
        };
        let Some(port) = shared.ports.find(link.port) else { return false };
        let (attempt, now, mut tick) = (link.plan.attempt, shared.now, None);
        if link.fault.is_none() && port.fault.is_none() {
            let (stream, effort) = (&mut self.outbound, &mut self.effort);
            let turn = &mut Turn { stream, now, counters: &mut shared.counters, effort };
            let mut result = link.pump(port, turn);
            tick = link.watch(port, self.role.leads, now);
            if tick == Some(Tick::Ask) {
                result = result.and_then(|()| link.pump(port, turn));
            }
            link.note(result);
        }
        if link.fault.is_some() {
            // The port's state says more than a failed request does.
            port.check();
        }
        let is_crowded_out = link.is_crowded_out(port);
        if let Some(fault) = port.fault.as_ref().or(link.fault.as_ref()).cloned() {
            let transport = link.transport();
            self.send_control(&Control::Down(attempt, transport, fault.clone()), shared);
            self.lose(attempt, transport, fault, shared);
        } else if tick == Some(Tick::Probe) {
            self.send_control(&Control::Probe(attempt), shared);
        }
        is_crowded_out
    }
}
