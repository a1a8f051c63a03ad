//! The system calls, behind safe types.

pub mod barrier;
pub mod biased;
pub mod clock;
pub mod descriptor;
pub mod foreign;
pub mod fork;
pub mod interfaces;
pub mod mapping;
pub mod memcheck;
#[cfg(loom)]
pub mod models;
pub mod pidfd;
pub mod poller;
pub mod seccomp;
pub mod signals;
pub mod socket;
pub mod thread;
