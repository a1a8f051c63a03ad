//! Ending operations early.

use std::cell::RefCell;
use std::rc::Rc;

use ucr_transports::frame::Frame;

use super::{Handled, fields, origin, receive, send};
use crate::error::{Error, ErrorKind};
use crate::state::arrival::{Arrival, Payload};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, Space};
use crate::state::kind::{self, Failure};
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Notify, Salvage, Work};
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
    match &op.work {
        Work::Waiting | Work::Opening(_) => hub.ops.complete(id, Some(cancelled())),
        Work::OneSided(one_sided) if !one_sided.issued => {
            origin::finish(peer, &mut hub.ops, id, Some(cancelled()))
        }
        Work::Sending(outbound) => {
            let stage = outbound.stage;
            match stage {
                Stage::Announced => {
                    peer.control(kind::WITHDRAW, outbound.space as u8, op.info.tag, [id.0])
                }
                Stage::Pushing(receive) | Stage::Streaming(receive) if now => {
                    peer.refuse(receive, Failure::Withdrawn)
                }
                _ => {}
            }
            if now && !matches!(stage, Stage::Queued | Stage::Buffered) {
                peer.transfers.withdrawals += 1;
                if let Some(link) = peer.wire.link() {
                    link.withdraw(peer.transfers.withdrawals);
                }
            }
            if now || stage == Stage::Queued {
                send::finish(peer, &mut hub.ops, id, Some(cancelled()));
            }
        }
        _ => {}
    }
    hub.attend(peer);
}

pub fn on_withdraw(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let [send] = fields(frame)?;
    let queue = &mut hub.unexpected[Space::from_flags(frame.header.flags).index()];
    let named = |arrival: &Arrival| matches!(arrival.payload, Payload::Announced(from) if from.send.0 == send);
    for arrival in queue.extract(Match::tag(frame.header.word).from(peer.id), 1, named) {
        receive::discard(peer, hub, arrival, Failure::Withdrawn);
    }
    Ok(())
}

/// Frees the memory of a private receive that has matched, and keeps its message for the next one.
///
/// On success the operation is no longer the caller's. It fails only for want of memory.
pub fn salvage(peers: &mut Peers, hub: &mut Hub, space: Space, id: OpId) -> Option<()> {
    let op = hub.ops.at(id);
    let (info, peer) = (op.info, peers.get(op.info.source)?);
    let salvage = match &op.work {
        Work::Heir(salvage) => {
            let salvage = salvage.clone();
            salvage.heir.set(None);
            op.notify = Notify::Abandoned(None);
            hub.ops.complete(id, None);
            salvage
        }
        Work::Receiving(inbound) => {
            let (mut bytes, len) = (Vec::new(), op.memory.len().min(info.len));
            bytes.try_reserve_exact(len).ok()?;
            bytes.extend_from_slice(op.memory.bytes(0, inbound.missing.start));
            bytes.resize(len, 0);
            // SAFETY: the operation holds the vector, which nothing reads until it is done.
            op.memory = unsafe { Memory::new(bytes.as_mut_ptr(), len) };
            let salvage = Rc::new(Salvage {
                age: inbound.from.age,
                bytes: RefCell::new(bytes),
                ..Salvage::default()
            });
            op.notify = Notify::Salvage(salvage.clone());
            salvage
        }
        _ => return None,
    };
    peer.references += 1;
    let mut arrival = hub.pool.take(space, info, Cost::default(), 0);
    let age = salvage.age;
    arrival.payload = Payload::Salvaged(salvage);
    match hub.posted[space as usize].take(info.tag, info.source) {
        Some(heir) => receive::deliver(peer, hub, arrival, heir),
        None => hub.unexpected[space as usize].push(age, info.tag, info.source, arrival),
    }
    Some(())
}
