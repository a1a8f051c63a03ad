//! Active messages: they go to a handler instead of a receive.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use super::buffer::{self, Plain, RecvBuffer, SendBuffer};
use super::endpoint::Endpoint;
use super::message::Message;
use super::request::Request;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{PeerId, Space};
use crate::proto::ops::Received;
use crate::proto::tag::arrival::{ActiveTag, Arrival, MAX_ACTIVE_HEADER};
use crate::proto::tag::filter::Match;
use crate::proto::tag::send::{Envelope, SendMode};

type Handler = Box<dyn FnMut(ActiveMessage)>;

/// An id's handler, and the messages that wait because it has none or it is running.
#[derive(Default)]
struct Slot {
    handler: RefCell<Option<Handler>>,
    waiting: RefCell<VecDeque<Arrival>>,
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

    /// Removes the waiting messages that `filter` accepts.
    pub fn take_waiting(&self, filter: Match) -> Vec<Arrival> {
        let mut taken = Vec::new();
        for slot in self.0.iter().flatten() {
            let accepted = |arrival: &Arrival| filter.accepts(0, arrival.received().source);
            let (theirs, others) =
                slot.waiting.take().into_iter().partition::<VecDeque<_>, _>(accepted);
            slot.waiting.replace(others);
            taken.extend(theirs);
        }
        taken
    }
}

/// Has the messages that wait in a slot dispatched anew, as when its handler has panicked.
struct Rescue<'a>(&'a Worker, &'a Slot);

impl Drop for Rescue<'_> {
    fn drop(&mut self) {
        let mut waiting = self.1.waiting.borrow_mut();
        if !waiting.is_empty()
            && let Ok(mut engine) = self.0.enter()
        {
            waiting.drain(..).rev().for_each(|arrival| engine.node.put_back_active(arrival));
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

    /// The endpoint that it came from. Unlike the message, that keeps a client's connection open.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.message.worker(), self.message.info().source)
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
            .field("source", &self.message.info().source)
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl Worker {
    /// Runs the handler for a message, after the earlier ones with its id.
    pub(super) fn dispatch(&self, arrival: Arrival) {
        let slot = self.shared.handlers.borrow_mut().slot(arrival.received().tag as u16);
        let Ok(mut handler) = slot.handler.try_borrow_mut() else {
            return slot.waiting.borrow_mut().push_back(arrival);
        };
        let Some(handler) = handler.as_mut() else {
            return slot.waiting.borrow_mut().push_back(arrival);
        };
        let rescue = Rescue(self, &slot);
        let mut next = Some(arrival);
        while let Some(arrival) = next {
            handler(ActiveMessage { message: Message::new(self, arrival) });
            next = slot.waiting.borrow_mut().pop_front();
        }
        // Nothing waits any more, so only a panic needs it.
        std::mem::forget(rescue);
    }

    /// Drops the messages of one peer that wait for a handler.
    pub(super) fn discard_unhandled(&self, source: PeerId) {
        let waiting = self.shared.handlers.borrow().take_waiting(Match::any().from(source));
        waiting.into_iter().for_each(|arrival| drop(Message::new(self, arrival)));
    }

    /// Sets the handler for active messages with this id. Those that came earlier have waited for it.
    ///
    /// It runs within [`progress`](Self::progress) and blocking calls, never within itself, and may
    /// call anything. If it owns a handle to this worker, the worker is never dropped.
    pub fn on_active_message(&self, id: u16, handler: impl FnMut(ActiveMessage) + 'static) {
        let new = Slot { handler: RefCell::new(Some(Box::new(handler))), ..Slot::default() };
        let old = self.shared.handlers.borrow_mut().entry(id).replace(Rc::new(new));
        drop(old.as_deref().map(|old| Rescue(self, old)));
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
    #[inline]
    pub fn send_active<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<()> {
        self.send_bytes(&envelope(id, header)?, buffer::as_bytes(payload), None)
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
