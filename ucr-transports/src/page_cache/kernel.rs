//! The system calls of the cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{self as abi, procmap_query, uffd_msg, uffdio_range};
use linux_raw_sys::ioctl;
use rustix::io::Errno;
use rustix::mm::{self, Advice, UserfaultfdFlags};

use crate::sys::{descriptor, seccomp};

const EVENTS: u32 =
    abi::UFFD_FEATURE_EVENT_UNMAP | abi::UFFD_FEATURE_EVENT_REMOVE | abi::UFFD_FEATURE_EVENT_REMAP;
/// Any user may have a descriptor with the last of these flags.
const FLAGS: u32 = abi::O_CLOEXEC | abi::O_NONBLOCK | abi::UFFD_USER_MODE_ONLY;
const USERFAULTFD_IOC_NEW: u32 = abi::USERFAULTFD_IOC << 8;
const PROCMAP_QUERY: u32 = libc::_IOWR::<procmap_query>(b'f' as u32, 17) as u32;

/// What the kernel says of a range of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It lies in one anonymous mapping that a userfaultfd has, and all events so far have been read.
    Watched,
    /// Some watched memory is being changed, and the event may not have been read yet.
    Changing,
    /// Anything else.
    Unwatched,
}

/// A userfaultfd in write-protect mode that protects nothing. It gets events, and never a page fault.
#[derive(Debug)]
pub struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// Whether a seccomp filter lets this thread live if it asks for one.
    pub fn may_be_asked_for() -> io::Result<bool> {
        seccomp::survives(|| _ = Self::by_system_call().and_then(|it| Self(it).handshake()))
    }

    fn by_system_call() -> Result<OwnedFd, Errno> {
        // SAFETY: this type neither fills nor protects pages, so it changes no memory.
        unsafe { mm::userfaultfd(UserfaultfdFlags::from_bits_retain(FLAGS)) }
    }

    /// The device is how an administrator grants what a container's filter denies.
    fn by_device() -> Option<OwnedFd> {
        let device = File::options().read(true).write(true).open("/dev/userfaultfd").ok()?;
        // SAFETY: the request takes flags, and returns a descriptor that nobody else owns.
        unsafe {
            let new = libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW as _, FLAGS as usize);
            (new >= 0).then(|| OwnedFd::from_raw_fd(new))
        }
    }

    /// Opens one, and gives the features that the kernel has.
    pub fn open() -> io::Result<(Self, u64)> {
        let opened = Self::by_system_call().or_else(|error| Self::by_device().ok_or(error))?;
        let this = Self(descriptor::lift(opened)?);
        let features = this.handshake()?;
        Ok((this, features))
    }

    fn handshake(&self) -> Result<u64, Errno> {
        let mut api =
            abi::uffdio_api { api: abi::UFFD_API.into(), features: EVENTS.into(), ioctls: 0 };
        // SAFETY: this is the request's structure.
        unsafe { request(self, ioctl::UFFDIO_API, &mut api) }.map(|()| api.features)
    }

    /// Asks for the events of `pages`, and says whether they are free of hugetlbfs. It does nothing
    /// to pages that this descriptor has already, and fails with `EBUSY` if another has any.
    pub fn register(&self, pages: &Range<usize>) -> Result<bool, Errno> {
        let mode = abi::UFFDIO_REGISTER_MODE_WP.into();
        let mut call = abi::uffdio_register { range: span(pages), mode, ioctls: 0 };
        // SAFETY: this is the request's structure.
        unsafe { request(self, ioctl::UFFDIO_REGISTER, &mut call) }?;
        Ok(call.ioctls & 1 << abi::_UFFDIO_ZEROPAGE != 0)
    }

    /// Ends the events of `pages`. Older kernels do so even if they are another descriptor's.
    pub fn unregister(&self, pages: &Range<usize>) -> Result<(), Errno> {
        // SAFETY: this is the request's structure.
        unsafe { request(self, ioctl::UFFDIO_UNREGISTER, &mut span(pages)) }
    }

    /// Asks about pages that were anonymous when they were last seen.
    ///
    /// `UFFDIO_CONTINUE` looks for pending events, then for the mapping, and only then refuses
    /// anonymous memory, so its error is the answer. `UFFDIO_WRITEPROTECT` would tell as much, but it
    /// walks every page, splits huge ones, and on Linux 6.1 makes the next write to each fault.
    pub fn standing(&self, pages: &Range<usize>) -> Standing {
        let mut call = abi::uffdio_continue { range: span(pages), mode: 0, mapped: 0 };
        // SAFETY: this is the request's structure. At most it maps what a page fault would map.
        match unsafe { request(self, ioctl::UFFDIO_CONTINUE, &mut call) } {
            Err(Errno::INVAL) => Standing::Watched,
            Err(Errno::AGAIN) => Standing::Changing,
            _ => Standing::Unwatched,
        }
    }

    /// Reads one event, which lets its call go on, and reports the ranges that lose their pages.
    /// It neither waits nor allocates.
    pub fn read_event(&self, mut lost: impl FnMut(Range<usize>)) -> Result<(), Errno> {
        let mut bytes = [0; size_of::<uffd_msg>()];
        rustix::io::read(self, &mut bytes)?;
        // SAFETY: the message is as long as the bytes, and every member of its union is integers.
        let (event, remap, remove) = unsafe {
            let message = bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
            (message.event, message.arg.remap, message.arg.remove)
        };
        match event.into() {
            abi::UFFD_EVENT_REMAP => {
                for start in [remap.from, remap.to] {
                    lost(start as usize..(start + remap.len) as usize);
                }
            }
            _ => lost(remove.start as usize..remove.end as usize),
        }
        Ok(())
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether the page at `page` may be written. It gets memory of its own, as by a write.
pub fn is_writable(page: usize) -> bool {
    // SAFETY: this advice changes no byte, and fails where nothing is mapped.
    unsafe { mm::madvise(page as *mut _, 1, Advice::LinuxPopulateWrite) }.is_ok()
}

/// Asks an open `/proc/self/maps` for the mapping at `address`, which Linux answers from 6.11.
pub fn query_mapping(maps: &File, address: usize) -> Result<procmap_query, Errno> {
    // SAFETY: the request's structure is integers, and with zeros it points to no buffer.
    unsafe {
        let (size, query_addr) = (size_of::<procmap_query>() as u64, address as u64);
        let mut query = procmap_query { size, query_addr, ..std::mem::zeroed() };
        request(maps, PROCMAP_QUERY, &mut query).map(|()| query)
    }
}

fn span(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

/// # Safety
/// The request must write no memory but `argument`, which has to be of the type that it takes.
unsafe fn request<A>(file: impl AsFd, number: u32, argument: &mut A) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(file.as_fd().as_raw_fd(), number as _, &raw mut *argument) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
