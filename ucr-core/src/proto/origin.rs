//! One-sided operations at their origin: done directly where the window is in reach, else in frames.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use rustix::io::Errno;
use ucr_transports::cma::Process;
use ucr_transports::copy::copy;
use ucr_transports::frame::{Frame, Header};
use ucr_transports::sys::mapping::Mapping;

use super::{Handled, fields, push, rdma};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::state::id::OpId;
use crate::state::kind;
use crate::state::memory::Memory;
use crate::state::ops::{Op, Ops, Work};
use crate::state::outbox::Words;
use crate::state::peer::Peer;
use crate::state::region::{self, Access, Action, Grant, MAX_BLOCKS, OneSided, Reach, Step};

/// Operations that one peer has unanswered, which bounds the answers that it must hold.
const MOST_IN_FLIGHT: usize = 256;
/// Ranges in one `GET` frame: what fits the smallest frame of any lane.
const RANGES_PER_GET: usize = 64;
const FRAMES_PER_TURN: usize = 64;

/// A token as it travels.
pub fn halves(token: u128) -> [u64; 2] {
    [token as u64, (token >> 64) as u64]
}

#[cold]
pub fn denied(peer: &Peer) -> Error {
    peer.error(
        ErrorKind::Access,
        "the key opens no window there: it is revoked, forged, or from an earlier process",
    )
}

pub fn on_grant(
    peer: &mut Peer,
    ops: &mut Ops,
    frame: &mut Frame,
    file: Option<OwnedFd>,
) -> Handled {
    let ([len, access, address, seal], id) = (fields(frame)?, OpId(frame.header.word));
    let Some(Op { work: Work::Opening(token), product, .. }) = ops.pending_for(id, peer.id) else {
        return Ok(());
    };
    let rdma = rdma::granted(peer, [address, seal]);
    if let Some(reopened) = product.as_ref().and_then(|product| product.downcast_ref::<Rc<Grant>>())
    {
        reopened.rdma.set(rdma);
        ops.complete(id, None);
        return Ok(());
    }
    let (token, len, access) = (*token, len as usize, Access::from_bits_truncate(access as u8));
    let map = |(file, seal_offset): (OwnedFd, usize)| {
        let writable = access.contains(Access::WRITE);
        let mapping = Mapping::import(file.as_fd(), seal_offset + 16, writable, false).ok()?;
        Some(Reach::Mapped { mapping, seal_offset, writable })
    };
    let attach = || {
        let process = peer.transfers.cma.process.filter(|_| address != 0)?;
        Some(Reach::Cma {
            process: Process { beacon: seal, cookie: region::seal(token), ..process },
            address,
        })
    };
    let reach =
        file.zip(region::seal_offset(len)).and_then(map).or_else(attach).unwrap_or(Reach::Frames);
    *product = Some(Box::new(Grant { token, len, access, reach, rdma: rdma.into() }));
    ops.complete(id, None);
    Ok(())
}

/// Does an operation by loads and stores, and returns an atomic's old value. `None` if it cannot.
///
/// # Safety
/// Each piece is an offset and a length within the grant, and the operation's memory for them.
#[inline(always)]
pub unsafe fn through_mapping(
    peer: &mut Peer,
    grant: &Grant,
    action: Action,
    pieces: impl Iterator<Item = (usize, *mut u8, usize)>,
) -> Option<Result<u64>> {
    let Reach::Mapped { mapping, seal_offset, writable } = &grant.reach else { return None };
    let gets = matches!(action, Action::Get);
    let (mut old, mut moved) = ((gets || *writable).then_some(Some(0))?, 0);
    // Orders this after earlier operations for whoever sees it; pairs with the fence below, and
    // with the one in `Window::read`.
    fence(Release);
    for (offset, local, len) in pieces {
        // SAFETY: by this function's contract. A revoked window's pages are used for nothing else.
        unsafe {
            let remote = mapping.start().add(offset);
            match action {
                Action::Put => copy(local, remote, len),
                Action::Get => copy(remote, local, len),
                Action::Atomic(update) => old = update.apply(remote),
            }
        }
        moved += len as u64;
    }
    fence(Acquire);
    let traffic = peer.traffic();
    traffic.zero_copy += moved;
    *if gets { &mut traffic.received } else { &mut traffic.sent } += moved;
    // SAFETY: the mapping holds an aligned word there, and a relaxed load does not write.
    let seal = unsafe { &*mapping.start().add(*seal_offset).cast::<AtomicU64>() };
    Some(
        old.filter(|_| seal.load(Relaxed) == region::seal(grant.token)).ok_or_else(|| denied(peer)),
    )
}

/// Does an operation without the owner, and returns an atomic's old value. `None` if it cannot.
///
/// `ranges` must have been checked against the grant.
pub fn directly(
    peer: &mut Peer,
    grant: &Grant,
    action: Action,
    ranges: &[(usize, usize)],
    memory: &Memory,
) -> Option<Result<u64>> {
    let mut pieces = ranges.iter().scan(0, |moved, &(offset, len)| {
        *moved += len;
        Some((offset, memory.run(*moved - len, len).cast::<u8>(), len))
    });
    let (Reach::Cma { process, address }, Action::Get, true) =
        (&grant.reach, action, peer.transfers.cma.reads)
    else {
        // SAFETY: the memory has a run for each range.
        return unsafe { through_mapping(peer, grant, action, pieces) };
    };
    // SAFETY: `local` is the operation's memory.
    let read = |(offset, local, len)| unsafe {
        process.read(address.wrapping_add(offset as u64), local, len)
    };
    let result = pieces.try_for_each(read);
    let traffic = &mut peer.lanes.traffic[Lane::Cma as usize];
    match result {
        Ok(()) => traffic.received += memory.len() as u64,
        // A revoked window faults or shows another seal, so its owner's answer tells which it was.
        Err(Errno::FAULT | Errno::SRCH) => {}
        Err(error) => {
            traffic.fallbacks += 1;
            push::demote(peer, error, |cma| &mut cma.reads);
        }
    }
    result.ok().map(|()| Ok(0))
}

/// Queues an operation behind the earlier ones.
pub fn submit(
    peer: &mut Peer,
    ops: &mut Ops,
    grant: Rc<Grant>,
    action: Action,
    ranges: Vec<(usize, usize)>,
    memory: Memory,
) -> OpId {
    let (id, serial) = (ops.create(peer.id, 0, memory), peer.outbox.begin());
    let one_sided =
        OneSided { grant, action, ranges, serial, issued: false, next: (0, 0), moved: 0 };
    ops.at(id).work = Work::OneSided(Box::new(one_sided));
    peer.one_sided.steps.push_back(Step::Operation(id));
    id
}

/// Holds later steps back until the earlier ones have taken effect.
pub fn fence_steps(peer: &mut Peer) {
    let queue = &mut peer.one_sided;
    if queue.steps.back().map_or(queue.in_flight > 0, |last| *last != Step::Fence) {
        queue.steps.push_back(Step::Fence);
    }
}

/// Takes the next steps, and tells whether it took any.
pub fn pump(peer: &mut Peer, ops: &mut Ops) -> bool {
    (0..FRAMES_PER_TURN).take_while(|_| step(peer, ops).is_some()).count() > 0
}

fn step(peer: &mut Peer, ops: &mut Ops) -> Option<()> {
    let taken = match *peer.one_sided.steps.front()? {
        Step::Fence => (peer.one_sided.in_flight == 0).then_some(true)?,
        Step::Notify(id) => {
            peer.outbox.sends.push_back(id);
            true
        }
        Step::Flush(id) => {
            if ops.pending(id).is_some() {
                ops.complete(id, None);
            }
            true
        }
        Step::Operation(id) => issue(peer, ops, id)?,
    };
    if taken {
        peer.one_sided.steps.pop_front();
    }
    Some(())
}

/// Sends an operation's next frame. True if that was its last; `None` if it has to wait.
fn issue(peer: &mut Peer, ops: &mut Ops, id: OpId) -> Option<bool> {
    let Some(Op { work: Work::OneSided(op), memory, info, .. }) = ops.pending(id) else {
        return Some(true);
    };
    if !op.issued {
        if let Some(result) = directly(peer, &op.grant, op.action, &op.ranges, memory) {
            info.tag = *result.as_ref().unwrap_or(&0);
            finish(peer, ops, id, result.err());
            return Some(true);
        }
        let queue = &mut peer.one_sided;
        if queue.in_flight == MOST_IN_FLIGHT
            || queue.blocks_in_flight + op.ranges.len() > MAX_BLOCKS
        {
            return None;
        }
        op.issued = true;
        queue.in_flight += 1;
        queue.blocks_in_flight += op.ranges.len();
        return Some(rdma::access(peer, ops, id).is_some());
    }
    let ([low, high], (index, done)) = (halves(op.grant.token), op.next);
    let (offset, len) = op.ranges[index];
    match op.action {
        Action::Put => {
            let bytes = memory.bytes(op.moved, (len - done).min(peer.wire.sizes().most_eager));
            let flags = if op.moved + bytes.len() == memory.len() { kind::LAST } else { 0 };
            let words = Words::new([low, high, (offset + done) as u64]);
            peer.outbox.offer(
                &mut peer.wire,
                Header { kind: kind::PUT, flags, word: id.0 },
                words.bytes(),
                bytes,
            )?;
            peer.traffic().sent += bytes.len() as u64;
            op.moved += bytes.len();
            op.next = if done + bytes.len() == len {
                (index + 1, 0)
            } else {
                (index, done + bytes.len())
            };
        }
        Action::Get => {
            let (mut listed, count) =
                ([[[0; 8]; 2]; RANGES_PER_GET], RANGES_PER_GET.min(op.ranges.len() - index));
            for (entry, &(offset, len)) in listed.iter_mut().zip(&op.ranges[index..]) {
                *entry = [offset as u64, len as u64].map(u64::to_le_bytes);
            }
            let (token, listed) =
                (Words::new([low, high]), listed[..count].as_flattened().as_flattened());
            peer.outbox.offer(
                &mut peer.wire,
                Header::new(kind::GET, id.0),
                token.bytes(),
                listed,
            )?;
            op.next.0 += count;
        }
        Action::Atomic(update) => {
            let words = Words::new([
                low,
                high,
                offset as u64,
                update.code,
                update.width as u64,
                update.operand,
                update.expected,
            ]);
            peer.outbox.offer(
                &mut peer.wire,
                Header::new(kind::ATOMIC, id.0),
                words.bytes(),
                &[],
            )?;
            op.next.0 += 1;
        }
    }
    Some(op.next.0 == op.ranges.len())
}

/// Ends a one-sided operation, if `id` is one on this peer that has not ended.
pub fn finish(peer: &mut Peer, ops: &mut Ops, id: OpId, error: Option<Error>) {
    let Some(Op { work: Work::OneSided(op), .. }) = ops.pending_for(id, peer.id) else { return };
    if op.issued {
        peer.one_sided.in_flight -= 1;
        peer.one_sided.blocks_in_flight -= op.ranges.len();
        let unpinned = peer.transfers.cma.reads
            && matches!((&op.grant.reach, op.action), (Reach::Cma { .. }, Action::Get));
        peer.lanes.traffic[Lane::Cma as usize].fallbacks += u64::from(unpinned && error.is_none());
    }
    peer.outbox.end(op.serial);
    peer.busy = true;
    ops.complete(id, error);
}
