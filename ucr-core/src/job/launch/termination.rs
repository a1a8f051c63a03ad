//! How a rank that has joined ends its job through the launcher.
//!
//! Functions marked "For the watcher" run in the [`watcher`] process, so they must not allocate,
//! lock or use thread-local storage.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::fs::{FileType, fstat};
use rustix::io::{FdFlags, fcntl_getfd, ioctl_fionread};
use rustix::process::{Signal, getpid, kill_process};
use rustix::thread::nanosleep;
use socket2::Socket;
use ucr_transports::sys::socket::peer_pid;

use super::ancestry::{Ancestor, ancestors};
use super::scancel::Scancel;
use super::variables::PMI;
use super::{pmi, pmix, watcher};
use crate::log::log;

/// A failed rank waits up to this many pauses for the launcher to read its last output.
const DRAIN_PAUSES: usize = 1000;
const DRAIN_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// A process has one launcher, however many jobs it joins.
static TERMINATION: OnceLock<Termination> = OnceLock::new();

pub enum Termination {
    /// A PMI channel. Until `is_closed`, the launcher still expects `finalize` on it.
    Pmi { channel: Socket, is_closed: AtomicBool },
    /// A PMIx server, to which a rank may connect again.
    Pmix { rank: usize, step: Option<Scancel> },
    /// A Slurm step without a channel.
    Step(Scancel),
}

/// Keeps a PMI channel open, and leaves it to the watcher to finalize it when the rank has ended.
pub fn keep_pmi(channel: Socket, rank: usize, size: usize, patience: Duration) {
    // In a pid namespace that hides the launcher, the watcher may be killed with the rank, and
    // Hydra would take the missing `finalize` for a failure.
    // A TCP connection does not tell the launcher's pid.
    let is_launcher = |it: &Ancestor| PMI.daemons.contains(&it.name.as_str());
    let outlives_rank = peer_pid(&channel).is_some() || ancestors().iter().any(is_launcher);
    let termination =
        TERMINATION.get_or_init(|| Termination::Pmi { channel, is_closed: false.into() });
    if size == 1 || !outlives_rank || !watch(termination, rank) {
        termination.finalize(patience);
    }
}

/// `mpirun` acts on exit codes by itself. Slurm's `step` does not, so it needs the watcher.
pub fn keep_pmix(rank: usize, size: usize, step: Option<&str>) {
    let step = step.filter(|_| size > 1).and_then(Scancel::find);
    let needs_watcher = step.is_some();
    let termination = TERMINATION.get_or_init(|| Termination::Pmix { rank, step });
    if needs_watcher {
        watch(termination, rank);
    }
}

pub fn keep_step(step: &str) {
    if let Some(scancel) = Scancel::find(step) {
        TERMINATION.get_or_init(|| Termination::Step(scancel));
    }
}

fn watch(termination: &'static Termination, rank: usize) -> bool {
    let outcome = watcher::start(termination, rank).inspect_err(|cause| {
        log!(warn, "this rank's failure will not end the job: cannot start a watcher: {cause}");
    });
    outcome.is_ok()
}

/// Whether [`abort`] surely ends the other ranks.
pub fn can_end_job() -> bool {
    TERMINATION.get().is_some()
}

/// Ends the job through the launcher, if there is a way to, and then this process.
pub fn abort(code: u8) -> ! {
    // Nobody is left to tell if this fails.
    let _ = io::stdout().flush();
    if let Some(termination) = TERMINATION.get() {
        drain_outputs();
        match termination {
            // After `finalize`, Hydra ends the job only for a death by signal.
            Termination::Pmi { is_closed, .. } if is_closed.load(Ordering::Relaxed) => {
                let _ = kill_process(getpid(), Signal::KILL);
            }
            Termination::Pmi { channel, .. } => pmi::abort(channel, code.into()),
            Termination::Pmix { rank, .. } => pmix::abort(*rank, code.into()),
            Termination::Step(scancel) => scancel.run(),
        }
    }
    process::exit(code.into())
}

impl Termination {
    /// For the watcher: the descriptor that it must keep.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Pmi { channel, .. } => Some(channel.as_fd()),
            _ => None,
        }
    }

    /// For the watcher: tells the launcher that this rank's end is no failure.
    pub fn finalize(&self, patience: Duration) {
        if let Self::Pmi { channel, is_closed } = self {
            // The flag guards no other memory.
            is_closed.store(true, Ordering::Relaxed);
            pmi::finalize(channel, patience);
        }
    }

    /// For the watcher: ends the job. Under Slurm this replaces the watcher by `scancel`.
    pub fn end_job_from_watcher(&self, code: i32) {
        drain_outputs();
        match self {
            Self::Pmi { channel, .. } => pmi::abort(channel, code),
            Self::Pmix { step: Some(scancel), .. } | Self::Step(scancel) => scancel.exec(),
            Self::Pmix { step: None, .. } => {}
        }
    }
}

/// For the watcher: standard output and error, unless something else has taken their numbers.
pub fn outputs<'a>() -> impl Iterator<Item = BorrowedFd<'a>> {
    // SAFETY: like the standard library, this takes the standard streams to stay open. If one is
    // closed, the call on it only fails.
    let streams =
        [libc::STDOUT_FILENO, libc::STDERR_FILENO].map(|it| unsafe { BorrowedFd::borrow_raw(it) });
    streams.into_iter().filter(|it| fcntl_getfd(it) == Ok(FdFlags::empty()))
}

/// Waits for the launcher to read this rank's output, which says why the rank failed. A launcher
/// that ends a job drops whatever it has not read.
fn drain_outputs() {
    let is_unread = |output| {
        fstat(output).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo)
            && ioctl_fionread(output).is_ok_and(|bytes| bytes > 0)
    };
    for _ in (0..DRAIN_PAUSES).take_while(|_| outputs().any(is_unread)) {
        let _ = nanosleep(&DRAIN_PAUSE);
    }
}
