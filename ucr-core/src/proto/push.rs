//! The sender's side of a large message: it helps to copy, streams what is asked for, and finishes.

use rustix::io::Errno;
use ucr_transports::frame::Frame;

use super::{Handled, Violation, fields, send};
use crate::lane::Lane;
use crate::log::log;
use crate::select;
use crate::state::id::OpId;
use crate::state::kind::{self, Failure};
use crate::state::ops::{Op, Ops, Work};
use crate::state::outbox::{Source, Stream};
use crate::state::peer::Peer;
use crate::state::transfer::{Cma, Push, Stage};

/// Chunks copied between two reports to the receiver.
const CHUNKS_PER_TURN: usize = 2;

/// Stops using one direction of CMA after it has failed, with one warning per peer.
#[cold]
pub fn demote(peer: &mut Peer, error: Errno, direction: fn(&mut Cma) -> &mut bool) {
    // The socket is about to report a peer that has died, or has ended the connection.
    let has_ended = error == Errno::SRCH || peer.wire.has_ended_there();
    let cma = &mut peer.transfers.cma;
    if !std::mem::take(direction(cma)) || has_ended {
        return;
    }
    let refusal = select::cma_revoked(error);
    if !std::mem::replace(&mut cma.warned, true) {
        log!(warn, "{}: {refusal}", peer.name);
        peer.lanes.refusals.push(refusal);
    }
    if !cma.reads && !cma.peer_writes {
        peer.lanes.drop_bulk(Lane::Cma);
    }
}

pub fn on_push(peer: &mut Peer, ops: &mut Ops, frame: &mut Frame) -> Handled {
    let [receive, address, len, chunk, claim, gate] = fields(frame)?;
    let (send, receive, back, chunk) =
        (OpId(frame.header.word), OpId(receive), len as usize, chunk as usize);
    let Some(Op { work: Work::Sending(outbound), memory, .. }) = ops.pending_for(send, peer.id)
    else {
        peer.refuse(receive, Failure::Withdrawn);
        return Ok(());
    };
    if outbound.stage != Stage::Announced
        || back > memory.len()
        || chunk == 0
        || memory.contiguous().is_none()
    {
        return Err(Violation("it asked for a push that was not offered"));
    }
    outbound.stage = Stage::Pushing(receive);
    let claim = (claim as u32 as usize, (claim >> 32) as u32);
    peer.transfers.pushes.push_back(Push { send, receive, address, back, chunk, claim, gate });
    Ok(())
}

/// Copies the next chunks of the oldest invitation, and reports them before the application gets
/// its thread back, so that the receiver never waits for a sender that computes.
pub fn push(peer: &mut Peer, ops: &mut Ops) -> bool {
    let Some(mut push) = peer.transfers.pushes.pop_front() else { return false };
    let Some(Op { work: Work::Sending(outbound), memory, .. }) = ops.pending(push.send) else {
        return true;
    };
    let (mut last, mut failure) = (!peer.transfers.cma.writes, None);
    for _ in 0..CHUNKS_PER_TURN {
        let (false, Some(link), Some(process)) =
            (last, peer.wire.link(), peer.transfers.cma.process)
        else {
            break;
        };
        last = push.back == 0 || !link.claim(false, push.claim.0).take_back(push.claim.1);
        if !last {
            let start = (push.back - 1) / push.chunk * push.chunk;
            let data = memory.bytes(start, push.back - start);
            peer.transfers.cma.written += 1;
            let (gate, target) =
                ((push.gate, peer.transfers.cma.written), push.address.wrapping_add(start as u64));
            // SAFETY: a receiver in this process keeps its memory until the claimed chunk is
            // reported, or its gate is shut.
            failure = unsafe { process.write(gate, target, data) }.err();
            last = failure.is_some();
            push.back = if last { push.back } else { start };
        }
    }
    if let Some(error) = failure {
        demote(peer, error, |cma| &mut cma.writes);
    }
    let errno = failure.map_or(0, |error| error.raw_os_error() as u64);
    peer.control(
        kind::PUSHED,
        if last { kind::LAST } else { 0 },
        push.receive.0,
        [push.back as u64, errno],
    );
    if !last {
        peer.transfers.pushes.push_front(push);
    } else if matches!(outbound.stage, Stage::Pushing(_)) {
        outbound.stage = Stage::Announced;
    }
    true
}

/// Counts the bytes that the receiver says came without frames.
fn count_direct(peer: &mut Peer, len: usize, [by_heap, by_cma]: [u64; 2]) {
    let (by_heap, by_cma) = (by_heap.min(len as u64), by_cma.min(len as u64));
    peer.traffic().sent += by_heap;
    peer.traffic().zero_copy += by_heap;
    peer.lanes.traffic[Lane::Cma as usize].sent += by_cma;
}

pub fn on_clear(peer: &mut Peer, ops: &mut Ops, frame: &mut Frame) -> Handled {
    let [receive, start, end, by_heap, by_cma] = fields(frame)?;
    let (send, target, range) =
        (OpId(frame.header.word), OpId(receive), start as usize..end as usize);
    let Some(Op { work: Work::Sending(outbound), memory, .. }) = ops.pending_for(send, peer.id)
    else {
        peer.refuse(target, Failure::Withdrawn);
        return Ok(());
    };
    if !matches!(outbound.stage, Stage::Announced | Stage::Pushing(_))
        || range.is_empty()
        || range.end > memory.len()
    {
        return Err(Violation("it asked for bytes that were not offered"));
    }
    outbound.stage = Stage::Streaming(target);
    count_direct(peer, memory.len(), [by_heap, by_cma]);
    peer.outbox.streams.push_back(Stream { source: Source::Send(send), range, target });
    Ok(())
}

pub fn on_finish(peer: &mut Peer, ops: &mut Ops, frame: &mut Frame) -> Handled {
    let (direct, id) = (fields(frame)?, OpId(frame.header.word));
    count_direct(peer, ops.pending_for(id, peer.id).map_or(0, |op| op.memory.len()), direct);
    send::finish(peer, ops, id, None);
    Ok(())
}
