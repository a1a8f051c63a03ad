//! Finding out that the peer's worker has what was sent.

use crate::state::id::OpId;
use crate::state::kind;
use crate::state::memory::Memory;
use crate::state::ops::Ops;
use crate::state::outbox::Flush;
use crate::state::peer::Peer;

/// Makes a flush of the operations that have been started. Its tag is the last one's serial number.
pub fn begin(peer: &mut Peer, ops: &mut Ops) -> OpId {
    let (serial, unfinished) = (peer.outbox.serial, peer.outbox.unfinished);
    let op = ops.create(peer.id, serial, Memory::EMPTY);
    peer.outbox.flushes.push(Flush { op, serial, unfinished });
    op
}

/// Has the flushes whose operations are done wait for a receipt, and tells whether there were any.
pub fn pump(peer: &mut Peer, ops: &mut Ops) -> bool {
    let ready: Vec<_> = peer.outbox.flushes.extract_if(.., |flush| flush.unfinished == 0).collect();
    ready.iter().for_each(|flush| peer.delivery.await_receipt(flush.op));
    if !ready.is_empty() {
        if !confirm_unasked(peer) {
            ask(peer);
        }
        finish_confirmed(peer, ops);
    }
    !ready.is_empty()
}

/// Whether everything is known to have been delivered. Shared memory needs no receipt for that,
/// since it outlives this process.
pub fn confirm_unasked(peer: &mut Peer) -> bool {
    if !peer.delivery.is_confirmed() && peer.wire.is_with_reader() {
        peer.delivery.confirm(peer.delivery.sent);
    }
    peer.delivery.is_confirmed()
}

/// Asks for a receipt if one is lacking, and gives one if it is owed.
pub fn ask(peer: &mut Peer) {
    if peer.delivery.should_ask() {
        let taken = peer.delivery.report();
        peer.control(kind::RECEIPT, kind::ASK, taken, []);
    }
    answer(peer);
}

/// Gives a receipt, unless the last one still holds.
pub fn answer(peer: &mut Peer) {
    if peer.delivery.owes_receipt() {
        let taken = peer.delivery.report();
        peer.control(kind::RECEIPT, 0, taken, []);
    }
}

pub fn on_receipt(peer: &mut Peer, ops: &mut Ops, taken: u64) {
    peer.delivery.confirm(taken);
    finish_confirmed(peer, ops);
}

pub fn finish_confirmed(peer: &mut Peer, ops: &mut Ops) {
    peer.delivery.take_flushes(false).into_iter().for_each(|id| finish(peer, ops, id));
}

/// Ends a flush of either kind, with the failure of an earlier operation if nobody has seen that.
pub fn finish(peer: &mut Peer, ops: &mut Ops, id: OpId) {
    if let Some(op) = ops.pending(id) {
        let failure = peer.unseen.report(op.info.tag);
        ops.complete(id, failure);
    }
}
