//! The handle to one peer, and its sends.

use std::fmt;
use std::io::IoSlice;
use std::time::Instant;

use super::buffer::{self, SendBuffer};
use super::finish::Finish;
use super::operation::Loan;
use super::plain::Plain;
use super::request::Request;
use super::worker::Worker;
use crate::allocation;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{PeerId, Space};
use crate::proto::memory::Memory;
use crate::proto::node::Milestone;
use crate::proto::ops::Started;
use crate::proto::tag::send::{Envelope, SendMode};
use crate::select::Lanes;

/// The connection to one peer.
///
/// A send completes when its buffer may be reused, and [`flush`](Self::flush) tells that it has
/// arrived. Small messages leave at once; larger ones, from a size that [`lanes`](Self::lanes) shows,
/// wait until a receive has matched them. When the peer fails, what it had sent whole can still be
/// received, and everything else ends with its error.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let worker = context.worker()?;
/// let address = worker.address().clone();
/// let sender = std::thread::spawn(move || context.worker()?.connect(&address)?.send(1, b"hello"));
///
/// let (received, text) = worker.recv_vec::<u8>(ucr::Match::tag(1))?;
/// assert_eq!(text, b"hello");
/// # sender.join().unwrap()?;
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Endpoint {
    pub(super) worker: Worker,
    pub(super) id: PeerId,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn new(worker: Worker, id: PeerId) -> Self {
        match worker.inspect() {
            Ok(mut engine) => engine.node.add_handle(id),
            // A handle that is not counted would end the connection for the others when it is dropped.
            Err(refusal) => worker.assert_forked(&refusal),
        }
        Self { worker, id }
    }

    /// What [`Received::source`](crate::Received::source) is for this peer's messages.
    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// The worker that it belongs to.
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// The error that it has ended with, if it has. This does not progress the worker.
    pub fn status(&self) -> Result<()> {
        self.worker.inspect()?.node.usable(self.id).map(drop)
    }

    /// Which lanes were chosen, which were refused and why, and what each has carried.
    pub fn lanes(&self) -> Lanes {
        self.worker
            .inspect()
            .ok()
            .and_then(|mut engine| Some(engine.node.peer(self.id)?.lanes().clone()))
            .unwrap_or_default()
    }

    /// Ends when the lanes have been chosen, or none reaches the peer.
    pub fn connected(&self) -> Request<()> {
        Request::bare(&self.worker, Finish::NOTHING, || {
            self.enter()?.node.wait_for(self.id, Milestone::Connected)
        })
    }

    /// The engine, for a call that needs the peer to be dialled.
    pub(super) fn enter(&self) -> Result<crate::engine::EngineGuard<'_>> {
        let mut engine = self.worker.enter()?;
        engine.dial_if_dormant(self.id);
        Ok(engine)
    }

    /// Reserves the connection for a byte stream. A second one would use the same tags.
    #[cfg(feature = "tokio")]
    pub(crate) fn claim_stream(&self) -> Result<()> {
        let mut engine = self.worker.inspect()?;
        let Some(peer) = engine.node.peer(self.id) else { return Ok(()) };
        if !peer.claim_stream() {
            let text = "the connection already has a byte stream. Two workers share one \
                        connection, so for more streams use listen and dial";
            return Err(peer.wire().error(ErrorKind::InvalidInput, text));
        }
        Ok(())
    }

    pub(crate) fn in_space(&self, space: Space) -> Self {
        Self::new(self.worker.in_space(space), self.id)
    }

    #[cfg(feature = "internal")]
    pub(crate) fn send_frame(&self, header: ucr_transports::frame::Header, payload: &[u8]) {
        if let Ok(mut engine) = self.worker.inspect()
            && let Some(peer) = engine.node.peer(self.id)
        {
            peer.wire().lane().try_send(header, &[], payload);
        }
    }

    #[inline(always)]
    pub(super) fn envelope(&self, tag: u64) -> Envelope<'static> {
        Envelope { space: self.worker.space, tag, header: &[], mode: SendMode::Standard }
    }

    /// The fast path.
    #[inline(always)]
    pub(super) fn send_inline(&self, envelope: &Envelope, payload: &[u8]) -> bool {
        let Ok(mut engine) = self.worker.inspect() else { return false };
        engine.node.send_inline(self.id, envelope, payload)
    }

    /// # Safety
    /// `payload` must stay as it is until the operation is done.
    #[inline(always)]
    pub(super) unsafe fn start(&self, envelope: &Envelope, payload: &[u8]) -> Result<Started> {
        if self.send_inline(envelope, payload) {
            return Ok(Started::DONE);
        }
        // The copy keeps the fast path from having to store the envelope.
        // SAFETY: passed on to the caller.
        self.queue(&{ *envelope }, unsafe { buffer::source(payload) })
    }

    #[inline(never)]
    pub(super) fn queue(&self, envelope: &Envelope, memory: Memory) -> Result<Started> {
        self.enter()?.send(self.id, envelope, memory)
    }

    #[inline(always)]
    pub(super) fn send_bytes(
        &self,
        envelope: &Envelope,
        payload: &[u8],
        deadline: Option<Instant>,
    ) -> Result<()> {
        if self.send_inline(envelope, payload) {
            return Ok(());
        }
        // SAFETY: `send_borrowed` ends the operation before the borrow does.
        self.send_borrowed(&{ *envelope }, unsafe { buffer::source(payload) }, deadline)
    }

    #[inline(never)]
    fn send_borrowed(
        &self,
        envelope: &Envelope,
        memory: Memory,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let peer =
            self.worker.inspect()?.node.peer(self.id).and_then(|peer| peer.identity().worker);
        if peer == Some(self.worker.id()) {
            return self.send_to_self(envelope, memory);
        }
        self.worker.block(self.queue(envelope, memory)?, deadline).map(drop)
    }

    /// Nobody can post a receive while this thread blocks, so the send must not wait for one.
    fn send_to_self(&self, envelope: &Envelope, memory: Memory) -> Result<()> {
        if envelope.mode == SendMode::Synchronous {
            let Started::Pending(id) = self.queue(envelope, memory)? else { return Ok(()) };
            let loan = Loan { worker: &self.worker, id };
            while !self.worker.is_done(id) {
                if !self.worker.progress()? {
                    self.worker.cancel(id, true);
                    return Err(Error::new(
                        ErrorKind::InvalidInput,
                        "a synchronous send to the same worker needs its receive posted first",
                    ));
                }
            }
            std::mem::forget(loan);
            return self.worker.release(id)?.result().map(drop).map_err(Error::seen);
        }
        if let Some(payload) = memory.as_slice()
            && self.try_bytes(envelope, payload)?
        {
            return Ok(());
        }
        self.status()?;
        let mut copy = allocation::for_message(memory.len())?;
        memory.gather(0, memory.len(), &mut copy);
        drop(self.send_owned(envelope, copy));
        Ok(())
    }

    pub(super) fn try_bytes(&self, envelope: &Envelope, payload: &[u8]) -> Result<bool> {
        self.enter()?.node.try_send(self.id, envelope, payload)
    }

    /// Starts an operation whose failure fails the next flush, unless the program looks at it.
    ///
    /// # Safety
    /// As for [`Request::start`].
    #[inline(always)]
    pub(super) unsafe fn request<T, B>(
        &self,
        buffer: B,
        finish: Finish<T, B>,
        start: impl FnOnce(&mut B) -> Result<Started>,
    ) -> Request<T, B> {
        // SAFETY: passed on to the caller.
        unsafe {
            Request::start(
                &self.worker,
                buffer,
                finish,
                #[inline(always)]
                |buffer| start(buffer).map_err(|error| self.note_failure(error)),
            )
        }
    }

    #[cold]
    pub(super) fn note_failure(&self, error: Error) -> Error {
        match self.worker.inspect() {
            Ok(mut engine) => engine.node.note_failure(self.id, error),
            Err(_) => error,
        }
    }

    #[inline(always)]
    pub(super) fn send_owned<B: SendBuffer>(
        &self,
        envelope: &Envelope,
        buffer: B,
    ) -> Request<(), B> {
        // SAFETY: by `SendBuffer`'s contract.
        unsafe {
            self.request(
                buffer,
                Finish::NOTHING,
                #[inline(always)]
                |buffer| self.start(envelope, buffer::bytes_of(buffer)?),
            )
        }
    }

    /// Sends a message, and blocks until `data` may be reused.
    #[inline]
    pub fn send<T: Plain>(&self, tag: u64, data: &[T]) -> Result<()> {
        self.send_bytes(&self.envelope(tag), buffer::as_bytes(data), None)
    }

    /// Like [`send`](Self::send), but gives up at the deadline, even if the peer is stopped.
    ///
    /// After [`TimedOut`](ErrorKind::TimedOut) the message arrives whole or not at all.
    pub fn send_until<T: Plain>(&self, tag: u64, data: &[T], deadline: Instant) -> Result<()> {
        self.send_bytes(&self.envelope(tag), buffer::as_bytes(data), Some(deadline))
    }

    /// Like [`send`](Self::send), but returns only once a receive has matched the message.
    pub fn send_sync<T: Plain>(&self, tag: u64, data: &[T]) -> Result<()> {
        self.send_bytes(
            &Envelope { mode: SendMode::Synchronous, ..self.envelope(tag) },
            buffer::as_bytes(data),
            None,
        )
    }

    /// Sends several buffers as one message.
    pub fn send_vectored(&self, tag: u64, parts: &[IoSlice<'_>]) -> Result<()> {
        // SAFETY: `send_borrowed` ends the operation before the borrow does, and only reads.
        let memory =
            unsafe { Memory::scattered(parts.iter().map(|part| (&raw const **part).cast_mut())) };
        self.send_borrowed(&self.envelope(tag), memory, None)
    }

    /// Sends a message if it can leave at once, and otherwise returns false.
    ///
    /// It cannot before the endpoint is connected, while the lane is full or credit is used up, and
    /// ever if the message is too long to be sent eagerly in one frame. Progress the worker before trying again.
    #[inline(always)]
    pub fn try_send<T: Plain>(&self, tag: u64, data: &[T]) -> Result<bool> {
        let (envelope, payload) = (self.envelope(tag), buffer::as_bytes(data));
        Ok(self.send_inline(&envelope, payload) || self.try_bytes(&{ envelope }, payload)?)
    }

    /// Starts to send an owned buffer.
    #[inline]
    pub fn isend<B: SendBuffer>(&self, tag: u64, buffer: B) -> Request<(), B> {
        self.send_owned(&self.envelope(tag), buffer)
    }

    /// Starts a [`send_sync`](Self::send_sync) of an owned buffer.
    pub fn isend_sync<B: SendBuffer>(&self, tag: u64, buffer: B) -> Request<(), B> {
        self.send_owned(&Envelope { mode: SendMode::Synchronous, ..self.envelope(tag) }, buffer)
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        Self::new(self.worker.clone(), self.id)
    }
}

impl Drop for Endpoint {
    #[inline]
    fn drop(&mut self) {
        let Ok(mut engine) = self.worker.inspect() else { return };
        if engine.node.drop_handle(self.id) {
            engine.on_last_handle(self.id);
        }
    }
}

impl From<&Endpoint> for PeerId {
    fn from(endpoint: &Endpoint) -> Self {
        endpoint.id
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id).finish()
    }
}
