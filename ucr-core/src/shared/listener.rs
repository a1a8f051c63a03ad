//! A listener of a progress thread, and the clients that connect to it.

use std::net::SocketAddr;

use super::executor::Executor;
use super::proxy::Proxy;
use super::{SharedEndpoint, SharedRequest};
use crate::{Incoming, Listener, Result};

/// A [`Listener`] of a [`SharedWorker`](crate::SharedWorker). Dropping it stops the listening.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let (server, client) = (ucr::SharedWorker::spawn(&context)?, ucr::SharedWorker::spawn(&context)?);
/// let listener = server.listen(([127, 0, 0, 1], 0).into()).wait()?;
/// let to_server = client.dial(listener.local_addr()).wait()?;
///
/// let incoming = listener.accept().wait()?;
/// assert!(incoming.client_addr().ip().is_loopback());
/// let _to_client = incoming.accept().wait()?;
/// to_server.connected().wait()?;
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Debug)]
pub struct SharedListener {
    listener: Proxy<Listener>,
    local_addr: SocketAddr,
}

impl SharedListener {
    pub(super) fn new(executor: &Executor, listener: Listener) -> Result<Self> {
        Ok(Self { local_addr: listener.local_addr(), listener: Proxy::new(executor, listener)? })
    }

    /// The address that it listens on, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Like [`Listener::iaccept`].
    pub fn accept(&self) -> SharedRequest<SharedIncoming> {
        self.listener.watch(Listener::iaccept, |executor, incoming, (), _, reply| {
            let shared = incoming.and_then(|incoming| {
                let client_addr = incoming.client_addr();
                Ok(SharedIncoming { client_addr, incoming: Proxy::new(executor, incoming)? })
            });
            reply.lend(executor, shared, |executor, shared| {
                shared.into_iter().for_each(|shared| shared.incoming.taker()(executor).give_back());
            });
        })
    }
}

/// An [`Incoming`] client of a [`SharedListener`]. Dropping it rejects the client.
#[derive(Debug)]
pub struct SharedIncoming {
    incoming: Proxy<Incoming>,
    client_addr: SocketAddr,
}

impl SharedIncoming {
    /// The address that the client dialled from.
    pub fn client_addr(&self) -> SocketAddr {
        self.client_addr
    }

    /// Like [`Incoming::accept`].
    pub fn accept(self) -> SharedRequest<SharedEndpoint> {
        self.incoming
            .consume(|executor, incoming| SharedEndpoint::new(executor, incoming.accept()?))
    }

    /// Like [`Incoming::reject`].
    pub fn reject(self) {}
}
