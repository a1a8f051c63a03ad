//! The receiver's side of a large message: it picks the bulk method, copies, and falls back.
//!
//! The receiver fills its memory from the front, the sender from the back, and whatever remains
//! between them when neither can go on is asked for in frames.

mod giving_up;
mod inbound;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use slab::Slab;
use ucr_transports::bulk::{Costs, Descriptions, Direction, Ending, MOST_SHARED};
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;
use ucr_transports::sys::memcheck;

use self::giving_up::Handover;
use self::inbound::Inbound;
use super::salvage;
use super::split::{Balance, Chunks};
use super::tuner::{Route, Tuner};
use crate::allocation::Promise;
use crate::error::Error;
use crate::proto::connection::Connection;
use crate::proto::frames::{Fetch, Handled, Written};
use crate::proto::id::OpId;
use crate::proto::ops::{Op, Ops, Stage};
use crate::proto::settings::Settings;
use crate::proto::trim::{Trim, UNTIL_SWEEP};
use crate::proto::wire::Wire;

/// A turn begins no further chunk after this many bytes.
const BYTES_PER_TURN: usize = 512 << 10;
/// A receive whose runs are shorter than this on average is quicker in frames.
const LEAST_MEAN_RUN_BYTES: usize = 4 << 10;

/// Where ranks take turns on the CPUs, a shorter copy is over before its sender gets to help.
const CROWDED_SHARED_BYTES: usize = 256 << 10;

/// What the sender has said of a payload that waits with it.
pub struct Offered {
    pub send: OpId,
    pub descriptions: Descriptions,
    /// The sender can help to copy it.
    pub helps: bool,
    /// The sixteenths of it that earlier receives have spent in vain.
    pub wasted: u8,
    /// Its receive may yet give it up, so the sender has to keep it until it has arrived whole.
    pub is_tentative: bool,
}

/// All the receives whose payload is coming from one peer.
#[derive(Default)]
pub struct Receiver {
    table: Slab<Inbound>,
    /// Those that have not started.
    waiting: VecDeque<OpId>,
    /// Those with a chunk for this side to copy.
    reading: VecDeque<OpId>,
    /// Messages that have arrived for a receive that was given up.
    handovers: VecDeque<Handover>,
    started: usize,
    tuner: Tuner,
    balance: Balance,
}

impl Receiver {
    pub fn is_idle(&self) -> bool {
        self.table.is_empty() && self.handovers.is_empty()
    }

    pub fn is_reading(&self) -> bool {
        !self.reading.is_empty() || !self.handovers.is_empty()
    }

    #[inline]
    pub fn awaits_time(&self) -> bool {
        self.tuner.awaits_time()
    }

    pub fn note_time(&mut self, wire: &mut Wire, now: Duration) {
        self.tuner.note_time(now);
        if !self.waiting.is_empty() {
            wire.note_work();
        }
    }

    /// The receive with this id, if it is one from this peer that has not ended.
    #[inline]
    fn find<'a>(
        &mut self,
        wire: &Wire,
        ops: &'a mut Ops,
        id: OpId,
    ) -> Option<(&mut Inbound, &'a mut Op)> {
        let op = ops.pending_for(id, wire.id())?;
        let Stage::Receiving { key } = op.stage() else { return None };
        Some((self.table.get_mut(key)?, op))
    }

    /// Takes on a receive that has matched a message whose payload is `offered`, or is coming unasked.
    pub fn accept(&mut self, wire: &mut Wire, op: &mut Op, offered: Option<Offered>) {
        let (len, is_streaming) = (op.info().len.min(op.memory().len()), offered.is_none());
        let key = self.table.insert(Inbound::new(op.id(), len, offered));
        if op.product().is_some() {
            self.table[key].promise = Promise::of(len);
        }
        op.set_stage(Stage::Receiving { key });
        if !is_streaming {
            self.waiting.push_back(op.id());
            wire.note_work();
        }
    }

    /// Starts the receives that wait, in order, and tells whether it started any.
    #[inline]
    pub fn pump(&mut self, conn: &mut Connection, ops: &mut Ops, settings: &Settings) -> bool {
        !self.waiting.is_empty() && self.start_waiting(conn, ops, settings)
    }

    fn start_waiting(&mut self, conn: &mut Connection, ops: &mut Ops, settings: &Settings) -> bool {
        let waiting = self.waiting.len();
        while self.started < MOST_SHARED
            && let Some(&id) = self.waiting.front()
            && ops.pending(id).is_none_or(|op| self.start(conn, op, settings).is_some())
        {
            self.waiting.pop_front();
            self.advance(conn, ops, id);
        }
        self.waiting.len() < waiting
    }

    /// `None` if it has to wait for the tuner.
    fn start(&mut self, conn: &mut Connection, op: &mut Op, settings: &Settings) -> Option<()> {
        let Stage::Receiving { key } = op.stage() else { return Some(()) };
        let inbound = &mut self.table[key];
        let (offered, len) = (inbound.offered.as_ref()?, inbound.missing.end);
        // A receive with a deadline must be able to give its memory back at any time.
        let lends_memory = !op.has_deadline();
        let has_long_runs = op.memory().mean_run() >= LEAST_MEAN_RUN_BYTES.min(len).max(1);
        let suitable = |costs: &Costs| {
            has_long_runs
                && len >= costs.from_bytes.max(1)
                && (lends_memory || !costs.is_asynchronous)
        };
        let (lane, wanted) = (conn.wire.lane(), (Direction::Read, len));
        let reader = conn.methods.choose(lane, &offered.descriptions, wanted, suitable);
        let is_brief = settings.is_crowded && len < CROWDED_SHARED_BYTES;
        let is_alone = reader.is_some() && (is_brief || op.copies_alone());
        let helper = conn.methods.helper().filter(|_| !is_alone).filter(|helper| {
            let may_invite = conn.methods.shared_copy().is_some_and(|copier| copier.may_invite());
            may_invite && offered.helps && lends_memory && len >= helper.costs.from_bytes.max(1)
        });
        let target = op.memory().whole().filter(|_| helper.is_some());
        let first = reader.or(target.and(helper));
        // Frames need both sides to be running, and to have nothing else to copy.
        let may_try_frames = settings.adaptive && !settings.is_crowded && !is_alone;
        inbound.is_timed = may_try_frames && first.is_some_and(|method| method.costs.varies);
        let route = match first {
            Some(_) if inbound.is_timed => self.tuner.start(len)?,
            Some(_) => Route::Direct,
            None => Route::Frames,
        };
        (inbound.route, self.started) = (Some(route), self.started + 1);
        if route == Route::Frames {
            return Some(());
        }
        (inbound.reader, inbound.is_reading) = (reader, reader.is_some());
        let costs = reader.map(|reader| reader.costs).unwrap_or_default();
        if costs.is_asynchronous {
            inbound.read_next(conn, op, usize::MAX);
            return Some(());
        } else if let Some(target) = target.filter(|_| len >= costs.shared_from_bytes) {
            let chunks = match costs.outruns_sender {
                true => Chunks::equal(len, costs.chunks),
                false => self.balance.chunks(len, costs.chunks),
            };
            inbound.invite(conn, target, chunks, reader.is_some() && self.started == 1);
        }
        if reader.is_some() {
            self.reading.push_back(op.id());
        }
        Some(())
    }

    /// Copies the next chunks that are this side's.
    #[inline]
    pub fn read_chunks(&mut self, conn: &mut Connection, ops: &mut Ops) {
        let mut bytes = 0;
        while let Some(id) = self.reading.pop_front_if(|_| bytes < BYTES_PER_TURN) {
            bytes += self.read_chunk(conn, ops, id);
        }
        if !self.handovers.is_empty() {
            self.continue_handovers(conn, ops);
        }
    }

    /// Returns how many bytes it has copied.
    fn read_chunk(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> usize {
        let is_alone = self.started == 1;
        let Some((inbound, op)) = self.find(&conn.wire, ops, id) else { return 0 };
        let (start, len) = (inbound.missing.start, inbound.missing.end);
        let is_halved = inbound.invitation.is_some() && inbound.chunks.count(len) == 2;
        if let Some(invitation) = inbound.invitation
            && !std::mem::take(&mut inbound.holds_chunk)
            && !conn
                .methods
                .shared_copy()
                .is_some_and(|it| it.take_front(conn.wire.lane(), invitation))
        {
            inbound.close_invitation(conn);
        }
        let has_more = |it: &Inbound| it.is_reading && it.missing.start < it.own_end();
        // A chunk that has been taken is this side's, in however many transfers.
        let end = start.saturating_add(inbound.chunks.len_at(start));
        while has_more(inbound) && inbound.missing.start < end {
            inbound.read_next(conn, op, end - inbound.missing.start);
        }
        let copied = inbound.missing.start - start;
        if has_more(inbound) {
            // Past the middle, later messages come first, which gives the sender time for its half.
            let waits = inbound.reader.is_some_and(|reader| !reader.costs.outruns_sender);
            if waits && inbound.invitation.is_some() && inbound.missing.start * 2 >= op.info().len {
                self.reading.push_back(id);
            } else {
                self.reading.push_front(id);
            }
        }
        if is_alone && is_halved && start == 0 && copied > 0 {
            self.balance.learn(len, conn.wire.lane().is_readable());
        }
        self.advance(conn, ops, id);
        copied
    }

    /// A device has finished with a receive's memory.
    pub fn on_transferred(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        ending: Ending,
    ) {
        let Some((inbound, op)) = self.find(&conn.wire, ops, id) else { return };
        let Some(len) = inbound.moving.take() else { return };
        inbound.is_reading = ending == Ending::Done;
        if inbound.is_reading {
            (inbound.read, inbound.missing.start) =
                (inbound.read + len, inbound.missing.start + len);
            if !inbound.missing.is_empty() {
                inbound.read_next(conn, op, usize::MAX);
            }
        }
        self.advance(conn, ops, id);
    }

    /// Finishes a receive, or asks for the rest in frames, once neither side has more to copy.
    fn advance(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) {
        let Some((inbound, _)) = self.find(&conn.wire, ops, id) else { return };
        inbound.promise.lower_to(inbound.missing.len());
        if inbound.missing.is_empty() {
            inbound.close_invitation(conn);
        }
        let is_copying =
            inbound.invitation.is_some() || inbound.is_reading && !inbound.missing.is_empty();
        if inbound.is_exposed() {
            return inbound.report_own_part(conn);
        } else if is_copying || inbound.is_streaming {
            return;
        }
        if inbound.read > inbound.reported.unwrap_or(0) && !inbound.is_intact(conn) {
            // What was read may be rubbish. If this send is still there, frames bring it again.
            (inbound.read, inbound.missing.start) = (0, 0);
        }
        let (Range { start, end }, read) = (inbound.missing.clone(), inbound.read);
        let Some(Offered { send, is_tentative, .. }) = inbound.offered else { return };
        let method = inbound.reader.map_or(0, |reader| reader.costs.id);
        conn.wire.request(Fetch { send, receive: id, start, end, read, method, is_tentative });
        if start == end {
            return self.finish(conn, ops, id, None);
        }
        let failed = inbound.reader.or(conn.methods.helper());
        failed
            .filter(|_| inbound.route == Some(Route::Direct))
            .inspect(|it| it.count_fallback(&mut conn.meter));
        (inbound.is_streaming, inbound.is_reading) = (true, false);
    }

    pub fn on_written(&mut self, conn: &mut Connection, ops: &mut Ops, frame: Written) -> Handled {
        if let (Some(copier), 1..) = (conn.methods.shared_copy(), frame.failure) {
            copier.on_failed_write(conn.wire.lane(), frame.failure);
            conn.wire.note_work();
        }
        let id = frame.receive;
        let Some((inbound, op)) = self.find(&conn.wire, ops, id) else { return Ok(()) };
        if inbound.invitation.is_none() && !inbound.is_exposed() {
            return Ok(());
        } else if !(inbound.missing.start..=inbound.missing.end).contains(&frame.from) {
            return Err(Violation("it wrote bytes that were not its to write"));
        }
        conn.delivery.count_taken(frame.accepts_copied.into());
        memcheck::mark_initialized(op.memory().run(frame.from, inbound.missing.end - frame.from));
        inbound.written += inbound.missing.end - frame.from;
        inbound.missing.end = frame.from;
        if frame.accepts_copied && inbound.reported.is_some() && inbound.missing.is_empty() {
            self.finish(conn, ops, id, None);
            return Ok(());
        } else if frame.is_last {
            // A chunk that the sender took but failed to write is this side's again.
            let is_abandoned = inbound.is_exposed() && inbound.is_reading;
            inbound.close_invitation(conn);
            inbound.taken = frame.from;
            if is_abandoned {
                self.reading.push_back(id);
                conn.wire.note_work();
            }
        }
        self.advance(conn, ops, id);
        Ok(())
    }

    /// Where a lane may put the next bytes for a receive without a copy.
    pub fn landing(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> Option<*mut [u8]> {
        let (inbound, op) = self.find(wire, ops, id).filter(|(it, _)| it.is_streaming)?;
        Some(op.memory().run(inbound.missing.start, inbound.missing.len()))
            .filter(|it| !it.is_empty())
    }

    /// Counts `len` bytes that have been stored where [`Self::landing`] said.
    #[inline]
    pub fn on_landed(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, len: usize) {
        let Some((inbound, _)) = self.find(&conn.wire, ops, id) else { return };
        conn.meter.frames().received += len as u64;
        inbound.missing.start += len;
        inbound.promise.lower_to(inbound.missing.len());
        // An eager message is not over before its last byte, even one that has been cut off here.
        if inbound.missing.is_empty()
            && let Some(Offered { send, is_tentative, .. }) = inbound.offered
        {
            if is_tentative {
                conn.wire.request(Fetch { is_tentative, ..Fetch::nothing(send, id) });
            }
            self.finish(conn, ops, id, None);
        }
    }

    pub fn on_data(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        frame: Frame,
    ) -> Handled {
        // The news of a receive's failure can overtake its frames.
        let Some((inbound, op)) = self.find(&conn.wire, ops, id).filter(|(it, _)| it.is_streaming)
        else {
            return Ok(());
        };
        let len = frame.remaining().min(inbound.missing.len());
        if len < frame.remaining() && inbound.offered.is_some() {
            return Err(Violation("it sent more bytes than were asked for"));
        }
        op.memory().store(inbound.missing.start, frame);
        self.on_landed(conn, ops, id, len);
        Ok(())
    }

    /// Fails a receive, unless a device has its memory. Its frames will then hear of the failure.
    pub fn fail(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, error: Error) {
        if self.find(&conn.wire, ops, id).is_some_and(|(inbound, _)| inbound.moving.is_none()) {
            self.finish(conn, ops, id, Some(error));
        }
    }

    /// Fails the receives of a peer whose lane has been stopped, apart from those that it may still
    /// be writing to. Afterwards [`Self::is_idle`] tells whether there are none.
    pub fn fail_all(&mut self, conn: &mut Connection, ops: &mut Ops, error: &Error, is_gone: bool) {
        self.table.iter_mut().for_each(|(_, inbound)| inbound.close_invitation(conn));
        let is_shut_out = conn.methods.shared_copy().is_none_or(|copier| copier.shut_out(is_gone));
        let failing = self.table.iter().filter(|(_, inbound)| is_shut_out || !inbound.is_exposed());
        for id in failing.map(|(_, inbound)| inbound.op).collect::<Vec<_>>() {
            self.finish(conn, ops, id, Some(error.clone()));
        }
        (self.waiting, self.reading) = Default::default();
        while !self.handovers.is_empty() {
            self.continue_handovers(conn, ops);
        }
    }

    /// Forgets the transfer of a receive from this peer, if it has one.
    #[inline(always)]
    fn remove(&mut self, conn: &mut Connection, op: &mut Op) -> Option<Inbound> {
        let Stage::Receiving { key } = op.stage() else { return None };
        let mut inbound = self.table.remove(key);
        self.table.trim(UNTIL_SWEEP);
        inbound.close_invitation(conn);
        if inbound.route.is_some() {
            self.started -= 1;
            if inbound.is_timed {
                self.tuner.finish(op.info().len.min(op.memory().len()));
            }
        }
        // A close or the next receive may have been waiting for it.
        if !conn.wire.is_open() || !self.waiting.is_empty() {
            conn.wire.note_work();
        }
        Some(inbound)
    }

    /// Ends a receive that nothing can still write to.
    pub fn finish(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, error: Option<Error>) {
        let Some(op) = ops.pending_for(id, conn.wire.id()) else { return };
        let Some(inbound) = self.remove(conn, op) else { return };
        inbound.reader.inspect(|it| it.count(&mut conn.meter, false, inbound.read));
        conn.methods.helper().inspect(|it| it.count(&mut conn.meter, false, inbound.written));
        if error.is_some() {
            // The sender may have reused its memory while this side was copying from it.
            op.memory().wipe(inbound.touched);
        }
        match (inbound.keeper, error) {
            (None, None) => ops.complete_receive(id),
            (Some(keeper), None) => self.hand_over(conn, ops, id, keeper),
            (keeper, Some(error)) => {
                keeper.inspect(|&keeper| salvage::settle(ops, keeper, Err(error.clone())));
                ops.complete(id, Some(error));
            }
        }
    }
}

impl Trim for Receiver {
    fn trim(&mut self, kept: usize) {
        self.table.trim(kept);
        self.waiting.trim(kept);
    }
}
