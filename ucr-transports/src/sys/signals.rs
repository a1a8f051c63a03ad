//! Keeping the application's signals away from the library's threads and child processes.

use std::io;
use std::mem::MaybeUninit;

/// Runs `work` with every signal blocked, so that a thread or a process which it starts has them
/// blocked for good.
pub fn blocked<R>(work: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first set is filled before it is read, and the second is only written.
    let errno = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr())
    };
    if errno != 0 {
        return Err(io::Error::from_raw_os_error(errno));
    }
    let result = work();
    // SAFETY: the call above has filled the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}
