//! Store-load barriers whose whole cost falls on one side.

use std::io;

use rustix::thread::{MembarrierCommand, membarrier};

/// Fails if it cannot be found out whether a seccomp filter allows the call.
fn register(command: MembarrierCommand) -> io::Result<bool> {
    let call = || membarrier(command).is_ok();
    Ok(super::seccomp::survives(|| _ = call())? && call())
}

/// Lets [`on_host`] in other processes reach this one. False if the kernel cannot.
pub fn register_for_host() -> io::Result<bool> {
    register(MembarrierCommand::RegisterGlobalExpedited)
}

/// Runs a full barrier on every running thread of every registered process. That interrupts them
/// all, so it is only for rare events.
pub fn on_host() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Allows [`in_process`]. False if the kernel cannot.
pub fn register_for_process() -> io::Result<bool> {
    register(MembarrierCommand::RegisterPrivateExpedited)
}

/// Runs a full barrier on every running thread of this process.
pub fn in_process() -> bool {
    membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}
