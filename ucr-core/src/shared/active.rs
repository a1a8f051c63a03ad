//! An active message that may leave the progress thread.

use super::executor::Executor;
use super::proxy::Proxy;
use super::{SharedEndpoint, SharedTransfer};
use crate::{ActiveMessage, Received, RecvBuffer, Result};

/// An [`ActiveMessage`] of a [`SharedWorker`](crate::SharedWorker). It counts against its sender's
/// limits until it is received or dropped, and dropping it refuses the payload.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::SharedWorker::spawn(&ucr::Context::new()?)?;
/// let (calls, inbox) = std::sync::mpsc::channel();
/// worker.on_active_message(1, move |message| drop(calls.send(message)));
///
/// let sent = worker.connect(worker.address()).wait()?.send_active(1, b"store", vec![7u8; 1 << 20]);
/// let message = inbox.recv().unwrap();
/// assert_eq!((message.header(), message.len()), (&b"store"[..], 1 << 20));
/// let (received, payload) = message.recv(Vec::<u8>::with_capacity(1 << 20)).wait();
/// assert_eq!(received?.len, payload.len());
/// sent.wait().0?;
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Debug)]
pub struct SharedActiveMessage {
    message: Proxy<ActiveMessage>,
    endpoint: SharedEndpoint,
    header: Vec<u8>,
    payload: Option<Vec<u8>>,
    len: usize,
}

impl SharedActiveMessage {
    pub(super) fn new(executor: &Executor, message: ActiveMessage) -> Result<Self> {
        Ok(Self {
            endpoint: SharedEndpoint::new(executor, message.endpoint())?,
            header: message.header().to_vec(),
            payload: message.payload().map(<[u8]>::to_vec),
            len: message.len(),
            message: Proxy::new(executor, message)?,
        })
    }

    /// The header that the sender gave.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The payload's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The payload, if it came with the header. Otherwise it waits at the sender for
    /// [`recv`](Self::recv).
    pub fn payload(&self) -> Option<&[u8]> {
        self.payload.as_deref()
    }

    /// The endpoint on which to reply.
    pub fn endpoint(&self) -> &SharedEndpoint {
        &self.endpoint
    }

    /// Like [`ActiveMessage::irecv`].
    pub fn recv<B: RecvBuffer + Send>(self, buffer: B) -> SharedTransfer<Received, B> {
        let take = self.message.taker();
        SharedTransfer::submit(&self.message.thread, buffer, |executor, lent| {
            take(executor).irecv(lent)
        })
    }
}
