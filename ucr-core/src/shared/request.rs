//! The future that a shared handle returns.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Instant;

use futures_channel::oneshot;

use super::host::{Command, Host, Id};
use super::link::Link;
use crate::{Error, ErrorKind, Result};

type Reply<T> = oneshot::Sender<Result<T>>;

/// The result of an operation on a progress thread: await it under any runtime, or [`wait`].
///
/// The operation was queued when the request was made, and runs whether or not anyone polls.
/// Dropping the request is safe at any moment. It withdraws a receive or an accept that has not
/// matched, and waits the moment that the thread takes to confirm it, so nothing that arrives
/// afterwards is lost. Anything else runs to its end. A receive that had matched is lost with its
/// request: to lose nothing, poll `&mut request` under the timeout, or [`cancel`] and await it.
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
/// [`cancel`]: Self::cancel
#[must_use = "only the request tells whether the operation succeeded"]
pub struct SharedRequest<T> {
    reply: oneshot::Receiver<Result<T>>,
    link: Arc<Link>,
    id: Id,
    finished: bool,
    takes_arrivals: bool,
}

impl<T: Send + 'static> SharedRequest<T> {
    /// Queues `start`, which answers at once or has the host watch a request under the id.
    pub(super) fn submit(
        link: &Arc<Link>,
        start: impl FnOnce(&Host, Id, Reply<T>) + Send + 'static,
    ) -> Self {
        let (sender, reply) = oneshot::channel();
        let id = link.queue.new_id();
        link.run(move |host| start(host, id, sender));
        Self { reply, link: link.clone(), id, finished: false, takes_arrivals: false }
    }
}

impl<T> SharedRequest<T> {
    /// Marks a receive or an accept, which must be gone from the worker when its drop returns.
    pub(super) fn taking_arrivals(mut self) -> Self {
        self.takes_arrivals = true;
        self
    }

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
        Poll::Ready(reply.unwrap_or_else(|oneshot::Canceled| {
            Err(Error::new(ErrorKind::Cancelled, "the operation panicked on the progress thread"))
        }))
    }
}

impl<T> Drop for SharedRequest<T> {
    fn drop(&mut self) {
        if self.finished
            || self.link.check().is_err()
            || matches!(self.reply.try_recv(), Ok(Some(_)))
        {
            return;
        }
        self.link.send(Command::Abandon(self.id));
        if self.takes_arrivals {
            // Until the thread has seen the command, it could still match a message that the
            // caller goes on to ask a peer for.
            drop(SharedRequest::submit(&self.link, |_, _, reply| drop(reply.send(Ok(())))).wait());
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
