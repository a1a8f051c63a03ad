//! Raw pointers with completion callbacks, for C bindings and MPI layers.

use super::endpoint::Endpoint;
use super::worker::Worker;
use crate::engine::Started;
use crate::error::Result;
use crate::state::id::OpId;
use crate::state::matching::Match;
use crate::state::memory::Memory;
use crate::state::ops::{Notify, Received};

/// Names a raw operation for [`Worker::cancel_raw`]. It means nothing once the callback has run.
///
/// An operation that stays in flight boxes its callback, which allocates unless that captures nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRequest(Option<(usize, OpId)>);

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
                self.finished(info, Memory::EMPTY)
            }
            Ok(Started::Done(info, _)) => {
                self.shared.calling_back.set(true);
                callback(Ok(info));
                self.shared.calling_back.set(false);
                return RawRequest(None);
            }
            Err(error) => Err(error),
        };
        match pending {
            Ok(id) => {
                self.set_notify(id, Notify::Call(Box::new(callback)));
                RawRequest(Some((self.identity(), id)))
            }
            Err(error) => {
                callback(Err(error));
                RawRequest(None)
            }
        }
    }

    #[inline(always)]
    fn identity(&self) -> usize {
        self.address().id.0 as usize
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
        self.call_back(self.post(0, filter, unsafe { Memory::new(buffer, len) }), callback)
    }

    /// Does for a raw operation of this worker what [`Request::cancel`](crate::Request::cancel) does.
    pub fn cancel_raw(&self, request: RawRequest) {
        if let Some((_, id)) = request.0.filter(|&(worker, _)| worker == self.identity()) {
            self.cancel(id, false);
        }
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
        let started =
            unsafe { self.start(&self.envelope(tag), Memory::new(data, len).bytes(0, len)) };
        self.worker.call_back(started, move |result| callback(result.map(drop)))
    }
}
