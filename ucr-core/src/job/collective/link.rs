//! The messages of collectives, and what happens when one cannot be delivered.
//!
//! All ranks call the same collectives in the same order, so the next message from a rank is always
//! the one that is due. Its tag only serves to catch ranks that disagree.
//!
//! A rank whose collective fails sends a notice to the ranks a power of two away on either side.
//! Every wait looks for notices, and fails in turn, so that the news reaches ranks that only wait
//! for the living. Nobody watches a rank that it does not wait for: leaving early is no failure.

use std::cell::{Cell, OnceCell};
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use siphasher::sip::SipHasher13;

use super::distances;
use crate::api::buffer::as_bytes;
use crate::job::card::{CARD_LEN, job_error};
use crate::job::roster::Roster;
use crate::state::id::Space;
use crate::{Endpoint, Error, ErrorKind, Lane, Match, Plain, Received, Request, Result};

// A tag holds the job's id, then the notice bit, then the call's signature or the notice's kind.
const NOTICE: u64 = 1 << 31;
const SIGNATURE: u64 = NOTICE - 1;
const JOB: u64 = !(NOTICE | SIGNATURE);

/// A blocking receive is the quickest, but one that times out halfway moves to a copy of its buffer.
const SHORT_BYTES: usize = 16 << 10;
/// How often a wait looks for a notice.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A rank may have left because of another's failure. A notice with the true cause gets this long.
const NOTICE_GRACE: Duration = Duration::from_millis(200);
/// The most bytes of text in a notice, which must be small enough to go at once on any lane.
const MAX_NOTICE: usize = 900;
/// The kinds of error that a notice carries, by index. Any other arrives as the first.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Job, ErrorKind::PeerLost, ErrorKind::Closed, ErrorKind::Unreachable];

/// What all ranks must agree on in one collective.
#[derive(Clone, Copy)]
pub struct Call {
    name: &'static str,
    signature: u64,
}

impl Call {
    #[inline]
    pub fn new(name: &'static str, bytes: usize, root: usize) -> Self {
        let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = name.bytes().map(u64::from).chain([root as u64, bytes as u64]).fold(0, mix);
        Self { name, signature: hash >> SIGNATURE.leading_zeros() }
    }
}

struct Peer {
    endpoint: Endpoint,
    /// Other lanes may keep the end of what `try_send` took until the worker next progresses, which
    /// may be long after the collective has returned.
    shares_memory: bool,
}

/// A job's connections in the collectives' tag space.
pub struct Links {
    job: u64,
    /// By rank. An endpoint is here once it is connected.
    peers: Vec<OnceCell<Peer>>,
    /// Kept between waits, so that a quick one never reads the clock.
    next_look: Cell<Instant>,
    failure: OnceCell<Error>,
}

impl Links {
    pub fn new(table: &[u8]) -> Self {
        Self {
            job: SipHasher13::new().hash(table) & JOB,
            peers: table.chunks(CARD_LEN).map(|_| OnceCell::new()).collect(),
            next_look: Cell::new(Instant::now()),
            failure: OnceCell::new(),
        }
    }

    #[inline]
    pub fn run(
        &self,
        roster: &Roster,
        call: Call,
        algorithm: impl FnOnce(&Link<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let (rank, size, tag) = (roster.seat.rank, roster.seat.size, self.job | call.signature);
        let link = Link { rank, size, tag, name: call.name, links: self, roster };
        // A panic leaves messages half exchanged, which a later call would take for its own.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| algorithm(&link)));
        let failure = match &outcome {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => failure.clone(),
            Err(_) => job_error(format!("{} failed: rank {rank} panicked in it", call.name)),
        };
        link.announce(self.failure.get_or_init(|| failure));
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}

/// One rank's view of one collective.
pub struct Link<'a> {
    pub rank: usize,
    pub size: usize,
    tag: u64,
    name: &'static str,
    links: &'a Links,
    roster: &'a Roster,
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

    #[inline]
    pub fn send<T: Plain>(&self, to: usize, data: &[T]) -> Result<()> {
        self.send_bytes(to, as_bytes(data))
    }

    #[inline]
    pub fn recv<T: Plain>(&self, from: usize, data: &mut [T]) -> Result<()> {
        self.recv_bytes(from, as_bytes_mut(data))
    }

    /// Sends and receives at once, so that a cycle of ranks cannot deadlock.
    #[inline]
    pub fn exchange<T: Plain>(
        &self,
        to: usize,
        outgoing: &[T],
        from: usize,
        incoming: &mut [T],
    ) -> Result<()> {
        self.exchange_bytes(to, as_bytes(outgoing), from, as_bytes_mut(incoming))
    }

    // These three hold the engine's inlined fast paths, and so are not compiled for each type.
    fn send_bytes(&self, to: usize, data: &[u8]) -> Result<()> {
        if self.try_send(to, data)? {
            return Ok(());
        }
        let peer = &self.peer(to)?.endpoint;
        peer.worker().scope(|scope| self.wait(to, scope.isend(peer, self.tag, data)))
    }

    fn recv_bytes(&self, from: usize, data: &mut [u8]) -> Result<()> {
        let (peer, len) = (&self.peer(from)?.endpoint, data.len());
        if len > SHORT_BYTES {
            return peer.worker().scope(|scope| {
                let received = self.wait(from, scope.irecv(self.next_from(peer), data))?;
                self.verify(from, received, len)
            });
        }
        loop {
            match peer.worker().recv_until(self.next_from(peer), data, self.links.next_look.get()) {
                Ok(received) => return self.verify(from, received, len),
                Err(error) if error.kind() == ErrorKind::TimedOut && peer.status().is_ok() => {
                    self.look()?;
                }
                Err(error) => return Err(self.blame(from, &error)),
            }
        }
    }

    fn exchange_bytes(
        &self,
        to: usize,
        outgoing: &[u8],
        from: usize,
        incoming: &mut [u8],
    ) -> Result<()> {
        if self.try_send(to, outgoing)? {
            return self.recv_bytes(from, incoming);
        }
        let (target, source) = (&self.peer(to)?.endpoint, &self.peer(from)?.endpoint);
        let len = incoming.len();
        source.worker().scope(|scope| {
            let receive = scope.irecv(self.next_from(source), incoming);
            let send = scope.isend(target, self.tag, outgoing);
            self.verify(from, self.wait(from, receive)?, len)?;
            self.wait(to, send)
        })
    }

    #[inline]
    fn try_send(&self, to: usize, data: &[u8]) -> Result<bool> {
        let Peer { endpoint, shares_memory: true } = self.peer(to)? else { return Ok(false) };
        endpoint.try_send(self.tag, data).map_err(|error| self.blame(to, &error))
    }

    #[inline]
    fn next_from(&self, peer: &Endpoint) -> Match {
        Match::masked(self.links.job, JOB | NOTICE).from(peer)
    }

    #[inline]
    fn peer(&self, rank: usize) -> Result<&Peer> {
        self.links.peers[rank].get().map_or_else(|| self.connect(rank), Ok)
    }

    /// Waits for the connection, so that a rank which sends and exits leaves nothing in a queue.
    #[cold]
    fn connect(&self, rank: usize) -> Result<&Peer> {
        let peer = self.roster.endpoint(rank).map_err(|error| self.blame(rank, &error))?;
        // A peer that has already gone may have left what is due. If not, the transfer will tell.
        let _ = self.outcome(peer.connected())?;
        let shares_memory = peer.lanes().message == Some(Lane::Mm);
        let endpoint = peer.in_space(Space::Collective);
        Ok(self.links.peers[rank].get_or_init(|| Peer { endpoint, shares_memory }))
    }

    fn wait<T, B>(&self, rank: usize, request: Request<T, B>) -> Result<T> {
        self.outcome(request)?.map_err(|error| self.blame(rank, &error))
    }

    /// The request's result, unless a notice comes first.
    fn outcome<T, B>(&self, mut request: Request<T, B>) -> Result<Result<T>> {
        loop {
            match request.wait_until(self.links.next_look.get()) {
                Ok((result, _)) => return Ok(result),
                Err(pending) => request = pending,
            }
            self.look()?;
        }
    }

    #[inline]
    fn verify(&self, from: usize, received: Received, len: usize) -> Result<()> {
        if received.tag == self.tag && received.len == len {
            Ok(())
        } else {
            Err(self.disagrees(from))
        }
    }

    #[cold]
    fn disagrees(&self, rank: usize) -> Error {
        let text = format!(
            "ranks {} and {rank} disagree in {}: all ranks must call the same collectives in the \
             same order, with the same lengths and root",
            self.rank, self.name
        );
        Error::new(ErrorKind::Job, text)
    }

    /// The error to report when a transfer with `rank` has failed.
    #[cold]
    fn blame(&self, rank: usize, error: &Error) -> Error {
        let what = match error.kind() {
            ErrorKind::Truncated { .. } => return self.disagrees(rank),
            ErrorKind::Forked => return error.clone(),
            ErrorKind::Closed => "has left",
            ErrorKind::PeerLost | ErrorKind::Unreachable => "is lost",
            _ => "cannot be served",
        };
        self.notice(Instant::now() + NOTICE_GRACE).unwrap_or_else(|| {
            Error::new(error.kind(), format!("{} failed: rank {rank} {what}: {error}", self.name))
        })
    }

    #[cold]
    fn look(&self) -> Result<()> {
        let now = Instant::now();
        self.links.next_look.set(now + LOOK_INTERVAL);
        self.notice(now).map_or(Ok(()), Err)
    }

    /// Another rank's failure, if news of one arrives by `deadline`.
    fn notice(&self, deadline: Instant) -> Option<Error> {
        let worker = self.roster.worker.in_space(Space::Collective);
        let notices = Match::masked(self.links.job | NOTICE, JOB | NOTICE);
        let mut text = [0; MAX_NOTICE];
        let received = worker.recv_until(notices, &mut text, deadline).ok()?;
        let kind = KINDS.get((received.tag & SIGNATURE) as usize).unwrap_or(&KINDS[0]);
        Some(Error::new(*kind, String::from_utf8_lossy(&text[..received.len])))
    }

    /// Tells the neighbours. One that is not connected yet needs this rank to progress, which the
    /// application may never do again, so this waits for it as long as closing would.
    #[cold]
    fn announce(&self, failure: &Error) {
        let kind = KINDS.iter().position(|&kind| kind == failure.kind()).unwrap_or(0);
        let mut text = failure.to_string();
        text.truncate(text.floor_char_boundary(MAX_NOTICE));
        let neighbours = distances(self.size).flat_map(|it| [self.above(it), self.below(it)]);
        let tell = |rank| {
            let peer = self.roster.endpoint(rank).ok()?.in_space(Space::Collective);
            Some((
                peer.isend(self.links.job | NOTICE | kind as u64, text.clone()),
                peer.connected(),
            ))
        };
        let told: Vec<_> = neighbours.filter_map(tell).collect();
        let worker = &self.roster.worker;
        let deadline = Instant::now().checked_add(worker.context().config().close_timeout);
        // The failure is reported whether or not the neighbours could be told.
        let _ = worker.progress_until(deadline, || {
            told.iter().all(|(send, connected)| send.is_done() && connected.is_done())
        });
    }
}

#[inline]
fn as_bytes_mut<T: Plain>(items: &mut [T]) -> &mut [u8] {
    // SAFETY: all bytes of a `Plain` value are initialized, and any bytes are one.
    unsafe { std::slice::from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(items)) }
}
