//! The state of messages on their way, at both ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Weak;

use ucr_transports::cma::Process;
use ucr_transports::gate::Gate;
use ucr_transports::heap::Arena;
use ucr_transports::sys::mapping::Mapping;

use ucr_transports::verbs::{Registration, RemoteMemory};

use super::id::{OpId, Space};
use super::salvage::Salvage;
use super::tuner::{Method, Tuner};

/// A send that did not leave at once.
pub struct Outbound {
    pub space: Space,
    /// It completes only after a receive has matched it.
    pub synchronous: bool,
    /// An active message's header.
    pub header: Vec<u8>,
    /// Its place among the peer's operations, for flushes.
    pub serial: u64,
    pub stage: Stage,
    /// The application has asked for it to be cancelled.
    pub cancelled: bool,
    /// Lets the receiver read the payload by RDMA.
    pub exposure: Option<Box<(Registration, RemoteMemory)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Nothing of it has left.
    Queued,
    /// The same, and its payload is gone. It is announced all the same, so that a receive fails.
    Lost,
    /// The receiver knows of it, and may be reading its memory.
    Announced,
    /// The same, and this side copies too, for that receive.
    Pushing(OpId),
    /// Its payload is leaving in frames, for that receive.
    Streaming(OpId),
    /// The lane has a copy of its last bytes.
    Buffered,
}

/// Where a waiting payload is.
#[derive(Clone, Copy, Debug)]
pub struct Announcement {
    /// The sender's operation.
    pub send: OpId,
    /// In the sender's address space; 0 if the payload is scattered. On rc, this and `offset` name it for RDMA.
    pub address: u64,
    /// The file of the sender's shared heap that holds it, or 0, and the offset there.
    pub arena: u64,
    pub offset: u64,
    /// The sender's count of withdrawals when it announced.
    pub withdrawals: u64,
    /// The sender waits for it at the end of a scope.
    pub holds_up_scope: bool,
}

/// How a receiver reads a payload by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pull {
    Heap,
    Cma,
    /// The sender is this worker.
    Local,
}

/// A receive that has matched an announcement.
///
/// The receiver fills its memory from the front, the sender from the back, and whatever remains
/// between them when neither can go on is asked for in frames.
pub struct Inbound {
    pub from: Announcement,
    /// `None` while it waits for its turn.
    pub method: Option<Method>,
    pub pull: Option<Pull>,
    /// Bytes that nobody has copied yet, as far as the receiver knows.
    pub missing: Range<usize>,
    pub chunk: usize,
    /// The claim that both sides take chunks from, and its ticket, while it is open.
    pub claim: Option<(usize, u32)>,
    /// How many chunks the claim was opened with.
    pub chunks: u16,
    /// Once the claim is closed: the sender took the bytes from here on.
    pub taken: usize,
    /// `missing` has been asked for in frames.
    pub cleared: bool,
    pub by_heap: usize,
    pub by_cma: usize,
    /// The tuner chose the method, and wants to know how long it took.
    pub timed: bool,
    /// The end of what this side has copied out of the sender's memory, or has tried to.
    pub pulled: usize,
    /// The receive has been given back, and its message is for another.
    pub salvage: Option<Rc<Salvage>>,
}

impl Inbound {
    /// Whether the sender holds a chunk that it has not reported written.
    pub fn is_exposed(&self) -> bool {
        self.taken < self.missing.end
    }
}

/// An invitation to copy into a receiver's memory.
pub struct Push {
    pub send: OpId,
    pub receive: OpId,
    pub address: u64,
    /// What lies before this offset is not yet pushed.
    pub back: usize,
    pub chunk: usize,
    pub claim: (usize, u32),
    pub gate: u64,
}

/// What is known of cross-memory attach with one peer.
#[derive(Default)]
pub struct Cma {
    pub process: Option<Process>,
    /// Either side could read the other at wire-up, so they tell each other addresses.
    pub known: bool,
    pub reads: bool,
    pub writes: bool,
    pub peer_writes: bool,
    pub warned: bool,
    /// What the peer's writes pass through. Made when it is first invited to write.
    pub gate: Option<Gate>,
    /// The writes that this side has made through the peer's gate.
    pub written: u64,
}

/// The large messages of one peer, in both directions.
#[derive(Default)]
pub struct Transfers {
    pub cma: Cma,
    /// Matched receives that have not started.
    pub waiting: VecDeque<OpId>,
    /// Receives with a chunk for this side to copy.
    pub pulling: VecDeque<OpId>,
    pub started: usize,
    /// One bit for each claim in use.
    pub claims: u64,
    pub last_ticket: u32,
    pub tuner: Tuner,
    pub pushes: VecDeque<Push>,
    /// How often this side has taken back announced memory.
    pub withdrawals: u64,
    /// Files of this side's heap that the peer was given.
    pub exported: Vec<(u64, Weak<Arena>)>,
    /// Files of the peer's heap.
    pub imported: Vec<(u64, Mapping)>,
}
