//! The parts of a peer that every protocol uses.

use std::collections::HashMap;

use super::credit::Credit;
use super::delivery::Delivery;
use super::id::{Space, WorkerId};
use super::meter::Meter;
use super::methods::Methods;
use super::wire::Wire;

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
}
