//! What the server's process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ucr_testkit::usage;

/// The C library's allocator maps and unmaps a few areas as it sees fit.
const SLACK_MAPPINGS: usize = 4;

#[derive(Debug)]
pub struct Census {
    pub clients: usize,
    descriptors: usize,
    mappings: usize,
    allocated_bytes: usize,
    shared_bytes: usize,
}

pub fn allocated_bytes() -> usize {
    ALLOCATED_BYTES.load(Relaxed)
}

impl Census {
    /// The calling process's, as it is sent.
    pub fn take(clients: usize) -> Vec<usize> {
        let allocated = allocated_bytes();
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let shared: usize = usage::status("RssShmem").trim_end_matches(" kB").parse().unwrap();
        vec![clients, usage::descriptors(), mappings, allocated, shared << 10]
    }

    pub fn from_words(words: Vec<usize>) -> Self {
        let [clients, descriptors, mappings, allocated_bytes, shared_bytes] =
            words.try_into().unwrap();
        Self { clients, descriptors, mappings, allocated_bytes, shared_bytes }
    }

    pub fn is_back_to(&self, before: &Self, slack_bytes: usize) -> bool {
        self.descriptors <= before.descriptors
            && self.mappings <= before.mappings + SLACK_MAPPINGS
            && self.allocated_bytes <= before.allocated_bytes + slack_bytes
            && self.shared_bytes <= before.shared_bytes + slack_bytes
    }
}

static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Counts the bytes in use. The C library's own figure includes the blocks in its caches.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
