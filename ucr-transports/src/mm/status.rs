//! What one side says about itself, for the other to read without waiting for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::sync::{AtomicU64, fence};

/// Words that one side writes and the other only reads. All zeros is a side that has not started.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Status {
    withdrawals: AtomicU64,
    reading: AtomicU64,
    /// Counts two steps each time this side moves a window that the peer has opened.
    moves: AtomicU64,
    /// The peer's steps whose frames this side has read.
    heard: AtomicU64,
    accessing: Line,
}

/// A word that is written often, on a cache line of its own.
#[derive(Default)]
#[repr(C, align(64))]
struct Line(AtomicU64);

/// A store-load barrier. With `other_fences`, the other side's `membarrier` makes it one.
#[inline(always)]
fn barrier(other_fences: bool) {
    if other_fences { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

impl Status {
    /// Tells the peer that what it copies out of this process from now on may be rubbish, if it
    /// has been announced already.
    pub fn withdraw(&self) {
        self.set_withdrawals(self.withdrawals.load(Relaxed).saturating_add(1));
    }

    /// The same for all that this side will ever announce, since it ends the connection.
    pub fn withdraw_for_good(&self) {
        self.set_withdrawals(u64::MAX);
    }

    /// Whether this side has ended the connection.
    pub fn has_withdrawn_for_good(&self) -> bool {
        self.withdrawals() == u64::MAX
    }

    fn set_withdrawals(&self, count: u64) {
        self.withdrawals.store(count, Relaxed);
        // Orders the store before this side reuses the memory; pairs with `withdrawals`.
        fence(SeqCst);
    }

    /// The count of withdrawals, read after whatever the caller has copied so far.
    pub fn withdrawals(&self) -> u64 {
        // Pairs with the fence in `set_withdrawals`: a copy that saw reused memory sees the new count.
        fence(Acquire);
        self.withdrawals.load(Relaxed)
    }

    /// Says whether this side takes frames. A side that stops must then empty the ring once more.
    pub fn set_reading(&self, reading: bool) {
        self.reading.store(reading.into(), Relaxed);
        // Pairs with the fence in `is_reading`: that last look sees each frame that it vouched for.
        fence(SeqCst);
    }

    /// Whether this side will take every frame that the caller has put in the ring, if it lives.
    pub fn is_reading(&self) -> bool {
        // Pairs with the fence in `set_reading`.
        fence(SeqCst);
        self.reading.load(Relaxed) != 0
    }

    /// Takes a step of moving a window, and returns the count of steps. After the first the peer
    /// begins no access, and after the second an access that it had begun may be lost.
    ///
    /// Where the peer leaves its barriers to this side, a heavy one must follow.
    pub fn step_move(&self) -> u64 {
        let steps = self.moves.load(Relaxed).wrapping_add(1);
        self.moves.store(steps, Relaxed);
        // Pairs with the barriers in `begin_access` and `end_access`.
        fence(SeqCst);
        steps
    }

    /// How many steps of moving windows this side has taken.
    #[inline(always)]
    pub fn moves(&self) -> u64 {
        self.moves.load(Relaxed)
    }

    /// Says that this side has read the peer's frames up to this step. It orders nothing.
    pub fn set_heard(&self, steps: u64) {
        self.heard.store(steps, Relaxed);
    }

    /// What [`set_heard`](Self::set_heard) has said.
    pub fn heard(&self) -> u64 {
        self.heard.load(Relaxed)
    }

    /// Whether this side is in the middle of an access to one of the peer's windows.
    pub fn is_accessing(&self) -> bool {
        // Acquire: pairs with the store in `end_access`, so that what it wrote is seen.
        self.accessing.0.load(Acquire) != 0
    }

    /// Begins an access to a window of `owner`, unless that has taken steps beyond those `heard` of.
    #[inline(always)]
    pub fn begin_access(&self, owner: &Self, heard: u64, owner_fences: bool) -> bool {
        self.accessing.0.store(1, Relaxed);
        // Pairs with the one in `step_move`: the owner sees this access, or this side the step.
        barrier(owner_fences);
        let may_begin = owner.moves() == heard;
        if !may_begin {
            self.accessing.0.store(0, Relaxed);
        }
        may_begin
    }

    /// Ends an access, and tells whether it was over before the owner began to copy the window.
    #[inline(always)]
    pub fn end_access(&self, owner: &Self, heard: u64, owner_fences: bool) -> bool {
        // Pairs with the one in `step_move`: the owner's copy sees the access, or this side the step.
        barrier(owner_fences);
        let in_time = owner.moves().wrapping_sub(heard) < 2;
        // Release: pairs with the load in `is_accessing`.
        self.accessing.0.store(0, Release);
        in_time
    }
}
