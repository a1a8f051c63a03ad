//! Starts, races and times out all of a worker's handshakes.

mod steps;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::{clock, socket};

use super::address::Address;
use super::attempt::{Abandoned, Attempt, Awaiting};
use super::dial::{Dial, Route};
use super::doors::{Client, Doors, say};
use super::local::Local;
use super::message::{Hello, Invitation, Message};
use super::{establish, random};
use crate::error::{ErrorKind, Result};
use crate::log::log;
use crate::state::hub::Hub;
use crate::state::id::{PeerId, Token, WorkerId};
use crate::state::peer::Peers;

/// How long a route has the race to itself.
const HEAD_START: Duration = Duration::from_millis(250);
/// When room is short, a socket that has proved nothing for this long makes way.
const GRACE: Duration = Duration::from_millis(500);

/// The rest of the worker, as a handshake needs it.
pub struct Scene<'a> {
    pub peers: &'a mut Peers,
    pub hub: &'a mut Hub,
}

pub struct Connector {
    pub local: Local,
    pub doors: Doors,
    attempts: Slab<Attempt>,
    dials: HashMap<PeerId, Dial>,
    /// Invitations that this side has issued, with their secrets.
    tickets: HashMap<u64, (PeerId, u128)>,
}

impl Connector {
    pub fn new(local: Local, doors: Doors) -> Self {
        Self { local, doors, attempts: Slab::new(), dials: HashMap::new(), tickets: HashMap::new() }
    }

    /// Whether anything here needs [`Self::on_time`].
    pub fn is_active(&self) -> bool {
        !self.attempts.is_empty() || !self.dials.is_empty() || self.doors.is_paused()
    }

    /// Whether a handshake has made a step so lately that its next is worth polling for.
    pub fn is_hurried(&self, now: Duration) -> bool {
        self.attempts.iter().any(|(_, attempt)| now < attempt.since + GRACE)
    }

    /// The peer at `address`, which is dialled unless it is connected already.
    pub fn connect(&mut self, scene: &mut Scene, address: &Address) -> Result<PeerId> {
        let id = match scene.peers.of_worker(address.id).filter(|peer| peer.is_current()) {
            Some(peer) => peer.id,
            None if address.id == self.local.address.id => {
                let peer = scene.peers.insert("this worker".into(), Some(address.id), false)?;
                return establish::open_looped(scene.hub, peer).map(|()| peer.id);
            }
            None => self.add_peer(scene, address.id)?,
        };
        if let Some(dial) = self.dials.get_mut(&id).filter(|dial| dial.target.is_none()) {
            dial.aim_at(&self.local, address);
            self.carry_on(scene, id);
        }
        Ok(id)
    }

    fn add_peer(&mut self, scene: &mut Scene, worker: WorkerId) -> Result<PeerId> {
        let rank = scene.peers.rank_of(worker).map(|rank| format!("rank {rank}"));
        let name = rank.unwrap_or_else(|| format!("peer {:08x}", worker.0 >> 32));
        let id = scene.peers.insert(name, Some(worker), false)?.id;
        self.dials.insert(id, Dial::default());
        Ok(id)
    }

    /// Starts a connection to a listener.
    pub fn dial(&mut self, scene: &mut Scene, listener: SocketAddr) -> Result<PeerId> {
        let id = scene.peers.insert(format!("server {listener}"), None, true)?.id;
        self.dials.entry(id).or_default().routes.push_back(Route::Listener(listener));
        self.carry_on(scene, id);
        Ok(id)
    }

    /// Invites a client that has knocked.
    pub fn admit(
        &mut self,
        scene: &mut Scene,
        Client { mut channel, from, .. }: Client,
    ) -> Result<PeerId> {
        let (ticket, secret) = (random()? as u64, random()?);
        let id = scene.peers.insert(format!("client {from}"), None, true)?.id;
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
        self.begin(scene, channel, Awaiting::Hello, Some(id), None);
        self.carry_on(scene, id);
        Ok(id)
    }

    fn begin(
        &mut self,
        scene: &mut Scene,
        channel: Channel,
        awaiting: Awaiting,
        peer: Option<PeerId>,
        route: Option<Route>,
    ) -> Option<usize> {
        let token = Token::Attempt(self.attempts.vacant_key()).encode();
        let tuned = if channel.is_local() {
            Ok(())
        } else {
            socket::tune_tcp(channel.socket(), self.local.config.peer_timeout)
        };
        let dial = peer.and_then(|peer| self.dials.get_mut(&peer));
        if let Err(error) = tuned
            .and_then(|()| scene.hub.poller.add(channel.socket(), token, channel.has_backlog()))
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
            say(channel, &Message::Knock);
            return Ok(Awaiting::Invite);
        };
        let hello =
            Hello { target: target.ticket, dialer: self.local.address.id, nonce: random()? };
        say(channel, &Message::Hello(hello));
        Ok(Awaiting::Welcome(hello))
    }

    /// Does what a peer needs next: commits to an attempt, starts one, or gives up.
    fn carry_on(&mut self, scene: &mut Scene, id: PeerId) -> Option<()> {
        let now = clock::coarse();
        loop {
            let dial = self.dials.get_mut(&id).filter(|dial| dial.committed.is_none())?;
            let attempts = || dial.attempts.iter().map(|&index| (index, &self.attempts[index]));
            let proved = attempts().find(|(_, attempt)| {
                matches!(attempt.awaiting, Awaiting::Commit { leads: true, .. })
            });
            if let Some((index, _)) = proved {
                dial.committed = Some(index);
                scene.peers.get(id)?.committed = true;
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
                    greeted.ok().and_then(|awaiting| {
                        self.begin(scene, channel, awaiting, Some(id), Some(route))
                    });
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
                    return self.give_up(scene, id, ErrorKind::Unreachable, &why);
                }
            }
        }
    }

    fn give_up(&mut self, scene: &mut Scene, id: PeerId, kind: ErrorKind, why: &str) -> Option<()> {
        self.forget(scene.hub, id);
        let peer = scene.peers.get(id)?;
        peer.fail(kind, why);
        scene.hub.attend(peer);
        Some(())
    }

    /// Drops whatever is under way for a peer.
    pub fn forget(&mut self, hub: &Hub, id: PeerId) -> Option<Dial> {
        let dial = self.dials.remove(&id)?;
        for &index in &dial.attempts {
            self.discard(hub, index);
        }
        dial.ticket.and_then(|ticket| self.tickets.remove(&ticket));
        Some(dial)
    }

    fn discard(&mut self, hub: &Hub, index: usize) -> Option<Attempt> {
        let attempt = self.attempts.try_remove(index)?;
        hub.poller.remove(attempt.channel.socket());
        _ = attempt.channel.socket().shutdown(std::net::Shutdown::Write);
        Some(attempt)
    }

    fn abandon(
        &mut self,
        scene: &mut Scene,
        index: usize,
        Abandoned { why, retry, fatal }: Abandoned,
    ) -> Option<()> {
        log!(debug, "a handshake ended: {why}");
        let Attempt { peer, route, .. } = self.discard(scene.hub, index)?;
        let dial = self.dials.get_mut(&peer?)?;
        dial.attempts.retain(|&other| other != index);
        dial.committed.take_if(|committed| *committed == index);
        dial.next_route_at = Duration::ZERO;
        match route {
            // A second knock would reach the server as a second client.
            Some(route) => dial.failed(
                route,
                &why,
                retry && (dial.target.is_none() || !matches!(route, Route::Listener(_))),
            ),
            None => dial.failures.push(why.clone()),
        }
        match fatal {
            Some(kind) => self.give_up(scene, peer?, kind, &why),
            None => self.carry_on(scene, peer?),
        }
    }

    /// Accepts the connections that wait at a door.
    pub fn on_door(&mut self, scene: &mut Scene, door: usize) {
        let room = self.local.most_unproved();
        for _ in 0..64 {
            // This side's own dials do not count, or workers that all dial at once would deadlock.
            let unproved = self.attempts.iter().filter(|(_, attempt)| attempt.peer.is_none());
            let full = self.attempts.len() >= room && unproved.count() >= room;
            let Some(entry) = self.doors.table.get(door) else { return };
            let (local, public) = (entry.local, entry.lobby.is_some());
            match (!full).then(|| socket::accept(&entry.socket)) {
                Some(Ok(None)) => return,
                Some(Ok(Some((socket, from)))) => {
                    let from = from
                        .filter(|_| public)
                        .map(|from| SocketAddr::new(from.ip().to_canonical(), from.port()));
                    let awaiting =
                        from.map_or(Awaiting::Hello, |from| Awaiting::Knock { door, from });
                    if let Some(index) =
                        self.begin(scene, Channel::new(socket, local), awaiting, None, None)
                    {
                        self.on_attempt(scene, index);
                    }
                }
                Some(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                failed => {
                    if !self.evict(scene.hub) {
                        if let Some(Err(error)) = failed {
                            log!(
                                debug,
                                "connections are waiting: {}",
                                crate::error::explain(&error)
                            );
                        }
                        return self.doors.pause(true, &scene.hub.poller);
                    }
                }
            }
        }
    }

    /// Drops the socket that has gone longest without proving anything.
    fn evict(&mut self, hub: &Hub) -> bool {
        let stale = |(_, attempt): &(usize, &Attempt)| {
            attempt.peer.is_none() && attempt.since + GRACE <= clock::coarse()
        };
        let oldest = self.attempts.iter().filter(stale).min_by_key(|(_, attempt)| attempt.since);
        oldest.map(|(index, _)| index).and_then(|index| self.discard(hub, index)).is_some()
    }

    /// Ends attempts that have stalled, and lets further routes join the races.
    pub fn on_time(&mut self, scene: &mut Scene, now: Duration) {
        let config = self.local.config.clone();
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
            self.on_attempt(scene, index);
            if self.attempts.get(index).is_some_and(|attempt| attempt.since == since) {
                self.abandon(scene, index, Abandoned::because(why));
            }
        }
        for id in self.dials.keys().copied().collect::<Vec<_>>() {
            self.carry_on(scene, id);
        }
        self.doors.pause(false, &scene.hub.poller);
    }
}
