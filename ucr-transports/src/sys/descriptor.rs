//! Sharing the table of descriptors with the application.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit};

/// The first number after those of the standard streams.
const FIRST_ORDINARY: i32 = 3;

/// How many descriptors this process may have.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Moves a new descriptor away from 0, 1 and 2. An application that has closed a standard stream
/// may yet write to that number, or point it at a file.
pub fn lift<F: From<OwnedFd> + Into<OwnedFd>>(descriptor: F) -> io::Result<F> {
    let descriptor: OwnedFd = descriptor.into();
    Ok(F::from(match descriptor.as_raw_fd() {
        FIRST_ORDINARY.. => descriptor,
        _ => rustix::io::fcntl_dupfd_cloexec(&descriptor, FIRST_ORDINARY)?,
    }))
}

/// The part of the process's limit that one optional use of descriptors may take.
#[derive(Debug)]
pub struct Allowance {
    part: u64,
    /// Relaxed everywhere: it orders no other memory.
    taken: AtomicU64,
}

impl Allowance {
    /// One in `part` of the descriptors.
    pub const fn one_in(part: u64) -> Self {
        Self { part, taken: AtomicU64::new(0) }
    }

    /// How many descriptors that is.
    pub fn most(&self) -> u64 {
        limit() / self.part
    }

    /// Keeps a new descriptor, unless this use has its share or the process has few left.
    pub fn keep(&'static self, descriptor: OwnedFd) -> Option<Allowed> {
        let limit = limit();
        // The kernel gives out the lowest free number, so all below this one are in use.
        let is_ample = (descriptor.as_raw_fd() as u64) < limit - limit / 8;
        let take = |taken| (is_ample && taken < limit / self.part).then_some(taken + 1);
        self.taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Allowed { descriptor, allowance: self })
    }
}

/// A descriptor that counts against an [`Allowance`].
#[derive(Debug)]
pub struct Allowed {
    descriptor: OwnedFd,
    allowance: &'static Allowance,
}

impl Allowed {
    /// Closes the descriptor, and keeps this one in its place.
    pub fn replace(&mut self, descriptor: OwnedFd) {
        self.descriptor = descriptor;
    }
}

impl AsFd for Allowed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Allowed {
    fn drop(&mut self) {
        self.allowance.taken.fetch_sub(1, Ordering::Relaxed);
    }
}
