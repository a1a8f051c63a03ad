//! A job's connections for collectives, and the course of one call over them.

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

/// Even a rank that never waits long checks for leftovers and reports once in this many calls.
/// Reports that lay unread would keep its receives off the engine's fast path.
const CALLS_PER_CHECK: u64 = 256;

/// What a job's collectives keep from call to call.
pub struct Links {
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
    /// Kept between waits, so that a quick one never reads the clock.
    pub next_look: Cell<Instant>,
    /// What the previous call left open.
    doubt: Cell<Doubt>,
    failure: OnceCell<Error>,
}

/// How far a call's success falls short of showing that all ranks made the same call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubt {
    None,
    HeardFromSome,
    HeardFromNobody,
}

impl Links {
    pub fn new(table: &[u8]) -> Self {
        Self {
            tags: Tags::new(SipHasher13::new().hash(table)),
            peers: table.chunks(CARD_LEN).map(|_| OnceCell::new()).collect(),
            uses_network: Cell::new(false),
            on_network: RefCell::default(),
            staging: Box::default(),
            history: History::new(),
            reports: RefCell::default(),
            next_look: Cell::new(Instant::now()),
            doubt: Cell::new(Doubt::None),
            failure: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub fn run(
        &self,
        roster: &Roster,
        call: Call,
        algorithm: impl FnOnce(&Link<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let link = self.link(roster, self.history.record(call), call);
        // A panic leaves messages half exchanged, and other ranks waiting for the rest.
        match panic::catch_unwind(AssertUnwindSafe(|| algorithm(&link).and_then(|()| link.end()))) {
            Ok(Ok(())) if link.has_overflowed() => link.overflow_verdict(),
            Ok(Ok(())) => Ok(()),
            Ok(Err(failure)) => Err(link.fail(failure)),
            Err(payload) => link.fail_in_panic(payload),
        }
    }

    /// Counts a call with a bad argument, and tells the ranks that may be waiting in a good one.
    #[cold]
    pub fn refuse(&self, roster: &Roster, error: &Error) {
        if self.failure.get().is_some() {
            return;
        }
        let link = self.link(roster, self.history.record_refusal(error), Call::REFUSED);
        self.doubt.set(Doubt::HeardFromNobody);
        match link.look() {
            Ok(()) => link.announce(Topic::Refused, error),
            Err(failure) => _ = link.fail(failure),
        }
    }

    #[inline(always)]
    fn link<'a>(&'a self, roster: &'a Roster, number: u64, call: Call) -> Link<'a> {
        Link {
            rank: roster.seat.rank,
            size: roster.seat.size,
            number,
            call,
            tag: Cell::new(self.tags.data(number)),
            has_received: Cell::new(false),
            links: self,
            roster,
        }
    }
}

/// One rank's view of one collective.
pub struct Link<'a> {
    pub rank: usize,
    pub size: usize,
    pub number: u64,
    pub call: Call,
    /// What this rank's data goes with. [`OVERFLOWED`] stays in it once it is set.
    pub tag: Cell<u64>,
    pub has_received: Cell<bool>,
    pub links: &'a Links,
    pub roster: &'a Roster,
}

impl Link<'_> {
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

    /// The mark travels with all later data, so it reaches every rank that the spoilt value does.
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
        if self.links.uses_network.get() {
            self.hand_over()?;
        }
        if self.call.has_root()
            || self.links.doubt.get() != Doubt::None
            || self.number.is_multiple_of(CALLS_PER_CHECK)
        {
            return self.settle_doubt();
        }
        Ok(())
    }

    /// Checks for messages that a call with a root, this one or the previous, did not expect.
    ///
    /// A rank that receives in one such call after another checks only as often as a wait would.
    /// Its senders may be far ahead, and a check moves their messages into allocated memory.
    fn settle_doubt(&self) -> Result<()> {
        let doubt = match (self.call.has_root(), self.has_received.get()) {
            (false, _) => Doubt::None,
            (true, true) => Doubt::HeardFromSome,
            (true, false) => Doubt::HeardFromNobody,
        };
        let earlier = self.links.doubt.replace(doubt);
        let is_due = || {
            self.number.is_multiple_of(CALLS_PER_CHECK)
                && (doubt == Doubt::None || self.restart_look_timer_if_due())
        };
        match (earlier, doubt) {
            (Doubt::HeardFromNobody, Doubt::HeardFromNobody) => {
                // The previous call may have met another root, unless it only repeated a call.
                let call = |age| self.links.history.call(self.number.saturating_sub(age));
                if self.links.uses_network.get() || call(1) != call(2) {
                    self.roster.worker.poll_all()?;
                }
                self.check_leftovers()
            }
            _ if is_due() => self.check_leftovers(),
            (Doubt::None | Doubt::HeardFromSome, Doubt::HeardFromSome) => Ok(()),
            _ => self.check_oldest_message(),
        }
    }

    /// Ends the job's collectives.
    #[cold]
    fn fail(&self, failure: Error) -> Error {
        self.links.failure.get_or_init(|| failure.clone());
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
