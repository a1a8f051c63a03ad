//! Finds out that ranks disagree, or that another has failed.
//!
//! A disagreement shows in one of three ways. The message that a rank receives is not the one that
//! is due. A message is left over after its call. Or no message moves at all: so a rank that has
//! waited long reports its call to the rank that it waits for, which compares it with its own.

use std::time::{Duration, Instant};

use super::call::Call;
use super::communicator::Execution;
use super::history::{describe_refusal, disagreement};
use super::wire::{self, Report, Topic};
use crate::proto::id::Space;
use crate::{Error, ErrorKind, Received, Result, Worker};

/// A rank may have left because of another's failure. A report of the true cause gets this long,
/// and so does the rest of a message that has begun to arrive.
pub const GRACE: Duration = Duration::from_millis(200);

/// Whether a call still has transfers to make.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Finished,
}

impl Execution<'_> {
    /// Fails if anything that has arrived shows that the job's collectives cannot go on.
    #[cold]
    pub fn check_for_failure(&self) -> Result<()> {
        self.check_arrivals(Stage::Running)
    }

    /// The check at the end of a call, when all of its messages must have been received.
    pub fn check_leftovers(&self) -> Result<()> {
        self.check_arrivals(Stage::Finished)
    }

    /// A cheaper check, which sees only the oldest message and no new reports.
    pub fn check_oldest_message(&self) -> Result<()> {
        match self.worker().probe(self.communicator.tags.any_data())? {
            Some(oldest) if self.number_in(oldest.tag) <= self.number => self.check_leftovers(),
            _ => self.judge_reports(Stage::Finished),
        }
    }

    fn check_arrivals(&self, stage: Stage) -> Result<()> {
        let (worker, tags) = (self.worker(), self.communicator.tags);
        while worker.probe(tags.any_report())?.is_some() && self.take_report(Instant::now()) {}
        let Some(oldest) = worker.probe(tags.any_data())? else { return self.judge_reports(stage) };
        // The oldest may come from a rank that is ahead, and hide what another has left over.
        let peers = self.communicator.peers.iter().filter_map(|peer| peer.get());
        let others = peers.filter(|peer| peer.endpoint.id() != oldest.source);
        let oldest_of_others =
            others.filter_map(|peer| worker.probe(tags.any_data().from(&peer.endpoint)).ok()?);
        let finished = self.number - u64::from(stage == Stage::Running);
        let mut messages = std::iter::once(oldest).chain(oldest_of_others);
        match messages.find(|message| self.number_in(message.tag) <= finished) {
            Some(leftover) => Err(self.explain_leftover(leftover)),
            None => self.judge_reports(stage),
        }
    }

    /// Receives a report, if one arrives by `deadline`.
    pub fn take_report(&self, deadline: Instant) -> bool {
        let mut bytes = [0; Report::MAX_BYTES];
        let reports = self.communicator.tags.any_report();
        let Ok(received) = self.worker().recv_until(reports, &mut bytes, deadline) else {
            return false;
        };
        let report = self.roster.rank_of(received.source).and_then(|rank| {
            Report::decode(rank, self.number_in(received.tag), &bytes[..received.len])
        });
        self.communicator.reports.borrow_mut().extend(report);
        true
    }

    /// Judges the reports on calls that this rank has reached, and keeps the others.
    fn judge_reports(&self, stage: Stage) -> Result<()> {
        let reports = &mut *self.communicator.reports.borrow_mut();
        // A report of a failure in a later call ends a running call, which may be waiting for that
        // rank. It does not fail a call that has finished.
        let applies = |report: &Report| {
            report.number <= self.number
                || stage == Stage::Running && matches!(report.topic, Topic::Failed(_))
        };
        reports.iter().filter(|report| applies(report)).try_for_each(|it| self.judge(it))?;
        reports.retain(|report| !applies(report));
        Ok(())
    }

    fn judge(&self, report: &Report) -> Result<()> {
        let &Report { rank, number, call, topic, ref text } = report;
        let own = if number == self.number {
            Some(self.call)
        } else {
            self.communicator.history.call(number)
        };
        let differs = match (topic, own) {
            (Topic::Failed(kind), _) => return Err(Error::new(kind, text)),
            (_, Some(own)) => own != call,
            // This rank's call has left the history. Had it been the same call, it would have sent
            // to the waiting rank.
            (Topic::Receiving, None) => {
                self.communicator.peers[rank].get().is_none_or(|peer| peer.sent_in.get() < number)
            }
            // This report can be ignored: had the calls differed, a leftover message or a waiting
            // rank would show it.
            (Topic::Sending | Topic::Refused, None) => false,
        };
        match topic {
            _ if !differs => Ok(()),
            Topic::Refused => Err(self.differs_from(rank, number, describe_refusal(text))),
            _ => Err(self.differs_from(rank, number, call.to_string())),
        }
    }

    /// The error for a message that no call received. A rank's first message in a call starts with
    /// its [`Call`], which the error quotes.
    #[cold]
    fn explain_leftover(&self, message: Received) -> Error {
        let filter = self.communicator.tags.any_data().from(message.source);
        let mut call = [0; Call::BYTES];
        let outcome = self.worker().recv_until(filter, &mut call, Instant::now() + GRACE);
        let Some(rank) = self.roster.rank_of(message.source) else {
            let text = format!("{} failed: a message came from outside the job", self.call.name());
            return Error::new(ErrorKind::Protocol, text);
        };
        match outcome {
            Err(error) if !matches!(error.kind(), ErrorKind::Truncated { .. }) => {
                let call = format!("another one, whose message cannot be read ({error})");
                self.differs_from(rank, self.number_in(message.tag), call)
            }
            _ => self.unexpected(rank, message.tag, Call::from_bytes(call)),
        }
    }

    /// The error for a message with `tag` and `call` that is not the one due from `rank`.
    #[cold]
    pub fn unexpected(&self, rank: usize, tag: u64, call: Call) -> Error {
        let number = self.number_in(tag);
        if number <= self.number {
            return self.differs_from(rank, number, call.to_string());
        }
        // That rank has gone on without sending. It may have reported why.
        self.reported_cause().unwrap_or_else(|| {
            let call = format!("one that sent it nothing, and its call {number} is {call}");
            self.differs_from(rank, self.number, call)
        })
    }

    fn differs_from(&self, rank: usize, number: u64, call: String) -> Error {
        let own = if number == self.number && self.call != Call::REFUSED {
            self.call.to_string()
        } else {
            self.communicator.history.describe(number)
        };
        disagreement(number, [(self.rank, own), (rank, call)])
    }

    fn number_in(&self, tag: u64) -> u64 {
        wire::number_in(tag, self.number)
    }

    fn worker(&self) -> Worker {
        self.roster.worker.in_space(Space::Collective)
    }
}
