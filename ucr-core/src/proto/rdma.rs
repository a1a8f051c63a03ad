//! RDMA on rc, for large messages and for put and get. A read that fails is done again in frames.
//! So is a write, but only if none of it can have landed.
//!
//! While a device may touch an operation's memory, its work is wrapped in [`Work::Rdma`], which no
//! frame can end.

use std::collections::VecDeque;

use ucr_transports::verbs::{
    Direction, Ending, Fault, Piece, Registration, RemoteMemory, Transfer, Transport,
};

use super::{fabric, origin, rendezvous};
use crate::lane::Lane;
use crate::log::log;
use crate::select::verbs;
use crate::state::id::OpId;
use crate::state::memory::Memory;
use crate::state::ops::{Op, Ops, Work};
use crate::state::peer::Peer;
use crate::state::region::{Access, Action, Region, Step};

/// Below this, copying a message is taken to cost less than registering it on both sides.
const MESSAGES_FROM_BYTES: usize = 64 << 10;

/// Notes, with one warning for each peer, that memory could not be registered.
#[cold]
fn note_copying(peer: &mut Peer, fault: &Fault) {
    let Some(member) = peer.wire.member().filter(|member| member.copying.is_none()) else { return };
    let mut refusal = verbs::refusal(Transport::Rc, fault);
    refusal.reason += "; copying through bounce buffers";
    log!(warn, "{}: {refusal}", peer.name);
    member.copying = Some(refusal);
    fabric::list_refusals(peer);
}

/// # Safety
/// As for [`Fabric::expose`](ucr_transports::verbs::Fabric::expose).
unsafe fn expose(
    peer: &mut Peer,
    start: *mut u8,
    len: usize,
    allowed: &[Direction],
) -> Option<(Registration, RemoteMemory)> {
    let member = peer.wire.member()?;
    // SAFETY: the caller's promise.
    let result = unsafe { member.fabric().expose(member.index, start, len, allowed) };
    result.inspect_err(|fault| note_copying(peer, fault)).ok()?
}

/// Lets the peer read a message that is about to be announced. The send keeps the registration.
pub fn expose_message(peer: &mut Peer, memory: &Memory) -> Option<(Registration, RemoteMemory)> {
    let start = memory.contiguous().filter(|_| memory.len() >= MESSAGES_FROM_BYTES)?;
    // SAFETY: a send's memory is readable until `send::finish`, which drops the registration.
    unsafe { expose(peer, start, memory.len(), &[Direction::Read]) }
}

/// Lets the peer reach a window as far as its key allows. Peers on one port share a registration.
pub fn expose_window(peer: &mut Peer, window: &Region) -> Option<RemoteMemory> {
    let (member, mut exposures) = (peer.wire.member()?, window.exposures.borrow_mut());
    exposures.retain(|(_, memory)| member.fabric().still_exposes(memory));
    let mut known = exposures.iter().map(|(_, memory)| *memory);
    if let Some(memory) = known.find(|memory| member.fabric().is_exposed_to(member.index, memory)) {
        return Some(memory);
    }
    let rights = [(Access::READ, Direction::Read), (Access::WRITE, Direction::Write)];
    let allowed: Vec<_> = rights
        .iter()
        .filter(|right| window.access.contains(right.0))
        .map(|right| right.1)
        .collect();
    if allowed.is_empty() {
        return None;
    }
    // SAFETY: the window's memory is valid until its region is dropped, and the registration with it.
    let exposure = unsafe { expose(peer, window.start, window.len, &allowed) }?;
    exposures.push(exposure);
    exposures.last().map(|exposure| exposure.1)
}

fn reaches(peer: &mut Peer, memory: &RemoteMemory) -> bool {
    peer.wire.member().is_some_and(|member| member.fabric().reaches(member.index, memory))
}

/// `pieces` lie in the operation's memory, and in one allocation.
fn start(
    peer: &mut Peer,
    op: &mut Op,
    id: OpId,
    direction: Direction,
    remote: RemoteMemory,
    pieces: VecDeque<Piece>,
) {
    let Some(member) = peer.wire.member() else { return };
    op.work = Work::Rdma(Box::new(std::mem::take(&mut op.work)));
    let transfer = Transfer { id: id.0, direction, remote, pieces };
    // SAFETY: the operation keeps its memory until it ends, which takes the transfer's event or the
    // peer's removal from the fabric.
    let registered = unsafe { member.fabric().transfer(member.index, transfer) };
    registered.unwrap_or_else(|fault| note_copying(peer, &fault));
}

/// Starts to read an announced message from its sender's memory, if that can be done.
pub fn pull(peer: &mut Peer, ops: &mut Ops, id: OpId) -> Option<()> {
    peer.wire.member()?;
    // A receive with a deadline must be able to give its memory back at any time.
    let op = ops.pending(id).filter(|op| !op.private)?;
    let Work::Receiving(inbound) = &op.work else { return None };
    let remote = RemoteMemory::from_words([inbound.from.address, inbound.from.offset]);
    let remote = remote.filter(|remote| reaches(peer, remote))?;
    let piece = Piece { local: op.memory.contiguous()?, remote: 0, len: inbound.missing.end };
    start(peer, op, id, Direction::Read, remote, [piece].into());
    Some(())
}

/// Starts a put or get that has just been issued, if the window is in reach.
pub fn access(peer: &mut Peer, ops: &mut Ops, id: OpId) -> Option<()> {
    let rc_links = peer.wire.member()?.rc_links;
    let op = ops.pending(id)?;
    let Work::OneSided(access) = &op.work else { return None };
    let direction = match access.action {
        Action::Put => Direction::Write,
        Action::Get => Direction::Read,
        Action::Atomic(_) => return None,
    };
    let (remote, asked_on) = access.grant.rdma.get();
    let Some(remote) = remote.filter(|remote| reaches(peer, remote)) else {
        if asked_on != rc_links {
            let grant = access.grant.clone();
            grant.rdma.set((None, rc_links));
            origin::reopen(peer, ops, grant);
        }
        return None;
    };
    let pieces = access.ranges.iter().scan(0, |moved, &(offset, len)| {
        *moved += len;
        Some(Piece { local: op.memory.run(*moved - len, len).cast(), remote: offset as u64, len })
    });
    let pieces = pieces.collect();
    start(peer, op, id, direction, remote, pieces);
    Some(())
}

/// What a `GRANT` frame's last two words say about RDMA, and on which link they said it.
pub fn granted(peer: &mut Peer, words: [u64; 2]) -> (Option<RemoteMemory>, u32) {
    peer.wire
        .member()
        .map_or((None, 0), |member| (RemoteMemory::from_words(words), member.rc_links))
}

/// Gives an operation its own work back, once no device can touch its memory.
pub fn settle(op: &mut Op) {
    if let Work::Rdma(work) = &mut op.work {
        op.work = std::mem::take(work);
    }
}

pub fn on_transferred(peer: &mut Peer, ops: &mut Ops, id: OpId, ending: Ending) {
    let done = ending == Ending::Done;
    let Some(op) = ops.pending_for(id, peer.id) else { return };
    settle(op);
    let traffic = &mut peer.lanes.traffic[Lane::Rc as usize];
    traffic.fallbacks += u64::from(!done && peer.lane != Lane::Rc);
    match &mut op.work {
        Work::Receiving(inbound) => {
            if done {
                inbound.by_heap = std::mem::take(&mut inbound.missing.end);
            }
            rendezvous::advance(peer, ops, id);
        }
        Work::OneSided(access) if done => {
            let len = op.memory.len() as u64;
            *if let Action::Get = access.action {
                &mut traffic.received
            } else {
                &mut traffic.sent
            } += len;
            traffic.zero_copy += len;
            origin::finish(peer, ops, id, None);
        }
        Work::OneSided(access) => {
            // The window may be revoked, and each further attempt would break the link again.
            access.grant.rdma.update(|(_, asked_on)| (None, asked_on));
            access.in_doubt = matches!((access.action, ending), (Action::Put, Ending::Interrupted));
            peer.one_sided.steps.push_front(Step::Operation(id));
        }
        _ => {}
    }
}
