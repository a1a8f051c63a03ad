//! Active messages: they go to a handler instead of a receive.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;

use super::buffer::{self, RecvBuffer, SendBuffer};
use super::endpoint::Endpoint;
use super::message::Message;
use super::plain::Plain;
use super::request::Request;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{PeerId, Space};
use crate::proto::ops::Received;
use crate::proto::tag::arrival::{ActiveTag, Arrival, MAX_ACTIVE_HEADER};
use crate::proto::tag::send::{Envelope, SendMode};

type Handler = Box<dyn FnMut(ActiveMessage)>;

/// An id's handler.
#[derive(Default)]
struct Slot {
    handler: RefCell<Option<Handler>>,
    /// The worker has parked messages because the handler was running.
    is_awaited: Cell<bool>,
}

/// Slots by id.
#[derive(Default)]
pub struct Handlers(Vec<Option<Rc<Slot>>>);

impl Handlers {
    #[inline(always)]
    fn slot(&mut self, id: u16) -> Rc<Slot> {
        match self.0.get(usize::from(id)) {
            Some(Some(slot)) => slot.clone(),
            _ => self.entry(id).insert(Rc::default()).clone(),
        }
    }

    #[cold]
    fn entry(&mut self, id: u16) -> &mut Option<Rc<Slot>> {
        let id = usize::from(id);
        self.0.resize(self.0.len().max(id + 1), None);
        &mut self.0[id]
    }
}

/// Has the messages that were parked while a handler ran offered again, even if it has panicked.
struct Running<'a>(&'a Worker, &'a Slot, u16);

impl Drop for Running<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.1.is_awaited.take() {
            self.0.resume_active(self.2);
        }
    }
}

/// A message for a handler: a header, a payload, and the endpoint to reply on.
///
/// A small payload comes with it. A large one waits at the sender until it is received into a
/// buffer of the handler's choice. The message may be kept for later, and counts against its
/// sender's credit meanwhile. Dropping it refuses a large payload before anything is allocated, and
/// that send ends as [`Rejected`](ErrorKind::Rejected).
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// worker.on_active_message(1, |message| {
///     // The payload may still be at the sender, so this receives it, up to a size of its choice.
///     let (sender, header) = (message.endpoint(), message.header().to_vec());
///     let mut payload = vec![0_u8; message.len().min(1 << 20)];
///     if message.recv(&mut payload).is_ok() {
///         drop(sender.isend(9, [header, payload].concat()));
///     }
/// });
/// worker.connect(worker.address())?.send_active(1, b"echo ", b"this")?;
/// assert_eq!(worker.recv_vec::<u8>(ucr::Match::tag(9))?.1, b"echo this");
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct ActiveMessage {
    pub(super) message: Message,
}

impl ActiveMessage {
    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.message.parts().0
    }

    /// The payload's length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.message.info().len
    }

    /// Whether the payload is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The payload, if it is here. `None` does not mean empty: the payload then waits at the sender
    /// for [`recv`](Self::recv), as even a small one does when the sender is out of credit.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.message.parts().1
    }

    /// The id of the endpoint that it came from.
    #[inline]
    pub fn source(&self) -> PeerId {
        self.message.info().source
    }

    /// The endpoint that it came from. Unlike the message, that keeps a client's connection open.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.message.worker(), self.source())
    }

    /// Receives the payload, wherever it is. The result's `tag` is the handler's id.
    #[inline(always)]
    pub fn recv<T: Plain>(self, buffer: &mut [T]) -> Result<Received> {
        self.message.recv(buffer)
    }

    /// Starts a [`recv`](Self::recv) into an owned buffer. Dropping the request discards the payload.
    pub fn irecv<B: RecvBuffer>(self, buffer: B) -> Request<Received, B> {
        self.message.irecv(buffer)
    }
}

impl fmt::Debug for ActiveMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("source", &self.source())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl Worker {
    /// Runs the handler for a message, or leaves that with the worker until the handler is free.
    #[inline(always)]
    pub(super) fn dispatch(&self, arrival: Arrival) {
        let id = arrival.received().tag as u16;
        let slot = self.shared.handlers.borrow_mut().slot(id);
        match slot.handler.try_borrow_mut().as_deref_mut() {
            Ok(Some(handler)) => {
                let _running = Running(self, &slot, id);
                handler(ActiveMessage { message: Message::new(self, arrival) });
            }
            _ => self.park(&slot, arrival),
        }
    }

    #[cold]
    fn park(&self, slot: &Slot, arrival: Arrival) {
        slot.is_awaited.set(true);
        _ = self.inspect().map(|mut engine| engine.node.park_active(arrival));
    }

    #[cold]
    fn resume_active(&self, id: u16) {
        _ = self.enter().map(|mut engine| engine.node.resume_active(id));
    }

    /// Sets the handler for active messages with this id. Those that came earlier have waited for it.
    ///
    /// It runs within [`progress`](Self::progress) and blocking calls, never within itself, and may
    /// call anything. If it owns a handle to this worker, the worker is never dropped.
    pub fn on_active_message(&self, id: u16, handler: impl FnMut(ActiveMessage) + 'static) {
        let new = Slot { handler: RefCell::new(Some(Box::new(handler))), ..Slot::default() };
        let old = self.shared.handlers.borrow_mut().entry(id).replace(Rc::new(new));
        if old.is_some_and(|old| old.is_awaited.get()) {
            self.resume_active(id);
        }
    }
}

#[inline(always)]
pub(super) fn envelope(id: u16, header: &[u8]) -> Result<Envelope<'_>> {
    if header.len() > MAX_ACTIVE_HEADER {
        let text = format!(
            "an active message's header has at most {MAX_ACTIVE_HEADER} bytes, not {}",
            header.len()
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let tag = ActiveTag { handler: id, header_len: header.len() as u16 }.encode();
    Ok(Envelope { space: Space::Active, tag, header, mode: SendMode::Standard })
}

impl Endpoint {
    /// Sends an active message to the peer's handler for `id`. The header has at most 1024 bytes.
    #[inline(always)]
    pub fn send_active<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<()> {
        self.send_bytes(&envelope(id, header)?, buffer::as_bytes(payload), None)
    }

    /// Sends an active message if it can leave at once, as [`try_send`](Self::try_send) does.
    #[inline(always)]
    pub fn try_send_active<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<bool> {
        let (envelope, payload) = (envelope(id, header)?, buffer::as_bytes(payload));
        Ok(self.send_inline(&envelope, payload) || self.try_bytes(&{ envelope }, payload)?)
    }

    /// Starts a [`send_active`](Self::send_active) of an owned payload. The header is copied.
    pub fn isend_active<B: SendBuffer>(
        &self,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> Request<(), B> {
        match envelope(id, header) {
            Ok(envelope) => self.send_owned(&envelope, payload),
            Err(error) => Request::failed(self.note_failure(error), payload),
        }
    }
}
