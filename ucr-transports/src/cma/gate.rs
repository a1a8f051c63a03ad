//! Shutting out a peer that copies into this process, without its help.
//!
//! Each of the peer's writes is one system call, which the kernel carries out in order: it stores
//! the write's number as *entered*, touches the gate page, copies the data, and stores the number
//! as *exited*. Once the gate page is gone, a write that has not entered faults before its data.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::param::page_size;

use crate::sys::mapping::Mapping;

/// Offsets from a gate's address. The numbers end their page, so the last one is in the gate page.
pub const ENTERED: usize = 0;
pub const EXITED: usize = 8;
pub const GATE: usize = 16;

/// The page with the two numbers, and then the gate page. Like a beacon, they lie at a random
/// address, so that a write to any other process faults before it changes a byte.
#[derive(Debug)]
pub struct Gate {
    pages: ManuallyDrop<Mapping>,
    /// How many writes the peer has been allowed.
    allowed: u64,
}

impl Gate {
    /// Makes a gate at an address chosen by a random word.
    pub fn new(place: u64) -> io::Result<Self> {
        Ok(Self {
            pages: ManuallyDrop::new(Mapping::at_random(place, 2 * page_size())?),
            allowed: 0,
        })
    }

    /// What the peer passes to [`Process::write`](super::Process::write).
    pub fn address(&self) -> u64 {
        self.numbers().expose_provenance() as u64
    }

    fn numbers(&self) -> *mut u8 {
        self.pages.start().wrapping_add(self.pages.size() / 2 - GATE)
    }

    /// Counts writes that the peer has made or is about to make.
    pub fn allow(&mut self, writes: u64) {
        self.allowed += writes;
    }

    /// Takes note that the peer has ended, so that no write is to come.
    pub fn expect_no_more(&mut self) {
        self.allowed = self.number(EXITED);
    }

    fn number(&self, offset: usize) -> u64 {
        // SAFETY: the first page stays readable until the drop, and only the kernel writes it.
        // SeqCst: this follows the system call that has removed the gate page.
        unsafe { AtomicU64::from_ptr(self.numbers().add(offset).cast()) }.load(Ordering::SeqCst)
    }

    /// Stops the writes that have not begun, and tells whether none is under way.
    pub fn shut(&self) -> bool {
        self.number(EXITED) == self.allowed
            // SAFETY: only the peer touches the gate page.
            || unsafe { self.pages.forbid(page_size(), page_size()) }.is_ok()
                && self.number(ENTERED) == self.number(EXITED)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.number(EXITED) == self.allowed {
            // SAFETY: the pages are not used again.
            return unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
        // A stopped peer will try its write when it resumes, so the addresses must never be reused.
        // SAFETY: as above. If this fails, the two pages stay allocated.
        _ = unsafe { self.pages.forbid(0, 2 * page_size()) };
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::cma::Process;

    #[test]
    fn a_write_that_was_allowed_but_has_not_begun_never_lands() {
        let myself = Process { pid: std::process::id() as i32, beacon: 0, cookie: 0 };
        let (mut gate, mut target) = (Gate::new(7 << 20).unwrap(), [0_u8; 2]);
        let (address, place) = (gate.address(), target.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: `target` is there for these writes.
        let write =
            |number, at| unsafe { myself.write((address, number), [(place + at, &[7][..])]) };
        gate.allow(3);
        assert_eq!(write(1, 0), Ok(()));
        assert!(gate.shut());
        assert_eq!(write(2, 1), Err(Errno::FAULT));
        assert!(gate.shut());
        drop(gate);
        assert_eq!(write(3, 1), Err(Errno::FAULT));
        assert_eq!(std::hint::black_box(target), [7, 0]);
    }
}
