//! Memory from the global allocator, for what is too small for a page or a mapping of its own.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;

use rustix::io::Errno;

use super::headroom::check_fits_in_memory;

const LINE_BYTES: usize = 64;

/// Zeroed bytes that start on a cache line, and are freed on drop.
#[derive(Debug)]
pub struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it hands out only a raw pointer, and any thread may free it.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates `len` bytes. A shortage is an error.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        check_fits_in_memory(len)?;
        let layout = Layout::from_size_align(len.max(1), LINE_BYTES).map_err(|_| Errno::NOMEM)?;
        // Whole lines keep the neighbours' writes out of the last one.
        let layout = layout.pad_to_align();
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(Errno::NOMEM)?;
        Ok(Self { start, layout })
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is what `zeroed` allocated, and its users hold the allocation.
        unsafe { alloc::dealloc(self.start(), self.layout) };
    }
}
