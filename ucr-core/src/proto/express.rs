//! Short cuts for small messages that match in order on shared memory.
//!
//! Each does just what the general path would, or stops and leaves the frame to it.

use ucr_transports::mm::Link;

use super::{dispatch, receive};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{PeerId, Space};
use crate::state::kind;
use crate::state::matching::Match;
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
    let (receives, mut messages, mut bytes) = (posted.in_order(), 0, 0);
    for &(filter, _, id) in receives {
        let Some(room) = hub.ops.at(id).plain_room() else { break };
        // SAFETY: the room is a pending receive's.
        let Some(info) = (unsafe { take(link, source, Space::User, filter, room) }) else { break };
        hub.ops.complete_plainly(id, info);
        (messages, bytes) = (messages + 1, bytes + info.len);
    }
    if messages == 0 {
        return false;
    }
    let over = messages == receives.len() || !link.is_readable();
    posted.skip(messages);
    account(peer, messages, bytes);
    over
}

/// Copies the ring's next frame to `room`, if it is a whole message that matches and fits.
///
/// # Safety
/// `room` must be writable.
#[inline(always)]
unsafe fn take(
    link: &mut Link,
    source: PeerId,
    space: Space,
    filter: Match,
    room: *mut [u8],
) -> Option<Received> {
    // SAFETY: the message fits the room, which the caller vouches for.
    let (tag, len) = unsafe {
        link.take(
            (kind::EAGER, space as u8),
            #[inline(always)]
            |tag, len| (filter.accepts(tag, source) && len <= room.len()).then_some(room.cast()),
        )
    }?;
    Some(Received { tag, len, source })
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

/// Copies the ring's next message straight to a receive that has no entry.
///
/// # Safety
/// `room` must be writable. No other receive and no held message may come first.
#[inline(always)]
pub unsafe fn receive(
    peer: &mut Peer,
    space: Space,
    filter: Match,
    room: *mut [u8],
) -> Option<Received> {
    let source = peer.id;
    // SAFETY: passed on to the caller.
    let info = unsafe { take(peer.wire.link()?, source, space, filter, room) }?;
    account(peer, 1, info.len);
    Some(info)
}
