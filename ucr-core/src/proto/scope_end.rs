//! Keeping the ends of scopes from waiting for one another.
//!
//! A scope's end waits for its sends, and has dropped its receives. Two ranks that both leave a
//! scope early, as on an error, would therefore wait for ever. So a sender says which message it
//! waits for, and a worker that itself waits at a scope's end takes such messages into its own memory.

use ucr_transports::frame::Frame;

use super::{Handled, fields, receive, salvage};
use crate::state::arrival::{Arrival, Payload};
use crate::state::hub::Hub;
use crate::state::id::{OpId, Space};
use crate::state::kind;
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Allocator, Notify, Work};
use crate::state::peer::{Peer, Peers};
use crate::state::transfer::Stage;

/// Tells the receiver that a scope's end waits for this send. False if it is not announced yet.
pub fn tell(peers: &mut Peers, hub: &mut Hub, id: OpId) -> bool {
    let op = hub.ops.at(id);
    match (&op.work, peers.get(op.info.source)) {
        (Work::Sending(send), _) if send.stage == Stage::Queued => return false,
        (Work::Sending(send), Some(peer)) if send.stage == Stage::Announced => {
            peer.control(kind::AWAITED, send.space as u8, op.info.tag, [id.0]);
            hub.attend(peer);
        }
        _ => {}
    }
    true
}

pub fn on_awaited(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let [send] = fields(frame)?;
    // A stranger may not make this worker allocate whatever it announces.
    if Space::from_flags(frame.header.flags) != Space::User || peer.stranger {
        return Ok(());
    }
    let (queue, tag) = (&mut hub.unexpected[Space::User.index()], frame.header.word);
    for mut arrival in queue.extract(Match::tag(tag).from(peer.id), 1, |it| it.is_send(OpId(send)))
    {
        if let Payload::Announced(from) = &mut arrival.payload {
            (from.holds_up_scope, hub.holds_up_scope) = (true, true);
        }
        queue.push(arrival.age, tag, peer.id, arrival);
    }
    Ok(())
}

/// Starts to take in the messages that hold up their senders' scopes. They stay to be received.
pub fn relieve(peers: &mut Peers, hub: &mut Hub, allocate: Allocator) {
    if !std::mem::take(&mut hub.holds_up_scope) {
        return;
    }
    let awaited =
        |it: &Arrival| matches!(it.payload, Payload::Announced(from) if from.holds_up_scope);
    for arrival in hub.unexpected[Space::User.index()].extract(Match::any(), usize::MAX, awaited) {
        let source = arrival.info.source;
        let id = hub.ops.create(source, 0, Memory::EMPTY);
        let op = hub.ops.at(id);
        (op.allocator, op.notify) = (Some(allocate), Notify::Abandoned(None));
        receive::deliver_held(peers, hub, arrival, id);
        salvage::give_back(peers, hub, Space::User, id);
        peers.get(source).into_iter().for_each(|peer| hub.attend(peer));
    }
}
