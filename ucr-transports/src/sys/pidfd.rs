//! Descriptors that stand for a process.

use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::seccomp;

/// Opens a pidfd. Under a seccomp filter this gives `None`, because the filter might kill the
/// process for so new a system call.
pub fn open(process: Pid) -> Option<OwnedFd> {
    if seccomp::filtered() {
        return None;
    }
    pidfd_open(process, PidfdFlags::empty()).ok()
}
