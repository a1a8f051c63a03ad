//! The future that a shared handle returns.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Instant;

use futures_channel::oneshot;

use super::executor::{Command, Executor};
use super::progress_thread::ProgressThread;
use super::queue::Id;
use crate::{Error, ErrorKind, Result};

/// Makes the command that gives a result back, if its request is dropped before the program has
/// seen it.
type Undo<T> = Box<dyn FnOnce(Result<T>) -> Command + Send>;

/// The progress thread's end of a request.
pub(super) struct Reply<T>(oneshot::Sender<(Result<T>, Option<Undo<T>>)>);

impl<T: Send + 'static> Reply<T> {
    pub(super) fn send(self, result: Result<T>) {
        drop(self.0.send((result, None)));
    }

    /// Sends the result of a receive or an accept, which goes to `give_back` if the program drops
    /// the request without seeing it.
    pub(super) fn lend(
        self,
        executor: &Executor,
        result: Result<T>,
        give_back: impl FnOnce(&Executor, Result<T>) + Send + 'static,
    ) {
        let undo = |result| Command::Run(Box::new(|executor| give_back(executor, result)));
        if let Err((result, Some(undo))) = self.0.send((result, Some(Box::new(undo)))) {
            executor.run(undo(result));
        }
    }
}

/// The result of an operation on a progress thread: await it under any runtime, or [`wait`].
///
/// The operation was queued when the request was made, and runs whether or not anyone polls.
/// Dropping the request is safe at any moment, as under a timeout or `select!`. A receive or an
/// accept then gives back what it has matched, to the next one. Anything else runs to its end, and
/// if it fails, so does the endpoint's next flush.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::SharedWorker::spawn(&ucr::Context::new()?)?;
/// let request = worker.recv_vec::<u8>(ucr::Match::any());
/// request.cancel();
/// assert_eq!(request.wait().unwrap_err().kind(), ucr::ErrorKind::Cancelled);
/// # Ok::<(), ucr::Error>(())
/// ```
///
/// [`wait`]: Self::wait
#[must_use = "only the request tells whether the operation succeeded"]
pub struct SharedRequest<T> {
    reply: oneshot::Receiver<(Result<T>, Option<Undo<T>>)>,
    thread: Arc<ProgressThread>,
    id: Id,
    finished: bool,
    is_closure: bool,
}

impl<T: Send + 'static> SharedRequest<T> {
    /// Queues `start`, which answers at once or has the executor watch a request under the id.
    pub(super) fn submit(
        thread: &Arc<ProgressThread>,
        start: impl FnOnce(&Executor, Id, Reply<T>) + Send + 'static,
    ) -> Self {
        let (sender, reply) = oneshot::channel();
        let id = thread.queue.new_id();
        thread.run(move |executor| start(executor, id, Reply(sender)));
        Self { reply, thread: thread.clone(), id, finished: false, is_closure: false }
    }

    /// Marks the request as that of a closure of the application's.
    pub(super) fn of_closure(mut self) -> Self {
        self.is_closure = true;
        self
    }
}

impl<T> SharedRequest<T> {
    /// Blocks the calling thread until the operation ends.
    pub fn wait(mut self) -> Result<T> {
        self.prepare_to_wait()?;
        block_on(&mut self)
    }

    /// Blocks until the operation ends, or gives the request back, still running, at the deadline.
    pub fn wait_until(mut self, deadline: Instant) -> Result<Result<T>, Self> {
        // A wait that cannot succeed simply lasts until its deadline.
        drop(self.prepare_to_wait());
        block_until(&mut self, Some(deadline)).ok_or(self)
    }

    /// Makes sure that a closure can end while a progress thread waits for it.
    fn prepare_to_wait(&self) -> Result<()> {
        let Some(executor) = self.is_closure.then(Executor::current).flatten() else {
            return Ok(());
        };
        if Arc::ptr_eq(&executor.queue, &self.thread.queue) && executor.closures.is_running(self.id)
        {
            let text = "this waits for a closure that cannot resume before the caller has returned; \
                        wait for that closure on another thread";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.thread.send(Command::Urge(self.id));
        Ok(())
    }

    /// Asks the operation to stop, like [`Request::cancel`](crate::Request::cancel). The request
    /// then ends with [`ErrorKind::Cancelled`], or with its result if it was too late.
    pub fn cancel(&self) {
        self.thread.send(Command::Cancel(self.id));
    }
}

impl<T> Future for SharedRequest<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<T>> {
        self.thread.check()?;
        let reply = ready!(Pin::new(&mut self.reply).poll(cx));
        self.finished = true;
        let result = reply.map(|(result, _)| result).unwrap_or_else(|oneshot::Canceled| {
            Err(Error::new(ErrorKind::Cancelled, "the operation panicked on the progress thread"))
        });
        Poll::Ready(result.map_err(Error::seen))
    }
}

impl<T> Drop for SharedRequest<T> {
    fn drop(&mut self) {
        if self.finished || self.thread.check().is_err() {
            return;
        }
        // From here on the thread cannot send a result, so it is given back on exactly one side.
        // Either way that happens before the thread starts any operation that is called later.
        self.reply.close();
        match self.reply.try_recv() {
            Ok(Some((result, Some(undo)))) => self.thread.send(undo(result)),
            Ok(Some(_)) => {}
            _ => self.thread.send(Command::Abandon(self.id)),
        }
    }
}

impl<T> fmt::Debug for SharedRequest<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRequest").field("id", &self.id).finish_non_exhaustive()
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn block_on<F: Future + Unpin>(future: &mut F) -> F::Output {
    loop {
        if let Some(output) = block_until(future, None) {
            return output;
        }
    }
}

/// Polls until the future is ready or the deadline passes. A progress thread goes on serving its
/// queue meanwhile, since the future may depend on that.
pub(super) fn block_until<F: Future + Unpin>(
    future: &mut F,
    deadline: Option<Instant>,
) -> Option<F::Output> {
    let executor = Executor::current();
    let waker = match &executor {
        Some(executor) => Waker::from(executor.queue.clone()),
        None => Waker::from(Arc::new(Unpark(thread::current()))),
    };
    let output = loop {
        if let Poll::Ready(output) =
            Pin::new(&mut *future).poll(&mut task::Context::from_waker(&waker))
        {
            break Some(output);
        }
        match (&executor, deadline) {
            (_, Some(deadline)) if Instant::now() >= deadline => break None,
            (Some(executor), _) => executor.turn(deadline),
            (None, Some(deadline)) => {
                thread::park_timeout(deadline.saturating_duration_since(Instant::now()))
            }
            (None, None) => thread::park(),
        }
    };
    if executor.is_some() {
        // These turns may have cleared a doorbell that was rung for an enclosing turn, so it is
        // rung again.
        waker.wake();
    }
    output
}
