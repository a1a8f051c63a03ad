//! A pid namespace whose command still behaves like a direct child.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::confine::{checked, unshare};

static COMMAND: AtomicI32 = AtomicI32::new(0);

/// Returns as pid 2 of a new namespace. The caller stays outside and relays signals and the exit
/// status. Pid 1 ignores most signals, so it is a placeholder that ends with the relay.
pub(crate) fn enter(report: Option<&PipeWriter>) -> io::Result<()> {
    unshare(libc::CLONE_NEWPID)?;
    let (mut relay_gone, relay_alive) = io::pipe()?;
    let init = fork()?;
    if init == 0 {
        close_all_but(relay_gone.as_raw_fd());
        // SAFETY: neither call touches memory. Ignoring `SIGCHLD` reaps orphans.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            libc::_exit(relay_gone.read(&mut [0]).is_err().into());
        }
    }
    let command = fork()?;
    if command == 0 {
        return Ok(());
    }
    COMMAND.store(command, Relaxed);
    if let Some(mut report) = report {
        report.write_all(&command.to_ne_bytes())?;
    }
    let mut status = 0;
    // SAFETY: `forward` is async-signal-safe, and the pointers are to live locals.
    unsafe {
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
            libc::signal(signal, forward as *const () as usize);
        }
        close_all_but(relay_alive.as_raw_fd());
        libc::waitpid(command, &mut status, 0);
        drop(relay_alive);
        libc::waitpid(init, &mut 0, 0);
        if libc::WIFSIGNALED(status) {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(libc::WTERMSIG(status), libc::SIG_DFL);
            libc::kill(libc::getpid(), libc::WTERMSIG(status));
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}

extern "C" fn forward(signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(COMMAND.load(Relaxed), signal) };
}

fn fork() -> io::Result<i32> {
    // SAFETY: the caller has one thread, being about to execute a command.
    let pid = unsafe { libc::fork() };
    checked("fork", pid).map(|()| pid)
}

/// Lets peers see the command close its descriptors.
fn close_all_but(keep: RawFd) {
    // SAFETY: the callers use no other descriptor, and exit without running destructors.
    unsafe {
        libc::syscall(libc::SYS_close_range, 0, keep - 1, 0);
        libc::syscall(libc::SYS_close_range, keep + 1, u32::MAX, 0);
    }
}
