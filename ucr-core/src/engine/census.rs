//! What all the workers of a context have carried, for any thread to read.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use ucr_transports::sys::barrier;

use super::{Engine, EngineLock};
use crate::select::Lanes;

/// A worker whose thread is within a call is asked this often, a millisecond apart.
const ATTEMPTS: usize = 100;

#[derive(Default)]
pub struct Census(Mutex<Workers>);

#[derive(Default)]
struct Workers {
    live: Vec<Weak<EngineLock>>,
    dropped: Lanes,
}

impl Census {
    pub fn enrol(&self, engine: &Arc<EngineLock>) {
        self.0.lock().live.push(Arc::downgrade(engine));
    }

    /// Keeps the counts of an engine that has been taken from its lock for good.
    pub fn strike_off(&self, lock: *const EngineLock, engine: &mut Engine) {
        let workers = &mut *self.0.lock();
        workers.live.retain(|it| it.as_ptr() != lock);
        engine.node.add_traffic_to(&mut workers.dropped);
    }

    /// The sums, in a report that has nothing else.
    pub fn take(&self) -> Lanes {
        let has_barrier = barrier::register_for_process().unwrap_or(false);
        let workers = self.0.lock();
        let mut total = workers.dropped.clone();
        for lock in workers.live.iter().filter_map(Weak::upgrade) {
            for _ in 0..ATTEMPTS {
                match lock.visit(has_barrier, |engine| engine.node.add_traffic_to(&mut total)) {
                    Some(()) => break,
                    None => std::thread::sleep(Duration::from_millis(1)),
                }
            }
        }
        total
    }
}
