//! The identity of this thread's namespaces.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::process::getpid;
use ucr_transports::sys::{memcheck, pidfd};

/// A kind of namespace: its name in /proc, and the pidfd request that opens it.
pub struct Namespace(&'static str, libc::Ioctl);

impl Namespace {
    pub const USER: Self = Self("user", libc::PIDFD_GET_USER_NAMESPACE);
    pub const PID: Self = Self("pid", libc::PIDFD_GET_PID_NAMESPACE);
    pub const IPC: Self = Self("ipc", libc::PIDFD_GET_IPC_NAMESPACE);
    pub const MOUNT: Self = Self("mnt", libc::PIDFD_GET_MNT_NAMESPACE);
    pub const NETWORK: Self = Self("net", libc::PIDFD_GET_NET_NAMESPACE);

    /// The namespace's inode number.
    pub fn identity(&self) -> Option<u64> {
        let in_proc = rustix::fs::stat(format!("/proc/thread-self/ns/{}", self.0)).ok();
        in_proc.or_else(|| rustix::fs::fstat(self.open()?).ok()).map(|stat| stat.st_ino)
    }

    /// Needs Linux 6.11, but no /proc.
    fn open(&self) -> Option<OwnedFd> {
        // Valgrind would warn of a system call that it does not know.
        let process = (!memcheck::is_running()).then(|| pidfd::open(getpid()))??;
        // SAFETY: the descriptor is open, and these requests read and write no memory.
        let opened = unsafe { libc::ioctl(process.as_raw_fd(), self.1, 0) };
        // SAFETY: on success the result is a new descriptor that nothing else owns.
        (opened >= 0).then(|| unsafe { OwnedFd::from_raw_fd(opened) })
    }
}
