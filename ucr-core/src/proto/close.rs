//! Closing a connection in order.
//!
//! Each side says goodbye when its operations are done. The connection ends when both have, and
//! each knows what became of its messages, including those that crossed the other's goodbye.

use ucr_transports::sys::clock;

use super::{cancel, flush};
use crate::error::{ErrorKind, Result};
use crate::state::hub::Hub;
use crate::state::id::PeerId;
use crate::state::kind;
use crate::state::ops::Work;
use crate::state::peer::{Peer, Phase};
use crate::state::wire::Wire;

/// Lets no new operation start. The connection ends when the earlier ones have, or at the timeout.
pub fn begin(peer: &mut Peer, hub: &Hub, by_peer: bool) {
    if let Phase::Connecting | Phase::Open = peer.phase {
        let deadline = clock::coarse().saturating_add(hub.config.close_timeout);
        peer.phase = Phase::Closing { deadline, by_peer, said_bye: false, heard_bye: false };
        (peer.busy, peer.closed_on_purpose) = (true, true);
    }
}

/// Says goodbye once everything has left, and ends the connection once nothing is left to hear.
pub fn pump(peer: &mut Peer, dropping: bool) {
    let Phase::Closing { said_bye, heard_bye, .. } = &mut peer.phase else { return };
    let (outbox, transfers, heard_bye) = (&peer.outbox, &peer.transfers, *heard_bye);
    if !*said_bye {
        if outbox.unfinished + outbox.streams.len() + transfers.started + transfers.waiting.len()
            > 0
        {
            return;
        }
        *said_bye = true;
        flush::confirm_unasked(peer);
        let taken = peer.delivery.report();
        peer.control(kind::BYE, if dropping { kind::LAST } else { 0 }, taken, []);
    }
    let unconnected = matches!(peer.wire, Wire::Down) && (dropping || !peer.committed);
    let settled = heard_bye && peer.delivery.is_confirmed();
    if unconnected || settled && peer.outbox.control.is_empty() && peer.wire.deliver() {
        end(peer);
    }
}

fn end(peer: &mut Peer) {
    peer.fault = Some(peer.refusal());
    peer.busy = true;
}

pub fn on_bye(peer: &mut Peer, hub: &mut Hub, flags: u8, taken: u64) {
    flush::on_receipt(peer, &mut hub.ops, taken);
    if flags & kind::ABORT != 0 {
        peer.gone = true;
        let cause = "the peer has aborted the connection, or has left with operations unfinished";
        return peer.fail(ErrorKind::PeerLost, cause);
    }
    hub.known_alive = PeerId::ANY;
    let was_closing = matches!(peer.phase, Phase::Closing { .. });
    let on_purpose = peer.closed_on_purpose || flags & kind::LAST == 0;
    begin(peer, hub, true);
    peer.closed_on_purpose = on_purpose;
    let Phase::Closing { said_bye, heard_bye, .. } = &mut peer.phase else { return };
    let (said_bye, repeated) = (*said_bye, std::mem::replace(heard_bye, true));
    if said_bye {
        flush::answer(peer);
    }
    if flags & kind::LAST != 0 {
        // A worker that is being dropped takes nothing more.
        return end(peer);
    } else if repeated {
        return;
    }
    // No message will come, and nobody waits for what this side was not about to finish anyway.
    for id in hub.ops.all_pending(|op| op.info.source == peer.id) {
        match hub.ops.at(id).work {
            Work::Posted { .. } => _ = cancel::unpost(hub, id, || peer.refusal()),
            _ if !was_closing => cancel::for_goodbye(peer, &mut hub.ops, id),
            _ => {}
        }
    }
}

/// The socket has closed or the process has ended, and all that it sent has been read.
pub fn on_hangup(peer: &mut Peer, cause: &str) {
    match peer.phase {
        Phase::Closing { heard_bye: true, .. } => end(peer),
        Phase::Closing { said_bye: true, .. } if peer.delivery.is_confirmed() => end(peer),
        _ => peer.fail(ErrorKind::PeerLost, cause),
    }
}

/// Ends a close that has taken too long. Only what may not have arrived makes that an error.
pub fn on_deadline(peer: &mut Peer) {
    let confirmed = flush::confirm_unasked(peer);
    match peer.phase {
        Phase::Closing { by_peer: true, .. } => end(peer),
        Phase::Closing { said_bye: true, .. } if confirmed => end(peer),
        _ => peer.fail(
            ErrorKind::TimedOut,
            "closed with messages that the peer did not take within UCR_CLOSE_TIMEOUT",
        ),
    }
}

/// Whether a peer that has a fault was closed in order, by either side.
pub fn in_order(peer: &Peer) -> Result<()> {
    match &peer.fault {
        Some(fault) if fault.kind() != ErrorKind::Closed || peer.aborted => Err(fault.clone()),
        _ => Ok(()),
    }
}

/// What a close or a flush reports once the peer has been retired.
pub fn verdict(peer: &mut Peer) -> Result<()> {
    in_order(peer)?;
    if peer.delivery.cut_short || !peer.delivery.is_confirmed() {
        let text = "the connection was closed before the peer had taken every message";
        return Err(peer.error(ErrorKind::Closed, text));
    }
    has_let_go(peer)?;
    peer.unseen.report(u64::MAX).map_or(Ok(()), Err)
}

/// Whether a peer that has been retired can no longer write any memory of this process.
pub fn has_let_go(peer: &Peer) -> Result<()> {
    match peer.phase {
        Phase::Draining => {
            Err(peer
                .error(ErrorKind::TimedOut, "the peer is still copying into a receive's buffer"))
        }
        _ => peer.keeps_window.clone().map_or(Ok(()), Err),
    }
}
