//! One turn of sending for one peer.

use super::{close, flush, origin, rendezvous, send, stream};
use crate::error::ErrorKind;
use crate::state::hub::Hub;
use crate::state::id::Token;
use crate::state::peer::Peer;
use crate::state::wire::Wire;

/// Sends what can be sent, and tells whether anything was. Leaves `busy` set if a next turn may do more.
pub fn pump(peer: &mut Peer, hub: &mut Hub) -> bool {
    if peer.fault.is_some() {
        return false;
    }
    (peer.busy, peer.outbox.blocked) = (false, false);
    let mut worked = false;
    if !matches!(peer.wire, Wire::Down) {
        worked |= send_control(peer);
        worked |= rendezvous::start_waiting(peer, hub);
        worked |= !peer.one_sided.steps.is_empty() && origin::pump(peer, &mut hub.ops);
        worked |= send::pump(peer, hub);
        worked |= !peer.outbox.streams.is_empty() && stream::pump(peer, hub);
        worked |= finish_buffered(peer, hub);
    }
    worked |= !peer.outbox.flushes.is_empty() && flush::pump(peer, &mut hub.ops);
    close::pump(peer, hub.dropping);
    let copying = !peer.transfers.pulling.is_empty() || !peer.transfers.pushes.is_empty();
    // A full socket wakes the poller when it has room; a full ring has to be looked at.
    let retry = peer.outbox.blocked && peer.wire.link().is_some();
    peer.busy |= worked || copying || retry;
    if let Some(error) = peer.wire.link().and_then(|link| link.starved.take()) {
        peer.fail(
            ErrorKind::Resource,
            format_args!("no memory is left for the shared ring ({error})"),
        );
    }
    watch_writes(peer, hub);
    worked
}

fn send_control(peer: &mut Peer) -> bool {
    let queued = peer.outbox.control.len();
    while let Some(&(header, words)) = peer.outbox.control.front()
        && peer.outbox.offer(&mut peer.wire, header, words.bytes(), &[]).is_some()
    {
        peer.outbox.control.pop_front();
    }
    peer.outbox.control.len() < queued
}

fn finish_buffered(peer: &mut Peer, hub: &mut Hub) -> bool {
    let emptied = peer.wire.flush() && !peer.outbox.buffered.is_empty();
    for id in if emptied { std::mem::take(&mut peer.outbox.buffered) } else { Vec::new() } {
        send::finish(peer, &mut hub.ops, id, None);
    }
    emptied
}

fn watch_writes(peer: &mut Peer, hub: &mut Hub) {
    let waiting = peer.outbox.blocked && matches!(peer.wire, Wire::Tcp(_));
    let Some(channel) = peer.wire.channel() else { return };
    let wanted = channel.has_backlog() || waiting;
    if wanted != peer.watching_writes {
        peer.watching_writes = wanted;
        if let Err(error) =
            hub.poller.modify(channel.socket(), Token::Socket(peer.id).encode(), wanted)
        {
            peer.fail(ErrorKind::Resource, format_args!("its socket cannot be watched ({error})"));
        }
    }
}
