//! Calling C libraries, which open descriptors and start threads without regard for the application.

use std::iter;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, fcntl_getfl, open};

use super::signals;

/// Runs calls of a C library so that its new threads take no signals, and its new descriptors are
/// not 0, 1 or 2. The calls should be short, since this thread takes no signals meanwhile.
pub fn call<R>(calls: impl FnOnce() -> R) -> R {
    let _held = StandardNumbers::hold();
    signals::blocked(calls)
}

/// Whether this program is linked statically. A library that it loaded would bring a second C
/// library along, and crash when it starts a thread.
pub fn is_program_static() -> bool {
    // SAFETY: `getauxval` takes any key. The kernel or the loader puts the address and the number
    // of the program's headers there, and those stay mapped.
    let headers = unsafe {
        let first = libc::getauxval(libc::AT_PHDR) as *const libc::Elf64_Phdr;
        if first.is_null() {
            return false;
        }
        std::slice::from_raw_parts(first, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    headers.iter().all(|header| header.p_type != libc::PT_INTERP)
}

/// While one of these exists, placeholders take those of the descriptors 0, 1 and 2 that the
/// application has closed. Reads and writes of a placeholder fail as those of a closed number do.
#[derive(Debug)]
pub struct StandardNumbers(());

/// Shared by all threads, so that none frees a number on which another still relies.
struct Placeholders {
    holders: usize,
    is_placed: [bool; 3],
}

static PLACEHOLDERS: Mutex<Placeholders> =
    Mutex::new(Placeholders { holders: 0, is_placed: [false; 3] });

impl StandardNumbers {
    /// Takes the numbers that are free.
    pub fn hold() -> Self {
        // The kernel gives out the lowest free number. If opening fails, there is none.
        let opened =
            iter::from_fn(|| open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok());
        let mut placeholders = PLACEHOLDERS.lock();
        placeholders.holders += 1;
        for placeholder in opened.take_while(|it| it.as_raw_fd() <= libc::STDERR_FILENO) {
            placeholders.is_placed[placeholder.into_raw_fd() as usize] = true;
        }
        Self(())
    }
}

impl Drop for StandardNumbers {
    fn drop(&mut self) {
        let mut placeholders = PLACEHOLDERS.lock();
        placeholders.holders -= 1;
        if placeholders.holders > 0 {
            return;
        }
        for (number, is_placed) in (0..).zip(std::mem::take(&mut placeholders.is_placed)) {
            // SAFETY: the number is only asked for its flags, which at worst fails.
            let flags = || fcntl_getfl(unsafe { BorrowedFd::borrow_raw(number) });
            // The application may have pointed the number at a file of its own meanwhile.
            if is_placed && flags().is_ok_and(|flags| flags.contains(OFlags::PATH)) {
                // SAFETY: it is the placeholder, which nothing else owns.
                unsafe { rustix::io::close(number) };
            }
        }
    }
}
