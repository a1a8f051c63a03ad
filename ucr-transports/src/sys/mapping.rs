//! Memory mappings.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::headroom::check_fits_in_memory;
use super::shortage::Limit;

/// Memory is taken in steps of this size, so that what other processes take meanwhile is noticed.
const STEP_BYTES: usize = 2 << 20;

/// Pages that are unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Unmaps the pages. `None` if their address was asked for, which memmap2 cannot do.
    owner: Option<MmapRaw>,
}

// SAFETY: a mapping hands out only raw pointers, and belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `file`, or else zeroed private memory, wherever the kernel chooses.
    fn anywhere(len: usize, writable: bool, file: Option<BorrowedFd>) -> io::Result<Self> {
        let len = len.max(1);
        // For such a length memmap2 gives an error without the number that callers go by.
        isize::try_from(len).map_err(|_| Errno::NOMEM)?;
        let mut options = MmapOptions::new();
        options.len(len);
        let pages = match &file {
            Some(file) if writable => options.map_raw(file),
            Some(file) => options.map_raw_read_only(file),
            None => options.map_anon().map(MmapRaw::from),
        }?;
        let start = NonNull::new(pages.as_mut_ptr()).ok_or(Errno::NOMEM)?;
        Ok(Self { start, len, owner: Some(pages) })
    }

    /// Maps `file`, or else zeroed private memory, writable. The kernel takes `address` as a hint,
    /// and with `exact` as a demand.
    fn placed(
        address: usize,
        exact: bool,
        len: usize,
        file: Option<BorrowedFd>,
    ) -> io::Result<Self> {
        if address == 0 {
            return Err(Errno::INVAL.into());
        }
        let (wanted, len) = (std::ptr::without_provenance_mut(address), len.max(1));
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = if exact { MapFlags::FIXED_NOREPLACE } else { MapFlags::empty() };
        // SAFETY: without MAP_FIXED the kernel takes only addresses that nothing else uses.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(wanted, len, protection, flags | MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(wanted, len, protection, flags | MapFlags::PRIVATE),
            }
        }?;
        let start = NonNull::new(start.cast()).ok_or(Errno::NOMEM)?;
        let mapping = Self { start, len, owner: None };
        // Before Linux 4.17 the flag is ignored, and the address is only a hint.
        if exact && mapping.start().addr() != address {
            return Err(Errno::EXIST.into());
        }
        Ok(mapping)
    }

    /// Zeroed private memory, near `hint` unless that is 0.
    pub fn private(hint: usize, len: usize) -> io::Result<Self> {
        match hint {
            0 => Self::anywhere(len, true, None),
            _ => Self::placed(hint, false, len, None),
        }
    }

    /// Zeroed private memory at exactly `address`, which must be page-aligned and not 0. Fails with
    /// `EEXIST`, and changes nothing, if any of the range is mapped.
    pub fn private_at(address: usize, len: usize) -> io::Result<Self> {
        Self::placed(address, true, len, None)
    }

    /// Private memory at an address derived from the random number `place`, so that any other
    /// process is all but sure to have nothing there. A forked child does not inherit it.
    pub fn at_random(place: u64, len: usize) -> io::Result<Self> {
        let usual = Self::private(0, 1)?.start().addr();
        let hint = usual - place as usize % (usual / 256).max(1);
        let mapping = Self::private(hint & !(rustix::param::page_size() - 1), len)?;
        mapping.hide_from_children()?;
        Ok(mapping)
    }

    /// Maps a file that this process made. A forked child does not inherit the mapping.
    pub fn shared(file: BorrowedFd, len: usize, writable: bool) -> io::Result<Self> {
        Self::anywhere(len, writable, Some(file)).map(Self::uninherited)
    }

    /// The same, writable and at exactly `address`, on the terms of [`Self::private_at`].
    pub(super) fn shared_at(file: BorrowedFd, address: usize, len: usize) -> io::Result<Self> {
        Self::placed(address, true, len, Some(file)).map(Self::uninherited)
    }

    fn uninherited(self) -> Self {
        // On failure a child only keeps the pages alive for longer: it never touches them.
        let _ = self.hide_from_children();
        self
    }

    /// Maps a peer's file, after checking that no access within `len` can raise SIGBUS.
    ///
    /// A file that cannot be sealed might shrink later, so it is taken only with `allow_unsealed`.
    pub fn import(
        file: BorrowedFd,
        len: usize,
        writable: bool,
        allow_unsealed: bool,
    ) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let huge_pages = fs::fstatfs(file)?.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
        if huge_pages
            || !(sealed || allow_unsealed)
            || (fs::fstat(file)?.st_size as u64) < len as u64
        {
            return Err(io::Error::other("the peer's memory is too short or not sealed"));
        }
        Self::shared(file, len, writable)
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    fn advise(&self, offset: usize, len: usize, advice: Advice) -> Result<(), Errno> {
        let skew = offset % rustix::param::page_size();
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Errno::RANGE);
        }
        // SAFETY: the range lies in this mapping, whose contents no Rust reference relies on.
        unsafe { mm::madvise(self.start().add(offset - skew).cast(), len + skew, advice) }
    }

    /// Leaves the pages out of forked children.
    pub fn hide_from_children(&self) -> io::Result<()> {
        Ok(self.advise(0, self.len, Advice::LinuxDontFork)?)
    }

    /// Makes forked children see zeros.
    pub fn wipe_in_children(&self) -> io::Result<()> {
        Ok(self.advise(0, self.len, Advice::LinuxWipeOnFork)?)
    }

    /// Allocates pages now, so that a shortage is an error here and not SIGBUS later.
    pub fn reserve(&self, offset: usize, len: usize) -> io::Result<()> {
        match self.advise(offset, len, Advice::LinuxPopulateWrite) {
            Err(Errno::NOMEM | Errno::FAULT) => Err(Errno::NOMEM.into()),
            // Before Linux 5.14, pages are allocated when first touched.
            _ => Ok(()),
        }
    }

    /// Like [`Self::reserve`], and refuses to go beyond the memory of the host or the cgroup.
    pub fn populate(&self, offset: usize, len: usize) -> io::Result<()> {
        (0..len).step_by(STEP_BYTES).try_for_each(|done| {
            let step = STEP_BYTES.min(len - done);
            check_fits_in_memory(step)?;
            self.reserve(offset + done, step)
        })
    }

    /// Makes every access to a page-aligned range fault, and frees its private pages.
    ///
    /// # Safety
    /// Nothing in this process may touch the range afterwards.
    pub unsafe fn forbid(&self, offset: usize, len: usize) -> io::Result<()> {
        self.advise(offset, len, Advice::LinuxDontNeed)?;
        // SAFETY: `advise` has checked that the range lies in this mapping.
        Ok(unsafe { mm::mprotect(self.start().add(offset).cast(), len, MprotectFlags::empty()) }?)
    }

    /// Puts these pages in the place of those at `start`, in one step.
    ///
    /// # Safety
    /// `start` must begin a mapping of this size, to which no Rust reference exists. That mapping's
    /// owner then owns these pages.
    pub unsafe fn replace(self, start: *mut u8) -> io::Result<()> {
        let (from, len) = (self.start().cast(), self.len);
        // SAFETY: `self` is used up, and the caller vouches for the pages that are replaced.
        unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, start.cast()) }?;
        std::mem::forget(self);
        Ok(())
    }

    /// Gives a page-aligned range of a file back to the system. It reads as zeros afterwards, in
    /// every process. Linux refuses that for a file which is sealed against writes.
    pub fn release(&self, offset: usize, len: usize) -> io::Result<()> {
        Ok(self.advise(offset, len, Advice::LinuxRemove)?)
    }

    /// The same for private memory.
    pub fn release_private(&self, offset: usize, len: usize) -> io::Result<()> {
        Ok(self.advise(offset, len, Advice::LinuxDontNeed)?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this is the range that `placed` mapped, and its users hold the mapping.
            let _ = unsafe { mm::munmap(self.start().cast(), self.len) };
        }
    }
}

/// Says, once for the process, that freed pages could not be [released](Mapping::release).
#[cold]
pub fn warn_of_kept_pages(error: io::Error) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders no other memory.
    if !HAS_WARNED.swap(true, Ordering::Relaxed) {
        let cause = match Errno::from_io_error(&error) {
            Some(Errno::PERM) => "; without /proc, files are sealed against that".into(),
            Some(Errno::INVAL) => "; memory that is locked cannot be given back".into(),
            _ => Limit::behind(&error, None).map(|it| format!("; {it}")).unwrap_or_default(),
        };
        let text = "freed shared memory stays allocated until no process maps its file";
        crate::log!(warn, "{text}: {error}{cause}");
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::param::page_size;

    use super::*;
    use crate::sys::memfd::{sealed_memory, sealed_memory_at};

    /// A free address of each test's own, far below those that the kernel hands to other threads.
    fn free_address(test: usize) -> usize {
        let usual = Mapping::private(0, 1).unwrap().start().addr();
        (usual / 2 + (test << 24)) & !(page_size() - 1)
    }

    fn exchange(mapping: &Mapping, offset: usize, byte: u8) -> u8 {
        assert!(offset < mapping.size());
        // SAFETY: the byte lies in a writable mapping, which only the calling test uses.
        unsafe { mapping.start().add(offset).replace(byte) }
    }

    fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> Option<Errno> {
        Errno::from_io_error(&result.unwrap_err())
    }

    #[test]
    fn memory_at_an_address_is_zeroed_replaces_nothing_and_is_freed_on_drop() {
        let (address, page) = (free_address(1), page_size());
        let first = Mapping::private_at(address, 2 * page).unwrap();
        assert_eq!((first.start().addr(), first.size()), (address, 2 * page));
        assert_eq!(exchange(&first, page, 7), 0);
        for overlapping in [address - page, address, address + page] {
            assert_eq!(errno(Mapping::private_at(overlapping, 2 * page)), Some(Errno::EXIST));
            assert_eq!(
                errno(sealed_memory_at("test", overlapping, 2 * page, true)),
                Some(Errno::EXIST)
            );
        }
        assert_eq!(exchange(&first, page, 7), 7);
        drop(first);
        assert_eq!(exchange(&Mapping::private_at(address, 2 * page).unwrap(), page, 0), 0);
    }

    #[test]
    fn an_impossible_address_or_length_is_refused() {
        for address in [0, free_address(2) + 1] {
            assert_eq!(errno(Mapping::private_at(address, 1)), Some(Errno::INVAL));
        }
        assert_eq!(errno(Mapping::private(0, usize::MAX)), Some(Errno::NOMEM));
    }

    #[test]
    fn a_memfd_at_an_address_is_shared_and_sealed() {
        let address = free_address(3);
        for peers_write in [false, true] {
            let (file, own) = sealed_memory_at("test", address, 100, peers_write).unwrap();
            assert_eq!((own.start().addr(), exchange(&own, 99, 7)), (address, 0));
            let peers = Mapping::import(file.as_fd(), 100, false, false).unwrap();
            // SAFETY: the byte lies in the mapping.
            assert_eq!(unsafe { peers.start().add(99).read() }, 7);
            assert_eq!(Mapping::import(file.as_fd(), 100, true, false).is_ok(), peers_write);
            assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        }
    }

    #[test]
    fn pages_that_replace_others_outlive_their_own_mapping() {
        let old = Mapping::private_at(free_address(4), 1).unwrap();
        let (_file, new) = sealed_memory("test", 1, true).unwrap();
        exchange(&new, 0, 7);
        // SAFETY: `old` has the same size, and no reference to it exists.
        unsafe { new.replace(old.start()) }.unwrap();
        assert_eq!(exchange(&old, 0, 0), 7);
    }
}
