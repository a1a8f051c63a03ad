//! The parts of a peer that every protocol uses.

use std::collections::HashMap;

use ucr_transports::bulk::Obstacle;

use super::credit::Credit;
use super::delivery::Delivery;
use super::id::{Space, WorkerId};
use super::meter::Meter;
use super::methods::Methods;
use super::wire::Wire;
use crate::log::log;
use crate::select::Unmapped;

/// Who a peer is, as wire-up has found out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// Unknown for a listener and its clients.
    pub worker: Option<WorkerId>,
    /// It came through a listener or went to one.
    pub is_stranger: bool,
    /// It is on this host, and the kernel says that it runs as this user.
    pub is_same_user: bool,
    /// Tell this connection from earlier ones between the same workers: ours, and the peer's.
    pub sessions: (u64, u64),
}

impl Identity {
    /// Whether it may be given memory that cannot be taken away from it again.
    pub fn is_trusted(&self) -> bool {
        self.is_same_user && !self.is_stranger
    }
}

/// Where a message is held.
#[derive(Clone, Copy)]
pub(super) struct Whereabouts {
    pub space: Space,
    pub age: u64,
    pub tag: u64,
}

pub(super) struct Connection {
    pub wire: Wire,
    pub credit: Credit,
    pub delivery: Delivery,
    pub meter: Meter,
    pub methods: Methods,
    pub identity: Identity,
    /// The peer's announcements that have had to wait, by the id of their send.
    pub announced: HashMap<u64, Whereabouts, foldhash::fast::RandomState>,
    /// The age of the newest of its other messages that have had to wait.
    pub newest_whole: u64,
}

impl Connection {
    /// Counts memory that takes a slower way than a mapping, and says why the first time.
    #[cold]
    pub fn count_unmapped(&mut self, what: Unmapped, obstacle: Obstacle, is_peers: bool) {
        self.meter.frames().fallbacks += 1;
        if let Some(refusal) = self.meter.report().explain(what, obstacle, is_peers) {
            log!(warn, "{}: {refusal}", self.wire.name());
        }
    }
}
