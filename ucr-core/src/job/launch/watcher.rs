//! A helper process that tells the launcher how this rank ended.
//!
//! Hydra and Slurm ignore the exit code of a rank that has finalized its PMI or PMIx connection,
//! and may end the job for a rank that exits without finalizing, even with code 0. Whether to
//! finalize is therefore known only after `main` has returned, so a process that outlives the rank
//! decides.
//!
//! The watcher shares the rank's memory, so that starting it copies nothing and leaves pinned pages
//! alone. It therefore must not allocate, lock or use thread-local storage: it makes its system
//! calls through rustix, which does none of these.

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, RawDir, open};
use rustix::io::{Errno, pread, read, retry_on_intr, write};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use ucr_transports::sys::descriptor::lift;
use ucr_transports::sys::{memcheck, pidfd, signals, thread};

use super::latch::Latch;
use super::termination::{self, Termination};

const STACK_BYTES: usize = 256 << 10;
/// The latch's thread only makes system calls.
const LATCH_STACK_BYTES: usize = 32 << 10;
/// The kernel sends it when the rank has ended. Any signal would do, because the watcher blocks
/// them all.
const WAKE_UP: Signal = Signal::USR1;
/// The places of the flags and of the wait status in `/proc/PID/stat`, among the fields after the name.
const FLAGS_FIELD: usize = 6;
const STATUS_FIELD: usize = 49;

/// The watcher's state. It is never freed, and the rank closes its own copies of `descriptors`.
struct Watcher {
    termination: &'static Termination,
    rank: usize,
    process: Pid,
    latch_stack: *mut c_void,
    descriptors: Descriptors,
}

struct Descriptors {
    signals: OwnedFd,
    stat: OwnedFd,
    pidfd: Option<OwnedFd>,
    ready: UnixStream,
    latch: Latch,
}

impl Descriptors {
    fn numbers(&self) -> impl Iterator<Item = RawFd> {
        let always = [self.signals.as_raw_fd(), self.stat.as_raw_fd(), self.ready.as_raw_fd()];
        let pidfd = self.pidfd.as_ref().map(AsRawFd::as_raw_fd);
        always.into_iter().chain(self.latch.descriptors()).chain(pidfd)
    }
}

/// Returns once the watcher is in place.
pub fn start(termination: &'static Termination, rank: usize) -> io::Result<()> {
    let (report, ready) = UnixStream::pair()?;
    let (report, ready) = (lift(report)?, lift(ready)?);
    let stat = lift(open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)?;
    let process = getpid();
    let (latch, latch_end) = Latch::new()?;
    let descriptors =
        Descriptors { signals: signals()?, stat, pidfd: pidfd::open(process), ready, latch };
    let latch_stack = new_stack(LATCH_STACK_BYTES);
    let state =
        Box::leak(Box::new(Watcher { termination, rank, process, latch_stack, descriptors }));
    let pid = spawn(state);
    for number in state.descriptors.numbers() {
        // SAFETY: this process never uses or drops them again, and the watcher has its own copies.
        unsafe { rustix::io::close(number) };
    }
    let pid = pid?;
    latch_end.keep();
    let is_told = send(&report, &[0], SendFlags::NOSIGNAL) == Ok(1);
    if !is_told || retry_on_intr(|| read(&report, &mut [0])) != Ok(1) {
        drop(report);
        // SAFETY: this takes no pointer. The child's socket is closed, so it is ending.
        unsafe { libc::waitpid(pid, null_mut(), libc::__WCLONE) };
        return Err(io::Error::other("it ended before it was in place"));
    }
    Ok(())
}

/// The top of a stack that is never freed.
fn new_stack(bytes: usize) -> *mut c_void {
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(bytes / size_of::<u128>()));
    stack.as_mut_ptr_range().end.cast()
}

fn all_signals() -> libc::sigset_t {
    let mut all = MaybeUninit::zeroed();
    // SAFETY: the set is writable, and the call initializes it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        all.assume_init()
    }
}

/// A descriptor from which any process reads its own blocked signals.
fn signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is valid for the call.
    match unsafe { libc::signalfd(-1, &all_signals(), libc::SFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel just opened it for this caller.
        number => lift(unsafe { OwnedFd::from_raw_fd(number) }),
    }
}

/// The child sends no SIGCHLD, and is invisible to a plain `wait` and to debuggers.
fn spawn(state: &'static Watcher) -> io::Result<libc::pid_t> {
    // Valgrind ends a program that shares its memory with another process, so it gets a copy.
    let flags = if memcheck::is_running() { 0 } else { libc::CLONE_VM | libc::CLONE_UNTRACED };
    let (top, state) = (new_stack(STACK_BYTES), (&raw const *state).cast_mut().cast());
    // SAFETY: the stack is aligned, and it and the watcher's state are never freed. The child keeps
    // to the rules at the top of this file, and with every signal blocked it runs no handler.
    signals::all_blocked(|| match unsafe { libc::clone(run, top, flags, state) } {
        -1 => Err(io::Error::other(thread::why_not_started(&io::Error::last_os_error()))),
        child => Ok(child),
    })
}

extern "C" fn run(state: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `&'static Watcher`.
    let has_failed = unsafe { &*state.cast::<Watcher>() }.watch().is_err();
    // SAFETY: this is a bare system call. Unlike a return, it ends the latch's thread too.
    unsafe { libc::_exit(has_failed.into()) }
}

impl Watcher {
    fn watch(&'static self) -> Result<(), Errno> {
        // The name only helps a reader of `ps`, so a failure is ignored.
        let _ = rustix::thread::set_name(c"ucr-watcher");
        set_parent_process_death_signal(Some(WAKE_UP))?;
        self.close_other_descriptors()?;
        // The rank says when it has the latch's lock, which the watcher would otherwise take first.
        if read(&self.descriptors.ready, &mut [0])? == 0 {
            return Err(Errno::PIPE);
        }
        // SAFETY: `start` made this stack for this one call.
        unsafe { self.descriptors.latch.engage(self.latch_stack) };
        write(&self.descriptors.ready, &[0])?;
        // An exit status that cannot be read counts as success, so that no healthy job is ended.
        match self.wait_for_status() {
            None | Some(0) => self.termination.finalize(Duration::MAX),
            Some(status) if libc::WIFSIGNALED(status) => {
                let signal = libc::WTERMSIG(status);
                self.end_job("was killed by signal", signal, 128 + signal);
            }
            Some(status) => {
                let code = libc::WEXITSTATUS(status);
                self.end_job("exited with code", code, code);
            }
        }
        Ok(())
    }

    /// The parent may reap the rank before the watcher runs, so the status is also read while the
    /// latch holds the rank's exit.
    fn wait_for_status(&self) -> Option<c_int> {
        let early = self.descriptors.latch.when_closed(|| self.status_before_reaping());
        // An exec closes the latch too, and the signal also comes when the thread that joined ends.
        while getppid() == Some(self.process) {
            let _ = read(&self.descriptors.signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        }
        self.status_before_reaping().or_else(|| self.status_after_reaping()).or(early)
    }

    /// Peers learn of a rank's end when its sockets close, so the watcher must not hold them.
    fn close_other_descriptors(&self) -> Result<(), Errno> {
        let listing = open(c"/proc/self/fd", OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
        let kept = || {
            let others = self.termination.descriptor().into_iter().chain(termination::outputs());
            self.descriptors
                .numbers()
                .chain(others.chain([listing.as_fd()]).map(|it| it.as_raw_fd()))
        };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(&listing, &mut buffer);
        while let Some(entry) = entries.next() {
            let number = parse(entry?.file_name());
            if let Some(number) = number.filter(|&number| kept().all(|it| it != number)) {
                // SAFETY: the watcher has its own table, and uses only the descriptors it keeps.
                // It fails for those of valgrind, which are no peer's.
                let _ = unsafe { rustix::io::try_close(number) };
            }
        }
        Ok(())
    }

    fn status_before_reaping(&self) -> Option<c_int> {
        let mut stat = [0; 2048];
        let len = pread(&self.descriptors.stat, &mut stat, 0).ok()?;
        let fields = stat.get(..len)?.rsplit(|&byte| byte == b')').next()?;
        let field = |place| str::from_utf8(fields).ok()?.split_whitespace().nth(place);
        // A process that lives on after an exec shows the signal for which a debugger has stopped it.
        let is_exiting = field(FLAGS_FIELD)?.parse::<u32>().ok()? & libc::PF_EXITING as u32 != 0;
        field(STATUS_FIELD).filter(|_| is_exiting)?.parse().ok()
    }

    /// The exit status from the pidfd, where Linux keeps it since 6.15.
    fn status_after_reaping(&self) -> Option<c_int> {
        let wanted = u64::from(libc::PIDFD_INFO_EXIT);
        // SAFETY: the structure holds only integers, and is the one that this request updates.
        unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = wanted;
            let request = Updater::<{ libc::PIDFD_GET_INFO as Opcode }, _>::new(&mut info);
            ioctl(self.descriptors.pidfd.as_ref()?, request).ok()?;
            (info.mask & wanted != 0).then_some(info.exit_code)
        }
    }

    /// Says why on standard error, because the launchers end the job without naming the rank.
    fn end_job(&self, fate: &str, number: c_int, code: c_int) {
        let mut line = io::Cursor::new([0; 128]);
        // The longest line fits.
        let _ = writeln!(line, "ucr: rank {} {fate} {number}; ending the job", self.rank);
        if let Some(stderr) =
            termination::outputs().find(|it| it.as_raw_fd() == libc::STDERR_FILENO)
        {
            let _ = write(stderr, &line.get_ref()[..line.position() as usize]);
        }
        self.termination.end_job_from_watcher(code);
    }
}

fn parse(name: &CStr) -> Option<RawFd> {
    name.to_str().ok()?.parse().ok()
}
