//! Memory that peers reach through any worker of a context.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ucr_transports::heap::Record;
use ucr_transports::mm::WindowPages;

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
    /// Not dropped in a forked child, which has neither the mapping nor the use of the locks.
    owned: ManuallyDrop<Owned>,
}

struct Owned {
    context: Context,
    exposed: Arc<Exposed>,
    /// Keeps allocated pages that never move registered for the messages that use them.
    record: Option<Record>,
    /// The stamp of memory that the application has lent.
    _stamp: Option<Box<[AtomicU64; 2]>>,
}

impl Context {
    /// Allocates a zeroed region of `len` bytes. Peers on this host reach it by loads and stores.
    ///
    /// That takes a descriptor, within the share that [`Worker::window`](crate::Worker::window) describes.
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
    /// With an `owner` it opens only through that worker, which may move it under its engine's lock.
    pub(super) fn allocate(
        context: &Context,
        owner: Option<WorkerId>,
        (address, len): (Option<usize>, usize),
        access: Access,
    ) -> Result<Self> {
        context.check_fork()?;
        let act = format_args!("allocate a window of {len} bytes");
        let rights = (access.contains(Access::READ), access.contains(Access::WRITE));
        let pages = WindowPages::new((address, len), rights, owner.is_some())
            .map_err(|error| Error::allocation(act, len, error))?;
        let memory = (slice_from_raw_parts_mut(pages.start(), len), &raw const *pages.stamp());
        // SAFETY: both lie in the pages.
        let exposed = unsafe { Exposed::new(memory, access, owner, Some(pages)) };
        let mut region = Self::publish(context, exposed, None)?;
        if owner.is_none() {
            region.owned.record = context.owned().record(region.as_ptr(), len);
        }
        Ok(region)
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
        Self::publish(context, exposed, Some(stamp))
    }

    /// Makes a key to a part of a region that has an owner. Revoking the region revokes it too.
    ///
    /// # Safety
    /// The region has these bytes and rights, and the caller holds the lock of its owner's engine.
    pub(super) unsafe fn part(&self, bytes: Range<usize>, access: Access) -> Result<Self> {
        let stamp = Box::<[AtomicU64; 2]>::default();
        // SAFETY: the part keeps the stamp until the revocation, and the caller vouches for the rest.
        let exposed = unsafe { self.owned.exposed.part(bytes, stamp.as_ptr(), access) };
        Self::publish(&self.owned.context, exposed, Some(stamp))
    }

    pub(super) fn exposed(&self) -> &Exposed {
        &self.owned.exposed
    }

    /// Makes the key an error. It must not be called in a forked child.
    pub(super) fn revoke(&self) {
        self.owned.context.windows.revoke(self.key);
    }

    fn publish(
        context: &Context,
        exposed: Exposed,
        _stamp: Option<Box<[AtomicU64; 2]>>,
    ) -> Result<Self> {
        let key = random()?;
        let owned = Owned {
            exposed: context.windows.insert(key, exposed),
            context: context.clone(),
            record: None,
            _stamp,
        };
        Ok(Self { key, owned: ManuallyDrop::new(owned) })
    }

    /// What a peer passes to [`Endpoint::open`](crate::Endpoint::open).
    pub fn key(&self) -> Key {
        Key(self.key)
    }

    /// The first byte. A forked child does not have the bytes of a region that the context allocated.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.owned.exposed.bytes().cast()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.owned.exposed.bytes().len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.owned.context.is_forked() {
            self.owned.record = None;
            self.revoke();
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
