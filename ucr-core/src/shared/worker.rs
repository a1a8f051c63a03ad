//! The handle to a progress thread.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::executor::{Executor, catch_panic};
use super::progress_thread::{Owner, ProgressThread};
use super::proxy::Proxy;
use super::{
    SharedActiveMessage, SharedEndpoint, SharedListener, SharedRequest, SharedTransfer,
    SharedWindow,
};
use crate::{Access, Address, Context, Match, PeerId, Plain, Received, RecvBuffer, Result, Worker};

/// A [`Worker`] on a thread of its own, which any thread or task may use and none has to progress.
///
/// Operations start in the order in which they were called, on this handle and on all that come
/// from it. The thread sleeps while nothing happens. It ends when the last of those handles and
/// their requests is dropped. It takes none of the process's signals, and threads and processes
/// that a closure starts there inherit its signal mask.
///
/// Dropping a handle or a request does not wait for the thread, with two exceptions that keep an
/// exit from losing messages. The very last waits as a [`Worker`] does. The last clone of the
/// `SharedWorker` waits for the handlers and closures that are running or queued, since they may
/// hold the last handle. Both give up with a warning if such code holds the thread up for
/// `UCR_CLOSE_TIMEOUT`. Before the process exits, drop the `SharedWorker` last, and not on the
/// progress thread.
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
pub struct SharedWorker(Arc<WorkerProxy>);

/// The owner is dropped second, when it is the worker's only handle to the thread.
struct WorkerProxy(Proxy<Worker>, #[expect(dead_code, reason = "held for its destructor")] Owner);

impl Deref for WorkerProxy {
    type Target = Proxy<Worker>;

    fn deref(&self) -> &Proxy<Worker> {
        &self.0
    }
}

impl fmt::Debug for WorkerProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl SharedWorker {
    /// Starts a progress thread with a new worker.
    pub fn spawn(context: &Context) -> Result<Self> {
        let adopt = |executor: &Executor| Proxy::new(executor, executor.worker.clone());
        let thread = ProgressThread::spawn(context)?;
        let worker =
            SharedRequest::submit(&thread, move |executor, _, reply| reply.send(adopt(executor)));
        Ok(Self(Arc::new(WorkerProxy(worker.wait()?, Owner::new(thread)))))
    }

    /// The context that the worker belongs to.
    pub fn context(&self) -> &Context {
        &self.0.thread.context
    }

    /// The address at which peers reach the worker. Like [`Worker::address`], it follows the host's.
    pub fn address(&self) -> &Address {
        self.0.thread.address()
    }

    /// Like [`Worker::connect`].
    pub fn connect(&self, address: &Address) -> SharedRequest<SharedEndpoint> {
        let address = address.clone();
        self.0
            .call(move |executor, worker| SharedEndpoint::new(executor, worker.connect(&address)?))
    }

    /// Like [`Worker::endpoint`].
    pub fn endpoint(&self, peer: PeerId) -> SharedRequest<SharedEndpoint> {
        self.0.call(move |executor, worker| SharedEndpoint::new(executor, worker.endpoint(peer)?))
    }

    /// Like [`Worker::listen`].
    pub fn listen(&self, address: SocketAddr) -> SharedRequest<SharedListener> {
        self.0.call(move |executor, worker| SharedListener::new(executor, worker.listen(address)?))
    }

    /// Like [`Worker::dial`].
    pub fn dial(&self, address: SocketAddr) -> SharedRequest<SharedEndpoint> {
        self.0.call(move |executor, worker| SharedEndpoint::new(executor, worker.dial(address)?))
    }

    /// Like [`Worker::dial_host`].
    pub fn dial_host(&self, listener: &str) -> SharedRequest<SharedEndpoint> {
        let listener = listener.to_owned();
        self.0.call(move |executor, worker| {
            SharedEndpoint::new(executor, worker.dial_host(&listener)?)
        })
    }

    /// Like [`Worker::irecv`].
    pub fn recv<B: RecvBuffer + Send>(
        &self,
        filter: Match,
        buffer: B,
    ) -> SharedTransfer<Received, B> {
        SharedTransfer::receive(&self.0.thread, filter, buffer)
    }

    /// Like [`Worker::irecv_vec`].
    pub fn recv_vec<T: Plain + Send>(&self, filter: Match) -> SharedRequest<(Received, Vec<T>)> {
        let start = move |worker: &Worker| worker.irecv_vec(filter);
        self.0.watch(start, |executor, received, mut items, ticket, reply| {
            match (received, ticket) {
                (Ok(received), Some(ticket)) => {
                    reply.lend(executor, Ok((received, items)), |executor, result| {
                        if let Ok((_, items)) = result {
                            executor.worker.redeem_vector(ticket, items);
                        }
                    })
                }
                (Err(error), Some(ticket)) => {
                    reply.lend(executor, Err(error), move |executor, _| {
                        executor.worker.redeem(ticket, &mut items)
                    });
                }
                (received, None) => reply.send(received.map(|received| (received, items))),
            }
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
        self.0.thread.run(move |executor| {
            executor.worker.on_active_message(id, move |message| {
                // This fails only while the thread ends, when nobody is left to want the message.
                if let Some(executor) = Executor::current()
                    && let Ok(message) = SharedActiveMessage::new(&executor, message)
                {
                    catch_panic(|| handler(message));
                }
            });
        });
    }

    /// Like [`Worker::window`].
    pub fn window(&self, len: usize, access: Access) -> SharedRequest<SharedWindow> {
        self.0
            .call(move |executor, worker| SharedWindow::new(executor, worker.window(len, access)?))
    }

    /// Like [`Worker::expose`].
    pub fn expose<B: RecvBuffer + Send>(
        &self,
        memory: B,
        access: Access,
    ) -> SharedRequest<SharedWindow<B>> {
        self.0.call(move |executor, worker| {
            SharedWindow::new(executor, worker.expose(memory, access)?)
        })
    }

    /// Queues a call that may make objects on the progress thread.
    pub(super) fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Executor, &Worker) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.0.call(call)
    }

    /// Runs `call` on the progress thread, for whatever the shared handles do not offer. Other
    /// operations wait for it, except while it waits for a shared request itself. If it panics, the
    /// request ends in an error and the thread goes on.
    ///
    /// A closure that waits resumes only when those that have started meanwhile have returned.
    /// While those that wait take 512 KiB of stack, which is hundreds of them, further closures start
    /// only if one of these waits for their result, and operations other than closures overtake them.
    pub fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Worker) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.0.with(call)
    }
}
