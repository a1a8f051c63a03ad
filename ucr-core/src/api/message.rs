//! A message that has been taken out of matching.

use std::fmt;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::buffer::{self, RecvBuffer};
use super::finish::Finish;
use super::plain::Plain;
use super::request::Request;
use super::worker::{Shared, Worker};
use crate::error::Result;
use crate::proto::ops::{Received, Started};
use crate::proto::tag::arrival::Arrival;

/// A message that only this handle can receive. Dropping it discards the message.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// worker.connect(worker.address())?.send(3, b"how long?")?;
/// if let Some(message) = worker.claim(ucr::Match::tag(3))? {
///     let mut text = vec![0_u8; message.info().len];
///     message.recv(&mut text)?;
///     assert_eq!(text, b"how long?");
/// }
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Message {
    /// Not a `Worker`, so that a message is two words, which are passed in registers.
    shared: Rc<Shared>,
    /// Taken when it is received or dropped.
    arrival: ManuallyDrop<Arrival>,
}

impl Message {
    #[inline(always)]
    pub(super) fn new(worker: &Worker, arrival: Arrival) -> Self {
        Self { shared: worker.shared.clone(), arrival: ManuallyDrop::new(arrival) }
    }

    /// Its tag, length and sender.
    #[inline]
    pub fn info(&self) -> Received {
        self.arrival.received()
    }

    pub(super) fn worker(&self) -> Worker {
        Worker::of(self.shared.clone())
    }

    /// An active message's header, and the payload if it is here.
    #[inline(always)]
    pub(super) fn parts(&self) -> (&[u8], Option<&[u8]>) {
        self.arrival.parts()
    }

    #[inline(always)]
    pub(super) fn into_parts(self) -> (Worker, Arrival) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and the message is not dropped.
        unsafe {
            (Worker::of((&raw const this.shared).read()), ManuallyDrop::take(&mut this.arrival))
        }
    }

    /// Receives it, as [`Worker::recv`] would.
    #[inline(always)]
    pub fn recv<T: Plain>(self, buffer: &mut [T]) -> Result<Received> {
        let (worker, arrival) = self.into_parts();
        // SAFETY: `block` ends the operation before the borrow does.
        let mut memory = unsafe { buffer::target(buffer) };
        if let Some(payload) = arrival.parts().1.filter(|payload| payload.len() <= memory.len()) {
            let info = arrival.received();
            memory.store_bytes(payload);
            worker.enter()?.node.let_go(arrival);
            return Ok(info);
        }
        let id = worker.enter()?.node.receive_taken(arrival, memory);
        worker.block(Started::Pending(id), None)
    }

    /// Starts to receive it, as [`Worker::irecv`] would. If that request is dropped unseen, the
    /// message goes back into matching.
    pub fn irecv<B: RecvBuffer>(self, buffer: B) -> Request<Received, B> {
        if let Err(error) = buffer.check_present() {
            return Request::failed(error, buffer);
        }
        let (worker, arrival) = self.into_parts();
        // SAFETY: by `RecvBuffer`'s contract.
        unsafe {
            Request::start(&worker, buffer, Finish::FILLED, |buffer| {
                let memory = buffer::room_of(buffer);
                Ok(Started::Pending(worker.enter()?.node.receive_taken(arrival, memory)))
            })
        }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let arrival = unsafe { ManuallyDrop::take(&mut self.arrival) };
        if let Ok(mut engine) = self.worker().enter() {
            engine.node.discard(arrival);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.info()).finish()
    }
}
