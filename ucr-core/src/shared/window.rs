//! Windows of a progress thread, on the owner's side and on the peer's.

use std::cell::RefCell;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::executor::Executor;
use super::proxy::Proxy;
use super::{SharedRequest, SharedTransfer};
use crate::{
    Access, Atomic, Block, Error, ErrorKind, Key, Plain, RecvBuffer, RemoteWindow, Result,
    SendBuffer, Subwindow, Window, Word,
};

/// A [`Window`] of a [`SharedWorker`](crate::SharedWorker): peers reach it on every lane while the
/// application computes. Dropping it revokes the key, once the thread has come to that.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let (owner, peer) = (ucr::SharedWorker::spawn(&context)?, ucr::SharedWorker::spawn(&context)?);
/// let window = owner.expose(vec![0u32; 3], ucr::Access::WRITE).wait()?;
///
/// let remote = peer.connect(owner.address()).wait()?.open(&window.key()).wait()?;
/// remote.put(4, vec![7u32]).wait().0?;
/// assert_eq!(window.revoke().wait()?, [0, 7, 0]);
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Debug)]
pub struct SharedWindow<B = ()> {
    /// In a cell, since a closure that waits lets later ones run.
    window: Proxy<RefCell<Window<B>>>,
    key: Key,
}

impl<B: Send + 'static> SharedWindow<B> {
    pub(super) fn new(executor: &Executor, window: Window<B>) -> Result<Self> {
        Ok(Self { key: window.key(), window: Proxy::new(executor, RefCell::new(window))? })
    }

    /// What a peer needs to open the window.
    pub fn key(&self) -> Key {
        self.key.clone()
    }

    /// Runs `call` on the progress thread, like [`SharedWorker::with`](crate::SharedWorker::with).
    /// This is how the owner reads and writes the window.
    pub fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Window<B>) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.window.with(|window| call(&*window.try_borrow().map_err(in_use)?))
    }

    /// Runs `call` on the progress thread with a [`Window::slice`] of these `bytes`.
    ///
    /// While `call` waits for a request, other closures on this window fail as
    /// [`InvalidInput`](ErrorKind::InvalidInput), as `call` does if one of those is waiting.
    pub fn with_slice<T: Plain, R: Send + 'static>(
        &self,
        bytes: impl RangeBounds<usize> + Send + 'static,
        call: impl FnOnce(&mut [T]) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.window.with(|window| call(&mut window.try_borrow_mut().map_err(in_use)?.slice(bytes)?))
    }

    /// Like [`Window::subwindow`].
    pub fn subwindow(
        &self,
        bytes: impl RangeBounds<usize> + Send + 'static,
        access: Access,
    ) -> SharedRequest<SharedSubwindow> {
        self.window.call(move |executor, window| {
            let part = window.try_borrow().map_err(in_use)?.subwindow(bytes, access)?;
            Ok(SharedSubwindow { key: part.key(), part: Proxy::new(executor, part)? })
        })
    }

    /// Like [`Window::revoke`].
    pub fn revoke(self) -> SharedRequest<B> {
        self.window.consume(|_, window| Ok(window.into_inner().revoke()))
    }
}

fn in_use<E>(_: E) -> Error {
    let text =
        "a slice needs its window alone, and an earlier closure on this one is still waiting";
    Error::new(ErrorKind::InvalidInput, text)
}

/// A [`Subwindow`] of a [`SharedWindow`]. Dropping it revokes its key, once the thread has come to that.
#[derive(Debug)]
pub struct SharedSubwindow {
    part: Proxy<Subwindow>,
    key: Key,
}

impl SharedSubwindow {
    /// What a peer needs to open the part.
    pub fn key(&self) -> Key {
        self.key.clone()
    }

    /// Like [`Subwindow::revoke`]. The key reaches nothing once the request has ended.
    pub fn revoke(self) -> SharedRequest<()> {
        self.part.consume(|_, part| {
            part.revoke();
            Ok(())
        })
    }
}

/// A [`RemoteWindow`] of a [`SharedWorker`](crate::SharedWorker). See [`SharedWindow`] for an
/// example.
#[derive(Clone, Debug)]
pub struct SharedRemoteWindow {
    window: Arc<Proxy<RemoteWindow>>,
    len: usize,
    access: Access,
}

impl SharedRemoteWindow {
    pub(super) fn new(executor: &Executor, window: RemoteWindow) -> Result<Self> {
        let (len, access) = (window.len(), window.access());
        Ok(Self { window: Arc::new(Proxy::new(executor, window)?), len, access })
    }

    /// The window's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the window has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the owner allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Like [`RemoteWindow::iput`].
    pub fn put<B: SendBuffer + Send>(&self, offset: usize, data: B) -> SharedTransfer<(), B> {
        self.window.transfer(data, move |window, lent| window.iput(offset, lent))
    }

    /// Like [`RemoteWindow::iget`].
    pub fn get<B: RecvBuffer + Send>(&self, offset: usize, buffer: B) -> SharedTransfer<(), B> {
        self.window.transfer(buffer, move |window, lent| window.iget(offset, lent))
    }

    /// Like [`RemoteWindow::iput_batch`].
    pub fn put_batch<B: SendBuffer + Send>(
        &self,
        blocks: &[Block],
        data: B,
    ) -> SharedTransfer<(), B> {
        let blocks = blocks.to_vec();
        self.window.transfer(data, move |window, lent| window.iput_batch(&blocks, lent))
    }

    /// Like [`RemoteWindow::iget_batch`].
    pub fn get_batch<B: RecvBuffer + Send>(
        &self,
        blocks: &[Block],
        buffer: B,
    ) -> SharedTransfer<(), B> {
        let blocks = blocks.to_vec();
        self.window.transfer(buffer, move |window, lent| window.iget_batch(&blocks, lent))
    }

    /// Like [`RemoteWindow::iput_pages`].
    pub fn put_pages<B: SendBuffer + Send>(
        &self,
        offsets: &[usize],
        pages: Vec<B>,
    ) -> SharedTransfer<(), Vec<B>> {
        let offsets = offsets.to_vec();
        // SAFETY: the `Lent` alone reaches the pages until the request ends.
        self.window
            .transfer(pages, move |window, lent| unsafe { window.put_listed(&offsets, lent) })
    }

    /// Like [`RemoteWindow::iget_pages`].
    pub fn get_pages<B: RecvBuffer + Send>(
        &self,
        offsets: &[usize],
        pages: Vec<B>,
    ) -> SharedTransfer<(), Vec<B>> {
        let offsets = offsets.to_vec();
        // SAFETY: as in `put_pages`.
        self.window
            .transfer(pages, move |window, lent| unsafe { window.get_listed(&offsets, lent) })
    }

    /// Like [`RemoteWindow::iatomic`].
    pub fn atomic<W: Word + Send + 'static>(
        &self,
        offset: usize,
        atomic: Atomic<W>,
    ) -> SharedRequest<W> {
        self.window.forward(move |window| window.iatomic(offset, atomic))
    }

    /// Like [`RemoteWindow::notify`].
    pub fn notify<B: SendBuffer + Send>(&self, tag: u64, data: B) -> SharedTransfer<(), B> {
        self.window.transfer(data, move |window, lent| window.notify(tag, lent))
    }

    /// Like [`RemoteWindow::fence`].
    pub fn fence(&self) {
        drop(self.window.call(|_, window| {
            window.fence();
            Ok(())
        }));
    }

    /// Like [`RemoteWindow::iflush`].
    pub fn flush(&self) -> SharedRequest<()> {
        self.window.forward(RemoteWindow::iflush)
    }
}
