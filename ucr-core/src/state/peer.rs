//! All that a worker knows of one peer, and the table of them.

use std::collections::HashMap;
use std::rc::Weak;
use std::time::Duration;

use slab::Slab;
use ucr_transports::frame::Header;

use super::blame::Culprit;
use super::credits::{Cost, Credits};
use super::delivery::Delivery;
use super::id::{OpId, PeerId, WorkerId};
use super::kind::{self, Failure};
use super::outbox::{Outbox, Words};
use super::region::OneSidedQueue;
use super::transfer::Transfers;
use super::unseen::Unseen;
use super::wire::Wire;
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::select::{Lanes, Traffic};

/// Answers that a peer has not read. One that keeps to its credits never leaves this many.
const MOST_UNREAD_ANSWERS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Phase {
    Connecting,
    Open,
    /// No new operation starts. The connection ends when both sides have said so, or at the deadline.
    Closing {
        deadline: Duration,
        /// The peer began it.
        by_peer: bool,
        said_bye: bool,
        heard_bye: bool,
    },
    /// It has failed, but may still be writing to a receive's memory.
    Draining,
    Ended,
}

pub struct Peer {
    pub id: PeerId,
    pub phase: Phase,
    pub wire: Wire,
    /// The lane that `wire` is.
    pub lane: Lane,
    /// Messages shorter than this are sent whole.
    pub eager_below: usize,
    pub credits: Credits,
    pub outbox: Outbox,
    pub delivery: Delivery,
    pub unseen: Unseen,
    pub transfers: Transfers,
    pub one_sided: OneSidedQueue,
    /// Why it ends or has ended.
    pub fault: Option<Error>,
    /// Its socket has closed or its process has ended, so it writes no memory of ours any more.
    pub gone: bool,
    /// It is in the list that every `progress` serves.
    pub hot: bool,
    /// It has something to send, copy or end.
    pub busy: bool,
    /// Its socket may have something to read.
    pub readable: bool,
    /// The poller reports when its socket has room.
    pub watching_writes: bool,
    /// Clock ticks since anything happened.
    pub idle_ticks: u8,
    /// Its traffic at the last sweep, and whether its buffers have been trimmed since.
    pub swept: (u64, bool),
    /// Endpoints and held messages that refer to it.
    pub references: usize,
    /// Of those, the endpoints.
    pub handles: usize,
    /// Either application closed it, rather than its worker going away.
    pub closed_on_purpose: bool,
    /// This application has aborted it.
    pub aborted: bool,
    /// This side has committed to a socket, so the peer may be sending before this side is open.
    pub committed: bool,
    /// The rank whose end, by the peer's word, made an operation fail there.
    pub blames: Option<Culprit>,
    /// It has said that it ends its job, which counts only if it is a rank.
    pub aborts_job: bool,
    /// A byte stream has been made of it.
    #[cfg(feature = "tokio")]
    pub has_stream: bool,
    /// It came through a listener or went to one.
    pub stranger: bool,
    /// It is on this host, and the kernel says that it runs as this user.
    pub same_user: bool,
    /// Why a window that it can write has not been moved out of its reach.
    pub keeps_window: Option<Error>,
    pub remote: Option<WorkerId>,
    /// Tell this connection from earlier ones between the same workers: ours, and the peer's.
    pub sessions: (u64, u64),
    /// For error messages.
    pub name: String,
    pub lanes: Lanes,
    pub on_connect: Vec<OpId>,
    pub on_end: Vec<OpId>,
    /// Closes, and flushes that came after one.
    pub on_close: Vec<OpId>,
}

impl Peer {
    #[inline(always)]
    pub fn traffic(&mut self) -> &mut Traffic {
        &mut self.lanes.traffic[self.lane as usize]
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.fault.is_none() && matches!(self.phase, Phase::Open)
    }

    /// Whether it has something to send, or may be due to be forgotten.
    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        self.busy || matches!(self.phase, Phase::Ended)
    }

    /// Whether a new operation may start.
    #[inline(always)]
    pub fn takes_operations(&self) -> bool {
        self.fault.is_none() && matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    /// What operations fail with once it takes none.
    #[cold]
    pub fn refusal(&self) -> Error {
        match (&self.fault, self.phase) {
            (Some(fault), _) => fault.clone(),
            (None, Phase::Closing { by_peer: true, .. }) => {
                self.error(ErrorKind::Closed, "the peer has closed the endpoint")
            }
            (None, _) => self.error(ErrorKind::Closed, "the endpoint is closed"),
        }
    }

    /// Whether no further message will come from it.
    #[inline]
    pub fn has_finished_sending(&self) -> bool {
        matches!(
            self.phase,
            Phase::Closing { heard_bye: true, .. } | Phase::Draining | Phase::Ended
        )
    }

    /// Whether `connect` should return this peer rather than dial again. One that has gone away
    /// counts until its last message is received.
    pub fn is_current(&self) -> bool {
        self.takes_operations() || !self.closed_on_purpose && self.references > self.handles
    }

    #[cold]
    pub fn error(&self, kind: ErrorKind, text: impl std::fmt::Display) -> Error {
        Error::new(kind, format!("{}: {text}", self.name))
    }

    /// Dooms the connection. It is taken down at the end of its turn, when no frame is being read.
    #[cold]
    pub fn fail(&mut self, kind: ErrorKind, text: impl std::fmt::Display) {
        if self.fault.is_none() {
            self.fault = Some(self.error(kind, text));
        }
        self.busy = true;
    }

    /// Sends a small frame ahead of the queued messages, now or when there is room.
    pub fn control<const N: usize>(&mut self, kind: u8, flags: u8, word: u64, words: [u64; N]) {
        let (header, words) = (Header { kind, flags, word }, Words::new(words));
        self.busy = true;
        if self.outbox.control.len() >= MOST_UNREAD_ANSWERS {
            self.fail(ErrorKind::Protocol, "it keeps asking and never reads the answers");
        } else if !self.outbox.control.is_empty()
            || self.outbox.offer(&mut self.wire, header, words.bytes(), &[]).is_none()
        {
            self.outbox.control.push_back((header, words));
        }
    }

    /// Fails one of the peer's operations.
    pub fn refuse(&mut self, op: OpId, why: Failure) {
        self.control(kind::FAILED, why as u8, op.0, []);
    }

    /// Lets go of one of the peer's messages.
    #[inline(always)]
    pub fn repay(&mut self, cost: Cost) {
        if self.credits.repay(cost) {
            self.send_credit();
        }
    }

    #[cold]
    fn send_credit(&mut self) {
        let owed = std::mem::take(&mut self.credits.owed);
        self.control(kind::CREDIT, 0, owed.bytes as u64, [owed.announcements as u64]);
    }
}

pub struct Peers {
    table: Slab<Box<Peer>>,
    /// The latest connection with each worker.
    by_worker: HashMap<WorkerId, PeerId>,
    /// The ranks of each job that this worker is in. Their entries in `by_worker` stay for good.
    pub jobs: Vec<Weak<Ranks>>,
    /// The first rank whose end made an operation fail, here or at a rank that has ended since.
    pub(super) first_failure: Option<Culprit>,
    serial: u64,
}

/// Each member of a job, with its rank.
pub type Ranks = HashMap<WorkerId, usize>;

impl Peers {
    /// A random `serial` keeps one worker's ids from meaning anything to another.
    pub fn new(serial: u64) -> Self {
        Self {
            table: Slab::new(),
            by_worker: HashMap::new(),
            jobs: Vec::new(),
            first_failure: None,
            serial,
        }
    }

    pub fn insert(
        &mut self,
        name: String,
        remote: Option<WorkerId>,
        stranger: bool,
    ) -> Result<&mut Peer> {
        let index = self.table.vacant_key() as u64;
        if index >> PeerId::INDEX_BITS != 0 {
            return Err(Error::new(
                ErrorKind::Resource,
                "a worker has at most 16,777,216 endpoints",
            ));
        }
        self.serial = self.serial.wrapping_add(1);
        let peer = Peer {
            id: PeerId((self.serial << PeerId::INDEX_BITS | index) & ((1 << PeerId::BITS) - 1)),
            phase: Phase::Connecting,
            wire: Wire::Down,
            lane: Lane::Tcp,
            eager_below: 0,
            credits: Credits::default(),
            outbox: Outbox::default(),
            delivery: Delivery::default(),
            unseen: Unseen::default(),
            transfers: Transfers::default(),
            one_sided: OneSidedQueue::default(),
            fault: None,
            gone: false,
            hot: false,
            busy: false,
            readable: false,
            watching_writes: false,
            idle_ticks: 0,
            swept: (0, false),
            references: 0,
            handles: 0,
            closed_on_purpose: false,
            aborted: false,
            committed: false,
            blames: None,
            aborts_job: false,
            #[cfg(feature = "tokio")]
            has_stream: false,
            stranger,
            same_user: false,
            keeps_window: None,
            remote,
            sessions: (self.serial, 0),
            name,
            lanes: Lanes::default(),
            on_connect: Vec::new(),
            on_end: Vec::new(),
            on_close: Vec::new(),
        };
        self.by_worker.extend(remote.map(|worker| (worker, peer.id)));
        Ok(self.table.vacant_entry().insert(Box::new(peer)))
    }

    /// The worker's rank in the oldest job that has it.
    pub fn rank_of(&self, worker: WorkerId) -> Option<usize> {
        self.jobs.iter().find_map(|ranks| ranks.upgrade()?.get(&worker).copied())
    }

    /// The worker behind a peer, even a forgotten one if that was a rank's latest connection.
    pub fn worker_of(&mut self, id: PeerId) -> Option<WorkerId> {
        match self.get(id) {
            Some(peer) => peer.remote,
            None => self.by_worker.iter().find(|&(_, &peer)| peer == id).map(|(&worker, _)| worker),
        }
    }

    pub fn of_worker(&mut self, worker: WorkerId) -> Option<&mut Peer> {
        self.get(*self.by_worker.get(&worker)?)
    }

    #[inline(always)]
    pub fn get(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.table.get_mut(id.index()).map(|peer| &mut **peer).filter(|peer| peer.id == id)
    }

    /// The peer, if a new operation on it may start.
    #[inline(always)]
    pub fn usable(&mut self, id: PeerId) -> Result<&mut Peer> {
        if !self.get(id).is_some_and(|peer| peer.takes_operations()) {
            return Err(self.refuse(id));
        }
        self.get(id).ok_or_else(forgotten)
    }

    /// The error for an operation that needs a peer which is closing or has ended.
    #[cold]
    pub fn refuse(&mut self, id: PeerId) -> Error {
        self.blame(id);
        self.get(id).map_or_else(forgotten, |peer| peer.refusal())
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.table.iter_mut().map(|(_, peer)| &mut **peer)
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Forgets a peer that has ended, once nothing refers to it.
    pub fn reap(&mut self, id: PeerId) {
        if self.get(id).is_some_and(|peer| peer.phase == Phase::Ended && peer.references == 0) {
            let worker = self.table.remove(id.index()).remote;
            if let Some(worker) = worker.filter(|worker| {
                self.by_worker.get(worker) == Some(&id) && self.rank_of(*worker).is_none()
            }) {
                self.by_worker.remove(&worker);
            }
        }
    }
}

#[cold]
pub fn forgotten() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint has ended, or belongs to another worker")
}
