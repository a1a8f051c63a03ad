//! Memory for messages. Their size is a peer's choice, so running short must be an error.

use std::io;

use rustix::io::Errno;
use ucr_transports::sys::headroom::{self, check_fits_in_memory};

use crate::error::{Error, Result};

/// Vectors up to this size are allocated without asking how much memory there is.
const SURELY_FITS_BYTES: usize = 4 << 10;

/// An empty vector with room for a message of `len` bytes.
pub fn for_message<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    if len > SURELY_FITS_BYTES {
        check_fits_in_memory(len).map_err(|error| failure(len, error))?;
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
