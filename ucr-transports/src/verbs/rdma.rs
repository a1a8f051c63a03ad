//! RDMA reads and writes on one rc link, cut into pieces that the device and the queue accept.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::link::Turn;
use super::memory::Registration;
use super::pool::Pool;
use super::sends::{Local, OnCompletion, Operation, SendQueue, Work};

/// The most bytes in one request, so that packets of the stream do not wait long behind it.
const MAX_REQUEST: usize = 1 << 20;
/// For the same reason, the most requests that are posted at once.
const MOST_POSTED: usize = 24;

/// The most bytes in a read on Soft-RoCE, which sends the whole answer in one burst.
const MAX_SOFT_READ: usize = 64 << 10;

/// The most bytes in a write on Soft-RoCE. It acknowledges few packets within a request, and gives a
/// link up after seven losses without an acknowledgement, which would leave a put's outcome unknown.
const MAX_SOFT_WRITE: usize = 4 << 10;

/// What a port demands of transfers.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_message: usize,
    /// When the kernel drops part of Soft-RoCE's answer to a read, the read behind it can complete
    /// without its bytes. So there a read waits for the requests before it, and is short.
    pub soft_roce: bool,
}

/// Memory that a peer has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    pub(super) address: u64,
    pub(super) key: u32,
    /// The number that the peer's links to this side have if `key` is valid on them.
    pub(super) domain: u32,
}

impl RemoteMemory {
    /// The wire form. No link has the domain 0, so two zeros name nothing.
    pub fn to_words(self) -> [u64; 2] {
        [self.address, u64::from(self.key) | u64::from(self.domain) << 32]
    }

    /// Reads the wire form.
    pub fn from_words([address, keys]: [u64; 2]) -> Option<Self> {
        Some(Self { address, key: keys as u32, domain: (keys >> 32) as u32 }).filter(|_| keys != 0)
    }
}

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory.
    Read,
    /// To the peer's memory.
    Write,
}

/// Contiguous bytes to move.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Where they are, or go, in this process.
    pub local: *mut u8,
    /// Their offset in the remote memory.
    pub remote: u64,
    /// How many they are.
    pub len: usize,
}

// SAFETY: a piece is only a description. The bytes are touched after `Fabric::transfer`, whose caller
// lends them to the fabric, on whichever thread that runs.
unsafe impl Send for Piece {}

/// Pieces that need one registration on each side.
#[derive(Debug)]
pub struct Part {
    /// The other side.
    pub remote: RemoteMemory,
    /// What to move. All lie in one allocation.
    pub pieces: VecDeque<Piece>,
}

/// Parts that complete as one, although each may take another link.
#[derive(Debug)]
pub struct Transfer {
    /// Comes back with the result.
    pub id: u64,
    /// Which way the bytes go.
    pub direction: Direction,
    /// What to move.
    pub parts: Vec<Part>,
}

/// What became of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// All of it has moved.
    Done,
    /// None of it has, so it can be done in another way.
    Untouched,
    /// Its link failed when any part of it may have moved.
    Interrupted,
}

/// A part on its way through a link.
pub struct Moving {
    /// Comes back with the result.
    pub key: usize,
    pub direction: Direction,
    pub part: Part,
    /// That of its pieces. Without one they bounce through buffers.
    pub registration: Option<Arc<Registration>>,
}

/// The transfers of one link, which complete in order.
#[derive(Default)]
pub struct Transfers {
    queue: VecDeque<Moving>,
    /// How many of them are posted to their last piece.
    posted: usize,
    /// How many are posted at least in part.
    begun: usize,
    requests: usize,
    /// The peer's device has refused a write, and so has carried out none that came after it.
    refused: bool,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// # Safety
    /// The part has pieces, none of them empty, and they stay valid until its key is given back.
    pub unsafe fn add(&mut self, moving: Moving) {
        self.queue.push_back(moving);
    }

    /// Fills `queue`, leaving at least a quarter of it to packets.
    pub fn pump(
        &mut self,
        queue: &mut SendQueue,
        pool: &mut Pool,
        limits: Limits,
        turn: &mut Turn,
    ) {
        while let Some(Moving { direction, part, registration, .. }) =
            self.queue.get_mut(self.posted)
            && let Some(piece) = part.pieces.front_mut()
            && self.requests < MOST_POSTED.min(3 * queue.depth() / 4)
            && queue.has_room(pool)
        {
            let reads = *direction == Direction::Read;
            let alone = reads && limits.soft_roce;
            if alone && self.requests > 0 {
                return;
            }
            let most = match registration {
                None => queue.packet_size(),
                Some(_) if alone => MAX_SOFT_READ,
                Some(_) if limits.soft_roce => MAX_SOFT_WRITE,
                Some(_) => MAX_REQUEST,
            };
            let (start, len) = (piece.local, piece.len.min(most).min(limits.max_message.max(1)));
            let remote_addr = part.remote.address.wrapping_add(piece.remote);
            (piece.local, piece.len) = (start.wrapping_add(len), piece.len - len);
            piece.remote += len as u64;
            part.pieces.pop_front_if(|piece| piece.len == 0);
            let (last, bytes) = (part.pieces.is_empty(), ptr::slice_from_raw_parts_mut(start, len));

            let mut on_completion = OnCompletion { piece: Some(last), ..OnCompletion::default() };
            turn.effort.copied += if registration.is_none() { len as u64 } else { 0 };
            let local = if let Some(registration) = registration {
                if reads {
                    crate::sys::memcheck::mark_initialized(bytes);
                }
                let (addr, lkey) = (registration.translate(start.addr()), registration.local_key());
                Local::Registered(ibv_sge { addr, length: len as u32, lkey })
            } else if reads {
                on_completion.copy_to = Some(bytes);
                queue.bounce(len, pool, |_| {})
            } else {
                // SAFETY: `add` was promised that the piece is valid, and the buffer has `len` bytes.
                let fill = |it: &mut [u8]| unsafe {
                    ptr::copy_nonoverlapping(start, it.as_mut_ptr(), len)
                };
                queue.bounce(len, pool, fill)
            };
            let remote = rdma_t { remote_addr, rkey: part.remote.key };
            let operation = if reads { Operation::Read(remote) } else { Operation::Write(remote) };
            let work = Work { operation, local, signal: last || alone, on_completion };
            // SAFETY: the part stays in `self.queue` until this request is retired or halted.
            unsafe { queue.push(work, turn.counters) };
            self.requests += 1;
            self.begun = self.posted + 1;
            self.posted += usize::from(last);
        }
    }

    /// Notes a completed request, and gives the transfer's key if that was its `last`.
    pub fn complete(&mut self, last: bool) -> Option<usize> {
        self.requests -= 1;
        self.posted -= usize::from(last);
        self.begun -= usize::from(last);
        self.queue.pop_front_if(|_| last).map(|moving| moving.key)
    }

    /// Notes that the peer's device has refused a request of the oldest transfer.
    pub fn refuse(&mut self) {
        // A device may go on to later requests while it answers a read, and only then refuse that.
        self.refused = self.queue.front().is_some_and(|it| it.direction == Direction::Write);
    }

    /// The unfinished transfers. Their queue pair must be halted.
    pub fn abandon(self) -> Vec<(usize, Ending)> {
        let begun = if self.refused { self.begun.min(1) } else { self.begun };
        let ending = |place| if place < begun { Ending::Interrupted } else { Ending::Untouched };
        self.queue.iter().enumerate().map(|(place, it)| (it.key, ending(place))).collect()
    }
}
