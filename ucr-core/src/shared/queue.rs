//! The queue of a progress thread, and the doorbell by which other threads end its sleep.

use std::sync::Arc;
#[cfg(not(all(test, loom)))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Wake, Waker};

#[cfg(not(all(test, loom)))]
use crossbeam_queue::SegQueue;
#[cfg(all(test, loom))]
use {super::models::SegQueue, loom::sync::atomic::AtomicBool};

/// Keeps a long queue from starving the worker.
const MOST_PER_TURN: usize = 256;

/// Names, in commands, an object or a request on one progress thread. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Id(u64);

/// Commands on their way to the progress thread, which runs them in order.
pub(super) struct Queue<C> {
    commands: SegQueue<C>,
    /// Set from the first push or wake until the thread looks. Only the sender that sets it has to
    /// wake the worker, which may take a system call.
    doorbell: AtomicBool,
    worker: Waker,
    next_id: AtomicU64,
}

impl<C> Queue<C> {
    /// `worker` ends the sleep of the thread that calls [`Self::turn`].
    pub(super) fn new(worker: Waker) -> Self {
        Self {
            commands: SegQueue::new(),
            doorbell: AtomicBool::new(false),
            worker,
            next_id: AtomicU64::new(0),
        }
    }

    pub(super) fn new_id(&self) -> Id {
        // Relaxed: the number guards no other memory.
        Id(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn push(&self, command: C) {
        self.commands.push(command);
        self.ring();
    }

    fn ring(&self) {
        // Release: pairs with the swap in `turn`, which then sees what was pushed.
        if !self.doorbell.swap(true, Ordering::Release) {
            self.worker.wake_by_ref();
        }
    }

    /// Whether a turn has to stop waiting.
    pub(super) fn has_work(&self) -> bool {
        // A command may take turns of its own. The commands behind it are then still queued,
        // although the enclosing turn has cleared the doorbell that they rang.
        // Relaxed: the worker's waker orders this load after the swap in `ring`.
        self.doorbell.load(Ordering::Relaxed) || !self.commands.is_empty()
    }

    /// Calls `wait`, which may sleep until [`Self::has_work`], and then runs queued commands for as
    /// long as `run` returns true. Those that arrive meanwhile are left to the next turn.
    pub(super) fn turn(&self, wait: impl FnOnce(), mut run: impl FnMut(C) -> bool) {
        wait();
        // Acquire: pairs with the swap in `ring`. A sender that comes after this rings again.
        self.doorbell.swap(false, Ordering::Acquire);
        for _ in 0..self.commands.len().min(MOST_PER_TURN) {
            if !self.commands.pop().is_some_and(&mut run) {
                break;
            }
        }
    }
}

/// Ends a turn's wait without a command, for a future that the progress thread itself waits for.
impl<C> Wake for Queue<C> {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
