//! The receiver's side of a large message: it picks the method, copies, and falls back.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use rustix::io::Errno;
use ucr_transports::cma::Process;
use ucr_transports::frame::Frame;
use ucr_transports::gate::Gate;
use ucr_transports::mm::{CLAIMS, MAX_CHUNKS};

use super::{Handled, Violation, fields, heap, push, rdma, salvage};
use crate::error::Error;
use crate::lane::Lane;
use crate::state::hub::Hub;
use crate::state::id::OpId;
use crate::state::kind;
use crate::state::ops::{Op, Ops, Work};
use crate::state::peer::Peer;
use crate::state::transfer::{Announcement, Inbound, Pull};
use crate::state::tuner::Method;
use crate::state::wire::Wire;

/// Below this, frames beat the system call that CMA needs.
const CMA_FROM_BYTES: usize = 4 << 10;
/// From here on, a second system call on the sender's core pays for itself.
const SHARED_FROM_BYTES: usize = 32 << 10;
/// The same where the receiver needs no system call and copies three times as fast.
const SHARED_HEAP_FROM_BYTES: usize = 512 << 10;
/// Bounds the time that one `progress` spends on one peer.
const LONGEST_CHUNK_BYTES: usize = 2 << 20;

/// Queues a receive that has matched an announcement.
pub fn accept(peer: &mut Peer, ops: &mut Ops, from: Announcement, id: OpId) {
    let op = ops.at(id);
    let len = op.info.len.min(op.memory.len());
    op.work = Work::Receiving(Inbound {
        from,
        method: None,
        pull: None,
        missing: 0..len,
        chunk: LONGEST_CHUNK_BYTES,
        claim: None,
        chunks: 0,
        taken: len,
        cleared: false,
        by_heap: 0,
        by_cma: 0,
        timed: false,
        pulled: 0,
        salvage: None,
    });
    peer.transfers.waiting.push_back(id);
    peer.busy = true;
}

/// Starts matched receives, in order, as far as there are claims for them.
pub fn start_waiting(peer: &mut Peer, hub: &mut Hub) -> bool {
    let waiting = peer.transfers.waiting.len();
    while peer.transfers.started < CLAIMS
        && let Some(&id) = peer.transfers.waiting.front()
        && hub.ops.pending(id).is_none_or(|op| start(peer, op, id, hub.config.adaptive).is_some())
    {
        peer.transfers.waiting.pop_front();
        if rdma::pull(peer, &mut hub.ops, id).is_none() {
            advance(peer, &mut hub.ops, id);
        }
    }
    peer.transfers.waiting.len() < waiting
}

fn start(peer: &mut Peer, op: &mut Op, id: OpId, adaptive: bool) -> Option<()> {
    let Work::Receiving(inbound) = &mut op.work else { return Some(()) };
    let (len, target, cma) = (inbound.missing.end, op.memory.contiguous(), &peer.transfers.cma);
    let reachable = target.is_some() && inbound.from.address != 0;
    let may_push = reachable && cma.peer_writes && !op.private && len >= CMA_FROM_BYTES;
    let pull = match peer.wire {
        Wire::Looped(_) => reachable.then_some(Pull::Local),
        _ if target.is_some() && heap::locate(&peer.transfers, &inbound.from, len).is_some() => {
            Some(Pull::Heap)
        }
        _ => (reachable && cma.reads && len >= CMA_FROM_BYTES).then_some(Pull::Cma),
    };
    inbound.timed = adaptive && (pull == Some(Pull::Cma) || pull.is_none() && may_push);
    let method = match inbound.timed {
        true => peer.transfers.tuner.start(len, Instant::now())?,
        false if pull.is_some() || may_push => Method::Direct,
        false => Method::Frames,
    };
    inbound.method = Some(method);
    peer.transfers.started += 1;
    if method == Method::Direct {
        inbound.pull = pull;
        let (shared_from, parts) = match pull {
            Some(Pull::Heap) => (SHARED_HEAP_FROM_BYTES, 4),
            Some(_) => (SHARED_FROM_BYTES, 2),
            None => (0, 1),
        };
        if let (true, Some(target)) = (may_push && len >= shared_from, target) {
            let chunk = len.div_ceil(parts).min(LONGEST_CHUNK_BYTES).max(len.div_ceil(MAX_CHUNKS));
            inbound.chunk = chunk.next_multiple_of(4096);
            invite(peer, inbound, id, target);
        }
        if pull.is_some() && len > 0 {
            peer.transfers.pulling.push_back(id);
        }
    }
    Some(())
}

fn invite(peer: &mut Peer, inbound: &mut Inbound, id: OpId, target: *mut u8) {
    let (Some(link), transfers) = (peer.wire.link(), &mut peer.transfers) else { return };
    if transfers.cma.gate.is_none() {
        transfers.cma.gate = Gate::new(RandomState::new().hash_one(id.0)).ok();
    }
    let Some(gate) = transfers.cma.gate.as_ref().map(Gate::address) else { return };
    let (index, len) = (transfers.claims.trailing_ones() as usize, inbound.missing.end);
    transfers.claims |= 1 << index;
    transfers.last_ticket = transfers.last_ticket.wrapping_add(1).max(1);
    let ticket = transfers.last_ticket;
    (inbound.claim, inbound.chunks) = (Some((index, ticket)), len.div_ceil(inbound.chunk) as u16);
    link.claim(true, index).open(ticket, inbound.chunks);
    let (address, claim) =
        (target.expose_provenance() as u64, index as u64 | u64::from(ticket) << 32);
    let words = [id.0, address, len as u64, inbound.chunk as u64, claim, gate];
    peer.control(kind::PUSH, 0, inbound.from.send.0, words);
}

/// Stops the sender from taking more chunks, and notes which it has taken.
pub fn close_claim(peer: &mut Peer, inbound: &mut Inbound) {
    if let (Some((index, _)), Some(link)) = (inbound.claim.take(), peer.wire.link()) {
        let first = link.claim(true, index).close();
        if let Some(gate) = &mut peer.transfers.cma.gate {
            gate.allow(inbound.chunks.saturating_sub(first).into());
        }
        inbound.taken = usize::from(first)
            .saturating_mul(inbound.chunk)
            .clamp(inbound.missing.start, inbound.missing.end);
        peer.transfers.claims &= !(1 << index);
    }
}

/// Keeps the sender from writing any more, and tells whether a write of its is still under way.
/// The claims must have been closed.
pub fn is_still_written(peer: &mut Peer) -> bool {
    let Some(gate) = &mut peer.transfers.cma.gate else { return false };
    if peer.gone {
        gate.expect_no_more();
    }
    !gate.shut()
}

/// Copies one chunk of the oldest receive that has one for this side.
pub fn pull(peer: &mut Peer, ops: &mut Ops) -> bool {
    let Some(id) = peer.transfers.pulling.pop_front() else { return false };
    let Some(Op { work: Work::Receiving(inbound), memory, info, .. }) = ops.pending(id) else {
        return true;
    };
    if let (Some((index, ticket)), Some(link)) = (inbound.claim, peer.wire.link())
        && !link.claim(true, index).take_front(ticket)
    {
        close_claim(peer, inbound);
    }
    let offset = inbound.missing.start;
    let len = inbound.chunk.min(inbound.taken.min(inbound.missing.end).saturating_sub(offset));
    if len > 0 && !inbound.cleared {
        copy_chunk(peer, inbound, memory.run(offset, len));
    }
    if inbound.pull.is_some() && inbound.missing.start < inbound.taken.min(inbound.missing.end) {
        // Past the middle, later messages come first, which gives the sender time for its half.
        if inbound.claim.is_some()
            && inbound.missing.start * 2 >= info.len
            && inbound.pull != Some(Pull::Heap)
        {
            peer.transfers.pulling.push_back(id);
        } else {
            peer.transfers.pulling.push_front(id);
        }
    }
    advance(peer, ops, id);
    true
}

fn copy_chunk(peer: &mut Peer, inbound: &mut Inbound, target: *mut [u8]) {
    let (offset, len, target) = (inbound.missing.start, target.len(), target.cast::<u8>());
    inbound.pulled = offset + len;
    let address = inbound.from.address.wrapping_add(offset as u64);
    let (reads, process) = (peer.transfers.cma.reads, peer.transfers.cma.process);
    let source = match inbound.pull {
        Some(Pull::Heap) => heap::locate(&peer.transfers, &inbound.from, offset + len)
            .map(|start| start.wrapping_add(offset)),
        Some(Pull::Local) if is_intact(peer, inbound) => {
            Some(std::ptr::with_exposed_provenance(address as usize))
        }
        Some(Pull::Cma) if reads => {
            // SAFETY: `target` is memory that the receive may write.
            let read = |process: Process| unsafe { process.read(address, target, len) };
            match process.map_or(Err(Errno::SRCH), read) {
                Ok(()) => {
                    inbound.by_cma += len;
                    inbound.missing.start += len;
                    return;
                }
                Err(error) if is_intact(peer, inbound) => {
                    push::demote(peer, error, |cma| &mut cma.reads)
                }
                Err(_) => {}
            }
            None
        }
        _ => None,
    };
    match source {
        Some(source) => {
            // SAFETY: `target` is the receive's. `source` is in a mapped arena, as `locate` checked,
            // or belongs to a send of this worker that is still pending, as `is_intact` did.
            unsafe { ucr_transports::copy::copy(source, target, len) };
            inbound.by_heap += len;
            inbound.missing.start += len;
        }
        None => inbound.pull = None,
    }
}

/// Whether the sender still leaves alone the memory that it announced.
pub fn is_intact(peer: &mut Peer, inbound: &Inbound) -> bool {
    peer.wire
        .link()
        .is_some_and(|link| link.peer_status().withdrawals() == inbound.from.withdrawals)
}

/// Finishes a receive, or asks for the rest in frames, once neither side has more to copy.
pub fn advance(peer: &mut Peer, ops: &mut Ops, id: OpId) {
    let Some(Op { work: Work::Receiving(inbound), .. }) = ops.pending(id) else { return };
    if inbound.missing.is_empty() {
        close_claim(peer, inbound);
    }
    let copying = inbound.claim.is_some() || inbound.pull.is_some() && !inbound.missing.is_empty();
    if copying || inbound.is_exposed() || inbound.cleared {
        return;
    }
    let pulled = inbound.missing.start;
    if pulled > 0 && !is_intact(peer, inbound) {
        // What was pulled may be rubbish. If this send is still there, frames bring it again.
        inbound.by_cma -= pulled - std::mem::take(&mut inbound.by_heap);
        inbound.missing.start = 0;
    }
    let (send, missing) = (inbound.from.send, inbound.missing.clone());
    let direct = [inbound.by_heap as u64, inbound.by_cma as u64];
    if missing.is_empty() {
        peer.control(kind::FINISH, 0, send.0, direct);
        return finish(peer, ops, id, None);
    }
    if inbound.method == Some(Method::Direct) {
        peer.lanes.traffic[Lane::Cma as usize].fallbacks += 1;
    }
    (inbound.cleared, inbound.pull) = (true, None);
    peer.control(
        kind::CLEAR,
        0,
        send.0,
        [id.0, missing.start as u64, missing.end as u64, direct[0], direct[1]],
    );
}

pub fn on_pushed(peer: &mut Peer, ops: &mut Ops, frame: &mut Frame) -> Handled {
    let ([back, errno], id) = (fields(frame)?, OpId(frame.header.word));
    if errno != 0 {
        push::demote(peer, Errno::from_raw_os_error(errno.min(4095) as i32), |cma| {
            &mut cma.peer_writes
        });
    }
    let Some(Op { work: Work::Receiving(inbound), .. }) = ops.pending_for(id, peer.id) else {
        return Ok(());
    };
    if inbound.claim.is_none() && !inbound.is_exposed() {
        return Ok(());
    }
    let back = back as usize;
    if !(inbound.missing.start..=inbound.missing.end).contains(&back) {
        return Err(Violation("it pushed bytes that were not its to push"));
    }
    inbound.by_cma += inbound.missing.end - back;
    inbound.missing.end = back;
    if frame.header.flags & kind::LAST != 0 {
        // A chunk that the sender took but failed to write is this side's again.
        let abandoned = inbound.is_exposed();
        close_claim(peer, inbound);
        inbound.taken = back;
        if abandoned && inbound.pull.is_some() {
            peer.transfers.pulling.push_back(id);
        }
    }
    advance(peer, ops, id);
    Ok(())
}

/// Ends a receive that no peer can still write to.
pub fn finish(peer: &mut Peer, ops: &mut Ops, id: OpId, error: Option<Error>) {
    let Some(Op { work: Work::Receiving(inbound), info, memory, .. }) =
        ops.pending_for(id, peer.id)
    else {
        return;
    };
    close_claim(peer, inbound);
    if inbound.method.is_some() {
        peer.transfers.started -= 1;
        if inbound.timed {
            peer.transfers.tuner.finish(info.len.min(memory.len()), Instant::now());
        }
    }
    peer.traffic().received += inbound.by_heap as u64;
    peer.traffic().zero_copy += inbound.by_heap as u64;
    peer.lanes.traffic[Lane::Cma as usize].received += inbound.by_cma as u64;
    peer.busy = true;
    if error.is_some() {
        // The sender may have reused its memory while this side was copying from it.
        memory.wipe(inbound.pulled);
    }
    if let Some(salvage) = inbound.salvage.take() {
        salvage::settle(ops, id, salvage, error.clone());
    }
    match error {
        Some(_) => ops.complete(id, error),
        None => ops.complete_receive(id),
    }
}
