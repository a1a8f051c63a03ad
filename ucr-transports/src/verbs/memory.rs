//! Registered memory.

use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::device::{Device, Handle};
use super::fault::{Cause, Fault, unguessable};
use crate::sys::mapping::Mapping;

/// Memory that a device may touch until this is dropped, which any thread may do at any time.
pub struct Registration {
    region: Handle<ibv_mr>,
    _device: Arc<Device>,
}

impl Registration {
    /// # Safety
    /// The memory stays valid, for writes too if `access` allows any, until this is dropped.
    pub(super) unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> Result<Self, Fault> {
        let library = device.library;
        // SAFETY: the caller answers for the memory, and `_device` outlives the region.
        let region = unsafe {
            let region = (library.ibv_reg_mr)(device.domain.as_ptr(), start.cast(), len, access);
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr)?
        };
        Ok(Self { region, _device: device.clone() })
    }

    /// Like [`Self::new`], but peers know the memory by the random address that this returns.
    /// Remote keys are short and get reused, so only this address keeps a stale or guessed key from
    /// reaching the memory.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub(super) unsafe fn at_random_address(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> Result<(Self, u64), Fault> {
        /// Devices need the true offset within a page, which may have 1 GiB.
        const OFFSET: u64 = (1 << 30) - 1;
        let library = device.library;
        let too_old = || Fault::new(Cause::NoLibrary, "libibverbs is older than rdma-core 25");
        let register = library.ibv_reg_mr_iova.ok_or_else(too_old)?;
        let address = unguessable()? >> 1 & !OFFSET | start.addr() as u64 & OFFSET;
        // SAFETY: the caller answers for the memory, and `_device` outlives the region.
        let region = unsafe {
            let region = register(device.domain.as_ptr(), start.cast(), len, address, access);
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr)?
        };
        Ok((Self { region, _device: device.clone() }, address))
    }

    pub(super) fn local_key(&self) -> u32 {
        self.region.fields().lkey
    }

    pub(super) fn remote_key(&self) -> u32 {
        self.region.fields().rkey
    }
}

/// Registered buffers of one size.
pub struct Slots {
    registration: Registration,
    pages: Mapping,
    size: usize,
}

impl Slots {
    pub fn new(device: &Arc<Device>, count: usize, size: usize) -> Result<Self, Fault> {
        let pages = Mapping::private(0, count * size).map_err(|e| Fault::of("mmap", e))?;
        // On older kernels, copy-on-write after a fork would leave the device the child's pages.
        pages.hide_from_children().map_err(|e| Fault::of("madvise", e))?;
        // SAFETY: the mapping is new and ours alone, and `Self` drops the registration first.
        let registration = unsafe {
            Registration::new(device, pages.start(), pages.size(), IBV_ACCESS_LOCAL_WRITE)
        }?;
        Ok(Self { registration, pages, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn count(&self) -> usize {
        self.pages.size() / self.size
    }

    /// The first `len` bytes of slot `index`.
    pub fn bytes(&self, index: usize, len: usize) -> *mut [u8] {
        assert!((index + 1) * self.size <= self.pages.size() && len <= self.size);
        ptr::slice_from_raw_parts_mut(self.pages.start().wrapping_add(index * self.size), len)
    }

    /// The same bytes, for a work request.
    pub fn entry(&self, index: usize, len: usize) -> ibv_sge {
        let addr = self.bytes(index, len).expose_provenance() as u64;
        ibv_sge { addr, length: len as u32, lkey: self.registration.local_key() }
    }
}
