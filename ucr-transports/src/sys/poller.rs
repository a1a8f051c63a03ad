//! An epoll instance to sleep on, and the alarm and the timer that wake it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
#[cfg(not(loom))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering;
use std::time::Duration;

#[cfg(loom)]
use loom::sync::atomic::AtomicBool;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::retry_on_intr;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::descriptor::lift;

/// Keeps a timeout within what every kernel's `epoll_wait` takes.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

fn timespec(duration: Duration) -> Timespec {
    let duration = duration.min(LONGEST_SLEEP);
    Timespec { tv_sec: duration.as_secs() as _, tv_nsec: duration.subsec_nanos().into() }
}

/// Whether a descriptor has one of these events just now.
pub(super) fn is_ready(source: BorrowedFd, events: PollFlags) -> bool {
    let mut watched = [PollFd::from_borrowed_fd(source, events)];
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(1)
}

/// A level-triggered epoll instance.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty poller.
    pub fn new() -> io::Result<Self> {
        Ok(Self(lift(epoll::create(epoll::CreateFlags::CLOEXEC)?)?))
    }

    /// Reports `token` while `source` is readable, or writable too if `writes`.
    pub fn add(&self, source: impl AsFd, token: u64, writes: bool) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(token), interest(writes))?)
    }

    /// Reports `token` each time that `source` gets something new to read, and once if it has any now.
    pub fn add_edges(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(token), EventFlags::IN | EventFlags::ET)?)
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
        let mut events = [MaybeUninit::<libc::epoll_event>::uninit(); 64];
        let millis = timeout.min(LONGEST_SLEEP).as_nanos().div_ceil(1_000_000) as usize;
        let (poller, room, most) = (self.0.as_raw_fd() as usize, events.as_mut_ptr(), events.len());
        // rustix leaves this call's last argument uninitialized, which valgrind reports.
        // SAFETY: the kernel writes at most `most` events, and there is no signal mask.
        let count = unsafe {
            libc::syscall(libc::SYS_epoll_pwait, poller, room, most, millis, 0_usize, 0_usize)
        };
        let Ok(count) = usize::try_from(count) else {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) };
        };
        // SAFETY: the kernel has written that many.
        tokens.extend(events[..count].iter().map(|event| unsafe { event.assume_init() }.u64));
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

/// What an [`Alarm`] makes readable: an eventfd, or a stand-in for one under loom.
pub trait Event {
    /// Makes it readable.
    fn raise(&self);
    /// Makes it unreadable.
    fn clear(&self);
}

/// A nonblocking eventfd.
#[derive(Debug)]
pub struct EventFd(OwnedFd);

impl Event for EventFd {
    fn raise(&self) {
        // The only failure is a full counter, which is readable too.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    fn clear(&self) {
        // The only failure is an empty counter, which is unreadable already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Wakes a poller from any thread.
#[derive(Debug)]
pub struct Alarm<E = EventFd> {
    pub(super) event: E,
    /// Set from a ring until the alarm is silenced. Only the ring that sets it makes a system call.
    rung: AtomicBool,
}

impl Alarm {
    /// A silent alarm.
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self::with_event(EventFd(lift(event)?)))
    }
}

impl<E: Event> Alarm<E> {
    /// A silent alarm on `event`, which must be unreadable.
    pub fn with_event(event: E) -> Self {
        Self { event, rung: AtomicBool::new(false) }
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // Release: pairs with the swap in `take`, so the woken thread sees what led to this ring.
        // Acquire: pairs with that swap too, so the event is raised after `take` has cleared it.
        if !self.rung.swap(true, Ordering::AcqRel) {
            self.event.raise();
        }
    }

    /// Silences the alarm, and tells whether it had rung.
    pub fn take(&self) -> bool {
        // The event is cleared before the flag. In the other order, a ring in between would leave
        // the flag set and the event unreadable, and no later ring would raise it.
        self.event.clear();
        // Acquire and Release: pair with the swap in `ring`.
        self.rung.swap(false, Ordering::AcqRel)
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}

/// A descriptor that becomes readable after a delay.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A stopped timer.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(lift(time::timerfd_create(TimerfdClockId::Monotonic, flags)?)?))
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
