//! Taking down a connection that has ended, in order or not.

use std::net::Shutdown;

use ucr_transports::sys::socket;

use super::{cancel, close, flush, origin, rdma, receive, rendezvous, send};
use crate::error::Error;
use crate::log::log;
use crate::state::hub::Hub;
use crate::state::id::{OpId, PeerId};
use crate::state::kind::{self, Failure};
use crate::state::matching::Match;
use crate::state::ops::Work;
use crate::state::peer::{Peer, Phase};
use crate::state::wire::Wire;

/// Fails an operation of any kind. The caller knows that no peer can still write its memory.
pub fn fail_op(peer: &mut Peer, hub: &mut Hub, id: OpId, error: Error) {
    match hub.ops.pending_for(id, peer.id).map(|op| &op.work) {
        // The device still has the memory. If the operation has failed, its frames will hear of it.
        None | Some(Work::Rdma(_)) => {}
        Some(Work::Posted { .. }) => _ = cancel::unpost(hub, id, || error),
        Some(Work::Sending(_)) => send::finish(peer, &mut hub.ops, id, Some(error)),
        Some(Work::Receiving(_)) => rendezvous::finish(peer, &mut hub.ops, id, Some(error)),
        // The transfer that it waits for ends it.
        Some(Work::Heir(_)) => {}
        Some(Work::OneSided(_)) => origin::finish(peer, &mut hub.ops, id, Some(error)),
        Some(_) => hub.ops.complete(id, Some(error)),
    }
}

/// Takes down a peer that has a fault, and tells whether that made an operation fail.
///
/// What it sent whole stays to be received. So does the announcement of each message that it took
/// with it, whose receive gets the error: otherwise the next message would pass for that one.
pub fn retire(peer: &mut Peer, hub: &mut Hub) -> bool {
    let Some(error) = peer.fault.clone() else { return false };
    log!(debug, "{error}");
    hub.known_alive = PeerId::ANY;
    if let Some(link) = peer.wire.link() {
        link.own_status().withdraw(u64::MAX);
    }
    say_last_words(peer);
    peer.wire.leave_fabric();
    flush::finish_confirmed(peer, &mut hub.ops);
    let mut closes = std::mem::take(&mut peer.on_close);
    closes.extend(peer.delivery.take_flushes(true));
    closes.extend(peer.outbox.flushes.iter().map(|flush| flush.op));
    let ends = std::mem::take(&mut peer.on_end);
    // These end below, with a result that depends on how the others have ended.
    for &id in closes.iter().chain(&ends) {
        hub.ops.pending(id).into_iter().for_each(|op| op.info.source = PeerId::ANY);
    }
    let failing = hub.ops.all_pending(|op| op.info.source == peer.id);
    for &id in &failing {
        let op = hub.ops.at(id);
        rdma::settle(op);
        peer.delivery.cut_short |= matches!(&op.work, Work::Sending(send) if !send.cancelled);
        op.work.inbound().into_iter().for_each(|inbound| rendezvous::close_claim(peer, inbound));
    }
    let (still_written, mut exposed) = (rendezvous::is_still_written(peer), false);
    for &id in &failing {
        if still_written
            && hub.ops.at(id).work.inbound().is_some_and(|inbound| inbound.is_exposed())
        {
            exposed = true;
        } else {
            fail_op(peer, hub, id, error.clone());
        }
    }
    (peer.outbox, peer.transfers.pulling, peer.transfers.pushes, peer.one_sided) =
        Default::default();
    peer.busy = false;
    if let Some(channel) = peer.wire.channel() {
        // Unlike closing, this reaches the peer even while a forked child holds the socket.
        _ = channel.socket().shutdown(Shutdown::Write);
    }
    peer.phase = if exposed { Phase::Draining } else { Phase::Ended };
    if !exposed {
        release_wire(peer, hub);
    }
    let mut failed = !failing.is_empty();
    let reports =
        closes.into_iter().map(|id| (id, true)).chain(ends.into_iter().map(|id| (id, false)));
    for (id, closes) in reports {
        if hub.ops.pending(id).is_some() {
            let result = if closes { close::verdict(peer) } else { close::in_order(peer) };
            failed |= result.is_err();
            hub.ops.complete(id, result.err());
        }
    }
    failed
}

/// Tells the peer how much has arrived, and that this side is giving up rather than dying. Nothing
/// waits for the lane to have room: a peer that hears neither assumes the worst.
fn say_last_words(peer: &mut Peer) {
    let flags = match peer.phase {
        _ if peer.gone => return,
        Phase::Draining | Phase::Ended => return,
        Phase::Closing { said_bye: true, .. } => return flush::answer(peer),
        Phase::Closing { by_peer: true, .. } => 0,
        _ => kind::ABORT,
    };
    let taken = peer.delivery.report();
    peer.control(kind::BYE, flags, taken, []);
}

/// Drops every message of the peer that no receive or handler has been given.
pub fn discard_held(peer: &mut Peer, hub: &mut Hub) {
    let (source, mut held) = (peer.id, Vec::new());
    for queue in &mut hub.unexpected {
        held.extend(queue.extract(Match::any().from(source), usize::MAX, |_| true));
    }
    for _ in 0..hub.active.len() {
        match hub.active.pop_front() {
            Some(arrival) if arrival.info.source != source => hub.active.push_back(arrival),
            arrival => held.extend(arrival),
        }
    }
    held.into_iter().for_each(|arrival| receive::discard(peer, hub, arrival, Failure::Refused));
}

fn release_wire(peer: &mut Peer, hub: &Hub) {
    if let Some(channel) = peer.wire.channel() {
        hub.poller.remove(channel.socket());
        if !channel.is_local() {
            socket::prepare_to_close(channel.socket());
        }
    }
    if let Wire::Mm { pidfd: Some(pidfd), .. } = &peer.wire {
        hub.poller.remove(pidfd);
    }
    (peer.wire, peer.transfers, peer.on_connect) = (Wire::Down, Default::default(), Vec::new());
}
