//! Memory for messages. Their size is a peer's choice, so running short must be an error.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use ucr_transports::sys::headroom::{self, check_fits_in_memory};

use crate::error::{Error, Result};

/// Vectors up to this size are allocated without asking how much memory there is.
const SURELY_FITS_BYTES: usize = 4 << 10;

/// Shorter messages arrive too quickly to add up.
const LEAST_PROMISE_BYTES: usize = 1 << 20;

/// The sum of all promises in this process. Relaxed everywhere: it orders no other memory.
static PROMISED: AtomicUsize = AtomicUsize::new(0);

/// Bytes that have been allocated for a message and not touched yet, so that they still look free.
#[derive(Default)]
pub struct Promise(usize);

impl Promise {
    pub fn of(len: usize) -> Self {
        if len < LEAST_PROMISE_BYTES {
            return Self(0);
        }
        PROMISED.fetch_add(len, Relaxed);
        Self(len)
    }

    #[inline]
    pub fn lower_to(&mut self, len: usize) {
        if len < self.0 {
            PROMISED.fetch_sub(std::mem::replace(&mut self.0, len) - len, Relaxed);
        }
    }
}

impl Drop for Promise {
    #[inline]
    fn drop(&mut self) {
        self.lower_to(0);
    }
}

/// An empty vector with room for a message of `len` bytes.
pub fn for_message<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    if len > SURELY_FITS_BYTES {
        let promised = if len < LEAST_PROMISE_BYTES { 0 } else { PROMISED.load(Relaxed) };
        check_fits_in_memory(len.saturating_add(promised)).map_err(|error| failure(len, error))?;
    }
    items.try_reserve_exact(len.div_ceil(size_of::<T>().max(1))).map_err(|_| refusal(len))?;
    Ok(items)
}

/// The error for a message of `len` bytes that the allocator has refused.
pub fn refusal(len: usize) -> Error {
    failure(len, Errno::NOMEM.into())
}

fn failure(len: usize, error: io::Error) -> Error {
    Error::allocation(format_args!("allocate {len} bytes for a message"), len, error)
}

/// Measures whether this process has the memory and the address space for `len` more bytes.
pub fn check_headroom(len: usize) -> io::Result<()> {
    let mut rooms = headroom::address_space().into_iter().chain([headroom::memory()]);
    let tight = rooms.find(|room| room.left < len as u64);
    tight.map_or(Ok(()), |room| Err(io::Error::new(io::ErrorKind::OutOfMemory, room)))
}
