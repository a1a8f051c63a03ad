//! A peer's window, and the one-sided operations on it.

mod batch;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::buffer::{self, RecvBuffer, SendBuffer};
use super::endpoint::Endpoint;
use super::finish::{self, Finish};
use super::key::Key;
use super::plain::Plain;
use super::request::Request;
use super::window::{Word, misaligned};
use super::worker::Worker;
use crate::engine::LONG_ACCESS_BYTES;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::memory::Memory;
use crate::proto::ops::{Outcome, Started};
use crate::proto::rma::access::{Access, Action, Atomic, Update, check_range};
use crate::proto::rma::opened::Grant;

/// A peer's [`Window`](crate::Window), opened with its key. Offsets are in bytes.
///
/// An operation completes when it has taken effect at the owner. Operations in flight together
/// take effect in any order, unless a [`fence`](Self::fence) is between them. None takes effect
/// twice: where a failure leaves that open, it ends as [`OutcomeUnknown`](ErrorKind::OutcomeUnknown).
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let window = worker.expose(b"scattered blocks".to_vec(), ucr::Access::READ)?;
///
/// let remote = worker.connect(worker.address())?.open(&window.key())?;
/// let blocks = [ucr::Block { local: 0, remote: 10, len: 5 }, ucr::Block { local: 5, remote: 7, len: 2 }];
/// let (result, text) = remote.iget_batch(&blocks, vec![0_u8; 7]).wait();
/// result?;
/// assert_eq!(text, b"blocked");
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone)]
pub struct RemoteWindow {
    endpoint: Endpoint,
    /// Not dropped in a forked child, which does not have the mapping.
    grant: ManuallyDrop<Arc<Grant>>,
}

impl Endpoint {
    /// Opens one of the peer's windows. This takes a round trip, so the peer has to progress, or
    /// have a service thread.
    ///
    /// # Errors
    /// [`Access`](ErrorKind::Access) if the key is revoked, forged, or another worker's.
    pub fn open(&self, key: &Key) -> Result<RemoteWindow> {
        self.iopen(key).wait().0
    }

    /// Starts an [`open`](Self::open).
    pub fn iopen(&self, key: &Key) -> Request<RemoteWindow> {
        let finish = |(): &mut (), outcome: &mut Outcome, worker: &Worker| {
            let grant = ManuallyDrop::new(finish::product(outcome)?);
            Ok(RemoteWindow { endpoint: Self::new(worker.clone(), outcome.info.source), grant })
        };
        Request::bare(&self.worker, Finish::with(finish), || {
            self.enter()?.node.open_window(self.id, key.0)
        })
    }

    /// Like [`open`](Self::open), for a window whose length and rights the caller knows. It returns
    /// at once, and costs no traffic: the first operation presents the key, and waits for the answer.
    ///
    /// What the key does not allow fails in the operation. [`RemoteWindow::as_ptr`] has no address
    /// before the first one has ended.
    pub fn open_lazily(&self, key: &Key, len: usize, access: Access) -> RemoteWindow {
        let grant = ManuallyDrop::new(Arc::new(Grant::new(key.0, len, access)));
        RemoteWindow { endpoint: self.clone(), grant }
    }

    /// Starts a [`RemoteWindow::flush`], which covers all the windows of this peer.
    #[inline]
    pub fn iflush_windows(&self) -> Request<()> {
        Request::bare(&self.worker, Finish::NOTHING, || {
            self.worker.enter()?.node.flush_one_sided(self.id)
        })
    }
}

impl RemoteWindow {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.grant.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What its key allows.
    #[inline]
    pub fn access(&self) -> Access {
        self.grant.access()
    }

    /// Where the window is mapped in this process, if it is. The address is valid while any clone of
    /// this handle lives, and writable if the key allows puts. Some time after a revocation it holds
    /// zeros, and stores to it go nowhere.
    ///
    /// Plain stores to a [`Window`](crate::Window) can be lost when its owner aborts another peer, so
    /// this is meant for a [`Region`](crate::Region).
    pub fn as_ptr(&self) -> Option<*mut u8> {
        self.grant.lend_address()
    }

    /// The endpoint to its owner.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    #[inline(never)]
    fn submit(&self, action: Action, ranges: &[(usize, usize)], memory: Memory) -> Result<Started> {
        let (needed, name) = match action {
            Action::Put | Action::PostedPut => (Access::WRITE, "put"),
            Action::Get => (Access::READ, "get"),
            Action::Atomic(_) => (Access::ATOMIC, "atomic operations"),
        };
        if !self.access().contains(needed) {
            return Err(Error::new(
                ErrorKind::Access,
                format!("the window's key does not allow {name}"),
            ));
        }
        self.endpoint.enter()?.one_sided(self.endpoint.id, (&self.grant, action, ranges), memory)
    }

    /// Checks the range, and does a short operation on the spot if it can.
    #[inline(always)]
    fn access_mapped(&self, action: Action, offset: usize, memory: &Memory) -> Result<bool> {
        let (Endpoint { worker, id }, len) = (&self.endpoint, memory.len());
        check_range(offset, len, self.len())?;
        let (Some(local), 1..LONG_ACCESS_BYTES) = (memory.whole(), len) else { return Ok(false) };
        // SAFETY: the range has been checked, and the memory is its.
        let done = unsafe {
            worker.enter()?.access_mapped(*id, &self.grant, action, (offset, local.cast(), len))
        };
        Ok(done.transpose()?.is_some())
    }

    #[inline(always)]
    pub(super) fn start(&self, action: Action, offset: usize, memory: Memory) -> Result<Started> {
        if self.access_mapped(action, offset, &memory)? {
            return Ok(Started::DONE);
        }
        self.submit(action, &[(offset, memory.len())][..memory.len().min(1)], memory)
    }

    #[inline(always)]
    pub(super) fn start_atomic<W: Word>(
        &self,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<Started> {
        check_range(offset, size_of::<W>(), self.len())?;
        if !offset.is_multiple_of(size_of::<W>()) {
            return Err(misaligned(offset, size_of::<W>()));
        }
        let Endpoint { worker, id } = &self.endpoint;
        let (action, word) = (
            Action::Atomic(Update::new(atomic, W::to_wide)),
            (offset, std::ptr::dangling_mut(), 0),
        );
        if self.access().contains(Access::ATOMIC)
            // SAFETY: the word has been checked, and an atomic operation has no memory.
            && let Some(old) = unsafe { worker.enter()?.access_mapped(*id, &self.grant, action, word) }
        {
            return old.map(Started::with_value);
        }
        self.submit(action, &[(offset, 0)], Memory::EMPTY)
    }

    /// Does a [`put`](Self::put) of less than 1 MiB if that takes only stores, and otherwise returns false.
    #[inline(always)]
    pub fn try_put<T: Plain>(&self, offset: usize, data: &[T]) -> Result<bool> {
        // SAFETY: the operation ends within the call.
        self.access_mapped(Action::Put, offset, &unsafe { buffer::source(data) })
    }

    /// Writes `data` to the window.
    #[inline]
    pub fn put<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: `block` ends the operation before the borrow does.
        self.endpoint
            .worker
            .block(self.start(Action::Put, offset, unsafe { buffer::source(data) })?, None)
            .map(drop)
    }

    /// Fills `buffer` from the window.
    #[inline]
    pub fn get<T: Plain>(&self, offset: usize, buffer: &mut [T]) -> Result<()> {
        // SAFETY: `block` ends the operation before the borrow does.
        self.endpoint
            .worker
            .block(self.start(Action::Get, offset, unsafe { buffer::target(buffer) })?, None)
            .map(drop)
    }

    /// Updates an aligned word, atomically with respect to every peer on every lane, and returns its old value.
    #[inline]
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.endpoint
            .worker
            .block(self.start_atomic(offset, atomic)?, None)
            .map(|old| W::from_wide(old.tag))
    }

    /// Starts a [`put`](Self::put) of an owned buffer.
    pub fn iput<B: SendBuffer>(&self, offset: usize, buffer: B) -> Request<(), B> {
        // SAFETY: by `SendBuffer`'s contract.
        unsafe {
            self.endpoint.request(buffer, Finish::NOTHING, |buffer| {
                self.start(Action::Put, offset, buffer::source(buffer::bytes_of(buffer)?))
            })
        }
    }

    /// Starts a [`get`](Self::get) into an owned buffer: all of a `Vec`'s length.
    pub fn iget<B: RecvBuffer>(&self, offset: usize, buffer: B) -> Request<(), B> {
        // SAFETY: by `RecvBuffer`'s contract.
        unsafe {
            self.endpoint.request(buffer, Finish::NOTHING, |buffer| {
                self.start(Action::Get, offset, buffer::target(&mut *buffer::filled_part(buffer)?))
            })
        }
    }

    /// Starts an [`atomic`](Self::atomic).
    pub fn iatomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Request<W> {
        let finish = |(): &mut (), outcome: &mut Outcome, _: &Worker| {
            outcome.result().map(|old| W::from_wide(old.tag))
        };
        Request::bare(&self.endpoint.worker, Finish::with(finish), || {
            self.start_atomic(offset, atomic).map_err(|error| self.endpoint.note_failure(error))
        })
    }

    /// Sends a tagged message once all earlier one-sided operations on this endpoint have taken effect.
    ///
    /// It fails, and sends nothing, if an earlier operation on the endpoint fails, unless the program
    /// had that failure before this call: from the operation's own request, or from a flush.
    pub fn notify<B: SendBuffer>(&self, tag: u64, buffer: B) -> Request<(), B> {
        let Endpoint { worker, id } = &self.endpoint;
        // SAFETY: by `SendBuffer`'s contract.
        unsafe {
            self.endpoint.request(buffer, Finish::NOTHING, |buffer| {
                worker.enter()?.node.notify(
                    *id,
                    &self.endpoint.envelope(tag),
                    buffer::source(buffer::bytes_of(buffer)?),
                )
            })
        }
    }

    /// Holds later one-sided operations on this endpoint back until the earlier ones have ended.
    pub fn fence(&self) {
        if let Ok(mut engine) = self.endpoint.worker.inspect() {
            engine.node.fence(self.endpoint.id);
        }
    }

    /// Blocks until all earlier one-sided operations on this endpoint have ended.
    ///
    /// # Errors
    /// If an earlier operation on the endpoint has failed and the program has not looked at its
    /// result. Such a failure fails one flush.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        let started = self.endpoint.worker.enter()?.node.flush_one_sided(self.endpoint.id)?;
        self.endpoint.worker.block(started, None).map(drop)
    }

    /// Starts a [`flush`](Self::flush).
    #[inline]
    pub fn iflush(&self) -> Request<()> {
        self.endpoint.iflush_windows()
    }
}

impl Worker {
    /// A [`RemoteWindow::fence`] for every peer, whose cost follows the peers that need one.
    pub fn fence_windows(&self) {
        if let Ok(mut engine) = self.inspect() {
            engine.node.fence_all();
        }
    }

    /// Starts a [`RemoteWindow::flush`] of every peer, whose cost follows the peers that need one.
    pub fn iflush_windows(&self) -> Request<()> {
        Request::bare(self, Finish::NOTHING, || Ok(self.enter()?.node.flush_all_one_sided()))
    }
}

impl Drop for RemoteWindow {
    fn drop(&mut self) {
        if !self.endpoint.worker.context().is_forked() {
            // SAFETY: the grant is not used again.
            unsafe { ManuallyDrop::drop(&mut self.grant) };
        }
    }
}

impl fmt::Debug for RemoteWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteWindow")
            .field("len", &self.len())
            .field("access", &self.access())
            .finish_non_exhaustive()
    }
}
