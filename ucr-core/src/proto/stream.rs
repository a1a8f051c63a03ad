//! Payload in `DATA` frames: the bulk method that always works.

use std::ops::Range;

use ucr_transports::frame::{Frame, Header};

use super::{Handled, Violation, origin, rendezvous, send};
use crate::state::hub::Hub;
use crate::state::id::{OpId, PeerId};
use crate::state::kind::{self, Failure};
use crate::state::memory::Memory;
use crate::state::ops::{Ops, Work};
use crate::state::outbox::Source;
use crate::state::peer::Peer;
use crate::state::region::{Access, Action};

/// Other peers get their turn after this many frames.
const FRAMES_PER_TURN: usize = 16;

/// Sends the next frames of the ranges that the peer has asked for.
pub fn pump(peer: &mut Peer, hub: &mut Hub) -> bool {
    (0..FRAMES_PER_TURN).take_while(|_| send_frame(peer, hub).is_some()).count() > 0
}

fn send_frame(peer: &mut Peer, hub: &mut Hub) -> Option<()> {
    let stream = peer.outbox.streams.front()?;
    let (source, target, offset) = (stream.source, stream.target, stream.range.start);
    // In shared memory the receiver starts only on a whole frame, so the last ones are kept short.
    let pipelined = if peer.wire.link().is_some() {
        (stream.range.len() / 4).max(16 << 10) & !63
    } else {
        usize::MAX
    };
    let most = stream.range.len().min(peer.wire.sizes().data).min(pipelined);
    let bytes = match source {
        Source::Send(id) => hub.ops.pending(id).map(|op| op.memory.bytes(offset, most)),
        Source::Window(token) => {
            let start = hub
                .windows
                .get(&token)
                .and_then(|window| window.reach(Access::READ, offset as u64, most));
            // SAFETY: the range lies in a window that is not revoked, and is only copied from.
            start.map(|start| unsafe { std::slice::from_raw_parts(start, most) })
        }
    };
    let Some(bytes) = bytes else {
        peer.outbox.streams.pop_front();
        if let Source::Window(_) = source {
            peer.refuse(target, Failure::Denied);
        }
        return Some(());
    };
    let flags = if let Source::Send(_) = source { kind::OF_MESSAGE } else { 0 };
    let header = Header { kind: kind::DATA, flags, word: target.0 };
    let sent = peer.outbox.offer(&mut peer.wire, header, &[], bytes)?;
    peer.traffic().sent += bytes.len() as u64;
    peer.delivery.sent += counted(header, bytes.len());
    let stream = peer.outbox.streams.front_mut()?;
    stream.range.start += bytes.len();
    if stream.range.is_empty() {
        peer.outbox.streams.pop_front();
        if let Source::Send(id) = source {
            send::left(peer, &mut hub.ops, id, sent);
        }
    }
    Some(())
}

/// What `len` bytes of a frame count towards a receipt. Whether a get's arrive is its origin's concern.
pub fn counted(header: Header, len: usize) -> u64 {
    if header.flags & kind::OF_MESSAGE != 0 { len as u64 } else { 0 }
}

/// The memory of an operation that has asked for frames, and the bytes that it still expects.
fn expecting(ops: &mut Ops, id: OpId, peer: PeerId) -> Option<(&Memory, Range<usize>)> {
    let op = ops.pending_for(id, peer)?;
    match &op.work {
        Work::Receiving(inbound) if inbound.cleared => Some((&op.memory, inbound.missing.clone())),
        Work::OneSided(get) if get.issued && matches!(get.action, Action::Get) => {
            Some((&op.memory, get.moved..op.memory.len()))
        }
        _ => None,
    }
}

/// Where a lane may put the next bytes for operation `id` without a copy.
pub fn landing(ops: &mut Ops, id: OpId, peer: PeerId) -> Option<*mut [u8]> {
    expecting(ops, id, peer).map(|(memory, missing)| memory.run(missing.start, missing.len()))
}

/// Counts `len` bytes that have been stored where [`landing`] said.
pub fn landed(peer: &mut Peer, ops: &mut Ops, id: OpId, len: usize) {
    peer.traffic().received += len as u64;
    let op = ops.at(id);
    match &mut op.work {
        Work::Receiving(inbound) => {
            inbound.missing.start += len;
            if inbound.missing.is_empty() {
                rendezvous::finish(peer, ops, id, None);
            }
        }
        Work::OneSided(get) => {
            get.moved += len;
            if get.moved == op.memory.len() {
                origin::finish(peer, ops, id, None);
            }
        }
        _ => {}
    }
}

#[inline(never)]
pub fn on_data(peer: &mut Peer, ops: &mut Ops, frame: Frame) -> Handled {
    let (id, len) = (OpId(frame.header.word), frame.remaining());
    peer.delivery.taken += counted(frame.header, len);
    // The news of an operation's failure can overtake its frames.
    let Some((memory, missing)) = expecting(ops, id, peer.id) else { return Ok(()) };
    if len > missing.len() {
        return Err(Violation("it sent more bytes than were asked for"));
    }
    memory.store(missing.start, frame);
    landed(peer, ops, id, len);
    Ok(())
}
