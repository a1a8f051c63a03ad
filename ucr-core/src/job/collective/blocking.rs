//! Drives a call to its end, while the caller waits.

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
        let Some(mut run) = self.run.try_borrow_mut().ok().filter(|_| self.queue.is_empty()) else {
            // SAFETY: passed on to the caller.
            return unsafe { self.run_in_turn(task) };
        };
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
            // SAFETY: the run ends below, or else `fail` gives it up.
            unsafe { run.start(task, true) }?;
            while let Some(obstacle) = self.advance(&mut run)? {
                self.wait_out(&mut run, obstacle)?;
            }
            Ok(())
        }));
        let result = match outcome {
            Ok(Ok(())) => self.verdict(&mut run),
            Ok(Err(failure)) => Err(self.fail(&mut run, failure)),
            Err(payload) => self.fail_in_panic(&mut run, payload),
        };
        drop(run);
        if !self.queue.is_empty() {
            // Calls that were refused from inside this one take their turn.
            self.pump();
        }
        result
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
