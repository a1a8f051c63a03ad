//! A worker's fabric, which is made at the first peer that shared memory does not reach.

use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use ucr_transports::sys::poller::Poller;
use ucr_transports::tcp::SocketLane;
use ucr_transports::verbs::{Adapters, Event, Fabric, Role, VerbsLane};

use crate::proto::id::PeerId;
use crate::token::Token;

pub struct WorkerFabric {
    fabric: Arc<Mutex<Fabric>>,
    /// By the fabric's index.
    peers: Vec<PeerId>,
    /// The fabric's descriptor is in the worker's poller.
    is_watched: bool,
}

impl WorkerFabric {
    pub fn new(adapters: Arc<Adapters>) -> Self {
        Self {
            fabric: Arc::new(Fabric::new(adapters).into()),
            peers: Vec::new(),
            is_watched: false,
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock()
    }

    /// The oldest event, with its peer.
    pub fn next_event(&self) -> Option<(PeerId, Event)> {
        self.lock().next_event().map(|(index, event)| (self.peers[index], event))
    }

    /// Makes a peer's lane, which starts to look for a path.
    pub fn lane(&mut self, peer: PeerId, socket: SocketLane, role: Role) -> VerbsLane {
        let lane = VerbsLane::new(self.fabric.clone(), socket, role);
        if let Some(index) = lane.index() {
            self.peers.resize(self.peers.len().max(index + 1), peer);
            self.peers[index] = peer;
        }
        lane
    }

    /// Adds the fabric's descriptor to the poller, once there is one.
    pub fn watch(&mut self, poller: &Poller) -> io::Result<()> {
        if let (Some(descriptor), false) = (self.fabric.lock().descriptor(), self.is_watched) {
            poller.add(descriptor, Token::Fabric.encode(), false)?;
            self.is_watched = true;
        }
        Ok(())
    }
}
