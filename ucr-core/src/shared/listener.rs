//! A listener of a progress thread, and the clients that knock on it.

use std::net::SocketAddr;

use super::host::Host;
use super::resident::Resident;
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
    listener: Resident<Listener>,
    local_addr: SocketAddr,
}

impl SharedListener {
    pub(super) fn new(host: &Host, listener: Listener) -> Result<Self> {
        Ok(Self { local_addr: listener.local_addr(), listener: Resident::new(host, listener)? })
    }

    /// The address that it listens on, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Like [`Listener::iaccept`].
    pub fn accept(&self) -> SharedRequest<SharedIncoming> {
        self.listener.watch(Listener::iaccept, |host, incoming, (), _, reply| {
            let shared = incoming.and_then(|incoming| {
                let client_addr = incoming.client_addr();
                Ok(SharedIncoming { client_addr, incoming: Resident::new(host, incoming)? })
            });
            reply.lend(host, shared, |host, shared| {
                shared.into_iter().for_each(|shared| shared.incoming.taker()(host).give_back());
            });
        })
    }
}

/// An [`Incoming`] client of a [`SharedListener`]. Dropping it rejects the client.
#[derive(Debug)]
pub struct SharedIncoming {
    incoming: Resident<Incoming>,
    client_addr: SocketAddr,
}

impl SharedIncoming {
    /// The address that the client dialled from.
    pub fn client_addr(&self) -> SocketAddr {
        self.client_addr
    }

    /// Like [`Incoming::accept`].
    pub fn accept(self) -> SharedRequest<SharedEndpoint> {
        self.incoming.consume(|host, incoming| SharedEndpoint::new(host, incoming.accept()?))
    }

    /// Like [`Incoming::reject`].
    pub fn reject(self) {}
}
