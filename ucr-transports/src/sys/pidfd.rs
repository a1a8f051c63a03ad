//! Descriptors that stand for a process, and finding out whether a local peer's has ended.
//!
//! A peer's socket does not show that end while a forked child of its process holds it open.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use super::socket::{self, Socket};
use super::{descriptor, poller, seccomp};

/// Opens a pidfd. Under a seccomp filter this gives `None`, because the filter might kill the
/// process for so new a system call.
pub fn open(process: Pid) -> Option<OwnedFd> {
    // Valgrind would warn of a system call that it does not know.
    if seccomp::filtered() || super::memcheck::is_running() {
        return None;
    }
    descriptor::lift(pidfd_open(process, PidfdFlags::empty()).ok()?).ok()
}

/// A descriptor that becomes readable when the process at the other end of a unix socket ends.
pub fn of_peer(socket: &Socket) -> io::Result<OwnedFd> {
    socket::peer_pidfd(socket).or_else(|error| match Errno::from_io_error(&error) {
        // The pid may be another process's by now.
        Some(Errno::SRCH) => Err(error),
        _ => peer(socket).and_then(open).ok_or(error),
    })
}

fn peer(socket: &Socket) -> Option<Pid> {
    Pid::from_raw(socket::peer_pid(socket)?)
}

/// Whether the process at the other end of a unix socket has ended, if the kernel tells.
pub fn has_peer_ended(socket: &Socket) -> Option<bool> {
    match of_peer(socket) {
        Ok(pidfd) => Some(poller::is_ready(pidfd.as_fd(), PollFlags::IN)),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Some(true),
        // This needs no descriptor, but takes a process for alive until its parent has reaped it.
        Err(_) => Some(test_kill_process(peer(socket)?) == Err(Errno::SRCH)),
    }
}
