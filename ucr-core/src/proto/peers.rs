//! The table of a worker's peers, and the list of those that have work.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use ucr_transports::hint::unlikely;

use slab::Slab;

use super::connection::Identity;
use super::id::{PeerId, WorkerId};
use super::peer::Peer;
use super::unseen::Unseen;
use super::wire::Wire;
use crate::error::{Error, ErrorKind, Result};
use crate::select::Lanes;

/// Each member of a job, with its rank.
pub type Ranks = HashMap<WorkerId, usize>;

/// The peers that have work, each once.
#[derive(Default)]
pub(super) struct Agenda(pub Vec<PeerId>);

impl Agenda {
    /// Lists the peer if it has work.
    #[inline(always)]
    pub fn note(&mut self, peer: &mut Peer) {
        if unlikely(peer.conn.wire.has_work()) && !peer.is_on_agenda {
            self.add(peer);
        }
    }

    #[cold]
    #[inline(never)]
    fn add(&mut self, peer: &mut Peer) {
        peer.is_on_agenda = true;
        self.0.push(peer.id());
    }
}

pub(super) struct Peers {
    /// The peer that is likeliest to be asked for. Its place in `table` is empty meanwhile.
    nearest: Option<Box<Peer>>,
    nearest_id: PeerId,
    table: Slab<Option<Box<Peer>>>,
    /// The latest connection with each worker.
    by_worker: HashMap<WorkerId, PeerId>,
    /// The ranks of each job that this worker is in. Their entries in `by_worker` stay for good.
    jobs: Vec<Weak<Ranks>>,
    serial: u64,
    /// The failures that forgotten peers have left to a flush of every peer.
    pub unseen: Unseen,
    /// What their lanes have carried.
    forgotten: Lanes,
}

impl Peers {
    /// A random `serial` keeps one worker's ids from meaning anything to another.
    pub fn new(serial: u64) -> Self {
        let (nearest, table, by_worker, jobs, unseen, forgotten) = Default::default();
        Self { nearest, nearest_id: PeerId::ANY, table, by_worker, jobs, serial, unseen, forgotten }
    }

    pub fn insert(
        &mut self,
        name: String,
        identity: Identity,
        most_unread_answers: usize,
    ) -> Result<PeerId> {
        let index = self.table.vacant_key() as u64;
        if index >> PeerId::INDEX_BITS != 0 {
            return Err(Error::new(
                ErrorKind::Resource,
                "a worker has at most 16,777,216 endpoints",
            ));
        }
        self.serial = self.serial.wrapping_add(1);
        let id = PeerId((self.serial << PeerId::INDEX_BITS | index) & ((1 << PeerId::BITS) - 1));
        let identity = Identity { sessions: (self.serial, 0), ..identity };
        self.table
            .insert(Some(Box::new(Peer::new(Wire::new(id, name, most_unread_answers), identity))));
        self.by_worker.extend(identity.worker.map(|worker| (worker, id)));
        Ok(id)
    }

    pub fn join_job(&mut self, ranks: &Arc<Ranks>) {
        self.jobs.retain(|job| job.strong_count() > 0);
        self.jobs.push(Arc::downgrade(ranks));
    }

    /// The worker's rank in the oldest job that has it.
    pub fn rank_of(&self, worker: WorkerId) -> Option<usize> {
        self.jobs.iter().find_map(|ranks| ranks.upgrade()?.get(&worker).copied())
    }

    /// What errors and reports call a worker.
    pub fn name_of(&self, worker: WorkerId) -> String {
        let rank = self.rank_of(worker).map(|rank| format!("rank {rank}"));
        rank.unwrap_or_else(|| format!("peer {:08x}", worker.0 >> 32))
    }

    /// The worker behind a peer, even a forgotten one if that was a rank's latest connection.
    pub fn worker_of(&mut self, id: PeerId) -> Option<WorkerId> {
        match self.get(id) {
            Some(peer) => peer.conn.identity.worker,
            None => self.by_worker.iter().find(|&(_, &peer)| peer == id).map(|(&worker, _)| worker),
        }
    }

    pub fn make_latest(&mut self, worker: WorkerId, id: PeerId) {
        self.by_worker.insert(worker, id);
    }

    pub fn of_worker(&mut self, worker: WorkerId) -> Option<&mut Peer> {
        self.get(*self.by_worker.get(&worker)?)
    }

    #[inline(always)]
    pub fn get(&mut self, id: PeerId) -> Option<&mut Peer> {
        if !unlikely(id != self.nearest_id) {
            return self.nearest.as_deref_mut();
        }
        self.table.get_mut(id.index())?.as_deref_mut().filter(|peer| peer.id() == id)
    }

    /// Makes this peer, or none, the quickest to get.
    pub fn bring_near(&mut self, id: PeerId) {
        if let Some(former) = self.nearest.take() {
            self.table[self.nearest_id.index()] = Some(former);
        }
        self.nearest =
            self.table.get_mut(id.index()).and_then(|it| it.take_if(|peer| peer.id() == id));
        self.nearest_id = self.nearest.as_ref().map_or(PeerId::ANY, |peer| peer.id());
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Peer> {
        let mut nearest = self.nearest.as_deref_mut();
        self.table
            .iter_mut()
            .filter_map(move |(_, peer)| peer.as_deref_mut().or_else(|| nearest.take()))
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Adds what has been carried to and from every peer, past or present.
    pub fn add_traffic_to(&mut self, total: &mut Lanes) {
        total.add_traffic(&self.forgotten);
        self.iter().for_each(|peer| total.add_traffic(peer.lanes()));
    }

    /// Forgets a peer that has ended, once nothing refers to it.
    pub fn reap(&mut self, id: PeerId) {
        if self.get(id).is_some_and(|peer| peer.is_forgettable()) {
            if id == self.nearest_id {
                self.bring_near(PeerId::ANY);
            }
            let Some(mut peer) = self.table.remove(id.index()) else { return };
            self.forgotten.add_traffic(peer.lanes());
            let worker = peer.conn.identity.worker;
            if peer.was_unflushed {
                self.unseen.absorb(peer.conn.delivery.into_unseen());
            }
            let is_obsolete =
                |it: &WorkerId| self.by_worker.get(it) == Some(&id) && self.rank_of(*it).is_none();
            if let Some(worker) = worker.filter(is_obsolete) {
                self.by_worker.remove(&worker);
                self.by_worker.shrink_to(4 * self.by_worker.len() + 16);
            }
        }
    }
}
