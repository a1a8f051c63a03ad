//! An endpoint of a progress thread.

use std::sync::Arc;

use super::executor::Executor;
use super::proxy::Proxy;
use super::{SharedRemoteWindow, SharedRequest, SharedTransfer};
use crate::{Endpoint, Key, PeerId, Result, SendBuffer};

/// An [`Endpoint`] of a [`SharedWorker`](crate::SharedWorker). Messages leave in the order of the
/// calls, whether or not their requests are polled.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::SharedWorker::spawn(&ucr::Context::new()?)?;
/// let myself = worker.connect(worker.address()).wait()?;
/// myself.send(1, vec![2.5f64]).wait().0?;
/// let from_myself = ucr::Match::tag(1).from(myself.id());
/// assert_eq!(worker.recv_vec::<f64>(from_myself).wait()?.1, [2.5]);
/// println!("{}", myself.with(|endpoint| Ok(endpoint.lanes())).wait()?);
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedEndpoint {
    pub(super) endpoint: Arc<Proxy<Endpoint>>,
    id: PeerId,
}

impl SharedEndpoint {
    pub(super) fn new(executor: &Executor, endpoint: Endpoint) -> Result<Self> {
        Ok(Self { id: endpoint.id(), endpoint: Arc::new(Proxy::new(executor, endpoint)?) })
    }

    /// Names the peer in a [`Match`](crate::Match) and in what is received.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// Like [`Endpoint::connected`].
    pub fn connected(&self) -> SharedRequest<()> {
        self.endpoint.forward(Endpoint::connected)
    }

    /// Like [`Endpoint::closed`].
    pub fn closed(&self) -> SharedRequest<()> {
        self.endpoint.forward(Endpoint::closed)
    }

    /// Like [`Endpoint::isend`].
    pub fn send<B: SendBuffer + Send>(&self, tag: u64, data: B) -> SharedTransfer<(), B> {
        self.endpoint.transfer(data, move |endpoint, lent| endpoint.isend(tag, lent))
    }

    /// Like [`Endpoint::isend_sync`].
    pub fn send_sync<B: SendBuffer + Send>(&self, tag: u64, data: B) -> SharedTransfer<(), B> {
        self.endpoint.transfer(data, move |endpoint, lent| endpoint.isend_sync(tag, lent))
    }

    /// Like [`Endpoint::isend_active`].
    pub fn send_active<B: SendBuffer + Send>(
        &self,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> SharedTransfer<(), B> {
        let header = header.to_vec();
        self.endpoint
            .transfer(payload, move |endpoint, lent| endpoint.isend_active(id, &header, lent))
    }

    /// Like [`Endpoint::iopen`].
    pub fn open(&self, key: &Key) -> SharedRequest<SharedRemoteWindow> {
        let key = key.clone();
        self.endpoint.request(
            move |endpoint| endpoint.iopen(&key),
            |executor, window, ()| SharedRemoteWindow::new(executor, window),
        )
    }

    /// Like [`Endpoint::iflush`].
    pub fn flush(&self) -> SharedRequest<()> {
        self.endpoint.forward(Endpoint::iflush)
    }

    /// Like [`Endpoint::iclose`].
    pub fn close(&self) -> SharedRequest<()> {
        self.endpoint.forward(Endpoint::iclose)
    }

    /// Like [`Endpoint::abort`].
    pub fn abort(&self) -> SharedRequest<()> {
        self.endpoint.call(|_, endpoint| endpoint.abort())
    }

    /// Runs `call` on the progress thread, like [`SharedWorker::with`](crate::SharedWorker::with).
    pub fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Endpoint) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.endpoint.with(call)
    }
}
