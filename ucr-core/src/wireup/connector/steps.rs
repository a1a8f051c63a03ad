//! What each message of the handshake does to its attempt.

use super::{Connector, add_peer};
use crate::error::{ErrorKind, Result};
use crate::proto::node::Node;
use crate::proto::ops::forgotten;
use crate::token::Token;
use crate::wireup::attempt::{Abandoned, Attempt, Awaiting, Prepared};
use crate::wireup::listeners::say;
use crate::wireup::message::{Hello, Message, Profile, Trial};
use crate::wireup::{auth, establish, random};
use ucr_transports::sys::clock;

/// Every route in both directions fits, but one peer cannot take all the room.
const MOST_ATTEMPTS_PER_PEER: usize = 40;

impl Connector {
    /// Moves an attempt on as far as its socket allows.
    pub fn on_attempt(&mut self, node: &mut Node, index: usize) {
        let Some(attempt) = self.attempts.get_mut(index) else { return };
        if attempt.channel.has_backlog() && attempt.channel.flush() {
            attempt.since = clock::coarse();
            _ = self.poller.modify(attempt.channel.socket(), Token::Attempt(index).encode(), false);
        }
        while let Some(attempt) = self.attempts.get_mut(index) {
            let stepped = match attempt.receive() {
                Ok(None) => return,
                Ok(Some(message)) => self.step(node, index, message),
                Err(abandoned) => Err(abandoned),
            };
            if let Err(abandoned) = stepped {
                self.abandon(node, index, abandoned);
                return;
            }
        }
    }

    fn step(&mut self, node: &mut Node, index: usize, message: Message) -> Result<(), Abandoned> {
        let attempt = &mut self.attempts[index];
        attempt.since = clock::coarse();
        let peer = attempt.peer;
        let target = peer.and_then(|peer| self.dials.get(&peer)?.target);
        match (std::mem::replace(&mut attempt.awaiting, Awaiting::Turn), message, target) {
            (Awaiting::Request { listener, from }, Message::Request, _) => {
                let Attempt { channel, .. } = self.attempts.remove(index);
                self.poller.remove(channel.socket());
                if let Some(queue) = self
                    .listeners
                    .table
                    .get_mut(listener)
                    .and_then(|listener| listener.queue.as_mut())
                {
                    queue.add_client(listener, channel, from, node.ops());
                }
            }
            (Awaiting::Invite, Message::Invite(invitation), None) => {
                if let Some(dial) = peer.and_then(|peer| self.dials.get_mut(&peer)) {
                    dial.aim(&self.local, invitation);
                }
            }
            (Awaiting::Invite, Message::Decline, _) => {
                return Err(Abandoned::fatally(ErrorKind::Rejected, "it rejected the connection"));
            }
            (Awaiting::Hello, Message::Hello(hello), _) => {
                let own = (peer.is_none() && hello.target == self.local.address.id.0)
                    .then_some(self.local.address.secret);
                let Some(secret) = own.or_else(|| Some(self.tickets.get(&hello.target)?.1)) else {
                    say(&mut attempt.channel, &Message::Decline);
                    return Err(Abandoned::because("it asked for another worker"));
                };
                let (welcome, mac) = auth::welcome(secret, &hello, random()?);
                say(&mut attempt.channel, &welcome);
                attempt.awaiting = Awaiting::Confirm { hello, mac };
            }
            (Awaiting::Welcome(hello), Message::Welcome { nonce, mac }, Some(target)) => {
                let mac = auth::confirm(target.secret, &hello, nonce, mac);
                let mac = mac.ok_or_else(|| {
                    Abandoned::because("what answered does not have the address's secret")
                })?;
                let profile = self.profile(node, index)?;
                say(&mut self.attempts[index].channel, &Message::Confirm { mac, profile });
                self.attempts[index].awaiting = Awaiting::Profile;
            }
            (Awaiting::Welcome(_), Message::Decline, _) => {
                return Err(Abandoned::because("another worker answered"));
            }
            (Awaiting::Confirm { hello, mac }, Message::Confirm { mac: given, profile }, _)
                if given == mac =>
            {
                self.identify(node, index, &hello, &profile)?;
                let ours = self.profile(node, index)?;
                say(&mut self.attempts[index].channel, &Message::Profile(ours));
                self.attempts[index].awaiting = Awaiting::Commit {
                    profile: profile.into(),
                    leads: self.local.address.id > hello.dialer,
                };
            }
            (Awaiting::Profile, Message::Profile(profile), Some(target)) => {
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
                return self.conclude(node, index, ours, theirs);
            }
            (Awaiting::Ready(ours), Message::Ready(theirs), _) => {
                return self.conclude(node, index, *ours, theirs);
            }
            _ => {
                return Err(Abandoned::because(
                    "the handshake went out of order, or a proof was wrong",
                ));
            }
        }
        self.attempts
            .get(index)
            .and_then(|attempt| attempt.peer)
            .and_then(|peer| self.carry_on(node, peer));
        Ok(())
    }

    fn profile(&self, node: &mut Node, index: usize) -> Result<Profile> {
        let attempt = &self.attempts[index];
        let id = attempt.peer.ok_or_else(forgotten)?;
        let session = node.peer(id).ok_or_else(forgotten)?.identity().sessions.0;
        let segment_errno = self.dials.get(&id).map_or(0, |dial| dial.segment_errno);
        Ok(self.local.profile(
            session,
            node.first_credit(id),
            attempt.channel.is_local(),
            segment_errno,
        ))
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
        } else {
            let known = node.peer_of(hello.dialer);
            match known.map(|it| (it.id(), it.wire().fault().is_none(), it.identity().sessions.1)) {
                _ if hello.dialer == self.local.address.id => {
                    return Err(Abandoned::because("it claims to be this worker"));
                }
                Some((id, true, _)) if self.dials.contains_key(&id) || self.is_dormant(id) => id,
                Some((.., session)) if session == profile.session => return Err(late()),
                _ => add_peer(node, hello.dialer)?,
            }
        };
        match self.attempts[index].peer {
            Some(known) if known != id => {
                return Err(Abandoned::because("it showed another client's ticket"));
            }
            Some(_) => {}
            None => match &mut self.dials.entry(id).or_default().attempts {
                attempts if attempts.len() < MOST_ATTEMPTS_PER_PEER => attempts.push(index),
                _ => return Err(late()),
            },
        }
        self.attempts[index].peer = Some(id);
        Ok(())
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
        let dial = self.dials.entry(id).or_default();
        if let Some(errno) =
            [ours.trial.segment_errno, theirs.segment_errno].into_iter().find(|&errno| errno != 0)
        {
            dial.segment_errno = errno;
            let error = crate::error::explain(&std::io::Error::from_raw_os_error(errno));
            return Err(Abandoned::because(format!("no segment could be shared: {error}")));
        }
        dial.attempts.retain(|&other| other != index);
        let (segment_errno, Attempt { channel, .. }) =
            (dial.segment_errno, self.attempts.remove(index));
        self.forget(id);
        self.open(node, (id, channel), (ours, theirs), segment_errno);
        Ok(())
    }
}
