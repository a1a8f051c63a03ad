//! What requests and blocking calls do with an operation's entry in the worker.

use std::mem;
use std::time::Instant;

use super::worker::Worker;
use crate::engine::Started;
use crate::error::{Error, Result};
use crate::proto::cancel;
use crate::state::id::OpId;
use crate::state::memory::Memory;
use crate::state::ops::{Notify, Outcome, Received};

impl Worker {
    pub(super) fn cancel(&self, id: OpId, now: bool) {
        if let Ok(mut engine) = self.enter() {
            let engine = &mut *engine;
            cancel::cancel(&mut engine.peers, &mut engine.hub, id, now);
        }
    }

    /// An entry for an operation that has succeeded already.
    #[cold]
    pub(super) fn finished(&self, info: Received, memory: Memory) -> Result<OpId> {
        let ops = &mut self.enter()?.hub.ops;
        let id = ops.create(info.source, info.tag, memory);
        ops.complete_plainly(id, info);
        Ok(id)
    }

    /// Frees the memory of an operation whose caller is unwinding. True if the worker releases it.
    pub(super) fn interrupt(&self, id: OpId) -> bool {
        let taken_over = self.enter().is_ok_and(|mut engine| {
            let engine = &mut *engine;
            cancel::interrupt(&mut engine.peers, &mut engine.hub, id)
        });
        if taken_over {
            self.set_notify(id, Notify::Abandoned(None));
        }
        taken_over
    }

    /// Says who is to be told when an operation is done, which it may be already.
    #[inline(always)]
    pub(super) fn set_notify(&self, id: OpId, notify: Notify) {
        // Dropping a waker can drop a task and its requests, so the old one outlives the borrow.
        let Ok(mut engine) = self.inspect() else { return };
        let ops = &mut engine.hub.ops;
        if ops.at(id).done {
            ops.due.push_back(id);
        }
        let slot = &mut ops.at(id).notify;
        if matches!(slot, Notify::Nobody) {
            return mem::forget(mem::replace(slot, notify));
        }
        let _old = mem::replace(slot, notify);
        drop(engine);
    }

    /// Frees an operation if it is a receive that has simply succeeded.
    #[inline(always)]
    pub(super) fn release_plain(&self, id: OpId) -> Option<Received> {
        self.inspect().ok()?.hub.ops.release_plain(id)
    }

    /// Frees an operation that is done.
    #[inline(always)]
    pub(super) fn release(&self, id: OpId) -> Result<Outcome> {
        let mut engine = self.inspect()?;
        if matches!(engine.hub.ops.at(id).notify, Notify::Nobody) {
            return Ok(engine.hub.ops.release(id));
        }
        let _waker = mem::take(&mut engine.hub.ops.at(id).notify);
        let outcome = engine.hub.ops.release(id);
        drop(engine);
        Ok(outcome)
    }

    /// Waits for an operation on borrowed memory. Even a panic in a callback leaves it ended.
    ///
    /// At the deadline it is cancelled, which must not have to wait for a peer.
    #[inline(always)]
    pub(super) fn block(&self, started: Started, deadline: Option<Instant>) -> Result<Received> {
        match started {
            Started::Done(info, _) => Ok(info),
            Started::Pending(id) => self.block_on_loan(id, deadline),
        }
    }

    fn block_on_loan(&self, id: OpId, deadline: Option<Instant>) -> Result<Received> {
        let loan = Loan { worker: self, id };
        self.wait_for(id, deadline).inspect_err(|_| self.cancel(id, true))?;
        mem::forget(loan);
        self.release_plain(id).map_or_else(|| self.release(id)?.result().map_err(Error::seen), Ok)
    }
}

/// Ends an operation whose memory is about to go back to the caller.
pub(super) struct Loan<'a> {
    pub worker: &'a Worker,
    pub id: OpId,
}

impl Drop for Loan<'_> {
    #[cold]
    fn drop(&mut self) {
        if self.worker.interrupt(self.id) {
            return;
        }
        self.worker.abandon(self.id);
        self.worker.drain(|engine| engine.hub.ops.at(self.id).done);
        _ = self.worker.release(self.id);
    }
}
