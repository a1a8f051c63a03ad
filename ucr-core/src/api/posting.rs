//! Operations on raw memory that end in the worker's queue of completions, for bindings to other languages.

use std::fmt;
use std::ptr::slice_from_raw_parts_mut;

use super::active::{self, ActiveMessage};
use super::endpoint::Endpoint;
use super::message::Message;
use super::raw::RawRequest;
use super::remote_window::RemoteWindow;
use super::request::Request;
use super::window::Word;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::proto::id::OpId;
use crate::proto::memory::{Memory, Pack};
use crate::proto::ops::{Received, Started, Watcher};
use crate::proto::rma::access::{Action, Atomic};
use crate::proto::tag::filter::Match;
use crate::proto::tag::send::{Envelope, SendMode};

/// The bytes of a message to post. Nothing is read or written until it is posted.
pub struct Data(Memory, std::marker::PhantomData<Box<dyn Pack>>);

impl Data {
    /// `len` adjacent bytes.
    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "only posting it, which is unsafe, does")]
    #[inline(always)]
    pub fn contiguous(start: *const u8, len: usize) -> Self {
        // SAFETY: the memory is used only by an operation, and posting that is unsafe.
        Self(unsafe { Memory::new(start, len) }, std::marker::PhantomData)
    }

    /// Runs of bytes that count as one message, each given by its start and its length.
    pub fn scattered(runs: impl IntoIterator<Item = (*const u8, usize)>) -> Self {
        let runs =
            runs.into_iter().map(|(start, len)| slice_from_raw_parts_mut(start.cast_mut(), len));
        // SAFETY: as in `contiguous`.
        Self(unsafe { Memory::scattered(runs) }, std::marker::PhantomData)
    }

    /// A message of `len` bytes, or room for one, that goes by way of `pack`. That is dropped when the
    /// operation's completion is taken, or when posting fails.
    pub fn packed(len: usize, pack: Box<dyn Pack>) -> Self {
        Self(Memory::packed(len, pack), std::marker::PhantomData)
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Data").field("len", &self.0.len()).finish_non_exhaustive()
    }
}

/// What has come of posting an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It has succeeded already, and no completion follows. This is what that would have had.
    Done(Received),
    /// Exactly one [`Completion`] follows.
    Pending(RawRequest),
}

/// The end of an operation that was posted.
///
/// Posting allocates nothing in steady traffic, and runs no callback or handler.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let mut text = [0_u8; 4];
/// let room = ucr::Data::contiguous(text.as_mut_ptr(), text.len());
/// // SAFETY: `text` is left alone until the completion has been taken.
/// unsafe { worker.post_recv(ucr::Match::any(), room, 42) }?;
/// worker.connect(worker.address())?.send(7, b"too long")?;
/// let completion = loop {
///     worker.progress()?;
///     if let Some(completion) = worker.next_completion() { break completion }
/// };
/// assert_eq!((completion.token, completion.received.tag, &text), (42, 7, b"too "));
/// assert_eq!(completion.result.unwrap_err().kind(), ucr::ErrorKind::Truncated { len: 8 });
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the operation was posted with.
    pub token: u64,
    /// The message that a receive has matched, even if it was truncated. An atomic operation's old
    /// value is in the tag.
    pub received: Received,
    /// Whether it has succeeded.
    pub result: Result<()>,
}

impl Worker {
    #[inline(always)]
    fn posted(&self, started: Started, token: u64) -> Result<Posted> {
        match started {
            Started::Done(received, _) => Ok(Posted::Done(received)),
            Started::Pending(id) => {
                self.enter()?.node.ops().watch(id, Watcher::Queue(token));
                Ok(Posted::Pending(self.name(id)))
            }
        }
    }

    /// Posts a receive. It never completes within this call unless it succeeds with adjacent bytes.
    ///
    /// While the program answers each message of a local peer with one, this waits for the next for up
    /// to a few microseconds, which makes that arrive sooner. It seldom waits for a peer that is slower.
    ///
    /// # Safety
    /// The bytes must stay writable, and be left alone by everything but other posted receives, until
    /// the operation is done.
    #[inline(always)]
    pub unsafe fn post_recv(&self, filter: Match, data: Data, token: u64) -> Result<Posted> {
        Ok(match self.enter()?.post_receive(filter, data.0, token) {
            Started::Done(received, _) => Posted::Done(received),
            Started::Pending(id) => Posted::Pending(self.name(id)),
        })
    }

    /// Whether [`next_completion`](Self::next_completion) has one.
    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        self.inspect().is_ok_and(|mut engine| engine.node.ops().has_completions())
    }

    /// Takes the oldest completion. This makes no progress.
    #[inline(always)]
    pub fn next_completion(&self) -> Option<Completion> {
        let mut engine = self.inspect().ok()?;
        let (id, token) = engine.node.ops().next_completion()?;
        if let Some(received) = engine.node.ops().release_success(id) {
            return Some(Completion { token, received, result: Ok(()) });
        }
        drop(engine);
        let (received, result) = self.release_posted(id)?;
        Some(Completion { token, received: received.copied(), result })
    }

    #[inline(never)]
    fn release_posted(&self, id: OpId) -> Option<(Received, Result<()>)> {
        let outcome = self.release(id).ok()?;
        Some((outcome.info, outcome.error.map(Error::seen).map_or(Ok(()), Err)))
    }
}

impl Endpoint {
    /// # Safety
    /// As for [`Self::post_send`].
    #[inline(always)]
    unsafe fn post(
        &self,
        envelope: &Envelope,
        Data(memory, _): Data,
        token: u64,
    ) -> Result<Posted> {
        if memory.as_slice().is_some_and(|payload| self.send_inline(envelope, payload)) {
            return Ok(Posted::Done(Received::of(0)));
        }
        // A `Pack` that is refused has to be dropped outside the engine.
        self.status()?;
        self.worker.posted(self.queue(&{ *envelope }, memory)?, token)
    }

    /// Posts a send.
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged until the operation is done.
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        tag: u64,
        data: Data,
        mode: SendMode,
        token: u64,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.post(&Envelope { mode, ..self.envelope(tag) }, data, token) }
    }

    /// Posts an active message. The header is copied. If it is [`Buffered`](SendMode::Buffered), the
    /// handler gets the payload with it whatever its size, as long as the receiver has room.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    #[inline]
    pub unsafe fn post_send_active(
        &self,
        id: u16,
        header: &[u8],
        data: Data,
        mode: SendMode,
        token: u64,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.post(&Envelope { mode, ..active::envelope(id, header)? }, data, token) }
    }
}

impl Message {
    /// Posts the receive of this message.
    ///
    /// # Safety
    /// As for [`Worker::post_recv`].
    pub unsafe fn post_recv(self, data: Data, token: u64) -> Result<Posted> {
        let (worker, arrival) = self.into_parts();
        let id = worker.enter()?.node.receive_taken(arrival, data.0);
        worker.posted(Started::Pending(id), token)
    }
}

impl ActiveMessage {
    /// Posts the receive of the payload.
    ///
    /// # Safety
    /// As for [`Worker::post_recv`].
    pub unsafe fn post_recv(self, data: Data, token: u64) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.message.post_recv(data, token) }
    }
}

impl RemoteWindow {
    /// Posts a put that is done as soon as its bytes may be reused. The owner does not answer it, so
    /// only a flush tells that it has taken effect, or has been denied. A fence waits for that too.
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged until the operation is done.
    #[inline(always)]
    pub unsafe fn post_put(
        &self,
        offset: usize,
        data: *const u8,
        len: usize,
        token: u64,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        let started = self.start(Action::PostedPut, offset, unsafe { Memory::new(data, len) })?;
        self.endpoint().worker.posted(started, token)
    }

    /// Posts a get.
    ///
    /// # Safety
    /// The bytes must stay writable, and be left alone, until the operation is done.
    #[inline(always)]
    pub unsafe fn post_get(
        &self,
        offset: usize,
        buffer: *mut u8,
        len: usize,
        token: u64,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        let started = self.start(Action::Get, offset, unsafe { Memory::new(buffer, len) })?;
        self.endpoint().worker.posted(started, token)
    }

    /// Posts an [`atomic`](Self::atomic). Its old value comes as the `tag`.
    #[inline(always)]
    pub fn post_atomic<W: Word>(
        &self,
        offset: usize,
        atomic: Atomic<W>,
        token: u64,
    ) -> Result<Posted> {
        self.endpoint().worker.posted(self.start_atomic(offset, atomic)?, token)
    }
}

impl Request<()> {
    /// Has a flush, a close or another request without a buffer end as a [`Completion`].
    pub fn post(self, token: u64) -> Result<Posted> {
        match self.into_operation()? {
            Some((worker, id)) => worker.posted(Started::Pending(id), token),
            None => Ok(Posted::Done(Received::of(0))),
        }
    }
}
