//! The answer of a process, as plain data.

use std::time::Duration;

use crate::lane::Lane;
use crate::select::Traffic;

/// The most receives, messages, operations or collectives of one worker that are listed.
pub const MOST_ENTRIES: usize = 64;
/// The most peers of one worker that are listed.
pub const MOST_PEERS: usize = 256;

/// The first items of a list that may be very long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct List<T> {
    /// How many there are.
    pub total: usize,
    /// The first of them.
    pub items: Vec<T>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { total: 0, items: Vec::new() }
    }
}

impl<T> List<T> {
    pub(crate) fn first(most: usize, all: impl ExactSizeIterator<Item = T>) -> Self {
        Self { total: all.len(), items: all.take(most).collect() }
    }
}

/// A process that uses ucr.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The workers of all its contexts, oldest first.
    pub workers: List<Worker>,
}

/// One worker at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Worker {
    /// What its peers call it, such as `rank 0`.
    pub name: String,
    /// Its rank, if it has joined a job.
    pub rank: Option<usize>,
    /// The name of the thread that made it.
    pub thread: String,
    /// What its thread is doing.
    pub state: State,
    /// For how long that has been so.
    pub duration: Duration,
    /// The call that it is [blocked](State::Blocked) in: an operation, a collective, or a call that
    /// waits for a condition, such as `progress_until`.
    pub call: Option<Entry>,
    /// The names of the peers that the call needs. If the call names none, or the program waits in
    /// a loop of its own, these are the peers of all unfinished operations.
    pub waits_for: List<String>,
    /// The collectives that are nonblocking or have had to wait, oldest first.
    pub collectives: List<Collective>,
    /// The receives that no message has matched, oldest first.
    pub receives: List<Entry>,
    /// The messages that no receive has matched, oldest first.
    pub unexpected: List<Entry>,
    /// The other unfinished operations, such as sends and flushes.
    pub operations: List<Entry>,
    /// Its peers, beginning with those that it waits for.
    pub peers: List<Peer>,
}

/// What a worker's thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// It waits in a call.
    Blocked,
    /// It progresses the worker in a loop of its own, as an MPI does, or makes calls that end at
    /// once. The duration counts from when anything last happened.
    Polling,
    /// It has left the worker to an event loop. The duration counts from the last progress.
    Armed,
    /// It is outside ucr. The duration counts from the last progress.
    Computing,
    /// It has stayed within one step of a call, such as a `Pack`, so nothing else is known.
    #[default]
    Unresponsive,
}

/// A call, an operation or a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Such as `recv` or `flush`. For a message it is `eager` if the payload is here, and
    /// `rendezvous` if the sender still waits for the receive.
    pub name: String,
    /// What it is matched by.
    pub label: Option<Label>,
    /// The name of its peer. A receive from any peer has none.
    pub peer: Option<String>,
    /// The bytes of its payload, or of a receive's room. It is 0 for a receive that allocates.
    pub len: usize,
}

/// What brings a message and its receive together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Label {
    /// A tag of the application.
    Tag {
        /// The bits that have to be equal.
        tag: u64,
        /// Which bits count. A message has all set.
        mask: u64,
    },
    /// It belongs to a collective.
    Collective,
    /// It belongs to a byte stream.
    Stream,
    /// It is an active message for the handler with this id.
    Handler(u16),
}

/// A collective that has not ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collective {
    /// The call and its arguments.
    pub call: String,
    /// For how long it has run.
    pub duration: Duration,
    /// The names of the peers that its present step needs.
    pub waits_for: List<String>,
}

/// The connection to one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Such as `rank 1`.
    pub name: String,
    /// The name that its host has given in the handshake.
    pub host: Option<String>,
    /// `connecting`, `open`, `closing` or `ended`.
    pub state: String,
    /// Why the connection has ended.
    pub error: Option<String>,
    /// The lane that orders its messages.
    pub message: Option<Lane>,
    /// The lanes for large payloads, best first.
    pub bulk: Vec<Lane>,
    /// The ways through a network that are in use.
    pub routes: Vec<String>,
    /// The counters of each lane that has any.
    pub traffic: Vec<(Lane, Traffic)>,
}
