//! The data messages of collectives.
//!
//! All ranks make the same calls in the same order, so the next message from a rank is always the
//! one that is due. To prove it, every tag holds the call's number, and the first message of a call
//! from one rank to another starts with the [`Call`]. Short data shares that message.

mod middling;
mod receive;
mod send;

use std::cell::Cell;
use std::time::Instant;

use self::middling::Chooser;
use super::call::Call;
use super::communicator::Communicator;
use super::run::Run;
use super::schedule::{Span, Step};
use super::wire::{Tags, Topic};
use crate::proto::id::{OpId, Space};
use crate::{Endpoint, ErrorKind, Lane, Result, Worker};

/// Up to this many bytes, copying data behind its call costs less than a second message does.
const JOINED_BYTES_IN_MEMORY: usize = 512;
const JOINED_BYTES_ON_NETWORK: usize = 8 << 10;

pub struct Peer {
    pub endpoint: Endpoint,
    /// Those that it receives by.
    tags: Tags,
    /// `try_send` is used only if this is set. Other lanes may hold back the end of a message until
    /// the worker next progresses, which may be long after the collective has returned.
    shares_memory: bool,
    /// Whether `cma` serves it.
    copies_directly: bool,
    /// For data that goes one way, and for data that crosses.
    choosers: [Chooser; 2],
    /// Both ends of a connection have the same.
    joined_bytes: usize,
    /// The numbers of the latest calls in which this rank sent to it, and received from it.
    pub sent_in: Cell<u64>,
    received_in: Cell<u64>,
    /// How much had left for it when the last call's steps had been taken. Later traffic, as of another
    /// group, must not hold that call up.
    pub mark: Cell<u64>,
    /// Room for a call that comes without data.
    call: Cell<[u8; Call::BYTES]>,
}

impl Peer {
    pub fn has_arrived(&self) -> bool {
        self.endpoint.has_arrived(self.mark.get())
    }
}

/// Room for calls and the data that shares their messages.
#[derive(Default)]
pub struct Staging {
    incoming: Vec<u8>,
    outgoing: Vec<Vec<u8>>,
}

/// An operation of the running call.
pub struct Flight {
    pub id: OpId,
    pub rank: usize,
    purpose: Purpose,
}

enum Purpose {
    Connection(Endpoint),
    /// With the copy that it is sent from, if it starts with the call.
    Send(Option<Vec<u8>>),
    TimedSend {
        start: Instant,
        bytes: usize,
    },
    Receive {
        expected: Expected,
        may_time_out: bool,
    },
}

/// What a receive has to get.
#[derive(Clone, Copy)]
enum Expected {
    /// The call, for a part of this length, and then the data if that is joined to it.
    Opening { whole: usize, joined: Option<Span> },
    /// All of this room, or a piece of it.
    Data(*mut [u8]),
}

impl Flight {
    /// What to tell the rank if this takes long. One that is not connected cannot be told.
    pub fn topic(&self) -> Option<Topic> {
        match self.purpose {
            Purpose::Connection(_) => None,
            Purpose::Send(_) | Purpose::TimedSend { .. } => Some(Topic::Sending),
            Purpose::Receive { .. } => Some(Topic::Receiving),
        }
    }

    pub fn give_up(self, worker: &Worker) {
        worker
            .give_up(self.id, matches!(self.purpose, Purpose::Receive { may_time_out: true, .. }));
    }
}

impl Communicator {
    /// The call as a message starts with it.
    #[inline(always)]
    fn opening(&self, whole: usize) -> Call {
        let call = self.call();
        if call.collective().has_private_counts() { call.with_count(whole) } else { call }
    }

    /// Concludes an operation that is done.
    #[inline(never)]
    pub(super) fn land(&self, run: &mut Run, Flight { id, rank, purpose }: Flight) -> Result<()> {
        let (received, error) = self.worker.conclude(id);
        match (purpose, error) {
            // A peer that has already gone may have sent its messages first, so a failure is left to
            // the transfer to report.
            (Purpose::Connection(endpoint), _) => self.add_peer(rank, &endpoint),
            (Purpose::Send(copy), None) => run.staging.outgoing.extend(copy),
            (Purpose::TimedSend { start, bytes }, None) => {
                let is_mutual = usize::from(self.call().collective().is_mutual());
                self.peers[rank]
                    .get()
                    .inspect(|it| it.choosers[is_mutual].learn(start.elapsed(), bytes));
            }
            (_, Some(error)) if !matches!(error.kind(), ErrorKind::Truncated { .. }) => {
                return Err(self.blame(rank, error));
            }
            // One that was too long still starts with its call, which tells why.
            (Purpose::Receive { expected, .. }, _) => self.accept(run, rank, expected, received)?,
            (_, Some(_)) => return Err(self.malformed(rank)),
        }
        Ok(())
    }

    /// Waits for the connection, so that a rank which sends and exits leaves nothing in a queue.
    #[cold]
    fn connect(&self, run: &mut Run, rank: usize) -> Result<bool> {
        // The round's other handshakes go on meanwhile.
        for step in run.steps_left().iter().take_while(|step| !matches!(step, Step::Wait)) {
            if let Step::Send(transfer) | Step::Receive(transfer) = step {
                _ = self.roster.endpoint(self.job_rank(transfer.rank));
            }
        }
        let endpoint =
            self.roster.endpoint(self.job_rank(rank)).map_err(|it| self.blame(rank, it))?;
        match endpoint.start_connecting() {
            Ok(Some(id)) => {
                run.gate = Some(Flight { id, rank, purpose: Purpose::Connection(endpoint) })
            }
            _ => self.add_peer(rank, &endpoint),
        }
        Ok(false)
    }

    fn add_peer(&self, rank: usize, endpoint: &Endpoint) {
        let lanes = endpoint.lanes();
        let shares_memory = lanes.message == Some(Lane::Mm);
        self.uses_network.update(|before| before || !shares_memory);
        self.peers[rank].get_or_init(|| Peer {
            endpoint: endpoint.in_space(Space::Collective),
            tags: Tags::new(self.members[rank].id),
            shares_memory,
            copies_directly: lanes.bulk.contains(&Lane::Cma),
            joined_bytes: if shares_memory {
                JOINED_BYTES_IN_MEMORY
            } else {
                JOINED_BYTES_ON_NETWORK
            },
            sent_in: Cell::new(0),
            received_in: Cell::new(0),
            choosers: Default::default(),
            mark: Cell::new(0),
            call: Cell::default(),
        });
    }
}
