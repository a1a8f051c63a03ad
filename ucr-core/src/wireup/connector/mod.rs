//! Starts, races and times out all of a worker's handshakes.

mod lanes;
mod steps;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::{clock, socket};

use super::address::Address;
use super::attempt::{Abandoned, Attempt, Awaiting};
use super::dial::{Dial, Route};
use super::fabric::WorkerFabric;
use super::listeners::{Client, Listeners, say};
use super::local::Local;
use super::message::{Hello, Invitation, Message};
use super::{establish, random};
use crate::error::{ErrorKind, Result};
use crate::log::log;
use crate::proto::connection::Identity;
use crate::proto::id::{PeerId, WorkerId};
use crate::proto::node::Node;
use crate::token::Token;

/// How long a route has the race to itself.
const HEAD_START: Duration = Duration::from_millis(250);
/// When room is short, a socket that has proved nothing for this long makes way.
const GRACE: Duration = Duration::from_millis(500);

const STRANGER: Identity =
    Identity { worker: None, is_stranger: true, is_same_user: false, sessions: (0, 0) };

fn add_peer(node: &mut Node, worker: WorkerId) -> Result<PeerId> {
    let rank = node.rank_of(worker).map(|rank| format!("rank {rank}"));
    let name = rank.unwrap_or_else(|| format!("peer {:08x}", worker.0 >> 32));
    node.add_peer(name, Identity { worker: Some(worker), ..Identity::default() })
}

pub struct Connector {
    pub local: Local,
    pub listeners: Listeners,
    poller: Arc<Poller>,
    fabric: Option<WorkerFabric>,
    /// Peers that are not dialled before their first use.
    dormant: HashMap<PeerId, Address>,
    attempts: Slab<Attempt>,
    dials: HashMap<PeerId, Dial>,
    /// Invitations that this side has issued, with their secrets.
    tickets: HashMap<u64, (PeerId, u128)>,
}

impl Connector {
    pub fn new(mut local: Local, poller: Arc<Poller>) -> Result<Self> {
        let listeners = Listeners::open(&mut local, poller.clone())?;
        let (fabric, dormant, attempts, dials, tickets) = Default::default();
        Ok(Self { local, listeners, poller, fabric, dormant, attempts, dials, tickets })
    }

    /// The worker's fabric, while it has peers.
    pub fn fabric(&self) -> Option<&WorkerFabric> {
        self.fabric.as_ref().filter(|fabric| fabric.lock().has_peers())
    }

    /// Whether anything here needs [`Self::on_time`].
    pub fn is_active(&self) -> bool {
        !self.attempts.is_empty() || !self.dials.is_empty() || self.listeners.is_paused()
    }

    /// Whether a handshake has made a step so lately that its next is worth polling for.
    pub fn has_lately_stepped(&self, now: Duration) -> bool {
        self.attempts.iter().any(|(_, attempt)| now < attempt.since + GRACE)
    }

    /// The peer at `address`. Unless that is connected already it is dormant, until it is dialled.
    pub fn find_or_add(&mut self, node: &mut Node, address: &Address) -> Result<PeerId> {
        let (id, is_new) = match node.peer_of(address.id).filter(|peer| peer.is_current()) {
            Some(peer) => (peer.id(), false),
            None if address.id == self.local.address.id => return self.open_looped(node),
            None => (add_peer(node, address.id)?, true),
        };
        if is_new || self.dials.get(&id).is_some_and(|dial| dial.target.is_none()) {
            self.dormant.insert(id, address.clone());
        }
        Ok(id)
    }

    #[inline]
    pub fn is_dormant(&self, id: PeerId) -> bool {
        !self.dormant.is_empty() && self.dormant.contains_key(&id)
    }

    /// Whether a peer is dormant and has not dialled this side either.
    pub fn is_untouched(&self, id: PeerId) -> bool {
        self.is_dormant(id) && !self.dials.contains_key(&id)
    }

    pub fn dial_dormant(&mut self, node: &mut Node, id: PeerId) {
        if let Some(address) = self.dormant.remove(&id) {
            self.dials.entry(id).or_default().aim_at(&self.local, &address);
            self.carry_on(node, id);
        }
    }

    /// Starts a connection to a listener.
    pub fn dial(&mut self, node: &mut Node, listener: SocketAddr) -> Result<PeerId> {
        let id = node.add_peer(format!("server {listener}"), STRANGER)?;
        self.dials.entry(id).or_default().routes.push_back(Route::Listener(listener));
        self.carry_on(node, id);
        Ok(id)
    }

    /// Invites a client that has asked to be let in.
    pub fn admit(
        &mut self,
        node: &mut Node,
        Client { mut channel, from, .. }: Client,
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
        self.dials.entry(id).or_default().ticket = Some(ticket);
        self.begin(channel, Awaiting::Hello, Some(id), None);
        self.carry_on(node, id);
        Ok(id)
    }

    fn begin(
        &mut self,
        channel: Channel,
        awaiting: Awaiting,
        peer: Option<PeerId>,
        route: Option<Route>,
    ) -> Option<usize> {
        let token = Token::Attempt(self.attempts.vacant_key()).encode();
        let tuned = if channel.is_local() {
            Ok(())
        } else {
            socket::tune_tcp(channel.socket(), self.local.host.config.peer_timeout)
        };
        let dial = peer.and_then(|peer| self.dials.get_mut(&peer));
        if let Err(error) =
            tuned.and_then(|()| self.poller.add(channel.socket(), token, channel.has_backlog()))
        {
            dial?.failures.push(format!("a socket could not be set up: {error}"));
            return None;
        }
        let index = self.attempts.insert(Attempt {
            channel,
            awaiting,
            peer,
            route,
            since: clock::coarse(),
        });
        if let Some(dial) = dial {
            dial.attempts.push(index);
        }
        Some(index)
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
        let now = clock::coarse();
        loop {
            let dial = self.dials.get_mut(&id).filter(|dial| dial.committed.is_none())?;
            let attempts = || dial.attempts.iter().map(|&index| (index, &self.attempts[index]));
            let proved = attempts().find(|(_, attempt)| {
                matches!(attempt.awaiting, Awaiting::Commit { leads: true, .. })
            });
            if let Some((index, _)) = proved {
                dial.committed = Some(index);
                node.peer(id)?.commit();
                let attempt = &mut self.attempts[index];
                if let Awaiting::Commit { profile, .. } =
                    std::mem::replace(&mut attempt.awaiting, Awaiting::Turn)
                {
                    attempt.awaiting = Awaiting::Ready(Box::new(establish::commit(
                        &self.local,
                        &mut attempt.channel,
                        *profile,
                    )));
                }
                return None;
            }
            let reserve = attempts()
                .find(|(_, attempt)| matches!(attempt.awaiting, Awaiting::Turn))
                .map(|(index, _)| index);
            // A unix socket with the peer's name is the peer; a TCP socket may be anybody until proved.
            let promising = attempts().any(|(_, attempt)| {
                attempt.channel.is_local()
                    || matches!(attempt.awaiting, Awaiting::Profile | Awaiting::Commit { .. })
            });
            let racing = dial.attempts.len() > usize::from(reserve.is_some());
            if promising || racing && now < dial.next_route_at {
                return None;
            }
            let target = dial.target;
            match (dial.open_next(&self.local), reserve) {
                (Some((route, mut channel)), _) => {
                    let greeted = self.greet(
                        &mut channel,
                        target.filter(|_| !matches!(route, Route::Listener(_))),
                    );
                    // A socket that connected at once is on this host, where a busy peer is likelier than a decoy.
                    self.dials.get_mut(&id)?.next_route_at =
                        now + HEAD_START * if channel.has_backlog() { 1 } else { 8 };
                    greeted
                        .ok()
                        .and_then(|awaiting| self.begin(channel, awaiting, Some(id), Some(route)));
                }
                (None, _) if racing || !dial.routes.is_empty() => return None,
                (None, Some(index)) => {
                    let mut attempt = self.attempts.remove(index);
                    attempt.awaiting =
                        self.greet(&mut attempt.channel, target).unwrap_or(Awaiting::Profile);
                    // A slab hands out the key that was freed last.
                    self.attempts.insert(attempt);
                    return None;
                }
                (None, None) => {
                    let why = format!("no lane reaches it: {}", dial.failures.join("; "));
                    return self.give_up(node, id, ErrorKind::Unreachable, &why);
                }
            }
        }
    }

    fn give_up(&mut self, node: &mut Node, id: PeerId, kind: ErrorKind, why: &str) -> Option<()> {
        let address = self.dormant.remove(&id);
        self.forget(id);
        if let (Some(address), ErrorKind::Unreachable) = (address, kind) {
            // Only the peer's own dial has failed, which says nothing of this side's.
            return self.dormant.insert(id, address).map(drop);
        }
        node.peer(id)?.wire().fail(kind, why);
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

    fn discard(&mut self, index: usize) -> Option<Attempt> {
        let attempt = self.attempts.try_remove(index)?;
        self.poller.remove(attempt.channel.socket());
        _ = attempt.channel.socket().shutdown(std::net::Shutdown::Write);
        Some(attempt)
    }

    fn abandon(
        &mut self,
        node: &mut Node,
        index: usize,
        Abandoned { why, retry, fatal }: Abandoned,
    ) -> Option<()> {
        log!(debug, "a handshake ended: {why}");
        let Attempt { peer, route, .. } = self.discard(index)?;
        let dial = self.dials.get_mut(&peer?)?;
        dial.attempts.retain(|&other| other != index);
        dial.committed.take_if(|committed| *committed == index);
        dial.next_route_at = Duration::ZERO;
        match route {
            // A second request would reach the server as a second client.
            Some(route) => dial.failed(
                route,
                &why,
                retry && (dial.target.is_none() || !matches!(route, Route::Listener(_))),
            ),
            None => dial.failures.push(why.clone()),
        }
        match fatal {
            Some(kind) => self.give_up(node, peer?, kind, &why),
            None => self.carry_on(node, peer?),
        }
    }

    /// Accepts the connections that wait at a listener.
    pub fn on_listener(&mut self, node: &mut Node, listener: usize) {
        let room = self.local.most_unproved();
        for _ in 0..64 {
            // This side's own dials do not count, or workers that all dial at once would deadlock.
            let unproved = self.attempts.iter().filter(|(_, attempt)| attempt.peer.is_none());
            let full = self.attempts.len() >= room && unproved.count() >= room;
            let Some(entry) = self.listeners.table.get(listener) else { return };
            let (local, public) = (entry.local, entry.queue.is_some());
            match (!full).then(|| socket::accept(&entry.socket)) {
                Some(Ok(None)) => return,
                Some(Ok(Some((socket, from)))) => {
                    let from = from
                        .filter(|_| public)
                        .map(|from| SocketAddr::new(from.ip().to_canonical(), from.port()));
                    let awaiting =
                        from.map_or(Awaiting::Hello, |from| Awaiting::Request { listener, from });
                    if let Some(index) =
                        self.begin(Channel::new(socket, local), awaiting, None, None)
                    {
                        self.on_attempt(node, index);
                    }
                }
                Some(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                failed => {
                    if !self.evict() {
                        if let Some(Err(error)) = failed {
                            log!(
                                debug,
                                "connections are waiting: {}",
                                crate::error::explain(&error)
                            );
                        }
                        return self.listeners.pause(true);
                    }
                }
            }
        }
    }

    /// Drops the socket that has gone longest without proving anything.
    fn evict(&mut self) -> bool {
        let stale = |(_, attempt): &(usize, &Attempt)| {
            attempt.peer.is_none() && attempt.since + GRACE <= clock::coarse()
        };
        let oldest = self.attempts.iter().filter(stale).min_by_key(|(_, attempt)| attempt.since);
        oldest.map(|(index, _)| index).and_then(|index| self.discard(index)).is_some()
    }

    /// Ends attempts that have stalled, and lets further routes join the races.
    pub fn on_time(&mut self, node: &mut Node, now: Duration) {
        let config = &self.local.host.config;
        let overdue = |(index, attempt): (usize, &Attempt)| {
            let (limit, setting) = match attempt.peer {
                // A local peer that has died closes its socket, so silence only means that it is busy.
                Some(_)
                    if attempt.channel.is_local() || matches!(attempt.awaiting, Awaiting::Turn) =>
                {
                    return None;
                }
                Some(_) if !attempt.is_connecting() => {
                    (config.connect_timeout, "UCR_CONNECT_TIMEOUT")
                }
                _ => (config.peer_timeout, "UCR_PEER_TIMEOUT"),
            };
            (now.saturating_sub(attempt.since) >= limit)
                .then(|| (index, attempt.since, format!("no answer within {setting} ({limit:?})")))
        };
        for (index, since, why) in self.attempts.iter().filter_map(overdue).collect::<Vec<_>>() {
            // The silence may have been this side's, if it has not progressed for a while.
            self.on_attempt(node, index);
            if self.attempts.get(index).is_some_and(|attempt| attempt.since == since) {
                self.abandon(node, index, Abandoned::because(why));
            }
        }
        for id in self.dials.keys().copied().collect::<Vec<_>>() {
            self.carry_on(node, id);
        }
        self.listeners.pause(false);
    }
}
