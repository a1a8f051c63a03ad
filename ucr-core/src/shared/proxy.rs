//! A handle to an object that lives on the progress thread.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use super::executor::{Command, Executor};
use super::progress_thread::ProgressThread;
use super::queue::Id;
use super::request::{Reply, SharedRequest};
use super::transfer::{Lent, SharedTransfer};
use crate::api::giving_back::Ticket;
use crate::{Request, Result};

/// Why looking an object up cannot fail: commands run in order, so those that name it run before
/// the one that releases it.
const PRESENT: &str = "an object outlives the commands that name it";

/// Owns a `T` on the progress thread, and keeps that thread alive.
pub(super) struct Proxy<T> {
    pub(super) thread: Arc<ProgressThread>,
    id: Id,
    object: PhantomData<fn() -> T>,
}

impl<T: 'static> Proxy<T> {
    /// Must be called on the progress thread.
    pub(super) fn new(executor: &Executor, object: T) -> Result<Self> {
        Ok(Self {
            thread: ProgressThread::own()?,
            id: executor.insert(object),
            object: PhantomData,
        })
    }

    fn getter(&self) -> impl FnOnce(&Executor) -> Rc<T> + Send + use<T> {
        let id = self.id;
        move |executor| executor.get(id).and_then(|object| object.downcast().ok()).expect(PRESENT)
    }

    /// A function that takes the object out of the executor. It must be the last command on the
    /// object, and no `with` closure may be using that.
    pub(super) fn taker(&self) -> impl FnOnce(&Executor) -> T + Send + use<T> {
        let (id, get) = (self.id, self.getter());
        move |executor| {
            let object = get(executor);
            executor.remove(id);
            Rc::into_inner(object).expect(PRESENT)
        }
    }

    /// Queues a call that has its result at once.
    pub(super) fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Executor, &T) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        SharedRequest::submit(&self.thread, |executor, _, reply| {
            reply.send(call(executor, &get(executor)))
        })
    }

    /// Queues a closure of the application's, which may wait for other requests.
    pub(super) fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        let request = SharedRequest::submit(&self.thread, |executor, id, reply| {
            // The object is taken now, since its release may overtake the closure.
            let object = get(executor);
            executor.start_closure(id, move |_| reply.send(call(&object)));
        });
        request.of_closure()
    }

    /// Like `call`, for a call that consumes the object.
    pub(super) fn consume<R: Send + 'static>(
        self,
        call: impl FnOnce(&Executor, T) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let (id, get) = (self.id, self.getter());
        SharedRequest::submit(&self.thread, move |executor, _, reply| {
            let object = get(executor);
            executor.remove(id);
            // A `with` closure that waits or is set aside lets later commands run while it still borrows the
            // object. This call is then deferred until the closure has returned.
            let in_use = Rc::strong_count(&object) > 1;
            let finish = move |executor: &Executor| {
                reply.send(call(executor, Rc::into_inner(object).expect(PRESENT)))
            };
            if in_use { executor.defer(finish) } else { finish(executor) }
        })
    }

    /// Queues a request, whose outcome `share` converts to a value that other threads may have.
    pub(super) fn request<U: 'static, B: 'static, R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> Request<U, B> + Send + 'static,
        share: impl FnOnce(&Executor, U, B) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.watch(start, |executor, result, buffer, _, reply| {
            reply.send(result.and_then(|value| share(executor, value, buffer)));
        })
    }

    /// The same for a request that comes with state, which stays on the thread.
    pub(super) fn request_with<B: 'static, S: 'static, R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> (Request<(), B>, S) + Send + 'static,
        share: impl FnOnce(&Executor, B, S) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        SharedRequest::submit(&self.thread, |executor, id, reply| {
            let (request, state) = start(&get(executor));
            executor.watch(id, request, |executor, result, buffer, _| {
                reply.send(result.and_then(|()| share(executor, buffer, state)));
            });
        })
    }

    /// Queues a request, and calls `finish` with its outcome and the means to reply.
    pub(super) fn watch<U: 'static, B: 'static, R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> Request<U, B> + Send + 'static,
        finish: impl FnOnce(&Executor, Result<U>, B, Option<Ticket>, Reply<R>) + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        SharedRequest::submit(&self.thread, |executor, id, reply| {
            executor.watch(id, start(&get(executor)), |executor, result, buffer, ticket| {
                finish(executor, result, buffer, ticket, reply);
            });
        })
    }

    /// Queues a request whose result can leave the thread as it is.
    pub(super) fn forward<R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> Request<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.request(start, |_, value, ()| Ok(value))
    }

    /// Queues a request on the caller's buffer.
    pub(super) fn transfer<R: Send + 'static, B: Send + 'static>(
        &self,
        buffer: B,
        start: impl FnOnce(&T, Lent<B>) -> Request<R, Lent<B>> + Send + 'static,
    ) -> SharedTransfer<R, B> {
        let get = self.getter();
        SharedTransfer::submit(&self.thread, buffer, |executor, lent| start(&get(executor), lent))
    }
}

impl<T> Drop for Proxy<T> {
    fn drop(&mut self) {
        self.thread.send(Command::Release(self.id));
    }
}

impl<T> fmt::Debug for Proxy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
