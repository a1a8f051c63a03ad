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
    peer.delivery.taken += messages as u64;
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
    let (source, mut held) = (peer.id, None);
    let Some(link) = peer.wire.link() else { return true };
    // SAFETY: an arrival is made with room for the frame.
    let taken = unsafe {
        link.take(
            (kind::EAGER, Space::Active as u8),
            #[inline(always)]
            |tag, room| {
                let made = receive::arrival(hub, Space::Active, tag, source, room, None).ok()?;
                Some(held.insert(made).bytes.as_mut_ptr())
            },
        )
    };
    let (Some((_, room)), Some(mut arrival)) = (taken, held) else { return false };
    // SAFETY: the frame has been copied there.
    unsafe { arrival.bytes.set_len(room) };
    let more = link.is_readable();
    if let Err(violation) = receive::hold_whole(peer, hub, arrival) {
        dispatch::punish(peer, violation);
    }
    peer.wire.kick_if_asked();
    !more || peer.fault.is_some()
}

/// Copies the ring's next message straight to a receive that has no entry.
///
/// The caller knows that `filter` admits this peer, and that no receive or held message comes first.
///
/// # Safety
/// `room` must be writable.
#[inline(always)]
pub unsafe fn receive(
    peer: &mut Peer,
    space: Space,
    filter: Match,
    room: *mut [u8],
) -> Option<Received> {
    let source = peer.id;
    // SAFETY: passed on to the caller.
    let info = unsafe { take(peer.wire.link()?, source, space, filter.from(source), room) }?;
    account(peer, 1, info.len);
    Some(info)
}
