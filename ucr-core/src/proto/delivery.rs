//! Finding out that the peer's worker has what was sent.
//!
//! A send may end when the lane has its bytes, which says nothing of their arrival. So both sides
//! count one for each eager message, for each byte that a receive has asked for, and for each report
//! that completes a shared copy. A flush waits first for the operations before it and then for a
//! receipt of the count.

use std::collections::VecDeque;

use super::frames::Receipt;
use super::id::OpId;
use super::memory::Memory;
use super::ops::Ops;
use super::trim::Trim;
use super::unseen::Unseen;
use super::wire::Wire;
use crate::error::Error;

/// A flush that waits for operations.
struct Flush {
    op: OpId,
    /// The serial number of the last operation before it.
    serial: u64,
    /// How many of those since the flush before it are not done.
    unfinished: usize,
}

#[derive(Default)]
pub struct Delivery {
    sent: u64,
    /// The same count for what this worker has taken from the peer.
    taken: u64,
    /// The last values of `taken` that the peer was told, and of `sent` that it was asked about.
    reported: u64,
    asked: u64,
    confirmed: u64,
    /// A send has failed because the connection ended.
    cut_short: bool,
    /// Sends and one-sided operations that have been started, and how many are not done.
    serial: u64,
    unfinished: usize,
    /// How many of those came after the last flush.
    unfinished_since_flush: usize,
    awaiting_operations: VecDeque<Flush>,
    /// Flushes, each with the count that it waits for.
    awaiting_receipt: VecDeque<(OpId, u64)>,
    unseen: Unseen,
}

impl Delivery {
    #[inline(always)]
    pub fn count_sent(&mut self, count: usize) {
        self.sent += count as u64;
    }

    #[inline(always)]
    pub fn count_taken(&mut self, count: usize) {
        self.taken += count as u64;
    }

    /// Counts a new operation, and returns its serial number.
    pub fn begin(&mut self) -> u64 {
        self.unfinished += 1;
        self.unfinished_since_flush += 1;
        self.serial += 1;
        self.serial
    }

    /// Counts the operation with this serial number as done.
    pub fn end(&mut self, serial: u64) {
        self.unfinished -= 1;
        let next = self.next_flush(serial);
        match self.awaiting_operations.get_mut(next) {
            Some(flush) => flush.unfinished -= 1,
            None => self.unfinished_since_flush -= 1,
        }
    }

    /// The place of the first flush that waits for the operation with this serial number.
    fn next_flush(&self, serial: u64) -> usize {
        self.awaiting_operations.partition_point(|flush| flush.serial < serial)
    }

    /// Whether a flush covers only one of two unfinished operations.
    pub fn has_flush_between(&self, one: u64, other: u64) -> bool {
        self.next_flush(one) != self.next_flush(other)
    }

    /// The serial number of the last operation.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn has_unfinished(&self) -> bool {
        self.unfinished > 0
    }

    /// Records an operation's failure until the program looks at it, and returns the error to end it with.
    #[cold]
    pub fn note_failure(&mut self, serial: u64, error: &Error) -> Error {
        self.unseen.note(serial, error)
    }

    /// The same for an operation that could not start.
    #[cold]
    pub fn note_refusal(&mut self, error: &Error) -> Error {
        // It counts as an operation, so that a flush which came before it does not report it.
        self.serial += 1;
        self.unseen.note(self.serial, error)
    }

    #[inline(always)]
    pub fn may_have_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    /// The earliest failure that the program has not looked at.
    pub fn first_unseen(&mut self) -> Option<&Error> {
        self.unseen.first(u64::MAX)
    }

    /// The error for a flush of the operations up to `serial`, if one of them has failed unseen.
    pub fn report_unseen(&mut self, serial: u64) -> Option<Error> {
        self.unseen.report(serial)
    }

    pub fn into_unseen(self) -> Unseen {
        self.unseen
    }

    pub fn note_cut_short(&mut self) {
        self.cut_short = true;
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed >= self.sent
    }

    /// Whether every message that was sent, or was to be, is known to be with the peer's worker.
    pub fn is_complete(&self) -> bool {
        self.is_confirmed() && !self.cut_short
    }

    /// Whether everything is known to have been delivered. A lane in shared memory needs no receipt
    /// for that, since the memory outlives this process.
    pub fn confirm_unasked(&mut self, wire: &mut Wire) -> bool {
        if !self.is_confirmed() && wire.lane().is_with_reader() {
            self.confirmed = self.sent;
        }
        self.is_confirmed()
    }

    /// The count for a frame that is about to leave.
    pub fn report(&mut self) -> u64 {
        self.reported = self.taken;
        self.taken
    }

    /// Asks for a receipt if one is lacking, and gives one if it is owed.
    pub fn ask(&mut self, wire: &mut Wire) {
        if !self.is_confirmed() && std::mem::replace(&mut self.asked, self.sent) != self.sent {
            wire.send(Receipt { taken: self.report(), asks: true });
        }
        self.answer(wire);
    }

    /// Gives a receipt, unless the last one still holds.
    pub fn answer(&mut self, wire: &mut Wire) {
        if self.reported != self.taken {
            wire.send(Receipt { taken: self.report(), asks: false });
        }
    }

    pub fn on_receipt(&mut self, wire: &mut Wire, ops: &mut Ops, Receipt { taken, asks }: Receipt) {
        self.confirmed = self.confirmed.max(taken.min(self.sent));
        self.finish_confirmed(ops);
        if asks {
            self.answer(wire);
        }
    }

    /// Makes an operation that [`Self::finish_flush`] can end. Its tag is the last one's serial number.
    pub fn create_flush(&mut self, wire: &Wire, ops: &mut Ops) -> OpId {
        self.unseen.note_flush(self.serial);
        ops.create(wire.id(), self.serial, Memory::EMPTY)
    }

    /// Starts a flush of the operations so far.
    pub fn flush(&mut self, wire: &Wire, ops: &mut Ops) -> OpId {
        let (op, mut unfinished) =
            (self.create_flush(wire, ops), std::mem::take(&mut self.unfinished_since_flush));
        // Flushes that are given up one after another would pile up behind an operation that waits.
        while let Some(last) =
            self.awaiting_operations.pop_back_if(|it| ops.pending(it.op).is_none())
        {
            unfinished += last.unfinished;
        }
        self.awaiting_operations.push_back(Flush { op, serial: self.serial, unfinished });
        op
    }

    /// Starts a flush that waits for no operation, and so reports the failure of none.
    pub fn await_receipt(&mut self, wire: &mut Wire, ops: &mut Ops) -> OpId {
        let op = ops.create(wire.id(), 0, Memory::EMPTY);
        self.awaiting_receipt.push_back((op, self.sent));
        self.ask(wire);
        self.finish_confirmed(ops);
        op
    }

    pub fn is_flushing(&self) -> bool {
        !self.awaiting_operations.is_empty()
    }

    /// Has the flushes whose operations are done wait for a receipt, and tells whether there were any.
    pub fn pump(&mut self, wire: &mut Wire, ops: &mut Ops) -> bool {
        while self.awaiting_receipt.pop_back_if(|(op, _)| ops.pending(*op).is_none()).is_some() {}
        let waiting = self.awaiting_receipt.len();
        while let Some(flush) = self.awaiting_operations.pop_front_if(|it| it.unfinished == 0) {
            self.awaiting_receipt.push_back((flush.op, self.sent));
        }
        let any = self.awaiting_receipt.len() > waiting;
        if any {
            if !self.confirm_unasked(wire) {
                self.ask(wire);
            }
            self.finish_confirmed(ops);
        }
        any
    }

    fn finish_confirmed(&mut self, ops: &mut Ops) {
        while let Some((id, _)) = self.awaiting_receipt.pop_front_if(|it| it.1 <= self.confirmed) {
            self.finish_flush(ops, id);
        }
    }

    /// Ends a flush of either kind, with the failure of an earlier operation if nobody has seen that.
    pub fn finish_flush(&mut self, ops: &mut Ops, id: OpId) {
        if let Some(op) = ops.pending(id) {
            let failure = self.unseen.report(op.info().tag);
            ops.complete(id, failure);
        }
    }

    /// Ends the flushes that have their receipt, and returns the others, which never will.
    pub fn give_up_flushes(&mut self, ops: &mut Ops) -> Vec<OpId> {
        self.finish_confirmed(ops);
        self.unfinished_since_flush = self.unfinished;
        let unconfirmed = self.awaiting_receipt.drain(..).map(|(op, _)| op);
        unconfirmed.chain(self.awaiting_operations.drain(..).map(|flush| flush.op)).collect()
    }
}

impl Trim for Delivery {
    fn trim(&mut self, kept: usize) {
        self.awaiting_operations.trim(kept);
        self.awaiting_receipt.trim(kept);
    }
}
