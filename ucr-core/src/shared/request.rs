//! The future that a shared handle returns.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Instant;

use futures_channel::oneshot;

use super::host::{Command, Host};
use super::link::Link;
use super::queue::Id;
use crate::{Error, ErrorKind, Result};

/// Makes the command that gives a result back, if its request is dropped without having seen it.
type Undo<T> = Box<dyn FnOnce(Result<T>) -> Command + Send>;

/// The progress thread's end of a request.
pub(super) struct Reply<T>(oneshot::Sender<(Result<T>, Option<Undo<T>>)>);

impl<T: Send + 'static> Reply<T> {
    pub(super) fn send(self, result: Result<T>) {
        drop(self.0.send((result, None)));
    }

    /// Sends the result of a receive or an accept, which `give_back` gets if the program does not.
    pub(super) fn lend(
        self,
        host: &Host,
        result: Result<T>,
        give_back: impl FnOnce(&Host, Result<T>) + Send + 'static,
    ) {
        let undo = |result| Command::Run(Box::new(|host| give_back(host, result)));
        if let Err((result, Some(undo))) = self.0.send((result, Some(Box::new(undo)))) {
            host.run(undo(result));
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
    link: Arc<Link>,
    id: Id,
    finished: bool,
}

impl<T: Send + 'static> SharedRequest<T> {
    /// Queues `start`, which answers at once or has the host watch a request under the id.
    pub(super) fn submit(
        link: &Arc<Link>,
        start: impl FnOnce(&Host, Id, Reply<T>) + Send + 'static,
    ) -> Self {
        let (sender, reply) = oneshot::channel();
        let id = link.queue.new_id();
        link.run(move |host| start(host, id, Reply(sender)));
        Self { reply, link: link.clone(), id, finished: false }
    }
}

impl<T> SharedRequest<T> {
    /// Blocks the calling thread until the operation ends.
    pub fn wait(mut self) -> Result<T> {
        block_on(&mut self)
    }

    /// Blocks until the operation ends, or gives the request back, still running, at the deadline.
    pub fn wait_until(mut self, deadline: Instant) -> Result<Result<T>, Self> {
        block_until(&mut self, Some(deadline)).ok_or(self)
    }

    /// Asks the operation to stop, like [`Request::cancel`](crate::Request::cancel). The request
    /// then ends with [`ErrorKind::Cancelled`], or with its result if it was too late.
    pub fn cancel(&self) {
        self.link.send(Command::Cancel(self.id));
    }
}

impl<T> Future for SharedRequest<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<T>> {
        self.link.check()?;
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
        if self.finished || self.link.check().is_err() {
            return;
        }
        // From here on the thread cannot send a result, so it is given back on exactly one side.
        // Either way that happens before the thread starts any operation that is called later.
        self.reply.close();
        match self.reply.try_recv() {
            Ok(Some((result, Some(undo)))) => self.link.send(undo(result)),
            Ok(Some(_)) => {}
            _ => self.link.send(Command::Abandon(self.id)),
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
    let host = Host::current();
    let waker = match &host {
        Some(host) => Waker::from(host.queue.clone()),
        None => Waker::from(Arc::new(Unpark(thread::current()))),
    };
    let output = loop {
        if let Poll::Ready(output) =
            Pin::new(&mut *future).poll(&mut task::Context::from_waker(&waker))
        {
            break Some(output);
        }
        match (&host, deadline) {
            (_, Some(deadline)) if Instant::now() >= deadline => break None,
            (Some(host), _) => host.turn(deadline),
            (None, Some(deadline)) => {
                thread::park_timeout(deadline.saturating_duration_since(Instant::now()))
            }
            (None, None) => thread::park(),
        }
    };
    if host.is_some() {
        // These turns may have used up a signal that was meant for an enclosing one.
        waker.wake();
    }
    output
}
