//! What requests and blocking calls do with an operation's entry in the worker.

use std::any::Any;
use std::cell::RefCell;
use std::mem;
use std::task::Waker;
use std::time::Instant;

use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::ops::{Ops, Outcome, Received, Started, Watcher};

/// What the application has left with an operation. It is kept outside the engine, which so holds
/// nothing that is tied to a thread, and runs none of the application's code.
#[derive(Default)]
#[repr(usize)]
pub(super) enum Waiter {
    #[default]
    None,
    Task(Waker),
    Call(Box<dyn FnOnce(Result<Received>)>),
    /// The buffer of a request that was dropped, if it has a destructor.
    Parked(#[expect(dead_code, reason = "held for its destructor")] Option<Box<dyn Any>>),
}

/// Waiters by their operation's index.
#[derive(Default)]
pub(super) struct Waiters(RefCell<Vec<Waiter>>);

/// A waiter whose operation is done, with the result unless a request still has that.
pub(super) struct Due(Waiter, Option<Result<Received>>);

impl Due {
    #[inline(always)]
    pub fn tell(self) {
        match self {
            Self(Waiter::Task(waker), _) => waker.wake(),
            Self(Waiter::Call(callback), Some(result)) => callback(result.map_err(Error::seen)),
            _ => {}
        }
    }
}

#[inline(never)]
fn release(ops: &mut Ops, id: OpId) -> Result<Received> {
    ops.release(id).0.result()
}

impl Waiters {
    #[inline(always)]
    fn replace(&self, id: OpId, waiter: Waiter) -> Waiter {
        let mut waiters = self.0.borrow_mut();
        if waiters.len() <= id.index() {
            waiters.resize_with(id.index() + 1, Waiter::default);
        }
        mem::replace(&mut waiters[id.index()], waiter)
    }

    /// Takes the next waiter that is due, and releases its operation unless a request still holds it.
    #[inline(always)]
    pub fn next(&self, ops: &mut Ops) -> Option<Due> {
        let id = ops.next_due()?;
        let waiter = self.replace(id, Waiter::None);
        let result =
            match (&waiter, matches!(waiter, Waiter::Call(_)).then(|| ops.release_plain(id))) {
                (_, Some(Some(received))) => Some(Ok(received)),
                (Waiter::Call(_) | Waiter::Parked(_), _) => Some(release(ops, id)),
                _ => None,
            };
        Some(Due(waiter, result))
    }

    pub fn leak(&self) {
        mem::forget(self.0.take());
    }
}

impl Worker {
    pub(super) fn cancel(&self, id: OpId, now: bool) {
        if let Ok(mut engine) = self.enter() {
            engine.node.cancel(id, now);
        }
    }

    /// An entry for an operation that has succeeded already.
    #[cold]
    pub(super) fn finished(&self, info: Received, memory: Memory) -> Result<OpId> {
        let mut engine = self.enter()?;
        let id = engine.node.ops().create(info.source, info.tag, memory);
        engine.node.ops().complete_plainly(id, info);
        Ok(id)
    }

    /// Frees the memory of an operation whose caller is unwinding. True if the worker releases it.
    pub(super) fn interrupt(&self, id: OpId) -> bool {
        let taken_over = self.enter().is_ok_and(|mut engine| engine.node.interrupt(id));
        if taken_over {
            self.set_waiter(id, Waiter::Parked(None));
        }
        taken_over
    }

    /// Says who is to be told when an operation is done, which it may be already.
    #[inline(always)]
    pub(super) fn set_waiter(&self, id: OpId, waiter: Waiter) {
        let Ok(mut engine) = self.inspect() else { return mem::forget(waiter) };
        engine.node.ops().watch(id, Watcher::Handle);
        drop(engine);
        // Dropping a waker can drop a task and its requests, so that waits until the engine is free.
        match self.shared.waiters.replace(id, waiter) {
            none @ Waiter::None => mem::forget(none),
            old => drop(old),
        }
    }

    /// Frees an operation if it is a receive that has simply succeeded.
    #[inline(always)]
    pub(super) fn release_plain(&self, id: OpId) -> Option<Received> {
        self.inspect().ok()?.node.ops().release_plain(id)
    }

    /// Frees an operation that is done.
    #[inline(always)]
    pub(super) fn release(&self, id: OpId) -> Result<Outcome> {
        let mut engine = self.inspect()?;
        let is_watched = engine.node.ops().is_watched(id);
        let (mut outcome, memory) = engine.node.ops().release(id);
        drop(engine);
        if is_watched {
            drop(self.shared.waiters.replace(id, Waiter::None));
        }
        if !memory.finish() {
            outcome
                .error
                .get_or_insert_with(|| Error::new(ErrorKind::Cancelled, "a Pack has panicked"));
        }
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
        self.worker.drain(|engine| engine.node.ops().at(self.id).is_done());
        _ = self.worker.release(self.id);
    }
}
