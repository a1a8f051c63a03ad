//! One-sided operations at their origin: done directly where the window is in reach, else in frames.
//!
//! A read that a bulk method could not finish is done again in frames. So is a write, but only if
//! none of it can have landed.

mod answers;
mod direct;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;
use ucr_transports::bulk::Moved;
use zerocopy::IntoBytes;

use self::direct::{direction, directly, pieces};
use super::access::{Action, MAX_BLOCKS};
use super::grants::Grants;
use super::opened::Grant;
use crate::error::{Error, Result};
use crate::proto::connection::Connection;
use crate::proto::frames::{CountPuts, Get, GetRange, Put, Update};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::methods::{MethodId, Order};
use crate::proto::ops::{self, Op, Ops, Stage};
use crate::proto::tag::send::Sender;
use crate::proto::trim::{IN_USE, Trim, UNTIL_SWEEP};
use crate::proto::wire::{Phase, Wire};

/// Operations that one peer has unanswered, which bounds the answers that it must hold.
const MOST_IN_FLIGHT: usize = 256;
/// Ranges in one frame of a get: what fits the smallest frame of any lane.
const RANGES_PER_GET: usize = 64;
const STEPS_PER_TURN: usize = 64;

/// The offset and the length in the window of each nonempty block. The memory has them in this order.
pub type Ranges = [(usize, usize)];

/// An operation that could not be done on the spot.
struct Operation {
    op: OpId,
    grant: Arc<Grant>,
    action: Action,
    ranges: SmallVec<[(usize, usize); 1]>,
    serial: u64,
    /// Its first frame has left, or is about to.
    is_issued: bool,
    /// The method whose device has its memory just now, so that no frame can end it.
    device: Option<MethodId>,
    /// The method that could not do it.
    fallen_from: Option<MethodId>,
    /// The range that the next frame is for, and how much of it has been put.
    next: (usize, usize),
    /// Bytes put or got.
    moved: usize,
    /// It is a put whose link failed under it, so only its key is being checked.
    is_in_doubt: bool,
}

/// An entry of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Operation(OpId),
    /// Nothing after it starts until everything before it has taken effect.
    Fence,
    /// A send, which joins the queued messages.
    Notify(OpId),
    Flush(OpId),
}

/// Puts that have ended here without a reply. They keep the serial number of the first among them
/// unfinished, so that a flush which covers any of them waits for their count.
#[derive(Clone, Copy)]
struct Batch {
    serial: u64,
    puts: u64,
}

/// All the one-sided operations on one peer.
#[derive(Default)]
pub struct Origin {
    steps: VecDeque<Step>,
    /// How many steps were left when they were last pruned.
    pruned_len: usize,
    table: Slab<Operation>,
    in_flight: usize,
    blocks_in_flight: usize,
    /// The batch that further puts join, and those whose count has been asked for.
    open_batch: Option<Batch>,
    counted_batches: VecDeque<Batch>,
    /// The latest failure, and the serial numbers of the notifications that failures withhold: from
    /// the failed operation's to the last that was waiting then.
    failure: Option<(RangeInclusive<u64>, Error)>,
    grants: Grants,
}

#[cold]
pub fn withheld(cause: &Error) -> Error {
    const WITHHELD: &str = "the notification was not sent, since no flush has reported this: ";
    cause.reworded(format!("{WITHHELD}{}", cause.to_string().trim_start_matches(WITHHELD)))
}

impl Origin {
    pub fn grants(&mut self) -> &mut Grants {
        &mut self.grants
    }

    /// Whether every operation so far has taken effect.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.steps.is_empty() && self.in_flight == 0 && self.open_batch.is_none()
    }

    /// Does a short operation on the spot, if the window is mapped for it and nothing comes first.
    ///
    /// # Safety
    /// The `len` bytes at `offset` lie within the grant, and `local` is the operation's memory for them.
    #[inline(always)]
    pub unsafe fn access_mapped(
        &self,
        conn: &mut Connection,
        grant: &Grant,
        action: Action,
        (offset, local, len): (usize, *mut u8, usize),
    ) -> Option<Result<u64>> {
        let piece = [(offset, local, len)].into_iter();
        // SAFETY: passed on to the caller.
        self.steps.is_empty().then(|| unsafe {
            grant.access_mapped(conn, action, piece, || local.write_bytes(0, len))
        })?
    }

    /// Does an operation at once, or queues it behind the earlier ones and returns its id.
    ///
    /// `ranges` must have been checked against the grant.
    pub fn start(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        (grant, action, ranges): (&Arc<Grant>, Action, &Ranges),
        memory: Memory,
    ) -> Result<Result<u64>, OpId> {
        let tried = self.steps.is_empty().then(|| directly(conn, grant, action, ranges, &memory));
        let fallen_from = match tried {
            Some(Ok(result)) => return Ok(result),
            Some(Err(method)) => method,
            None => None,
        };
        grant.present_once(|| self.grants.reopen(&mut conn.wire, ops, grant));
        let op = ops.create_in(0, conn.wire.id(), 0, memory);
        let key = self.table.insert(Operation {
            op: op.id(),
            grant: grant.clone(),
            action,
            ranges: ranges.into(),
            serial: conn.delivery.begin(),
            is_issued: false,
            device: None,
            fallen_from,
            next: (0, 0),
            moved: 0,
            is_in_doubt: false,
        });
        op.set_stage(Stage::OneSided { key });
        self.steps.push_back(Step::Operation(op.id()));
        Err(op.id())
    }

    /// Holds later steps back until the earlier ones have taken effect, and adds the step if one is given.
    pub fn fence(&mut self, step: Option<Step>) {
        if self.steps.back().map_or(!self.is_settled(), |last| *last != Step::Fence) {
            self.steps.push_back(Step::Fence);
        }
        self.steps.extend(step);
    }

    fn find<'a>(
        &mut self,
        wire: &Wire,
        ops: &'a mut Ops,
        id: OpId,
    ) -> Option<(&mut Operation, &'a mut Op)> {
        let op = ops.pending_for(id, wire.id())?;
        let Stage::OneSided { key } = op.stage() else { return None };
        Some((self.table.get_mut(key)?, op))
    }

    /// Takes the next steps, and tells whether it took any.
    pub fn pump(&mut self, conn: &mut Connection, ops: &mut Ops, sender: &mut Sender) -> bool {
        self.prune(ops);
        let steps =
            (0..STEPS_PER_TURN).take_while(|_| self.step(conn, ops, sender).is_some()).count();
        let is_awaited = self.steps.front() == Some(&Step::Fence)
            || conn.delivery.is_flushing()
            || conn.wire.phase() == Phase::Closing;
        if is_awaited {
            self.close_batch(&mut conn.wire);
        }
        if self.steps.is_empty() {
            (self.failure, self.pruned_len) = (None, 0);
            self.trim(UNTIL_SWEEP);
        }
        steps > 0
    }

    /// Asks what has become of the puts in the open batch, if there is one.
    fn close_batch(&mut self, wire: &mut Wire) {
        if let Some(batch) = self.open_batch.take() {
            wire.send(CountPuts { sent: batch.puts });
            self.counted_batches.push_back(batch);
            self.in_flight += 1;
        }
    }

    fn step(&mut self, conn: &mut Connection, ops: &mut Ops, sender: &mut Sender) -> Option<()> {
        match *self.steps.front()? {
            Step::Fence => (self.in_flight == 0 && self.open_batch.is_none()).then_some(())?,
            Step::Flush(id) => conn.delivery.finish_flush(ops, id),
            Step::Notify(id) => match (sender.status(&conn.wire, ops, id), &self.failure) {
                (Some((serial, _)), Some((serials, cause))) if serials.contains(&serial) => {
                    sender.finish(conn, ops, id, Some(withheld(cause)));
                }
                _ => sender.enqueue(id),
            },
            Step::Operation(id) => {
                let is_issued = self.find(&conn.wire, ops, id).map(|(it, _)| it.is_issued);
                let is_over = match is_issued {
                    Some(false) => self.issue(conn, ops, id)?,
                    Some(true) => self.send_frame(conn, ops, id)?,
                    None => true,
                };
                if !is_over {
                    return Some(());
                }
            }
        }
        self.steps.pop_front().map(drop)
    }

    /// Starts an operation. True if it needs no frames; `None` if it has to wait.
    fn issue(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> Option<bool> {
        let Stage::OneSided { key } = ops.at(id).stage() else { return Some(true) };
        let it = &mut self.table[key];
        if it.grant.awaits_owner(&mut conn.wire, ops) {
            return None;
        }
        let op = ops.at(id);
        match it
            .fallen_from
            .is_none()
            .then(|| directly(conn, &it.grant, it.action, &it.ranges, op.memory()))
        {
            Some(Ok(result)) => {
                op.set_value(*result.as_ref().unwrap_or(&0));
                self.finish(conn, ops, id, result.err());
                return Some(true);
            }
            // The owner may have begun a move just now.
            Some(Err(_)) if it.grant.awaits_owner(&mut conn.wire, ops) => return None,
            Some(Err(method)) => it.fallen_from = method,
            None => {}
        }
        if self.in_flight >= MOST_IN_FLIGHT || self.blocks_in_flight + it.ranges.len() > MAX_BLOCKS
        {
            return None;
        }
        it.is_issued = true;
        self.in_flight += 1;
        self.blocks_in_flight += it.ranges.len();
        let (Some(direction), remote) = (direction(it.action), &it.grant.descriptions()) else {
            return Some(false);
        };
        let (lane, wanted) = (conn.wire.lane(), (direction, it.grant.len()));
        let Some(method) = conn.methods.choose(lane, remote, wanted, |it| it.is_asynchronous)
        else {
            self.grants.renew(conn, ops, &it.grant);
            return Some(false);
        };
        let pieces: &SmallVec<[_; 1]> = &pieces(&it.ranges, ops.at(id).memory()).collect();
        let order = Order { op: id, direction, remote, pieces, is_one_allocation: true };
        // SAFETY: the pieces are the operation's memory, and it does not end while `device` is set.
        if let Moved::Started(len) = unsafe { conn.methods.transfer(lane, method, order) } {
            (it.device, it.moved) = (Some(method), len);
        }
        Some(it.device.is_some())
    }

    /// Sends an operation's next frame. True if that was its last; `None` if it has to wait.
    fn send_frame(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> Option<bool> {
        let serial = self.find(&conn.wire, ops, id)?.0.serial;
        // A batch fails as one, so a flush in its middle would take the failure of a later put.
        if self.open_batch.is_some_and(|it| conn.delivery.has_flush_between(it.serial, serial)) {
            self.close_batch(&mut conn.wire);
        }
        let (it, op) = self.find(&conn.wire, ops, id)?;
        let (key, (index, done), wire) = (it.grant.key(), it.next, &mut conn.wire);
        let (offset, len) = it.ranges[index];
        match it.action {
            Action::Put | Action::PostedPut if it.is_in_doubt => {
                // An empty put finds out whether the window was revoked, and has the owner drop its
                // end of the link first, so that no delayed packet lands afterwards.
                wire.offer_frame(
                    Put { op: id, key, offset: 0, is_last: true, wants_reply: true },
                    &[],
                )?;
                return Some(true);
            }
            Action::Put | Action::PostedPut => {
                let (total, wants_reply) = (op.memory().len(), matches!(it.action, Action::Put));
                let bytes =
                    op.memory().read(it.moved, (len - done).min(wire.limits().whole), true).ok()?;
                let is_last = it.moved + bytes.len() == total;
                wire.offer_frame(
                    Put { op: id, key, offset: offset + done, is_last, wants_reply },
                    bytes,
                )?;
                conn.meter.frames().sent += bytes.len() as u64;
                it.moved += bytes.len();
                it.next = if done + bytes.len() == len {
                    (index + 1, 0)
                } else {
                    (index, done + bytes.len())
                };
                if is_last && !wants_reply {
                    self.add_to_batch(conn, ops, id);
                    return Some(true);
                }
            }
            Action::Get => {
                let range = |&(offset, len): &(usize, usize)| GetRange {
                    offset: (offset as u64).into(),
                    len: (len as u64).into(),
                };
                let ranges: SmallVec<[_; 4]> =
                    it.ranges[index..].iter().take(RANGES_PER_GET).map(range).collect();
                wire.offer_frame(Get { op: id, key }, ranges.as_bytes())?;
                it.next.0 += ranges.len();
            }
            Action::Atomic(update) => {
                let (operand, expected) = (update.operand, update.expected);
                let (operation, width) = (update.code, update.width as u8);
                wire.offer_frame(
                    Update { op: id, key, offset, operand, expected, operation, width },
                    &[],
                )?;
                conn.meter.frames().sent += u64::from(width);
                it.next.0 += 1;
            }
        }
        Some(it.next.0 == it.ranges.len())
    }

    /// Ends a put whose last frame has left, and leaves its serial number to a batch.
    fn add_to_batch(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) {
        let Some(Operation { serial, .. }) = self.remove(&conn.wire, ops, id) else { return };
        match &mut self.open_batch {
            Some(batch) => {
                conn.delivery.end(batch.serial.max(serial));
                *batch = Batch { serial: batch.serial.min(serial), puts: batch.puts + 1 };
            }
            None => self.open_batch = Some(Batch { serial, puts: 1 }),
        }
        ops.complete(id, None);
    }

    /// Cancels an operation that has not been issued.
    pub fn cancel(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) {
        if self.find(&conn.wire, ops, id).is_some_and(|(it, _)| !it.is_issued) {
            self.finish(conn, ops, id, Some(ops::cancelled()));
        }
    }

    /// Drops the steps that were cancelled, which would pile up behind one that waits.
    fn prune(&mut self, ops: &mut Ops) {
        if self.steps.len() > 2 * self.pruned_len + IN_USE {
            let mut last = None;
            self.steps.retain(|&step| {
                let is_needed = match step {
                    Step::Operation(id) | Step::Notify(id) | Step::Flush(id) => {
                        ops.pending(id).is_some()
                    }
                    Step::Fence => last != Some(Step::Fence),
                };
                last = if is_needed { Some(step) } else { last };
                is_needed
            });
            self.pruned_len = self.steps.len();
        }
    }

    fn remove(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> Option<Operation> {
        let Stage::OneSided { key } = ops.pending_for(id, wire.id())?.stage() else { return None };
        self.table[key].device.is_none().then_some(())?;
        let it = self.table.remove(key);
        if it.is_issued {
            self.in_flight -= 1;
            self.blocks_in_flight -= it.ranges.len();
        }
        Some(it)
    }

    /// Ends an operation, if `id` is one on this peer that has not ended and no device has its memory.
    pub fn finish(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, error: Option<Error>) {
        let Some(it) = self.remove(&conn.wire, ops, id) else { return };
        // A revoked window fails a bulk method too, so only the owner's answer tells which it was.
        it.fallen_from.filter(|_| error.is_none()).inspect(|it| it.count_fallback(&mut conn.meter));
        let error = self.end(conn, it.serial, error);
        ops.complete(id, error);
    }

    /// Counts a serial number as done, and returns the error to end its operation with.
    fn end(&mut self, conn: &mut Connection, serial: u64, error: Option<Error>) -> Option<Error> {
        conn.delivery.end(serial);
        conn.wire.note_work();
        let error = error?;
        let own = conn.delivery.note_failure(serial, &error);
        let earlier = self.failure.as_ref().map_or(serial, |(serials, _)| *serials.start());
        self.failure = Some((earlier.min(serial)..=conn.delivery.serial(), error));
        Some(own)
    }

    /// Fails what the peer would keep waiting, and tells whether there was any. Once its lane
    /// `is_stopped`, that includes what a device had, and the flushes.
    pub fn fail_all(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        error: &Error,
        is_stopped: bool,
    ) -> bool {
        if is_stopped {
            self.table.iter_mut().for_each(|(_, it)| it.device = None);
        }
        let ids: Vec<_> = self.table.iter().map(|(_, it)| it.op).collect();
        ids.iter().for_each(|&id| self.finish(conn, ops, id, Some(error.clone())));
        self.in_flight -= self.counted_batches.len();
        for batch in
            std::mem::take(&mut self.counted_batches).into_iter().chain(self.open_batch.take())
        {
            self.end(conn, batch.serial, Some(error.clone()));
        }
        let mut any = self.grants.fail_all(ops, error) || !ids.is_empty();
        for step in if is_stopped { std::mem::take(&mut self.steps) } else { VecDeque::new() } {
            if let Step::Flush(id) = step {
                ops.complete_if_pending(id, || Some(error.clone()));
                any = true;
            }
        }
        any
    }
}

impl Trim for Origin {
    fn trim(&mut self, kept: usize) {
        self.steps.trim(kept);
        self.table.trim(kept);
        self.counted_batches.trim(kept);
    }
}
