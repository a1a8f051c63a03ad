//! The thread that reads the kernel's events, and what it tells the others.
//!
//! A call that unmaps watched memory waits until its event is read, perhaps while it holds a lock of
//! the allocator. So that thread never allocates, frees or takes a lock.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
use std::thread;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::thread::futex;

use super::kernel::Userfaultfd;
use super::log::Log;
use crate::sys::descriptor;

/// What the reading thread shares.
#[derive(Debug)]
pub struct Events {
    pub kernel: Userfaultfd,
    pub log: Log,
    /// Odd from before an event is read until it is in the log.
    phase: AtomicU64,
    /// A futex that changes after each event.
    news: AtomicU32,
    /// Relaxed everywhere: it orders no other memory.
    running: AtomicBool,
    stop: OwnedFd,
}

impl Events {
    pub fn new(kernel: Userfaultfd) -> io::Result<Self> {
        let stop = descriptor::lift(eventfd(0, EventfdFlags::CLOEXEC)?)?;
        let (phase, news, running) = Default::default();
        Ok(Self { kernel, log: Log::new(), phase, news, running, stop })
    }

    /// The reading thread's work. It ends at [`Self::stop`], or if a descriptor is closed under it.
    pub fn read_all(&self) {
        self.set_running(true);
        loop {
            let mut ready =
                [PollFd::new(&self.kernel, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            _ = poll(&mut ready, None);
            if !ready[1].revents().is_empty() {
                break;
            }
            self.phase.fetch_add(1, Ordering::Relaxed);
            // Pairs with the fence in `settle`: whoever sees an effect of the read sees the odd phase.
            fence(Ordering::SeqCst);
            let read = self.kernel.read_event(|lost| self.log.push(lost));
            // Pairs with the loads in `settle`, and publishes the log.
            self.phase.fetch_add(1, Ordering::Release);
            match read {
                Ok(()) | Err(Errno::AGAIN | Errno::INTR) => self.announce(),
                Err(_) => break,
            }
        }
        self.set_running(false);
    }

    fn set_running(&self, running: bool) {
        self.running.store(running, Ordering::Relaxed);
        self.announce();
    }

    pub fn is_running(&self) -> bool {
        self.running.load(Ordering::Relaxed)
    }

    /// Returns once the reading thread has made its first announcement.
    pub fn wait_for_reader(&self) {
        // Pairs with the addition in `announce`.
        self.until(|| self.news.load(Ordering::Acquire) != 0);
    }

    pub fn stop(&self) {
        _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
    }

    /// Returns once every event that has been read is in the log.
    pub fn settle(&self) {
        // Pairs with the fence in `read_all`.
        fence(Ordering::SeqCst);
        // Both loads pair with the second step of the phase in `read_all`.
        let phase = self.phase.load(Ordering::Acquire);
        while phase % 2 == 1 && self.phase.load(Ordering::Acquire) == phase {
            // A sleep lets the reader run even if this thread has a real-time priority.
            thread::sleep(super::PAUSE);
        }
    }

    /// Wakes the threads in [`Self::until`].
    pub fn announce(&self) {
        // Pairs with the load in `until`, and publishes what is announced.
        self.news.fetch_add(1, Ordering::Release);
        _ = futex::wake(&self.news, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    /// Calls `done` now and after each announcement, until it says so.
    pub fn until(&self, mut done: impl FnMut() -> bool) {
        loop {
            // Pairs with the addition in `announce`.
            let seen = self.news.load(Ordering::Acquire);
            if done() {
                return;
            }
            _ = futex::wait(&self.news, futex::Flags::PRIVATE, seen, None);
        }
    }
}
