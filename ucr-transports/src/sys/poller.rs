//! One descriptor to sleep on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// Keeps a timeout within what every kernel's `epoll_wait` takes.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

fn timespec(duration: Duration) -> Timespec {
    let duration = duration.min(LONGEST_SLEEP);
    Timespec { tv_sec: duration.as_secs() as _, tv_nsec: duration.subsec_nanos().into() }
}

/// A level-triggered epoll instance.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty poller.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Reports `token` while `source` is readable, or writable too if `writes`.
    pub fn add(&self, source: impl AsFd, token: u64, writes: bool) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(token), interest(writes))?)
    }

    /// Changes what [`add`](Self::add) set.
    pub fn modify(&self, source: impl AsFd, token: u64, writes: bool) -> io::Result<()> {
        Ok(epoll::modify(&self.0, source, EventData::new_u64(token), interest(writes))?)
    }

    /// Call before closing `source`: a forked child's copy would keep it registered.
    pub fn remove(&self, source: impl AsFd) {
        // The only failure is that it was not registered.
        let _ = epoll::delete(&self.0, source);
    }

    /// Waits up to `timeout`, and appends the tokens that are ready. A signal ends the wait early.
    pub fn wait(&self, timeout: Duration, tokens: &mut Vec<u64>) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 64];
        match epoll::wait(&self.0, &mut events, Some(&timespec(timeout))) {
            Ok((ready, _)) => tokens.extend(ready.iter().map(|event| event.data.u64())),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn interest(writes: bool) -> EventFlags {
    if writes { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Wakes a poller from any thread.
#[derive(Debug)]
pub struct Alarm {
    event: OwnedFd,
    rung: AtomicBool,
}

impl Alarm {
    /// A silent alarm.
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, rung: AtomicBool::new(false) })
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // Release: pairs with the swap in `take`, so the woken thread sees what led to this.
        if !self.rung.swap(true, Ordering::AcqRel) {
            // The only failure is a full counter, which is readable too.
            let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
        }
    }

    /// Silences the alarm, and tells whether it had rung.
    pub fn take(&self) -> bool {
        // Draining first means that a ring in between is either seen here or writes again.
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        // Acquire: pairs with the swap in `ring`.
        self.rung.swap(false, Ordering::AcqRel)
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// A descriptor that becomes readable after a delay.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A stopped timer.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Clears the timer, and starts it again unless `delay` is zero.
    pub fn set(&self, delay: Duration) -> io::Result<()> {
        let once = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
        time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
