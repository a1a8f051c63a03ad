//! Detects `fork` without a `pthread_atfork` handler.

use std::io;
use std::sync::atomic::AtomicU8;

use super::mapping::Mapping;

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
        let page = Mapping::private(0, 2)?;
        let wiped = page.wipe_in_children().is_ok();
        // SAFETY: the page is mapped, and nobody else has it yet.
        unsafe { page.start().write_bytes(wiped.into(), 2) };
        Ok(Self { page, pid: (!wiped).then(std::process::id) })
    }

    /// A byte for the caller's own use that is 0 in a forked child. It starts as 1 if the kernel can
    /// promise that, and has to be left at 0 otherwise.
    pub fn second_mark(&self) -> &AtomicU8 {
        // SAFETY: the page is mapped for as long as the guard, and this byte is used only so.
        unsafe { AtomicU8::from_ptr(self.page.start().add(1)) }
    }

    /// Whether the caller is a forked child. One load in the original process.
    #[inline]
    pub fn forked(&self) -> bool {
        // SAFETY: the page is mapped, and only the kernel changes it, during `fork`.
        let mark = unsafe { self.page.start().read_volatile() };
        mark == 0 && self.pid_differs()
    }

    #[cold]
    fn pid_differs(&self) -> bool {
        self.pid.is_none_or(|pid| pid != std::process::id())
    }
}
