//! A client: a plain worker on a `LocalSet`, with no thread of its own.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::sync::oneshot;
use ucr::{ActiveMessage, Endpoint, Worker};

use crate::Result;
use crate::server::{ANSWER, CALL, Method};

/// The calls that have no answer yet, by their header.
type Waiting = RefCell<HashMap<Vec<u8>, oneshot::Sender<ActiveMessage>>>;

pub struct Client {
    server: Endpoint,
    waiting: Rc<Waiting>,
    calls: Cell<u64>,
}

impl Client {
    pub fn dial(worker: &Worker, address: SocketAddr) -> ucr::Result<Self> {
        let waiting = Rc::<Waiting>::default();
        let callers = waiting.clone();
        worker.on_active_message(ANSWER, move |answer| {
            // If the caller has given up, the answer is dropped here, which refuses its payload.
            if let Some(caller) = callers.borrow_mut().remove(answer.header()) {
                drop(caller.send(answer));
            }
        });
        Ok(Self { server: worker.dial(address)?, waiting, calls: Cell::new(0) })
    }

    /// Safe to drop at any moment. The answer arrives in the buffer that carried the call.
    pub async fn call(&self, method: Method, payload: Vec<u8>) -> ucr::Result<Vec<u8>> {
        let number = self.calls.replace(self.calls.get() + 1);
        let header = [&[method as u8][..], &number.to_le_bytes()].concat();
        let (caller, answer) = oneshot::channel();
        self.waiting.borrow_mut().insert(header.clone(), caller);

        let (sent, buffer) = self.server.isend_active(CALL, &header, payload).await;
        sent.inspect_err(|_| drop(self.waiting.borrow_mut().remove(&header)))?;
        let answer = tokio::select! {
            Ok(answer) = answer => answer,
            // However the connection ended, it now has an error to report.
            Err(error) = async { self.server.closed().await.0.and(self.server.status()) } => return Err(error),
        };
        let (received, buffer) = answer.irecv(buffer).await;
        received.map(|_| buffer)
    }

    /// Makes a call of `len` bytes that differ from the last call's, and checks the answer.
    pub async fn checked_call(&self, method: Method, len: usize) -> Result<()> {
        let salt = self.calls.get() as usize;
        let byte = |index: usize| (salt + index + (index >> 12)) as u8;
        let answer = self.call(method, (0..len).map(byte).collect()).await?;
        assert!(answer.into_iter().eq((0..len).map(|index| !byte(index))), "an answer is wrong");
        Ok(())
    }
}
