//! A group's nonblocking calls. They run in the order in which they were started, and the worker's
//! progress drives the oldest.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::arguments::{Arguments, Operands, Reason, Signature, Task};
use super::call::Collective;
use super::communicator::Communicator;
use super::run::{Obstacle, Run};
use super::stall::FIRST_PAUSE;
use crate::api::operation::Observer;
use crate::proto::id::OpId;
use crate::{Error, ErrorKind, Result};

trait Erased {}

impl<T> Erased for T {}

/// Keeps a reduction's operation in one place while a task refers to it. Moving a `Box` would assert
/// that nothing does.
pub struct Pinned<'a>(NonNull<dyn Erased + 'a>);

impl<'a> Pinned<'a> {
    /// Also returns what `describe` makes of the operation in its place.
    #[inline]
    pub fn new<R: 'a, T>(operation: R, describe: impl FnOnce(&R) -> T) -> (Self, T) {
        let place = NonNull::from(Box::leak(Box::new(operation)));
        // SAFETY: it is alive until this is dropped, and nothing changes it.
        (Self(place), describe(unsafe { place.as_ref() }))
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` has leaked this box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

struct Entry {
    /// What the application waits for.
    id: OpId,
    /// What the task's operands refer to.
    _operation: Pinned<'static>,
    /// `None` for a call that began at once.
    task: Option<Box<Waiting>>,
}

/// A task that has its own copy of the counts.
struct Waiting {
    signature: Signature,
    counts: [Box<[usize]>; 2],
    operands: Operands,
}

enum Queued {
    Call(Entry),
    Refusal(Collective, usize, Error),
}

#[derive(Default)]
pub struct Queue {
    calls: RefCell<VecDeque<Queued>>,
    /// Whether the oldest has begun.
    is_running: Cell<bool>,
    /// How many have left the queue.
    ended: Cell<u64>,
    /// It wakes the queue for a check. It is left running between calls, so that a quick one needs none.
    timer: Cell<Option<(OpId, Instant)>>,
    /// The receipt that the running call waits for, and the pause until it next looks by itself.
    receipt: Cell<Option<(OpId, Duration)>>,
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.calls.borrow().is_empty()
    }
}

impl Observer for Communicator {
    fn on_end(self: Rc<Self>) {
        self.pump();
    }
}

impl Communicator {
    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Starts a call, and returns the operation that ends with it unless it has ended already.
    ///
    /// # Safety
    /// The task's buffers stay as they are, and nothing else uses its output, until the call has ended
    /// or this has failed. `operation` holds what the task's refers to, and is valid as long.
    pub(crate) unsafe fn submit(
        &self,
        task: &Task<'_>,
        operation: Pinned<'_>,
    ) -> Result<Option<OpId>> {
        // SAFETY: its entry is dropped as the call ends, until when the caller vouches for it.
        let operation = unsafe { std::mem::transmute::<Pinned<'_>, Pinned<'static>>(operation) };
        let Some(run) = self.idle_run() else {
            return self.queue_behind(task, operation).map(Some);
        };
        // SAFETY: passed on to the caller.
        let outcome = unsafe { self.begin(run, task, false) };
        let Ok(Some(obstacle)) = outcome else {
            self.pump_refusals();
            return outcome.map(|_| None);
        };
        let keep = |()| {
            let id = self.worker.start_collective()?;
            self.queue.calls.borrow_mut().push_front(Queued::Call(Entry {
                id,
                _operation: operation,
                task: None,
            }));
            self.queue.is_running.set(true);
            Ok(Some(id))
        };
        self.watch(obstacle)
            .and_then(keep)
            .map_err(|error| self.fail(&mut self.run.borrow_mut(), error))
    }

    fn queue_behind(&self, task: &Task<'_>, _operation: Pinned<'static>) -> Result<OpId> {
        if self.run.try_borrow_mut().is_err() {
            let reason = "it was called from inside another collective";
            return Err(self.refuse_task(task, reason.into()));
        }
        task.arguments.check(self.at).map_err(|reason| self.refuse_task(task, reason))?;
        self.check_usable()?;
        let Task { arguments: Arguments { signature, sent, counts }, operands } = *task;
        let task =
            Some(Box::new(Waiting { signature, counts: [sent, counts].map(Box::from), operands }));
        let id = self.worker.start_collective()?;
        self.enqueue(Queued::Call(Entry { id, _operation, task }));
        Ok(id)
    }

    /// Gives their turn to the calls that were refused from inside one that has now ended.
    #[inline(always)]
    pub(super) fn pump_refusals(&self) {
        if !self.queue.is_empty() {
            self.pump();
        }
    }

    #[cold]
    pub(super) fn refuse_task(&self, task: &Task<'_>, reason: Reason) -> Error {
        let signature = task.arguments.signature;
        self.refuse(signature.collective(), signature.root, reason)
    }

    /// Gives a call that could not start its place among the others.
    #[cold]
    pub(crate) fn count_refusal(&self, collective: Collective, root: usize, error: Error) -> Error {
        if self.failure.get().is_none() {
            self.enqueue(Queued::Refusal(collective, root, error.clone()));
        }
        error
    }

    fn enqueue(&self, queued: Queued) {
        self.queue.calls.borrow_mut().push_back(queued);
        if !self.queue.is_running.get() {
            self.pump();
        }
    }

    /// Drives the queued calls as far as they go without waiting.
    pub fn pump(&self) {
        // Whoever has the run pumps afterwards.
        let Ok(mut run) = self.run.try_borrow_mut() else { return };
        match panic::catch_unwind(AssertUnwindSafe(|| self.drive(&mut run))) {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => _ = self.fail(&mut run, failure),
            Err(payload) => self.fail_in_panic(&mut run, payload),
        }
    }

    fn drive(&self, run: &mut Run) -> Result<()> {
        // In a child every request counts as done, and so may have given its buffers back.
        self.worker.context().check_fork()?;
        let mut has_timed_out =
            self.queue.timer.get().is_some_and(|(id, _)| self.worker.is_done(id));
        if has_timed_out {
            self.stop_timer();
        }
        while !self.queue.is_empty() {
            self.check_usable()?;
            if !self.queue.is_running.replace(true) && !self.begin_oldest(run)? {
                self.end_oldest(Ok(()));
                continue;
            }
            match self.advance(run)? {
                None => self.end_oldest(self.verdict(run)),
                Some(_)
                    if std::mem::take(&mut has_timed_out)
                        && Instant::now() >= self.next_check.get() =>
                {
                    self.check_stall(run)?;
                }
                Some(obstacle) => return self.watch(obstacle),
            }
        }
        Ok(())
    }

    /// False if it has no steps to take.
    fn begin_oldest(&self, run: &mut Run) -> Result<bool> {
        let calls = self.queue.calls.borrow();
        match calls.front() {
            Some(Queued::Call(Entry { task: Some(waiting), .. })) => {
                let Waiting { signature, counts: [ref sent, ref counts], operands } = **waiting;
                let task = Task { arguments: Arguments { signature, sent, counts }, operands };
                let call = run.prepare(self.at, &task);
                self.history.record(call.map_err(|it| Error::new(ErrorKind::InvalidInput, it))?);
                // SAFETY: by the contract of `submit`, since the entry's operation ends after the run.
                unsafe { run.start(&task, false) }.map(|()| true)
            }
            Some(Queued::Refusal(collective, root, error)) => {
                self.run_refusal(*collective, *root, error).map(|()| false)
            }
            _ => Ok(false),
        }
    }

    fn end_oldest(&self, result: Result<()>) {
        self.stop_awaiting_receipt();
        let oldest = self.queue.calls.borrow_mut().pop_front();
        self.queue.is_running.set(false);
        self.queue.ended.update(|count| count + 1);
        if let Some(Queued::Call(Entry { id, _operation, .. })) = oldest {
            // Nobody looks before this returns, so the call has ended even if the drop panics.
            self.worker.end_collective(id, result);
            drop(_operation);
        }
    }

    pub(super) fn end_queued(&self, failure: &Error) {
        while !self.queue.is_empty() {
            self.end_oldest(Err(failure.clone()));
        }
    }

    /// Has the queue pumped when the obstacle may be gone, or a check is due.
    fn watch(&self, obstacle: Obstacle) -> Result<()> {
        let mut due = self.next_check.get();
        match obstacle {
            Obstacle::Operation(id) => self.worker.observe(id, self.this.clone()),
            Obstacle::Delivery(rank) => {
                let pause =
                    self.stop_awaiting_receipt().map_or(FIRST_PAUSE, |it| it.saturating_mul(2));
                let receipt =
                    self.peers[rank].get().and_then(|it| it.endpoint.await_receipt().ok()?);
                receipt.into_iter().for_each(|id| self.worker.observe(id, self.this.clone()));
                self.queue.receipt.set(receipt.map(|id| (id, pause)));
                due = Instant::now().checked_add(pause).map_or(due, |soon| soon.min(due));
            }
        }
        if self
            .queue
            .timer
            .get()
            .is_none_or(|(id, set_for)| set_for > due || self.worker.is_done(id))
        {
            self.stop_timer();
            let id = self.worker.start_timer(due.saturating_duration_since(Instant::now()))?;
            self.worker.observe(id, self.this.clone());
            self.queue.timer.set(Some((id, due)));
        }
        Ok(())
    }

    fn stop_timer(&self) {
        self.queue.timer.take().into_iter().for_each(|(id, _)| self.worker.give_up(id, false));
    }

    /// Returns the last pause.
    #[inline]
    fn stop_awaiting_receipt(&self) -> Option<Duration> {
        let (id, pause) = self.queue.receipt.take()?;
        self.worker.give_up(id, false);
        Some(pause)
    }

    /// Ends the queued calls without their peers.
    #[cold]
    fn break_off(&self, what: &str) {
        // The run is taken only while a step is, and no call can be queued or left from within one.
        self.fail(&mut self.run.borrow_mut(), self.own_fault(what));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_busy() && self.worker.is_entered() {
            // Nothing can be given up from within a `Pack`, so what the transfers use has to stay.
            return std::mem::forget((self.run.take(), std::mem::take(&mut self.peers)));
        } else if self.is_busy() {
            self.break_off("has dropped its group before the call had ended");
        }
        self.stop_timer();
    }
}

/// Makes sure that the calls which it has submitted have ended when it is dropped.
pub struct Turn<'a> {
    communicator: &'a Communicator,
    /// The queue's count of ended calls at which the last of them has.
    until: Cell<u64>,
}

impl<'a> Turn<'a> {
    pub fn new(communicator: &'a Communicator) -> Self {
        Self { communicator, until: Cell::new(0) }
    }

    /// # Safety
    /// As for [`Communicator::submit`], with memory that outlives the turn, which is not forgotten.
    pub unsafe fn submit(&self, task: &Task<'_>, operation: Pinned<'_>) -> Result<Option<OpId>> {
        let queue = &self.communicator.queue;
        // SAFETY: passed on to the caller. A panic in it has ended all queued calls.
        let id = unsafe { self.communicator.submit(task, operation) }?;
        if id.is_some() {
            self.until.set(queue.ended.get() + queue.calls.borrow().len() as u64);
        }
        Ok(id)
    }

    fn has_ended(&self) -> bool {
        self.communicator.queue.ended.get() >= self.until.get()
    }

    #[inline]
    pub fn finish(&self) {
        if !self.has_ended() {
            // It fails only in a forked child, and the drop then ends the calls.
            _ = self.communicator.worker.progress_until(None, || self.has_ended());
        }
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended() {
            self.communicator.break_off("panicked in it");
        }
    }
}
