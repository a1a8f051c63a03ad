//! The state that a job's collectives share, and the execution of one call.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use siphasher::sip::SipHasher13;

use super::call::Call;
use super::history::History;
use super::transfer::{Peer, Staging};
use super::wire::{OVERFLOWED, Report, Tags, Topic};
use crate::job::card::{CARD_LEN, job_error};
use crate::job::roster::Roster;
use crate::{Error, ErrorKind, Result};

/// A rank checks for leftover messages and for reports at least once in this many calls, even if it
/// never waits long. Otherwise unread reports would pile up in its worker.
const CALLS_PER_CHECK: u64 = 256;

/// What a job's collectives keep from call to call.
pub struct Communicator {
    pub tags: Tags,
    /// By rank. An endpoint is here once it is connected.
    pub peers: Vec<OnceCell<Peer>>,
    pub uses_network: Cell<bool>,
    /// The ranks that the present call has talked to over a network.
    pub on_network: RefCell<Vec<usize>>,
    pub staging: Box<Staging>,
    pub history: History,
    /// Other ranks' reports, kept until this one has reached the calls that they are about.
    pub reports: RefCell<Vec<Report>>,
    /// When a wait next checks for failures. It is kept between waits, so that a quick wait never
    /// reads the clock.
    pub next_check: Cell<Instant>,
    /// What the previous call could not verify.
    unverified: Cell<Unverified>,
    failure: OnceCell<Error>,
}

/// Whether a call that succeeded may still have differed from another rank's. A broadcast or a
/// reduce may, because a rank finishes those without hearing from every other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unverified {
    None,
    HeardFromSome,
    HeardFromNobody,
}

impl Communicator {
    pub fn new(table: &[u8]) -> Self {
        Self {
            tags: Tags::new(SipHasher13::new().hash(table)),
            peers: table.chunks(CARD_LEN).map(|_| OnceCell::new()).collect(),
            uses_network: Cell::new(false),
            on_network: RefCell::default(),
            staging: Box::default(),
            history: History::new(),
            reports: RefCell::default(),
            next_check: Cell::new(Instant::now()),
            unverified: Cell::new(Unverified::None),
            failure: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub fn run(
        &self,
        roster: &Roster,
        call: Call,
        algorithm: impl FnOnce(&Execution<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let execution = self.execution(roster, self.history.record(call), call);
        // A panic leaves messages half exchanged, and other ranks waiting for the rest.
        match panic::catch_unwind(AssertUnwindSafe(|| {
            algorithm(&execution).and_then(|()| execution.end())
        })) {
            Ok(Ok(())) if execution.has_overflowed() => execution.overflow_verdict(),
            Ok(Ok(())) => Ok(()),
            Ok(Err(failure)) => Err(execution.fail(failure)),
            Err(payload) => execution.fail_in_panic(payload),
        }
    }

    /// Counts a call with a bad argument, and tells the ranks that may be waiting in a good one.
    #[cold]
    pub fn refuse(&self, roster: &Roster, error: &Error) {
        if self.failure.get().is_some() {
            return;
        }
        let execution = self.execution(roster, self.history.record_refusal(error), Call::REFUSED);
        self.unverified.set(Unverified::HeardFromNobody);
        match execution.check_for_failure() {
            Ok(()) => execution.announce(Topic::Refused, error),
            Err(failure) => _ = execution.fail(failure),
        }
    }

    #[inline(always)]
    fn execution<'a>(&'a self, roster: &'a Roster, number: u64, call: Call) -> Execution<'a> {
        Execution {
            rank: roster.membership.rank,
            size: roster.membership.size,
            number,
            call,
            tag: Cell::new(self.tags.data(number)),
            has_received: Cell::new(false),
            communicator: self,
            roster,
        }
    }
}

/// One rank's execution of one collective call.
pub struct Execution<'a> {
    pub rank: usize,
    pub size: usize,
    pub number: u64,
    pub call: Call,
    /// The tag of the data that this rank sends. [`OVERFLOWED`] stays in it once it is set.
    pub tag: Cell<u64>,
    pub has_received: Cell<bool>,
    pub communicator: &'a Communicator,
    pub roster: &'a Roster,
}

impl Execution<'_> {
    /// The rank `distance` above this one, around the ring. `distance` is at most the size.
    #[inline]
    pub fn above(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank < self.size { rank } else { rank - self.size }
    }

    #[inline]
    pub fn below(&self, distance: usize) -> usize {
        self.above(self.size - distance)
    }

    /// Flags all data that this rank sends from now on, so that every rank which gets the
    /// overflowed value learns of the overflow.
    #[inline]
    pub fn mark_overflow(&self) {
        self.tag.set(self.tag.get() | OVERFLOWED);
    }

    #[inline(always)]
    fn has_overflowed(&self) -> bool {
        self.tag.get() & OVERFLOWED != 0
    }

    #[cold]
    fn overflow_verdict(&self) -> Result<()> {
        if self.call.has_root() && self.call.root() != self.rank {
            return Ok(());
        }
        let text = format!(
            "{} overflowed: use a wider type, or a closure that wraps or saturates",
            self.call
        );
        Err(Error::new(ErrorKind::Overflow, text))
    }

    /// The last step of a call whose transfers have all succeeded.
    #[inline(always)]
    fn end(&self) -> Result<()> {
        if self.communicator.uses_network.get() {
            self.await_delivery()?;
        }
        if self.call.has_root()
            || self.communicator.unverified.get() != Unverified::None
            || self.number.is_multiple_of(CALLS_PER_CHECK)
        {
            return self.check_agreement();
        }
        Ok(())
    }

    /// Checks for messages that a call with a root, this one or the previous, did not expect.
    ///
    /// A rank that receives in one such call after another checks only as often as a wait would.
    /// Checking more often would cost: its senders may be far ahead, and a check copies their
    /// messages into allocated memory.
    fn check_agreement(&self) -> Result<()> {
        let unverified = match (self.call.has_root(), self.has_received.get()) {
            (false, _) => Unverified::None,
            (true, true) => Unverified::HeardFromSome,
            (true, false) => Unverified::HeardFromNobody,
        };
        let earlier = self.communicator.unverified.replace(unverified);
        let is_due = || {
            self.number.is_multiple_of(CALLS_PER_CHECK)
                && (unverified == Unverified::None || self.restart_check_timer_if_due())
        };
        match (earlier, unverified) {
            (Unverified::HeardFromNobody, Unverified::HeardFromNobody) => {
                // This rank has only sent, twice in a row, so another rank may believe itself the
                // root unnoticed. Polling every peer finds its messages. On shared memory that is
                // skipped while one call merely repeats.
                let call = |age| self.communicator.history.call(self.number.saturating_sub(age));
                if self.communicator.uses_network.get() || call(1) != call(2) {
                    self.roster.worker.poll_all()?;
                }
                self.check_leftovers()
            }
            _ if is_due() => self.check_leftovers(),
            (Unverified::None | Unverified::HeardFromSome, Unverified::HeardFromSome) => Ok(()),
            _ => self.check_oldest_message(),
        }
    }

    /// Ends the job's collectives.
    #[cold]
    fn fail(&self, failure: Error) -> Error {
        self.communicator.failure.get_or_init(|| failure.clone());
        self.announce(Topic::Failed(failure.kind()), &failure);
        failure
    }

    #[cold]
    fn fail_in_panic(&self, payload: Box<dyn Any + Send>) -> ! {
        let (name, rank) = (self.call.name(), self.rank);
        self.fail(job_error(format!("{name} failed: rank {rank} panicked in it")));
        panic::resume_unwind(payload)
    }
}
