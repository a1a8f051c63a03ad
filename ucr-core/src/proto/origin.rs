//! One-sided operations at their origin: done directly where the window is in reach, else in frames.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::io::Errno;
use ucr_transports::cma::Process;
use ucr_transports::frame::{Frame, Header};

use super::{Handled, fields, flush, mapped, push, rdma, send};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::state::id::OpId;
use crate::state::kind;
use crate::state::memory::Memory;
use crate::state::ops::{Notify, Op, Ops, Work};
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
pub fn denied(peer: &mut Peer) -> Error {
    if peer.wire.has_ended_there() {
        return peer.error(ErrorKind::Access, "the window's owner has ended the connection");
    }
    peer.error(
        ErrorKind::Access,
        "the key opens no window there: it is revoked, forged, or from an earlier process",
    )
}

/// Presents a window's key again, to learn how it is reached now.
#[cold]
pub fn reopen(peer: &mut Peer, ops: &mut Ops, grant: Rc<Grant>) -> OpId {
    let id = ops.create(peer.id, 0, Memory::EMPTY);
    peer.control(kind::OPEN, 0, id.0, halves(grant.token));
    let op = ops.at(id);
    (op.work, op.notify) = (Work::Opening(grant.token), Notify::Abandoned(None));
    op.product = Some(Box::new(grant));
    id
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
        mapped::follow(reopened, file.as_ref());
        peer.busy = true;
        ops.complete(id, None);
        return Ok(());
    }
    let (token, len, access) = (*token, len as usize, Access::from_bits_truncate(access as u8));
    let attach = || {
        let process = peer.transfers.cma.process.filter(|_| address != 0)?;
        Some(Reach::Cma {
            process: Process { beacon: seal, cookie: region::seal(token), ..process },
            address,
        })
    };
    let reach = file.and_then(|file| mapped::map(file, len, access)).or_else(attach);
    let reach = reach.unwrap_or(Reach::Frames);
    let grant =
        Rc::new(Grant { token, len, access, reach, rdma: rdma.into(), remapping: None.into() });
    let grants = &mut peer.one_sided.grants;
    if grants.len() == grants.capacity() {
        grants.retain(|grant| grant.strong_count() > 0);
        grants.reserve(grants.len());
    }
    grants.push(Rc::downgrade(&grant));
    *product = Some(Box::new(grant));
    ops.complete(id, None);
    Ok(())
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
        return unsafe { mapped::access(peer, grant, action, pieces, || memory.wipe(usize::MAX)) };
    };
    // SAFETY: `local` is the operation's memory.
    let read = |(offset, local, len)| unsafe {
        process.read(address.wrapping_add(offset as u64), local, len)
    };
    let mut result = pieces.try_for_each(read);
    if peer.wire.has_ended_there() {
        result = result.and(Err(Errno::SRCH));
    }
    if result.is_err() {
        // The owner may have put the memory of a revoked window to another use.
        memory.wipe(usize::MAX);
    }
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
    let one_sided = OneSided {
        grant,
        action,
        ranges,
        serial,
        issued: false,
        next: (0, 0),
        moved: 0,
        in_doubt: false,
    };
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
    let steps = (0..FRAMES_PER_TURN).take_while(|_| step(peer, ops).is_some()).count();
    if peer.one_sided.steps.is_empty() {
        peer.one_sided.failure = None;
    }
    steps > 0
}

fn step(peer: &mut Peer, ops: &mut Ops) -> Option<()> {
    let taken = match *peer.one_sided.steps.front()? {
        Step::Fence => (peer.one_sided.in_flight == 0).then_some(true)?,
        Step::Notify(id) => {
            notify(peer, ops, id);
            true
        }
        Step::Flush(id) => {
            flush::finish(peer, ops, id);
            true
        }
        Step::Operation(id) => issue(peer, ops, id)?,
    };
    if taken {
        peer.one_sided.steps.pop_front();
    }
    Some(())
}

/// Lets a notification leave, unless an operation has failed while it waited.
fn notify(peer: &mut Peer, ops: &mut Ops, id: OpId) {
    let Some(Op { work: Work::Sending(outbound), .. }) = ops.pending(id) else { return };
    match &peer.one_sided.failure {
        Some((withheld_serials, cause)) if withheld_serials.contains(&outbound.serial) => {
            let error = withheld(cause);
            send::finish(peer, ops, id, Some(error));
        }
        _ => peer.outbox.sends.push_back(id),
    }
}

#[cold]
pub fn withheld(cause: &Error) -> Error {
    const WITHHELD: &str = "the notification was not sent, since no flush has reported this: ";
    Error::new(
        cause.kind(),
        format!("{WITHHELD}{}", cause.to_string().trim_start_matches(WITHHELD)),
    )
}

/// Sends an operation's next frame. True if that was its last; `None` if it has to wait.
fn issue(peer: &mut Peer, ops: &mut Ops, id: OpId) -> Option<bool> {
    if let Some(Op { work: Work::OneSided(op), .. }) = ops.pending(id)
        && let Some(remapping) = op.grant.remapping.get()
        && ops.pending(remapping).is_some()
    {
        return None;
    }
    let Some(Op { work: Work::OneSided(op), memory, info, .. }) = ops.pending(id) else {
        return Some(true);
    };
    if !op.issued {
        if let Some(result) = directly(peer, &op.grant, op.action, &op.ranges, memory) {
            info.tag = *result.as_ref().unwrap_or(&0);
            finish(peer, ops, id, result.err());
            return Some(true);
        }
        let awaits_move = mapped::awaits_move(peer, &op.grant);
        let queue = &mut peer.one_sided;
        if awaits_move
            || queue.in_flight == MOST_IN_FLIGHT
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
        Action::Put if op.in_doubt => {
            // An empty put finds out whether the window was revoked, and has the owner drop its
            // end of the link first, so that no delayed packet lands afterwards.
            let header = Header { kind: kind::PUT, flags: kind::LAST, word: id.0 };
            peer.outbox.offer(&mut peer.wire, header, Words::new([low, high, 0]).bytes(), &[])?;
            return Some(true);
        }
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

pub fn on_reply(peer: &mut Peer, ops: &mut Ops, id: OpId, [value]: [u64; 1]) {
    if let Some(Op { work: Work::OneSided(op), info, .. }) = ops.pending_for(id, peer.id) {
        info.tag = value;
        let text = "outcome unknown: the rc link failed during a put, which may have landed in \
                    whole or in part. It is not repeated, since that could overwrite a newer write";
        let error = op.in_doubt.then(|| peer.error(ErrorKind::OutcomeUnknown, text));
        finish(peer, ops, id, error);
    }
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
    let error = error.map(|error| {
        let own = peer.unseen.note(op.serial, &error);
        let queue = &mut peer.one_sided;
        let earlier = queue.failure.as_ref().map_or(op.serial, |(serials, _)| *serials.start());
        queue.failure = Some((earlier.min(op.serial)..=peer.outbox.serial, error));
        own
    });
    ops.complete(id, error);
}
