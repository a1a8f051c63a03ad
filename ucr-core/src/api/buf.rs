//! Memory from the shared heap.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ucr_transports::heap::Block;
use ucr_transports::sys::fork::ForkGuard;

use crate::error::{Error, ErrorKind, Result};

const INHERITED: &str =
    "a Buf was inherited through fork, without its bytes; copy it into a Vec before the fork";

/// Bytes that a peer on this host copies with a plain `memcpy`, in any container.
///
/// A large message from a `Buf`, or from any slice of one, needs one copy and no system call.
/// That holds for peers that run as this user and were given the worker's address. They can read
/// every `Buf` of the context, but ucr gives them no way to write one. Any other peer gets a copy
/// of what is sent.
///
/// On `rc` a `Buf` is registered with a device at its first transfer, and stays so while the limit on
/// locked memory leaves room. Meanwhile a peer that has been sent a part of it by RDMA holds a key that
/// reads all of it.
///
/// A `Buf` of up to 64 KiB is ordinary memory, since a message of that size is copied anyway. The
/// pages of a larger one go back to the system when it is dropped, apart from 32 MiB that the context
/// keeps for reuse while it has any `Buf`.
///
/// A forked child does not have a `Buf`'s bytes, since they could change under it. Operations on an
/// inherited one fail as [`Forked`](crate::ErrorKind::Forked), and using it as a slice panics. Copy
/// what the child needs into a `Vec` before the `fork`.
///
/// It starts at a multiple of 64 bytes, so it can be cast to a slice of any number type, for
/// example with `bytemuck::cast_slice_mut`.
///
/// ```
/// # use ucr_core as ucr;
/// let mut buffer = ucr::Context::new()?.alloc(1 << 20)?;
/// buffer[..5].copy_from_slice(b"hello");
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Buf {
    block: ManuallyDrop<Block>,
    len: usize,
    guard: Arc<ForkGuard>,
}

impl Buf {
    pub(super) fn new(block: Block, len: usize, guard: Arc<ForkGuard>) -> Self {
        Self { block: ManuallyDrop::new(block), len, guard }
    }

    #[inline]
    pub(super) fn check_fork(&self) -> Result<()> {
        if self.guard.forked() { Err(Error::new(ErrorKind::Forked, INHERITED)) } else { Ok(()) }
    }

    #[inline]
    fn bytes(&self) -> *mut [u8] {
        // A slice has no way to return an error, and an empty one would pass for the data.
        assert!(!self.guard.forked(), "{INHERITED}");
        std::ptr::slice_from_raw_parts_mut(self.block.start(), self.len)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is initialized and this `Buf`'s alone, and peers cannot write it.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.bytes() }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        // A child has neither the pages nor the threads that may hold the heap's locks.
        if !self.guard.forked() {
            // SAFETY: the block is not used again.
            unsafe { ManuallyDrop::drop(&mut self.block) };
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len).finish_non_exhaustive()
    }
}
