//! The sender's side of a message.
//!
//! A message is *eager* if it is small and credit allows: it leaves at once, in one frame or several.
//! Any other is announced. Its receiver then copies it, perhaps with the sender's help, or asks for it
//! in frames.

mod announcing;
mod cancelling;
mod helping;
mod streaming;

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;
use ucr_transports::bulk::{Descriptions, Exposure};
use ucr_transports::frame::Sent;

use self::announcing::announce;
use crate::config::Thresholds;
use crate::error::{Error, ErrorKind};
use crate::proto::connection::Connection;
use crate::proto::credit::{Afford, Cost};
use crate::proto::frames::{Begin, Data, Eager, Invite};
use crate::proto::id::{OpId, Space};
use crate::proto::memory::{Memory, Unavailable};
use crate::proto::ops::{Op, Ops, Stage};
use crate::proto::trim::{Trim, UNTIL_SWEEP};
use crate::proto::wire::{Phase, Wire};

/// Other peers get their turn after this many frames of payloads.
const FRAMES_PER_TURN: usize = 16;
/// This many messages that leave whole count as one such frame.
const MESSAGES_PER_FRAME: usize = 8;

/// When a send may complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SendMode {
    /// A small message leaves at once, and a large one waits for its receive.
    #[default]
    Standard,
    /// It leaves at once whatever its size, if the receiver has room to hold it.
    Buffered,
    /// It waits for its receive whatever its size.
    Synchronous,
}

/// All about a send but its payload.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub space: Space,
    pub tag: u64,
    /// An active message's.
    pub header: &'a [u8],
    pub mode: SendMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Nothing of it has left.
    Queued,
    /// The same, and its payload is gone. It is announced all the same, so that a receive fails.
    Lost,
    /// It is eager, and this many of its bytes have left.
    Spanning(usize),
    /// The receiver knows of it, and may be reading its memory.
    Announced,
    /// The same, and this side copies too, for that receive.
    Helping(OpId),
    /// Its payload is leaving in frames, for that receive.
    Streaming(OpId),
    /// The lane has a copy of its last bytes.
    Buffered,
}

/// A send that did not leave at once.
struct Outbound {
    op: OpId,
    space: Space,
    mode: SendMode,
    header: Vec<u8>,
    /// Its place among the peer's operations, for flushes.
    serial: u64,
    step: Step,
    /// The application has asked for it to be cancelled.
    is_cancelled: bool,
    /// The end of a scope waits for it, and has said so.
    is_awaited: bool,
    /// How the bulk methods describe it, once they have been asked, and what that needs kept.
    described: Option<Box<(Descriptions, SmallVec<[Exposure; 1]>)>>,
    /// The bytes that this side has written into the receiver's memory.
    written: usize,
    /// It has told the receiver that `Copied` will end it.
    accepts_copied: bool,
}

impl Outbound {
    /// Counts the bytes that the receiver has `read` by the method with this id, and those written.
    fn count_copies(&self, conn: &mut Connection, method: u8, read: usize) {
        let (reader, helper) = (conn.methods.named(method), conn.methods.helper());
        reader.inspect(|method| method.count(&mut conn.meter, true, read));
        helper.inspect(|method| method.count(&mut conn.meter, true, self.written));
    }
}

/// A range of a send that its receive has asked for in frames.
struct Stream {
    send: OpId,
    receive: OpId,
    range: Range<usize>,
    /// The send is not done after it.
    is_tentative: bool,
}

/// All the sends to one peer.
#[derive(Default)]
pub(in crate::proto) struct Sender {
    /// Sends in the order in which they must match.
    queue: VecDeque<OpId>,
    /// Standard messages shorter than this are eager.
    eager_below: usize,
    /// Those shorter than this also fit in one frame.
    whole_below: usize,
    table: Slab<Outbound>,
    streams: VecDeque<Stream>,
    /// The last receive has asked for all of its message in frames.
    expects_frames: bool,
    /// The send whose first frame the lane has staged, and that frame's length.
    staged: Option<(OpId, usize)>,
    /// Invitations to help. In each, `len` is the offset from which all is written.
    invitations: VecDeque<Invite>,
    /// Sends that complete when the lane's own buffer is empty.
    buffered: Vec<OpId>,
    /// The lane has refused a message that the application still has, and will offer again when woken.
    wants_room: bool,
}

/// The size of the next frame of a payload of which `left` bytes are still to go.
pub(in crate::proto) fn next_frame_len(wire: &Wire, left: usize) -> usize {
    // In memory the receiver starts only on a whole frame, so the last ones are kept short.
    let pipelined =
        if wire.limits().is_memory { (left / 4).max(16 << 10) & !63 } else { usize::MAX };
    left.min(wire.limits().divisible).min(pipelined)
}

#[cold]
pub fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "a send was interrupted by a panic")
}

#[inline(always)]
fn charge_eager(conn: &mut Connection, header_len: usize, len: usize) {
    conn.credit.spend(Cost::eager(header_len + len));
    conn.meter.frames().sent += len as u64;
    conn.delivery.count_sent(1);
}

impl Sender {
    /// Sets the size from which standard messages wait for their receive, and returns it.
    pub fn open(&mut self, wire: &Wire, Thresholds { intra, inter }: Thresholds) -> usize {
        let chosen = if wire.limits().is_memory { intra } else { inter };
        self.eager_below = chosen.unwrap_or(wire.limits().eager + 1);
        self.whole_below = self.eager_below.min(wire.limits().whole + 1);
        self.eager_below
    }

    pub fn eager_below(&self) -> usize {
        self.eager_below
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub fn is_helping(&self) -> bool {
        !self.invitations.is_empty()
    }

    pub fn wants_room(&mut self) -> &mut bool {
        &mut self.wants_room
    }

    #[inline(always)]
    fn is_next_in_one_frame(&self, wire: &Wire, envelope: &Envelope, len: usize) -> bool {
        wire.phase() == Phase::Open
            && self.queue.is_empty()
            && len < self.whole_below
            && envelope.mode != SendMode::Synchronous
    }

    /// The fast path: puts a small message straight into the lane's memory, or does nothing.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        conn: &mut Connection,
        envelope: &Envelope,
        payload: &[u8],
    ) -> bool {
        let Envelope { space, tag, header, .. } = *envelope;
        let is_sent = self.is_next_in_one_frame(&conn.wire, envelope, payload.len())
            && conn.credit.covers(Cost::eager(header.len() + payload.len()))
            && conn.wire.lane().send_inline(Eager { space, tag }.header(), header, payload);
        if is_sent {
            charge_eager(conn, header.len(), payload.len());
        }
        is_sent
    }

    /// Offers a small message to any lane, if it would be the next to leave.
    pub fn offer(
        &self,
        conn: &mut Connection,
        envelope: &Envelope,
        payload: &[u8],
    ) -> Option<Sent> {
        let Envelope { space, tag, header, .. } = *envelope;
        let may_leave = self.is_next_in_one_frame(&conn.wire, envelope, payload.len())
            && conn.credit.covers(Cost::eager(header.len() + payload.len()));
        may_leave.then_some(())?;
        let sent = conn.wire.offer(Eager { space, tag }.header(), header, payload)?;
        charge_eager(conn, header.len(), payload.len());
        Some(sent)
    }

    /// Hands a small message to any lane, or does nothing but ask for the credit.
    pub fn try_send(&mut self, conn: &mut Connection, envelope: &Envelope, payload: &[u8]) -> bool {
        let Envelope { space, tag, header, .. } = *envelope;
        let cost = Cost::eager(header.len() + payload.len());
        if !self.is_next_in_one_frame(&conn.wire, envelope, payload.len())
            || conn.credit.afford(&mut conn.wire, cost) != Afford::Yes
        {
            return false;
        }
        let sent = conn.wire.lane().try_send(Eager { space, tag }.header(), header, payload);
        self.wants_room = sent == Sent::Full;
        if !self.wants_room {
            charge_eager(conn, header.len(), payload.len());
        }
        conn.wire.note_work();
        !self.wants_room
    }

    /// Makes a send, which leaves once it has been [enqueued](Self::enqueue).
    pub fn create(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        envelope: &Envelope,
        memory: Memory,
    ) -> OpId {
        let op = ops.create_in(0, conn.wire.id(), envelope.tag, memory);
        let key = self.table.insert(Outbound {
            op: op.id(),
            space: envelope.space,
            mode: envelope.mode,
            header: envelope.header.to_vec(),
            serial: conn.delivery.begin(),
            step: Step::Queued,
            is_cancelled: false,
            is_awaited: false,
            described: None,
            written: 0,
            accepts_copied: false,
        });
        op.set_stage(Stage::Sending { key });
        op.id()
    }

    pub fn space_of(&self, key: usize) -> Option<Space> {
        self.table.get(key).map(|send| send.space)
    }

    pub fn enqueue(&mut self, id: OpId) {
        self.queue.push_back(id);
    }

    /// The send with this id, if it is one to this peer that has not ended.
    #[inline]
    fn find<'a>(
        &mut self,
        wire: &Wire,
        ops: &'a mut Ops,
        id: OpId,
    ) -> Option<(&mut Outbound, &'a mut Op)> {
        let op = ops.pending_for(id, wire.id())?;
        let Stage::Sending { key } = op.stage() else { return None };
        Some((self.table.get_mut(key)?, op))
    }

    /// A send's serial number, and whether the application has cancelled it.
    pub fn status(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> Option<(u64, bool)> {
        self.find(wire, ops, id).map(|(send, _)| (send.serial, send.is_cancelled))
    }

    /// Sends what can be sent, and tells whether anything was.
    #[inline]
    pub fn pump(&mut self, conn: &mut Connection, ops: &mut Ops) -> bool {
        (self.has_queued() || !self.streams.is_empty()) && self.send_frames(conn, ops)
    }

    fn send_frames(&mut self, conn: &mut Connection, ops: &mut Ops) -> bool {
        let (queued, mut frames) = (self.queue.len(), 0);
        while let Some(&id) = self.queue.front()
            && frames + (queued - self.queue.len()) / MESSAGES_PER_FRAME < FRAMES_PER_TURN
            && let Some(has_left) = self.leave(conn, ops, id)
        {
            match has_left {
                true => _ = self.queue.pop_front(),
                false => frames += 1,
            }
        }
        while frames < FRAMES_PER_TURN && self.stream(conn, ops).is_some() {
            frames += 1;
        }
        if queued > 1 {
            self.queue.trim(UNTIL_SWEEP);
        }
        self.queue.len() < queued || frames > 0
    }

    /// Sends the next frame of the oldest queued send, and tells whether that was its last. `None` if
    /// it has to wait.
    fn leave(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> Option<bool> {
        let eager_below = self.eager_below;
        let Some((send, op)) = self.find(&conn.wire, ops, id) else {
            // A send that has ended keeps its place until its `Cut` has left. The fast paths look
            // only at the queue, and their message would otherwise pass for this one.
            return (!conn.wire.has_unsent_answers()).then_some(true);
        };
        let (space, tag, len) = (send.space, op.info().tag, op.info().len);
        let cost = Cost::eager(send.header.len().saturating_add(len).min(isize::MAX as usize));
        let is_eager = match (send.step, send.mode) {
            (Step::Spanning(offset), _) => return self.span(conn, ops, id, offset..len),
            (Step::Lost, _) | (_, SendMode::Synchronous) => false,
            (_, mode) => mode == SendMode::Buffered || len < eager_below,
        };
        match is_eager.then(|| conn.credit.afford(&mut conn.wire, cost)) {
            Some(Afford::Wait) => None,
            Some(Afford::Yes) if len <= conn.wire.limits().whole => {
                let payload = match op.memory().read(0, len, true) {
                    Ok(payload) => payload,
                    Err(why) => return self.do_without(conn, ops, id, why),
                };
                let sent = conn.wire.offer(Eager { space, tag }.header(), &send.header, payload)?;
                charge_eager(conn, send.header.len(), len);
                self.on_left(conn, ops, id, sent);
                Some(true)
            }
            Some(Afford::Yes) => {
                conn.wire.offer_frame(Begin { tag, len, space }, &send.header)?;
                conn.credit.spend(cost);
                send.step = Step::Spanning(0);
                Some(false)
            }
            Some(Afford::No) | None => {
                announce(conn, send, op)?;
                if std::mem::replace(&mut send.step, Step::Announced) == Step::Lost {
                    self.finish(conn, ops, id, Some(interrupted()));
                } else if self.expects_frames && self.table.len() == 1 {
                    self.stage(&mut conn.wire, op);
                }
                Some(true)
            }
        }
    }

    fn span(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        left: Range<usize>,
    ) -> Option<bool> {
        let (send, op) = self.find(&conn.wire, ops, id)?;
        let bytes =
            match op.memory().read(left.start, next_frame_len(&conn.wire, left.len()), false) {
                Ok(bytes) => bytes,
                Err(why) => return self.do_without(conn, ops, id, why),
            };
        let sent = conn.wire.offer(Data::Unasked.header(), &[], bytes)?;
        conn.meter.frames().sent += bytes.len() as u64;
        send.step = Step::Spanning(left.start + bytes.len());
        let is_last = bytes.len() == left.len();
        if is_last {
            conn.delivery.count_sent(1);
            self.on_left(conn, ops, id, sent);
        }
        Some(is_last)
    }

    /// Deals with a send whose bytes cannot be had. `None` if it has to wait.
    #[cold]
    fn do_without(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        why: Unavailable,
    ) -> Option<bool> {
        let (send, _) = self.find(&conn.wire, ops, id)?;
        match (why, send.step) {
            (Unavailable::Later, _) => {
                conn.wire.postpone();
                return None;
            }
            (Unavailable::Panicked, Step::Queued) => send.step = Step::Lost,
            (Unavailable::Panicked, _) => self.take_back(conn, ops, id, interrupted()),
        }
        Some(false)
    }

    /// The last byte of a send has been handed to the lane.
    pub fn on_left(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, sent: Sent) {
        match self.find(&conn.wire, ops, id) {
            Some((send, _)) if sent == Sent::Buffered => {
                send.step = Step::Buffered;
                self.buffered.push(id);
            }
            _ => self.finish(conn, ops, id, None),
        }
    }

    /// Ends the sends that the lane had buffered, and tells whether there were any.
    #[inline]
    pub fn on_flushed(&mut self, conn: &mut Connection, ops: &mut Ops) -> bool {
        let count = self.buffered.len();
        (0..count).for_each(|index| self.finish(conn, ops, self.buffered[index], None));
        self.buffered.clear();
        count > 0
    }

    /// Ends a send, if `id` is one to this peer that has not ended.
    pub fn finish(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, error: Option<Error>) {
        let Some(Stage::Sending { key }) = ops.pending_for(id, conn.wire.id()).map(|op| op.stage())
        else {
            return;
        };
        // This drops the exposures, before the memory is its owner's again.
        let Outbound { serial, is_cancelled, .. } = self.table.remove(key);
        self.table.trim(UNTIL_SWEEP);
        self.staged.take_if(|(send, _)| *send == id);
        conn.delivery.end(serial);
        // A flush, a close or the queue may have been waiting for it.
        if conn.delivery.is_flushing() || !conn.wire.is_open() || self.has_queued() {
            conn.wire.note_work();
        }
        // What the application has cancelled, it does not expect to arrive.
        let note =
            |error| if is_cancelled { error } else { conn.delivery.note_failure(serial, &error) };
        ops.complete(id, error.map(note));
    }
}

impl Trim for Sender {
    fn trim(&mut self, kept: usize) {
        self.table.trim(kept);
        self.queue.trim(kept);
        self.buffered.trim(kept);
    }
}
