//! Calling peers on other hosts that may be unable to call this worker.
//!
//! A worker behind NAT or a firewall cannot learn that a peer is trying to reach it. So one that has
//! nothing to do *offers* a connection, once, to each peer whose address it has but has not used.
//! An offer that fails leaves the peer dormant.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ucr_transports::sys::descriptor;

use super::Connector;
use crate::proto::id::{PeerId, WorkerId};
use crate::proto::node::Node;
use crate::select::Lanes;
use crate::wireup::address::Address;
use crate::wireup::attempt::Attempt;
use crate::wireup::network::Whereabouts;

/// More peers than this get offers only once one has said that it cannot reach this worker, and
/// then this many at a time. A large job on a sound network thus stays sparsely connected.
const MOST_OFFERS: usize = 32;
/// After this long a call is not merely late because a packet was lost.
const HANGING_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Offers {
    /// An address goes when its job does, or when its dormant peer is dialled or closed.
    due: VecDeque<Weak<Address>>,
    /// The ranks that have had a connection. A new peer would take the place by which one is
    /// remembered after its end.
    met: HashSet<WorkerId>,
    /// What the worker's lanes had carried at the last sweep.
    carried: Option<u64>,
    /// A peer has tried to call this worker in vain.
    pub is_unreachable: bool,
}

impl Connector {
    /// Notes a peer that this worker may yet have to call.
    pub fn note_address(&mut self, node: &mut Node, address: &Arc<Address>) {
        // A connection can be older than the job that makes its peer a rank.
        super::note_rank(node, address.id);
        let is_unused = node.peer_of(address.id).is_none_or(|it| self.is_dormant(it.id()));
        let due = &mut self.offers.due;
        if is_unused && self.local.whereabouts_of(address) == Whereabouts::Elsewhere {
            if due.len() == due.capacity() {
                due.retain(|it| it.strong_count() > 0);
                due.reserve(due.len());
            }
            due.push_back(Arc::downgrade(address));
        }
    }

    /// Notes that a peer has been connected, and so needs no offer.
    pub(super) fn note_meeting(&mut self, node: &mut Node, id: PeerId) {
        let worker = node.worker_of(id);
        let is_rank = |&worker: &WorkerId| self.has_offers() && node.rank_of(worker).is_some();
        let rank = worker.filter(is_rank);
        self.offers.met.extend(rank);
    }

    /// Whether this side has dialled the peer, and none of its calls has got through.
    pub(super) fn has_called_in_vain(&self, id: PeerId) -> bool {
        let Some(dial) = self.dials.get(&id) else { return false };
        let attempts = dial.attempts.iter().map(|&index| &self.attempts[index]);
        let mut calls = attempts.filter(|attempt| attempt.route().is_some());
        let has_lasted = calls.clone().any(|call| self.now >= call.since + HANGING_TIME);
        dial.awaits_call || has_lasted && !calls.any(Attempt::is_connected)
    }

    /// Whether [`Self::make_offers`] may have work.
    pub fn has_offers(&self) -> bool {
        !self.offers.due.is_empty()
    }

    /// Call once a sweep.
    pub fn make_offers(&mut self, node: &mut Node) {
        if !self.has_offers() {
            (self.offers.carried, self.offers.met) = Default::default();
            return;
        }
        let mut traffic = Lanes::default();
        node.add_traffic_to(&mut traffic);
        let is_idle = self.offers.carried.replace(traffic.carried()) == Some(traffic.carried());
        let is_unreachable = self.offers.is_unreachable;
        if !is_idle && !is_unreachable {
            return;
        }
        let mut chosen = Vec::new();
        while chosen.len() <= MOST_OFFERS
            && let Some(address) = self.offers.due.pop_front()
        {
            let is_unused = |it: &Arc<Address>| match node.peer_of(it.id) {
                Some(peer) => self.is_untouched(peer.id()),
                None => !self.offers.met.contains(&it.id),
            };
            chosen.extend(address.upgrade().filter(is_unused));
        }
        // Half of the descriptors are left to what the application asks for.
        let with_sockets = node.peers().filter(|it| !self.is_untouched(it.id())).count();
        let room = (descriptor::limit() / 2).saturating_sub(with_sockets as u64);
        let room = if chosen.len() > MOST_OFFERS && !is_unreachable { 0 } else { room };
        for address in chosen.drain(room.min(chosen.len() as u64) as usize..).rev() {
            self.offers.due.push_front(Arc::downgrade(&address));
        }
        for address in chosen {
            if let Ok((id, _)) = self.find(node, &address)
                && self.is_untouched(id)
            {
                self.start_dial(node, id, &address);
            }
        }
    }
}
