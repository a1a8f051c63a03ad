//! Receives that are given up, and messages that the worker takes in without a receive.

use super::Node;
use crate::error::{Error, Result};
use crate::proto::id::{OpId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{Allocator, Op, Received, Watcher};
use crate::proto::peer::{Common, Peer};
use crate::proto::tag::arrival::Arrival;
use crate::proto::tag::salvage::Kept;

/// After receives have spent this many sixteenths of a message in vain, it is gathered for them.
/// A program that polls with a deadline shorter than the copy would otherwise never get it.
const MOST_WASTED: u8 = 64;

impl Node {
    /// Gives back the message of a receive, if it has one, so that the next receive gets it. The
    /// receive still has to end and be released.
    pub fn give_back(&mut self, space: Space, id: OpId) {
        let source = self.common.ops.at(id).info().source;
        let peer = self.peers.get(source);
        // The messages of a peer that was aborted are dropped.
        if !peer.as_ref().is_some_and(|peer| peer.closing.is_aborted()) {
            self.common.inbox.give_back(peer.map(Peer::source), &mut self.common.ops, space, id);
            self.attend(source);
        }
    }

    /// The same for a message of this age whose receive has been released.
    pub fn put_back(&mut self, space: Space, info: Received, age: u64, message: Result<Kept>) {
        let peer = self.peers.get(info.source);
        if !peer.as_ref().is_some_and(|peer| peer.closing.is_aborted()) {
            let Common { ops, inbox, .. } = &mut self.common;
            inbox.put_back(peer.map(Peer::source), ops, (space, info, age), message);
        }
    }

    /// Frees the memory of a receive that has a deadline at once, and returns the error for its caller,
    /// whose operation it then no longer is. `None` if it has ended instead, or has to go on for want of
    /// memory.
    pub fn time_out(&mut self, space: Space, id: OpId, error: Error) -> Option<Error> {
        let Common { ops, inbox, .. } = &mut self.common;
        if ops.at(id).is_done() || inbox.unpost(ops, id, || error.clone()) {
            return None;
        } else if let Some(error) = self.rewind(space, id, &error) {
            return Some(error);
        }
        let ops = &mut self.common.ops;
        if let Some(peer) = self.peers.get(ops.at(id).info().source) {
            peer.receiver.detach(&mut peer.conn, ops, id)?;
        }
        self.give_back(space, id);
        self.common.ops.watch(id, Watcher::Nobody);
        Some(error)
    }

    /// Does that for a large message, which its sender still has.
    fn rewind(&mut self, space: Space, id: OpId, error: &Error) -> Option<Error> {
        let Common { ops, inbox, .. } = &mut self.common;
        let peer = self.peers.get(ops.at(id).info().source)?;
        let offered = peer.receiver.rewind(&mut peer.conn, ops, id)?;
        let op = ops.at(id);
        let (info, age, room) = (op.info(), op.take_age(), op.memory().len().min(op.info().len));
        ops.complete(id, None);
        ops.release(id);
        let gathers = offered.wasted >= MOST_WASTED;
        let arrival = inbox.announce_again(&mut peer.source(), (space, info, age), offered);
        match gathers.then(|| Kept::with_room(room, |_| ())).flatten() {
            Some(kept) => self.take_in(space, arrival, |op| kept.become_memory_of(op)),
            None => inbox.place(Some(peer.source()), ops, arrival),
        }
        self.attend(info.source);
        let text = format!("{error} while a message of {} bytes was arriving", info.len);
        Some(error.reworded(format!("{text}, which is left to the next receive")))
    }

    /// Starts to move a message into the memory that `equip` provides. It stays to be received.
    fn take_in(&mut self, space: Space, arrival: Arrival, equip: impl FnOnce(&mut Op)) {
        let op = self.common.ops.create_in(0, arrival.received().source, 0, Memory::EMPTY);
        equip(op);
        let id = op.id();
        self.deliver(arrival, id);
        self.give_back(space, id);
        self.common.ops.watch(id, Watcher::Nobody);
    }

    /// Starts to take in the messages that hold up their senders' scopes.
    ///
    /// A scope's end waits for its sends, and has dropped its receives. Two ranks that both leave a
    /// scope early, as on an error, would otherwise wait for each other for ever.
    pub fn relieve_scopes(&mut self, allocator: Allocator) {
        while let Some(arrival) = self.common.inbox.take_awaited() {
            self.take_in(Space::User, arrival, |op| op.configure(Some(allocator), false));
        }
    }
}
