//! A store-load barrier whose whole cost falls on one side.

use rustix::thread::{MembarrierCommand, membarrier};

/// Lets other processes' [`heavy`] barriers reach this one. False if the kernel cannot.
pub fn register() -> bool {
    let call = || membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
    super::seccomp::survives(|| _ = call()) && call()
}

/// Runs a full barrier on every running thread of every registered process.
pub fn heavy() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
