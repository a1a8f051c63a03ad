//! The handle to a progress thread.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::host::{Host, contain};
use super::link::Link;
use super::resident::Resident;
use super::{
    SharedActiveMessage, SharedEndpoint, SharedListener, SharedRequest, SharedTransfer,
    SharedWindow,
};
use crate::{Access, Address, Context, Match, PeerId, Plain, Received, RecvBuffer, Result, Worker};

/// A [`Worker`] on a thread of its own, which any thread or task may use and none has to progress.
///
/// Operations start in the order in which they were called, on this handle and on all that come
/// from it. The thread sleeps while nothing happens. It ends when the last of those handles and
/// their requests is dropped, and that drop waits for it, as a worker waits for unsent messages.
/// Before the process exits, drop the `SharedWorker` last, and not on the progress thread.
///
/// Each operation crosses to the thread and back, so a [`Worker`] per thread is the faster way.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let (left, right) = (ucr::SharedWorker::spawn(&context)?, ucr::SharedWorker::spawn(&context)?);
/// let peer = left.connect(right.address()).wait()?;
/// let sender = std::thread::spawn(move || peer.send(7, "hello").wait().0);
/// let (received, text) = right.recv_vec::<u8>(ucr::Match::any()).wait()?;
/// assert_eq!((received.tag, &text[..]), (7, &b"hello"[..]));
/// sender.join().unwrap()?;
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedWorker(Arc<Root>);

#[derive(Debug)]
struct Root(Resident<Worker>);

impl Deref for Root {
    type Target = Resident<Worker>;

    fn deref(&self) -> &Resident<Worker> {
        &self.0
    }
}

impl Drop for Root {
    /// Outlasts the handles that running handlers and queued closures hold. If one of those were the
    /// last, nobody would wait for the thread, and the process could exit with messages unsent.
    fn drop(&mut self) {
        if Host::current().is_none() {
            let settled = SharedRequest::submit(&self.link, |host, _, reply| {
                host.defer(|_| reply.send(Ok(())))
            });
            drop(settled.wait());
        }
    }
}

impl SharedWorker {
    /// Starts a progress thread with a new worker.
    pub fn spawn(context: &Context) -> Result<Self> {
        let adopt = |host: &Host| Resident::new(host, host.worker.clone());
        let link = Link::spawn(context)?;
        let worker = SharedRequest::submit(&link, move |host, _, reply| reply.send(adopt(host)));
        Ok(Self(Arc::new(Root(worker.wait()?))))
    }

    /// The context that the worker belongs to.
    pub fn context(&self) -> &Context {
        &self.0.link.context
    }

    /// The address at which peers reach the worker.
    pub fn address(&self) -> &Address {
        &self.0.link.address
    }

    /// Like [`Worker::connect`].
    pub fn connect(&self, address: &Address) -> SharedRequest<SharedEndpoint> {
        let address = address.clone();
        self.0.call(move |host, worker| SharedEndpoint::new(host, worker.connect(&address)?))
    }

    /// Like [`Worker::endpoint`].
    pub fn endpoint(&self, peer: PeerId) -> SharedRequest<SharedEndpoint> {
        self.0.call(move |host, worker| SharedEndpoint::new(host, worker.endpoint(peer)?))
    }

    /// Like [`Worker::listen`].
    pub fn listen(&self, address: SocketAddr) -> SharedRequest<SharedListener> {
        self.0.call(move |host, worker| SharedListener::new(host, worker.listen(address)?))
    }

    /// Like [`Worker::dial`].
    pub fn dial(&self, address: SocketAddr) -> SharedRequest<SharedEndpoint> {
        self.0.call(move |host, worker| SharedEndpoint::new(host, worker.dial(address)?))
    }

    /// Like [`Worker::irecv`].
    pub fn recv<B: RecvBuffer + Send>(
        &self,
        filter: Match,
        buffer: B,
    ) -> SharedTransfer<Received, B> {
        SharedTransfer::receive(&self.0.link, filter, buffer)
    }

    /// Like [`Worker::irecv_vec`].
    pub fn recv_vec<T: Plain + Send>(&self, filter: Match) -> SharedRequest<(Received, Vec<T>)> {
        let start = move |worker: &Worker| worker.irecv_vec(filter);
        self.0.watch(start, |host, received, mut items, ticket, reply| match (received, ticket) {
            (Ok(received), Some(ticket)) => {
                reply.lend(host, Ok((received, items)), |host, result| {
                    if let Ok((_, items)) = result {
                        host.worker.redeem_vector(ticket, items);
                    }
                })
            }
            (Err(error), Some(ticket)) => {
                reply.lend(host, Err(error), move |host, _| host.worker.redeem(ticket, &mut items));
            }
            (received, None) => reply.send(received.map(|received| (received, items))),
        })
    }

    /// Like [`Worker::on_active_message`]. The handler runs on the progress thread, so it should
    /// only pass the message on. If it panics, that message is dropped and the next is handled.
    /// A handler that owns a handle of this worker keeps the thread alive until it is replaced.
    pub fn on_active_message(
        &self,
        id: u16,
        mut handler: impl FnMut(SharedActiveMessage) + Send + 'static,
    ) {
        self.0.link.run(move |host| {
            host.worker.on_active_message(id, move |message| {
                // This fails only while the thread ends, when nobody is left to want the message.
                if let Some(host) = Host::current()
                    && let Ok(message) = SharedActiveMessage::new(&host, message)
                {
                    contain(|| handler(message));
                }
            });
        });
    }

    /// Like [`Worker::window`].
    pub fn window(&self, len: usize, access: Access) -> SharedRequest<SharedWindow> {
        self.0.call(move |host, worker| SharedWindow::new(host, worker.window(len, access)?))
    }

    /// Like [`Worker::expose`].
    pub fn expose<B: RecvBuffer + Send>(
        &self,
        memory: B,
        access: Access,
    ) -> SharedRequest<SharedWindow<B>> {
        self.0.call(move |host, worker| SharedWindow::new(host, worker.expose(memory, access)?))
    }

    /// Runs `call` on the progress thread, for whatever the shared handles do not offer. Other
    /// operations wait for it, except while it waits for a shared request itself. If it panics, the
    /// request ends in an error and the thread goes on.
    pub fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Worker) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.0.call(|_, worker| call(worker))
    }
}
