//! loom checks that an [`Alarm`] loses no wake-up, with a stand-in for its eventfd.

use loom::sync::{Condvar, Mutex};

use super::poller::{Alarm, Event};

/// An eventfd that loom can schedule. A lost wake-up shows as a deadlock in [`Alarm::sleep`].
#[derive(Debug, Default)]
pub struct ModelEvent {
    readable: Mutex<bool>,
    changed: Condvar,
}

impl Event for ModelEvent {
    fn raise(&self) {
        *self.readable.lock().unwrap() = true;
        self.changed.notify_one();
    }

    fn clear(&self) {
        *self.readable.lock().unwrap() = false;
    }
}

impl Alarm<ModelEvent> {
    /// Blocks until the event is readable, as `epoll_wait` does, and then silences the alarm.
    pub fn sleep(&self) -> bool {
        let mut readable = self.event.readable.lock().unwrap();
        while !*readable {
            readable = self.event.changed.wait(readable).unwrap();
        }
        drop(readable);
        self.take()
    }
}

/// Runs `model` with up to three preemptions, unless `LOOM_MAX_PREEMPTIONS` says otherwise. Without
/// a bound, three threads around a mutex are slow to explore.
pub fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(model);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use loom::sync::Arc;
    use loom::sync::atomic::AtomicUsize;
    use loom::thread;

    use super::*;

    /// Each of `threads` counts up and rings, `rings` times, as a worker's waker sets its flag and
    /// rings. The count is relaxed, so only the alarm can make it visible to the sleeper.
    fn check(threads: usize, rings: usize) {
        explore(move || {
            let shared = Arc::new((Alarm::with_event(ModelEvent::default()), AtomicUsize::new(0)));
            for _ in 0..threads {
                let shared = shared.clone();
                thread::spawn(move || {
                    for _ in 0..rings {
                        shared.1.fetch_add(1, Relaxed);
                        shared.0.ring();
                    }
                });
            }
            // A worker asks again whether its wait is over only if the alarm says that it rang.
            while shared.1.load(Relaxed) < threads * rings {
                while !shared.0.sleep() {}
            }
        });
    }

    #[test]
    fn no_ring_of_one_thread_is_lost() {
        check(1, 3);
    }

    #[test]
    fn no_ring_of_two_threads_is_lost() {
        check(2, 1);
    }
}
