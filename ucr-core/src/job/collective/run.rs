//! Takes the steps of a schedule, for as long as none has to wait.

use std::collections::VecDeque;
use std::ptr::{self, slice_from_raw_parts_mut};

use ucr_transports::copy::copy;

use super::arguments::{Arguments, Reason, Signature, Task};
use super::call::{COLLECTIVES, Call};
use super::communicator::Communicator;
use super::fold::{Folder, Vectors};
use super::schedule::{Position, Schedule, Span, Step};
use super::stall::Stall;
use super::transfer::{Flight, Staging};
use crate::proto::id::OpId;
use crate::{Error, Result, Worker, allocation};

/// What keeps a call from going on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Operation(OpId),
    /// This rank's host does not have all that was sent to it yet.
    Delivery(usize),
}

/// The schedule of a collective's latest call, which the next one often repeats.
#[derive(Default)]
struct Prepared {
    schedule: Schedule,
    made_for: Option<(Signature, Call)>,
    /// Its counts of what is sent, and then those of what is received.
    counts: Vec<usize>,
}

impl Prepared {
    #[inline(always)]
    fn has_counts(&self, &Arguments { sent, counts, .. }: &Arguments<'_>) -> bool {
        let (kept_sent, kept) = self.counts.split_at(self.counts.len() / 2);
        // These lists are mostly too short for a call of `memcmp` to pay.
        let same = |one: &[usize], other: &[usize]| {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| a == b)
        };
        same(kept_sent, sent) && same(kept, counts)
    }

    #[inline(never)]
    fn rebuild(&mut self, at: Position, arguments: &Arguments<'_>) -> Result<Call, Reason> {
        let call = arguments.check(at)?;
        self.made_for = None;
        self.schedule.build(at, arguments);
        self.counts.clear();
        self.counts.extend(arguments.sent.iter().chain(arguments.counts));
        self.made_for = Some((arguments.signature, call));
        Ok(call)
    }
}

/// The call that is running, and the memory that serves one call after another.
pub struct Run {
    prepared: [Prepared; COLLECTIVES.len()],
    /// Which of those is running, and its next step.
    current: usize,
    next: usize,
    /// By [`Area`](super::schedule::Area).
    areas: [*mut u8; 3],
    element_bytes: usize,
    folder: Folder,
    /// It only grows. The algorithms bound what they ask of it.
    scratch: Vec<u8>,
    /// Whether the caller waits anyway, so that a receive may spin for its message.
    pub blocks: bool,
    /// The operation that has to end before the next step.
    pub gate: Option<Flight>,
    /// The other transfers of this round, oldest first.
    pub flights: VecDeque<Flight>,
    pub staging: Staging,
    /// The ranks that the call has talked to over a network.
    pub on_network: Vec<usize>,
    has_sent_receipts: bool,
    pub has_received: bool,
    /// An overflow, here or at a rank that this one has heard from, has spoilt this rank's result,
    /// or all that it sends from now on.
    pub is_spoilt: bool,
    pub spoils_others: bool,
    /// The overflows of nonblocking calls, until the program has seen them.
    pub overflows: Vec<Error>,
    /// What is known of a wait that has lasted until a check.
    pub stall: Option<Stall>,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            prepared: Default::default(),
            current: 0,
            next: 0,
            areas: [ptr::dangling_mut(); 3],
            element_bytes: 0,
            folder: Folder::NONE,
            scratch: Vec::new(),
            blocks: false,
            gate: None,
            flights: VecDeque::new(),
            staging: Staging::default(),
            on_network: Vec::new(),
            has_sent_receipts: false,
            has_received: false,
            is_spoilt: false,
            spoils_others: false,
            overflows: Vec::new(),
            stall: None,
        }
    }
}

impl Run {
    /// Checks a call's arguments and has its schedule ready.
    #[inline(always)]
    pub fn prepare(&mut self, at: Position, task: &Task<'_>) -> Result<Call, Reason> {
        let arguments = &task.arguments;
        self.current = arguments.signature.collective() as usize;
        let prepared = &mut self.prepared[self.current];
        match &prepared.made_for {
            Some((signature, call))
                if *signature == arguments.signature && prepared.has_counts(arguments) =>
            {
                Ok(*call)
            }
            _ => prepared.rebuild(at, arguments),
        }
    }

    /// Starts the call that has just been prepared.
    ///
    /// # Safety
    /// The task's buffers and operation stay as they are, and nothing else uses its output, until
    /// [`Communicator::advance`] has returned `Ok(None)` or the run has been given up.
    #[inline(always)]
    pub unsafe fn start(&mut self, task: &Task<'_>, blocks: bool) -> Result<()> {
        let Signature { element_bytes, element_align, .. } = task.arguments.signature;
        let align = element_align.max(64);
        let scratch_len = self.prepared[self.current].schedule.scratch_len;
        let needed = scratch_len.saturating_mul(element_bytes).saturating_add(align);
        if self.scratch.len() < needed {
            self.grow_scratch(needed)?;
        }
        let scratch = self.scratch.as_mut_ptr();
        let scratch = scratch.wrapping_add(scratch.addr().wrapping_neg() & (align - 1));
        self.areas = [task.operands.input.cast_mut(), task.operands.output, scratch];
        (self.element_bytes, self.folder) = (element_bytes, task.operands.folder);
        (self.next, self.blocks, self.has_sent_receipts) = (0, blocks, false);
        (self.has_received, self.is_spoilt, self.spoils_others) = (false, false, false);
        Ok(())
    }

    #[cold]
    fn grow_scratch(&mut self, len: usize) -> Result<()> {
        self.scratch = Vec::new();
        self.scratch = allocation::for_message(len)?;
        self.scratch.resize(len, 0);
        Ok(())
    }

    /// The bytes of a span of the running schedule, which lie within their buffer.
    #[inline(always)]
    pub fn bytes(&self, span: Span) -> *mut [u8] {
        let start = self.areas[span.area as usize].wrapping_add(span.start * self.element_bytes);
        slice_from_raw_parts_mut(start, span.len * self.element_bytes)
    }

    /// The steps that have not been taken, starting with the one that is being taken.
    #[inline(always)]
    pub fn steps_left(&self) -> &[Step] {
        &self.prepared[self.current].schedule.steps[self.next..]
    }

    /// The ranks from which this round still has to start a receive.
    pub fn receives_left(&self) -> impl Iterator<Item = usize> {
        let round = self.steps_left().iter().take_while(|step| !matches!(step, Step::Wait));
        round.filter_map(|step| if let Step::Receive(it) = step { Some(it.rank) } else { None })
    }

    /// It differs after any headway within one call.
    pub fn position(&self) -> (usize, usize, usize) {
        (self.next, self.flights.len() + usize::from(self.gate.is_some()), self.on_network.len())
    }

    /// Ends the transfers that are in flight, whose peers may never take them.
    #[cold]
    pub fn give_up(&mut self, worker: &Worker) {
        self.stall = None;
        self.on_network.clear();
        let flights = self.gate.take().into_iter().chain(self.flights.drain(..));
        flights.for_each(|flight| flight.give_up(worker));
    }
}

impl Communicator {
    /// Takes the running call's steps. `None` means that the call has ended well. It runs none of the
    /// application's code but the call's operation.
    #[inline(always)]
    pub(super) fn advance(&self, run: &mut Run) -> Result<Option<Obstacle>> {
        loop {
            if let Some(id) = run.gate.as_ref().map(|gate| gate.id) {
                if !self.worker.is_done(id) {
                    return Ok(Some(Obstacle::Operation(id)));
                }
                run.gate.take().map(|gate| self.land(run, gate)).transpose()?;
            }
            let is_taken = match run.steps_left().first() {
                Some(&Step::Send(transfer)) => self.send(run, transfer)?,
                Some(&Step::Receive(transfer)) => self.receive(run, transfer)?,
                Some(&Step::Copy { from, to }) => {
                    let (from, to) = (run.bytes(from), run.bytes(to));
                    // SAFETY: a schedule's copy is between spans of one length that do not overlap,
                    // and leaves alone what a transfer in flight uses.
                    unsafe { copy(from.cast(), to.cast(), to.len()) };
                    true
                }
                Some(&Step::Fold { lower, higher, into, is_for_others }) => {
                    let start = |span| run.bytes(span).cast::<u8>();
                    let (lower, higher) = (start(lower).cast_const(), start(higher).cast_const());
                    let vectors = Vectors { lower, higher, into: start(into), len: into.len };
                    // SAFETY: as for a copy, but that two spans may be the same. All areas are aligned,
                    // and `start`'s caller keeps the operation alive.
                    if unsafe { run.folder.apply(vectors) } {
                        (run.spoils_others, run.is_spoilt) =
                            (true, run.is_spoilt || !is_for_others);
                    }
                    true
                }
                step => {
                    let is_last = step.is_none();
                    if !run.flights.is_empty()
                        && let Some(id) = self.land_flights(run)?
                    {
                        return Ok(Some(Obstacle::Operation(id)));
                    } else if is_last {
                        return self.finish(run);
                    }
                    true
                }
            };
            run.next += usize::from(is_taken);
        }
    }

    /// Concludes the round's transfers in order, up to the first that is not done.
    fn land_flights(&self, run: &mut Run) -> Result<Option<OpId>> {
        while let Some(flight) = run.flights.pop_front_if(|flight| self.worker.is_done(flight.id)) {
            self.land(run, flight)?;
        }
        Ok(run.flights.front().map(|flight| flight.id))
    }

    #[inline(always)]
    fn finish(&self, run: &mut Run) -> Result<Option<Obstacle>> {
        if !run.on_network.is_empty()
            && let Some(rank) = self.undelivered(run)
        {
            return Ok(Some(Obstacle::Delivery(rank)));
        }
        if run.stall.is_some() {
            run.stall = None;
        }
        self.check_agreement(run.has_received).map(|()| None)
    }

    /// A rank whose host lacks something that this call has sent to it. The call waits for that,
    /// since this rank may exit as soon as it has ended.
    ///
    /// A kernel drops what a closed socket still holds as soon as the peer sends anything, and a
    /// device stops with its process. The peer's host acknowledges data by itself, but late, so each
    /// rank also gives receipts for what it has got.
    #[inline(never)]
    fn undelivered(&self, run: &mut Run) -> Option<usize> {
        let peer = |rank: usize| self.peers[rank].get();
        if !std::mem::replace(&mut run.has_sent_receipts, true) {
            let peers = run.on_network.iter().filter_map(|&rank| peer(rank));
            peers.for_each(|peer| peer.mark.set(peer.endpoint.exchange_receipts()));
        }
        let lacks = |rank| {
            peer(rank).is_some_and(|it| it.sent_in.get() == self.number() && !it.has_arrived())
        };
        while run.on_network.pop_if(|rank| !lacks(*rank)).is_some() {}
        run.on_network.last().copied()
    }
}
