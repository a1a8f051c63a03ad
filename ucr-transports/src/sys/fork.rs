//! Detects `fork` without a `pthread_atfork` handler.

use std::io;
use std::sync::atomic::AtomicU8;

use super::mapping::Mapping;

/// Where the two marks lie in their page. Every call loads one, and a load waits for any recent store
/// to the same offset in another page, so they keep away from where buffers and slots start.
const MARKS: usize = 4096 - 8;

/// Tells the process that made it from that process's forked children.
#[derive(Debug)]
pub struct ForkGuard {
    /// Holds 1 in the original process if the kernel wipes it in children, else 0 everywhere.
    page: Mapping,
    /// The original process's id, which is compared instead on kernels that cannot wipe the page.
    pid: Option<u32>,
}

impl ForkGuard {
    /// Marks the calling process as the original.
    pub fn new() -> io::Result<Self> {
        let page = Mapping::private(0, MARKS + 2)?;
        let wiped = page.wipe_in_children().is_ok();
        // SAFETY: the page is mapped, and nobody else has it yet.
        unsafe { page.start().add(MARKS).write_bytes(wiped.into(), 2) };
        Ok(Self { page, pid: (!wiped).then(std::process::id) })
    }

    /// A byte for the caller's own use that is 0 in a forked child. It starts as 1 if the kernel can
    /// promise that, and has to be left at 0 otherwise.
    pub fn second_mark(&self) -> &AtomicU8 {
        // SAFETY: the page is mapped for as long as the guard, and this byte is used only so.
        unsafe { AtomicU8::from_ptr(self.page.start().add(MARKS + 1)) }
    }

    /// Whether the caller is a forked child. One load in the original process.
    #[inline]
    pub fn forked(&self) -> bool {
        // SAFETY: the page is mapped, and only the kernel changes it, during `fork`.
        let mark = unsafe { self.page.start().add(MARKS).read_volatile() };
        mark == 0 && self.pid_differs()
    }

    #[cold]
    fn pid_differs(&self) -> bool {
        self.pid.is_none_or(|pid| pid != std::process::id())
    }
}
