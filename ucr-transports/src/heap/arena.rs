//! One file of the heap.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::obstacle::Obstacle;
use crate::sys::descriptor::{Allowance, Allowed};
use crate::sys::mapping::{self, Mapping};
use crate::sys::{headroom, memfd};

/// The size of the first arena. Arenas are sparse, so the unused part costs only address space.
const LEAST_BYTES: usize = 16 << 20;
/// Of a limited address space, an arena takes no more than this part for later use.
const ADDRESS_SPACE_PART: u64 = 8;
const NAME: &str = "ucr-heap";

static FILES: Allowance = Allowance::one_in(8);

/// A mapping that blocks are cut from.
#[derive(Debug)]
pub struct Arena {
    /// Unique within its heap, and never 0.
    pub id: u64,
    /// Its memory.
    pub mapping: Mapping,
    /// Without a file the memory is private.
    file: Result<Allowed, Obstacle>,
}

impl Arena {
    /// An arena of at least `len` bytes, which is a multiple of a page. Where the limits allow, it
    /// is as large as the `existing` ones together, so that their number stays logarithmic.
    pub(super) fn new(id: u64, len: usize, existing: usize) -> io::Result<Self> {
        let address_space = headroom::address_space().map(|room| room.left / ADDRESS_SPACE_PART);
        let limits = address_space.into_iter().chain(getrlimit(Resource::Fsize).current);
        let ample = limits.fold(existing.max(LEAST_BYTES) as u64, u64::min) as usize;
        match ample - ample % page_size() {
            ample if ample > len => Self::of_size(id, ample).or_else(|_| Self::of_size(id, len)),
            _ => Self::of_size(id, len),
        }
    }

    fn of_size(id: u64, size: usize) -> io::Result<Self> {
        // Linux frees no page of a file that is sealed against writes, so that is the last resort.
        let shared = memfd::read_only_memory(NAME, size)
            .or_else(|_| memfd::sealed_memory(NAME, size, false))
            .map_err(|error| Obstacle::of(&error, size))
            .and_then(|(file, pages)| Ok((FILES.keep(file).ok_or(Obstacle::Descriptors)?, pages)));
        Ok(match shared {
            Ok((file, mapping)) => Self { id, mapping, file: Ok(file) },
            Err(obstacle) => Self { id, mapping: Mapping::private(0, size)?, file: Err(obstacle) },
        })
    }

    /// What a peer needs to map it, or why there is none.
    pub fn file(&self) -> Result<BorrowedFd<'_>, Obstacle> {
        self.file.as_ref().map(AsFd::as_fd).map_err(|&obstacle| obstacle)
    }

    /// Gives pages back to the system, whoever else has mapped them.
    pub(super) fn release(&self, offset: usize, len: usize) {
        let released = match self.file {
            Ok(_) => self.mapping.release(offset, len),
            Err(_) => self.mapping.release_private(offset, len),
        };
        released.unwrap_or_else(mapping::warn_of_kept_pages);
    }
}
