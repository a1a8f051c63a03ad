//! Memory that peers reach through any worker of a context.

use std::mem::ManuallyDrop;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::AtomicU64;
use std::{fmt, io};

use ucr_transports::mm::{STAMP_BYTES, stamp_offset};
use ucr_transports::sys::mapping::{self, Mapping};

use super::context::Context;
use super::key::Key;
use crate::error::{Error, Result};
use crate::proto::id::WorkerId;
use crate::proto::rma::access::Access;
use crate::proto::rma::windows::Exposed;
use crate::wireup::random;

/// A window that belongs to a [`Context`]: its key opens through any of the context's workers, and its
/// owner uses it by raw pointer, on any thread. Dropping it revokes the key.
///
/// Unlike a [`Window`](crate::Window) it never moves, so it cannot be taken away from a peer that has
/// mapped it. Only peers that run as this user and were given the worker's address may map it.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let region = context.region(4096, ucr::Access::all())?;
/// let worker = context.worker()?;
/// worker.connect(worker.address())?.open(&region.key())?.put(0, &[7_u8])?;
/// // SAFETY: the byte lies in the region, and no peer is writing it.
/// assert_eq!(unsafe { region.as_ptr().read() }, 7);
/// # Ok::<(), ucr::Error>(())
/// ```
#[must_use = "dropping a region revokes its key"]
pub struct Region {
    key: u128,
    bytes: *mut [u8],
    /// Not dropped in a forked child, which has neither the mapping nor the use of the locks.
    owned: ManuallyDrop<(Context, Backing)>,
}

/// What holds a region's stamp.
#[expect(dead_code, reason = "held for their destructors")]
enum Backing {
    /// It holds the bytes too.
    Mapping(Mapping),
    Stamp(Box<[AtomicU64; 2]>),
}

// SAFETY: a region hands out only a raw pointer, and the table of windows has a lock.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Context {
    /// Allocates a zeroed region of `len` bytes. Peers on this host reach it by loads and stores.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        Region::allocate(self, None, (None, len), access)
    }

    /// Like [`region`](Self::region), at an address that is aligned to a page. It takes up to 144
    /// bytes more than `len` there.
    ///
    /// # Errors
    /// [`Resource`](crate::ErrorKind::Resource) if anything is mapped in that range.
    pub fn region_at(&self, address: usize, len: usize, access: Access) -> Result<Region> {
        Region::allocate(self, None, (Some(address), len), access)
    }

    /// Makes a region of `len` bytes that the application has already.
    ///
    /// # Safety
    /// The bytes must stay readable, and writable if `access` allows puts or atomics, until the region
    /// is dropped. No Rust reference to them may exist while a peer may write them.
    pub unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        // Callers in C pass null for nothing.
        let start = if len == 0 { std::ptr::dangling_mut() } else { start };
        // SAFETY: passed on to the caller.
        unsafe { Region::lend(self, None, slice_from_raw_parts_mut(start, len), access) }
    }
}

impl Region {
    /// With an `owner` it opens only through that worker, which may move it.
    pub(super) fn allocate(
        context: &Context,
        owner: Option<WorkerId>,
        (address, len): (Option<usize>, usize),
        access: Access,
    ) -> Result<Self> {
        context.check_fork()?;
        let failed = |error| Error::system(format_args!("allocate a window of {len} bytes"), error);
        mapping::check_fits_in_memory(len).map_err(failed)?;
        let offset = stamp_offset(len).ok_or_else(|| failed(io::ErrorKind::OutOfMemory.into()))?;
        let (size, peers_write) = (offset + STAMP_BYTES, access.contains(Access::WRITE));
        let shared = match address {
            Some(address) => mapping::sealed_memory_at("ucr-window", address, size, peers_write),
            None => mapping::sealed_memory("ucr-window", size, peers_write),
        };
        let private = || {
            address.map_or_else(|| Mapping::private(0, size), |at| Mapping::private_at(at, size))
        };
        let (file, mapping) = match shared {
            Ok((file, mapping)) => (Some(file), mapping),
            Err(_) => (None, private().map_err(failed)?),
        };
        mapping.reserve(0, size).map_err(failed)?;
        let bytes = slice_from_raw_parts_mut(mapping.start(), len);
        let stamp = mapping.start().wrapping_add(offset).cast_const().cast();
        // SAFETY: both lie in the mapping, which the region drops only after the revocation.
        let exposed = unsafe { Exposed::new((bytes, stamp), access, owner, file) };
        Self::publish(context, exposed, Backing::Mapping(mapping))
    }

    /// # Safety
    /// As for [`Context::register`].
    pub(super) unsafe fn lend(
        context: &Context,
        owner: Option<WorkerId>,
        bytes: *mut [u8],
        access: Access,
    ) -> Result<Self> {
        context.check_fork()?;
        let stamp = Box::<[AtomicU64; 2]>::default();
        // SAFETY: the region keeps the stamp until the revocation, and the caller vouches for the bytes.
        let exposed = unsafe { Exposed::new((bytes, stamp.as_ptr()), access, owner, None) };
        Self::publish(context, exposed, Backing::Stamp(stamp))
    }

    fn publish(context: &Context, exposed: Exposed, backing: Backing) -> Result<Self> {
        let (key, bytes) = (random()?, exposed.bytes());
        context.windows.insert(key, exposed);
        Ok(Self { key, bytes, owned: ManuallyDrop::new((context.clone(), backing)) })
    }

    /// What a peer passes to [`Endpoint::open`](crate::Endpoint::open).
    pub fn key(&self) -> Key {
        Key(self.key)
    }

    /// The first byte. A forked child does not have the bytes of a region that the context allocated.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.cast()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.owned.0.is_forked() {
            self.owned.0.windows.revoke(self.key);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.owned) };
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
