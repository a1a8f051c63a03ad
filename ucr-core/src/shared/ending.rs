//! Waiting for a progress thread to end, so that the process does not exit with messages unsent.
//!
//! The application's code on that thread may in turn be waiting for the thread that drops a handle.
//! So each wait gives up once the progress thread has made no headway for a while.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ucr_transports::sys::clock::Stopwatch;

use super::executor::{Command, Headway, Queue};
use crate::log::log;

/// A thread gets this long to make headway, however short `UCR_CLOSE_TIMEOUT` is.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// How often a wait looks at the thread's headway.
const LOOK_PERIOD: Duration = Duration::from_millis(10);

/// The means to wait for a progress thread. They do not keep it alive.
pub(super) struct Ending {
    /// The channel gets a value when the thread stops serving, and closes when its worker is gone.
    thread: Mutex<Option<(JoinHandle<()>, Receiver<()>)>>,
    queue: Arc<Queue>,
    headway: Arc<Headway>,
    patience: Duration,
}

impl Ending {
    pub(super) fn new(
        thread: (JoinHandle<()>, Receiver<()>),
        (queue, headway): (Arc<Queue>, Arc<Headway>),
        close_timeout: Duration,
    ) -> Self {
        let patience = close_timeout.max(LEAST_PATIENCE);
        Self { thread: Mutex::new(Some(thread)), queue, headway, patience }
    }

    /// Waits until the handlers and closures that are running or queued have returned, or the
    /// thread `is_ending` anyway. False if they hold the thread up.
    pub(super) fn await_return(&self, is_ending: impl Fn() -> bool) -> bool {
        let (returned, signal) = mpsc::channel::<()>();
        self.queue.push(Command::Run(Box::new(|executor| executor.defer(|_| drop(returned)))));
        self.await_signal(&signal, self.patience, is_ending)
    }

    /// Waits for a thread that has been told to stop.
    pub(super) fn await_end(&self) {
        let mut thread = self.thread.lock();
        let Some((handle, stages)) = thread.take() else { return };
        // The worker waits up to the timeout for its peers, and then drops the application's handlers.
        let stays = [self.patience, self.patience.saturating_mul(2)];
        if stays.into_iter().all(|patience| self.await_signal(&stages, patience, || false)) {
            drop(handle.join());
        }
    }

    fn await_signal(
        &self,
        signal: &Receiver<()>,
        patience: Duration,
        is_needless: impl Fn() -> bool,
    ) -> bool {
        let (mut stopwatch, mut steps) = (Stopwatch::start(), None);
        while !is_needless() && signal.recv_timeout(LOOK_PERIOD) == Err(RecvTimeoutError::Timeout) {
            let now = self.headway.load(Ordering::Relaxed);
            if steps.replace(now) != Some(now) {
                stopwatch = Stopwatch::start();
            } else if stopwatch.read() >= patience {
                log!(
                    warn,
                    "the application's code has held the progress thread up for UCR_CLOSE_TIMEOUT \
                     ({patience:?}), so messages may be lost if the process exits now; let \
                     handlers and closures return before dropping the SharedWorker"
                );
                return false;
            }
        }
        true
    }
}
