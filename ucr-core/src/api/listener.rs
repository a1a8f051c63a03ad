//! Clients and servers that know only an IP address and a port.

use std::fmt;
use std::net::SocketAddr;

use super::context::Context;
use super::endpoint::Endpoint;
use super::finish::{self, Finish};
use super::request::Request;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{PeerId, WorkerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{Outcome, Started, forgotten};
use crate::wireup::listeners::Client;

/// Takes connections from anybody who can reach its port.
///
/// A client needs no secret, so it is a stranger: it learns nothing of the worker's address, sees
/// no [`Buf`](crate::Buf), and opens only windows whose keys it is given. On the same host it
/// still moves to shared memory.
///
/// Clients that wait for an accept take at most an eighth of the process's descriptors, and further
/// ones wait in the kernel. Handshakes take at most a quarter. When those are used up, the client that
/// has been silent longest loses its socket. One that is only slow comes back by itself. Otherwise
/// its endpoint fails after `UCR_CONNECT_TIMEOUT`, with [`Resource`](ErrorKind::Resource).
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let listener = worker.listen(([127, 0, 0, 1], 0).into())?;
/// let server = worker.dial(listener.local_addr())?;
/// let incoming = listener.accept()?;
/// assert!(incoming.client_addr().ip().is_loopback());
/// let client = incoming.accept()?;
/// server.send(0, b"hello")?;
/// assert_eq!(worker.recv_vec::<u8>(ucr::Match::any().from(&client))?.1, b"hello");
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Listener {
    worker: Worker,
    index: usize,
    address: SocketAddr,
}

/// A client that asks to be let in. Dropping it rejects the client.
pub struct Incoming {
    worker: Worker,
    caller: Caller,
}

/// An [`Incoming`] client that any worker can let in, on any thread. Dropping it rejects the client.
pub struct Caller {
    context: Context,
    /// The listener's worker.
    origin: WorkerId,
    from: SocketAddr,
    /// `None` only once it is accepted.
    client: Option<Client>,
}

impl Worker {
    /// Listens on `address`, whatever `UCR_NET_DEVICES` says. Port 0 picks a free port.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let (index, address) = self.enter()?.connector.listeners.listen(address)?;
        Ok(Listener { worker: self.clone(), index, address })
    }

    /// Returns a new endpoint to the listener at `address`, at once. Sends queue until it is accepted.
    ///
    /// Such an endpoint closes when its last handle is dropped, on either side.
    pub fn dial(&self, address: SocketAddr) -> Result<Endpoint> {
        let id = self.enter()?.wire_up(|connector, node| connector.dial(node, address))?;
        Ok(Endpoint::new(self.clone(), id))
    }

    /// Like [`dial`](Self::dial), to a listener that is given as `host:port`.
    ///
    /// The name is looked up on another thread, so this too returns at once. Its addresses are tried
    /// in turn. A name that does not resolve makes the endpoint's operations end as
    /// [`Unreachable`](ErrorKind::Unreachable).
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let worker = ucr::Context::new()?.worker()?;
    /// let listener = worker.listen(([127, 0, 0, 1], 0).into())?;
    /// let server = worker.dial_host(&format!("localhost:{}", listener.local_addr().port()))?;
    /// let _client = listener.accept()?.accept()?;
    /// server.connected().wait().0?;
    /// # Ok::<(), ucr::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the host or the port is missing.
    pub fn dial_host(&self, listener: &str) -> Result<Endpoint> {
        let split = listener.trim().rsplit_once(':').and_then(|(host, port)| {
            let in_brackets = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
            let host = in_brackets.or((!host.contains(':')).then_some(host))?;
            Some((host, port.parse().ok()?)).filter(|_| !host.is_empty())
        });
        let (host, port) = split.ok_or_else(|| {
            let why =
                format!("{listener:?} is not a host and a port, such as node1:7000 or [::1]:7000");
            Error::new(ErrorKind::InvalidInput, why)
        })?;
        let id = self.enter()?.wire_up(|connector, node| connector.dial_host(node, host, port))?;
        Ok(Endpoint::new(self.clone(), id))
    }
}

impl Listener {
    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until a client asks to be let in.
    pub fn accept(&self) -> Result<Incoming> {
        self.iaccept().wait().0
    }

    /// Starts an [`accept`](Self::accept).
    pub fn iaccept(&self) -> Request<Incoming> {
        let finish = |(): &mut (), outcome: &mut Outcome, worker: &Worker| {
            let client: Client = finish::product(outcome)?;
            let (context, origin) = (worker.context().clone(), worker.id());
            let caller = Caller { context, origin, from: client.from, client: Some(client) };
            Ok(Incoming { worker: worker.clone(), caller })
        };
        Request::bare(&self.worker, Finish::with(finish), || {
            self.worker.enter()?.wire_up(|connector, node| {
                let queue = connector.listeners.queue(self.index).ok_or_else(closed)?;
                let id = node.ops().create(PeerId::ANY, 0, Memory::EMPTY);
                queue.add_accept(id, node.ops());
                Ok(Started::Pending(id))
            })
        })
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the listener was dropped")
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Ok(mut engine) = self.worker.enter() else { return };
        let engine = &mut *engine;
        for id in engine.connector.listeners.close(self.index) {
            engine.node.ops().complete_if_pending(id, || Some(closed()));
        }
    }
}

impl Incoming {
    /// Where the client connects from.
    pub fn client_addr(&self) -> SocketAddr {
        self.caller.from
    }

    /// Lets the client in, and returns its endpoint at once. Dropping its last handle closes it.
    pub fn accept(self) -> Result<Endpoint> {
        self.caller.accept(&self.worker)
    }

    /// Turns the client away. Its operations end as [`Rejected`](ErrorKind::Rejected).
    pub fn reject(self) {}

    /// Leaves the choice of the worker for later.
    pub fn detach(self) -> Caller {
        self.caller
    }

    /// Leaves the client to the next accept.
    pub(crate) fn give_back(mut self) {
        if let (Ok(mut engine), Some(client)) = (self.worker.enter(), self.caller.client.take()) {
            let engine = &mut *engine;
            engine.connector.listeners.give_back(client, engine.node.ops());
        }
    }
}

impl Caller {
    /// Like [`Incoming::accept`], with an endpoint of `worker`. If that is not the listener's, a
    /// client that loses its socket in a flood of handshakes cannot come back.
    pub fn accept(mut self, worker: &Worker) -> Result<Endpoint> {
        let mut client = self.client.take().ok_or_else(forgotten)?;
        if worker.id() != self.origin {
            client.listener = Client::FOREIGN;
        }
        let id = worker.enter()?.wire_up(|connector, node| connector.admit(node, client))?;
        Ok(Endpoint::new(worker.clone(), id))
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(client) = self.client.as_mut().filter(|_| !self.context.is_forked()) {
            client.reject();
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.caller.from).finish()
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Caller").field(&self.from).finish()
    }
}
