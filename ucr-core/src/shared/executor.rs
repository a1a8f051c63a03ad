//! The progress thread's side: its loop, and the objects and requests that it holds.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{self, Poll, Wake, Waker, ready};
use std::thread;
use std::time::{Duration, Instant};

use super::closures::Closures;
use super::queue::Id;
use crate::api::giving_back::Ticket;
use crate::log::log;
use crate::{ErrorKind, Request, Result, Worker};

/// Keeps a worker whose progress fails again and again from burning a core.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// A table with no more room than this is not worth shrinking.
const SMALL_TABLE: usize = 64;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Executor>>> = const { RefCell::new(None) };
}

pub(super) enum Command {
    Run(Box<dyn FnOnce(&Executor) + Send>),
    Poll(Id),
    Cancel(Id),
    /// Starts a closure even if it was set aside, because a progress thread waits for it.
    Urge(Id),
    /// Drops a request, with the effect that this has on a plain worker.
    Abandon(Id),
    /// Drops an object.
    Release(Id),
    Stop,
}

pub(super) type Queue = super::queue::Queue<Command>;

/// Counts the steps after which none of the application's code was on the thread's stack. Relaxed
/// everywhere: it orders no other memory.
pub(super) type Headway = AtomicU64;

struct RequestWaker(Arc<Queue>, Id);

impl Wake for RequestWaker {
    fn wake(self: Arc<Self>) {
        self.0.push(Command::Poll(self.1));
    }
}

/// A request of any type, with what to do when it ends.
trait Operation {
    fn poll(&mut self, executor: &Executor, cx: &mut task::Context<'_>) -> Poll<()>;
    fn cancel(&self);
}

impl<T, B, F: FnOnce(&Executor, Result<T>, B, Option<Ticket>)> Operation
    for Option<(Request<T, B>, F)>
{
    fn poll(&mut self, executor: &Executor, cx: &mut task::Context<'_>) -> Poll<()> {
        ready!(self.as_ref().map_or(Poll::Ready(()), |(request, _)| request.poll_end(cx)));
        if let Some((request, finish)) = self.take()
            && let Some((result, buffer, ticket)) = request.pass_on()
        {
            finish(executor, result, buffer, ticket);
        }
        Poll::Ready(())
    }

    fn cancel(&self) {
        self.iter().for_each(|(request, _)| request.cancel());
    }
}

pub(super) type Task = Box<dyn FnOnce(&Executor)>;

/// The state of a progress thread. Users' code may re-enter it, so no borrow is held across a call.
pub(super) struct Executor {
    pub(super) worker: Worker,
    pub(super) queue: Arc<Queue>,
    objects: RefCell<HashMap<Id, Rc<dyn Any>>>,
    operations: RefCell<HashMap<Id, Box<dyn Operation>>>,
    pub(super) closures: Closures<Task>,
    deferred: RefCell<Vec<Task>>,
    pub(super) headway: Arc<Headway>,
    /// How many steps are on the stack.
    depth: Cell<usize>,
    stopped: Cell<bool>,
}

impl Executor {
    pub(super) fn new(worker: Worker) -> Result<Self> {
        let queue = Arc::new(Queue::new(worker.waker()?));
        Ok(Self {
            worker,
            queue,
            objects: RefCell::default(),
            operations: RefCell::default(),
            closures: Closures::new(),
            deferred: RefCell::default(),
            headway: Arc::default(),
            depth: Cell::new(0),
            stopped: Cell::new(false),
        })
    }

    /// The executor of the calling thread, if that is a progress thread.
    pub(super) fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Serves commands until `Stop`, and calls `on_stop` before the worker is dropped.
    pub(super) fn serve(self, on_stop: impl FnOnce()) {
        let executor = Rc::new(self);
        CURRENT.set(Some(executor.clone()));
        while !executor.stopped.get() {
            executor.turn(None);
            executor.run_deferred();
        }
        CURRENT.take();
        on_stop();
    }

    /// Runs `task` once all of the users' code that is now running or set aside has returned.
    pub(super) fn defer(&self, task: impl FnOnce(&Self) + 'static) {
        self.deferred.borrow_mut().push(Box::new(task));
    }

    fn run_deferred(&self) {
        // The closures may take turns, and so defer more.
        while let Some(tasks) = Some(self.deferred.take()).filter(|tasks| !tasks.is_empty()) {
            (0..self.closures.count_aside()).for_each(|_| self.run_oldest_closure());
            tasks.into_iter().for_each(|task| self.step(|| task(self)));
        }
    }

    /// Progresses the worker until the queue has work or the deadline passes, then runs some of the
    /// queue. A closure that was set aside comes first, so that as little as possible overtakes it.
    pub(super) fn turn(&self, deadline: Option<Instant>) {
        if self.closures.is_one_due() {
            self.step(|| drop(self.worker.progress()));
            return self.run_oldest_closure();
        }
        let wait = || self.step(|| self.progress(deadline));
        self.queue.turn(wait, |command| {
            self.step(|| self.run(command));
            !self.closures.is_one_due() && deadline.is_none_or(|it| Instant::now() < it)
        });
    }

    /// Does work that may call the application's code.
    fn step(&self, work: impl FnOnce()) {
        let depth = self.depth.replace(self.depth.get() + 1);
        catch_panic(work);
        self.depth.set(depth);
        if depth == 0 {
            self.headway.store(self.headway.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        }
    }

    /// Runs a closure of the application's, now or when the stack has room for it.
    pub(super) fn start_closure(&self, id: Id, closure: impl FnOnce(&Self) + 'static) {
        if let Some(closure) = self.closures.admit(id, Box::new(closure)) {
            self.run_closure(id, closure);
        }
    }

    fn run_oldest_closure(&self) {
        if let Some((id, closure)) = self.closures.take_oldest() {
            self.run_closure(id, closure);
        }
    }

    fn run_closure(&self, id: Id, closure: Task) {
        self.closures.run(id, || self.step(|| closure(self)));
    }

    fn progress(&self, deadline: Option<Instant>) {
        // The first call keeps an unbroken run of commands from starving the lanes.
        let progressed = self.worker.progress();
        // A handler that waits takes turns of its own, which may leave a closure or a task behind.
        let has_task = || self.depth.get() == 1 && !self.deferred.borrow().is_empty();
        let has_work = || self.queue.has_work() || self.closures.is_one_due() || has_task();
        match progressed.and_then(|_| self.worker.progress_until(deadline, has_work)) {
            Err(error) if error.kind() != ErrorKind::TimedOut => {
                log!(error, "the progress thread cannot progress its worker: {error}");
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
            _ => {}
        }
    }

    pub(super) fn run(&self, command: Command) {
        let operation = |id| take(&self.operations, id);
        match command {
            Command::Run(task) => task(self),
            Command::Poll(id) => {
                if let Some(operation) = operation(id) {
                    self.poll(id, operation);
                }
            }
            Command::Cancel(id) => {
                if let Some(operation) = operation(id) {
                    operation.cancel();
                    self.poll(id, operation);
                }
            }
            Command::Urge(id) => {
                if let Some(closure) = self.closures.take(id) {
                    self.run_closure(id, closure);
                }
            }
            Command::Abandon(id) => drop(operation(id)),
            Command::Release(id) => drop(self.remove(id)),
            Command::Stop => self.defer(|executor| executor.stopped.set(true)),
        }
    }

    /// Holds `request` under `id`, and calls `finish` with its outcome.
    pub(super) fn watch<T: 'static, B: 'static>(
        &self,
        id: Id,
        request: Request<T, B>,
        finish: impl FnOnce(&Self, Result<T>, B, Option<Ticket>) + 'static,
    ) {
        self.poll(id, Box::new(Some((request, finish))));
    }

    fn poll(&self, id: Id, mut operation: Box<dyn Operation>) {
        let waker = Waker::from(Arc::new(RequestWaker(self.queue.clone(), id)));
        if operation.poll(self, &mut task::Context::from_waker(&waker)).is_pending() {
            self.operations.borrow_mut().insert(id, operation);
        }
    }

    pub(super) fn insert(&self, object: impl Any) -> Id {
        let id = self.queue.new_id();
        self.objects.borrow_mut().insert(id, Rc::new(object));
        id
    }

    pub(super) fn get(&self, id: Id) -> Option<Rc<dyn Any>> {
        self.objects.borrow().get(&id).cloned()
    }

    pub(super) fn remove(&self, id: Id) -> Option<Rc<dyn Any>> {
        take(&self.objects, id)
    }
}

/// Removes an entry, and gives back the room that a burst has left.
fn take<T>(table: &RefCell<HashMap<Id, T>>, id: Id) -> Option<T> {
    let mut table = table.borrow_mut();
    let (len, capacity) = (table.len(), table.capacity());
    if capacity > SMALL_TABLE && len < capacity / 8 {
        table.shrink_to(2 * len);
    }
    table.remove(&id)
}

/// Keeps a panic in users' code from ending the thread. The panic hook has reported it, and a
/// request whose reply was dropped by the unwinding ends in an error.
pub(super) fn catch_panic(work: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
        // The payload is the application's too, and its destructor may panic again.
        std::mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}
