//! Short cuts for small messages that match in order on shared memory.
//!
//! Each does just what the general path would, or stops and leaves the frame to it.

use ucr_transports::frame::Frame;
use ucr_transports::mm::Link;

use super::{dispatch, receive};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, PeerId, Space};
use crate::state::kind;
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Ops, Received};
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
    let mut run =
        Run { link, ops: &mut hub.ops, source, receives: posted.in_order(), messages: 0, bytes: 0 };
    let over = loop {
        // SAFETY: each frame ends within `fill`.
        let Ok(Some(frame)) = (unsafe { run.link.peek() }) else { break true };
        if !run.fill(frame) {
            break run.messages == run.receives.len();
        }
        while run.messages < run.receives.len()
            // SAFETY: as above.
            && let Some(frame) = unsafe { run.link.peek_inline(kind::EAGER, Space::User as u8) }
            && run.fill(frame)
        {}
        if run.messages == run.receives.len() {
            break true;
        }
    };
    let Run { messages, bytes, .. } = run;
    if messages > 0 {
        posted.skip(messages);
        account(peer, messages, bytes);
    }
    over && messages > 0
}

/// Messages that have gone to the first of `receives`, one each.
struct Run<'a> {
    link: &'a mut Link,
    ops: &'a mut Ops,
    source: PeerId,
    receives: &'a [(Match, u64, OpId)],
    messages: usize,
    bytes: usize,
}

impl Run<'_> {
    /// Gives the frame to the next receive, if it is a whole message that simply fits there.
    #[inline(always)]
    fn fill(&mut self, frame: Frame) -> bool {
        let (header, len, source) = (frame.header, frame.remaining(), self.source);
        let Some(&(filter, _, id)) = self.receives.get(self.messages) else { return false };
        let filled = (header.kind, header.flags) == (kind::EAGER, Space::User as u8)
            && filter.accepts(header.word, source)
            && self.ops.fill(id, Received { tag: header.word, len, source }, frame).is_ok();
        if filled {
            self.link.release(len);
            (self.messages, self.bytes) = (self.messages + 1, self.bytes + len);
        }
        filled
    }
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

/// Copies the ring's next message straight to a blocking receive, looking up to `looks` more times.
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
    let mut looks = looks;
    while !link.is_readable() {
        looks = looks.checked_sub(1)?;
    }
    // SAFETY: the frame ends with this function.
    let Ok(Some(frame)) = (unsafe { link.peek() }) else { return None };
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
