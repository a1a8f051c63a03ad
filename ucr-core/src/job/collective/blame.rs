//! Names the rank that failed first, and tells the others.
//!
//! A rank whose collective fails reports that to its partners. Every wait looks for such reports,
//! and fails in turn, so that the news reaches ranks that wait only for living ranks. No rank
//! watches one that it does not wait for, because a rank may exit once its own call has returned.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::agreement::GRACE;
use super::communicator::Communicator;
use super::schedule::{self, distances};
use super::wire::{Report, Topic};
use crate::job::deadline::Deadline;
use crate::proto::id::Space;
use crate::{Endpoint, Error, ErrorKind, Request};

impl Communicator {
    /// The error for a message that a rank in the same call would not send.
    #[cold]
    pub(super) fn malformed(&self, rank: usize) -> Error {
        let (name, rank) = (self.call().name(), self.job_rank(rank));
        let text = format!("{name} failed: a message from rank {rank} does not fit its call");
        Error::new(ErrorKind::Protocol, text).with_rank(rank)
    }

    /// The error to report when a transfer with `rank` has failed.
    #[cold]
    pub(super) fn blame(&self, rank: usize, error: Error) -> Error {
        let what = match error.kind() {
            ErrorKind::Forked => return error,
            ErrorKind::Closed => "has left",
            ErrorKind::PeerLost | ErrorKind::Unreachable => "is lost",
            _ => "cannot be served",
        };
        let rank = self.job_rank(rank);
        // Otherwise a rank that is in many groups would be waited for once for each.
        let is_news = self.mailroom.mourned.borrow_mut().insert(rank);
        self.reported_cause(if is_news { GRACE } else { Duration::ZERO }).unwrap_or_else(|| {
            let (name, number) = (self.call().name(), self.number());
            let text = format!("{name} (call {number}) failed: rank {rank} {what}: {error}");
            Error::new(error.kind(), text).with_rank(rank).caused_by(error)
        })
    }

    /// A failure that came before the one that this rank has just met, if news of one comes soon.
    pub(super) fn reported_cause(&self, patience: Duration) -> Option<Error> {
        let deadline = Instant::now() + patience;
        loop {
            if let Err(cause) = self.check_for_failure() {
                return Some(cause);
            } else if !self.mailroom.collect(&self.worker, deadline) {
                return self.check_for_failure().err();
            }
        }
    }

    /// Reports to the ranks that may be waiting for this one, or will pass the news on, and to `also`.
    ///
    /// A partner that is not connected yet needs this rank to progress, which the application may
    /// never do again, so this waits for it as long as closing would.
    #[cold]
    pub(super) fn announce(
        &self,
        topic: Topic,
        error: &Error,
        also: impl IntoIterator<Item = usize>,
    ) {
        let text = error.to_string();
        let tell = |rank| self.tell(rank, topic, error.rank(), &text);
        let told = self.partners(also).into_iter().filter_map(tell);
        let mut told = Vec::from_iter(told.map(|(peer, send)| (peer.connected(), send)));
        let deadline = Deadline::after(self.worker.context().config().close_timeout);
        // The error is returned whether or not the partners could be told.
        deadline.progress_quietly(&self.worker, || {
            while told.pop_if(|(connected, send)| connected.is_done() && send.is_done()).is_some() {
            }
            told.is_empty()
        });
    }

    /// A report on the present call.
    pub(super) fn report(&self, topic: Topic) -> Report {
        let (job_rank, number, call) = (self.job_rank(self.at.rank), self.number(), self.call());
        Report { job_rank, number, call, topic, culprit: None, text: String::new() }
    }

    /// Starts to send one.
    pub(super) fn tell(
        &self,
        rank: usize,
        topic: Topic,
        culprit: Option<usize>,
        text: &str,
    ) -> Option<(Endpoint, Request<(), Vec<u8>>)> {
        let member = self.members[rank];
        let peer = self.roster.endpoint(member.job_rank).ok()?.in_space(Space::Collective);
        let report = Report { culprit, text: text.into(), ..self.report(topic) };
        let send =
            peer.isend(self.mailroom.tags_of(member.job_rank).report(), report.encode(member.id));
        Some((peer, send))
    }

    /// The ranks that a collective pairs with this one, or has paired before. Without a report, they
    /// would take this rank for the first to fail when it exits.
    pub(super) fn partners(&self, also: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        let at = self.at;
        let mut ranks = BTreeSet::from_iter(also);
        // A call that is refused has no root of its own, but may have named one.
        for root in [Some(0), self.call().root(), ranks.first().copied()].into_iter().flatten() {
            ranks.extend(schedule::partners(at, root));
        }
        ranks.extend(distances(at.size).flat_map(|it| [at.above(it), at.below(it)]));
        let is_direct = |rank| at.is_flat() || at.is_star() && at.rank.min(rank) == 0;
        ranks.extend(
            (0..at.size).filter(|&rank| is_direct(rank) || self.peers[rank].get().is_some()),
        );
        ranks.extend(
            self.mailbox.reports.borrow().iter().filter_map(|it| self.rank_of(it.job_rank)),
        );
        ranks.remove(&at.rank);
        ranks
    }
}
