//! The ranks that joined, and the endpoints to them.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::card::{Card, Membership, check_crowding, job_error, node_map};
use super::deadline::Deadline;
use crate::proto::peers::Ranks;
use crate::{Address, Endpoint, Error, ErrorKind, PeerId, Result, Worker};

pub struct Roster {
    pub worker: Worker,
    pub membership: Membership,
    pub nodes: Vec<usize>,
    /// How many ranks of this node take turns on one CPU. It is 1 if each has its own.
    pub ranks_per_cpu: usize,
    members: Vec<Member>,
    ranks: Arc<Ranks>,
}

struct Member {
    address: Arc<Address>,
    endpoint: OnceCell<Endpoint>,
}

impl Roster {
    pub fn new(worker: &Worker, membership: Membership, cards: &[Card<'_>]) -> Result<Self> {
        let mut members = Vec::with_capacity(cards.len());
        let mut ranks = HashMap::with_capacity(cards.len());
        for (rank, card) in cards.iter().enumerate() {
            let address = Address::from_bytes(card.address).map_err(|cause| {
                job_error(format!("rank {rank} sent a bad address: {cause}")).with_rank(rank)
            })?;
            if let Some(other) = ranks.insert(address.id(), rank) {
                return Err(job_error(format!("ranks {other} and {rank} are the same worker"))
                    .with_rank(rank));
            }
            members.push(Member { address: address.into(), endpoint: OnceCell::new() });
        }
        let nodes = node_map(&Vec::from_iter(cards.iter().map(|card| card.machine)));
        let ranks = Arc::new(ranks);
        let ranks_per_cpu = check_crowding(cards, membership.rank);
        worker.join_job(&ranks, ranks_per_cpu, members.iter().map(|member| &member.address))?;
        Ok(Self { worker: worker.clone(), membership, nodes, ranks_per_cpu, members, ranks })
    }

    pub fn check(&self, rank: usize) -> Result<()> {
        let size = self.membership.size;
        if rank >= size {
            let text = format!("there is no rank {rank} in a job of size {size}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(())
    }

    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        self.check(rank)?;
        let member = &self.members[rank];
        if let Some(endpoint) = member.endpoint.get() {
            return Ok(endpoint.clone());
        }
        let endpoint = self.worker.connect(&member.address)?;
        Ok(member.endpoint.get_or_init(|| endpoint).clone())
    }

    /// Tells every other rank that progresses within `UCR_CLOSE_TIMEOUT` that the job has ended.
    pub fn announce_abort(&self, code: u8) {
        let others = (0..self.membership.size).filter(|&rank| rank != self.membership.rank);
        let mut unheard: Vec<_> =
            others.filter_map(|rank| self.endpoint(rank).ok()?.abort_job(code).ok()).collect();
        let deadline = Deadline::after(self.worker.context().config().close_timeout);
        // The process exits whether or not they could be told.
        deadline.progress_until(&self.worker, || {
            while unheard.pop_if(|request| request.is_done()).is_some() {}
            unheard.is_empty()
        });
    }

    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.ranks.get(&self.worker.worker_of(peer)?).copied()
    }
}
