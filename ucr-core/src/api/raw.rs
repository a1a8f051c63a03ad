//! Raw pointers with completion callbacks, for C bindings and MPI layers.

use super::endpoint::Endpoint;
use super::worker::Worker;
use crate::error::Result;
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::ops::{Received, Started};
use crate::proto::tag::filter::Match;

/// Names a raw operation for [`Worker::cancel_raw`]. It means nothing once the callback has run, or
/// the completion has been taken.
///
/// An operation with a callback boxes it if it stays in flight, which allocates unless that captures nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRequest {
    worker: usize,
    id: OpId,
}

impl RawRequest {
    /// No operation has this index.
    const ENDED: Self = Self { worker: 0, id: OpId(u64::MAX) };
}

impl Worker {
    #[inline(always)]
    fn call_back(
        &self,
        started: Result<Started>,
        callback: impl FnOnce(Result<Received>) + 'static,
    ) -> RawRequest {
        let pending = match started {
            Ok(Started::Pending(id)) => Ok(id),
            // Callbacks that each start the next operation would otherwise overflow the stack.
            Ok(Started::Done(info, _)) if self.shared.calling_back.get() => {
                self.finished(info.copied(), Memory::EMPTY)
            }
            Ok(Started::Done(info, _)) => {
                self.shared.calling_back.set(true);
                callback(Ok(info));
                self.shared.calling_back.set(false);
                return RawRequest::ENDED;
            }
            Err(error) => Err(error),
        };
        match pending {
            Ok(id) => {
                self.set_callback(id, Box::new(callback));
                self.name(id)
            }
            Err(error) => {
                callback(Err(error));
                RawRequest::ENDED
            }
        }
    }

    #[inline(always)]
    pub(super) fn name(&self, id: OpId) -> RawRequest {
        RawRequest { worker: self.identity(), id }
    }

    #[inline(always)]
    fn identity(&self) -> usize {
        self.id().0 as usize
    }

    /// Starts a receive into `len` bytes at `buffer`. The callback runs once: perhaps before this
    /// returns, and so before those of earlier receives.
    ///
    /// # Safety
    /// The bytes must stay writable, and be left alone by everything but other raw receives, until
    /// the callback runs. Receives that overlap leave unspecified bytes there.
    #[inline(always)]
    pub unsafe fn recv_raw(
        &self,
        filter: Match,
        buffer: *mut u8,
        len: usize,
        callback: impl FnOnce(Result<Received>) + 'static,
    ) -> RawRequest {
        // SAFETY: passed on to the caller.
        self.call_back(
            self.post((0, false), self.space, filter, unsafe { Memory::new(buffer, len) }),
            callback,
        )
    }

    /// Does for a raw operation of this worker what [`Request::cancel`](crate::Request::cancel) does.
    pub fn cancel_raw(&self, request: RawRequest) {
        self.end_raw(request, false);
    }

    /// Like [`cancel_raw`](Self::cancel_raw), but a send ends at once, even if its peer is stopped.
    /// Its message then arrives whole or not at all.
    pub fn abort_raw(&self, request: RawRequest) {
        self.end_raw(request, true);
    }

    /// Whether this is a send in flight that now depends on a receive. One that is not will end
    /// by progress alone, or become so.
    pub fn awaits_receive(&self, request: RawRequest) -> bool {
        let found = self.operation(request).zip(self.inspect().ok());
        found.is_some_and(|(id, mut engine)| engine.node.is_announced(id))
    }

    fn operation(&self, request: RawRequest) -> Option<OpId> {
        (request.worker == self.identity()).then_some(request.id)
    }

    fn end_raw(&self, request: RawRequest, now: bool) {
        self.operation(request).into_iter().for_each(|id| self.cancel(id, now));
    }
}

impl Endpoint {
    /// Starts to send `len` bytes at `data`. The callback runs once, perhaps before this returns.
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged until the callback runs.
    #[inline]
    pub unsafe fn send_raw(
        &self,
        tag: u64,
        data: *const u8,
        len: usize,
        callback: impl FnOnce(Result<()>) + 'static,
    ) -> RawRequest {
        // SAFETY: passed on to the caller.
        let started = unsafe {
            self.start(&self.envelope(tag), Memory::new(data, len).as_slice().unwrap_or_default())
        };
        self.worker.call_back(started, move |result| callback(result.map(drop)))
    }
}
