//! Requests that carry a buffer, and give it back whatever happens.

use std::cell::UnsafeCell;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Instant;

use super::executor::Executor;
use super::progress_thread::ProgressThread;
use super::request::{Reply, SharedRequest, block_on, block_until};
use crate::api::giving_back::Ticket;
use crate::{Match, Received, RecvBuffer, Request, Result, SendBuffer};

/// A [`SharedRequest`] that holds a buffer, and returns it with the result, on error too.
///
/// If it is dropped in flight, the progress thread keeps the buffer until the operation ends.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::SharedWorker::spawn(&ucr::Context::new()?)?;
/// let transfer = worker.recv(ucr::Match::any(), Vec::<u8>::with_capacity(64));
/// transfer.cancel();
/// let (result, buffer) = transfer.wait();
/// assert!(result.is_err() && buffer.capacity() >= 64);
/// # Ok::<(), ucr::Error>(())
/// ```
#[must_use = "only the transfer tells whether the operation succeeded, and returns the buffer"]
pub struct SharedTransfer<T, B> {
    request: SharedRequest<T>,
    cell: Option<Arc<BufferCell<B>>>,
}

/// A buffer that stays within reach of its owner while the thread uses it, because after a `fork`
/// there is no thread to give it back.
struct BufferCell<B>(UnsafeCell<Option<B>>);

// SAFETY: one side at a time reaches the buffer: the `Lent` until the request ends, then the transfer.
unsafe impl<B: Send> Sync for BufferCell<B> {}

/// The worker's access to a [`BufferCell`], for as long as its request runs.
pub(super) struct Lent<B>(Arc<BufferCell<B>>);

/// Hands the result of a transfer to its owner.
type Finish<T, B> = fn(&Executor, Result<T>, Lent<B>, Option<Ticket>, Reply<T>);

impl<T: Send + 'static, B: Send + 'static> SharedTransfer<T, B> {
    pub(super) fn submit(
        thread: &Arc<ProgressThread>,
        buffer: B,
        start: impl FnOnce(&Executor, Lent<B>) -> Request<T, Lent<B>> + Send + 'static,
    ) -> Self {
        Self::submit_with(thread, buffer, start, |_, result, _, _, reply| reply.send(result))
    }

    fn submit_with(
        thread: &Arc<ProgressThread>,
        buffer: B,
        start: impl FnOnce(&Executor, Lent<B>) -> Request<T, Lent<B>> + Send + 'static,
        finish: Finish<T, B>,
    ) -> Self {
        let cell = Arc::new(BufferCell(UnsafeCell::new(Some(buffer))));
        let own = Some(cell.clone());
        let request = SharedRequest::submit(thread, move |executor, id, reply| {
            // The reply stays outside the `Lent`, which is leaked if a method of the buffer panics.
            executor.watch(
                id,
                start(executor, Lent(cell)),
                move |executor, result, lent, ticket| {
                    finish(executor, result, lent, ticket, reply);
                },
            );
        });
        Self { request, cell: own }
    }
}

impl<B: RecvBuffer + Send> SharedTransfer<Received, B> {
    /// Queues a receive, which gives its message back if it is dropped unseen.
    pub(super) fn receive(thread: &Arc<ProgressThread>, filter: Match, buffer: B) -> Self {
        let start = move |executor: &Executor, lent| executor.worker.irecv(filter, lent);
        Self::submit_with(thread, buffer, start, |executor, result, mut lent, ticket, reply| {
            match ticket {
                // A transfer that is dropped unseen has left the buffer in the cell.
                Some(ticket) => reply.lend(executor, result, move |executor, _| {
                    executor.worker.redeem(ticket, &mut lent)
                }),
                None => reply.send(result),
            }
        })
    }
}

impl<T, B> SharedTransfer<T, B> {
    /// Blocks the calling thread until the operation ends.
    pub fn wait(mut self) -> (Result<T>, B) {
        block_on(&mut self)
    }

    /// Blocks until the operation ends, or gives the transfer back, still running, at the deadline.
    pub fn wait_until(mut self, deadline: Instant) -> Result<(Result<T>, B), Self> {
        block_until(&mut self, Some(deadline)).ok_or(self)
    }

    /// Asks the operation to stop; see [`SharedRequest::cancel`].
    pub fn cancel(&self) {
        self.request.cancel();
    }
}

impl<T, B> Future for SharedTransfer<T, B> {
    type Output = (Result<T>, B);

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.request).poll(cx));
        // SAFETY: the worker is done with the buffer. It has given the `Lent` back, or a method of
        // the buffer has panicked before or after the operation, or this is the child of a fork.
        let buffer = self.cell.take().and_then(|cell| unsafe { (*cell.0.get()).take() });
        Poll::Ready((result, buffer.expect("a transfer was polled after it ended")))
    }
}

impl<T, B> fmt::Debug for SharedTransfer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedTransfer").field(&self.request).finish()
    }
}

impl<B> Lent<B> {
    fn inner(&self) -> &B {
        // SAFETY: as in `buffer`. A transfer that is dropped leaves the buffer to the `Lent` too.
        unsafe { (*self.0.0.get()).as_ref().unwrap_unchecked() }
    }

    pub(super) fn buffer(&mut self) -> &mut B {
        // SAFETY: until the request ends, the `Lent` alone reaches the cell, and the buffer is in it.
        unsafe { (*self.0.0.get()).as_mut().unwrap_unchecked() }
    }
}

impl<B> AsMut<[B]> for Lent<Vec<B>> {
    fn as_mut(&mut self) -> &mut [B] {
        self.buffer()
    }
}

// SAFETY: these are the bytes of `B`, which does not move or change while it is lent.
unsafe impl<B: SendBuffer> SendBuffer for Lent<B> {
    fn as_bytes(&self) -> &[u8] {
        self.inner().as_bytes()
    }

    fn check_present(&self) -> Result<()> {
        self.inner().check_present()
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl<B: RecvBuffer> RecvBuffer for Lent<B> {
    fn room(&mut self) -> *mut [u8] {
        self.buffer().room()
    }

    unsafe fn set_filled(&mut self, len: usize) -> bool {
        // SAFETY: the caller's promise is about the room of `B`.
        unsafe { self.buffer().set_filled(len) }
    }
}
