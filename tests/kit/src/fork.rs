//! Children that a rank forks.

use std::panic::{self, AssertUnwindSafe};

/// Runs `body` in a forked child, which exits with 0 unless it panics.
pub fn fork(body: impl FnOnce()) -> i32 {
    // SAFETY: a rank's other thread is the test harness's, which waits and holds no lock.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        let panicked = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(panicked.into()) };
    }
    child
}

/// Waits for a child, and returns its raw status.
pub fn reap(child: i32) -> i32 {
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}
