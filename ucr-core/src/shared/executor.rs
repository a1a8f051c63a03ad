//! The progress thread's side: its loop, and the objects and requests that it holds.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker, ready};
use std::thread;
use std::time::{Duration, Instant};

use super::queue::Id;
use crate::api::giving_back::Ticket;
use crate::{ErrorKind, Request, Result, Worker};

/// Keeps a worker whose progress fails again and again from burning a core.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

thread_local! {
    static CURRENT: RefCell<Option<Rc<Executor>>> = const { RefCell::new(None) };
}

pub(super) enum Command {
    Run(Box<dyn FnOnce(&Executor) + Send>),
    Poll(Id),
    Cancel(Id),
    /// Drops a request, with the effect that this has on a plain worker.
    Abandon(Id),
    /// Drops an object.
    Release(Id),
    Stop,
}

pub(super) type Queue = super::queue::Queue<Command>;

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

type Deferred = Box<dyn FnOnce(&Executor)>;

/// The state of a progress thread. Users' code may re-enter it, so no borrow is held across a call.
pub(super) struct Executor {
    pub(super) worker: Worker,
    pub(super) queue: Arc<Queue>,
    objects: RefCell<HashMap<Id, Rc<dyn Any>>>,
    operations: RefCell<HashMap<Id, Box<dyn Operation>>>,
    deferred: RefCell<Vec<Deferred>>,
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
            deferred: RefCell::default(),
            stopped: Cell::new(false),
        })
    }

    /// The executor of the calling thread, if that is a progress thread.
    pub(super) fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Serves commands until `Stop`.
    pub(super) fn serve(self) {
        let executor = Rc::new(self);
        CURRENT.set(Some(executor.clone()));
        while !executor.stopped.get() {
            executor.turn(None);
            executor.deferred.take().into_iter().for_each(|task| catch_panic(|| task(&executor)));
        }
        CURRENT.take();
    }

    /// Runs `task` once all of the users' code that is now running on the thread has returned.
    pub(super) fn defer(&self, task: impl FnOnce(&Self) + 'static) {
        self.deferred.borrow_mut().push(Box::new(task));
    }

    /// Progresses the worker until the queue has work or the deadline passes, then runs the queue.
    pub(super) fn turn(&self, deadline: Option<Instant>) {
        let wait = || catch_panic(|| self.progress(deadline));
        self.queue.turn(wait, |command| catch_panic(|| self.run(command)));
    }

    fn progress(&self, deadline: Option<Instant>) {
        // The first call keeps an unbroken run of commands from starving the lanes.
        let progressed = self.worker.progress();
        match progressed
            .and_then(|_| self.worker.progress_until(deadline, || self.queue.has_work()))
        {
            Err(error) if error.kind() != ErrorKind::TimedOut => {
                tracing::error!("the progress thread cannot progress its worker: {error}");
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
            _ => {}
        }
    }

    pub(super) fn run(&self, command: Command) {
        let operation = |id| self.operations.borrow_mut().remove(&id);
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
            Command::Abandon(id) => drop(operation(id)),
            Command::Release(id) => drop(self.remove(id)),
            Command::Stop => self.stopped.set(true),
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
        self.objects.borrow_mut().remove(&id)
    }
}

/// Keeps a panic in users' code from ending the thread. The panic hook has reported it, and a
/// request whose reply was dropped by the unwinding ends in an error.
pub(super) fn catch_panic(work: impl FnOnce()) {
    drop(panic::catch_unwind(AssertUnwindSafe(work)));
}
