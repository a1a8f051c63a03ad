//! Giving a message back that a receive has matched, because the program will not look at it.
//!
//! The message returns to its place among the held ones at once, even while its transfer goes on.

use std::any::Any;
use std::rc::Rc;

use super::{receive, rendezvous};
use crate::error::{Error, ErrorKind, Result};
use crate::state::arrival::Payload;
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, Space};
use crate::state::memory::Memory;
use crate::state::ops::{Op, Ops, Received, Work};
use crate::state::peer::Peers;
use crate::state::salvage::{Kept, Salvage, copy_of};

/// Gives back the message of a receive, if it has one. The operation still has to end and be released.
pub fn give_back(peers: &mut Peers, hub: &mut Hub, space: Space, id: OpId) {
    let op = hub.ops.at(id);
    let (info, age) = (op.info, std::mem::take(&mut op.age));
    if age == 0 {
        return;
    } else if op.done {
        let error = op.error.clone();
        let result = keep(op, error);
        return hold(peers, hub, space, info, age, result);
    }
    let salvage = if let Some(inbound) = op.work.inbound() {
        inbound.salvage.insert(Rc::default()).clone()
    } else if let Work::Heir(salvage) = std::mem::take(&mut op.work) {
        salvage.heir.set(None);
        hub.ops.complete(id, Some(super::cancel::cancelled()));
        salvage
    } else {
        return;
    };
    requeue(peers, hub, space, info, age, salvage);
}

/// Gives back a message whose transfer has ended.
pub fn hold(
    peers: &mut Peers,
    hub: &mut Hub,
    space: Space,
    info: Received,
    age: u64,
    result: Result<Kept>,
) {
    let salvage = Salvage { result: Some(result).into(), ..Salvage::default() };
    requeue(peers, hub, space, info, age, Rc::new(salvage));
}

fn requeue(
    peers: &mut Peers,
    hub: &mut Hub,
    space: Space,
    info: Received,
    age: u64,
    salvage: Rc<Salvage>,
) {
    match peers.get(info.source) {
        Some(peer) if peer.aborted => return,
        Some(peer) => peer.references += 1,
        // The sender has ended and been forgotten since, which a salvaged message does not mind.
        None => {}
    }
    let mut arrival = hub.pool.take(space, info, Cost::default(), 0);
    (arrival.age, arrival.payload) = (age, Payload::Salvaged(salvage));
    match hub.posted[space.index()].take(info.tag, info.source) {
        Some(heir) => receive::deliver_held(peers, hub, arrival, heir),
        None => hub.unexpected[space.index()].push(age, info.tag, info.source, arrival),
    }
}

/// What a receive that ends with `error` has to pass on.
fn keep(op: &mut Op, error: Option<Error>) -> Result<Kept> {
    if let Some(error) = error.filter(|it| !matches!(it.kind(), ErrorKind::Truncated { .. })) {
        return Err(error);
    }
    op.memory.shorten(op.info.len);
    match op.product.take().map(<Box<dyn Any>>::downcast::<Kept>) {
        Some(Ok(whole)) => Ok(*whole),
        Some(Err(owner)) => {
            Ok(Kept { owner, memory: std::mem::replace(&mut op.memory, Memory::EMPTY) })
        }
        None => copy_of(&op.memory).map(Kept::from),
    }
}

/// Passes on what a receive that was given back has got, now that its transfer ends.
pub fn settle(ops: &mut Ops, id: OpId, salvage: Rc<Salvage>, error: Option<Error>) {
    salvage.result.set(Some(keep(ops.at(id), error)));
    if let Some(heir) = salvage.heir.take().filter(|&heir| ops.pending(heir).is_some()) {
        inherit(ops, heir, salvage);
    }
}

/// Gives a salvaged message to a receive, now or when its transfer ends.
pub fn inherit(ops: &mut Ops, id: OpId, salvage: Rc<Salvage>) {
    let op = ops.at(id);
    let kept = match salvage.result.take() {
        Some(Ok(kept)) => kept,
        Some(Err(error)) => {
            // Whatever the error's kind, no byte may count as filled.
            op.memory.shorten(0);
            return ops.complete(id, Some(error));
        }
        None => {
            salvage.heir.set(Some(id));
            return op.work = Work::Heir(salvage);
        }
    };
    let (len, room, have) = (op.info.len, op.memory.len(), kept.memory.len());
    let same_type = |vector: &dyn Any| vector.type_id() == (*kept.owner).type_id();
    if have == len && op.product.as_deref().is_some_and(same_type) {
        // Otherwise a receive under a timeout that is shorter than the copy would never succeed.
        (op.product, op.memory) = (Some(kept.owner), kept.memory);
        return ops.complete_receive(id);
    }
    op.memory.store_bytes(kept.memory.bytes(0, have));
    op.memory.shorten(have);
    if room < have {
        op.product = Some(Box::new(kept));
    } else if have < len {
        let text =
            format!("a message of {len} bytes was cut to {have} by a receive that was given up");
        return ops.complete(id, Some(Error::new(ErrorKind::Truncated { len }, text)));
    }
    ops.complete_receive(id);
}

/// Moves the transfer of a receive that no peer writes to into memory of its own, so that the
/// caller's is free at once. It fails only for want of memory.
pub fn detach(peers: &mut Peers, op: &mut Op) -> Option<()> {
    let Work::Receiving(inbound) = &mut op.work else { return Some(()) };
    let (mut bytes, len) = (Vec::new(), op.memory.len().min(op.info.len));
    bytes.try_reserve_exact(len).ok()?;
    bytes.extend_from_slice(op.memory.bytes(0, inbound.missing.start));
    bytes.resize(len, 0);
    if peers.get(op.info.source).is_none_or(|peer| !rendezvous::is_intact(peer, inbound)) {
        op.memory.wipe(inbound.pulled);
    }
    let Kept { owner, memory } = bytes.into();
    (op.product, op.memory) = (Some(owner), memory);
    Some(())
}
