//! A message that has been taken out of matching.

use std::fmt;

use super::buffer::{self, Plain, RecvBuffer};
use super::receiving::filled;
use super::request::Request;
use super::worker::Worker;
use crate::engine::Started;
use crate::error::Result;
use crate::state::arrival::Arrival;
use crate::state::memory::Memory;
use crate::state::ops::Received;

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
    worker: Worker,
    info: Received,
    /// `None` only while it is being received or dropped.
    pub(super) arrival: Option<Arrival>,
}

impl Message {
    pub(super) fn new(worker: Worker, arrival: Arrival) -> Self {
        Self { worker, info: arrival.info, arrival: Some(arrival) }
    }

    /// Its tag, length and sender.
    pub fn info(&self) -> Received {
        self.info
    }

    fn start(&mut self, memory: Memory) -> Result<Started> {
        let mut engine = self.worker.enter()?;
        engine.receive_held(self.arrival.take().ok_or_else(crate::state::peer::forgotten)?, memory)
    }

    /// Receives it, as [`Worker::recv`] would.
    pub fn recv<T: Plain>(mut self, buffer: &mut [T]) -> Result<Received> {
        // SAFETY: `block` ends the operation before the borrow does.
        let started = self.start(unsafe { buffer::target(buffer) })?;
        self.worker.block(started, None)
    }

    /// Starts to receive it, as [`Worker::irecv`] would.
    pub fn irecv<B: RecvBuffer>(mut self, buffer: B) -> Request<Received, B> {
        // SAFETY: by `RecvBuffer`'s contract.
        unsafe {
            Request::start(&self.worker.clone(), buffer, filled, |buffer| {
                self.start(buffer::room_of(buffer))
            })
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(arrival) = self.arrival.take()
            && let Ok(mut engine) = self.worker.enter()
        {
            engine.discard(arrival);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.info).finish()
    }
}
