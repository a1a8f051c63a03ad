//! Reaching a peer's window by loads and stores, and pausing that while its owner moves it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use super::lane::{MmLane, UNSHARE};
use super::pages::{CountedMapping, STAMP_BYTES, stamp_offset};
use crate::frame::Header;
use crate::lane::AnyLane;
use crate::obstacle::Obstacle;
use crate::sys::mapping::{self, Mapping};

/// How often a file is offered to a socket whose reader makes room just after each refusal.
const ATTEMPTS_TO_PASS: usize = 3;

/// What became of a frame with a window's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passed {
    /// It is on its way.
    Yes,
    /// The lane has no room, and the poller will report when it has.
    Later,
    /// The kernel refuses the file.
    No,
}

/// What a mapping shows.
const CURRENT: u8 = 0;
/// The pages that the window has left in a move.
const OUTDATED: u8 = 1;
/// Zeroed private memory, since the window is revoked or out of reach.
const NOTHING: u8 = 2;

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
    /// One of the constants above. It changes only under its worker's lock, so it is relaxed.
    shows: AtomicU8,
    _counted: CountedMapping,
}

impl MappedWindow {
    /// Whether this lane's peer is another worker that can be given a window's file.
    pub fn is_possible(lane: &mut AnyLane) -> bool {
        lane.downcast::<MmLane>().is_some_and(|lane| !lane.is_looped())
    }

    /// Sends a frame with a window's file.
    pub fn pass(lane: &mut AnyLane, header: Header, payload: &[u8], file: BorrowedFd) -> Passed {
        for _ in 0..ATTEMPTS_TO_PASS {
            if !lane.flush() {
                return Passed::Later;
            } else if lane.send_aside(header, payload, Some(file)) {
                return Passed::Yes;
            }
            // No arena has this id, so the frame does nothing. A full socket leaves it waiting,
            // which tells that case from a refusal and makes the poller watch for room.
            lane.send_aside(Header::new(UNSHARE, 0), &[], None);
        }
        if lane.flush() { Passed::No } else { Passed::Later }
    }

    /// Maps the file of a window of `len` bytes.
    pub fn new(file: BorrowedFd, len: usize, stamp: u64, writable: bool) -> Result<Self, Obstacle> {
        let stamp_offset = stamp_offset(len).ok_or(Obstacle::AddressSpace)?;
        let _counted = CountedMapping::new()?;
        let mapping = import(file, stamp_offset + STAMP_BYTES, writable)?;
        Ok(Self { mapping, stamp_offset, stamp, writable, shows: CURRENT.into(), _counted })
    }

    /// The window's first byte. The address stays the same when the window moves.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// Whether the mapping shows the pages that the window had when its owner last said.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.shows.load(Relaxed) == CURRENT
    }

    /// Whether the window's pages have been [let go of](Self::let_go).
    pub fn is_gone(&self) -> bool {
        self.shows.load(Relaxed) == NOTHING
    }

    /// Whether the mapped pages still are the window's.
    #[inline(always)]
    pub fn is_stamped(&self) -> bool {
        // SAFETY: the mapping holds an aligned word there, and a relaxed load does not write.
        let stamp = unsafe { &*self.start().add(self.stamp_offset).cast::<AtomicU64>() };
        stamp.load(Relaxed) == self.stamp
    }

    /// Lets go of the window's pages if it has been revoked, and tells whether it has.
    #[inline]
    pub fn let_go_if_revoked(&self, lane: &mut AnyLane) -> bool {
        self.access(lane, false, |_| {}) == Reached::Revoked
    }

    /// Lets go of the window's pages for good. The addresses stay valid, and hold zeros.
    #[cold]
    pub fn let_go(&self) {
        if self.shows.swap(NOTHING, Relaxed) != NOTHING {
            let nothing = Mapping::private(0, self.mapping.size());
            // SAFETY: the sizes are equal, and the mapping is used only by raw pointers.
            let replaced = nothing.and_then(|it| unsafe { it.replace(self.start()) });
            replaced.unwrap_or_else(mapping::warn_of_kept_pages);
        }
    }

    /// Runs `act` on the window's first byte, if it may. Unless it `writes`, it must only read.
    #[inline(always)]
    pub fn access(&self, lane: &mut AnyLane, writes: bool, act: impl FnOnce(*mut u8)) -> Reached {
        let Some(lane) = lane.downcast::<MmLane>() else { return Reached::Not };
        let (own, owner) = (lane.segment.own_status(), lane.segment.peer_status());
        let (heard, owner_fences) = (lane.moves_heard, lane.owner_fences);
        if !self.is_current() {
            return if self.is_gone() { Reached::Revoked } else { Reached::Not };
        } else if writes && !(self.writable && own.begin_access(owner, heard, owner_fences)) {
            return Reached::Not;
        }
        // Orders this after earlier operations for whoever sees it; pairs with the fence below, and
        // with the one in `Window::read`.
        fence(Release);
        act(self.mapping.start());
        fence(Acquire);
        let is_stamped = self.is_stamped();
        // Pairs with the fence in `step_move`: a stamp that a move has cleared shows with its steps.
        fence(Acquire);
        if !writes && owner.moves() != heard {
            Reached::Stale
        } else if writes && !own.end_access(owner, heard, owner_fences) {
            Reached::Overtaken
        } else if is_stamped {
            Reached::Done
        } else {
            self.let_go();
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
    pub fn follow(&self, file: Option<BorrowedFd>) -> Result<(), Obstacle> {
        if self.is_gone() {
            return Ok(());
        }
        self.shows.store(OUTDATED, Relaxed);
        let (Some(file), size) = (file, self.mapping.size()) else { return Ok(()) };
        let pages = import(file, size, self.writable)?;
        // SAFETY: the sizes are equal, and the mapping is used only by raw pointers.
        unsafe { pages.replace(self.start()) }.map_err(|error| Obstacle::of(&error, size))?;
        self.shows.store(CURRENT, Relaxed);
        Ok(())
    }
}

fn import(file: BorrowedFd, size: usize, writable: bool) -> Result<Mapping, Obstacle> {
    Mapping::import(file, size, writable, false).map_err(|error| Obstacle::of(&error, size))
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
