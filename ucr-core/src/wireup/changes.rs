//! Bringing the report of a peer's lanes up to date when a lane or a bulk method reports a change.

use std::any::Any;

use ucr_transports::cma::Revoked;
use ucr_transports::verbs::{self as verbs_lane, Change, Fault, Happened, Transport};

use super::local::Local;
use crate::lane::{Lane, Refusal};
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::proto::peer::Peer;
use crate::select::{self, Lanes, Route, verbs};

const COPYING: &str = "; copying through bounce buffers";
const UNCACHED: &str = "; registering for each message";

pub fn apply(local: &Local, node: &mut Node, id: PeerId, notice: Box<dyn Any + Send>) {
    let Some(peer) = node.peer(id) else { return };
    if let Some(&revoked) = notice.downcast_ref() {
        on_cma_revoked(peer, revoked);
    } else if let Ok(change) = notice.downcast::<Change>() {
        let was_open = peer.lanes().message.is_some() && peer.wire().fault().is_none();
        match on_verbs_change(local, peer, *change) {
            Some(lanes) => node.open(id, lanes),
            None if was_open => node.adopt_limits(id),
            None => {}
        }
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

/// Shows the links in use, or else the socket if it `carries` the frames.
fn set_routes(name: &str, lanes: &mut Lanes, links: Vec<verbs_lane::Route>, carries: bool) {
    let mut old = std::mem::take(&mut lanes.routes);
    lanes.standby = old.pop_if(|route| route.lane == Lane::Tcp).or(lanes.standby.take());
    for verbs_lane::Route { transport, ports: [device, peer], lowered_mtu } in links {
        let route = Route { lane: verbs::lane(transport), device, peer };
        if let Some(mtu) = lowered_mtu.filter(|_| !old.contains(&route)) {
            let remedy = "Give the switches between them the MTU of the ports";
            log!(warn, "{name}: {route} passes no larger RDMA MTU than {mtu}. {remedy}.");
        }
        lanes.routes.push(route);
    }
    let socket = lanes.standby.take_if(|_| carries && lanes.routes.is_empty());
    lanes.routes.extend(socket);
}

/// Records why rc is slower than it could be.
fn add_remark(lanes: &mut Lanes, fault: &Fault, consequence: &str) -> Refusal {
    let mut refusal = verbs::refusal(Transport::Rc, fault);
    refusal.reason += consequence;
    lanes.refusals.push(refusal.clone());
    lanes.refusals.sort_by_key(|refusal| refusal.lane);
    refusal
}

/// Returns the lanes to open the peer with, if frames can flow for the first time.
fn on_verbs_change(
    local: &Local,
    peer: &mut Peer,
    Change { what, faults, routes }: Change,
) -> Option<Lanes> {
    let name = peer.wire().name().to_owned();
    let lanes = peer.lanes();
    let is_remark = |it: &Refusal| [COPYING, UNCACHED].iter().any(|end| it.reason.ends_with(end));
    let is_outdated = |it: &Refusal| matches!(it.lane, Lane::Rc | Lane::Ud) && !is_remark(it);
    lanes.refusals.retain(|refusal| !is_outdated(refusal));
    let faults = Transport::ALL.into_iter().zip(&faults);
    lanes
        .refusals
        .splice(..0, faults.filter_map(|(it, fault)| Some(verbs::refusal(it, fault.as_ref()?))));
    lanes.refusals.sort_by_key(|refusal| refusal.lane);
    let tcp = lanes.refusals.iter().all(|it| it.lane != Lane::Tcp).then_some(Lane::Tcp);
    set_routes(&name, lanes, routes, tcp.is_some());
    local.host.adviser.note_routes(&lanes.routes);
    let opened_on =
        |lane: Option<Lane>| Lanes { message: lane, bulk: Vec::from_iter(lane), ..lanes.clone() };
    match (what, lanes.message) {
        (Happened::Refused, None) => return Some(opened_on(tcp)),
        (Happened::Lost | Happened::Refused | Happened::Rails(None), _) => {}
        (Happened::Rails(Some(fault)), _) => {
            log!(warn, "{name}: rc: {}; going on without that rail", fault.reason);
            lanes.traffic_mut(Lane::Rc).fallbacks += 1;
        }
        (Happened::Copying(fault), _) => {
            let remark = add_remark(lanes, &fault, COPYING);
            log!(warn, "{name}: {remark}");
        }
        (Happened::Uncached(fault, is_first), _) => {
            let remark = add_remark(lanes, &fault, UNCACHED);
            if is_first {
                log!(warn, "{remark}");
            }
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
        }
    }
    None
}
