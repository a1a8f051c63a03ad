//! Sending a tagged or active message: whole if it is small and credit allows, else announced.

use ucr_transports::frame::{Header, Sent};

use super::{heap, rdma};
use crate::error::{Error, ErrorKind};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, Space};
use crate::state::kind;
use crate::state::memory::Memory;
use crate::state::ops::{Ops, Work};
use crate::state::outbox::Words;
use crate::state::peer::{Peer, Phase};
use crate::state::transfer::{Outbound, Stage};
use crate::state::wire::{self, Wire};

/// All about a send but its payload.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub space: Space,
    pub tag: u64,
    /// An active message's.
    pub header: &'a [u8],
    pub synchronous: bool,
}

impl Envelope<'_> {
    #[inline(always)]
    fn frame(&self, kind: u8) -> Header {
        Header { kind, flags: self.space as u8, word: self.tag }
    }
}

#[inline(always)]
fn may_go_whole(peer: &Peer, envelope: &Envelope, len: usize) -> bool {
    len < peer.eager_below
        && !envelope.synchronous
        && Cost::eager(envelope.header.len() + len).fits(peer.credits.available)
}

#[inline(always)]
fn may_go_now(peer: &Peer, envelope: &Envelope, len: usize) -> bool {
    matches!(peer.phase, Phase::Open)
        && peer.outbox.sends.is_empty()
        && may_go_whole(peer, envelope, len)
}

#[inline(always)]
fn charge_whole(peer: &mut Peer, envelope: &Envelope, len: usize) {
    peer.credits.available.subtract(Cost::eager(envelope.header.len() + len));
    peer.traffic().sent += len as u64;
    peer.delivery.sent += 1;
}

/// The fast path: puts a small message straight into shared memory, or does nothing.
#[inline(always)]
pub fn through_ring(peer: &mut Peer, envelope: &Envelope, payload: &[u8]) -> bool {
    if may_go_now(peer, envelope, payload.len())
        && let Wire::Mm { link, channel, .. } = &mut peer.wire
        && link.try_send(envelope.frame(kind::EAGER), envelope.header, payload)
    {
        if link.kick {
            wire::kick(link, channel);
        }
        charge_whole(peer, envelope, payload.len());
        return true;
    }
    false
}

/// Hands a small message to any lane, or does nothing.
pub fn at_once(peer: &mut Peer, hub: &mut Hub, envelope: &Envelope, payload: &[u8]) -> bool {
    if !may_go_now(peer, envelope, payload.len()) {
        return false;
    }
    let taken =
        peer.wire.try_send(envelope.frame(kind::EAGER), envelope.header, payload) != Sent::Full;
    if taken {
        charge_whole(peer, envelope, payload.len());
    }
    (peer.busy, peer.outbox.wants_room) = (true, !taken);
    hub.attend(peer);
    taken
}

/// Makes a send, which the caller then queues.
pub fn create(peer: &mut Peer, ops: &mut Ops, envelope: &Envelope, memory: Memory) -> OpId {
    let id = ops.create(peer.id, envelope.tag, memory);
    let Envelope { space, synchronous, .. } = *envelope;
    let (header, serial) = (envelope.header.to_vec(), peer.outbox.begin());
    ops.at(id).work = Work::Sending(Outbound {
        space,
        synchronous,
        header,
        serial,
        stage: Stage::Queued,
        cancelled: false,
        exposure: None,
    });
    id
}

/// Sends queued messages, in order, until the lane or the credit runs out.
pub fn pump(peer: &mut Peer, hub: &mut Hub) -> bool {
    let queued = peer.outbox.sends.len();
    while let Some(&id) = peer.outbox.sends.front()
        && leave(peer, hub, id).is_some()
    {
        peer.outbox.sends.pop_front();
    }
    peer.outbox.sends.len() < queued
}

fn leave(peer: &mut Peer, hub: &mut Hub, id: OpId) -> Option<()> {
    let Some(op) = hub.ops.pending(id) else { return Some(()) };
    let Work::Sending(send) = &mut op.work else { return Some(()) };
    let envelope = Envelope {
        space: send.space,
        tag: op.info.tag,
        header: &send.header,
        synchronous: send.synchronous,
    };
    let (len, lost) = (op.info.len, send.stage == Stage::Lost);
    let start = op.memory.contiguous().filter(|_| !lost);
    if !lost && may_go_whole(peer, &envelope, len) {
        let mut packed = Vec::new();
        if start.is_none() {
            op.memory.gather(&mut packed);
        }
        let payload = if start.is_some() { op.memory.bytes(0, len) } else { &packed };
        let sent = peer.outbox.offer(
            &mut peer.wire,
            envelope.frame(kind::EAGER),
            envelope.header,
            payload,
        )?;
        charge_whole(peer, &envelope, len);
        left(peer, &mut hub.ops, id, sent);
        return Some(());
    }
    let cost = Some(Cost::announcement(envelope.header.len()))
        .filter(|cost| cost.fits(peer.credits.available))?;
    let offered =
        start.filter(|_| peer.transfers.cma.known || matches!(peer.wire, Wire::Looped(_)));
    let address = offered.map_or(0, |start| start.expose_provenance() as u64);
    let (arena, offset) =
        start.and_then(|start| heap::export(peer, &hub.heap, start, len)).unwrap_or_default();
    if send.exposure.is_none() {
        send.exposure = rdma::expose_message(peer, &op.memory).map(Box::new);
    }
    let [address, offset] =
        send.exposure.as_ref().map_or([address, offset], |exposure| exposure.1.to_words());
    let words = Words::new([id.0, len as u64, address, arena, offset, peer.transfers.withdrawals]);
    peer.outbox.offer(
        &mut peer.wire,
        envelope.frame(kind::ANNOUNCE),
        words.bytes(),
        envelope.header,
    )?;
    peer.credits.available.subtract(cost);
    send.stage = Stage::Announced;
    if lost {
        finish(peer, &mut hub.ops, id, Some(interrupted()));
    }
    Some(())
}

#[cold]
pub fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "a send was interrupted by a panic")
}

/// The last byte of a send has been handed to the lane.
pub fn left(peer: &mut Peer, ops: &mut Ops, id: OpId, sent: Sent) {
    match &mut ops.at(id).work {
        Work::Sending(send) if sent == Sent::Buffered => {
            send.stage = Stage::Buffered;
            peer.outbox.buffered.push(id);
        }
        _ => finish(peer, ops, id, None),
    }
}

/// Ends a send, if `id` is one to this peer that has not ended.
pub fn finish(peer: &mut Peer, ops: &mut Ops, id: OpId, error: Option<Error>) {
    if let Some(Work::Sending(send)) = ops.pending_for(id, peer.id).map(|op| &mut op.work) {
        // The memory is about to be its owner's again.
        send.exposure = None;
        peer.outbox.end(send.serial);
        peer.busy = true;
        let error = match error {
            // What the application has cancelled, it does not expect to arrive.
            Some(error) if !send.cancelled => Some(peer.unseen.note(send.serial, &error)),
            result => result,
        };
        ops.complete(id, error);
    }
}
