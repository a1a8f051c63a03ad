//! The parts of a worker that all its peers share.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use ucr_transports::heap::Heap;
use ucr_transports::sys::poller::Poller;

use super::arrival::{Arrival, Pool, Queue};
use super::credits::Cost;
use super::id::{PeerId, Space};
use super::matching::{Posted, Unexpected};
use super::ops::Ops;
use super::peer::Peer;
use super::region::Region;
use super::verbs::Verbs;
use crate::config::Config;
use crate::error::Error;

pub struct Hub {
    pub ops: Ops,
    pub posted: [Posted; Space::COUNT],
    pub unexpected: [Unexpected<Arrival>; Space::COUNT],
    /// A held message may be one whose sender waits at the end of a scope.
    pub holds_up_scope: bool,
    /// Spares a run of receives from one peer the look-up. Retiring any peer resets it.
    pub known_alive: PeerId,
    /// A rank has aborted its job, so no receive waits for a message from any peer.
    pub job_abort: Option<Error>,
    /// Active messages on their way to a handler.
    pub active: Queue,
    pub pool: Pool,
    /// Windows by the secret in their key.
    pub windows: BTreeMap<u128, Region>,
    /// The peers that every `progress` serves. The others wake the poller when they need to.
    pub hot: Vec<PeerId>,
    pub verbs: Option<Rc<Verbs>>,
    /// A peer may be in the fabric, so every `progress` polls it.
    pub on_fabric: bool,
    pub poller: Poller,
    pub heap: Arc<Heap>,
    pub config: Arc<Config>,
    /// The worker is being dropped, so no receive will come.
    pub dropping: bool,
}

impl Hub {
    pub fn new(poller: Poller, heap: Arc<Heap>, config: Arc<Config>) -> Self {
        Self {
            ops: Ops::default(),
            posted: Default::default(),
            unexpected: Default::default(),
            holds_up_scope: false,
            known_alive: PeerId::ANY,
            job_abort: None,
            active: Queue::default(),
            pool: Pool::default(),
            windows: BTreeMap::new(),
            hot: Vec::new(),
            verbs: None,
            on_fabric: false,
            poller,
            heap,
            config,
            dropping: false,
        }
    }

    /// What one sender may make this worker hold.
    pub fn limit(&self) -> Cost {
        Cost { bytes: self.config.eager_limit, announcements: self.config.unexpected_limit }
    }

    /// Whether a callback, a waker or a handler is due to run.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.ops.due.is_empty() || !self.active.is_empty()
    }

    /// Has the next `progress` serve the peer.
    #[inline]
    pub fn attend(&mut self, peer: &mut Peer) {
        peer.idle_ticks = 0;
        if !peer.hot {
            peer.hot = true;
            self.hot.push(peer.id);
            if let Some(link) = peer.wire.link() {
                link.disarm();
            }
        }
    }
}
