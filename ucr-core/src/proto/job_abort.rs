//! Ending a job that has no launcher to do it.
//!
//! A rank's exit fails only what waits for that rank. Its abort also fails the receives from any
//! peer, for which the others would wait for ever.

use super::cancel;
use crate::error::ErrorKind;
use crate::state::hub::Hub;
use crate::state::id::PeerId;
use crate::state::peer::{Peer, Peers};

/// Ends the connection, which also tells the peer that it has been heard.
pub fn on_frame(peer: &mut Peer, code: u64) {
    (peer.aborts_job, peer.gone) = (true, true);
    peer.fail(ErrorKind::PeerLost, format_args!("it has aborted the job with code {code}"));
}

/// Acts on the abort of a peer that is being retired, if it is a rank.
pub fn take_effect(peers: &mut Peers, hub: &mut Hub, id: PeerId) -> Option<()> {
    let peer = peers.get(id).filter(|peer| peer.aborts_job)?;
    let (worker, error) = (peer.remote?, peer.fault.clone()?);
    peers.rank_of(worker)?;
    for id in hub.ops.all_pending(|op| op.info.source == PeerId::ANY) {
        cancel::unpost(hub, id, || error.clone());
    }
    hub.job_abort.get_or_insert(error);
    peers.blame(id)
}
