//! Bringing the report of a peer's lanes up to date when a lane or a bulk method reports a change.

use std::any::Any;

use ucr_transports::cma::Revoked;
use ucr_transports::verbs::{Change, Happened, Transport};

use super::local::Local;
use crate::lane::{Lane, Refusal};
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::proto::peer::Peer;
use crate::select::{self, Lanes, verbs};

const COPYING: &str = "; copying through bounce buffers";

pub fn apply(local: &Local, node: &mut Node, id: PeerId, notice: Box<dyn Any + Send>) {
    let Some(peer) = node.peer(id) else { return };
    if let Some(&revoked) = notice.downcast_ref() {
        on_cma_revoked(peer, revoked);
    } else if let Some(lanes) =
        notice.downcast().ok().and_then(|it| on_verbs_change(local, peer, *it))
    {
        node.open(id, lanes);
    }
}

fn on_cma_revoked(peer: &mut Peer, revoked: Revoked) {
    if revoked.is_first {
        let refusal = select::cma_revoked(revoked.errno);
        log!(warn, "{}: {refusal}", peer.wire().name());
        peer.lanes().refusals.push(refusal);
    }
    if !revoked.still_receives {
        peer.lanes().drop_bulk(Lane::Cma);
    }
}

/// Returns the lanes to open the peer with, if this is the end of its first trial.
fn on_verbs_change(
    local: &Local,
    peer: &mut Peer,
    Change { what, faults }: Change,
) -> Option<Lanes> {
    let (name, eager_below) = (peer.wire().name().to_owned(), peer.eager_below());
    let lanes = peer.lanes();
    let is_outdated =
        |it: &Refusal| matches!(it.lane, Lane::Rc | Lane::Ud) && !it.reason.ends_with(COPYING);
    lanes.refusals.retain(|refusal| !is_outdated(refusal));
    let faults = Transport::ALL.into_iter().zip(&faults);
    lanes
        .refusals
        .splice(..0, faults.filter_map(|(it, fault)| Some(verbs::refusal(it, fault.as_ref()?))));
    lanes.refusals.sort_by_key(|refusal| refusal.lane);
    let tcp = lanes.refusals.iter().all(|it| it.lane != Lane::Tcp).then_some(Lane::Tcp);
    let opened_on =
        |lane: Option<Lane>| Lanes { message: lane, bulk: Vec::from_iter(lane), ..lanes.clone() };
    match (what, lanes.message) {
        (Happened::Lost, _) => {}
        (Happened::Refused, _) => return Some(opened_on(tcp)),
        (Happened::Copying(fault), _) => {
            let mut refusal = verbs::refusal(Transport::Rc, &fault);
            refusal.reason += COPYING;
            log!(warn, "{name}: {refusal}");
            lanes.refusals.push(refusal);
            lanes.refusals.sort_by_key(|refusal| refusal.lane);
        }
        (Happened::Carrier(transport), None) => {
            // A link can fail between its trial and this; the fabric then looks for the next.
            let allowed = if local.lanes.contains(Lane::Rc) { Lane::Rc } else { Lane::Ud };
            return Some(opened_on(transport.map(verbs::lane).or(tcp).or(Some(allowed))));
        }
        (Happened::Carrier(transport), Some(old)) => {
            let cause = lanes.refusals.iter().find(|refusal| refusal.lane == old);
            let cause = cause.map_or("it has failed", |refusal| &refusal.reason);
            let Some(lane) = transport.map(verbs::lane).or(tcp) else {
                log!(warn, "{name}: {old}: {cause}; waiting for a lane");
                return None;
            };
            if lane > old {
                log!(warn, "{name}: {old}: {cause}; going on over {lane}");
                lanes.traffic_mut(old).fallbacks += 1;
            } else {
                log!(info, "{name}: now on {lane}");
            }
            (lanes.message, lanes.bulk) = (Some(lane), vec![lane]);
            lanes.split_at(eager_below);
        }
    }
    None
}
