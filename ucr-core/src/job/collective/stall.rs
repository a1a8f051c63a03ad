//! What a call does while it waits long: it checks for failures, tells the rank that it waits for,
//! shows itself to `ucr-info -p`, and at last times out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::agreement::GRACE;
use super::communicator::Communicator;
use super::run::Run;
use super::wire::{Report, Topic};
use crate::api::showing::ShownCollective;
use crate::job::deadline::Deadline;
use crate::job::launch::listed;
use crate::{Error, ErrorKind, Request, Result};

/// How often a wait checks for reports and leftover messages.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// No event reports TCP's acknowledgement, so it is polled for, after pauses that double from this.
pub const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// How many other ranks' waits the error of a timeout lists.
const MOST_WAITS: usize = 8;

/// A call that a check has found waiting.
pub struct Stall {
    /// Where it was then. The timer runs on between waits, so only a second check at the same
    /// position shows that a wait is long.
    position: (usize, usize, usize),
    deadline: Option<Deadline>,
    is_long: bool,
    report: Option<Unsent>,
    shown: ShownCollective,
}

/// A report that could not leave at once. It is cancelled with its wait, because one that the peer
/// never receives would hold up the application's `flush`.
struct Unsent(Request<(), Vec<u8>>);

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Communicator {
    pub(super) fn restart_check_timer_if_due(&self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.next_check.get();
        if is_due {
            let part = self.timeout.map_or(CHECK_INTERVAL, |timeout| timeout / 4);
            self.next_check.set(now + part.clamp(FIRST_PAUSE, CHECK_INTERVAL));
        }
        is_due
    }

    #[cold]
    pub(super) fn check_stall(&self, run: &mut Run) -> Result<()> {
        self.restart_check_timer_if_due();
        let (position, awaited) = (run.position(), self.awaited(run));
        let deadline = self.timeout.map(Deadline::after);
        let has_moved = run.stall.as_ref().is_none_or(|stall| stall.position != position);
        let (call, number, blocks) = (self.call(), self.number(), run.blocks);
        let stall = run.stall.get_or_insert_with(|| {
            let text = format!("{call} (call {number})");
            let shown = self.worker.show_collective(text, Instant::now(), blocks);
            Stall { position, deadline, is_long: false, report: None, shown }
        });
        if has_moved {
            (stall.position, stall.deadline) = (position, deadline);
            (stall.is_long, stall.report) = (false, None);
        }
        let endpoint = |&rank| self.roster.endpoint(self.job_rank(rank)).ok();
        stall.shown.set_waiting_for(awaited.iter().filter_map(endpoint).map(|it| it.id()));
        let is_overdue = stall.deadline.is_some_and(Deadline::has_passed);
        let is_news = !has_moved && !std::mem::replace(&mut stall.is_long, true);
        match self.check_for_failure() {
            // Another rank has timed out first. This one's wait may lead to the cause.
            Err(_) if !has_moved && self.mailbox.reports.borrow().iter().any(is_timeout) => {}
            Ok(()) if is_overdue => {}
            Ok(()) if is_news => {
                self.report_wait(run);
                return Ok(());
            }
            outcome => return outcome,
        }
        Err(self.time_out(run, &awaited))
    }

    /// The ranks that the call cannot go on without.
    fn awaited(&self, run: &Run) -> BTreeSet<usize> {
        let flights = run.gate.iter().chain(&run.flights);
        let mut ranks =
            BTreeSet::from_iter(flights.filter(|it| !self.worker.is_done(it.id)).map(|it| it.rank));
        // The round's further receives have not been posted, and some could be served at once.
        let lacks = |&rank: &usize| self.oldest_from(rank).is_none();
        ranks.extend(run.receives_left().filter(lacks));
        if ranks.is_empty() {
            ranks.extend(run.on_network.last());
        }
        ranks
    }

    /// Has the rank that the call waits for compare their calls.
    fn report_wait(&self, run: &mut Run) {
        if let (Some(flight), Some(stall)) =
            (run.gate.as_ref().or(run.flights.front()), &mut run.stall)
            && let Some(topic) = flight.topic()
        {
            // If the peer has ended, the wait itself fails.
            stall.report = self.tell(flight.rank, topic, None, "").map(|(_, send)| Unsent(send));
        }
    }

    /// Ends the group's collectives, and finds out from the others' answers which rank they all wait
    /// for.
    fn time_out(&self, run: &mut Run, awaited: &BTreeSet<usize>) -> Error {
        run.give_up(&self.worker);
        let job_ranks = |ranks: &BTreeSet<usize>| {
            Vec::from_iter(BTreeSet::from_iter(ranks.iter().map(|&rank| self.job_rank(rank))))
        };
        let (me, all) = (self.job_rank(self.at.rank), job_ranks(awaited));
        let own = format!("rank {me} was waiting for {}", listed(&all).unwrap_or("no rank".into()));
        let told = self.partners(self.concerned_by_call().chain(awaited.iter().copied()));
        for &rank in &told {
            self.tell(rank, Topic::TimedOut, all.first().copied(), &own);
        }
        let deadline = Instant::now() + GRACE + CHECK_INTERVAL;
        while self.mailroom.collect(&self.worker, deadline) {}
        let reports = self.mailbox.reports.borrow();
        let timeouts = reports.iter().filter(|report| is_timeout(report));
        let others = BTreeMap::from_iter(timeouts.map(|report| (report.job_rank, report)));
        // The ranks that this one waited for come first, since their waits lead on to the cause.
        let mut waits = Vec::from_iter(others.values());
        waits.sort_by_key(|report| !all.contains(&report.job_rank));
        let waits = waits.iter().take(MOST_WAITS).map(|report| report.text.as_str());
        let mut text = Vec::from_iter([own.as_str()].into_iter().chain(waits)).join("; ");
        // Only a rank that this one has told is sure to have been able to answer.
        let wanted = all.iter().copied().chain(others.values().filter_map(|report| report.culprit));
        let is_silent = |rank: &usize| {
            !others.contains_key(rank) && self.rank_of(*rank).is_some_and(|it| told.contains(&it))
        };
        let silent = Vec::from_iter(BTreeSet::from_iter(wanted.filter(is_silent)));
        let culprit = silent.first().or(all.first()).copied();
        if let Some(silent) = listed(&silent) {
            text += &format!(
                ". No answer has come from {silent}: a rank that is silent has not made this call, or does \
                 not progress. `ucr-info -p PID` shows what it does"
            );
        }
        let report = Report { text, culprit, ..self.report(Topic::TimedOut) };
        self.failure.get_or_init(|| timed_out(&report)).clone()
    }
}

fn is_timeout(report: &Report) -> bool {
    report.topic == Topic::TimedOut
}

pub fn timed_out(Report { call, number, text, culprit, .. }: &Report) -> Error {
    let text = format!("{call} (call {number}) has exceeded UCR_COLLECTIVE_TIMEOUT: {text}");
    culprit.iter().fold(Error::new(ErrorKind::TimedOut, text), |error, &rank| error.with_rank(rank))
}
