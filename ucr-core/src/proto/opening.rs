//! The start of a connection, once its lanes are known.

use crate::error::ErrorKind;
use crate::log::log;
use crate::select::Lanes;
use crate::state::credits::{Cost, Credits};
use crate::state::hub::Hub;
use crate::state::peer::{Peer, Phase};

/// Lets a peer's operations begin, or fails it if no lane reaches it.
pub fn start(hub: &mut Hub, peer: &mut Peer, lanes: Lanes, peer_limit: Cost) {
    let sizes = peer.wire.sizes();
    peer.eager_below = hub.config.rndv_thresh.unwrap_or(sizes.eager + 1).min(sizes.most_eager + 1);
    peer.credits = Credits::new(hub.limit(), peer_limit);
    peer.lanes = lanes;
    peer.busy = true;
    hub.attend(peer);
    let Some(lane) = peer.lanes.message else {
        let causes: Vec<_> = peer.lanes.refusals.iter().map(ToString::to_string).collect();
        return peer.fail(
            ErrorKind::Unreachable,
            format_args!("no lane reaches it: {}", causes.join(" ")),
        );
    };
    peer.lane = lane;
    if let Some(link) = peer.wire.link() {
        link.own_status().set_reading(!hub.dropping);
    }
    peer.lanes.split_at(peer.eager_below);
    log!(info, "{}: {}", peer.name, peer.lanes);
    if peer.phase == Phase::Connecting {
        peer.phase = Phase::Open;
    }
    for id in std::mem::take(&mut peer.on_connect) {
        if hub.ops.pending(id).is_some() {
            hub.ops.complete(id, None);
        }
    }
}
