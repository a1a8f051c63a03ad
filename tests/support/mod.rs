//! What the suites share above the test kit: ranks with workers that know one another.
#![allow(dead_code, reason = "each suite uses a part")]

pub mod packs;
pub mod posts;
pub mod threadless;

use std::fmt::Debug;
use std::ops::Deref;
use std::time::{Duration, Instant};

use ucr::{Address, Context, Endpoint, ErrorKind, Lane, Match, Request, Worker};
use ucr_testkit::{Rank, check, pattern};

/// A length that every lane sends eagerly.
pub const SMALL: usize = 200;
/// A length that waits for its receive on every lane, and is no multiple of any chunk.
pub const LARGE: usize = (1 << 20) + 13;
/// Long enough for something that must not happen to happen on a quiet machine.
pub const MOMENT: Duration = Duration::from_millis(30);

/// A rank with a worker and everybody's address.
pub struct Member<'r> {
    pub rank: &'r Rank,
    pub worker: Worker,
    pub addresses: Vec<Address>,
}

impl<'r> Member<'r> {
    /// Every rank must call this.
    pub fn join(rank: &'r Rank) -> Self {
        Self::with(rank, Context::new().unwrap())
    }

    /// Like [`join`](Self::join), in a context with the caller's settings.
    pub fn with(rank: &'r Rank, context: Context) -> Self {
        let worker = context.worker().unwrap();
        let all = rank.allgather(&worker.address().to_bytes());
        let addresses = all.iter().map(|bytes| Address::from_bytes(bytes).unwrap()).collect();
        Self { rank, worker, addresses }
    }

    /// An endpoint to `rank` that has finished its wire-up.
    pub fn connect(&self, rank: usize) -> Endpoint {
        let endpoint = self.worker.connect(&self.addresses[rank]).unwrap();
        endpoint.connected().wait().0.unwrap();
        endpoint
    }

    pub fn progress(&self) {
        self.worker.progress().unwrap();
    }

    /// Progresses for `time`.
    pub fn linger(&self, time: Duration) {
        let result = self.worker.progress_until(Some(Instant::now() + time), || false);
        assert_eq!(kind(result), ErrorKind::TimedOut);
    }

    /// A barrier outside the library, during which the worker progresses.
    pub fn sync(&self) {
        self.rank.barrier_while(|| self.progress());
    }

    /// Progresses until a note from `rank` arrives.
    pub fn hear(&self, rank: usize) -> Vec<u8> {
        self.rank.hear_while(rank, || self.progress())
    }

    /// Progresses until a message that `wanted` matches is there, without receiving it.
    pub fn await_arrival(&self, wanted: Match) -> ucr::Received {
        loop {
            match self.worker.probe(wanted).unwrap() {
                Some(info) => return info,
                None => std::thread::yield_now(),
            }
        }
    }

    /// Receives the message with `tag`, which must be `len` bytes of that tag's pattern.
    #[track_caller]
    pub fn expect(&self, tag: u64, len: usize) {
        verify(self.worker.irecv(Match::tag(tag), Vec::with_capacity(len)), tag, len);
    }

    /// Sends a small and a large message to `peer`, which does the same, and checks what arrives.
    pub fn exchange(&self, peer: &Endpoint) {
        for (tag, len) in [(0xE1, SMALL), (0xE2, LARGE)] {
            let send = peer.isend(tag, pattern(tag, len));
            verify(
                self.worker.irecv(Match::tag(tag).from(peer), Vec::with_capacity(len)),
                tag,
                len,
            );
            send.wait().0.unwrap();
        }
        peer.flush().unwrap();
    }
}

/// Ranks 0 and 1, connected. Rank 0 is the sender and rank 1 the receiver; a lone rank is both.
pub struct Pair<'r> {
    pub member: Member<'r>,
    pub peer: Endpoint,
}

impl<'r> Pair<'r> {
    pub fn join(rank: &'r Rank) -> Self {
        let member = Member::join(rank);
        let peer = member.connect(rank.size() - 1 - rank.index());
        member.sync();
        Self { member, peer }
    }

    pub fn sends(&self) -> bool {
        self.rank.index() == 0
    }

    pub fn receives(&self) -> bool {
        self.rank.index() == self.rank.size() - 1
    }

    /// Starts sending `len` bytes of the pattern of `tag`, on the sender.
    pub fn offer(&self, tag: u64, len: usize) -> Option<Request<(), Vec<u8>>> {
        self.sends().then(|| self.peer.isend(tag, pattern(tag, len)))
    }

    /// Posts a receive with room for `len` bytes, on the receiver.
    pub fn post(&self, wanted: Match, len: usize) -> Option<Request<ucr::Received, Vec<u8>>> {
        self.receives().then(|| self.worker.irecv(wanted, Vec::with_capacity(len)))
    }

    /// Moves one checked message from the sender to the receiver.
    #[track_caller]
    pub fn transfer(&self, tag: u64, len: usize) {
        let send = self.offer(tag, len);
        if self.receives() {
            self.expect(tag, len);
        }
        finish(send);
    }
}

impl<'r> Deref for Pair<'r> {
    type Target = Member<'r>;

    fn deref(&self) -> &Member<'r> {
        &self.member
    }
}

/// Payload bytes that `lane` carried to and from `peer`.
pub fn carried(peer: &Endpoint, lane: Lane) -> usize {
    let traffic = peer.lanes().traffic(lane);
    (traffic.sent + traffic.received) as usize
}

/// Waits for a receive, which must bring `len` bytes of the pattern of `tag`.
#[track_caller]
pub fn verify(request: Request<ucr::Received, Vec<u8>>, tag: u64, len: usize) {
    let (received, bytes) = request.wait();
    let received = received.unwrap();
    assert_eq!((received.tag, received.len, bytes.len()), (tag, len, len));
    check(tag, &bytes);
}

/// Waits for requests, which must succeed.
#[track_caller]
pub fn finish<T, B>(requests: impl IntoIterator<Item = Request<T, B>>) {
    for request in requests {
        request.wait().0.unwrap();
    }
}

/// The kind of an error that must be there.
#[track_caller]
pub fn kind<T: Debug>(result: ucr::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}
