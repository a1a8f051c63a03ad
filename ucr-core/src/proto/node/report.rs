//! What a worker has in flight and with whom, for `ucr-info -p`.

use std::collections::BTreeSet;

use super::Node;
use crate::inspect::{self, Entry, Label, List, MOST_ENTRIES, MOST_PEERS};
use crate::proto::close::Milestone;
use crate::proto::id::{OpId, PeerId, Space, WorkerId};
use crate::proto::ops::{Received, Stage};
use crate::proto::wire::Phase;

/// The tags of the library's own spaces mean nothing to the application.
fn label(space: Space, tag: u64, mask: u64) -> Label {
    match space {
        Space::User => Label::Tag { tag, mask },
        Space::Collective => Label::Collective,
        Space::Stream => Label::Stream,
        // The handler's id is the low end of the tag.
        Space::Active => Label::Handler(tag as u16),
    }
}

impl Node {
    /// What this worker's peers call it.
    pub fn own_name(&self) -> String {
        self.peers.name_of(self.common.worker)
    }

    fn peer_name(&mut self, id: PeerId) -> Option<String> {
        // A peer that connected before the job was joined has another name.
        let worker = (id != PeerId::ANY).then(|| self.peers.worker_of(id))?;
        let known = worker.map(|worker| self.peers.name_of(worker));
        known.or_else(|| self.peers.get(id)?.wire().name().split(" on ").next().map(Into::into))
    }

    pub fn name_of(&self, worker: WorkerId) -> String {
        self.peers.name_of(worker)
    }

    pub fn names_of(&mut self, peers: &[PeerId]) -> List<String> {
        let names = peers.iter().map(|&id| self.peer_name(id).unwrap_or("any peer".into()));
        List::first(MOST_PEERS, names)
    }

    /// The peer of one operation, or those of all that are unfinished. [`PeerId::ANY`] is among them
    /// for a receive from any peer.
    pub fn peers_needed_by(&mut self, operation: Option<OpId>) -> Vec<PeerId> {
        let one = operation.and_then(|id| self.common.ops.pending(id));
        let one = one
            .filter(|op| !matches!(op.stage(), Stage::Joining { .. } | Stage::Collective))
            .map(|op| op.id());
        let pending = self.common.ops.unfinished().filter(|op| one.is_none_or(|id| op.id() == id));
        let mut needed = BTreeSet::new();
        for op in pending {
            let is_peers = op.info().source != PeerId::ANY;
            if is_peers || matches!(op.stage(), Stage::Posted { space: Space::User, .. }) {
                needed.insert(op.info().source);
            }
        }
        let mut needed = Vec::from_iter(needed);
        let mut rank =
            |id: &PeerId| self.peers.get(*id)?.identity().worker.and_then(|it| self.rank_of(it));
        needed.sort_by_cached_key(|id| (rank(id).unwrap_or(usize::MAX), id.index()));
        needed
    }

    /// An operation, unless it is done.
    pub fn describe(&mut self, id: OpId) -> Option<Entry> {
        let (stage, Received { tag, len, source }) =
            self.common.ops.pending(id).map(|op| (op.stage(), op.info()))?;
        let (name, label) = match (stage, self.peers.get(source)) {
            (Stage::Posted { space, serial }, _) => {
                ("recv", Some(label(space, tag, self.common.inbox.mask_of(space, serial, id)?)))
            }
            (Stage::Sending { key }, Some(peer)) => {
                ("send", peer.sender.space_of(key).map(|space| label(space, tag, u64::MAX)))
            }
            (Stage::OneSided { .. }, _) => ("put, get or atomic", None),
            (Stage::Collective, _) => ("nonblocking collective", None),
            (Stage::Opening, _) => ("open", None),
            (Stage::Joining { .. }, _) => ("flush or batch", None),
            (Stage::Waiting, None) => ("accept", None),
            (Stage::Waiting, Some(peer)) => match peer.closing.milestone_of(id) {
                Some(Milestone::Connected) => ("connected", None),
                Some(Milestone::Ended) => ("closed", None),
                Some(Milestone::Closed) => ("close", None),
                None if len > 0 => ("recv", None),
                None => ("flush", None),
            },
            // Its message has matched, and is on its way.
            _ => ("recv", None),
        };
        Some(Entry { name: name.into(), label, peer: self.peer_name(source), len })
    }

    fn describe_all(&mut self, ids: List<OpId>) -> List<Entry> {
        let items = ids.items.into_iter().filter_map(|id| self.describe(id)).collect();
        List { total: ids.total, items }
    }

    fn describe_peer(&mut self, id: PeerId) -> Option<inspect::Peer> {
        let (name, peer) = (self.peer_name(id)?, self.peers.get(id)?);
        let state = match peer.wire().phase() {
            Phase::Connecting => "connecting",
            Phase::Open => "open",
            Phase::Closing => "closing",
            Phase::Draining | Phase::Ended => "ended",
        };
        let host = peer.wire().name().split_once(" on ").map(|(_, host)| host.to_owned());
        let (error, lanes) = (peer.wire().fault().map(ToString::to_string), peer.lanes());
        Some(inspect::Peer {
            name,
            host,
            state: state.into(),
            error,
            message: lanes.message,
            bulk: lanes.bulk.clone(),
            routes: lanes.routes.iter().map(ToString::to_string).collect(),
            traffic: lanes.used().collect(),
        })
    }

    /// The peers, with the `needed` ones first.
    fn describe_peers(&mut self, needed: &[PeerId]) -> List<inspect::Peer> {
        let first = &needed[..needed.len().min(MOST_PEERS)];
        let all = Vec::from_iter(self.peers.iter().map(|peer| peer.id()));
        let ordered = first.iter().chain(all.iter().filter(|id| !first.contains(id)));
        let items = ordered.filter_map(|&id| self.describe_peer(id)).take(MOST_PEERS).collect();
        List { total: all.len(), items }
    }

    /// The part of a report that the protocols know, for a worker that waits for the `needed` peers.
    pub fn report(&mut self, needed: &[PeerId]) -> inspect::Worker {
        let (receives, held) = (
            self.common.inbox.oldest_posted(MOST_ENTRIES),
            self.common.inbox.oldest_held(MOST_ENTRIES),
        );
        let unexpected = held.items.into_iter().map(|(space, message, is_here)| Entry {
            name: if is_here { "eager" } else { "rendezvous" }.into(),
            label: Some(label(space, message.tag, u64::MAX)),
            peer: self.peer_name(message.source),
            len: message.len,
        });
        let unexpected = List { total: held.total, items: unexpected.collect() };
        let others = self.common.ops.unfinished();
        let mut others =
            others.filter(|op| !matches!(op.stage(), Stage::Posted { .. } | Stage::Timer));
        let items = Vec::from_iter(others.by_ref().take(MOST_ENTRIES).map(|op| op.id()));
        let operations = List { total: items.len() + others.count(), items };
        inspect::Worker {
            name: self.own_name(),
            rank: self.rank_of(self.common.worker),
            waits_for: self.names_of(needed),
            receives: self.describe_all(receives),
            unexpected,
            operations: self.describe_all(operations),
            peers: self.describe_peers(needed),
            ..Default::default()
        }
    }
}
