//! Sending, receiving and giving back, and the promises about each message.

use super::buffer::{BLANK, Buffer, Shape, payload};
use super::world::{At, Kind, LONGEST_BYTES, Message, Receive, World, note};
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::Space;
use crate::proto::memory::Memory;
use crate::proto::ops::{Allocator, Product, Received, Stage, Started};
use crate::proto::tag::arrival::{ActiveTag, Arrival};
use crate::proto::tag::filter::Match;
use crate::proto::tag::inbox::Newcomer;
use crate::proto::tag::salvage::Items;
use crate::proto::tag::send::Envelope;

const TAGS: u64 = 4;
/// Room for any message, even one that was lengthened to tell it from another.
const AMPLE_BYTES: usize = LONGEST_BYTES + 200;

fn allocate(len: usize) -> Result<(Product, Memory)> {
    let mut bytes = vec![BLANK; len];
    // SAFETY: the operation keeps the vector beside the memory.
    let memory = unsafe { Memory::new(bytes.as_mut_ptr(), len) };
    Ok((Box::new(Items(bytes)), memory))
}

impl World {
    fn draw_len(&mut self) -> usize {
        let most = self.lengths[self.rng.usize(..self.lengths.len())];
        self.rng.usize(..most)
    }

    fn draw_shape(&mut self) -> Shape {
        let runs = self.pick(&[2, 3, 20]);
        self.pick(&[
            Shape::Whole,
            Shape::Whole,
            Shape::Whole,
            Shape::Scattered(runs),
            Shape::Packed,
        ])
    }

    fn find_message(&self, tag: u64, len: usize) -> Option<usize> {
        let is_it = |message: &Message| (message.tag, message.len) == (tag, len);
        self.operations.iter().position(|it| it.message().is_some_and(is_it))
    }

    pub fn send(&mut self, at: At, is_notification: bool) {
        let (index, tag, len) = (self.operations.len(), self.rng.u64(..TAGS), self.draw_len());
        let len = (len..).find(|&len| self.find_message(tag, len).is_none()).unwrap();
        let mode = self.modes[self.rng.usize(..self.modes.len())];
        let header_len = (self.rng.u8(..8) == 0).then(|| self.pick(&[0, 9, 1024]));
        let header = payload(index + 1, header_len.unwrap_or(0));
        let active = ActiveTag { handler: tag as u16, header_len: header.len() as u16 };
        let envelope = match header_len {
            Some(_) => Envelope { space: Space::Active, tag: active.encode(), header, mode },
            None => Envelope { space: Space::User, tag, header, mode },
        };
        let message = Message {
            tag,
            len,
            mode,
            header_len,
            is_notification,
            is_snatched: false,
            is_promised: false,
            has_matched: false,
            has_timed_out: false,
            taker: None,
            is_discarded: false,
            is_awaited: false,
            may_be_taken_in: false,
            given_back: None,
            kept: len,
        };
        let (buffer, tries) =
            (Buffer::new(payload(index, len), self.draw_shape()), self.rng.bool());
        let memory = buffer.lend();
        self.start(at, Kind::Send(message), Some(buffer), |node, id| {
            if is_notification {
                return node.notify(id, &envelope, memory);
            } else if tries && node.try_send(id, &envelope, payload(index, len))? {
                return Ok(Started::DONE);
            }
            node.send(id, &envelope, memory)
        });
    }

    /// Has the end of a scope wait for a send. As a scope does, it tells the receiver once.
    pub fn tell_awaited(&mut self, index: usize) {
        let it = &self.operations[index];
        if let (Some(id), worker, false) = (it.id, it.worker, self.message(index).is_awaited) {
            self.message(index).is_awaited = self.node(worker).tell_awaited(id);
        }
    }

    /// Has a worker take in the messages that scopes wait for.
    pub fn relieve(&mut self, worker: usize) {
        for it in &mut self.operations {
            if let Kind::Send(message) = &mut it.kind {
                message.may_be_taken_in |= message.is_awaited;
            }
        }
        self.node(worker).relieve_scopes(allocate);
    }

    /// Posts a receive of any kind, for messages from `at` or from all.
    pub fn receive(&mut self, worker: usize, at: Option<At>) {
        let (tag, mask) = (self.rng.u64(..TAGS), self.pick(&[0, 0, 1, 2, u64::MAX]));
        let filter = Match::masked(tag, mask);
        let filter = at.map_or(filter, |at| filter.from(self.end(at).id.unwrap()));
        let (allocates, has_deadline) = (self.rng.u8(..6) == 0, self.rng.u8(..5) == 0);
        let receive = Receive { filter, has_deadline, message: None, is_abandoned: false };
        let buffer = (!allocates).then(|| self.draw_room());
        let memory = buffer.as_ref().map_or(Memory::EMPTY, Buffer::lend);
        let lane = self.rng.choice(self.ends_of(worker)).filter(|_| !allocates);
        let node = self.node(worker);
        let is_first = node.peek(Space::User, filter).is_none();
        let newcomer = Newcomer::new(Space::User, filter, &memory).filter(|_| is_first);
        let read = lane
            .zip(newcomer)
            .and_then(|((_, id), newcomer)| node.read_for(id, newcomer, |_| true));
        let started = match read {
            Some(info) => Started::Done(info, node.ops().next_age()),
            None if allocates || has_deadline => {
                let (wanted, allocator) =
                    ((Space::User, filter), allocates.then_some(allocate as Allocator));
                Started::Pending(node.post_with(0, wanted, memory, allocator, has_deadline))
            }
            None => Started::Pending(node.post(0, Space::User, filter, memory)),
        };
        let index = self.record((worker, at), Kind::Receive(receive), buffer, Ok(started));
        if let Some(info) = read {
            note!(self, "  #{index} is served as a newcomer");
            self.note_matches();
            self.note_match(index, info);
        }
    }

    fn draw_room(&mut self) -> Buffer {
        let len = if self.rng.u8(..4) == 0 { self.draw_len() } else { AMPLE_BYTES };
        Buffer::new(&vec![BLANK; len], self.draw_shape())
    }

    /// Takes the next active message, or else the oldest held one, out of matching.
    pub fn take(&mut self, worker: usize) -> Option<Arrival> {
        let node = self.node(worker);
        node.next_active().or_else(|| node.take(Space::User, Match::any()))
    }

    /// Receives such a message, or drops it.
    pub fn claim(&mut self, worker: usize, arrival: Arrival, discards: bool) {
        let info = arrival.received();
        let send = self.find_message(info.tag, info.len).expect("a message was never sent");
        let header_len = self.message(send).header_len.unwrap_or(0);
        assert!(arrival.parts().0 == payload(send + 1, header_len), "#{send} has a wrong header");
        let filter = Match::tag(info.tag).from(info.source);
        let receive =
            Receive { filter, has_deadline: false, message: None, is_abandoned: discards };
        let buffer = (!discards).then(|| self.draw_room());
        let started = match &buffer {
            Some(it) => Started::Pending(self.node(worker).receive_taken(arrival, it.lend())),
            None => {
                self.node(worker).discard(arrival);
                Started::DONE
            }
        };
        let index = self.record((worker, None), Kind::Receive(receive), buffer, Ok(started));
        self.note_match(index, info);
        self.message(send).is_discarded = discards;
    }

    /// Drops the request of a receive, or lets its deadline pass.
    pub fn abandon(&mut self, index: usize) {
        let it = &self.operations[index];
        let (Kind::Receive(receive), Some(id)) = (it.kind.clone(), it.id) else { return };
        let is_active = receive.message.is_some_and(|it| self.message(it).header_len.is_some());
        let it = &mut self.operations[index];
        let (worker, room) = (it.worker, it.buffer.as_ref().map_or(usize::MAX, Buffer::len));
        // No call gives back an active message, or one that a `Pack` has consumed.
        let is_final = is_active || it.buffer.as_ref().is_some_and(|it| it.shape == Shape::Packed);
        let Some(send) = receive.message.filter(|_| !is_final && !receive.is_abandoned) else {
            return self.cancel(index);
        };
        note!(self, "  #{index} gives #{send} back");
        self.receive_mut(index).is_abandoned = true;
        let (next, is_pending) = (self.operations.len(), self.operations[index].outcome.is_none());
        let message = self.message(send);
        (message.taker, message.given_back) = (None, Some(next));
        message.kept = message.kept.min(room);
        if receive.has_deadline && is_pending {
            let error = Error::new(ErrorKind::TimedOut, "the deadline has passed");
            let error = self.node(worker).time_out(Space::User, id, error);
            note!(self, "  #{index} times out: {}", error.expect("a receive overstays"));
            self.message(send).has_timed_out = true;
            let it = &mut self.operations[index];
            (it.id, it.outcome) = (None, Some(Err(ErrorKind::TimedOut)));
            it.buffer.iter().for_each(Buffer::reuse);
        } else {
            self.node(worker).give_back(Space::User, id);
        }
    }

    fn receive_mut(&mut self, index: usize) -> &mut Receive {
        let Kind::Receive(receive) = &mut self.operations[index].kind else { unreachable!() };
        receive
    }

    /// Records the messages that receives have matched since the last look.
    pub fn note_matches(&mut self) {
        for index in 0..self.operations.len() {
            let it = &self.operations[index];
            if let (Kind::Receive(Receive { message: None, .. }), Some(id)) = (&it.kind, it.id) {
                let op = self.node(it.worker).ops().at(id);
                if let (1.., info) = (op.age(), op.info()) {
                    self.note_match(index, info);
                }
            }
        }
    }

    fn note_match(&mut self, index: usize, info: Received) {
        let send = self.find_message(info.tag, info.len).expect("a message was never sent");
        note!(self, "  #{index} matches #{send}");
        let (at, worker) = (self.operations[send].at.unwrap(), self.operations[index].worker);
        let end = self.end(at.other());
        assert!((end.worker, end.id) == (worker, Some(info.source)), "#{send} has gone astray");
        let receive = self.receive_mut(index);
        assert!(receive.filter.accepts(info.tag, info.source), "#{index} did not ask for #{send}");
        receive.message = Some(send);
        let message = self.message(send);
        assert!(message.taker.replace(index).is_none(), "#{send} is received twice");
        message.has_matched = true;
        let (is_notification, is_active) = (message.is_notification, message.header_len.is_some());
        for (earlier, _) in self.before(send, at).filter(|_| is_notification) {
            let has_landed = self.has_landed(earlier) || self.is_reported(earlier, at);
            assert!(has_landed, "the notification #{send} has overtaken #{earlier}");
        }
        for older in (0..index).filter(|_| !is_active) {
            let it = &self.operations[older];
            if let (Kind::Receive(receive), Some(id)) = (&it.kind, it.id)
                && it.worker == worker
                && receive.filter.accepts(info.tag, info.source)
            {
                let waits = matches!(self.node(worker).ops().at(id).stage(), Stage::Posted { .. });
                let waits = waits && self.node(worker).ops().pending(id).is_some();
                assert!(!waits, "#{index} has taken #{send} from the older receive #{older}");
            }
        }
    }

    /// Checks a receive whose program looks at the result, and finds these bytes.
    pub fn check_receive(&self, index: usize, receive: &Receive, bytes: &[u8]) {
        let (it, outcome) = (&self.operations[index], self.operations[index].outcome.unwrap());
        let Some(send) = receive.message else {
            assert!(outcome.is_err(), "#{index} is Ok without a message");
            assert!(bytes.iter().all(|&byte| byte == BLANK), "#{index} has bytes but no message");
            return;
        };
        let message = self.operations[send].message().unwrap();
        let room = it.buffer.as_ref().map_or(message.len, Buffer::len);
        let filled = match outcome {
            Ok(()) => message.len,
            Err(ErrorKind::Truncated { len }) => {
                let filled = room.min(message.kept);
                assert!(len == message.len && filled < len, "#{index} is truncated for no reason");
                filled
            }
            Err(kind) => {
                let has_left =
                    self.end(self.operations[send].at.unwrap().other()).deaf_from.is_some();
                assert!(
                    !message.is_promised || has_left,
                    "#{send} was promised, but #{index} is {kind:?}"
                );
                let is_leaked = bytes.contains(&super::buffer::REUSED);
                return assert!(!is_leaked, "#{index} holds what the peer wrote afterwards");
            }
        };
        assert!(bytes.get(..filled) == Some(payload(send, filled)), "#{index} has wrong bytes");
        let rest = bytes.get(message.len..).unwrap_or_default();
        assert!(rest == vec![BLANK; rest.len()], "#{index} is written past its message");
    }

    /// Checks every message, once the running workers have received all that they can.
    pub fn check_messages(&self) {
        for (send, it) in self.operations.iter().enumerate() {
            let (Some(message), Some(at)) = (it.message(), it.at) else { continue };
            if it.outcome == Some(Err(ErrorKind::Cancelled)) && !message.is_snatched {
                let has_arrived =
                    message.taker.is_some() || message.has_matched && !message.has_timed_out;
                assert!(!has_arrived, "#{send} was cancelled, and has arrived");
            }
            let theirs = self.end(at.other());
            if theirs.is_aborted || !self.is_running(theirs.worker) {
                continue;
            }
            let is_due =
                message.is_promised || it.is_ok() && !self.explains_end(at, ErrorKind::Closed);
            assert!(message.taker.is_some() || !is_due, "#{send} is lost");
            if let Some(taker) = message.taker {
                let outcome = self.operations[taker].outcome;
                let is_here = matches!(outcome, Some(Ok(()) | Err(ErrorKind::Truncated { .. })));
                assert!(is_here || !is_due, "#{send} was delivered, but #{taker} is {outcome:?}");
                self.check_order(send, at, taker);
            }
        }
    }

    /// Checks that no earlier message which a receive would have accepted was there for it, or is missing.
    fn check_order(&self, send: usize, at: At, taker: usize) {
        let Kind::Receive(Receive { filter, .. }) = self.operations[taker].kind else { return };
        let is_active = self.operations[send].message().unwrap().header_len.is_some();
        for (earlier, it) in self.before(send, at) {
            let Some(rival) = it.message().filter(|rival| {
                rival.header_len.is_some() == is_active
                    && (is_active || filter.accepts(rival.tag, filter.source))
                    && !rival.is_notification
                    && rival.given_back.is_none_or(|given_back| given_back <= taker)
            }) else {
                continue;
            };
            // A message that a panic has cost its payload still has to fail a receive.
            let is_due = it.is_ok() || rival.is_snatched && !it.is_cancelled && !is_active;
            let is_in_order = rival.taker.map_or(!is_due, |first| first < taker);
            assert!(is_in_order, "#{send} has overtaken #{earlier}");
        }
    }
}
