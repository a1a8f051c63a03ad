//! What a group's collectives keep from call to call, and how a call begins and ends.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::panic;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::agreement::Unverified;
use super::arguments::Reason;
use super::call::{Call, Collective};
use super::history::History;
use super::mailroom::{Mailbox, Mailroom};
use super::queue::Queue;
use super::run::Run;
use super::schedule::Position;
use super::transfer::Peer;
use super::wire::Topic;
use crate::job::card::job_error;
use crate::job::roster::Roster;
use crate::proto::id::Space;
use crate::{Error, ErrorKind, Result, Worker};

const EARLIER: &str = "an earlier call failed after its request was dropped: ";

/// A rank of a group.
#[derive(Clone, Copy)]
pub struct Member {
    pub job_rank: usize,
    /// By this that rank knows the group. Each rank chooses its own, so no two groups are confused.
    pub id: u32,
}

/// One rank's side of a group. Its calls run one after another.
pub struct Communicator {
    pub(super) this: Weak<Self>,
    pub(super) at: Position,
    pub members: Vec<Member>,
    pub roster: Rc<Roster>,
    pub mailroom: Rc<Mailroom>,
    pub(super) mailbox: Mailbox,
    /// The roster's worker, with the collectives' tags.
    pub(super) worker: Worker,
    /// By rank. An endpoint is here once it is connected.
    pub(super) peers: Vec<OnceCell<Peer>>,
    pub(super) uses_network: Cell<bool>,
    pub(super) history: History,
    /// Borrowed for as long as a step is being taken, and for the whole of a blocking call.
    pub(super) run: RefCell<Run>,
    pub(super) queue: Queue,
    /// `UCR_COLLECTIVE_TIMEOUT`, unless that is off.
    pub(super) timeout: Option<Duration>,
    /// When a wait next checks for failures. It is kept between waits, so that a quick wait never
    /// reads the clock.
    pub(super) next_check: Cell<Instant>,
    /// What the previous call could not verify.
    pub(super) unverified: Cell<Unverified>,
    pub(super) failure: OnceCell<Error>,
}

impl Communicator {
    /// `members` has this rank at `rank`, under the id of `mailbox`.
    pub fn new(mailbox: Mailbox, rank: usize, members: Vec<Member>) -> Rc<Self> {
        let (roster, mailroom) = (mailbox.mailroom.roster.clone(), mailbox.mailroom.clone());
        let node = roster.nodes[roster.membership.rank];
        let is_one_node = members.iter().all(|member| roster.nodes[member.job_rank] == node);
        let timeout = roster.worker.context().config().collective_timeout;
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            at: Position {
                rank,
                size: members.len(),
                is_one_node,
                ranks_per_cpu: if is_one_node { roster.ranks_per_cpu } else { 1 },
            },
            peers: members.iter().map(|_| OnceCell::new()).collect(),
            members,
            worker: roster.worker.in_space(Space::Collective),
            roster,
            mailroom,
            mailbox,
            uses_network: Cell::new(false),
            history: History::new(),
            run: RefCell::default(),
            queue: Queue::default(),
            timeout: Some(timeout).filter(|&timeout| timeout != Duration::MAX),
            next_check: Cell::new(Instant::now()),
            unverified: Cell::new(Unverified::None),
            failure: OnceCell::new(),
        })
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.at.rank
    }

    /// Errors name every rank by its number in the job.
    pub(super) fn job_rank(&self, rank: usize) -> usize {
        self.members[rank].job_rank
    }

    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        match self.members.get(job_rank) {
            Some(member) if member.job_rank == job_rank => Some(job_rank),
            _ => self.members.iter().position(|member| member.job_rank == job_rank),
        }
    }

    /// The number of the call that is running, or else of the last one.
    #[inline(always)]
    pub(super) fn number(&self) -> u64 {
        self.history.latest()
    }

    #[inline(always)]
    pub(super) fn call(&self) -> Call {
        self.history.latest_call()
    }

    #[inline(always)]
    pub(super) fn check_usable(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// A refused call counts like any other, so that a later one is not taken for it.
    #[cold]
    pub fn refuse(&self, collective: Collective, root: usize, reason: Reason) -> Error {
        let error = Error::new(ErrorKind::InvalidInput, format!("{}: {reason}", collective.name()));
        self.count_refusal(collective, root, error)
    }

    /// Takes the turn of a refused call, and tells the ranks that may be waiting in a good one.
    #[cold]
    pub(super) fn run_refusal(
        &self,
        collective: Collective,
        root: usize,
        error: &Error,
    ) -> Result<()> {
        self.history.record_refusal(error);
        self.unverified.set(Unverified::HeardFromNobody);
        self.check_for_failure()?;
        self.announce(Topic::Refused, error, self.concerned(collective, root));
        Ok(())
    }

    /// The ranks that may wait for this one in a call with a root, without being its partners. Nobody
    /// else would tell them of a failure, since the ranks between may have finished.
    fn concerned(&self, collective: Collective, root: usize) -> Range<usize> {
        let serves_all = root == self.at.rank && collective != Collective::Reduce;
        if !collective.has_root() || collective == Collective::Broadcast {
            0..0
        } else if root >= self.at.size || serves_all {
            0..self.at.size
        } else {
            root..root + 1
        }
    }

    /// The same for the call that is running.
    pub(super) fn concerned_by_call(&self) -> Range<usize> {
        self.concerned(self.call().collective(), self.call().root().unwrap_or(0))
    }

    /// The result of a call whose steps have all succeeded.
    #[inline(always)]
    pub(super) fn verdict(&self, run: &mut Run) -> Result<()> {
        if run.is_spoilt || !run.overflows.is_empty() { self.overflow_verdict(run) } else { Ok(()) }
    }

    /// An overflow that the program has not looked at, and no longer can, fails a later call instead.
    #[cold]
    fn overflow_verdict(&self, run: &mut Run) -> Result<()> {
        let call = self.call();
        run.overflows.retain(|error| !error.is_seen());
        let text = if run.is_spoilt && call.root().is_none_or(|root| root == self.at.rank) {
            format!("{call} overflowed: use a wider type, or a closure that wraps or saturates")
        } else if let Some(lost) = run.overflows.iter().find(|error| !error.is_shared()) {
            format!("{EARLIER}{}", lost.to_string().trim_start_matches(EARLIER))
        } else {
            return Ok(());
        };
        let error = Error::new(ErrorKind::Overflow, text);
        run.overflows.retain(Error::is_shared);
        run.overflows.extend((!run.blocks).then(|| error.clone()));
        Err(error)
    }

    /// Ends the group's collectives. Nothing touches the running call's memory afterwards.
    #[cold]
    pub(super) fn fail(&self, run: &mut Run, failure: Error) -> Error {
        run.give_up(&self.worker);
        if self.failure.set(failure.clone()).is_ok() {
            self.announce(Topic::Failed(failure.kind()), &failure, self.concerned_by_call());
        }
        self.mailbox.close(&self.worker);
        self.end_queued(&failure);
        failure
    }

    /// A panic leaves messages half exchanged, and other ranks waiting for the rest.
    #[cold]
    pub(super) fn fail_in_panic(&self, run: &mut Run, payload: Box<dyn Any + Send>) -> ! {
        self.fail(run, self.own_fault("panicked in it"));
        panic::resume_unwind(payload)
    }

    pub(super) fn own_fault(&self, what: &str) -> Error {
        let (name, rank) = (self.call().name(), self.job_rank(self.at.rank));
        job_error(format!("{name} failed: rank {rank} {what}")).with_rank(rank)
    }
}
