//! loom checks that the progress thread never sleeps on a command or a wake-up, from its [`Queue`]
//! down to the worker's [`Alarm`]. One that is lost shows as a deadlock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::thread;
use ucr_transports::sys::models::{ModelEvent, explore};
use ucr_transports::sys::poller::Alarm;

use super::queue::Queue;

/// Stands in for crossbeam's queue, which loom cannot see into. Its length is relaxed, and loom does
/// not know of its mutex, so only the doorbell and the alarm can make a push visible.
pub(super) struct SegQueue<C> {
    items: Mutex<VecDeque<C>>,
    len: AtomicUsize,
}

impl<C> SegQueue<C> {
    pub(super) fn new() -> Self {
        Self { items: Mutex::default(), len: AtomicUsize::new(0) }
    }

    pub(super) fn push(&self, item: C) {
        self.items.lock().unwrap().push_back(item);
        self.len.fetch_add(1, Relaxed);
    }

    pub(super) fn pop(&self) -> Option<C> {
        (!self.is_empty()).then(|| self.len.fetch_sub(1, Relaxed))?;
        self.items.lock().unwrap().pop_front()
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// A worker without peers: it sleeps on its alarm, which its waker rings.
struct Worker(Alarm<ModelEvent>);

impl Wake for Worker {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}

struct Model {
    worker: Arc<Worker>,
    queue: Arc<Queue<u8>>,
}

impl Model {
    fn new() -> Self {
        let worker = Arc::new(Worker(Alarm::with_event(ModelEvent::default())));
        Self { queue: Arc::new(Queue::new(worker.clone().into())), worker }
    }

    /// Starts a thread that pushes `commands`.
    fn send(&self, commands: &'static [u8]) {
        let queue = self.queue.clone();
        thread::spawn(move || commands.iter().for_each(|&command| queue.push(command)));
    }

    fn turn(&self, mut run: impl FnMut(u8)) {
        self.turn_while(|command| {
            run(command);
            true
        });
    }

    fn turn_while(&self, run: impl FnMut(u8) -> bool) {
        let wait = || {
            while !self.queue.has_work() {
                self.worker.0.sleep();
            }
        };
        self.queue.turn(wait, run);
    }

    /// Takes turns until `count` commands have run, and returns them.
    fn serve(&self, count: usize) -> Vec<u8> {
        let mut commands = Vec::new();
        while commands.len() < count {
            self.turn(|command| commands.push(command));
        }
        commands
    }
}

fn check(test: fn(Model)) {
    explore(move || test(Model::new()));
}

#[test]
fn commands_of_one_thread_all_run_in_order() {
    check(|model| {
        model.send(&[1, 2]);
        assert_eq!(model.serve(2), [1, 2]);
    });
}

#[test]
fn commands_of_two_threads_both_run() {
    check(|model| {
        model.send(&[1]);
        model.send(&[2]);
        assert_eq!(model.serve(2).iter().sum::<u8>(), 3);
    });
}

#[test]
fn a_command_that_a_turn_has_left_is_run_by_the_next() {
    check(|model| {
        model.send(&[1, 2]);
        let mut last = 0;
        while last != 2 {
            model.turn_while(|command| {
                last = command;
                false
            });
        }
    });
}

#[test]
fn a_command_that_waits_for_the_next_one_gets_it() {
    check(|model| {
        model.send(&[1, 2]);
        let mut inner = Vec::new();
        while inner.is_empty() {
            model.turn(|_| inner = model.serve(1));
        }
        assert_eq!(inner, [2]);
    });
}

#[test]
fn a_future_that_becomes_ready_ends_the_sleep() {
    check(|model| {
        let (ready, queue) = (Arc::new(AtomicBool::new(false)), model.queue.clone());
        let set = ready.clone();
        thread::spawn(move || {
            // The command may leave the doorbell set, so that the wake-up skips the alarm.
            queue.push(1);
            set.store(true, Relaxed);
            Waker::from(queue).wake();
        });
        while !ready.load(Relaxed) {
            model.turn(drop);
        }
    });
}
