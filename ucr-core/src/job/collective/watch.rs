//! Finding out that a collective cannot succeed, and telling the other ranks.
//!
//! A disagreement shows in one of three ways. The message that a rank receives is not the one that
//! is due. A message is left over after its call. Or no message moves at all: so a rank that has
//! waited long reports its call to the rank that it waits for, which compares it with its own.
//!
//! A rank whose collective fails reports that to its partners. Every wait looks for such reports,
//! and fails in turn, so that the news reaches ranks that only wait for the living. Nobody watches
//! a rank that it does not wait for: leaving early is no failure.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::call::Call;
use super::history::{describe_refusal, disagreement};
use super::link::Link;
use super::wire::{self, Report, Topic};
use super::{distances, reduce};
use crate::state::id::Space;
use crate::{Endpoint, Error, ErrorKind, Received, Request, Result, Worker};

/// How often a wait looks for reports and leftover messages.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A rank may have left because of another's failure. A report of the true cause gets this long,
/// and so does the rest of a message that has begun to arrive.
const GRACE: Duration = Duration::from_millis(200);

/// One wait of a collective, which is interrupted now and then for a look.
pub struct Wait<'a> {
    link: &'a Link<'a>,
    /// The peer that is waited for, and for what, until it has been told.
    untold: Option<(&'a Endpoint, Topic)>,
    /// The timer runs on between waits, so only a second look shows that this one is long.
    has_looked: bool,
    /// The report, if it could not leave at once.
    report: Option<Request<(), Vec<u8>>>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub fn new(link: &'a Link<'a>, awaited: Option<(&'a Endpoint, Topic)>) -> Self {
        Self { link, untold: awaited, has_looked: false, report: None }
    }

    /// The request's result, unless a look finds a failure first.
    pub fn outcome<T, B>(mut self, mut request: Request<T, B>) -> Result<Result<T>> {
        loop {
            match request.wait_until(self.link.links.next_look.get()) {
                Ok((result, _)) => return Ok(result),
                Err(pending) => request = pending,
            }
            self.look()?;
        }
    }

    #[cold]
    pub fn look(&mut self) -> Result<()> {
        let link = self.link;
        link.restart_look_timer_if_due();
        link.look()?;
        if std::mem::replace(&mut self.has_looked, true)
            && let Some((peer, topic)) = self.untold.take()
        {
            let (tag, mut buffer) = (link.links.tags.report(link.number), [0; Report::MAX_BYTES]);
            let report = Report::encode(link.call, topic, "", &mut buffer);
            // If the peer has ended, the wait itself fails.
            if let Ok(false) = peer.try_send(tag, report) {
                self.report = Some(peer.isend(tag, report.to_vec()));
            }
        }
        Ok(())
    }
}

impl Drop for Wait<'_> {
    /// A report that the peer never takes would hold up the application's `flush`.
    #[inline]
    fn drop(&mut self) {
        if let Some(report) = &self.report {
            report.cancel();
        }
    }
}

/// Whether a call still has transfers to make.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Finished,
}

impl Link<'_> {
    pub fn restart_look_timer_if_due(&self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.links.next_look.get();
        if is_due {
            self.links.next_look.set(now + LOOK_INTERVAL);
        }
        is_due
    }

    /// Fails if anything that has arrived shows that the job's collectives cannot go on.
    #[cold]
    pub fn look(&self) -> Result<()> {
        self.inspect_arrivals(Stage::Running)
    }

    /// The look at the end of a call, when all of its messages must have been received.
    pub fn check_leftovers(&self) -> Result<()> {
        self.inspect_arrivals(Stage::Finished)
    }

    /// A cheaper check, which stops if the oldest message belongs to a later call.
    pub fn check_oldest_leftover(&self) -> Result<()> {
        match self.worker().probe(self.links.tags.anything())? {
            Some(oldest) if self.number_in(oldest.tag) <= self.number => self.check_leftovers(),
            _ => self.judge_reports(Stage::Finished),
        }
    }

    fn inspect_arrivals(&self, stage: Stage) -> Result<()> {
        let (worker, tags) = (self.worker(), self.links.tags);
        if worker.probe(tags.anything())?.is_none() {
            return self.judge_reports(stage);
        }
        while worker.probe(tags.any_report())?.is_some() && self.take_report(Instant::now()) {}
        // A message from a rank that is ahead can hide a leftover. An old leftover shows once that
        // message has been received, and the two newest calls are asked for by number.
        let finished = self.number - u64::from(stage == Stage::Running);
        let newest = [finished.saturating_sub(1), finished].map(|number| tags.data_of(number));
        for filter in [tags.any_data()].into_iter().chain(newest) {
            if let Some(message) = worker.probe(filter)?
                && self.number_in(message.tag) <= finished
            {
                return Err(self.explain_leftover(message));
            }
        }
        self.judge_reports(stage)
    }

    /// Receives a report, if one arrives by `deadline`.
    fn take_report(&self, deadline: Instant) -> bool {
        let mut bytes = [0; Report::MAX_BYTES];
        let reports = self.links.tags.any_report();
        let Ok(received) = self.worker().recv_until(reports, &mut bytes, deadline) else {
            return false;
        };
        let report = self.roster.rank_of(received.source).and_then(|rank| {
            Report::decode(rank, self.number_in(received.tag), &bytes[..received.len])
        });
        self.links.reports.borrow_mut().extend(report);
        true
    }

    /// Judges the reports on calls that this rank has reached, and keeps the others.
    fn judge_reports(&self, stage: Stage) -> Result<()> {
        let reports = &mut *self.links.reports.borrow_mut();
        // A failure in a later call ends a wait, which may be for that rank, but spoils no result.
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
        let own =
            if number == self.number { Some(self.call) } else { self.links.history.call(number) };
        let differs = match (topic, own) {
            (Topic::Failed(kind), _) => return Err(Error::new(kind, text)),
            (_, Some(own)) => own != call,
            // The call is forgotten, but had it been the same, it would have sent to that rank.
            (Topic::Receiving, None) => {
                self.links.peers[rank].get().is_none_or(|peer| peer.sent_in.get() < number)
            }
            // Had the calls differed, a message would be left over, or a rank would wait for one.
            (Topic::Sending | Topic::Refused, None) => false,
        };
        match topic {
            _ if !differs => Ok(()),
            Topic::Refused => Err(self.differs_from(rank, number, describe_refusal(text))),
            _ => Err(self.differs_from(rank, number, call.to_string())),
        }
    }

    /// The oldest message that a rank has sent in a call starts with that call.
    #[cold]
    fn explain_leftover(&self, message: Received) -> Error {
        let filter = self.links.tags.data_of(self.number_in(message.tag)).from(message.source);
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
            self.links.history.describe(number)
        };
        disagreement(number, [(self.rank, own), (rank, call)])
    }

    /// The error for a message that no equal call sends.
    #[cold]
    pub fn malformed(&self, rank: usize) -> Error {
        let name = self.call.name();
        let text = format!("{name} failed: a message from rank {rank} does not fit its call");
        Error::new(ErrorKind::Protocol, text)
    }

    /// The error to report when a transfer with `rank` has failed.
    #[cold]
    pub fn blame(&self, rank: usize, error: &Error) -> Error {
        let what = match error.kind() {
            ErrorKind::Truncated { .. } => return self.malformed(rank),
            ErrorKind::Forked => return error.clone(),
            ErrorKind::Closed => "has left",
            ErrorKind::PeerLost | ErrorKind::Unreachable => "is lost",
            _ => "cannot be served",
        };
        self.reported_cause().unwrap_or_else(|| {
            let (name, number) = (self.call.name(), self.number);
            let text = format!("{name} (call {number}) failed: rank {rank} {what}: {error}");
            Error::new(error.kind(), text)
        })
    }

    /// A failure that came before the one that this rank has just met, if news of one comes soon.
    fn reported_cause(&self) -> Option<Error> {
        let deadline = Instant::now() + GRACE;
        loop {
            if let Err(cause) = self.look() {
                return Some(cause);
            } else if !self.take_report(deadline) {
                return self.look().err();
            }
        }
    }

    /// Reports to the ranks that may be waiting for this one, or will pass the news on.
    ///
    /// A partner that is not connected yet needs this rank to progress, which the application may
    /// never do again, so this waits for it as long as closing would.
    #[cold]
    pub fn announce(&self, topic: Topic, error: &Error) {
        let (tag, mut buffer) = (self.links.tags.report(self.number), [0; Report::MAX_BYTES]);
        let report = Report::encode(self.call, topic, &error.to_string(), &mut buffer);
        let tell = |rank| {
            let peer = self.roster.endpoint(rank).ok()?.in_space(Space::Collective);
            Some((peer.isend(tag, report.to_vec()), peer.connected()))
        };
        let told: Vec<_> = self.partners().into_iter().filter_map(tell).collect();
        let worker = &self.roster.worker;
        let deadline = Instant::now().checked_add(worker.context().config().close_timeout);
        // The error is returned whether or not the partners could be told.
        let _ = worker.progress_until(deadline, || {
            told.iter().all(|(send, connected)| send.is_done() && connected.is_done())
        });
    }

    /// The ranks that a collective pairs with this one, or has paired before. Without a report, they
    /// would take this rank for the first to fail when it exits.
    fn partners(&self) -> BTreeSet<usize> {
        let around = distances(self.size).flat_map(|it| [self.above(it), self.below(it)]);
        let in_trees = [0, self.call.root()].map(|root| reduce::partners(self, root));
        let known = (0..self.size).filter(|&rank| self.links.peers[rank].get().is_some());
        let reports = self.links.reports.borrow();
        let reporting = reports.iter().map(|report| report.rank);
        around.chain(in_trees.into_iter().flatten()).chain(known).chain(reporting).collect()
    }

    fn number_in(&self, tag: u64) -> u64 {
        wire::number_in(tag, self.number)
    }

    fn worker(&self) -> Worker {
        self.roster.worker.in_space(Space::Collective)
    }
}
