//! RDMA reads and writes on one rc link, cut into pieces that the device and the queue accept.

use std::collections::VecDeque;
use std::ptr;

use super::abi::*;
use super::memory::Registration;
use super::queues::{Counters, Local, OnCompletion, SendQueue, Work};

/// The most bytes in one request, so that packets of the stream do not wait long behind it.
const MAX_REQUEST: usize = 1 << 20;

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
    /// The peer's protection domain in which `key` is valid.
    pub(super) domain: u32,
}

impl RemoteMemory {
    /// The wire form. No port has the domain 0, so two zeros name nothing.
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

/// Pieces that complete as one.
#[derive(Debug)]
pub struct Transfer {
    /// Comes back with the result.
    pub id: u64,
    /// Which way the bytes go.
    pub direction: Direction,
    /// The other side.
    pub remote: RemoteMemory,
    /// What to move. All lie in one allocation.
    pub pieces: VecDeque<Piece>,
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

/// The transfers of one link, which complete in order.
#[derive(Default)]
pub struct Transfers {
    /// Each with the registration of its pieces. Without one they bounce through the queue's slots.
    queue: VecDeque<(Transfer, Option<Registration>)>,
    /// How many of them are posted to their last piece.
    posted: usize,
    /// How many are posted at least in part.
    begun: usize,
    requests: usize,
    /// The peer's device has refused a request, and so has carried out none that came after it.
    refused: bool,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// # Safety
    /// The transfer has pieces, none of them empty, and they stay valid until its id is given back.
    pub unsafe fn add(&mut self, transfer: Transfer, registration: Option<Registration>) {
        self.queue.push_back((transfer, registration));
    }

    /// Fills `queue`, leaving a quarter of it to packets.
    pub fn pump(&mut self, queue: &mut SendQueue, limits: Limits, counters: &mut Counters) {
        while !queue.is_full() && 4 * self.requests < 3 * queue.depth() {
            let Some((transfer, registration)) = self.queue.get_mut(self.posted) else { return };
            let Some(piece) = transfer.pieces.front_mut() else { return };
            let reads = transfer.direction == Direction::Read;
            let alone = reads && limits.soft_roce;
            if alone && self.requests > 0 {
                return;
            }
            let most = match registration {
                None => queue.slot_size(),
                Some(_) if alone => MAX_SOFT_READ,
                Some(_) if limits.soft_roce => MAX_SOFT_WRITE,
                Some(_) => MAX_REQUEST,
            };
            let (start, len) = (piece.local, piece.len.min(most).min(limits.max_message.max(1)));
            let remote_addr = transfer.remote.address.wrapping_add(piece.remote);
            (piece.local, piece.len) = (start.wrapping_add(len), piece.len - len);
            piece.remote += len as u64;
            transfer.pieces.pop_front_if(|piece| piece.len == 0);
            let last = transfer.pieces.is_empty();

            let mut on_completion = OnCompletion { piece: Some(last), ..OnCompletion::default() };
            let local = if let Some(registration) = registration {
                if reads {
                    crate::sys::memcheck::mark_initialized(std::ptr::slice_from_raw_parts(
                        start, len,
                    ));
                }
                let (addr, lkey) = (start.expose_provenance() as u64, registration.local_key());
                Local::Registered(ibv_sge { addr, length: len as u32, lkey })
            } else if reads {
                on_completion.copy_to = Some(ptr::slice_from_raw_parts_mut(start, len));
                Local::Slot(len)
            } else {
                // SAFETY: `add` was promised that the piece is valid, and the slot is ours.
                unsafe { ptr::copy_nonoverlapping(start, queue.next_slot(len).as_mut_ptr(), len) };
                Local::Slot(len)
            };
            let opcode = if reads { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
            let remote = rdma_t { remote_addr, rkey: transfer.remote.key };
            let work = Work { opcode, local, remote, signal: last || alone, on_completion };
            // SAFETY: the transfer stays in `self.queue` until this request is retired or halted.
            unsafe { queue.push(work, counters) };
            self.requests += 1;
            self.begun = self.posted + 1;
            self.posted += usize::from(last);
        }
    }

    /// Notes a completed request, and gives the transfer's id if that was its `last`.
    pub fn complete(&mut self, last: bool) -> Option<u64> {
        self.requests -= 1;
        self.posted -= usize::from(last);
        self.begun -= usize::from(last);
        self.queue.pop_front_if(|_| last).map(|(transfer, _)| transfer.id)
    }

    /// Notes that the peer's device has refused a request of the oldest transfer.
    pub fn refuse(&mut self) {
        self.refused = true;
    }

    /// The unfinished transfers. Their queue pair must be halted.
    pub fn abandon(self) -> Vec<(u64, Ending)> {
        let begun = if self.refused { self.begun.min(1) } else { self.begun };
        let ending = |place| if place < begun { Ending::Interrupted } else { Ending::Untouched };
        self.queue.iter().enumerate().map(|(place, (it, _))| (it.id, ending(place))).collect()
    }
}
