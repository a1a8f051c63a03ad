//! Names the rank that failed first, and tells the others.
//!
//! A rank whose collective fails reports that to its partners. Every wait looks for such reports,
//! and fails in turn, so that the news reaches ranks that wait only for living ranks. No rank
//! watches one that it does not wait for, because a rank may exit once its own call has returned.

use std::collections::BTreeSet;
use std::time::Instant;

use super::communicator::Execution;
use super::watch::GRACE;
use super::wire::{Report, Topic};
use super::{distances, reduce};
use crate::job::deadline::Deadline;
use crate::proto::id::Space;
use crate::{Error, ErrorKind};

impl Execution<'_> {
    /// The error for a message that a rank in the same call would not send.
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
    pub fn reported_cause(&self) -> Option<Error> {
        let deadline = Instant::now() + GRACE;
        loop {
            if let Err(cause) = self.check_for_failure() {
                return Some(cause);
            } else if !self.take_report(deadline) {
                return self.check_for_failure().err();
            }
        }
    }

    /// Reports to the ranks that may be waiting for this one, or will pass the news on.
    ///
    /// A partner that is not connected yet needs this rank to progress, which the application may
    /// never do again, so this waits for it as long as closing would.
    #[cold]
    pub fn announce(&self, topic: Topic, error: &Error) {
        let (tag, mut buffer) =
            (self.communicator.tags.report(self.number), [0; Report::MAX_BYTES]);
        let report = Report::encode(self.call, topic, &error.to_string(), &mut buffer);
        let tell = |rank| {
            let peer = self.roster.endpoint(rank).ok()?.in_space(Space::Collective);
            Some((peer.isend(tag, report.to_vec()), peer.connected()))
        };
        let told: Vec<_> = self.partners().into_iter().filter_map(tell).collect();
        let worker = &self.roster.worker;
        let deadline = Deadline::after(worker.context().config().close_timeout);
        // The error is returned whether or not the partners could be told.
        deadline.progress_until(worker, || {
            told.iter().all(|(send, connected)| send.is_done() && connected.is_done())
        });
    }

    /// The ranks that a collective pairs with this one, or has paired before. Without a report, they
    /// would take this rank for the first to fail when it exits.
    fn partners(&self) -> BTreeSet<usize> {
        let around = distances(self.size).flat_map(|it| [self.above(it), self.below(it)]);
        let in_trees = [0, self.call.root()].map(|root| reduce::partners(self, root));
        let known = (0..self.size).filter(|&rank| self.communicator.peers[rank].get().is_some());
        let reports = self.communicator.reports.borrow();
        let reporting = reports.iter().map(|report| report.rank);
        around.chain(in_trees.into_iter().flatten()).chain(known).chain(reporting).collect()
    }
}
