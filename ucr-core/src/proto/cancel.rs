//! Ending operations early.

use ucr_transports::frame::Frame;

use super::{Handled, fields, origin, receive, send};
use crate::error::{Error, ErrorKind};
use crate::state::arrival::Arrival;
use crate::state::hub::Hub;
use crate::state::id::{OpId, Space};
use crate::state::kind::{self, Failure};
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Ops, Work};
use crate::state::peer::{Peer, Peers};
use crate::state::transfer::Stage;

#[cold]
pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

/// Takes a receive out of matching and fails it. False if it has matched already.
pub fn unpost(hub: &mut Hub, id: OpId, error: impl FnOnce() -> Error) -> bool {
    let op = hub.ops.at(id);
    let (false, Work::Posted { space, mask, serial }) = (op.done, &op.work) else { return false };
    let filter = Match { mask: *mask, tag: op.info.tag, source: op.info.source };
    hub.posted[*space as usize].remove(filter, *serial);
    hub.ops.complete(id, Some(error()));
    true
}

/// Cancels an operation if the peer has not acted on it. It ends as cancelled only if that is sure.
///
/// With `now`, a send ends at once in any case, and may still arrive, but only whole.
pub fn cancel(peers: &mut Peers, hub: &mut Hub, id: OpId, now: bool) {
    if hub.ops.pending(id).is_none() || unpost(hub, id, cancelled) {
        return;
    }
    let op = hub.ops.at(id);
    let Some(peer) = peers.get(op.info.source) else {
        return hub.ops.complete(id, Some(cancelled()));
    };
    match &mut op.work {
        Work::Waiting | Work::Opening(_) => hub.ops.complete(id, Some(cancelled())),
        Work::OneSided(one_sided) if !one_sided.issued => {
            origin::finish(peer, &mut hub.ops, id, Some(cancelled()))
        }
        Work::Sending(outbound) => {
            outbound.cancelled = true;
            if outbound.stage == Stage::Announced {
                peer.control(kind::WITHDRAW, outbound.space as u8, op.info.tag, [id.0]);
            }
            if now || outbound.stage == Stage::Queued {
                take_back(peer, &mut hub.ops, id, cancelled());
            }
        }
        _ => {}
    }
    hub.attend(peer);
}

/// Frees the memory of an operation whose caller is unwinding. Later messages may still go, so the
/// receiver of a send gets an error in its place. True if the worker has taken the operation over.
pub fn interrupt(peers: &mut Peers, hub: &mut Hub, id: OpId) -> bool {
    let Some(op) = hub.ops.pending(id) else { return false };
    match (&mut op.work, peers.get(op.info.source)) {
        (Work::Sending(outbound), _) if outbound.stage == Stage::Queued && !outbound.cancelled => {
            (outbound.stage, outbound.exposure, op.memory) = (Stage::Lost, None, Memory::EMPTY);
            hub.ops.lend(id, 0);
            return true;
        }
        (Work::Sending(outbound), Some(peer)) if !outbound.cancelled => {
            take_back(peer, &mut hub.ops, id, send::interrupted());
            hub.attend(peer);
        }
        _ => cancel(peers, hub, id, true),
    }
    false
}

/// Fails a send at once. Its announcement stays with the peer, whose receive for it fails.
fn take_back(peer: &mut Peer, ops: &mut Ops, id: OpId, error: Error) {
    let Work::Sending(outbound) = &ops.at(id).work else { return };
    if let Stage::Pushing(receive) | Stage::Streaming(receive) = outbound.stage {
        peer.refuse(receive, Failure::Withdrawn);
    }
    if !matches!(outbound.stage, Stage::Queued | Stage::Lost | Stage::Buffered) {
        peer.transfers.withdrawals += 1;
        if let Some(link) = peer.wire.link() {
            link.own_status().withdraw(peer.transfers.withdrawals);
        }
    }
    send::finish(peer, ops, id, Some(error));
}

/// Fails an operation that a peer which has said goodbye would keep waiting.
pub fn for_goodbye(peer: &mut Peer, ops: &mut Ops, id: OpId) {
    let error = peer.refusal();
    match &ops.at(id).work {
        Work::Sending(outbound) if outbound.stage != Stage::Buffered => {
            peer.delivery.cut_short |= !outbound.cancelled;
            take_back(peer, ops, id, error);
        }
        Work::OneSided(_) => origin::finish(peer, ops, id, Some(error)),
        Work::Opening(_) => ops.complete(id, Some(error)),
        _ => {}
    }
}

pub fn on_withdraw(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let [send] = fields(frame)?;
    let queue = &mut hub.unexpected[Space::from_flags(frame.header.flags).index()];
    let named = |arrival: &Arrival| arrival.is_send(OpId(send));
    for arrival in queue.extract(Match::tag(frame.header.word).from(peer.id), 1, named) {
        receive::discard(peer, hub, arrival, Failure::Withdrawn);
    }
    Ok(())
}
