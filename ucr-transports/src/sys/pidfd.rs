//! Descriptors that stand for a process.

use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::seccomp;

/// Not tried under a seccomp filter, which might kill for a call this new.
pub fn open(process: Pid) -> Option<OwnedFd> {
    if seccomp::filtered() {
        return None;
    }
    pidfd_open(process, PidfdFlags::empty()).ok()
}
