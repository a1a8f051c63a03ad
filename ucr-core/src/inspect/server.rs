//! The thread that answers for a process. It sleeps until somebody connects, and reads nothing from
//! the caller.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use ucr_transports::sys::descriptor::{self, Allowance, Counted};
use ucr_transports::sys::fork::ForkGuard;
use ucr_transports::sys::socket::{self, Socket};
use ucr_transports::sys::{barrier, seccomp, thread};

use super::NAME_PREFIX;
use super::codec::{Coded, GREETING, REFUSAL};
use super::report::{List, Process};
use crate::engine::Witness;
use crate::log::log;

/// The most workers that are listed.
const MOST_WORKERS: usize = 256;
/// How long the workers get to answer, and then the caller to read.
const PATIENCE: Duration = Duration::from_secs(2);
/// The time between two tries at a worker, or at a caller that is slow to read.
const STEP: Duration = Duration::from_millis(1);
/// The pause after a failure that would otherwise repeat at once.
const BACK_OFF: Duration = Duration::from_millis(50);
/// The longest that the last context's drop waits for the thread.
const PARTING: Duration = Duration::from_millis(250);

/// A process that may have fewer than 64 descriptors needs them all for its peers.
static DESCRIPTORS: Allowance = Allowance::one_in(64);
static CURRENT: Mutex<Weak<Inspector>> = Mutex::new(Weak::new());

struct Shared {
    listener: Socket,
    workers: Mutex<Vec<Witness>>,
    /// Relaxed everywhere: it orders no other memory.
    is_ending: AtomicBool,
    _counted: Counted,
}

/// The thread, which all contexts of a process share. Dropping this ends it.
pub struct Inspector {
    shared: Arc<Shared>,
    /// The channel is disconnected when the thread has finished.
    thread: Mutex<Option<(JoinHandle<()>, mpsc::Receiver<()>)>>,
    fork: Arc<ForkGuard>,
}

impl Inspector {
    /// The process's inspector, which is started if need be. `None` if it cannot be.
    pub fn of_process(fork: &Arc<ForkGuard>) -> Option<Arc<Self>> {
        // A forked child may find the lock held for ever. A second inspector does no harm, since
        // the caller asks all of them.
        let mut current = CURRENT.try_lock_for(PARTING);
        let running = current.as_ref().and_then(|current| current.upgrade());
        running.filter(|running| !running.fork.forked()).or_else(|| {
            let started = Self::start(fork.clone())
                .inspect_err(|why| log!(info, "ucr-info -p cannot ask this process: {why}"));
            let started = Arc::new(started.ok()?);
            current.iter_mut().for_each(|current| **current = Arc::downgrade(&started));
            Some(started)
        })
    }

    fn start(fork: Arc<ForkGuard>) -> io::Result<Self> {
        let (name, listener) = listen()?;
        if DESCRIPTORS.most() == 0 || descriptor::is_among_last(&listener, 8) {
            return Err(io::Error::other("it has few descriptors to spare; raise `ulimit -n`"));
        }
        descriptor::grow_table(&listener);
        let (workers, is_ending) = Default::default();
        let shared =
            Arc::new(Shared { listener, workers, is_ending, _counted: DESCRIPTORS.count() });
        let ((running, signs), theirs) = (mpsc::channel(), shared.clone());
        let thread = thread::spawn(&name, move || {
            _ = running.send(());
            theirs.serve();
        })?;
        // From now on the thread has its name, and holds no lock that a `fork` could inherit.
        _ = signs.recv();
        Ok(Self { shared, thread: Some((thread, signs)).into(), fork })
    }

    /// Lists a worker for as long as it lives.
    pub fn enrol(&self, worker: Witness) {
        let workers = &mut *self.shared.workers.lock();
        if workers.len() == workers.capacity() {
            workers.retain(Witness::is_alive);
            workers.reserve(workers.len());
        }
        workers.push(worker);
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        let thread = self.thread.get_mut().take();
        if self.fork.forked() {
            // A child has no such thread, and its socket is the parent's.
            return std::mem::forget((thread, self.shared.clone()));
        }
        self.shared.is_ending.store(true, Ordering::Relaxed);
        // This wakes the thread, and refuses callers even while a forked child holds the socket.
        _ = self.shared.listener.shutdown(std::net::Shutdown::Both);
        if let Some((thread, signs)) = thread
            && signs.recv_timeout(PARTING) == Err(mpsc::RecvTimeoutError::Disconnected)
        {
            _ = thread.join();
        }
    }
}

fn listen() -> io::Result<(String, Socket)> {
    let attempt = || {
        let digits = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))? >> 8;
        let name = format!("{NAME_PREFIX}{digits:06x}");
        socket::listen_unix(None, &name).map(|listener| (name, listener))
    };
    // Another process may have drawn the same digits.
    (0..3).fold(attempt(), |bound, _| bound.or_else(|_| attempt()))
}

impl Shared {
    fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::Relaxed)
    }

    fn serve(&self) {
        while !self.is_ending() {
            // A blocking `accept` would reserve a descriptor's number while it waits.
            let polled = poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], None);
            match socket::accept(&self.listener) {
                Ok(Some((mut caller, _))) => {
                    if descriptor::lift_in_place(&mut caller).is_ok() {
                        self.answer(&caller);
                    }
                }
                Ok(None) if polled.is_ok() || polled == Err(Errno::INTR) => {}
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => return,
                _ if self.is_ending() => {}
                _ => std::thread::sleep(BACK_OFF),
            }
        }
    }

    fn answer(&self, caller: &Socket) {
        let mut answer = REFUSAL.to_vec();
        if socket::is_same_user(caller) {
            answer = GREETING.to_vec();
            self.report(caller).put(&mut answer);
        }
        let (mut rest, deadline) = (&answer[..], Instant::now() + PATIENCE);
        while !rest.is_empty() && !self.is_ending() && Instant::now() < deadline {
            match caller.send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let step = Timespec::try_from(STEP).unwrap_or_default();
                    _ = poll(&mut [PollFd::new(caller, PollFlags::OUT)], Some(&step));
                }
                Err(_) => break,
            }
        }
        // A child that was forked meanwhile would keep a connection that is merely closed.
        _ = caller.shutdown(std::net::Shutdown::Both);
    }

    fn report(&self, caller: &Socket) -> Process {
        let living = Vec::from_iter(self.workers.lock().iter().filter(|it| it.is_alive()).cloned());
        let List { total, items: witnesses } = List::first(MOST_WORKERS, living.into_iter());
        // Under a filter, finding out would take a fork, which that may kill for.
        let has_barrier = !seccomp::filtered() && barrier::register_for_process().unwrap_or(false);
        // The caller's socket is readable from here on, so it can wake the workers that sleep.
        _ = caller.shutdown(std::net::Shutdown::Read);
        let mut questions = Vec::from_iter(witnesses.iter().map(|it| it.question(caller)));
        let deadline = Instant::now() + PATIENCE;
        while questions.iter_mut().map(|it| it.press(has_barrier)).filter(|done| !done).count() > 0
            && !self.is_ending()
            && Instant::now() < deadline
        {
            std::thread::sleep(STEP);
        }
        let items = Vec::from_iter(questions.into_iter().filter_map(|it| it.into_answer()));
        Process { workers: List { total: total - witnesses.len() + items.len(), items } }
    }
}
