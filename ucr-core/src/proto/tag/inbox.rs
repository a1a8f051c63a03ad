//! Bringing a worker's messages and receives together.

use ucr_transports::bulk::Descriptions;
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::arrival::{self, Arrival, MAX_ACTIVE_HEADER, Payload, Pool, Queue};
use super::filter::Match;
use super::held::Held;
use super::posted::Posted;
use super::rendezvous::{Offered, Receiver};
use super::salvage::{self, Kept};
use crate::error::{Error, Result};
use crate::proto::connection::Connection;
use crate::proto::credit::{Budget, Cost};
use crate::proto::frames::{Announce, Awaited, Eager, Failure, Handled, Withdraw};
use crate::proto::id::{OpId, PeerId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Op, Ops, Received, Stage, Watcher};
use crate::proto::settings::Settings;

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
}

/// The peer that a message has come from.
pub(in crate::proto) struct Source<'a> {
    pub conn: &'a mut Connection,
    pub receiver: &'a mut Receiver,
}

pub(in crate::proto) struct Inbox {
    posted: [Posted; Space::COUNT],
    held: [Held<Arrival>; Space::COUNT],
    /// Active messages on their way to a handler.
    active: Queue,
    pool: Pool,
    budget: Budget,
    /// The tags and senders of held messages whose senders wait at the end of a scope.
    awaited: Vec<(Match, OpId)>,
    /// The worker is being dropped, so no receive will come.
    is_closed: bool,
}

impl Inbox {
    pub fn new(settings: &Settings) -> Self {
        Self {
            posted: Default::default(),
            held: Default::default(),
            active: Queue::default(),
            pool: Pool::default(),
            budget: Budget::new(settings),
            awaited: Vec::new(),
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
        let failing: Vec<_> = self.posted.iter().flat_map(|posted| posted.naming(source)).collect();
        failing.iter().for_each(|&id| _ = self.unpost(ops, id, || error.clone()));
        !failing.is_empty()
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

    /// Takes all the messages from this source, or from any, that no receive or handler has been given.
    pub fn take_all(&mut self, source: PeerId) -> Vec<Arrival> {
        let (filter, mut taken) = (Match::any().from(source), Vec::new());
        for held in &mut self.held {
            taken.extend(std::iter::from_fn(|| held.take(filter)));
        }
        for _ in 0..self.active.len() {
            match self.active.pop_front() {
                Some(it) if !filter.accepts(0, it.info.source) => self.active.push_back(it),
                arrival => taken.extend(arrival),
            }
        }
        taken
    }

    #[inline(always)]
    pub fn active_count(&self) -> usize {
        self.active.len()
    }

    #[inline(always)]
    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Arrival> {
        self.active.pop_front()
    }

    /// Makes an active message the next again.
    pub fn put_back_active(&mut self, arrival: Arrival) {
        self.active.push_front(arrival);
    }

    /// Gives a whole message to the oldest receive that accepts it, or holds it.
    #[inline(always)]
    pub fn on_eager(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        (Eager { space, tag }, mut frame): (Eager, Frame),
        newcomer: Option<Newcomer>,
    ) -> Result<Taken, Violation> {
        if newcomer.is_some_and(|newcomer| newcomer.space != space) {
            return Ok(Taken::No);
        }
        let info = Received { tag, len: frame.remaining(), source: conn.wire.id() };
        let posted = &mut self.posted[newcomer.map_or(space, |newcomer| newcomer.space).index()];
        let taken = match (posted.take(tag, info.source), newcomer) {
            (Some(id), _) => {
                match ops.at(id).plain_room().filter(|room| info.len <= room.len()) {
                    Some(room) => {
                        // SAFETY: the room is a pending receive's.
                        unsafe { frame.take_into(room.cast(), info.len) };
                        ops.complete_plainly(id, info);
                    }
                    None => fill_otherwise(ops, id, info.copied(), frame.moved()),
                }
                if posted.in_line() == 0 { Taken::ByLastReceive } else { Taken::Yes }
            }
            (None, Some(Newcomer { filter, room, .. })) => {
                if !filter.accepts(tag, info.source) || info.len > room.len() {
                    return Ok(Taken::No);
                }
                // SAFETY: the room is the memory of a receive, by `Newcomer::new`'s contract.
                unsafe { frame.take_into(room.cast(), info.len) };
                Taken::ByNewcomer(info)
            }
            (None, None) => {
                let mut arrival = self.admit(conn, space, info, Cost::eager(info.len), info.len)?;
                frame.take_onto(&mut arrival.bytes, info.len);
                arrival.info.len -= arrival::header_len(space, tag);
                self.count_whole(conn, arrival.info.len);
                self.hold(conn, ops, arrival);
                return Ok(Taken::Yes);
            }
        };
        conn.meter.frames().received += info.len as u64;
        conn.delivery.count_taken(1);
        conn.credit.repay(&mut conn.wire, &mut self.budget, Cost::eager(info.len));
        Ok(taken)
    }

    /// Charges a message to its sender, and makes room for `room` bytes that start with its header.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        conn: &mut Connection,
        space: Space,
        info: Received,
        cost: Cost,
        room: usize,
    ) -> Result<Arrival, Violation> {
        if arrival::header_len(space, info.tag) > room.min(MAX_ACTIVE_HEADER) {
            return Err(Violation("a message has a wrong length"));
        }
        conn.credit.hold(cost)?;
        Ok(self.pool.take(space, info, cost, room))
    }

    /// Counts an eager message that has come whole. A worker that is being dropped does not take it.
    #[inline(always)]
    pub(super) fn count_whole(&self, conn: &mut Connection, len: usize) {
        conn.meter.frames().received += len as u64;
        conn.delivery.count_taken(usize::from(!self.is_closed));
    }

    /// Queues a message that no receive is waiting for.
    #[inline(always)]
    fn hold(&mut self, conn: &mut Connection, ops: &mut Ops, mut arrival: Arrival) {
        if self.is_closed {
            self.discard(conn, ops, arrival, Failure::Refused);
        } else if arrival.space == Space::Active {
            arrival.age = 0;
            self.active.push_back(arrival);
        } else {
            arrival.age = ops.next_age();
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
        match self.take_receive(arrival.space, arrival.info) {
            Some(id) => {
                arrival.age = ops.next_age();
                self.deliver(Some(from), ops, arrival, id);
            }
            None => self.hold(from.conn, ops, arrival),
        }
    }

    pub fn on_announce(
        &mut self,
        from: Source,
        ops: &mut Ops,
        announce: Announce,
        mut frame: Frame,
    ) -> Handled {
        let (Announce { tag, send, len, space, helps }, room) = (announce, frame.remaining());
        if len > isize::MAX as usize
            || room > arrival::header_len(space, tag) + Descriptions::MOST_BYTES
        {
            return Err(Violation("a message has a wrong length"));
        }
        let info = Received { tag, len, source: from.conn.wire.id() };
        let mut arrival = self.admit(from.conn, space, info, Cost::announcement(room), room)?;
        frame.take_onto(&mut arrival.bytes, room);
        arrival.payload = Payload::Announced { send, helps };
        self.accept(from, ops, arrival);
        Ok(())
    }

    pub fn on_withdraw(&mut self, conn: &mut Connection, ops: &mut Ops, frame: Withdraw) {
        let filter = Match::tag(frame.tag).from(conn.wire.id());
        let held = &mut self.held[frame.space.index()];
        if let Some(arrival) = held.take_chosen(filter, |it| it.is_send(frame.send)) {
            self.discard(conn, ops, arrival, Failure::Withdrawn);
        }
    }

    /// Notes a message whose sender waits for it at the end of a scope.
    pub fn on_awaited(&mut self, conn: &Connection, Awaited { tag, send, space }: Awaited) {
        // A stranger may not make this worker allocate whatever it announces.
        if space != Space::User || conn.identity.is_stranger {
            return;
        }
        let held = &mut self.held[space.index()];
        if self.awaited.len() == self.awaited.capacity() {
            self.awaited.sort_unstable_by_key(|&(filter, send)| (filter, send.0));
            self.awaited.dedup();
            self.awaited.retain(|&(filter, send)| held.has_chosen(filter, |it| it.is_send(send)));
            self.awaited.reserve(self.awaited.len());
        }
        self.awaited.push((Match::tag(tag).from(conn.wire.id()), send));
    }

    /// Takes the next such message out of matching.
    pub fn take_awaited(&mut self) -> Option<Arrival> {
        let held = &mut self.held[Space::User.index()];
        let mut awaited = std::iter::from_fn(|| self.awaited.pop());
        awaited.find_map(|(filter, send)| held.take_chosen(filter, |it| it.is_send(send)))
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
            conn.wire.refuse(send, why);
        }
        discard_payload(ops, &arrival);
        self.let_go(conn, arrival);
    }

    /// Starts to move a message into a receive's memory. Only one that was given back can have
    /// outlasted all knowledge of its sender.
    pub fn deliver(&mut self, from: Option<Source>, ops: &mut Ops, arrival: Arrival, id: OpId) {
        if !ops.match_with(id, arrival.received(), arrival.age) {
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
        match arrival.payload {
            Payload::Announced { .. }
                if conn.wire.fault().is_some() || conn.wire.has_finished_sending() =>
            {
                let (cause, Received { tag, len, .. }) = (conn.wire.refusal(), ops.at(id).info());
                let text = format!("a message of {len} bytes with tag {tag} is lost: {cause}");
                ops.complete(id, Some(Error::new(cause.kind(), text)));
            }
            Payload::Announced { send, helps } => {
                let offered =
                    Offered { send, descriptions: Descriptions::from_bytes(bytes), helps };
                receiver.accept(&mut conn.wire, ops.at(id), Some(offered));
            }
            _ => {
                store(ops.at(id), bytes);
                ops.complete_receive(id);
            }
        }
        self.let_go(conn, arrival);
    }

    /// Gives back the message of a receive, if it has one. The receive still has to end and be released.
    pub fn give_back(&mut self, mut from: Option<Source>, ops: &mut Ops, space: Space, id: OpId) {
        let op = ops.at(id);
        let (info, age) = (op.info(), op.take_age());
        let keeper = match op.stage() {
            _ if age == 0 => return,
            _ if op.is_done() => {
                let message = salvage::keep(op, op.error().cloned());
                return self.put_back(from, ops, (space, info, age), message);
            }
            Stage::Inheriting { keeper } => {
                ops.at(keeper).set_stage(Stage::Keeping { heir: None });
                ops.complete(id, Some(ops::cancelled()));
                Some(keeper)
            }
            _ => from.as_mut().and_then(|from| from.receiver.salvage(&from.conn.wire, ops, id)),
        };
        if let Some(keeper) = keeper {
            self.requeue(from, ops, (space, info, age), keeper);
        }
    }

    /// Returns a message whose transfer has ended to the place of this space, description and age.
    pub fn put_back(
        &mut self,
        from: Option<Source>,
        ops: &mut Ops,
        place: (Space, Received, u64),
        message: Result<Kept>,
    ) {
        let keeper = salvage::create_keeper(ops);
        salvage::settle(ops, keeper, message);
        self.requeue(from, ops, place, keeper);
    }

    fn requeue(
        &mut self,
        mut from: Option<Source>,
        ops: &mut Ops,
        (space, info, age): (Space, Received, u64),
        keeper: OpId,
    ) {
        // It costs no credit a second time, but keeps its sender known.
        from.iter_mut().for_each(|from| _ = from.conn.credit.hold(Cost::default()));
        let mut arrival = self.pool.take(space, info, Cost::default(), 0);
        (arrival.age, arrival.payload) = (age, Payload::Salvaged { keeper });
        match self.take_receive(space, info) {
            Some(heir) => self.deliver(from, ops, arrival, heir),
            None => self.held[space.index()].push(age, info.tag, info.source, arrival),
        }
    }
}

/// Lets go of what keeps the payload of a message that was given back.
pub(in crate::proto) fn discard_payload(ops: &mut Ops, arrival: &Arrival) {
    if let Payload::Salvaged { keeper } = arrival.payload {
        ops.watch(keeper, Watcher::Nobody);
    }
}

/// Gives a whole message to a receive that allocates, scatters or is too short.
#[inline(never)]
fn fill_otherwise(ops: &mut Ops, id: OpId, info: Received, mut frame: Frame) {
    let age = ops.next_age();
    if !ops.match_with(id, info, age) {
        return;
    } else if info.len <= ops.at(id).memory().len() {
        ops.at(id).memory().store(0, frame);
    } else {
        store(ops.at(id), &frame.take_vec());
    }
    ops.complete_receive(id);
}

/// Copies a whole message to a receive. One that does not fit is kept, in case it is given back.
fn store(op: &mut Op, payload: &[u8]) {
    op.memory().store_bytes(payload);
    if payload.len() > op.memory().len() {
        *op.product() = Some(Box::new(Kept::from(payload.to_vec())));
    }
}
