//! Short cuts for small messages that match in order on shared memory.
//!
//! Each does just what the general path would, or stops and leaves the frame to it.

use super::{dispatch, receive};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::Space;
use crate::state::kind;
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::Received;
use crate::state::peer::Peer;

#[inline(always)]
fn account(peer: &mut Peer, messages: usize, bytes: usize) {
    peer.traffic().received += bytes as u64;
    peer.repay(Cost::eager_batch(messages, bytes));
    peer.wire.kick_if_asked();
}

/// Fills the application's oldest receives from the ring, for as long as they match in order.
///
/// True if the turn is over: the ring is empty, or the last receive is filled.
#[inline(always)]
pub fn fill_posted(peer: &mut Peer, hub: &mut Hub) -> bool {
    let (source, posted) = (peer.id, &mut hub.posted[Space::User as usize]);
    let Some(link) = peer.wire.link() else { return true };
    let (mut messages, mut bytes, mut over) = (0, 0, true);
    for &(filter, _, id) in posted.in_order() {
        // SAFETY: the frame ends with this iteration.
        let Ok(Some(frame)) = (unsafe { link.peek() }) else { break };
        let (header, len) = (frame.header, frame.remaining());
        let wanted = (header.kind, header.flags) == (kind::EAGER, Space::User as u8)
            && filter.accepts(header.word, source);
        if !wanted || hub.ops.fill(id, Received { tag: header.word, len, source }, frame).is_err() {
            over = false;
            break;
        }
        link.release(len);
        (messages, bytes) = (messages + 1, bytes + len);
    }
    if messages > 0 {
        posted.skip(messages);
        account(peer, messages, bytes);
    }
    over && messages > 0
}

/// Queues the ring's next frame for its handler, if it is a whole active message.
///
/// True if the turn is over: it was the only frame.
#[inline(always)]
pub fn hold_active(peer: &mut Peer, hub: &mut Hub) -> bool {
    // SAFETY: the frame ends with this function.
    let Some(Ok(Some(mut frame))) = peer.wire.link().map(|link| unsafe { link.peek() }) else {
        return false;
    };
    let len = frame.remaining();
    if (frame.header.kind, frame.header.flags) != (kind::EAGER, Space::Active as u8) {
        return false;
    } else if let Err(violation) = receive::hold_eager(peer, hub, &mut frame) {
        dispatch::punish(peer, violation);
    }
    let more = peer.wire.link().is_some_and(|link| {
        link.release(len);
        link.is_readable()
    });
    peer.wire.kick_if_asked();
    !more || peer.fault.is_some()
}

/// Copies the ring's next message straight to a blocking receive, looking up to `looks` times.
///
/// The caller knows that no other receive and no held message comes first.
#[inline(always)]
pub fn receive(
    peer: &mut Peer,
    space: Space,
    filter: Match,
    memory: &Memory,
    looks: u32,
) -> Option<Received> {
    let (source, link) = (peer.id, peer.wire.link()?);
    // SAFETY: the frame ends with this function.
    let frame = (0..looks).find_map(|_| unsafe { link.peek() }.transpose())?.ok()?;
    let (header, len) = (frame.header, frame.remaining());
    if (header.kind, header.flags) != (kind::EAGER, space as u8)
        || !filter.accepts(header.word, source)
        || len > memory.len()
    {
        return None;
    }
    memory.store(0, frame);
    link.release(len);
    account(peer, 1, len);
    Some(Received { tag: header.word, len, source })
}
