//! Registered memory.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::abi::*;
use super::device::{Device, Handle};
use super::fault::{Cause, Fault, unguessable};
use crate::sys::mapping::Mapping;

/// Memory that a device may touch until this is dropped, which any thread may do at any time.
pub struct Registration {
    region: Handle<ibv_mr>,
    bytes: Range<usize>,
    /// The address by which the device knows the first byte.
    address: u64,
    device: Arc<Device>,
    /// A total that has its bytes until it ends. Relaxed: it orders nothing.
    tally: Option<Arc<AtomicUsize>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.tally.iter().for_each(|it| _ = it.fetch_sub(self.bytes.len(), Ordering::Relaxed));
    }
}

impl Registration {
    /// Memory that peers may reach gets a random address. Remote keys are short and get reused, so
    /// only that address keeps a stale or guessed key from reaching the memory.
    ///
    /// # Safety
    /// The provenance of `bytes` is exposed. While this lives they are valid for whatever a peer may
    /// write, and for the requests that name them.
    pub(super) unsafe fn new(
        device: &Arc<Device>,
        bytes: Range<usize>,
        access: u32,
    ) -> Result<Self, Fault> {
        /// Devices need the true offset within a page, which may have 1 GiB.
        const OFFSET: u64 = (1 << 30) - 1;
        let (library, domain) = (device.library, device.domain.as_ptr());
        let (start, len) = (ptr::with_exposed_provenance_mut(bytes.start), bytes.len());
        let is_remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) != 0;
        let address = match is_remote {
            true => unguessable()? >> 1 & !OFFSET | bytes.start as u64 & OFFSET,
            false => bytes.start as u64,
        };
        let strict = access & !IBV_ACCESS_RELAXED_ORDERING;
        let access = if device.relaxed_ordering { access } else { strict };
        // SAFETY: the caller answers for the memory, and `device` outlives the region.
        let region = device.locking(|| unsafe {
            let region = match (library.ibv_reg_mr_iova2, library.ibv_reg_mr_iova) {
                (Some(register), _) => register(domain, start, len, address, access),
                (None, Some(register)) => register(domain, start, len, address, strict),
                (None, None) if !is_remote => (library.ibv_reg_mr)(domain, start, len, strict),
                (None, None) => {
                    let reason = "libibverbs is older than rdma-core 25";
                    return Err(Fault::new(Cause::NoLibrary, reason));
                }
            };
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr)
        })?;
        Ok(Self { region, bytes, address, device: device.clone(), tally: None })
    }

    pub(super) fn counted_in(mut self, tally: &Arc<AtomicUsize>) -> Self {
        tally.fetch_add(self.bytes.len(), Ordering::Relaxed);
        self.tally = Some(tally.clone());
        self
    }

    pub(super) fn is_on(&self, device: &Device) -> bool {
        self.device.serial == device.serial
    }

    pub(super) fn is_stale(&self) -> bool {
        self.device.is_gone()
    }

    pub(super) fn bytes(&self) -> &Range<usize> {
        &self.bytes
    }

    /// The address by which the device knows the byte at `address`.
    pub(super) fn translate(&self, address: usize) -> u64 {
        self.address + (address - self.bytes.start) as u64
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
        let start = pages.start().expose_provenance();
        // A slot is read only after its completion, which follows all writes in any case.
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
        // SAFETY: the mapping is new and ours alone, and `Self` drops the registration first.
        let registration =
            unsafe { Registration::new(device, start..start + pages.size(), access) }?;
        Ok(Self { registration, pages, size })
    }

    pub fn key(&self) -> u32 {
        self.registration.local_key()
    }

    /// The bytes of slot `index`.
    pub fn bytes(&self, index: usize) -> *mut [u8] {
        assert!((index + 1) * self.size <= self.pages.size());
        ptr::slice_from_raw_parts_mut(self.pages.start().wrapping_add(index * self.size), self.size)
    }
}
