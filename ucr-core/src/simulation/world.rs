//! The workers and their connections, and the record of all that their programs have asked for.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fastrand::Rng;
use ucr_transports::sim::{Link, Method};

use super::buffer::Buffer;
use crate::error::{ErrorKind, Result};
use crate::proto::credit::Cost;
use crate::proto::id::{OpId, PeerId, WorkerId};
use crate::proto::node::Node;
use crate::proto::ops::Started;
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::Grant;
use crate::proto::rma::windows::Windows;
use crate::proto::settings::Settings;
use crate::proto::tag::filter::Match;
use crate::proto::tag::send::SendMode;

pub const LONGEST_BYTES: usize = 30 << 10;
/// The programs of one run start no more operations than this.
pub const MOST_OPERATIONS: usize = 100;
/// No operation needs more than eight small frames from either side, so honest use stays below this.
pub const MOST_UNREAD_ANSWERS: usize = 8 * MOST_OPERATIONS;

/// Adds a line to the trace.
macro_rules! note {
    ($world:expr, $($line:tt)*) => {{
        let line = format!($($line)*);
        $world.trace.push(line);
    }};
}
pub(super) use note;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    /// It is being dropped, and lingers until this time.
    Leaving(Duration),
    Gone,
}

pub struct Worker {
    /// `None` once it is gone.
    pub node: Option<Node>,
    pub life: Life,
    pub settings: Settings,
}

/// One side of a connection. Side 0 leads the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct At(pub usize, pub usize);

impl At {
    pub fn other(self) -> Self {
        Self(self.0, 1 - self.1)
    }
}

#[derive(Default)]
pub struct End {
    pub worker: usize,
    /// `None` until that worker has heard of the connection.
    pub id: Option<PeerId>,
    pub has_handle: bool,
    pub has_lane: bool,
    /// When its program first closed it.
    pub closed_at: Option<Duration>,
    pub is_aborted: bool,
    /// The index of the first operation that began after it was aborted, or its worker stopped running.
    pub deaf_from: Option<usize>,
    /// The other side's windows that it has opened.
    pub grants: Vec<(usize, Arc<Grant>)>,
}

pub struct Connection {
    pub link: Link,
    pub methods: Vec<Method>,
    pub ends: [End; 2],
    /// The steps of the handshake that have been taken.
    pub steps: usize,
    /// What each side has granted the other in it.
    pub credit: [Cost; 2],
}

pub struct Window {
    pub worker: usize,
    /// It starts with the word for atomic operations.
    pub buffer: Buffer,
    pub _stamp: Arc<[AtomicU64; 2]>,
    /// The bytes, and the bits of the word, that operations have been given.
    pub used: usize,
    pub bits: u32,
    /// Its bytes at the revocation.
    pub revoked: Option<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct Message {
    /// These two tell it from every other message of the run.
    pub tag: u64,
    pub len: usize,
    pub mode: SendMode,
    /// An active message's.
    pub header_len: Option<usize>,
    pub is_notification: bool,
    /// Its sender has demanded its memory back at once, so its receive may fail.
    pub is_snatched: bool,
    /// A flush or a close has said that the peer's worker has it.
    pub is_promised: bool,
    /// A receive, a claim or a handler has matched it at some time, and which has it now.
    pub has_matched: bool,
    pub taker: Option<usize>,
    /// A receive that had matched it has reached its deadline, and may have left it with its sender.
    pub has_timed_out: bool,
    pub is_discarded: bool,
    /// The end of a scope waits for it, and its receiver may have taken it in for that reason.
    pub is_awaited: bool,
    pub may_be_taken_in: bool,
    /// The index of the first operation that began after it was last given back.
    pub given_back: Option<usize>,
    /// The least room among the receives that have given it back.
    pub kept: usize,
}

#[derive(Clone, Debug)]
pub struct Receive {
    pub filter: Match,
    pub has_deadline: bool,
    /// The send that it has matched.
    pub message: Option<usize>,
    pub is_abandoned: bool,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Send(Message),
    Receive(Receive),
    Open {
        window: usize,
    },
    /// A put or a get has its `slot` to itself, or is behind a fence.
    Access {
        window: usize,
        action: Action,
        slot: Range<usize>,
    },
    /// An atomic addition of `1 << bit`.
    Add {
        window: usize,
        bit: u32,
    },
    Flush,
    /// Of every peer, if it names none.
    FlushOneSided,
    Close,
}

pub struct Operation {
    pub kind: Kind,
    pub worker: usize,
    /// `None` if it concerns any peer, or all.
    pub at: Option<At>,
    /// Its entry, until that is released.
    pub id: Option<OpId>,
    pub buffer: Option<Buffer>,
    pub is_cancelled: bool,
    /// Its program will look at the result.
    pub is_watched: bool,
    pub outcome: Option<Result<(), ErrorKind>>,
}

impl Operation {
    pub fn is_ok(&self) -> bool {
        self.outcome == Some(Ok(()))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }

    pub fn message(&self) -> Option<&Message> {
        if let Kind::Send(message) = &self.kind { Some(message) } else { None }
    }
}

/// The workers come first, so that they are dropped before the memory that they were lent.
pub struct World {
    pub workers: Vec<Worker>,
    pub connections: Vec<Connection>,
    pub windows: Vec<Window>,
    /// In the order of their start.
    pub operations: Vec<Operation>,
    /// Those that have ended within their call, each with its value, and are yet to be checked.
    pub ended: Vec<(usize, u64)>,
    /// A message's length is below one of these, and its send has one of these modes.
    pub lengths: [usize; 3],
    pub modes: [SendMode; 3],
    pub now: Duration,
    pub rng: Rng,
    pub trace: Vec<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        // Its faults are made on purpose, and their warnings would bury the report of a failure.
        ucr_transports::logging::choose_level(tracing::level_filters::LevelFilter::OFF);
        let (connections, windows, operations, ended, now, trace) = Default::default();
        let (workers, mut rng) = (Vec::new(), Rng::with_seed(seed));
        let lengths =
            [(); 3].map(|()| rng.choice([8, 64, 300, 2500, 9000, LONGEST_BYTES]).unwrap());
        let modes = [SendMode::Standard, SendMode::Buffered, SendMode::Synchronous];
        let modes = [2, 2, 3].map(|count| modes[rng.usize(..count)]);
        let mut world = Self {
            workers,
            connections,
            windows,
            operations,
            ended,
            lengths,
            modes,
            now,
            rng,
            trace,
        };
        for index in 0..world.pick(&[2, 2, 3, 4]) {
            let settings = Settings {
                rendezvous_from: {
                    let size = world.pick(&[None, None, None, Some(0), Some(5000)]);
                    crate::config::Thresholds { intra: size, inter: size }
                },
                adaptive: world.rng.bool(),
                is_crowded: seed % 16 == 15,
                budget_bytes: world.pick(&[0, 12 << 10, 30 << 10, 60 << 10, 4 << 20, 1 << 28]),
                peer_bytes: world.pick(&[0, 2 << 10, 40 << 10, 1 << 20, 1 << 20]),
                peer_announcements: world.pick(&[1, 40, 1000]),
                close_timeout: Duration::from_secs(world.pick(&[1, 10, 1000])),
                most_unread_answers: MOST_UNREAD_ANSWERS,
                rewinds_from: [1, 3000, usize::MAX][seed as usize % 3],
                check_memory: |_| Ok(()),
            };
            note!(world, "worker {index}: {settings:?}");
            let windows = Arc::new(Windows::default());
            let node = Node::new(WorkerId(index), settings, windows, world.rng.u64(..));
            world.workers.push(Worker { node: Some(node), life: Life::Running, settings });
        }
        world
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn node(&mut self, worker: usize) -> &mut Node {
        self.workers[worker].node.as_mut().expect("the script calls a worker that is gone")
    }

    pub fn is_running(&self, worker: usize) -> bool {
        self.workers[worker].life == Life::Running
    }

    pub fn end(&self, at: At) -> &End {
        &self.connections[at.0].ends[at.1]
    }

    pub fn end_mut(&mut self, at: At) -> &mut End {
        &mut self.connections[at.0].ends[at.1]
    }

    pub fn ends(&self) -> impl Iterator<Item = At> + use<> {
        (0..self.connections.len() * 2).map(|index| At(index / 2, index % 2))
    }

    /// The ends that a worker knows of, each with its id there.
    pub fn ends_of(&self, worker: usize) -> Vec<(At, PeerId)> {
        let own = self.ends().filter(|&at| self.end(at).worker == worker);
        own.filter_map(|at| Some((at, self.end(at).id?))).collect()
    }

    /// The node of an end that its worker knows of, and its id there.
    pub fn endpoint(&mut self, at: At) -> (&mut Node, PeerId) {
        let &End { worker, id, .. } = self.end(at);
        (self.node(worker), id.expect("the script uses an end that nobody knows"))
    }

    pub fn message(&mut self, index: usize) -> &mut Message {
        let Kind::Send(message) = &mut self.operations[index].kind else { unreachable!() };
        message
    }

    /// Records an operation that a call has started or refused, and returns its index.
    pub fn record(
        &mut self,
        (worker, at): (usize, Option<At>),
        kind: Kind,
        buffer: Option<Buffer>,
        started: Result<Started>,
    ) -> usize {
        let index = self.operations.len();
        let (id, outcome, value) = match started {
            Ok(Started::Pending(id)) => (Some(id), None, 0),
            Ok(Started::Done(info, _)) => (None, Some(Ok(())), info.tag),
            Err(error) => (None, Some(Err(error.seen().kind())), 0),
        };
        let memory = buffer.as_ref().map(|it| (it.len(), it.shape));
        note!(self, "  #{index} of worker {worker} at {at:?}: {kind:?} in {memory:?}");
        self.ended.extend(outcome.map(|_| (index, value)));
        let (is_cancelled, is_watched) = (false, id.is_none() || self.rng.u8(..4) > 0);
        let it = Operation { kind, worker, at, id, buffer, is_cancelled, is_watched, outcome };
        self.operations.push(it);
        index
    }

    /// The same for a call on an endpoint.
    pub fn start(
        &mut self,
        at: At,
        kind: Kind,
        buffer: Option<Buffer>,
        call: impl FnOnce(&mut Node, PeerId) -> Result<Started>,
    ) {
        let (node, id) = self.endpoint(at);
        let started = call(node, id);
        self.record((self.end(at).worker, Some(at)), kind, buffer, started);
    }

    /// The ends that an operation concerns.
    pub fn concerned(&self, index: usize) -> Vec<At> {
        let Operation { worker, at, .. } = self.operations[index];
        let own = self.ends_of(worker).into_iter().map(|(own, _)| own);
        own.filter(|&own| at.is_none_or(|at| at == own)).collect()
    }

    /// The operations on one end that began before the one with this index.
    pub fn before(&self, index: usize, at: At) -> impl Iterator<Item = (usize, &Operation)> {
        self.operations[..index].iter().enumerate().filter(move |(_, it)| it.at == Some(at))
    }
}
