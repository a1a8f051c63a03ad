//! Starts, races and times out all of a worker's handshakes.

mod admission;
mod choice;
mod handover;
mod lanes;
mod names;
mod offers;
mod steps;
mod timeouts;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::silence::Silence;
use ucr_transports::sys::{descriptor, socket};

use self::admission::Pause;
use self::handover::Handovers;
use self::names::Pending;
use self::offers::Offers;
use super::address::Address;
use super::attempt::{Abandoned, Attempt, Awaiting, Origin, Then};
use super::dial::{Dial, RETRY_PERIOD};
use super::fabric::WorkerFabric;
use super::listeners::{Client, Listeners, hang_up, say};
use super::local::Local;
use super::message::{Hello, Invitation, Message};
use super::network::MOST_WAYS;
use super::random;
use super::room::Rooms;
use super::route::Route;
use crate::error::{Error, Result};
use crate::log::log;
use crate::proto::connection::Identity;
use crate::proto::id::{PeerId, WorkerId};
use crate::proto::node::Node;
use crate::token::Token;

/// How long a route has the race to itself.
const HEAD_START: Duration = Duration::from_millis(250);
/// The same once an earlier route's host has not answered in that time.
const SHORT_HEAD_START: Duration = Duration::from_millis(40);

const STRANGER: Identity =
    Identity { worker: None, is_stranger: true, is_same_user: false, sessions: (0, 0) };

fn add_peer(node: &mut Node, worker: WorkerId) -> Result<PeerId> {
    let name = node.name_of(worker);
    let id = node.add_peer(name, Identity { worker: Some(worker), ..Identity::default() })?;
    note_rank(node, worker);
    Ok(id)
}

/// Has the errors of the latest connection with a worker carry that worker's rank.
fn note_rank(node: &mut Node, worker: WorkerId) {
    if let (Some(rank), Some(peer)) = (node.rank_of(worker), node.peer_of(worker)) {
        peer.wire().set_rank(rank);
    }
}

pub struct Connector {
    pub local: Local,
    pub listeners: Listeners,
    poller: Arc<Poller>,
    fabric: Option<WorkerFabric>,
    /// Peers that are not dialled before their first use.
    dormant: HashMap<PeerId, Arc<Address>>,
    offers: Offers,
    lookups: HashMap<(String, u16), Pending>,
    attempts: Slab<Attempt>,
    dials: HashMap<PeerId, Dial>,
    /// Invitations that this side has issued, with their secrets.
    tickets: HashMap<u64, (PeerId, u128)>,
    rooms: Rooms,
    handovers: Handovers,
    /// The latest invited clients that have had to make way.
    dismissed: VecDeque<PeerId>,
    pause: Option<Pause>,
    now: Duration,
    /// When any attempt last began or made a step.
    stepped_at: Duration,
    /// More attempts may be due for a look than the last call had time for.
    has_further_looks: bool,
}

impl Connector {
    pub fn new(local: Local, poller: Arc<Poller>) -> Result<Self> {
        let listeners = Listeners::open(&local, poller.clone())?;
        let (fabric, dormant, attempts, dials, tickets) = Default::default();
        let (rooms, dismissed, pause, now, stepped_at) = Default::default();
        Ok(Self {
            local,
            listeners,
            poller,
            fabric,
            dormant,
            offers: Offers::default(),
            lookups: HashMap::new(),
            attempts,
            dials,
            tickets,
            rooms,
            handovers: Handovers::default(),
            dismissed,
            pause,
            now,
            stepped_at,
            has_further_looks: false,
        })
    }

    /// The worker's fabric, whose descriptor can be readable even without peers.
    pub fn any_fabric(&self) -> Option<&WorkerFabric> {
        self.fabric.as_ref()
    }

    /// The worker's fabric, while it has peers.
    pub fn fabric(&self) -> Option<&WorkerFabric> {
        self.fabric.as_ref().filter(|fabric| fabric.lock().has_peers())
    }

    /// Tells the time by which handshakes time out. It must never go back.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// The peer at `address`. Unless that is connected already it is dormant, until it is dialled.
    pub fn find_or_add(&mut self, node: &mut Node, address: &Address) -> Result<PeerId> {
        let (id, dormant) = self.find(node, address)?;
        dormant.inspect(|address| self.note_address(node, address));
        Ok(id)
    }

    /// The peer, and its address if it is dormant and that is new.
    fn find(
        &mut self,
        node: &mut Node,
        address: &Address,
    ) -> Result<(PeerId, Option<Arc<Address>>)> {
        let (id, is_new) = match node.peer_of(address.id).filter(|peer| peer.is_current()) {
            Some(peer) => (peer.id(), false),
            None if address.id == self.local.address.id => {
                return Ok((self.open_looped(node)?, None));
            }
            None => (add_peer(node, address.id)?, true),
        };
        let is_dormant = is_new || self.dials.get(&id).is_some_and(|dial| dial.target.is_none());
        // Nothing tells which of two addresses is the later, so both are tried.
        self.dials.get_mut(&id).and_then(|dial| dial.learn(address));
        let address = match self.dormant.get(&id) {
            Some(known) if known.secret == address.secret => known.joined(address),
            _ => is_dormant.then(|| address.clone()),
        };
        let address = address.map(Arc::new);
        self.dormant.extend(address.clone().map(|address| (id, address)));
        Ok((id, address))
    }

    #[inline]
    pub fn is_dormant(&self, id: PeerId) -> bool {
        !self.dormant.is_empty() && self.dormant.contains_key(&id)
    }

    /// Whether a peer is dormant and no handshake with it is under way.
    pub fn is_untouched(&self, id: PeerId) -> bool {
        self.is_dormant(id) && !self.dials.contains_key(&id)
    }

    pub fn dial_dormant(&mut self, node: &mut Node, id: PeerId) {
        if let Some(address) = self.dormant.remove(&id) {
            self.start_dial(node, id, &address);
        }
    }

    /// The dial is only an offer if the peer is still dormant. Otherwise it takes an offer over.
    fn start_dial(&mut self, node: &mut Node, id: PeerId, address: &Arc<Address>) {
        let dial = self.dials.entry(id).or_default();
        dial.heard_at = self.now;
        if dial.target.is_none() {
            dial.aim_at(&self.local, address);
        }
        if !self.dormant.contains_key(&id) {
            dial.allow_callback(&self.local, node.rank_of(address.id).is_some(), self.now);
        }
        self.carry_on(node, id);
    }

    /// Invites a client that has asked to be let in.
    pub fn admit(
        &mut self,
        node: &mut Node,
        Client { mut channel, from, listener, .. }: Client,
    ) -> Result<PeerId> {
        let (ticket, secret) = (random()? as u64, random()?);
        let id = node.add_peer(format!("client {from}"), STRANGER)?;
        say(
            &mut channel,
            &Message::Invite(Invitation {
                worker: self.local.address.id,
                ticket,
                secret,
                lanes: self.local.lanes,
            }),
        );
        self.tickets.insert(ticket, (id, secret));
        self.dial_of(id).ticket = Some(ticket);
        let origin = Origin::Accepted { listener };
        if let Err(error) = self.begin(channel, Awaiting::Hello, Some(id), origin) {
            self.give_up(node, id, &not_set_up(error));
        }
        Ok(id)
    }

    fn dial_of(&mut self, id: PeerId) -> &mut Dial {
        self.dials.entry(id).or_insert_with(|| Dial::new(self.now))
    }

    fn begin(
        &mut self,
        channel: Channel,
        awaiting: Awaiting,
        peer: Option<PeerId>,
        origin: Origin,
    ) -> io::Result<usize> {
        let (index, now) = (self.attempts.vacant_key(), self.now);
        if !channel.is_local() {
            socket::tune_tcp(channel.socket(), self.local.host.config.peer_timeout)?;
        }
        let watches_writes = channel.has_backlog();
        self.poller.add(channel.socket(), Token::Attempt(index).encode(), watches_writes)?;
        // This side's own dials take no room, or workers that all dial at once would deadlock.
        if let Origin::Accepted { listener } = origin {
            let is_public = peer.is_some() || self.listeners.queue(listener).is_some();
            self.rooms.get(is_public).enter((now, index), listener, channel.socket());
        }
        if let Some(peer) = peer {
            self.dial_of(peer).attempts.push(index);
        }
        self.stepped_at = now;
        Ok(self.attempts.insert(Attempt {
            channel,
            awaiting,
            peer,
            origin,
            steps: 0,
            since: now,
            next_look: now + RETRY_PERIOD,
            silence: Silence::default(),
            gauge: None,
            watches_writes,
        }))
    }

    /// Sends the first message on a dialled socket.
    fn greet(&self, channel: &mut Channel, target: Option<Invitation>) -> Result<Awaiting> {
        let Some(target) = target else {
            say(channel, &Message::Request);
            return Ok(Awaiting::Invite);
        };
        let hello =
            Hello { target: target.ticket, dialer: self.local.address.id, nonce: random()? };
        say(channel, &Message::Hello(hello));
        Ok(Awaiting::Welcome(hello))
    }

    /// Does what a peer needs next: commits to an attempt, starts one, or gives up.
    fn carry_on(&mut self, node: &mut Node, id: PeerId) -> Option<()> {
        let now = self.now;
        loop {
            let dial =
                self.dials.get_mut(&id).filter(|it| it.committed.is_none() && !it.is_resolving)?;
            let attempts = || dial.attempts.iter().map(|&index| (index, &self.attempts[index]));
            let proved = attempts().find(|(_, attempt)| {
                matches!(attempt.awaiting, Awaiting::Commit { leads: true, .. })
            });
            if let Some((index, _)) = proved {
                return self.commit(node, id, index);
            }
            let reserve = attempts()
                .find(|(_, attempt)| matches!(attempt.awaiting, Awaiting::Turn))
                .map(|(index, _)| index);
            // A unix socket with the peer's name is the peer; a TCP socket may be anybody until proved.
            let promising = attempts()
                .any(|(_, it)| it.channel.is_local() || it.is_proved() || it.has_requested());
            let racing = dial.attempts.len() > usize::from(reserve.is_some());
            if promising || self.choose(node, id) {
                return None;
            }
            let dial = self.dials.get(&id)?;
            if now < dial.rests_until
                || racing && (now < dial.next_route_at || self.spares_descriptors(id, dial))
            {
                return None;
            }
            let dial = self.dials.get_mut(&id)?;
            let target = dial.target;
            match (dial.open_next(&self.local), reserve) {
                (Some((route, channel)), _) => self.race(id, route, channel),
                (None, _) if racing || !dial.routes.is_empty() => return None,
                (None, Some(index)) => {
                    let mut attempt = self.attempts.remove(index);
                    attempt.awaiting =
                        self.greet(&mut attempt.channel, target).unwrap_or(Awaiting::Profile);
                    // A slab hands out the key that was freed last.
                    self.attempts.insert(attempt);
                    return None;
                }
                (None, None) if dial.come_back(now) => {}
                (None, None) if dial.wait_for_call(now) => return None,
                (None, None) => {
                    let verdict = dial.verdict();
                    return self.give_up(node, id, &verdict);
                }
            }
        }
    }

    /// Whether a dial makes do with the sockets that it has, since handshakes hold many. Each busy
    /// peer would otherwise cost a descriptor for every way to it.
    fn spares_descriptors(&self, id: PeerId, dial: &Dial) -> bool {
        let config = &self.local.host.config;
        // After this long, what has taken the call may be a stranger.
        let patience = config.peer_timeout.min(config.connect_timeout / 2);
        let seems_busy = || {
            self.now - dial.heard_at < patience
                && dial.attempts.iter().any(|&index| self.attempts[index].is_connected())
        };
        !dial.routes.is_empty()
            && self.attempts.len() as u64 >= descriptor::limit() / 4
            && (self.is_dormant(id) || seems_busy())
    }

    /// Lets a socket that has just been dialled join a peer's race.
    fn race(&mut self, id: PeerId, route: Route, mut channel: Channel) {
        let target = self.dial_of(id).target.filter(|_| !matches!(route, Route::Listener(_)));
        let greeted = self.greet(&mut channel, target);
        let is_hanging = |&index: &usize| !self.attempts[index].is_connected();
        let earlier = self.dials.get(&id).map_or(&[][..], |dial| &dial.attempts);
        let head_start = match route {
            // On this host a busy peer is likelier than a decoy.
            Route::Tcp(way) if way.stays_home() => 8 * HEAD_START,
            _ if !earlier.is_empty() && earlier.iter().all(is_hanging) => SHORT_HEAD_START,
            _ => HEAD_START,
        };
        // Even the last route starts while half of the time is left.
        let longest = self.local.host.config.connect_timeout / (2 * MOST_WAYS as u32);
        self.dial_of(id).next_route_at = self.now + head_start.min(longest);
        let begun = greeted.and_then(|awaiting| {
            self.begin(channel, awaiting, Some(id), Origin::Dialled(route)).map_err(not_set_up)
        });
        let now = self.now;
        match begun {
            Ok(index) => _ = self.settle_on(index),
            Err(error) => self.dial_of(id).failed(Some(route), error.into(), now),
        }
    }

    /// Ends a dialled attempt that has not failed, and plans its route again.
    fn put_off(&mut self, id: PeerId, index: usize) {
        let route = self.discard(index).and_then(|attempt| attempt.route());
        let dial = self.dial_of(id);
        dial.attempts.retain(|&other| other != index);
        route.inspect(|&route| dial.routes.push_front(route));
    }

    fn give_up(&mut self, node: &mut Node, id: PeerId, why: &Error) -> Option<()> {
        let address = self.dormant.remove(&id);
        self.forget(id);
        // One without an endpoint is not kept, since nothing would ever close it.
        node.add_handle(id);
        let has_endpoint = !node.drop_handle(id);
        if let Some(address) = address.filter(|_| has_endpoint) {
            // Only an offer or the peer's own dial has failed, which no operation waits for.
            return self.dormant.insert(id, address).map(drop);
        }
        let wire = node.peer(id)?.wire();
        wire.fail_with(wire.attribute(why));
        node.attend(id);
        Some(())
    }

    /// Drops whatever is under way for a peer.
    pub fn forget(&mut self, id: PeerId) -> Option<Dial> {
        self.dormant.remove(&id);
        let dial = self.dials.remove(&id)?;
        for &index in &dial.attempts {
            self.discard(index);
        }
        dial.ticket.and_then(|ticket| self.tickets.remove(&ticket));
        Some(dial)
    }

    /// Stops listening, and hangs up on the callers that are nobody's yet.
    pub fn shut_down(&mut self) {
        self.listeners.close_all();
        self.offers = Offers::default();
        let unknown = self.attempts.iter().filter(|(_, attempt)| attempt.peer.is_none());
        for index in unknown.map(|(index, _)| index).collect::<Vec<_>>() {
            self.discard(index);
        }
    }

    /// Takes an attempt out of the tables. Its socket stays in the poller.
    fn remove(&mut self, index: usize) -> Option<Attempt> {
        self.attempts.try_remove(index).inspect(|attempt| self.rooms.leave((attempt.since, index)))
    }

    fn discard(&mut self, index: usize) -> Option<Attempt> {
        let attempt = self.remove(index)?;
        self.poller.remove(attempt.channel.socket());
        hang_up(attempt.channel.socket());
        Some(attempt)
    }

    fn abandon(&mut self, node: &mut Node, index: usize, abandoned: Abandoned) -> Option<()> {
        log!(debug, "a handshake ended: {}", abandoned.why);
        // The socket is closed first, since the next route may need its descriptor.
        let (id, route) = self.discard(index).and_then(|it| Some((it.peer?, it.route())))?;
        let dial = self.dials.get_mut(&id)?;
        dial.attempts.retain(|&other| other != index);
        if dial.committed.take_if(|committed| *committed == index).is_some() {
            node.peer(id)?.uncommit();
            node.attend(id);
        }
        dial.next_route_at = Duration::ZERO;
        if let Then::Fail(kind) = abandoned.then {
            let error = Error::new(kind, abandoned.why).with_errno(abandoned.errno);
            return self.give_up(node, id, &error);
        }
        dial.failed(route, abandoned, self.now);
        self.carry_on(node, id)
    }
}

fn not_set_up(error: io::Error) -> Error {
    Error::system("set up a socket", error)
}
