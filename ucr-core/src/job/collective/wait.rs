//! A collective's waits, which stop now and then to check for a failed or disagreeing rank.

use std::time::{Duration, Instant};

use super::communicator::Execution;
use super::wire::{Report, Topic};
use crate::{Endpoint, Request, Result};

/// How often a wait checks for reports and leftover messages.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// One wait of a collective, which is interrupted now and then to check for failures.
pub struct Wait<'a> {
    execution: &'a Execution<'a>,
    /// The peer that is waited for, and for what. It is taken when a long wait is reported to that
    /// peer.
    awaited: Option<(&'a Endpoint, Topic)>,
    /// The timer runs on between waits, so only a second check shows that this wait is long.
    has_checked: bool,
    /// The report, if it could not leave at once.
    report: Option<Request<(), Vec<u8>>>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub fn new(execution: &'a Execution<'a>, awaited: Option<(&'a Endpoint, Topic)>) -> Self {
        Self { execution, awaited, has_checked: false, report: None }
    }

    /// The request's result, unless a check finds a failure first.
    pub fn outcome<T, B>(mut self, mut request: Request<T, B>) -> Result<Result<T>> {
        loop {
            match request.wait_until(self.execution.communicator.next_check.get()) {
                Ok((result, _)) => return Ok(result),
                Err(pending) => request = pending,
            }
            self.check_for_failure()?;
        }
    }

    #[cold]
    pub fn check_for_failure(&mut self) -> Result<()> {
        let execution = self.execution;
        execution.restart_check_timer_if_due();
        execution.check_for_failure()?;
        if std::mem::replace(&mut self.has_checked, true)
            && let Some((peer, topic)) = self.awaited.take()
        {
            let (tag, mut buffer) =
                (execution.communicator.tags.report(execution.number), [0; Report::MAX_BYTES]);
            let report = Report::encode(execution.call, topic, "", &mut buffer);
            // If the peer has ended, the wait itself fails.
            if let Ok(false) = peer.try_send(tag, report) {
                self.report = Some(peer.isend(tag, report.to_vec()));
            }
        }
        Ok(())
    }
}

impl Drop for Wait<'_> {
    /// Cancels the report, because one that the peer never receives would hold up the application's
    /// `flush`.
    #[inline]
    fn drop(&mut self) {
        if let Some(report) = &self.report {
            report.cancel();
        }
    }
}

impl Execution<'_> {
    pub fn restart_check_timer_if_due(&self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.communicator.next_check.get();
        if is_due {
            self.communicator.next_check.set(now + CHECK_INTERVAL);
        }
        is_due
    }
}
