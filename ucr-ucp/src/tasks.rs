//! A worker's tasks: what the library has to carry on with after a call has returned.
//!
//! A task runs within progress while nothing is borrowed, so it may call the client.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_uint;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(u64);

/// The tasks that are due. It has a lock only because a waker must be `Sync`.
#[derive(Default)]
struct Due {
    queue: Mutex<VecDeque<TaskId>>,
    /// The queue's length. Relaxed: whatever wakes a task holds the worker.
    len: AtomicUsize,
}

impl Due {
    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<TaskId>) -> T) -> T {
        let queue = &mut *self.queue.lock();
        let result = change(queue);
        self.len.store(queue.len(), Ordering::Relaxed);
        result
    }
}

struct Alarm(Arc<Due>, TaskId);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.change(|queue| queue.push_back(self.1));
    }
}

enum Task {
    Idle(Pin<Box<dyn Future<Output = ()>>>, Waker),
    /// A progress within one of its callbacks may find it due.
    Running {
        is_due: bool,
    },
}

#[derive(Default)]
pub struct Tasks {
    table: RefCell<BTreeMap<TaskId, Task>>,
    due: Arc<Due>,
    spawned: Cell<u64>,
    /// Those that wait for [`Self::any_turn`].
    onlookers: RefCell<Vec<Waker>>,
}

impl Tasks {
    /// The task first runs in the next [`Self::run`].
    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) -> TaskId {
        let id = TaskId(self.spawned.replace(self.spawned.get() + 1));
        let waker = Waker::from(Arc::new(Alarm(self.due.clone(), id)));
        waker.wake_by_ref();
        self.table.borrow_mut().insert(id, Task::Idle(Box::pin(future), waker));
        id
    }

    /// A task that is running goes on until it next waits.
    pub fn cancel(&self, id: TaskId) {
        let task = self.table.borrow_mut().remove(&id);
        drop(task);
    }

    #[inline(always)]
    pub fn has_due(&self) -> bool {
        self.due.len.load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_due() || !self.onlookers.borrow().is_empty()
    }

    /// Waits for the next progress, which may be after a sleep. So it suits a wait for the engine.
    pub async fn any_turn(&self) {
        pause(|waker| self.onlookers.borrow_mut().push(waker.clone())).await;
    }

    /// Runs the tasks that are due now, and counts those that have ended.
    #[inline(never)]
    pub fn run(&self) -> c_uint {
        self.onlookers.borrow_mut().drain(..).for_each(Waker::wake);
        let due = std::iter::from_fn(|| self.due.change(VecDeque::pop_front));
        due.take(self.due.len.load(Ordering::Relaxed)).filter(|&id| self.poll(id)).count() as c_uint
    }

    fn replace(&self, id: TaskId, task: Task) -> Result<Task, Task> {
        match self.table.borrow_mut().get_mut(&id) {
            Some(place) => Ok(std::mem::replace(place, task)),
            None => Err(task),
        }
    }

    fn poll(&self, id: TaskId) -> bool {
        let (mut future, waker) = match self.replace(id, Task::Running { is_due: false }) {
            Ok(Task::Idle(future, waker)) => (future, waker),
            Ok(Task::Running { .. }) => {
                _ = self.replace(id, Task::Running { is_due: true });
                return false;
            }
            Err(_) => return false,
        };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.cancel(id);
            return true;
        }
        if let Ok(Task::Running { is_due: true }) = self.replace(id, Task::Idle(future, waker)) {
            self.due.change(|queue| queue.push_back(id));
        }
        false
    }
}

/// Waits for the next progress, and keeps the worker from sleeping until then.
pub async fn next_turn() {
    pause(Waker::wake_by_ref).await;
}

async fn pause(arrange_waking: impl FnOnce(&Waker)) {
    let mut first = Some(arrange_waking);
    let poll = |context: &mut Context| match first.take() {
        Some(arrange_waking) => {
            arrange_waking(context.waker());
            Poll::Pending
        }
        None => Poll::Ready(()),
    };
    std::future::poll_fn(poll).await;
}
