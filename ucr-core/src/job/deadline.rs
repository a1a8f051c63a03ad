//! The job's timeouts, which leave out the time during which the process was stopped.

use std::cell::Cell;
use std::ops::Add;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ucr_transports::sys::clock::Stopwatch;

use crate::{ErrorKind, Result, Worker};

thread_local! {
    /// All of a thread's deadlines share this, so that a wait for one of them counts for the others.
    static RUNNING: Cell<Stopwatch> = Cell::new(Stopwatch::start());
    /// The time in [`counting`] that the stopwatch has taken for stops.
    static BLOCKED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

fn running_time() -> Duration {
    let mut stopwatch = RUNNING.get();
    let time = stopwatch.read();
    RUNNING.set(stopwatch);
    time + BLOCKED.get()
}

/// Makes a call that may block for longer than [`Deadline::next_wait`], and counts all of its time.
pub fn counting<T>(call: impl FnOnce() -> T) -> T {
    let (counted, start) = (running_time(), Instant::now());
    let value = call();
    let left_out = start.elapsed().saturating_sub(running_time() - counted);
    BLOCKED.set(BLOCKED.get() + left_out);
    value
}

/// A moment in the running time of the thread that made it. That time passes in full only while
/// each wait lasts no longer than [`Self::next_wait`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Duration);

impl Deadline {
    pub fn after(time: Duration) -> Self {
        Self(running_time()) + time
    }

    pub fn left(self) -> Duration {
        self.0.saturating_sub(running_time())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// How long to block before asking again. Never zero, which sockets take for no timeout at all.
    pub fn next_wait(self) -> Duration {
        self.left().clamp(Duration::from_millis(1), Stopwatch::LONGEST_GAP / 2)
    }

    /// The channel's next value, unless its senders go or the deadline passes first.
    pub fn receive<T>(self, channel: &Receiver<T>) -> Option<T> {
        loop {
            match channel.recv_timeout(self.next_wait()) {
                Err(RecvTimeoutError::Timeout) if !self.has_passed() => {}
                outcome => return outcome.ok(),
            }
        }
    }

    /// Progresses the worker until `done`, the deadline, or a failure.
    pub fn progress_until(self, worker: &Worker, mut done: impl FnMut() -> bool) {
        self.repeat(|until| worker.progress_until(Some(until), &mut done));
    }

    /// The same without running callbacks or handlers, for a caller that may be one.
    pub fn progress_quietly(self, worker: &Worker, mut done: impl FnMut() -> bool) {
        self.repeat(|until| worker.wait_quietly(until, &mut done));
    }

    fn repeat(self, mut wait: impl FnMut(Instant) -> Result<()>) {
        let mut wait = || wait(Instant::now() + self.next_wait());
        while wait().is_err_and(|error| error.kind() == ErrorKind::TimedOut) && !self.has_passed() {
        }
    }
}

impl Add<Duration> for Deadline {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}
