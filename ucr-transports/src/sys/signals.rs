//! Keeping the application's signals away from the library's threads and child processes, and the
//! library's away from the application.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use rustix::io::Errno;

/// The signals by which the kernel reports what a thread itself has done. If one of these is
/// blocked, the process dies without its handler, and so without Rust's report of a stack overflow.
const SYNCHRONOUS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Runs `work` with the asynchronous signals blocked, so that a thread which it starts never takes
/// one that was sent to the process.
pub fn blocked<R>(work: impl FnOnce() -> R) -> R {
    let _restore = Mask::block_all_but(&SYNCHRONOUS);
    work()
}

/// Runs `work` with every signal blocked, so that a child process which it starts runs none of the
/// application's handlers.
pub fn all_blocked<R>(work: impl FnOnce() -> R) -> R {
    let _restore = Mask::block_all_but(&[]);
    work()
}

/// Runs a `write` so that its failure raises no signal, which by default would kill the process:
/// SIGPIPE for a pipe without a reader, or SIGXFSZ for a file at its limit.
pub fn without_those_of_writes(write: impl FnOnce() -> rustix::io::Result<usize>) {
    // A write can still block, and the process must then be able to end.
    let spared =
        [&SYNCHRONOUS[..], &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]].concat();
    let Some(_restore) = Mask::block_all_but(&spared) else { return };
    let (mut pending, mut raised) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: the set is writable.
    unsafe { libc::sigpending(pending.as_mut_ptr()) };
    let signal = match write() {
        Err(Errno::PIPE) => libc::SIGPIPE,
        Err(Errno::FBIG) => libc::SIGXFSZ,
        _ => return,
    };
    // SAFETY: all zeros is a valid set and a valid time, and the signal's details are not asked for.
    unsafe {
        // One that was pending before is the application's, and the new one has merged with it.
        if libc::sigismember(pending.as_ptr(), signal) == 0 {
            libc::sigaddset(raised.as_mut_ptr(), signal);
            libc::sigtimedwait(raised.as_ptr(), null_mut(), &std::mem::zeroed());
        }
    }
}

/// The calling thread's earlier mask, which is restored when this is dropped.
struct Mask(libc::sigset_t);

impl Mask {
    /// `None` if the mask is unchanged, which only a seccomp filter can cause.
    fn block_all_but(spared: &[i32]) -> Option<Self> {
        let (mut set, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: all zeros is a valid set, and both are writable.
        unsafe {
            libc::sigfillset(set.as_mut_ptr());
            spared.iter().for_each(|&signal| _ = libc::sigdelset(set.as_mut_ptr(), signal));
            let errno = libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), before.as_mut_ptr());
            (errno == 0).then(|| Self(before.assume_init()))
        }
    }
}

impl Drop for Mask {
    fn drop(&mut self) {
        // SAFETY: the set is valid, and the old one is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}
