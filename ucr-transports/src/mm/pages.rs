//! The memory of a window that the library has allocated, at its owner.
//!
//! A key opens only its own window, so each window that peers map needs a file of its own. Files
//! are scarce, and a small window that can move has one only while peers have it open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;

use crate::copy::copy;
use crate::obstacle::Obstacle;
use crate::sys::allocation::Allocation;
use crate::sys::descriptor::{Allowance, Allowed};
use crate::sys::headroom::check_fits_in_memory;
use crate::sys::mapping::{self, Mapping};
use crate::sys::{memfd, shortage};

/// The stamp, and the word beside it that a read by CMA takes along.
pub(super) const STAMP_BYTES: usize = 16;
/// A window up to this size is quick to copy, and can come from the allocator.
const SMALL_BYTES: usize = 64 << 10;
/// Own and opened windows together take up to this part of the process's mappings.
const MAPPINGS_PART: u64 = 4;
const NAME: &str = "ucr-window";

static FILES: Allowance = Allowance::one_in(4);
// Relaxed everywhere: these order no other memory.
static MAPPINGS: AtomicU64 = AtomicU64::new(0);
/// Zero until the limit has been read.
static MOST_MAPPINGS: AtomicU64 = AtomicU64::new(0);

/// Where the stamp lies in the file of a window of `len` bytes: on a cache line of its own, after them.
pub(super) fn stamp_offset(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(128).filter(|&offset| offset < isize::MAX as usize - 128)
}

/// One of the mappings that windows may take.
#[derive(Debug)]
pub(super) struct CountedMapping(());

impl CountedMapping {
    pub fn new() -> Result<Self, Obstacle> {
        let take = |taken| {
            // The limit is read again before a refusal, since it may have been raised.
            if taken >= MOST_MAPPINGS.load(Relaxed) {
                MOST_MAPPINGS.store(shortage::most_mappings() / MAPPINGS_PART, Relaxed);
            }
            (taken < MOST_MAPPINGS.load(Relaxed)).then_some(taken + 1)
        };
        MAPPINGS
            .fetch_update(Relaxed, Relaxed, take)
            .map(|_| Self(()))
            .map_err(|_| Obstacle::Mappings)
    }
}

impl Drop for CountedMapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

#[derive(Debug)]
enum Home {
    Allocator(Allocation),
    Private(Mapping),
    File { mapping: Mapping, file: Allowed, _counted: CountedMapping },
}

impl Home {
    fn file(address: Option<usize>, size: usize, peers_write: bool) -> Result<Self, Obstacle> {
        let _counted = CountedMapping::new()?;
        let made = match address {
            Some(address) => memfd::sealed_memory_at(NAME, address, size, peers_write),
            None => memfd::sealed_memory(NAME, size, peers_write),
        };
        let (file, mapping) = made.map_err(|error| Obstacle::of(&error, size))?;
        Ok(Self::File { mapping, file: FILES.keep(file).ok_or(Obstacle::Descriptors)?, _counted })
    }

    fn start(&self) -> *mut u8 {
        match self {
            Self::Allocator(allocation) => allocation.start(),
            Self::Private(mapping) | Self::File { mapping, .. } => mapping.start(),
        }
    }

    fn populate(self) -> io::Result<Self> {
        if let Self::Private(mapping) | Self::File { mapping, .. } = &self {
            mapping.populate(0, mapping.size())?;
        }
        Ok(self)
    }
}

/// A window's bytes, and its stamp after them.
#[derive(Debug)]
pub struct WindowPages {
    home: Home,
    stamp_offset: usize,
    peers_write: bool,
    /// It changes its address to get a file, and to give that up.
    is_roaming: bool,
    /// Why its last attempt to get a file has failed.
    obstacle: Option<Obstacle>,
}

/// New pages for a window that has a file.
pub struct Replacement(OwnedFd, Mapping);

impl WindowPages {
    /// Allocates `len` zeroed bytes, at `address` if one is given. Peers may map them if they `read`
    /// them, and only for writing if they `write` them. Unless they `may_move`, they never do.
    pub fn new(
        (address, len): (Option<usize>, usize),
        (read, write): (bool, bool),
        may_move: bool,
    ) -> io::Result<Self> {
        let stamp_offset = stamp_offset(len).ok_or(Errno::NOMEM)?;
        let (size, is_small) =
            (stamp_offset + STAMP_BYTES, len <= SMALL_BYTES && address.is_none());
        if !is_small {
            check_fits_in_memory(size)?;
        }
        let is_roaming = read && may_move && is_small;
        let file = (read && !is_roaming).then(|| Home::file(address, size, write)).transpose();
        let obstacle = file.as_ref().err().copied();
        let home = match (file, address) {
            (Ok(Some(home)), _) => home,
            (_, Some(address)) => Home::Private(Mapping::private_at(address, size)?),
            _ if is_small => Home::Allocator(Allocation::zeroed(size)?),
            _ => Home::Private(Mapping::private(0, size)?),
        };
        Ok(Self { home: home.populate()?, stamp_offset, peers_write: write, is_roaming, obstacle })
    }

    /// The first byte.
    pub fn start(&self) -> *mut u8 {
        self.home.start()
    }

    /// Two words, of which the first is the stamp.
    pub fn stamp(&self) -> &AtomicU64 {
        // SAFETY: every home has these aligned words, which are only ever used atomically.
        unsafe { &*self.start().add(self.stamp_offset).cast() }
    }

    /// What lets a peer map the window.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match &self.home {
            Home::File { file, .. } => Some(file.as_fd()),
            _ => None,
        }
    }

    /// Whether it is a small window that is in a file only for as long as peers have it open.
    pub fn is_roaming(&self) -> bool {
        self.is_roaming
    }

    /// Why it has no file, if it has tried to get one.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle
    }

    /// Moves a small window to a file, if it has none and can get one.
    ///
    /// # Safety
    /// Nothing may use the window meanwhile, nor its old address afterwards.
    pub unsafe fn enter_file(&mut self) {
        if self.is_roaming && self.file().is_none() {
            let size = self.stamp_offset + STAMP_BYTES;
            let populate = |it: Home| it.populate().map_err(|error| Obstacle::of(&error, size));
            let home = Home::file(None, size, self.peers_write).and_then(populate);
            // SAFETY: passed on to the caller.
            self.obstacle = home.map(|home| unsafe { self.move_to(home) }).err();
        }
    }

    /// Moves a small window out of its file, and so out of every peer's reach. False if it stays.
    ///
    /// # Safety
    /// As for [`Self::enter_file`], but for peers' mappings of the old file.
    pub unsafe fn leave_file(&mut self) -> bool {
        let may_leave = self.is_roaming && self.file().is_some();
        let memory = may_leave.then(|| Allocation::zeroed(self.stamp_offset + STAMP_BYTES).ok());
        // SAFETY: passed on to the caller.
        memory.flatten().map(|it| unsafe { self.move_to(Home::Allocator(it)) }).is_some()
    }

    /// # Safety
    /// As for [`Self::leave_file`]. The new home has the size of the old one.
    unsafe fn move_to(&mut self, home: Home) {
        // SeqCst: whatever a peer does to the old pages after the copy then fails.
        let stamp = self.stamp().swap(0, SeqCst);
        // SAFETY: both homes have that many bytes.
        unsafe { copy(self.start(), home.start(), self.stamp_offset) };
        self.release();
        self.home = home;
        self.stamp().store(stamp, SeqCst);
    }

    /// Allocates what [`Self::relocate`] needs.
    pub fn replacement(&self) -> io::Result<Replacement> {
        let size = self.stamp_offset + STAMP_BYTES;
        check_fits_in_memory(size)?;
        let (file, pages) = memfd::sealed_memory(NAME, size, self.peers_write)?;
        pages.populate(0, size)?;
        Ok(Replacement(file, pages))
    }

    /// Moves a window that has a file to a new one, at the same address.
    ///
    /// # Safety
    /// Nothing in this process may use the window meanwhile, and the replacement must be its own.
    pub unsafe fn relocate(&mut self, Replacement(new, pages): Replacement) -> io::Result<()> {
        // SeqCst: as in `move_to`.
        let (stamp, size) = (self.stamp().swap(0, SeqCst), pages.size());
        // SAFETY: a window with a file is one mapping of this size, and the caller vouches for the rest.
        let replaced = unsafe {
            copy(self.start(), pages.start(), self.stamp_offset);
            pages.replace(self.start())
        };
        self.stamp().store(stamp, SeqCst);
        if let (Ok(()), Home::File { file, .. }) = (&replaced, &mut self.home) {
            memfd::release(file.as_fd(), size).unwrap_or_else(mapping::warn_of_kept_pages);
            file.replace(new);
        }
        replaced
    }

    /// Frees the pages of its file, which a peer's mapping would keep alive. A file that peers only
    /// read is sealed against that, so those have to let go of it themselves.
    fn release(&self) {
        if let (Home::File { mapping, .. }, true) = (&self.home, self.peers_write) {
            mapping.release(0, mapping.size()).unwrap_or_else(mapping::warn_of_kept_pages);
        }
    }
}

impl Drop for WindowPages {
    fn drop(&mut self) {
        self.release();
    }
}
