//! Sharing the table of descriptors with the application.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{EventfdFlags, eventfd};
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
    let mut descriptor: OwnedFd = descriptor.into();
    lift_in_place(&mut descriptor).map(|()| descriptor.into())
}

/// [`lift`], for a caller that still has a use for a descriptor which cannot be moved.
pub fn lift_in_place<F: From<OwnedFd> + AsFd>(descriptor: &mut F) -> io::Result<()> {
    if descriptor.as_fd().as_raw_fd() < FIRST_ORDINARY {
        *descriptor = rustix::io::fcntl_dupfd_cloexec(&descriptor, FIRST_ORDINARY)?.into();
    }
    Ok(())
}

/// Has the kernel make room for the first 1,024 descriptors now. Once a process has a second thread,
/// each growth of its table waits for milliseconds.
pub fn grow_table(any: impl AsFd) {
    // If this fails, the table grows when it has to.
    _ = rustix::io::fcntl_dupfd_cloexec(any, limit().min(1024) as i32 - 1);
}

/// Whether less than one in `part` of the process's descriptors were free when this one was made.
pub fn is_among_last(descriptor: impl AsFd, part: u64) -> bool {
    let limit = limit();
    // The kernel gives out the lowest free number, so all below this one were in use.
    descriptor.as_fd().as_raw_fd() as u64 >= limit - limit / part
}

/// A descriptor that is held only to be given up, so that a process which has run out can say so.
#[derive(Debug, Default)]
pub struct Spare(Option<OwnedFd>);

impl Spare {
    /// Takes a descriptor, if it lacks one and one is free.
    pub fn refill(&mut self) {
        if self.0.is_none() {
            self.0 = eventfd(0, EventfdFlags::CLOEXEC).ok().and_then(|event| lift(event).ok());
        }
    }

    /// Frees the descriptor while `act` runs, which must close whatever it opens.
    pub fn lend<T>(&mut self, act: impl FnOnce() -> T) -> T {
        self.0 = None;
        let result = act();
        self.refill();
        result
    }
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

    /// How many this use has.
    pub fn taken(&self) -> u64 {
        self.taken.load(Ordering::Relaxed)
    }

    /// Keeps a new descriptor, unless this use has its share or the process has few left.
    pub fn keep(&'static self, descriptor: OwnedFd) -> Option<Allowed> {
        let most = if is_among_last(&descriptor, 8) { 0 } else { self.most() };
        let take = |taken| (taken < most).then_some(taken + 1);
        self.taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Allowed { descriptor, _counted: Counted(self) })
    }

    /// Counts a descriptor that the caller keeps in any case.
    pub fn count(&'static self) -> Counted {
        self.taken.fetch_add(1, Ordering::Relaxed);
        Counted(self)
    }
}

/// Counts as one descriptor of an [`Allowance`] until it is dropped.
#[derive(Debug)]
pub struct Counted(&'static Allowance);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A descriptor that counts against an [`Allowance`].
#[derive(Debug)]
pub struct Allowed {
    descriptor: OwnedFd,
    _counted: Counted,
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
