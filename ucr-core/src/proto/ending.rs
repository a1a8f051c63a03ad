//! The end of a connection, in order or not.

use std::net::Shutdown;
use std::time::Duration;

use super::{cancel, origin, rdma, receive, rendezvous, send};
use crate::error::{Error, ErrorKind};
use crate::log::log;
use crate::state::arrival::{Arrival, Payload};
use crate::state::hub::Hub;
use crate::state::id::{OpId, PeerId};
use crate::state::kind::{self, Failure};
use crate::state::matching::Match;
use crate::state::ops::Work;
use crate::state::peer::{Peer, Phase};
use crate::state::wire::Wire;

/// Lets no new operation start. The connection ends when the earlier ones have, or at `deadline`.
pub fn begin_close(peer: &mut Peer, deadline: Duration) {
    if let Phase::Connecting | Phase::Open = peer.phase {
        peer.phase = Phase::Closing { deadline, said_bye: false, heard_bye: false };
        (peer.busy, peer.closed_on_purpose) = (true, true);
    }
}

/// Says goodbye once everything has left, and ends the connection once the peer has too.
pub fn continue_close(peer: &mut Peer, dropping: bool) {
    let Phase::Closing { deadline, mut said_bye, heard_bye } = peer.phase else { return };
    let (outbox, transfers) = (&peer.outbox, &peer.transfers);
    let idle =
        outbox.unfinished + outbox.streams.len() + transfers.started + transfers.waiting.len() == 0;
    if !said_bye && idle {
        said_bye = true;
        peer.phase = Phase::Closing { deadline, said_bye, heard_bye };
        peer.control(kind::BYE, if dropping { kind::LAST } else { 0 }, 0, []);
    }
    let unconnected = matches!(peer.wire, Wire::Down);
    if said_bye
        && (unconnected || heard_bye && peer.outbox.control.is_empty() && peer.wire.deliver())
    {
        peer.fail(ErrorKind::Closed, "the endpoint is closed");
    }
}

pub fn on_bye(peer: &mut Peer, flags: u8) {
    peer.closed_on_purpose |= flags & kind::LAST == 0;
    match &mut peer.phase {
        Phase::Closing { heard_bye, .. } => *heard_bye = true,
        _ => peer.fail(ErrorKind::Closed, "the peer has closed the endpoint"),
    }
}

/// The socket has closed or the process has ended, and all that it sent has been read.
pub fn on_hangup(peer: &mut Peer, cause: impl std::fmt::Display) {
    match peer.phase {
        Phase::Closing { said_bye: true, .. } | Phase::Closing { heard_bye: true, .. } => {
            peer.fail(ErrorKind::Closed, "the endpoint is closed");
        }
        _ => peer.fail(ErrorKind::PeerLost, cause),
    }
}

/// Ends a close that has taken too long. Only what has not left makes that an error.
pub fn on_close_deadline(peer: &mut Peer) {
    let said_bye = matches!(peer.phase, Phase::Closing { said_bye: true, .. });
    if said_bye && peer.outbox.control.is_empty() && peer.wire.deliver() {
        peer.fail(ErrorKind::Closed, "the endpoint is closed");
    } else {
        peer.fail(
            ErrorKind::TimedOut,
            "closed with messages that the peer did not take within UCR_CLOSE_TIMEOUT",
        );
    }
}

/// Fails an operation of any kind. The caller knows that no peer can still write its memory.
pub fn fail_op(peer: &mut Peer, hub: &mut Hub, id: OpId, error: Error) {
    match hub.ops.pending_for(id, peer.id).map(|op| &op.work) {
        // The device still has the memory. If the operation has failed, its frames will hear of it.
        None | Some(Work::Rdma(_)) => {}
        Some(Work::Posted { .. }) => _ = cancel::unpost(hub, id, || error),
        Some(Work::Sending(_)) => send::finish(peer, &mut hub.ops, id, Some(error)),
        Some(Work::Receiving(_)) => rendezvous::finish(peer, &mut hub.ops, id, Some(error)),
        Some(Work::OneSided(_)) => origin::finish(peer, &mut hub.ops, id, Some(error)),
        Some(_) => hub.ops.complete(id, Some(error)),
    }
}

/// Takes down a peer that has a fault. What it sent whole stays to be received.
pub fn retire(peer: &mut Peer, hub: &mut Hub) {
    let Some(error) = peer.fault.clone() else { return };
    log!(debug, "{error}");
    hub.known_alive = PeerId::ANY;
    if let Some(link) = peer.wire.link() {
        link.withdraw(u64::MAX);
    }
    let orderly = error.kind() == ErrorKind::Closed && peer.outbox.unfinished == 0;
    // A flush that waits only for its answer has lost nothing if the peer closed in order.
    for id in std::mem::take(&mut peer.on_end) {
        if orderly && hub.ops.pending(id).is_some() {
            hub.ops.complete(id, None);
        }
    }
    peer.wire.leave_fabric();
    let mut exposed = false;
    for id in hub.ops.all_pending(|op| op.info.source == peer.id) {
        rdma::settle(hub.ops.at(id));
        if let Work::Receiving(inbound) = &mut hub.ops.at(id).work {
            rendezvous::close_claim(peer, inbound);
            if inbound.is_exposed() && !peer.gone {
                exposed = true;
                continue;
            }
        }
        fail_op(peer, hub, id, error.clone());
    }
    for index in 0..hub.unexpected.len() {
        let announced = |arrival: &Arrival| matches!(arrival.payload, Payload::Announced(_));
        if peer.credits.held.announcements > 0 {
            for arrival in
                hub.unexpected[index].extract(Match::any().from(peer.id), usize::MAX, announced)
            {
                receive::discard(peer, hub, arrival, Failure::Refused);
            }
        }
    }
    (peer.outbox, peer.transfers.pulling, peer.transfers.pushes, peer.one_sided) =
        Default::default();
    peer.busy = false;
    if let Some(channel) = peer.wire.channel() {
        // Unlike closing, this reaches the peer even while a forked child holds the socket.
        _ = channel.socket().shutdown(Shutdown::Write);
    }
    peer.phase = if exposed { Phase::Draining } else { Phase::Ended };
    if !exposed {
        release_wire(peer, hub);
    }
}

fn release_wire(peer: &mut Peer, hub: &Hub) {
    if let Some(channel) = peer.wire.channel() {
        hub.poller.remove(channel.socket());
    }
    if let Wire::Mm { pidfd: Some(pidfd), .. } = &peer.wire {
        hub.poller.remove(pidfd);
    }
    (peer.wire, peer.transfers, peer.on_connect) = (Wire::Down, Default::default(), Vec::new());
}
