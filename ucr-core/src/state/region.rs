//! Memory that one-sided operations reach, at its owner and at their origin.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU32, AtomicU64};

use ucr_transports::cma::Process;
use ucr_transports::sys::mapping::Mapping;

use ucr_transports::verbs::{Registration, RemoteMemory};

use super::id::{OpId, PeerId};
use crate::error::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// What a window's key allows.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 2;
        /// Atomic operations.
        const ATOMIC = 4;
    }
}

/// An atomic operation on a 32- or 64-bit word. Each returns the word's old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds, wrapping around. `Add(0)` reads.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores the value.
    Swap(W),
    /// Stores `new` if the word equals `expected`.
    CompareSwap {
        /// The value that the word must have.
        expected: W,
        /// The value that it then gets.
        new: W,
    },
}

/// An [`Atomic`] of either width, as it travels.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub code: u64,
    pub width: usize,
    pub operand: u64,
    pub expected: u64,
}

impl Update {
    #[inline]
    pub fn new<W>(atomic: Atomic<W>, widen: fn(W) -> u64) -> Self {
        let (code, operand, expected) = match atomic {
            Atomic::Add(operand) => (0, operand, 0),
            Atomic::And(operand) => (1, operand, 0),
            Atomic::Or(operand) => (2, operand, 0),
            Atomic::Xor(operand) => (3, operand, 0),
            Atomic::Swap(operand) => (4, operand, 0),
            Atomic::CompareSwap { expected, new } => (5, new, widen(expected)),
        };
        Self { code, width: size_of::<W>(), operand: widen(operand), expected }
    }

    /// Applies the update, and returns the old value. `None` if it or the alignment is wrong.
    ///
    /// # Safety
    /// `word` must be writable for `width` bytes, with no Rust reference to them.
    #[inline]
    pub unsafe fn apply(self, word: *mut u8) -> Option<u64> {
        macro_rules! apply {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: the word is aligned, and the caller vouches for the rest.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $word;
                // AcqRel: pairs with other updates, so that a word can serve as a lock.
                u64::from(match self.code {
                    0 => word.fetch_add(operand, AcqRel),
                    1 => word.fetch_and(operand, AcqRel),
                    2 => word.fetch_or(operand, AcqRel),
                    3 => word.fetch_xor(operand, AcqRel),
                    4 => word.swap(operand, AcqRel),
                    5 => word
                        .compare_exchange(self.expected as $word, operand, AcqRel, Acquire)
                        .unwrap_or_else(|old| old),
                    _ => return None,
                })
            }};
        }
        match self.width {
            4 if word.addr().is_multiple_of(4) => Some(apply!(AtomicU32, u32)),
            8 if word.addr().is_multiple_of(8) => Some(apply!(AtomicU64, u64)),
            _ => None,
        }
    }
}

/// One piece of a batch. All three fields are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The offset in the local buffer.
    pub local: usize,
    /// The offset in the window.
    pub remote: usize,
    /// The length.
    pub len: usize,
}

/// The most blocks in one batch, and the most that one peer may have asked for at once.
pub const MAX_BLOCKS: usize = 1 << 16;

/// Checks that `len` bytes at `offset` lie within a window of `size`.
#[inline]
pub fn check_range(offset: usize, len: usize, size: usize) -> Result<()> {
    if offset <= size && len <= size - offset {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Access,
        format!("{len} bytes at offset {offset} lie outside a window of {size}"),
    ))
}

/// A window at its owner, for as long as it is not revoked.
pub struct Region {
    pub start: *mut u8,
    pub len: usize,
    pub access: Access,
    /// Lets local peers map it.
    pub file: Option<OwnedFd>,
    /// Two words, of which the first holds [`seal`] until the window is revoked.
    pub seal: *const AtomicU64,
    /// Let peers on rc reach it: one for each port.
    pub exposures: RefCell<Vec<(Registration, RemoteMemory)>>,
    /// The connected peers that have opened it, and whether each was given a file that it can write.
    pub holders: RefCell<BTreeMap<PeerId, bool>>,
}

/// The value by which a peer that reads a window directly knows that it is still there.
pub fn seal(token: u128) -> u64 {
    token as u64 | 1
}

/// The seal and the word beside it, which a read by CMA takes along.
pub const SEAL_BYTES: usize = 16;

/// Where the seal lies in a window's file: on a cache line of its own, after the data.
pub fn seal_offset(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(128).filter(|&offset| offset < isize::MAX as usize - 128)
}

impl Region {
    /// The address of a range, if the window has it and allows `access`.
    pub fn reach(&self, access: Access, offset: u64, len: usize) -> Option<*mut u8> {
        check_range(offset as usize, len, self.len)
            .ok()
            .filter(|()| self.access.contains(access))?;
        Some(self.start.wrapping_add(offset as usize))
    }
}

/// How an origin reaches a window without its owner's help.
pub enum Reach {
    /// Not at all.
    Frames,
    /// Through a mapping, as far as that `allows`: not at all once it has failed to follow a move.
    Mapped { mapping: Mapping, seal_offset: usize, allows: Cell<Access> },
    /// By CMA, for reading. The seal serves as the process's beacon.
    Cma { process: Process, address: u64 },
}

/// A window at an origin.
pub struct Grant {
    pub token: u128,
    pub len: usize,
    pub access: Access,
    pub reach: Reach,
    /// How RDMA reaches it, and on which of the peer's rc links that was asked.
    pub rdma: Cell<(Option<RemoteMemory>, u32)>,
    /// The request for its file after a move. Operations wait for that, to need the owner only once.
    pub remapping: Cell<Option<OpId>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Put,
    Get,
    Atomic(Update),
}

/// A one-sided operation that could not be done on the spot.
pub struct OneSided {
    pub grant: Rc<Grant>,
    pub action: Action,
    /// Offset and length in the window of each nonempty block. The memory has them in this order.
    pub ranges: Vec<(usize, usize)>,
    pub serial: u64,
    /// Its first frame has left, or is about to.
    pub issued: bool,
    /// The range that the next frame is for, and how much of it has been put.
    pub next: (usize, usize),
    /// Bytes put or got.
    pub moved: usize,
    /// It is a put whose link failed under it, so only its key is being checked.
    pub in_doubt: bool,
}

/// An entry of a peer's queue of one-sided operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Operation(OpId),
    /// Nothing after it starts until everything before it has taken effect.
    Fence,
    Notify(OpId),
    Flush(OpId),
}

#[derive(Default)]
pub struct OneSidedQueue {
    pub steps: VecDeque<Step>,
    pub in_flight: usize,
    pub blocks_in_flight: usize,
    /// The latest failure, and the serial numbers of the notifications that failures withhold: from
    /// the failed operation's to the last that was waiting then.
    pub failure: Option<(RangeInclusive<u64>, Error)>,
    /// The windows that are open, and the steps of moving them that the owner has reported.
    pub grants: Vec<Weak<Grant>>,
    pub moves_heard: u64,
}
