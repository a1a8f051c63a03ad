//! The files behind shared memory.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MprotectFlags, mprotect};

use super::descriptor::lift;
use super::mapping::Mapping;

/// No mapping of a file with these seals can raise SIGBUS, and no peer can add others.
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

fn sized_memfd(name: &str, len: usize) -> io::Result<OwnedFd> {
    check_file_size_limit(len)?;
    let file = lift(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)?;
    fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

/// Growing a file past RLIMIT_FSIZE raises SIGXFSZ, which would end the process.
fn check_file_size_limit(len: usize) -> io::Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(limit) if limit < len as u64 => Err(Errno::FBIG.into()),
        _ => Ok(()),
    }
}

/// Makes a memfd of fixed size and maps it. Unless `peers_write`, nobody else can map it writable.
pub fn sealed_memory(name: &str, len: usize, peers_write: bool) -> io::Result<(OwnedFd, Mapping)> {
    map_and_seal(name, len, peers_write, |file| Mapping::shared(file, len, true))
}

/// Like [`sealed_memory`], but maps at exactly `address`, on the terms of [`Mapping::private_at`].
pub fn sealed_memory_at(
    name: &str,
    address: usize,
    len: usize,
    peers_write: bool,
) -> io::Result<(OwnedFd, Mapping)> {
    map_and_seal(name, len, peers_write, |file| Mapping::shared_at(file, address, len))
}

/// Maps first, because the seal against writes would forbid this process's own mapping too.
fn map_and_seal(
    name: &str,
    len: usize,
    peers_write: bool,
    map: impl FnOnce(BorrowedFd) -> io::Result<Mapping>,
) -> io::Result<(OwnedFd, Mapping)> {
    let file = sized_memfd(name, len.max(1))?;
    let mapping = map(file.as_fd())?;
    let writes = if peers_write { SealFlags::empty() } else { SealFlags::FUTURE_WRITE };
    fs::fcntl_add_seals(&file, FIXED_SIZE | writes)?;
    // gVisor accepts the seal against writes without enforcing it.
    if !peers_write && Mapping::shared(file.as_fd(), 1, true).is_ok() {
        return Err(io::Error::other("the kernel does not enforce F_SEAL_FUTURE_WRITE"));
    }
    Ok((file, mapping))
}

/// Makes a memfd of fixed size, maps it writable, and returns a descriptor that can only read it.
///
/// Unlike with a seal, its pages can be [released](Mapping::release). But the file's owner could
/// change its mode and open it anew, so it is only for peers that are trusted as this user.
pub fn read_only_memory(name: &str, len: usize) -> io::Result<(OwnedFd, Mapping)> {
    let (writable, mapping) = sealed_memory(name, len, true)?;
    let path = format!("/proc/thread-self/fd/{}", writable.as_raw_fd());
    let file = lift(fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)?;
    let identity = |file| fs::fstat(file).map(|it| (it.st_dev, it.st_ino));
    fs::fchmod(&writable, Mode::empty())?;
    if identity(&file)? != identity(&writable)? || !is_read_only(file.as_fd())? {
        return Err(io::Error::other("the kernel gives no read-only descriptor of a memfd"));
    }
    Ok((file, mapping))
}

/// Whether a peer can map the file for reading, and cannot write it through any mapping.
fn is_read_only(file: BorrowedFd) -> io::Result<bool> {
    let (trial, both) =
        (Mapping::import(file, 1, false, false)?, MprotectFlags::READ | MprotectFlags::WRITE);
    // SAFETY: nothing uses the trial mapping.
    let is_protected = unsafe { mprotect(trial.start().cast(), 1, both) }.is_err();
    Ok(is_protected && Mapping::shared(file, 1, true).is_err())
}

/// Makes and maps a file without a name, in the first directory that has room for all of it.
pub fn temporary_memory(len: usize, last_resort: Option<&Path>) -> io::Result<(OwnedFd, Mapping)> {
    check_file_size_limit(len)?;
    let create = |directory: PathBuf| -> io::Result<(OwnedFd, Mapping)> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = lift(fs::open(directory, flags, Mode::RUSR | Mode::WUSR)?)?;
        fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
        let mapping = Mapping::shared(file.as_fd(), len, true)?;
        Ok((file, mapping))
    };
    let others =
        [std::env::temp_dir(), "/var/tmp".into()].into_iter().chain(last_resort.map(Into::into));
    others.fold(create("/dev/shm".into()), |made, directory| made.or_else(|_| create(directory)))
}

/// Gives the first `len` bytes of a file back to the system, as [`Mapping::release`] does.
pub fn release(file: BorrowedFd, len: usize) -> io::Result<()> {
    let len = len.next_multiple_of(rustix::param::page_size()) as u64;
    Ok(fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len)?)
}
