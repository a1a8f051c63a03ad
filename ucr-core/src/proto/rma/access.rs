//! What a one-sided operation does, and what a key allows.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU32, AtomicU64};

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
    pub(super) code: u8,
    pub(super) width: usize,
    pub(super) operand: u64,
    pub(super) expected: u64,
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
    #[inline(always)]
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
    Err(outside(offset, len, size))
}

#[cold]
fn outside(offset: usize, len: usize, size: usize) -> Error {
    let text = format!("{len} bytes at offset {offset} lie outside a window of {size}");
    Error::new(ErrorKind::Access, text)
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// A put that is done when it has taken effect.
    Put,
    /// A put that is done when its memory may be reused. Only a flush tells that it has taken effect.
    PostedPut,
    Get,
    Atomic(Update),
}

/// The value by which a peer that reaches a window directly knows that it has not been revoked.
pub fn stamp(key: u128) -> u64 {
    key as u64 | 1
}
