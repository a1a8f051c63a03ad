//! Bringing a worker's messages and receives together.

mod admitting;
mod announced;
mod giving_back;
mod listing;

use ucr_transports::bulk::Descriptions;
use ucr_transports::frame::Frame;
use ucr_transports::hint::unlikely;
use ucr_transports::lane::Violation;

use super::active::Active;
use super::arrival::{self, Arrival, Payload, Pool};
use super::filter::Match;
use super::held::Held;
use super::posted::Posted;
use super::rendezvous::{Offered, Receiver};
use super::salvage::{self, Kept};
use crate::error::{Error, Result};
use crate::proto::connection::{Connection, Whereabouts};
use crate::proto::credit::{Budget, Cost, Need};
use crate::proto::frames::{Eager, Failure, Fetch};
use crate::proto::id::{OpId, PeerId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Op, Ops, Received, Stage, Watcher};
use crate::proto::settings::Settings;
use crate::proto::trim::{IN_USE, Trim};

/// A receive that is being posted. It ranks after all those that wait, and needs no entry in any
/// table if its message is the next in a lane.
#[derive(Clone, Copy)]
pub struct Newcomer {
    space: Space,
    filter: Match,
    room: *mut [u8],
}

impl Newcomer {
    /// It has to be used up before its memory is.
    #[inline(always)]
    pub fn new(space: Space, filter: Match, memory: &Memory) -> Option<Self> {
        Some(Self { space, filter, room: memory.whole()? })
    }

    /// A copy for a call that is rarely made, as with [`Match::copied`].
    #[inline(always)]
    pub(in crate::proto) fn copied(&self) -> Self {
        Self { space: self.space, filter: self.filter.copied(), room: self.room }
    }
}

/// What has become of a frame.
#[derive(Clone, Copy)]
pub(in crate::proto) enum Taken {
    /// It has been dealt with.
    Yes,
    /// The same, and it was for the last receive in line. Further messages are cheaper left in a lane
    /// than held, so the application should see this one first.
    ByLastReceive,
    /// It has been copied to the newcomer.
    ByNewcomer(Received),
    /// It is for no receive, and is left in the lane until the newcomer has been posted.
    No,
    /// It may be for an older receive, and is left in the lane for a look at those.
    NotAtOnce,
}

/// The peer that a message has come from.
pub(in crate::proto) struct Source<'a> {
    pub conn: &'a mut Connection,
    pub receiver: &'a mut Receiver,
}

pub(in crate::proto) struct Inbox {
    posted: [Posted; Space::COUNT],
    held: [Held<Arrival>; Space::COUNT],
    active: Active,
    pool: Pool,
    /// Freed when memory runs out, so that there is some with which to say so.
    ballast: Vec<u8>,
    budget: Budget,
    /// The held messages whose senders wait at the end of a scope.
    awaited: Vec<(PeerId, Whereabouts)>,
    /// The source that a probe has last looked for in vain.
    probed: Option<PeerId>,
    rewinds_from: usize,
    /// The worker is being dropped, so no receive will come.
    is_closed: bool,
}

impl Inbox {
    pub fn new(settings: &Settings) -> Self {
        Self {
            posted: Default::default(),
            held: Default::default(),
            active: Active::default(),
            pool: Pool::default(),
            ballast: Vec::new(),
            budget: Budget::new(settings),
            awaited: Vec::new(),
            probed: None,
            rewinds_from: settings.rewinds_from,
            is_closed: false,
        }
    }

    #[inline(always)]
    pub fn budget(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// How many receives no message has passed over.
    #[inline(always)]
    pub fn in_line(&self, space: Space) -> usize {
        self.posted[space.index()].in_line()
    }

    /// Leaves a new receive to wait.
    #[inline(always)]
    pub fn post(&mut self, op: &mut Op, space: Space, filter: Match) {
        let serial = self.posted[space.index()].push(filter, op.id());
        op.set_stage(Stage::Posted { space, serial });
    }

    /// Takes a receive out of matching and fails it. False if it is not waiting for a message.
    pub fn unpost(&mut self, ops: &mut Ops, id: OpId, error: impl FnOnce() -> Error) -> bool {
        let Some(Stage::Posted { space, serial }) = ops.pending(id).map(|op| op.stage()) else {
            return false;
        };
        self.posted[space.index()].remove(serial, id);
        ops.complete(id, Some(error()));
        true
    }

    /// Fails the receives that name this source, and tells whether there were any.
    pub fn fail_receives(&mut self, ops: &mut Ops, source: PeerId, error: &Error) -> bool {
        let failing: Vec<_> = self.posted.iter_mut().flat_map(|it| it.naming(source)).collect();
        failing.iter().for_each(|&id| _ = self.unpost(ops, id, || error.clone()));
        !failing.is_empty()
    }

    /// Notes the source that a probe is waiting for, or forgets it.
    #[inline(always)]
    pub fn note_probe(&mut self, source: Option<PeerId>) {
        self.probed = source;
    }

    /// Whether the application is waiting for a peer, if the budget is short enough for that to matter.
    pub fn need_for(&mut self, peer: PeerId) -> Need {
        let is_ample = self.budget.is_ample();
        let mut awaits = |source| {
            self.probed == Some(source)
                || self.posted.iter_mut().any(|it| it.naming(source).next().is_some())
        };
        match () {
            () if is_ample => Need::None,
            () if awaits(peer) => Need::Named,
            () if awaits(PeerId::ANY) => Need::Possible,
            () => Need::None,
        }
    }

    /// Gives back the room that bursts have left.
    pub fn sweep(&mut self) {
        self.posted.iter_mut().for_each(|posted| posted.trim(IN_USE));
        self.held.iter_mut().for_each(|held| held.trim(IN_USE));
        self.active.trim(IN_USE);
        self.awaited.trim(IN_USE);
        self.pool.sweep();
        self.budget.sweep();
    }

    /// The oldest held message that `filter` accepts.
    #[inline(always)]
    pub fn peek(&mut self, space: Space, filter: Match) -> Option<Received> {
        self.held[space.index()].peek(filter).map(|arrival| arrival.info)
    }

    /// Takes that message out of matching.
    #[inline(always)]
    pub fn take(&mut self, space: Space, filter: Match) -> Option<Arrival> {
        self.held[space.index()].take(filter)
    }

    /// The same if its payload is here, and has at most `room` bytes.
    #[inline(always)]
    pub fn take_whole(&mut self, space: Space, filter: Match, room: usize) -> Option<Arrival> {
        let held = &mut self.held[space.index()];
        held.peek(filter)?.parts().1.filter(|payload| payload.len() <= room)?;
        held.take(filter)
    }

    /// Takes all the messages from this source, or from any, that no receive or handler has been given.
    pub fn take_all(&mut self, source: PeerId) -> Vec<Arrival> {
        let (filter, mut taken) = (Match::any().from(source), Vec::new());
        for held in self.held.iter_mut().chain([self.active.all()]) {
            taken.extend(std::iter::from_fn(|| held.take(filter)));
        }
        taken
    }

    #[inline(always)]
    pub fn active_count(&self) -> usize {
        self.active.count()
    }

    #[inline(always)]
    pub fn has_active(&self) -> bool {
        self.active.has_next()
    }

    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Arrival> {
        self.active.next()
    }

    pub fn park_active(&mut self, arrival: Arrival) {
        self.active.park(arrival);
    }

    pub fn resume_active(&mut self, id: u16) {
        self.active.resume(id);
    }

    /// Gives a whole message to the oldest receive that accepts it, or holds it. With `AT_ONCE` it
    /// gives it to none but the newcomer.
    #[inline(always)]
    pub fn on_eager<const AT_ONCE: bool>(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        (Eager { space, tag }, mut frame): (Eager, Frame),
        newcomer: Option<Newcomer>,
    ) -> Result<Taken, Violation> {
        if unlikely(newcomer.is_some_and(|newcomer| newcomer.space != space)) {
            return Ok(Taken::No);
        }
        let info = Received { tag, len: frame.remaining(), source: conn.wire.id() };
        let posted = &mut self.posted[newcomer.map_or(space, |newcomer| newcomer.space).index()];
        if AT_ONCE && posted.may_accept(tag, info.source) {
            return Ok(Taken::NotAtOnce);
        }
        let older = if AT_ONCE { None } else { posted.take(tag, info.source) };
        let taken = match (older, newcomer) {
            (Some(id), _) => {
                fill(ops, id, info, frame);
                if posted.in_line() == 0 { Taken::ByLastReceive } else { Taken::Yes }
            }
            (None, Some(Newcomer { filter, room, .. })) => {
                if unlikely(!filter.accepts(tag, info.source) || info.len > room.len()) {
                    return Ok(Taken::No);
                }
                // SAFETY: the room is the memory of a receive, by `Newcomer::new`'s contract.
                unsafe { frame.take_into(room.cast(), info.len) };
                Taken::ByNewcomer(info)
            }
            (None, None) => {
                // A header that is longer than its frame is not admitted.
                let (whole, len) =
                    (info.len, info.len.wrapping_sub(arrival::header_len(space, tag)));
                let info = Received { tag, len, source: info.source };
                let mut arrival = self.admit(conn, space, info, Cost::eager(whole), whole)?;
                frame.take_onto(&mut arrival.bytes, whole);
                self.count_whole(conn, len);
                arrival.age = ops.next_age();
                conn.newest_whole = arrival.age;
                self.hold(conn, ops, arrival);
                return Ok(Taken::Yes);
            }
        };
        conn.meter.frames().received += info.len as u64;
        conn.delivery.count_taken(1);
        conn.credit.repay(&mut conn.wire, &mut self.budget, Cost::eager(info.len));
        Ok(taken)
    }

    /// Counts an eager message that has come whole. A worker that is being dropped does not take it.
    #[inline(always)]
    pub(super) fn count_whole(&self, conn: &mut Connection, len: usize) {
        conn.meter.frames().received += len as u64;
        conn.delivery.count_taken(usize::from(!self.is_closed));
    }

    /// Queues a message that no receive is waiting for.
    #[inline(always)]
    fn hold(&mut self, conn: &mut Connection, ops: &mut Ops, arrival: Arrival) {
        if self.is_closed {
            self.discard(conn, ops, arrival, Failure::Refused);
        } else if arrival.space == Space::Active {
            self.active.push(arrival);
        } else {
            let Received { tag, source, .. } = arrival.info;
            self.held[arrival.space.index()].push(arrival.age, tag, source, arrival);
        }
    }

    /// Removes the oldest receive that accepts this message.
    #[inline]
    pub(super) fn take_receive(&mut self, space: Space, info: Received) -> Option<OpId> {
        self.posted[space.index()].take(info.tag, info.source)
    }

    /// Gives a message that has just come to a receive, a handler or the queue.
    pub(super) fn accept(&mut self, from: Source, ops: &mut Ops, mut arrival: Arrival) {
        arrival.age = ops.next_age();
        self.place(Some(from), ops, arrival);
    }

    /// The same for any message, at the place of its age.
    #[inline(always)]
    pub fn place(&mut self, mut from: Option<Source>, ops: &mut Ops, arrival: Arrival) {
        if let Some(id) = self.take_receive(arrival.space, arrival.info) {
            return self.deliver(from, ops, arrival, id);
        }
        let (space, age, tag) = (arrival.space, arrival.age, arrival.info.tag);
        match (arrival.payload, from.as_mut().map(|from| &mut *from.conn)) {
            (Payload::Announced { send, .. }, Some(conn)) => {
                conn.announced.insert(send.0, Whereabouts { space, age, tag });
            }
            (_, Some(conn)) => conn.newest_whole = conn.newest_whole.max(age),
            (_, None) => {}
        }
        match from {
            Some(from) => self.hold(from.conn, ops, arrival),
            None => self.held[space.index()].push(age, tag, arrival.info.source, arrival),
        }
    }

    /// Returns a message's credit and its buffer.
    #[inline(always)]
    pub fn let_go(&mut self, conn: &mut Connection, arrival: Arrival) {
        conn.credit.let_go(&mut conn.wire, &mut self.budget, arrival.cost);
        self.pool.give(arrival);
    }

    /// Drops a message, and tells a sender that still waits.
    #[inline(never)]
    pub fn discard(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        arrival: Arrival,
        why: Failure,
    ) {
        if let Payload::Announced { send, .. } = arrival.payload {
            conn.announced.remove(&send.0);
            conn.wire.refuse(send, why);
        }
        discard_payload(ops, &arrival);
        self.let_go(conn, arrival);
    }

    /// Starts to move a message into a receive's memory. Only one that was given back can have
    /// outlasted all knowledge of its sender.
    pub fn deliver(&mut self, from: Option<Source>, ops: &mut Ops, arrival: Arrival, id: OpId) {
        // An active message cannot be given back.
        let age = if arrival.space == Space::Active { 0 } else { arrival.age };
        if !ops.match_with(id, arrival.received(), age) {
            return match from {
                Some(from) => self.discard(from.conn, ops, arrival, Failure::Refused),
                None => discard_payload(ops, &arrival),
            };
        }
        let (_, bytes) = arrival.split();
        let Source { conn, receiver } = match (arrival.payload, from) {
            (Payload::Salvaged { keeper }, from) => {
                salvage::inherit(ops, id, keeper);
                return from
                    .into_iter()
                    .zip([arrival])
                    .for_each(|(from, it)| self.let_go(from.conn, it));
            }
            (_, Some(from)) => from,
            (_, None) => return ops.complete(id, Some(ops::forgotten())),
        };
        if let (Payload::Announced { send, .. }, false) =
            (arrival.payload, conn.announced.is_empty())
        {
            conn.announced.remove(&send.0);
        }
        match arrival.payload {
            Payload::Announced { .. }
                if conn.wire.fault().is_some() || conn.wire.has_finished_sending() =>
            {
                let (cause, Received { tag, len, .. }) = (conn.wire.refusal(), ops.at(id).info());
                let text = format!("a message of {len} bytes with tag {tag} is lost: {cause}");
                ops.complete(id, Some(cause.reworded(text)));
            }
            Payload::Announced { send, is_carried: true, .. } => {
                conn.wire.request(Fetch::nothing(send, id));
                conn.meter.frames().received += bytes.len() as u64;
                store(ops.at(id), bytes);
                ops.complete_receive(id);
            }
            Payload::Announced { send, helps, wasted, .. } => {
                let descriptions = Descriptions::from_bytes(bytes);
                let op = ops.at(id);
                let len = op.info().len.min(op.memory().len());
                let is_tentative = op.has_deadline() && len >= self.rewinds_from;
                let offered = Offered { send, descriptions, helps, wasted, is_tentative };
                receiver.accept(&mut conn.wire, ops.at(id), Some(offered));
            }
            _ => {
                store(ops.at(id), bytes);
                ops.complete_receive(id);
            }
        }
        self.let_go(conn, arrival);
    }
}

/// Lets go of what keeps the payload of a message that was given back.
pub(in crate::proto) fn discard_payload(ops: &mut Ops, arrival: &Arrival) {
    if let Payload::Salvaged { keeper } = arrival.payload {
        ops.watch(keeper, Watcher::Nobody);
    }
}

/// Gives a whole message to a receive. False if that has found no memory for it.
#[inline(always)]
fn fill(ops: &mut Ops, id: OpId, info: Received, mut frame: Frame) -> bool {
    let Some(room) = ops.at(id).plain_room().filter(|room| info.len <= room.len()) else {
        return fill_otherwise(ops, id, info.copied(), frame.moved());
    };
    // SAFETY: the room is a pending receive's.
    unsafe { frame.take_into(room.cast(), info.len) };
    ops.complete_plainly(id, info);
    true
}

/// The same for a receive that allocates, scatters or is too short.
#[inline(never)]
fn fill_otherwise(ops: &mut Ops, id: OpId, info: Received, mut frame: Frame) -> bool {
    let age = ops.next_age();
    if !ops.match_with(id, info, age) {
        return false;
    } else if info.len <= ops.at(id).memory().len() {
        ops.at(id).memory().store(0, frame);
    } else {
        store(ops.at(id), &frame.take_vec());
    }
    ops.complete_receive(id);
    true
}

/// Copies a whole message to a receive. One that does not fit is kept, in case it is given back.
fn store(op: &mut Op, payload: &[u8]) {
    op.memory().store_bytes(payload);
    if payload.len() > op.memory().len() {
        let whole = Kept::with_room(payload.len(), |bytes| bytes.extend_from_slice(payload));
        *op.product() = whole.map(|whole| Box::new(whole) as _);
    }
}
