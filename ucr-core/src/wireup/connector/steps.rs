//! What each message of the handshake does to its attempt.

use std::io;
use std::net::SocketAddr;

use ucr_transports::sys::socket;

use super::{Connector, add_peer};
use crate::error::{ErrorKind, Result, explain};
use crate::proto::id::{PeerId, WorkerId};
use crate::proto::node::Node;
use crate::proto::ops::forgotten;
use crate::token::Token;
use crate::wireup::attempt::{Abandoned, Attempt, Awaiting, Origin, Prepared, Then};
use crate::wireup::dial::is_shortage;
use crate::wireup::listeners::{hang_up, say};
use crate::wireup::message::{Hello, Message, Profile, Trial, Why};
use crate::wireup::network::gauge::{Gauge, Pace};
use crate::wireup::route::Route;
use crate::wireup::{auth, establish, random};

/// Every route in both directions fits, but one peer cannot take all the room.
const MOST_ATTEMPTS_PER_PEER: usize = 40;
/// No handshake has as many steps, even with its probes.
const MOST_STEPS: u8 = 16;

impl Connector {
    /// Moves an attempt on as far as its socket allows.
    pub fn on_attempt(&mut self, node: &mut Node, index: usize) {
        let Some(attempt) = self.attempts.get_mut(index) else { return };
        let filler = attempt.gauge.as_ref().map_or(0, |gauge| gauge.received);
        if attempt.channel.has_backlog() && attempt.channel.flush() {
            self.stepped_at = self.now;
            self.settle_on(index);
        }
        while let Some(attempt) = self.attempts.get_mut(index) {
            let stepped = match attempt.receive() {
                Ok(None) => break,
                Ok(Some(message)) => self.step(node, index, message),
                Err(abandoned) => Err(abandoned),
            };
            if let Err(abandoned) = stepped {
                self.abandon(node, index, abandoned);
                return;
            }
        }
        let Some(Attempt { gauge, peer, .. }) = self.attempts.get(index) else { return };
        if gauge.as_ref().is_some_and(|gauge| gauge.received > filler) {
            self.stepped_at = self.now;
            if let Some(id) = *peer {
                self.note_echo(id);
                self.carry_on(node, id);
            }
        }
        self.pump(index);
    }

    /// Sends the filler that is due, and has the poller report room for as long as bytes wait.
    pub(super) fn pump(&mut self, index: usize) {
        let Some(Attempt { channel, gauge, watches_writes, .. }) = self.attempts.get_mut(index)
        else {
            return;
        };
        gauge.iter_mut().for_each(|gauge| gauge.pump(channel));
        let wanted = channel.has_backlog();
        if std::mem::replace(watches_writes, wanted) != wanted {
            _ = self.poller.modify(channel.socket(), Token::Attempt(index).encode(), wanted);
        }
    }

    /// Gives the dialer's proof on the socket that it has chosen.
    pub(super) fn send_confirm(&mut self, node: &mut Node, index: usize, mac: u128) -> Result<()> {
        let profile = self.profile(node, index)?;
        let attempt = &mut self.attempts[index];
        attempt.gauge.iter_mut().for_each(|gauge| gauge.pace = Pace::Idle);
        say(&mut attempt.channel, &Message::Confirm { mac, profile });
        attempt.awaiting = Awaiting::Profile;
        self.pump(index);
        Ok(())
    }

    fn step(&mut self, node: &mut Node, index: usize, message: Message) -> Result<(), Abandoned> {
        let attempt = &mut self.attempts[index];
        self.rooms.note_step((attempt.since, index), self.now);
        (attempt.since, attempt.steps, self.stepped_at) = (self.now, attempt.steps + 1, self.now);
        let peer = attempt.peer;
        let target = peer.and_then(|peer| self.dials.get(&peer)?.target);
        match (std::mem::replace(&mut attempt.awaiting, Awaiting::Turn), message, target) {
            (Awaiting::Request { listener, from }, Message::Request, _) => {
                self.enqueue(node, index, listener, from);
            }
            (Awaiting::Invite, Message::Invite(invitation), None) => {
                if let Some(dial) = peer.and_then(|peer| self.dials.get_mut(&peer)) {
                    dial.aim(&self.local, invitation);
                }
            }
            (awaiting, Message::Decline(why), _) if attempt.route().is_some() => {
                return Err(self.on_decline(index, &awaiting, why));
            }
            (awaiting @ (Awaiting::Hello | Awaiting::Request { .. }), Message::Hello(hello), _) => {
                let is_at_own_listener = peer.is_none() && matches!(awaiting, Awaiting::Hello);
                let own = (is_at_own_listener && hello.target == self.local.address.id.0)
                    .then_some(self.local.address.secret);
                let Some(secret) = own.or_else(|| Some(self.tickets.get(&hello.target)?.1)) else {
                    say(&mut attempt.channel, &Message::Decline(Why::Unwanted));
                    return Err(Abandoned::because("it asked for another worker"));
                };
                let (welcome, mac) = auth::welcome(secret, &hello, random()?);
                say(&mut attempt.channel, &welcome);
                attempt.awaiting = Awaiting::Confirm { hello, mac };
                // A client that was dismissed is back, even if it has to make way once more.
                let end_of_patience = self.end_of_patience();
                let client =
                    self.tickets.get(&hello.target).and_then(|(id, _)| self.dials.get_mut(id));
                if let Some(dial) = client.filter(|dial| !dial.rests_until.is_zero()) {
                    dial.rests_until = end_of_patience;
                }
            }
            (Awaiting::Welcome(hello), Message::Welcome { nonce, mac }, Some(target)) => {
                let mac = auth::confirm(target.secret, &hello, nonce, mac);
                let mac = mac.ok_or_else(|| {
                    Abandoned::because("what answered does not have the address's secret")
                })?;
                let has_contest =
                    peer.and_then(|id| self.dials.get(&id)?.contest.as_ref()).is_some();
                match attempt.route() {
                    Some(Route::Tcp(way)) if has_contest && !way.stays_home() => {
                        attempt.awaiting = Awaiting::Choice { mac };
                    }
                    _ => self.send_confirm(node, index, mac)?,
                }
            }
            (Awaiting::Confirm { hello, mac }, Message::Probe { mac: given }, _)
                if given == mac
                    && hello.target == self.local.address.id.0
                    && attempt.steps < MOST_STEPS =>
            {
                let near = || self.local.publisher.view().end_of(attempt.channel.socket());
                let gauge =
                    attempt.gauge.get_or_insert_with(|| Gauge::new(near(), Pace::Echoing).into());
                say(&mut attempt.channel, &Message::Probed(gauge.near));
                attempt.awaiting = Awaiting::Confirm { hello, mac };
            }
            (awaiting, Message::Probed(far), _)
                if attempt.gauge.as_ref().is_some_and(|it| it.is_asking) =>
            {
                attempt.awaiting = awaiting;
                attempt.gauge.iter_mut().for_each(|it| (it.far, it.is_asking) = (Some(far), false));
                peer.and_then(|id| self.note_answer(id));
            }
            (Awaiting::Confirm { hello, mac }, Message::Confirm { mac: given, profile }, _)
                if given == mac =>
            {
                attempt.gauge = None;
                self.identify(node, index, &hello, &profile)?;
                let ours = self.profile(node, index)?;
                say(&mut self.attempts[index].channel, &Message::Profile(ours));
                self.attempts[index].awaiting = Awaiting::Commit {
                    profile: profile.into(),
                    leads: self.local.address.id > hello.dialer,
                };
            }
            (Awaiting::Profile, Message::Profile(profile), Some(target)) => {
                self.offers.is_unreachable |=
                    profile.has_called_in_vain && target.ticket == target.worker.0;
                attempt.awaiting = Awaiting::Commit {
                    profile: profile.into(),
                    leads: self.local.address.id >= target.worker,
                };
            }
            (Awaiting::Commit { profile, leads: false }, Message::Commit(theirs), _) => {
                let stranger = peer
                    .and_then(|peer| node.peer(peer))
                    .is_none_or(|peer| peer.identity().is_stranger);
                let ours = establish::follow(
                    &self.local,
                    &mut attempt.channel,
                    *profile,
                    &theirs,
                    stranger,
                );
                let Some(id) = peer.filter(|_| stranger && attempt.route().is_some()) else {
                    return self.conclude(node, index, ours, theirs);
                };
                attempt.awaiting = Awaiting::Ready(ours.into());
                self.dial_of(id).committed = Some(index);
                node.peer(id).ok_or_else(forgotten)?.commit();
            }
            (Awaiting::Ready(ours), Message::Ready(theirs), _) => {
                if peer.and_then(|peer| self.dials.get(&peer)?.ticket).is_some() {
                    say(&mut attempt.channel, &Message::Ready(ours.trial));
                }
                return self.conclude(node, index, *ours, theirs);
            }
            _ => {
                return Err(Abandoned::because(
                    "the handshake went out of order, or a proof was wrong",
                ));
            }
        }
        if let Some(id) = self.attempts.get(index).and_then(|attempt| attempt.peer) {
            self.dials.entry(id).and_modify(|dial| dial.note_step(self.now));
            self.carry_on(node, id);
        }
        Ok(())
    }

    /// Hands a client that has asked to be let in to its listener's queue.
    fn enqueue(
        &mut self,
        node: &mut Node,
        index: usize,
        listener: usize,
        from: SocketAddr,
    ) -> Option<()> {
        let Attempt { mut channel, .. } = self.remove(index)?;
        self.poller.remove(channel.socket());
        match self.listeners.queue(listener) {
            Some(queue) if queue.is_full() => say(&mut channel, &Message::Decline(Why::NoRoom)),
            // It may have given up while it waited in the kernel.
            Some(queue) if socket::is_peer_there(channel.socket(), None) => {
                queue.add_client(listener, channel, from, node.ops());
                return Some(());
            }
            _ => {}
        }
        hang_up(channel.socket());
        None
    }

    /// What it means that the other side has declined an attempt which this side has dialled.
    fn on_decline(&mut self, index: usize, awaiting: &Awaiting, why: Why) -> Abandoned {
        let Attempt { channel, peer, origin, .. } = &self.attempts[index];
        match (why, awaiting) {
            (Why::NoRoom, _) => Abandoned::new(Then::ComeBack, "it had no room for the handshake"),
            (Why::NoDescriptor { limit }, _) => {
                let (errno, remedy) = match limit {
                    0 => (libc::ENFILE, "its host has reached the sysctl fs.file-max".into()),
                    _ => (
                        libc::EMFILE,
                        format!(
                            "its descriptor limit RLIMIT_NOFILE is {limit}, which `ulimit -n` raises"
                        ),
                    ),
                };
                let why = format!("the peer has no descriptor left: {remedy}");
                // What answers on TCP may be another worker, at an address that leads elsewhere.
                if !channel.is_local() {
                    return Abandoned::new(Then::Blame(ErrorKind::Resource), why);
                }
                if let Some(dial) = peer.and_then(|peer| self.dials.get_mut(&peer)) {
                    dial.segment_errno = errno;
                }
                Abandoned::new(Then::Stop(ErrorKind::Resource), why)
            }
            // That matters only if the socket which this side has committed to is lost.
            (Why::Late, Awaiting::Profile) => Abandoned::new(
                Then::Stop(ErrorKind::PeerLost),
                "the connection was lost in the last step of its handshake",
            ),
            (_, Awaiting::Invite) => {
                Abandoned::new(Then::Fail(ErrorKind::Rejected), "it rejected the connection")
            }
            _ if matches!(origin, Origin::Dialled(Route::Return(_))) => {
                Abandoned::new(Then::AskAnew, "it no longer knows this client")
            }
            _ => Abandoned::because("another worker answered"),
        }
    }

    fn profile(&self, node: &mut Node, index: usize) -> Result<Profile> {
        let attempt = &self.attempts[index];
        let id = attempt.peer.ok_or_else(forgotten)?;
        let session = node.peer(id).ok_or_else(forgotten)?.identity().sessions.0;
        let dial = self.dials.get(&id);
        let (credit, segment_errno) =
            (node.first_credit(id), dial.map_or(0, |it| it.segment_errno));
        let profile =
            self.local.profile(session, credit, attempt.channel.is_local(), segment_errno);
        Ok(Profile { has_called_in_vain: self.has_called_in_vain(id), ..profile })
    }

    /// Finds or makes the peer that an accepted socket has proved to come from.
    fn identify(
        &mut self,
        node: &mut Node,
        index: usize,
        hello: &Hello,
        profile: &Profile,
    ) -> Result<(), Abandoned> {
        let late = || Abandoned::because("another socket won the race");
        let id = if hello.target != self.local.address.id.0 {
            self.tickets.get(&hello.target).ok_or_else(late)?.0
        } else if hello.dialer == self.local.address.id {
            return Err(Abandoned::because("it claims to be this worker"));
        } else if let Some(id) = self.peer_for(node, hello.dialer, profile.session)? {
            // It has the worker's secret, so it never has to make way.
            self.rooms.note_success((self.attempts[index].since, index));
            id
        } else {
            say(&mut self.attempts[index].channel, &Message::Decline(Why::Late));
            return Err(late());
        };
        match self.attempts[index].peer {
            Some(known) if known != id => {
                return Err(Abandoned::because("it showed another client's ticket"));
            }
            Some(_) => {}
            None => match &mut self.dial_of(id).attempts {
                attempts if attempts.len() < MOST_ATTEMPTS_PER_PEER => attempts.push(index),
                _ => return Err(late()),
            },
        }
        self.attempts[index].peer = Some(id);
        Ok(())
    }

    /// The peer that a worker's `session` is to be connected with. `None` if it has been already.
    ///
    /// A worker numbers its sessions in order, and dials with a new one only when the last takes no
    /// more operations. So only a later session may replace the connection that `connect` returns. An
    /// earlier one is a socket that lost an old race, or an endpoint that was closed with messages
    /// still to deliver. If that took the place, the next `connect` would split the pair in two.
    fn peer_for(&self, node: &mut Node, worker: WorkerId, session: u64) -> Result<Option<PeerId>> {
        let Some(latest) = node.peer_of(worker) else { return add_peer(node, worker).map(Some) };
        let (id, theirs) = (latest.id(), latest.identity().sessions.1);
        if latest.wire().fault().is_none() && (self.dials.contains_key(&id) || self.is_dormant(id))
        {
            return Ok(Some(id));
        } else if session == theirs {
            return Ok(None);
        }
        let new = add_peer(node, worker)?;
        if theirs != 0 && session.wrapping_sub(theirs).cast_signed() < 0 {
            node.make_latest(worker, id);
        }
        Ok(Some(new))
    }

    /// Both trials are in: opens the peer, or moves on to TCP if the segment failed.
    fn conclude(
        &mut self,
        node: &mut Node,
        index: usize,
        ours: Prepared,
        theirs: Trial,
    ) -> Result<(), Abandoned> {
        let id = self.attempts[index].peer.ok_or_else(forgotten)?;
        let dial = self.dial_of(id);
        let errnos = [(ours.trial.segment_errno, true), (theirs.segment_errno, false)];
        if let Some((errno, is_ours)) = errnos.into_iter().find(|&(errno, _)| errno != 0) {
            dial.segment_errno = errno;
            return Err(no_segment(errno, is_ours));
        }
        dial.attempts.retain(|&other| other != index);
        let segment_errno = dial.segment_errno;
        self.rooms.note_success((self.attempts[index].since, index));
        let Attempt { channel, .. } = self.remove(index).ok_or_else(forgotten)?;
        self.forget(id);
        self.note_meeting(node, id);
        self.open(node, (id, channel), (ours, theirs), segment_errno);
        self.resume_handovers(node);
        Ok(())
    }
}

fn no_segment(errno: i32, is_ours: bool) -> Abandoned {
    let error = io::Error::from_raw_os_error(errno);
    let cause = match errno {
        _ if is_ours => explain(&error),
        libc::EMFILE => {
            "the peer has no descriptor left; `ulimit -n` raises its RLIMIT_NOFILE".into()
        }
        _ => format!("on the peer's side: {error}"),
    };
    let then = match errno {
        libc::EMFILE | libc::ETOOMANYREFS => Then::Outwait,
        _ if is_shortage(errno) => Then::Blame(ErrorKind::Resource),
        _ => Then::TryOthers,
    };
    let why = format!("no segment could be shared: {cause}");
    Abandoned { why, then, errno: is_ours.then_some(errno) }
}
