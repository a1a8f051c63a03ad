//! A peer on rc or ud: what the fabric's events mean for it.

use ucr_transports::frame::Frame;
use ucr_transports::reliable::Frames;
use ucr_transports::verbs::{Event, Transport};

use super::{Violation, dispatch, opening, rdma};
use crate::error::ErrorKind;
use crate::lane::Lane;
use crate::log::log;
use crate::select::verbs;
use crate::state::hub::Hub;
use crate::state::id::OpId;
use crate::state::peer::Peer;
use crate::state::wire::Wire;

/// Handles a frame from the socket of a peer that is, or was, in the fabric.
pub fn on_control(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) {
    let message = frame.take_vec();
    // A side without devices has settled on tcp before the peer's offer arrives.
    if let Some(member) = peer.wire.member() {
        member.fabric().on_control(member.index, &message);
        take_events(peer, hub);
    }
}

/// Handles all that has arrived from this peer, ahead of the worker's other peers.
pub fn catch_up(peer: &mut Peer, hub: &mut Hub) {
    if let Some(member) = peer.wire.member() {
        member.fabric().poll();
        take_events(peer, hub);
    }
}

pub fn take_events(peer: &mut Peer, hub: &mut Hub) {
    while let Some(event) = peer.wire.member().and_then(|m| m.fabric().next_event_of(m.index)) {
        on_event(peer, hub, event);
    }
}

pub fn on_event(peer: &mut Peer, hub: &mut Hub, event: Event) {
    peer.busy |= !matches!(event, Event::Frames(_));
    match event {
        _ if peer.fault.is_some() => {}
        Event::Frames(frames) => on_frames(peer, hub, frames),
        Event::Moved => {}
        Event::Control => _ = peer.wire.flush(),
        Event::Transferred(id, ending) => {
            rdma::on_transferred(peer, &mut hub.ops, OpId(id), ending)
        }
        Event::Carrier(transport) => on_carrier(peer, hub, transport),
        Event::Refused => {
            list_refusals(peer);
            let limit = peer.wire.member().and_then(|member| member.unopened);
            peer.wire.leave_fabric();
            let tcp = peer.lanes.refusals.iter().all(|refusal| refusal.lane != Lane::Tcp);
            open(peer, hub, tcp.then_some(Lane::Tcp), limit.unwrap_or_default());
        }
        Event::Lost(fault) => {
            list_refusals(peer);
            let why = "no lane has reached it within UCR_PEER_TIMEOUT, and tcp is not allowed";
            peer.fail(ErrorKind::PeerLost, format_args!("{why}: {}", fault.reason));
        }
        Event::Violated(violation) => dispatch::punish(peer, Violation(violation.0)),
    }
}

fn on_frames(peer: &mut Peer, hub: &mut Hub, frames: Frames) {
    for (header, payload) in frames.iter() {
        // SAFETY: the frame ends with this statement, and `frames` outlives it.
        dispatch::handle(peer, hub, unsafe { Frame::new(header, payload.as_ptr(), payload.len()) });
        if peer.fault.is_some() {
            break;
        }
    }
    if let Some(member) = peer.wire.member() {
        member.fabric().recycle(frames);
    }
}

fn open(peer: &mut Peer, hub: &mut Hub, lane: Option<Lane>, limit: crate::state::credits::Cost) {
    let mut lanes = std::mem::take(&mut peer.lanes);
    (lanes.message, lanes.bulk) = (lane, lane.into_iter().collect());
    opening::start(hub, peer, lanes, limit);
}

#[cold]
fn on_carrier(peer: &mut Peer, hub: &mut Hub, transport: Option<Transport>) {
    list_refusals(peer);
    let Some(member) = peer.wire.member() else { return };
    member.verbs.switched.set(true);
    member.has_link = transport.is_some();
    member.rc_links += u32::from(transport == Some(Transport::Rc));
    let lane = transport.map(verbs::lane).or(member.may_use_tcp.then_some(Lane::Tcp));
    if let Some(limit) = member.unopened.take() {
        // A link can fail between its trial and this; the fabric then looks for the next.
        let allowed = if hub.config.tls.contains(Lane::Rc) { Lane::Rc } else { Lane::Ud };
        return open(peer, hub, lane.or(Some(allowed)), limit);
    }
    let old = peer.lane;
    let cause = peer.lanes.refusals.iter().find(|refusal| refusal.lane == old);
    let cause = cause.map_or("it has failed", |refusal| &refusal.reason);
    match lane {
        None => return log!(warn, "{}: {old}: {cause}; waiting for a lane", peer.name),
        Some(lane) if lane > old => {
            log!(warn, "{}: {old}: {cause}; going on over {lane}", peer.name);
            peer.traffic().fallbacks += 1;
        }
        Some(lane) => log!(info, "{}: now on {lane}", peer.name),
    }
    peer.lane = lane.unwrap_or(old);
    (peer.lanes.message, peer.lanes.bulk) = (lane, vec![peer.lane]);
    peer.lanes.split_at(peer.eager_below);
}

/// Brings the refusals of rc and ud up to date.
pub fn list_refusals(peer: &mut Peer) {
    let Wire::Verbs(_, member) = &peer.wire else { return };
    let (fabric, refusals) = (member.fabric(), &mut peer.lanes.refusals);
    let refusal =
        |transport| Some(verbs::refusal(transport, fabric.fault(member.index, transport)?));
    refusals.retain(|refusal| !matches!(refusal.lane, Lane::Rc | Lane::Ud));
    refusals.extend(Transport::ALL.into_iter().filter_map(refusal).chain(member.copying.clone()));
    refusals.sort_by_key(|refusal| refusal.lane);
}
