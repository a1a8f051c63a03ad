//! Bringing messages and receives together.

use ucr_transports::frame::Frame;

use super::{Handled, Violation, fields, heap, rendezvous, salvage};
use crate::error::Error;
use crate::state::arrival::{self, Arrival, MAX_ACTIVE_HEADER, Payload};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, PeerId, Space};
use crate::state::kind::Failure;
use crate::state::matching::{Match, Posted};
use crate::state::ops::{Op, Received, Work};
use crate::state::peer::{self, Peer, Peers};
use crate::state::salvage::Kept;
use crate::state::transfer::Announcement;

/// Whether a new receive only has to wait its turn: no message is held, and its peer has not ended.
#[inline(always)]
pub fn can_only_wait(peers: &mut Peers, hub: &mut Hub, space: Space, source: PeerId) -> bool {
    hub.unexpected[space.index()].is_empty() && may_come(peers, hub, source)
}

#[inline(always)]
fn may_come(peers: &mut Peers, hub: &mut Hub, source: PeerId) -> bool {
    if source == PeerId::ANY {
        return hub.job_abort.is_none();
    } else if source == hub.known_alive {
        return true;
    }
    let alive = peers.get(source).is_some_and(|peer| !peer.has_finished_sending());
    if alive {
        hub.known_alive = source;
    }
    alive
}

/// Leaves a new receive to wait.
#[inline(always)]
pub fn enqueue(posted: &mut Posted, op: &mut Op, space: Space, filter: Match) {
    let serial = posted.push(filter, op.id);
    // A new operation is waiting, so there is nothing to drop.
    std::mem::forget(std::mem::replace(
        &mut op.work,
        Work::Posted { space, mask: filter.mask, serial },
    ));
}

/// Matches a new receive with the oldest message that it accepts, or leaves it to wait.
///
/// Returns the peer that now has something to send, if any.
pub fn post(
    peers: &mut Peers,
    hub: &mut Hub,
    space: Space,
    filter: Match,
    id: OpId,
) -> Option<PeerId> {
    if let Some(source) = take_waiting(peers, hub, space.index(), filter, id) {
        return Some(source);
    } else if may_come(peers, hub, filter.source) {
        enqueue(&mut hub.posted[space.index()], hub.ops.at(id), space, filter);
    } else {
        let abort = hub.job_abort.clone().filter(|_| filter.source == PeerId::ANY);
        hub.ops.complete(id, abort.or_else(|| Some(peers.refuse(filter.source))));
    }
    None
}

fn take_waiting(
    peers: &mut Peers,
    hub: &mut Hub,
    index: usize,
    filter: Match,
    id: OpId,
) -> Option<PeerId> {
    let arrival = hub.unexpected[index].take(filter)?;
    let source = arrival.info.source;
    deliver_held(peers, hub, arrival, id);
    Some(source)
}

/// Handles a whole message. True if the application should see it before the lane is read further:
/// past the last receive, messages are cheaper left in the lane than queued.
#[inline(always)]
pub fn on_eager(peer: &mut Peer, hub: &mut Hub, frame: Frame) -> Result<bool, Violation> {
    let (tag, len) = (frame.header.word, frame.remaining());
    let index = Space::from_flags(frame.header.flags) as usize;
    let posted = Some(&mut hub.posted[index]).filter(|posted| !posted.is_empty());
    let Some(id) = posted.and_then(|posted| posted.take(tag, peer.id)) else {
        let arrival = keep(hub, &mut { frame }, peer.id, None)?;
        return hold_whole(peer, hub, arrival).map(|()| false);
    };
    let info = Received { tag, len, source: peer.id };
    if hub.ops.at(id).plain_room().is_some_and(|room| len <= room.len()) {
        hub.ops.at(id).memory.store(0, frame);
        hub.ops.complete_plainly(id, info);
    } else {
        fill_otherwise(hub, id, info, frame);
    }
    peer.traffic().received += len as u64;
    peer.delivery.taken += 1;
    peer.repay(Cost::eager(len));
    Ok(hub.posted[index].is_empty())
}

/// Gives a whole message to a receive that allocates, scatters or is too short.
fn fill_otherwise(hub: &mut Hub, id: OpId, info: Received, mut frame: Frame) {
    let age = hub.ops.next_age();
    if !describe(hub, id, info, age) {
        return;
    } else if info.len <= hub.ops.at(id).memory.len() {
        hub.ops.at(id).memory.store(0, frame);
    } else {
        store(hub.ops.at(id), &frame.take_vec());
    }
    hub.ops.complete_receive(id);
}

/// Copies a whole message to a receive. One that does not fit is kept, in case it is given back.
fn store(op: &mut Op, payload: &[u8]) {
    op.memory.store_bytes(payload);
    if payload.len() > op.memory.len() {
        op.product = Some(Box::new(Kept::from(payload.to_vec())));
    }
}

/// Tells a receive what it has matched. False if it has failed for want of memory.
#[inline(always)]
fn describe(hub: &mut Hub, id: OpId, info: Received, age: u64) -> bool {
    let op = hub.ops.at(id);
    (op.info, op.age) = (info, age);
    op.allocator.is_none() || allocate(hub, id)
}

fn allocate(hub: &mut Hub, id: OpId) -> bool {
    let op = hub.ops.at(id);
    match op.allocator.map(|allocate| allocate(op.info.len)) {
        Some(Ok((vector, memory))) => (op.product, op.memory) = (Some(vector), memory),
        Some(Err(error)) => hub.ops.complete(id, Some(error)),
        None => {}
    }
    !hub.ops.at(id).done
}

/// An arrival that has yet to get its `room` bytes: an active message's header, and the payload
/// unless it is announced.
#[inline(always)]
pub fn arrival(
    hub: &mut Hub,
    space: Space,
    tag: u64,
    source: PeerId,
    room: usize,
    announced: Option<usize>,
) -> Result<Arrival, Violation> {
    let header_len = arrival::header_len(space, tag);
    if header_len > room.min(MAX_ACTIVE_HEADER)
        || announced.is_some_and(|len| room != header_len || len > isize::MAX as usize)
    {
        return Err(Violation("a message has a wrong length"));
    }
    let (len, cost) = announced
        .map_or((room - header_len, Cost::eager(room)), |len| (len, Cost::announcement(room)));
    Ok(hub.pool.take(space, Received { tag, len, source }, cost, room))
}

/// Copies the rest of a frame to an arrival.
#[inline(always)]
fn keep(
    hub: &mut Hub,
    frame: &mut Frame,
    source: PeerId,
    announced: Option<usize>,
) -> Result<Arrival, Violation> {
    let (space, room) = (Space::from_flags(frame.header.flags), frame.remaining());
    let mut arrival = arrival(hub, space, frame.header.word, source, room, announced)?;
    frame.take_onto(&mut arrival.bytes, room);
    Ok(arrival)
}

#[inline(always)]
pub fn hold_whole(peer: &mut Peer, hub: &mut Hub, arrival: Arrival) -> Handled {
    peer.traffic().received += arrival.info.len as u64;
    peer.delivery.taken += u64::from(!hub.dropping);
    hold(peer, hub, arrival)
}

pub fn on_announce(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let [send, len, address, arena, offset, withdrawals] = fields(frame)?;
    let from = Announcement {
        send: OpId(send),
        address,
        arena,
        offset,
        withdrawals,
        holds_up_scope: false,
    };
    let mut arrival = keep(hub, frame, peer.id, Some(len as usize))?;
    arrival.payload = Payload::Announced(from);
    // The file of a new arena was sent ahead, but on the socket.
    peer.readable |= arena != 0 && heap::locate(&peer.transfers, &from, 0).is_none();
    hold(peer, hub, arrival)
}

/// Charges an arrival to its sender, and gives it to a receive, a handler or the queue.
#[inline(always)]
fn hold(peer: &mut Peer, hub: &mut Hub, mut arrival: Arrival) -> Handled {
    let mut held = peer.credits.held;
    held.add(arrival.cost);
    if !held.fits(hub.limit()) {
        return Err(Violation("it sent more than its credit"));
    }
    peer.credits.held = held;
    peer.references += 1;
    let (index, tag) = (arrival.space as usize, arrival.info.tag);
    if hub.dropping {
        discard(peer, hub, arrival, Failure::Refused);
    } else if arrival.space == Space::Active {
        arrival.age = 0;
        hub.active.push_back(arrival);
    } else {
        arrival.age = hub.ops.next_age();
        match hub.posted[index].take(tag, peer.id) {
            Some(id) => deliver(peer, hub, arrival, id),
            None => hub.unexpected[index].push(arrival.age, tag, peer.id, arrival),
        }
    }
    Ok(())
}

/// Returns an arrival's credit and its buffer. The caller has taken its `payload`.
#[inline(always)]
pub fn let_go(peer: &mut Peer, hub: &mut Hub, arrival: Arrival) {
    peer.references -= 1;
    peer.credits.held.subtract(arrival.cost);
    peer.repay(arrival.cost);
    hub.pool.give(arrival);
}

/// Starts to move a held message into a receive's memory.
pub fn deliver_held(peers: &mut Peers, hub: &mut Hub, mut arrival: Arrival, id: OpId) {
    if let Some(peer) = peers.get(arrival.info.source) {
        deliver(peer, hub, arrival, id);
    } else if describe(hub, id, arrival.info, arrival.age) {
        // Only a message that was given back can outlast all knowledge of its sender.
        match std::mem::take(&mut arrival.payload) {
            Payload::Salvaged(message) => salvage::inherit(&mut hub.ops, id, message),
            _ => hub.ops.complete(id, Some(peer::forgotten())),
        }
    }
}

fn deliver(peer: &mut Peer, hub: &mut Hub, mut arrival: Arrival, id: OpId) {
    if !describe(hub, id, arrival.received(), arrival.age) {
        return discard(peer, hub, arrival, Failure::Refused);
    }
    if let (_, Some(payload)) = arrival.parts() {
        store(hub.ops.at(id), payload);
        let_go(peer, hub, arrival);
        return hub.ops.complete_receive(id);
    }
    let payload = std::mem::take(&mut arrival.payload);
    let_go(peer, hub, arrival);
    match payload {
        Payload::Here => {}
        Payload::Salvaged(message) => salvage::inherit(&mut hub.ops, id, message),
        Payload::Announced(_) if peer.fault.is_some() || peer.has_finished_sending() => {
            let cause = peer.refusal();
            let Received { tag, len, .. } = hub.ops.at(id).info;
            let text = format!("a message of {len} bytes with tag {tag} is lost: {cause}");
            hub.ops.complete(id, Some(Error::new(cause.kind(), text)));
        }
        Payload::Announced(from) => rendezvous::accept(peer, &mut hub.ops, from, id),
    }
}

/// Drops a held message, and tells a sender that still waits.
pub fn discard(peer: &mut Peer, hub: &mut Hub, mut arrival: Arrival, why: Failure) {
    if let Payload::Announced(from) = std::mem::take(&mut arrival.payload) {
        peer.refuse(from.send, why);
    }
    let_go(peer, hub, arrival);
}
