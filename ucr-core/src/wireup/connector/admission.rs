//! Taking callers from the listening sockets, as far as there are room and descriptors for them.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::channel::Channel;
use ucr_transports::sys::socket::Socket;

use super::{Connector, RETRY_PERIOD};
use crate::error::{ErrorKind, explain};
use crate::log::log;
use crate::proto::node::Node;
use crate::wireup::attempt::{Abandoned, Awaiting, Origin, Then};
use crate::wireup::listeners::say;
use crate::wireup::message::{Message, Why};

/// How many callers one event of a listener deals with, so that a flood does not hold the worker.
const CALLERS_PER_EVENT: usize = 16;
/// An invited client that has had to make way keeps its ticket and its endpoint, so that the
/// application notices nothing if it was only busy. Only so many of those are waited for.
const MOST_DISMISSED: usize = 16_384;

/// Why listeners are left alone although their queues have room. The pause ends at either.
#[derive(Clone, Copy)]
pub(super) struct Pause {
    pub until: Duration,
    /// Fewer sockets than this are in the rooms.
    occupants: usize,
}

impl Connector {
    /// Accepts the connections that wait at a listener.
    pub fn on_listener(&mut self, node: &mut Node, listener: usize) {
        for _ in 0..CALLERS_PER_EVENT {
            if !self.take_caller(node, listener) {
                break;
            }
        }
    }

    /// Takes one caller, or one step towards that. False if there is no more to do now.
    fn take_caller(&mut self, node: &mut Node, listener: usize) -> bool {
        let is_public = self.listeners.queue(listener).is_some();
        if self.listeners.queue(listener).is_some_and(|queue| queue.is_full()) {
            self.listeners.pause(listener);
            return false;
        } else if self.rooms.get(is_public).is_full_for(listener) {
            return self.listeners.has_caller(listener)
                && self.make_room(node, listener, is_public);
        }
        match self.listeners.accept(listener) {
            Ok(Some((socket, from))) => self.receive_caller(node, listener, socket, from),
            Ok(None) => return false,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // The kernel looks for a descriptor before it looks for a caller.
            Err(_) if !self.listeners.has_caller(listener) => return false,
            Err(_) if self.rooms.occupants() > 0 => {
                let has_public = self.rooms.get(true).len() > 0;
                return self.make_room(node, listener, has_public);
            }
            // Handshakes that are under way give descriptors back, where both sides have dialled.
            Err(error)
                if !self.has_lately_stepped() && self.listeners.turn_away(listener, &error) => {}
            Err(_) => {
                self.pause_until(listener, self.now + RETRY_PERIOD);
                return false;
            }
        }
        true
    }

    fn receive_caller(
        &mut self,
        node: &mut Node,
        listener: usize,
        socket: Socket,
        from: Option<SocketAddr>,
    ) {
        let awaiting = match from.filter(|_| self.listeners.queue(listener).is_some()) {
            Some(from) => {
                let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                Awaiting::Request { listener, from }
            }
            None => Awaiting::Hello,
        };
        let channel = Channel::new(socket, from.is_none());
        match self.begin(channel, awaiting, None, Origin::Accepted { listener }) {
            Ok(index) => self.on_attempt(node, index),
            Err(error) => log!(debug, "a caller's socket could not be set up: {}", explain(&error)),
        }
    }

    /// Has the socket that has been silent longest make way. If it is too early for that, pauses the
    /// listener and returns false.
    fn make_room(&mut self, node: &mut Node, listener: usize, is_public: bool) -> bool {
        match self.rooms.get(is_public).next_to_go(self.now) {
            Some((index, due)) if due <= self.now => {
                if self.is_still_silent(node, index) {
                    self.rooms.get(is_public).note_eviction(self.now);
                    let why = "it left the handshake unanswered while other callers needed its \
                        place; a higher descriptor limit (`ulimit -n`) makes more room";
                    self.dismiss(node, index, why.into());
                }
                true
            }
            next => {
                self.pause_until(listener, next.map_or(self.now + RETRY_PERIOD, |(_, due)| due));
                false
            }
        }
    }

    /// Ends an accepted attempt, and invites its caller to dial again.
    pub(super) fn dismiss(&mut self, node: &mut Node, index: usize, why: String) -> Option<()> {
        let attempt = self.attempts.get_mut(index)?;
        say(&mut attempt.channel, &Message::Decline(Why::NoRoom));
        if let Some(id) = attempt.peer {
            self.dial_of(id).rests_until = self.end_of_patience();
            self.dismissed.push_back(id);
        }
        self.abandon(node, index, Abandoned::new(Then::Blame(ErrorKind::Resource), why));
        let is_excess = self.dismissed.len() > MOST_DISMISSED;
        let oldest = self.dismissed.pop_front_if(|_| is_excess)?;
        self.dials.get_mut(&oldest)?.rests_until = Duration::ZERO;
        self.carry_on(node, oldest)
    }

    /// Until when a client that is dismissed now can come back.
    pub(super) fn end_of_patience(&self) -> Duration {
        self.now.saturating_add(self.local.host.config.connect_timeout)
    }

    fn pause_until(&mut self, listener: usize, until: Duration) {
        self.listeners.pause(listener);
        let until = self.pause.map_or(until, |pause| pause.until.min(until));
        self.pause = Some(Pause { until, occupants: self.rooms.occupants() });
    }

    /// Watches the listeners again for which there may be room by now.
    pub fn resume_listeners(&mut self) {
        self.pause
            .take_if(|pause| self.now >= pause.until || self.rooms.occupants() < pause.occupants);
        if self.pause.is_none() && !self.listeners.resume() {
            self.pause = Some(Pause { until: self.now + RETRY_PERIOD, occupants: 0 });
        }
    }
}
