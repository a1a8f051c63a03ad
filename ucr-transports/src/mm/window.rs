//! Reaching a peer's window by loads and stores, and pausing that while its owner moves it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use super::lane::MmLane;
use crate::lane::AnyLane;
use crate::sys::mapping::Mapping;

/// The stamp, and the word beside it that a read by CMA takes along.
pub const STAMP_BYTES: usize = 16;

/// Where the stamp lies in the file of a window of `len` bytes: on a cache line of its own, after them.
pub fn stamp_offset(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(128).filter(|&offset| offset < isize::MAX as usize - 128)
}

/// What became of an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reached {
    /// It has taken effect.
    Done,
    /// It was not made, and has to wait or go another way.
    Not,
    /// A read was made of pages that the window has left. What it has read must not be kept.
    Stale,
    /// The window is revoked. What has been read must not be kept.
    Revoked,
    /// The owner moved the window or ended the connection in the middle of a write.
    Overtaken,
}

/// A peer's window in this address space.
#[derive(Debug)]
pub struct MappedWindow {
    mapping: Mapping,
    stamp_offset: usize,
    /// What the window's file holds at that offset until it is revoked.
    stamp: u64,
    writable: bool,
    /// False after a move that this mapping has not followed. One worker uses it, so it is relaxed.
    is_current: AtomicBool,
}

impl MappedWindow {
    /// Maps the file of a window of `len` bytes.
    pub fn new(file: OwnedFd, len: usize, stamp: u64, writable: bool) -> Option<Self> {
        let stamp_offset = stamp_offset(len)?;
        let mapping =
            Mapping::import(file.as_fd(), stamp_offset + STAMP_BYTES, writable, false).ok()?;
        Some(Self { mapping, stamp_offset, stamp, writable, is_current: true.into() })
    }

    /// The window's first byte. The address stays the same when the window moves.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// Whether the mapping shows the pages that the window had when its owner last said.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.is_current.load(Relaxed)
    }

    /// Runs `act` on the window's first byte, if it may. Unless it `writes`, it must only read.
    #[inline(always)]
    pub fn access(&self, lane: &mut AnyLane, writes: bool, act: impl FnOnce(*mut u8)) -> Reached {
        let Some(lane) = lane.downcast::<MmLane>() else { return Reached::Not };
        let (own, owner) = (lane.segment.own_status(), lane.segment.peer_status());
        let (heard, owner_fences) = (lane.moves_heard, lane.owner_fences);
        if !self.is_current()
            || writes && !(self.writable && own.begin_access(owner, heard, owner_fences))
        {
            return Reached::Not;
        }
        // Orders this after earlier operations for whoever sees it; pairs with the fence below, and
        // with the one in `Window::read`.
        fence(Release);
        act(self.mapping.start());
        fence(Acquire);
        // SAFETY: the mapping holds an aligned word there, and a relaxed load does not write.
        let stamp = unsafe { &*self.start().add(self.stamp_offset).cast::<AtomicU64>() };
        let is_stamped = stamp.load(Relaxed) == self.stamp;
        // Pairs with the fence in `step_move`: a stamp that a move has cleared shows with its steps.
        fence(Acquire);
        if !writes && owner.moves() != heard {
            Reached::Stale
        } else if writes && !own.end_access(owner, heard, owner_fences) {
            Reached::Overtaken
        } else if is_stamped {
            Reached::Done
        } else {
            Reached::Revoked
        }
    }

    /// Whether accesses have to wait for the owner's word that a move is over.
    pub fn awaits_move(lane: &mut AnyLane) -> bool {
        lane.downcast::<MmLane>()
            .is_some_and(|it| it.segment.peer_status().moves() != it.moves_heard)
    }

    /// Takes the owner's word that its moves up to this step are over.
    pub fn hear_of_moves(lane: &mut AnyLane, steps: u64) {
        if let Some(lane) = lane.downcast::<MmLane>() {
            lane.moves_heard = steps;
            lane.segment.own_status().set_heard(steps);
        }
    }

    /// Puts the window's new pages in the place of the old ones. Without them it goes out of use.
    pub fn follow(&self, file: Option<&OwnedFd>) {
        let size = self.mapping.size();
        let pages =
            file.and_then(|it| Mapping::import(it.as_fd(), size, self.writable, false).ok());
        // SAFETY: the sizes are equal, and the mapping is used only by raw pointers.
        let has_followed =
            pages.is_some_and(|pages| unsafe { pages.replace(self.start()) }.is_ok());
        self.is_current.store(has_followed, Relaxed);
    }
}

/// The owner's side of moving a window that this lane's peer may have mapped.
impl MmLane {
    /// Takes a step of a move: after the first the peer begins no access, and after the second one
    /// that it had begun may be lost. True if `membarrier` has to follow.
    pub fn step_move(&self) -> bool {
        self.segment.own_status().step_move();
        self.owner_fences && !self.is_looped()
    }

    /// The steps taken so far, and how many of them the peer has not heard of.
    pub fn moves(&self) -> (u64, u64) {
        let steps = self.segment.own_status().moves();
        (steps, steps.wrapping_sub(self.segment.peer_status().heard()))
    }

    /// Whether the peer is in the middle of a write to a window of this side.
    pub fn is_peer_writing(&self) -> bool {
        self.segment.peer_status().is_accessing()
    }
}
