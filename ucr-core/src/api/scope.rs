//! Requests on borrowed memory.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::slice_from_raw_parts_mut;

use super::buffer;
use super::endpoint::Endpoint;
use super::finish::Finish;
use super::plain::Plain;
use super::receiving;
use super::remote_window::RemoteWindow;
use super::request::Request;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::OpId;
use crate::proto::ops::{Received, Stage, Started};
use crate::proto::rma::access::{Action, Block};
use crate::proto::tag::filter::Match;

/// Lends borrowed memory to requests, as [`std::thread::scope`] lends it to threads.
///
/// Its end finishes its sends, puts and gets, whether their requests were dropped or forgotten, and
/// a failure among them fails the endpoint's next flush. A large send takes until the peer receives
/// it, so call [`cancel`](Self::cancel) before leaving a scope whose sends nobody will receive.
/// Receives that have not matched are cancelled.
///
/// If the closure panics, the end does not wait for receivers. Each gets an error in the place of
/// a message that had not left. In every case nothing touches the memory afterwards.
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

/// Ends the scope at `depth`. Dropping it is the way for a scope that unwinds.
struct End<'a>(&'a Worker, u32);

impl End<'_> {
    #[inline(always)]
    fn normally(self) {
        let Self(worker, depth) = self;
        let is_idle = worker.inspect().map_or(true, |mut engine| engine.node.ops().is_idle(depth));
        worker.shared.scope_depth.set(depth - u32::from(is_idle));
        if is_idle { std::mem::forget(self) } else { self.finish_operations() }
    }

    /// Waits for all but the receives, which the drop then ends.
    #[inline(never)]
    fn finish_operations(self) {
        let Self(worker, depth) = self;
        let mut unfinished = worker.lent(depth);
        if let Ok(mut engine) = worker.inspect() {
            // A send that lacks credit leaves only when earlier ones have been received.
            unfinished
                .sort_by_cached_key(|&id| engine.node.send_status(id).map(|(serial, _)| serial));
        }
        for id in unfinished {
            let mut told = false;
            // It fails only in a forked child, which has nothing to finish.
            _ = worker.progress_until(None, || {
                let Ok(mut engine) = worker.enter() else { return true };
                let node = &mut engine.node;
                match node.ops().pending(id).map(|op| op.stage()) {
                    Some(Stage::Sending { .. }) if node.send_status(id).is_some_and(|it| !it.1) => {
                    }
                    Some(Stage::OneSided { .. }) => {}
                    _ => return true,
                }
                told = told || node.tell_awaited(id);
                node.relieve_scopes(receiving::allocate::<u8>);
                false
            });
        }
    }
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        let Self(worker, depth) = *self;
        let mut unfinished = worker.lent(depth);
        worker.shared.scope_depth.set(depth - 1);
        unfinished.retain(|&id| !worker.interrupt(id));
        for id in unfinished {
            worker.drain(|engine| engine.node.ops().pending(id).is_none());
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
        let depth = self.shared.scope_depth.get() + 1;
        self.shared.scope_depth.set(depth);
        let end = End(self, depth);
        let result = body(&Scope { worker: self.clone(), depth, lifetimes: PhantomData });
        end.normally();
        result
    }

    /// The unfinished operations of the scope at `depth`.
    fn lent(&self, depth: u32) -> Vec<OpId> {
        self.inspect().map_or_else(|_| Vec::new(), |mut engine| engine.node.ops().lent(depth))
    }
}

#[cold]
fn foreign() -> Error {
    Error::new(ErrorKind::InvalidInput, "the endpoint belongs to another worker than the scope")
}

impl<'scope> Scope<'scope, '_> {
    /// # Safety
    /// `B` is a reference for `'scope` or a `Vec` of such, and `start` points the operation at nothing else.
    #[inline(always)]
    unsafe fn lend<T, B>(
        &self,
        endpoint: &Endpoint,
        buffer: B,
        finish: Finish<T, B>,
        start: impl FnOnce(&mut B) -> Result<Started>,
    ) -> Request<T, B> {
        if !endpoint.worker.is(&self.worker) {
            return Request::failed(endpoint.note_failure(foreign()), buffer);
        }
        // SAFETY: the scope outlasts the operation, and `B` is as that call requires.
        unsafe {
            endpoint.request(
                buffer,
                finish,
                #[inline(always)]
                |buffer| {
                    let started = start(buffer)?;
                    if let Started::Pending(id) = started {
                        self.worker.inspect()?.node.ops().lend(id, self.depth);
                    }
                    Ok(started)
                },
            )
        }
    }

    /// Cancels all of the scope's unfinished operations, so that its end waits for no receiver.
    ///
    /// Each send ends at once, even if its peer is stopped, and arrives whole or not at all. A put or
    /// a get that has begun, and a receive that has matched, still run to their end.
    pub fn cancel(&self) {
        self.worker.lent(self.depth).into_iter().for_each(|id| self.worker.cancel(id, true));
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
                to,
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
            Request::receive(
                &self.worker,
                (Some(self.depth), filter),
                buffer,
                Finish::MESSAGE,
                #[inline(always)]
                |items| slice_from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(*items)),
                #[inline(always)]
                |items, _| Some(buffer::as_bytes(items)),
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
                window.endpoint(),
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
                window.endpoint(),
                buffer,
                Finish::NOTHING,
                #[inline(always)]
                |buffer| window.start(Action::Get, offset, buffer::target(buffer)),
            )
        }
    }

    /// Like [`RemoteWindow::iput_batch`].
    pub fn iput_batch<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        blocks: &[Block],
        data: &'scope [T],
    ) -> Request<(), &'scope [T]> {
        // SAFETY: `data` is borrowed for the scope, and a put only reads.
        unsafe {
            self.lend(window.endpoint(), data, Finish::NOTHING, |data| {
                window.start_batch(Action::Put, blocks, buffer::raw(data))
            })
        }
    }

    /// Like [`RemoteWindow::iget_batch`].
    pub fn iget_batch<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        blocks: &[Block],
        buffer: &'scope mut [T],
    ) -> Request<(), &'scope mut [T]> {
        // SAFETY: `buffer` is borrowed for the scope.
        unsafe {
            self.lend(window.endpoint(), buffer, Finish::NOTHING, |buffer| {
                window.start_batch(Action::Get, blocks, buffer::raw_mut(buffer))
            })
        }
    }

    /// Like [`RemoteWindow::iput_pages`].
    pub fn iput_pages<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        offsets: &[usize],
        pages: Vec<&'scope [T]>,
    ) -> Request<(), Vec<&'scope [T]>> {
        // SAFETY: the pages are borrowed for the scope, and a put only reads.
        unsafe {
            self.lend(window.endpoint(), pages, Finish::NOTHING, |pages| {
                window.start_pages(
                    Action::Put,
                    offsets,
                    pages.iter().map(|page| Ok(buffer::raw(page))),
                )
            })
        }
    }

    /// Like [`RemoteWindow::iget_pages`]. The pages may be any parts of one pool, as `chunks_mut`
    /// gives them, so the rest of it can be used or fetched from other peers meanwhile.
    pub fn iget_pages<T: Plain>(
        &'scope self,
        window: &RemoteWindow,
        offsets: &[usize],
        pages: Vec<&'scope mut [T]>,
    ) -> Request<(), Vec<&'scope mut [T]>> {
        // SAFETY: the pages are borrowed for the scope.
        unsafe {
            self.lend(window.endpoint(), pages, Finish::NOTHING, |pages| {
                let pages = pages.iter_mut().map(|page| Ok(buffer::raw_mut(page)));
                window.start_pages(Action::Get, offsets, pages)
            })
        }
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
