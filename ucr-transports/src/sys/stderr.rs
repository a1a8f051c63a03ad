//! Writing to the application's standard error, whatever state that is in.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_getfd};

use super::signals;

/// A pipe takes this much in one piece, and without waiting once it is writable.
pub const MOST_BYTES: usize = libc::PIPE_BUF;

/// How long a reader that has fallen behind is waited for.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The reader has been waited for in vain, and is not waited for again until it has caught up.
/// Relaxed everywhere: it orders no other memory.
static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// Writes up to [`MOST_BYTES`] in one piece, or drops them if standard error cannot take them.
///
/// It does not take the lock of [`io::stderr`], which a thread that waits for this one may hold.
pub fn write(bytes: &[u8]) {
    let stderr = io::stderr();
    let stderr = stderr.as_fd();
    // A stream is inherited. A descriptor that is not has only taken the number of a closed one.
    if fcntl_getfd(stderr) != Ok(FdFlags::empty()) {
        return;
    }
    signals::without_those_of_writes(|| {
        let patience =
            if IS_STALLED.load(Ordering::Relaxed) { Timespec::default() } else { PATIENCE };
        let is_stalled =
            poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&patience)) == Ok(0);
        IS_STALLED.store(is_stalled, Ordering::Relaxed);
        if is_stalled { Ok(0) } else { rustix::io::write(stderr, bytes) }
    });
}
