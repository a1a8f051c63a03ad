//! Progresses a plain worker from tokio's event loop.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Error, ErrorKind, Result, Worker};

impl Worker {
    /// Runs `future` inside a tokio runtime and progresses the worker meanwhile, sleeping on its
    /// descriptor when there is nothing to do. It starts no thread.
    ///
    /// Everything that uses the worker belongs inside `future`, because the worker is armed anew
    /// after each poll of it. For several tasks, pass `LocalSet::run_until`.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let worker = ucr::Context::new()?.worker()?;
    /// let myself = worker.connect(worker.address())?;
    /// let tasks = tokio::task::LocalSet::new();
    /// tasks.spawn_local(async move { myself.isend(7, "hello").await });
    ///
    /// let message = tasks.run_until(worker.irecv_vec::<u8>(ucr::Match::tag(7)));
    /// let (received, text) = worker.progress_during(message).await?;
    /// assert_eq!((received?.tag, &text[..]), (7, &b"hello"[..]));
    /// # Ok::<(), ucr::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Panics
    ///
    /// Like tokio's own sockets, outside a runtime that has I/O enabled.
    pub async fn progress_during<F: Future>(&self, future: F) -> Result<F::Output> {
        let failed = |cause: std::io::Error| {
            let text = format!(
                "tokio cannot watch the worker's descriptor: {cause}; use one progress_during per worker at a time"
            );
            Error::new(ErrorKind::Resource, text).caused_by(cause)
        };
        // SAFETY: a worker's descriptor stays the same, and open, while any handle to it exists.
        let descriptor =
            unsafe { AsyncFd::register_with_interest(self.clone(), Interest::READABLE) };
        let descriptor = descriptor.map_err(|error| failed(std::io::Error::from(error)))?;
        let mut future = pin!(future);
        poll_fn(|cx| {
            if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            if self.progress()? || !self.arm()? {
                // Going round through the runtime gives its other tasks their turn.
                cx.waker().wake_by_ref();
            } else if let Poll::Ready(ready) = descriptor.poll_read_ready(cx) {
                ready.map_err(failed)?.clear_ready();
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }
}
