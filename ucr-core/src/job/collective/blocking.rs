//! Drives a call to its end, while the caller waits.

use std::cell::RefMut;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use super::arguments::Task;
use super::communicator::Communicator;
use super::queue::{Pinned, Turn};
use super::run::{Obstacle, Run};
use super::stall::FIRST_PAUSE;
use super::transfer::Peer;
use crate::{ErrorKind, Result};

impl Communicator {
    /// # Safety
    /// The task's buffers and operation are borrowed for this call.
    pub unsafe fn run_blocking(&self, task: &Task<'_>) -> Result<()> {
        let Some(run) = self.idle_run() else {
            // SAFETY: passed on to the caller.
            return unsafe { self.run_in_turn(task) };
        };
        // SAFETY: likewise, since a blocking call leaves nothing running.
        let result = unsafe { self.begin(run, task, true) }.map(drop);
        self.pump_refusals();
        result
    }

    /// The run, unless a call is running or is queued.
    #[inline(always)]
    pub(super) fn idle_run(&self) -> Option<RefMut<'_, Run>> {
        self.run.try_borrow_mut().ok().filter(|_| self.queue.is_empty())
    }

    /// Begins a call for which no other has to end first. One that `blocks` runs to its end, and any
    /// other up to its first obstacle.
    ///
    /// # Safety
    /// As for [`Run::start`].
    pub(super) unsafe fn begin(
        &self,
        mut run: RefMut<'_, Run>,
        task: &Task<'_>,
        blocks: bool,
    ) -> Result<Option<Obstacle>> {
        let call = match run.prepare(self.at, task) {
            Ok(call) => call,
            Err(reason) => {
                drop(run);
                return Err(self.refuse_task(task, reason));
            }
        };
        self.check_usable()?;
        self.history.record(call);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: passed on to the caller. On a failure, `fail` gives the run up.
            unsafe { run.start(task, blocks) }?;
            loop {
                match self.advance(&mut run)? {
                    Some(obstacle) if blocks => self.wait_out(&mut run, obstacle)?,
                    obstacle => return Ok(obstacle),
                }
            }
        }));
        match outcome {
            Ok(Ok(None)) => self.verdict(&mut run).map(|()| None),
            Ok(Ok(obstacle)) => Ok(obstacle),
            Ok(Err(failure)) => Err(self.fail(&mut run, failure)),
            Err(payload) => self.fail_in_panic(&mut run, payload),
        }
    }

    /// Returns when the obstacle is gone, or after a check that has found no failure.
    #[inline(never)]
    fn wait_out(&self, run: &mut Run, obstacle: Obstacle) -> Result<()> {
        let next_check = self.next_check.get();
        let outcome = match obstacle {
            Obstacle::Operation(id) => self.worker.wait_for(id, Some(next_check)),
            Obstacle::Delivery(rank) => self.await_delivery(rank, next_check),
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::TimedOut => self.check_stall(run),
            outcome => outcome,
        }
    }

    fn await_delivery(&self, rank: usize, deadline: Instant) -> Result<()> {
        let has_arrived = || self.peers[rank].get().is_none_or(Peer::has_arrived);
        let mut pause = FIRST_PAUSE;
        loop {
            let until = deadline.min(Instant::now() + pause);
            match self.worker.progress_until(Some(until), has_arrived) {
                Err(error) if error.kind() == ErrorKind::TimedOut && until < deadline => pause *= 2,
                outcome => return outcome,
            }
        }
    }

    /// Runs a call behind the nonblocking ones that have not ended.
    ///
    /// # Safety
    /// As for [`Self::run_blocking`].
    #[cold]
    unsafe fn run_in_turn(&self, task: &Task<'_>) -> Result<()> {
        let turn = Turn::new(self);
        let (nothing, ()) = Pinned::new((), |()| ());
        // SAFETY: the turn ends the call before the borrows do, even if a callback panics.
        let request =
            unsafe { self.worker.collective_request((), |()| turn.submit(task, nothing)) };
        request.wait().0
    }
}
