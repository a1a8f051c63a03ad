//! Requests on borrowed memory.

use std::fmt;
use std::marker::PhantomData;

use super::buffer::{self, Plain};
use super::endpoint::Endpoint;
use super::remote_window::RemoteWindow;
use super::request::{Finish, Request};
use super::worker::Worker;
use crate::engine::Started;
use crate::error::{Error, ErrorKind, Result};
use crate::state::matching::Match;
use crate::state::ops::Received;
use crate::state::region::Action;

/// Lends borrowed memory to requests, as [`std::thread::scope`] lends it to threads.
///
/// Its end cancels what is unfinished and waits until nothing touches the memory, even if a request
/// was forgotten or the closure panics. So wait for every send that has to arrive.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let peer = worker.connect(worker.address())?;
/// let mut field = [1.0_f32, 2.0, 0.0, 0.0];
/// let (inner, halo) = field.split_at_mut(2);
/// worker.scope(|scope| {
///     let incoming = scope.irecv(ucr::Match::tag(0), halo);
///     scope.isend(&peer, 0, inner).wait().0?;
///     incoming.wait().0
/// })?;
/// assert_eq!(field, [1.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    worker: Worker,
    depth: u32,
    /// Both lifetimes are invariant, so that neither can shrink to admit a shorter borrow.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Ends the scope at `depth`.
struct End<'a>(&'a Worker, u32);

impl Drop for End<'_> {
    #[inline]
    fn drop(&mut self) {
        let Self(worker, depth) = *self;
        let Ok(unfinished) = worker.inspect().map(|mut engine| {
            engine.hub.ops.depth = depth - 1;
            engine.hub.ops.lent(depth)
        }) else {
            return;
        };
        unfinished.iter().for_each(|&id| worker.cancel(id, true));
        for id in unfinished {
            worker.drain(|engine| engine.hub.ops.pending(id).is_none());
        }
    }
}

impl Worker {
    /// Runs `body` with a [`Scope`].
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R,
    ) -> R {
        let depth = self.inspect().map_or(1, |mut engine| {
            engine.hub.ops.depth += 1;
            engine.hub.ops.depth
        });
        let _end = End(self, depth);
        body(&Scope { worker: self.clone(), depth, lifetimes: PhantomData })
    }
}

#[cold]
fn foreign() -> Error {
    Error::new(ErrorKind::InvalidInput, "the endpoint belongs to another worker than the scope")
}

impl<'scope> Scope<'scope, '_> {
    /// # Safety
    /// `B` is a reference for `'scope`, and `start` points the operation at nothing else.
    #[inline(always)]
    unsafe fn lend<T, B>(
        &self,
        owner: &Worker,
        buffer: B,
        finish: Finish<T, B>,
        start: impl FnOnce(&mut B) -> Result<Started>,
    ) -> Request<T, B> {
        if !owner.is(&self.worker) {
            return Request::failed(foreign(), buffer);
        }
        // SAFETY: the scope outlasts the operation, and a reference has no destructor.
        unsafe {
            Request::start(
                owner,
                buffer,
                finish,
                #[inline(always)]
                |buffer| {
                    let started = start(buffer)?;
                    if let Started::Pending(id) = started {
                        self.worker.inspect()?.hub.ops.lend(id, self.depth);
                    }
                    Ok(started)
                },
            )
        }
    }

    /// Starts an [`Endpoint::send`].
    #[inline(always)]
    pub fn isend<T: Plain>(
        &'scope self,
        to: &Endpoint,
        tag: u64,
        data: &'scope [T],
    ) -> Request<(), &'scope [T]> {
        // SAFETY: `data` is borrowed for the scope.
        unsafe {
            self.lend(
                &to.worker,
                data,
                Finish::NOTHING,
                #[inline(always)]
                |data| to.start(&to.envelope(tag), buffer::as_bytes(data)),
            )
        }
    }

    /// Starts a [`Worker::recv`].
    #[inline(always)]
    pub fn irecv<T: Plain>(
        &'scope self,
        filter: Match,
        buffer: &'scope mut [T],
    ) -> Request<Received, &'scope mut [T]> {
        // SAFETY: `buffer` is borrowed for the scope.
        unsafe {
            Request::start(
                &self.worker,
                buffer,
                Finish::MESSAGE,
                #[inline(always)]
                |buffer| self.worker.post(self.depth, filter, buffer::target(buffer)),
            )
        }
    }

    /// Starts a [`RemoteWindow::put`].
    #[inline]
    pub fn iput<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        offset: usize,
        data: &'scope [T],
    ) -> Request<(), &'scope [T]> {
        // SAFETY: `data` is borrowed for the scope.
        unsafe {
            self.lend(
                window.endpoint().worker(),
                data,
                Finish::NOTHING,
                #[inline(always)]
                |data| window.start(Action::Put, offset, buffer::source(data)),
            )
        }
    }

    /// Starts a [`RemoteWindow::get`].
    #[inline]
    pub fn iget<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        offset: usize,
        buffer: &'scope mut [T],
    ) -> Request<(), &'scope mut [T]> {
        // SAFETY: `buffer` is borrowed for the scope.
        unsafe {
            self.lend(
                window.endpoint().worker(),
                buffer,
                Finish::NOTHING,
                #[inline(always)]
                |buffer| window.start(Action::Get, offset, buffer::target(buffer)),
            )
        }
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
