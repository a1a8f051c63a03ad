//! Holds a rank in the middle of its exit until the watcher has read its status.
//!
//! Before Linux 6.15 the status is gone once the launcher has reaped the rank, and on a busy host
//! that may be before the watcher gets a CPU. The last close of a pipe's end takes the pipe's mutex,
//! and a `splice` into the pipe keeps that mutex while it waits for input. So the rank has one end
//! of a pipe, and a thread of the watcher waits in such a `splice` on the other.
//!
//! That wait is interruptible, so a watcher that is killed or stopped holds nobody. Methods marked
//! "For the watcher" keep to the rules of [`watcher`](super::watcher).

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::fs::{FlockOperation, Mode, fchmod, fcntl_lock};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustix::pipe::{SpliceFlags, splice};
use rustix::process::getppid;
use rustix::thread::nanosleep;
use ucr_transports::sys::descriptor::lift;
use ucr_transports::sys::socket::set_low_water;

/// The `splice` asks for two bytes and gets only one, whose going shows that it has the mutex.
const WANTED_BYTES: u32 = 2;
/// The watcher waits up to this many pauses for that.
const START_PAUSES: usize = 10_000;
const START_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };
/// Not even SIGKILL ends a wait for the mutex, so the `splice` starts anew this often. That lets through
/// whatever else uses the pipe, and a rank whose watcher has got stuck.
const LONGEST_HOLD: Duration = Duration::from_secs(10);

/// The rank's side.
pub struct End(OwnedFd);

impl End {
    /// Keeps it open until the rank exits. Closing it then gives up a lock, which wakes the watcher,
    /// before it waits for the mutex. Closing the other end would give up that lock too, so this
    /// process must have done that already.
    pub fn keep(self) {
        // A failure is harmless: the watcher then releases the latch at once.
        let _ = fcntl_lock(&self.0, FlockOperation::NonBlockingLockShared);
        std::mem::forget(self);
    }
}

/// The watcher's side.
pub struct Latch {
    pipe: OwnedFd,
    /// The socket on which the `splice` waits, and its other end.
    input: UnixStream,
    feed: UnixStream,
}

impl Latch {
    /// Also returns the rank's end.
    pub fn new() -> io::Result<(Self, End)> {
        let (end, pipe) = io::pipe()?;
        let (end, pipe) = (lift(OwnedFd::from(end))?, lift(OwnedFd::from(pipe))?);
        // This only spares a program that opens the pipe through /proc a wait for the mutex.
        let _ = fchmod(&pipe, Mode::empty());
        let (input, feed) = UnixStream::pair()?;
        let (input, feed) = (lift(input)?, lift(feed)?);
        set_low_water(&input, WANTED_BYTES);
        input.set_read_timeout(Some(LONGEST_HOLD))?;
        (&feed).write_all(&[0])?;
        Ok((Self { pipe, input, feed }, End(end)))
    }

    pub fn descriptors(&self) -> [RawFd; 3] {
        [self.pipe.as_raw_fd(), self.input.as_raw_fd(), self.feed.as_raw_fd()]
    }

    /// For the watcher: starts the thread that holds the rank's exit, and returns once it does. If
    /// there can be no such thread, the watcher has to be quicker than the launcher.
    ///
    /// # Safety
    ///
    /// `stack` is the aligned top of memory that is never freed, and that nothing else uses.
    pub unsafe fn engage(&'static self, stack: *mut c_void) {
        let flags = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD;
        // SAFETY: the caller vouches for the stack, and `self` is never freed. The thread keeps to
        // the watcher's rules and inherits its blocked signals. A failure writes the errno of the
        // rank's thread, which waits for the watcher through rustix and so does not read it.
        if unsafe { libc::clone(hold, stack, flags, (&raw const *self).cast_mut().cast()) } == -1 {
            return;
        }
        let is_starting = || ioctl_fionread(&self.input).is_ok_and(|bytes| bytes > 0);
        for _ in (0..START_PAUSES).take_while(|_| is_starting()) {
            let _ = nanosleep(&START_PAUSE);
        }
    }

    /// For the watcher: waits until the rank closes its end, and runs `look` before the rank goes on.
    pub fn when_closed<T>(&self, look: impl FnOnce() -> T) -> T {
        let _ = fcntl_lock(&self.pipe, FlockOperation::LockExclusive);
        let seen = look();
        // If this is refused, the rank goes on after `LONGEST_HOLD`.
        let _ = shutdown(&self.feed, Shutdown::Write);
        seen
    }
}

extern "C" fn hold(latch: *mut c_void) -> c_int {
    // SAFETY: `engage` passes a `&'static Latch`.
    let Latch { pipe, input, .. } = unsafe { &*latch.cast::<Latch>() };
    let rank = getppid();
    let wait = || splice(input, None, pipe, None, WANTED_BYTES as usize, SpliceFlags::empty());
    // The time limit ends a call, and so does suspending the job. The first then returns its one byte.
    while matches!(wait(), Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) && getppid() == rank {}
    // If `splice` is refused, the byte is still there, and the watcher waits for it to go.
    let _ = recv(input, &mut [0], RecvFlags::DONTWAIT);
    0
}
