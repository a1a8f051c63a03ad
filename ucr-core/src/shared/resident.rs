//! A handle to an object that lives on the progress thread.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use super::host::{Command, Host};
use super::link::Link;
use super::queue::Id;
use super::request::{Reply, SharedRequest};
use super::transfer::{Lent, SharedTransfer};
use crate::api::giving_back::Ticket;
use crate::{Request, Result};

/// Commands run in order, so those that name an object run before the one that releases it.
const PRESENT: &str = "an object outlives the commands that name it";

/// Owns a `T` on the progress thread, and keeps that thread alive.
pub(super) struct Resident<T> {
    pub(super) link: Arc<Link>,
    id: Id,
    object: PhantomData<fn() -> T>,
}

impl<T: 'static> Resident<T> {
    /// Must be called on the progress thread.
    pub(super) fn new(host: &Host, object: T) -> Result<Self> {
        Ok(Self { link: Link::own()?, id: host.insert(object), object: PhantomData })
    }

    fn getter(&self) -> impl FnOnce(&Host) -> Rc<T> + Send + use<T> {
        let id = self.id;
        move |host| host.get(id).and_then(|object| object.downcast().ok()).expect(PRESENT)
    }

    /// For the last command on an object that no `with` closure can be using.
    pub(super) fn taker(&self) -> impl FnOnce(&Host) -> T + Send + use<T> {
        let (id, get) = (self.id, self.getter());
        move |host| {
            let object = get(host);
            host.remove(id);
            Rc::into_inner(object).expect(PRESENT)
        }
    }

    /// Queues something that answers at once.
    pub(super) fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Host, &T) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        SharedRequest::submit(&self.link, |host, _, reply| reply.send(call(host, &get(host))))
    }

    /// Like `call`, for something that consumes the object.
    pub(super) fn consume<R: Send + 'static>(
        self,
        call: impl FnOnce(&Host, T) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        let (id, get) = (self.id, self.getter());
        SharedRequest::submit(&self.link, move |host, _, reply| {
            let object = get(host);
            host.remove(id);
            // A `with` closure that waits for something lets later commands run, and still has it.
            let in_use = Rc::strong_count(&object) > 1;
            let finish =
                move |host: &Host| reply.send(call(host, Rc::into_inner(object).expect(PRESENT)));
            if in_use { host.defer(finish) } else { finish(host) }
        })
    }

    /// Queues a request, whose outcome `share` makes fit to leave the thread.
    pub(super) fn request<U: 'static, B: 'static, R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> Request<U, B> + Send + 'static,
        share: impl FnOnce(&Host, U, B) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.watch(start, |host, result, buffer, _, reply| {
            reply.send(result.and_then(|value| share(host, value, buffer)));
        })
    }

    /// Queues a request, whose outcome `finish` replies with.
    pub(super) fn watch<U: 'static, B: 'static, R: Send + 'static>(
        &self,
        start: impl FnOnce(&T) -> Request<U, B> + Send + 'static,
        finish: impl FnOnce(&Host, Result<U>, B, Option<Ticket>, Reply<R>) + Send + 'static,
    ) -> SharedRequest<R> {
        let get = self.getter();
        SharedRequest::submit(&self.link, |host, id, reply| {
            host.watch(id, start(&get(host)), |host, result, buffer, ticket| {
                finish(host, result, buffer, ticket, reply);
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
        SharedTransfer::submit(&self.link, buffer, |host, lent| start(&get(host), lent))
    }
}

impl<T> Drop for Resident<T> {
    fn drop(&mut self) {
        self.link.send(Command::Release(self.id));
    }
}

impl<T> fmt::Debug for Resident<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
