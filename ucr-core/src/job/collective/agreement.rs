//! Finds out that ranks disagree, or that another has failed.
//!
//! A disagreement shows in one of three ways. The message that a rank receives is not the one that
//! is due. A message is left over after its call. Or no message moves at all: so a rank that has
//! waited long reports its call to the rank that it waits for, which compares it with its own.

use std::time::{Duration, Instant};

use super::call::Call;
use super::communicator::Communicator;
use super::history::{describe_refusal, disagreement};
use super::stall::timed_out;
use super::wire::{self, Report, Topic};
use crate::job::card::job_error;
use crate::{Error, ErrorKind, Received, Result};

/// A rank may have left because of another's failure. A report of the true cause gets this long,
/// and so does the rest of a message that has begun to arrive.
pub const GRACE: Duration = Duration::from_millis(200);
/// A rank checks for leftover messages and for reports at least once in this many calls, even if it
/// never waits long. Otherwise unread reports would pile up in its worker.
const CALLS_PER_CHECK: u64 = 256;

/// Whether a call that succeeded may still have differed from another rank's. A one-way call may,
/// because a rank finishes that without hearing from every other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unverified {
    None,
    HeardFromSome,
    HeardFromNobody,
}

/// Whether a call still has transfers to make.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Finished,
}

impl Communicator {
    /// The last step of a call whose transfers have all succeeded.
    #[inline(always)]
    pub(super) fn check_agreement(&self, has_received: bool) -> Result<()> {
        if self.call().collective().is_one_way()
            || self.unverified.get() != Unverified::None
            || self.number().is_multiple_of(CALLS_PER_CHECK)
        {
            return self.check_unverified(has_received);
        }
        Ok(())
    }

    /// Checks for messages that a one-way call, this one or the previous, did not expect.
    ///
    /// A rank that receives in one such call after another checks only as often as a wait would.
    /// Checking more often would cost: its senders may be far ahead, and a check copies their
    /// messages into allocated memory.
    fn check_unverified(&self, has_received: bool) -> Result<()> {
        let unverified = match (self.call().collective().is_one_way(), has_received) {
            (false, _) => Unverified::None,
            (true, true) => Unverified::HeardFromSome,
            (true, false) => Unverified::HeardFromNobody,
        };
        let (earlier, number) = (self.unverified.replace(unverified), self.number());
        let is_due = || {
            number.is_multiple_of(CALLS_PER_CHECK)
                && (unverified == Unverified::None || self.restart_check_timer_if_due())
        };
        match (earlier, unverified) {
            (Unverified::HeardFromNobody, Unverified::HeardFromNobody) => {
                // This rank has only sent, twice in a row, so another rank may believe itself the
                // root unnoticed. Polling every peer finds its messages. On shared memory that is
                // skipped while one call merely repeats.
                let call = |age| self.history.call(number.saturating_sub(age));
                self.check_arrivals(Stage::Finished, self.uses_network.get() || call(1) != call(2))
            }
            _ if is_due() => self.check_arrivals(Stage::Finished, false),
            (Unverified::None | Unverified::HeardFromSome, Unverified::HeardFromSome) => Ok(()),
            _ => self.check_oldest_message(),
        }
    }

    /// Fails if anything that has arrived shows that the group's collectives cannot go on.
    #[cold]
    pub(super) fn check_for_failure(&self) -> Result<()> {
        self.check_arrivals(Stage::Running, false)
    }

    /// A cheaper check, which sees only the oldest message and no new reports.
    fn check_oldest_message(&self) -> Result<()> {
        match self.worker.probe_quietly(self.mailbox.tags.any_data(), self.uses_network.get())? {
            Some(oldest) if self.number_in(oldest.tag) <= self.number() => {
                self.check_arrivals(Stage::Finished, false)
            }
            _ => self.judge_reports(Stage::Finished),
        }
    }

    fn check_arrivals(&self, stage: Stage, polls: bool) -> Result<()> {
        self.worker.look_quietly(polls)?;
        self.mailroom.sort(&self.worker)?;
        let Some(oldest) = self.worker.peek(self.mailbox.tags.any_data())? else {
            return self.judge_reports(stage);
        };
        // The oldest may come from a rank that is ahead, and hide what another has left over.
        let of_peers = (0..self.at.size).filter_map(|rank| self.oldest_from(rank));
        let finished = self.number() - u64::from(stage == Stage::Running);
        let mut messages = std::iter::once(oldest).chain(of_peers);
        match messages.find(|message| self.number_in(message.tag) <= finished) {
            Some(leftover) => Err(self.explain_leftover(leftover)),
            None => self.judge_reports(stage),
        }
    }

    pub(super) fn oldest_from(&self, rank: usize) -> Option<Received> {
        let filter = self.mailbox.tags.any_data().from(&self.peers[rank].get()?.endpoint);
        self.worker.peek(filter).ok()?
    }

    /// Judges the reports on calls that this rank has reached, and keeps the others.
    #[inline(always)]
    fn judge_reports(&self, stage: Stage) -> Result<()> {
        if self.mailbox.reports.borrow().is_empty() {
            Ok(())
        } else {
            self.judge_kept_reports(stage)
        }
    }

    #[cold]
    fn judge_kept_reports(&self, stage: Stage) -> Result<()> {
        let reports = &mut *self.mailbox.reports.borrow_mut();
        // A report of a failure in a later call ends a running call, which may be waiting for that
        // rank. It does not fail a call that has finished.
        let applies = |report: &Report| {
            report.number <= self.number()
                || stage == Stage::Running
                    && matches!(report.topic, Topic::Failed(_) | Topic::TimedOut)
        };
        reports.iter().filter(|report| applies(report)).try_for_each(|it| self.judge(it))?;
        reports.retain(|report| !applies(report));
        Ok(())
    }

    fn judge(&self, report: &Report) -> Result<()> {
        let &Report { job_rank, number, call, topic, culprit, ref text } = report;
        let differs = match (topic, self.history.call(number)) {
            (Topic::Failed(kind), _) => {
                return Err(culprit.into_iter().fold(Error::new(kind, text), Error::with_rank));
            }
            (Topic::TimedOut, _) => return Err(timed_out(report)),
            (_, Some(own)) => own != call,
            // This rank's call has left the history. Had it been the same call, it would have sent
            // to the waiting rank.
            (Topic::Receiving, None) => {
                let peer = self.rank_of(job_rank).and_then(|rank| self.peers[rank].get());
                peer.is_none_or(|peer| peer.sent_in.get() < number)
            }
            // This report can be ignored: had the calls differed, a leftover message or a waiting
            // rank would show it.
            (Topic::Sending | Topic::Refused, None) => false,
        };
        match topic {
            _ if !differs => Ok(()),
            Topic::Refused => Err(self.differs_from(job_rank, number, describe_refusal(text))),
            _ => Err(self.differs_from(job_rank, number, call.to_string())),
        }
    }

    /// The error for a message that no call received. A rank's first message in a call starts with
    /// its [`Call`], which the error quotes.
    #[cold]
    fn explain_leftover(&self, message: Received) -> Error {
        let filter = self.mailbox.tags.any_data().from(message.source);
        let mut call = [0; Call::BYTES];
        let outcome = self.worker.receive_quietly(filter, &mut call, Instant::now() + GRACE);
        let Some(job_rank) = self.roster.rank_of(message.source) else {
            let text =
                format!("{} failed: a message came from outside the job", self.call().name());
            return Error::new(ErrorKind::Protocol, text);
        };
        let call = match outcome {
            Ok(_) => Call::from_bytes(call).to_string(),
            Err(error) => format!("another one, whose message cannot be read ({error})"),
        };
        self.differs_from(job_rank, self.number_in(message.tag), call)
    }

    /// The error for a message from `rank` with `tag` and `call`, where this rank expects its own call
    /// and a part of `expected` elements.
    #[cold]
    pub(super) fn unexpected(&self, rank: usize, tag: u64, call: Call, expected: usize) -> Error {
        let (number, own, job_rank) = (self.number_in(tag), self.call(), self.job_rank(rank));
        if number == self.number()
            && own.collective().has_private_counts()
            && call.with_count(0) == own
        {
            let (sent, me) = (call.count(), self.job_rank(self.at.rank));
            let text = format!(
                "the ranks disagree: in call {number}, {own}, rank {job_rank} sends {sent} elements to \
                 rank {me}, whose counts have {expected} for it"
            );
            return job_error(text).with_rank(job_rank);
        } else if number <= self.number() {
            return self.differs_from(job_rank, number, call.to_string());
        }
        // That rank has gone on without sending. It may have reported why.
        self.reported_cause(GRACE).unwrap_or_else(|| {
            let call = format!("one that sent it nothing, and its call {number} is {call}");
            self.differs_from(job_rank, self.number(), call)
        })
    }

    fn differs_from(&self, job_rank: usize, number: u64, call: String) -> Error {
        let own = (self.job_rank(self.at.rank), self.history.describe(number));
        disagreement(number, [own, (job_rank, call)])
    }

    fn number_in(&self, tag: u64) -> u64 {
        wire::number_in(tag, self.number())
    }
}
