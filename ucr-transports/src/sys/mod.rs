//! The system calls, behind safe types.

pub mod allocation;
pub mod barrier;
pub mod biased;
pub mod cgroup;
pub mod clock;
pub mod descriptor;
pub mod foreign;
pub mod fork;
pub mod headroom;
pub mod interfaces;
pub mod link;
pub mod mapping;
pub mod memcheck;
pub mod memfd;
#[cfg(loom)]
pub mod models;
pub mod pidfd;
pub mod poller;
pub mod resolver;
pub mod routing;
pub mod seccomp;
pub mod shortage;
pub mod signals;
pub mod silence;
pub mod socket;
pub mod stderr;
pub mod thread;
