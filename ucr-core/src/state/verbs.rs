//! A worker's fabric, and one peer's place in it.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use ucr_transports::channel::Channel;
use ucr_transports::frame::{Header, Sent};
use ucr_transports::verbs::{Fabric, Role, Settings};

use super::credits::Cost;
use super::id::PeerId;
use super::kind;
use crate::lane::Refusal;

/// Made at the first peer that shared memory does not reach.
pub struct Verbs {
    /// Never borrowed while a frame or an event is handled.
    fabric: RefCell<Fabric>,
    /// By the fabric's index.
    peers: RefCell<Vec<PeerId>>,
    /// The fabric's descriptor is in the worker's poller.
    pub watched: Cell<bool>,
    /// A peer has moved to its socket or away from it, and the engine has not looked yet.
    pub switched: Cell<bool>,
}

impl Verbs {
    pub fn new(settings: Settings) -> Rc<Self> {
        let (fabric, peers) = (Fabric::new(settings).into(), RefCell::default());
        Rc::new(Self { fabric, peers, watched: false.into(), switched: false.into() })
    }

    pub fn fabric(&self) -> RefMut<'_, Fabric> {
        self.fabric.borrow_mut()
    }

    pub fn peer(&self, index: usize) -> PeerId {
        self.peers.borrow()[index]
    }
}

/// A peer that is in the fabric. Dropping this takes it out, and ends all RDMA to and from it.
pub struct Member {
    pub verbs: Rc<Verbs>,
    pub index: usize,
    /// Whether tcp may stand in for a link that has failed.
    pub may_use_tcp: bool,
    /// The peer's limit on what it holds, kept here until a lane has passed its trial.
    pub unopened: Option<Cost>,
    pub has_link: bool,
    /// Counts the rc links that it has had. A new one may need new keys.
    pub rc_links: u32,
    /// Why memory is being copied although the link does RDMA.
    pub copying: Option<Refusal>,
    /// A message of the fabric's that the socket had no room for.
    held: Option<Vec<u8>>,
}

impl Member {
    pub fn new(verbs: Rc<Verbs>, peer: PeerId, role: Role, limit: Cost) -> Box<Self> {
        let index = verbs.fabric().attach(role);
        let mut peers = verbs.peers.take();
        peers.resize(peers.len().max(index + 1), peer);
        peers[index] = peer;
        verbs.peers.replace(peers);
        Box::new(Self {
            verbs,
            index,
            may_use_tcp: role.socket_carries,
            unopened: Some(limit),
            has_link: false,
            rc_links: 0,
            copying: None,
            held: None,
        })
    }

    pub fn fabric(&self) -> RefMut<'_, Fabric> {
        self.verbs.fabric()
    }

    /// Passes the fabric's messages to the socket, and tells whether the kernel has them all.
    pub fn relay(&mut self, channel: &mut Channel) -> bool {
        while let Some(message) =
            self.held.take().or_else(|| self.fabric().next_control(self.index))
        {
            if channel.try_send(Header::new(kind::FABRIC, 0), &[], &message) == Sent::Full {
                self.held = Some(message);
                return false;
            }
        }
        channel.flush()
    }

    pub fn try_send(
        &mut self,
        channel: &mut Channel,
        header: Header,
        prefix: &[u8],
        payload: &[u8],
    ) -> Sent {
        if self.unopened.is_some() {
            return Sent::Full;
        }
        let sent = self.fabric().try_send(self.index, header, prefix, payload);
        // Without a link, the frame has still to be passed to the socket.
        if sent == Sent::Buffered && self.flush(channel) { Sent::Gone } else { sent }
    }

    /// Tells whether every frame has been handed to the device or the kernel.
    pub fn flush(&mut self, channel: &mut Channel) -> bool {
        self.relay(channel) && !self.fabric().has_unsent(self.index)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.fabric().detach(self.index);
    }
}
