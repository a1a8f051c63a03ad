//! The listening sockets: the worker's own, and the application's listeners.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::socket::{self, Socket};

use super::local::Local;
use super::message::Message;
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::log::log;
use crate::proto::id::{OpId, WorkerId};
use crate::proto::ops::Ops;
use crate::token::Token;

/// Clients beyond this many that wait for `accept` are declined.
const MOST_WAITING_CLIENTS: usize = 4096;

/// A client that has asked a listener.
pub struct Client {
    pub channel: Channel,
    pub from: SocketAddr,
    /// The listener that it came through, whose place a later listener may have taken since.
    listener: usize,
    queue: Weak<()>,
}

/// What an application's listener has queued: clients or accepts, never both.
#[derive(Default)]
pub struct AcceptQueue {
    clients: VecDeque<Client>,
    pub accepts: VecDeque<OpId>,
    /// Lets a client tell whether its queue is still open.
    open: Arc<()>,
}

impl AcceptQueue {
    pub fn add_client(
        &mut self,
        listener: usize,
        channel: Channel,
        from: SocketAddr,
        ops: &mut Ops,
    ) {
        let mut client = Client { channel, from, listener, queue: Arc::downgrade(&self.open) };
        if self.clients.len() == MOST_WAITING_CLIENTS {
            return say(&mut client.channel, &Message::Decline);
        }
        self.clients.push_back(client);
        self.pair(ops);
    }

    pub fn pair(&mut self, ops: &mut Ops) {
        self.accepts.retain(|&id| ops.pending(id).is_some());
        let pairs = self.accepts.len().min(self.clients.len());
        for (id, client) in self.accepts.drain(..pairs).zip(self.clients.drain(..pairs)) {
            ops.complete_with(id, Box::new(client));
        }
    }
}

pub fn say(channel: &mut Channel, message: &Message) {
    let (header, body) = message.encode();
    channel.send(header, &[], &body);
}

pub struct Listener {
    pub socket: Socket,
    pub local: bool,
    /// `None` for the worker's own listeners.
    pub queue: Option<AcceptQueue>,
    path: Option<PathBuf>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A file left behind harms nobody: no later worker has this name.
        _ = self.path.as_ref().map(std::fs::remove_file);
    }
}

pub struct Listeners {
    poller: Arc<Poller>,
    pub table: Slab<Listener>,
    /// They are out of the poller, since `accept` would fail again at once.
    paused: bool,
}

/// The name of a worker's unix socket, in the abstract namespace and in `UCR_SOCKET_DIR`.
pub fn socket_name(worker: WorkerId) -> String {
    format!("ucr-{:016x}", worker.0)
}

impl Listeners {
    /// Opens the worker's own listeners, and puts their port into its address.
    ///
    /// A listener that the system does not offer costs its lanes. One that the user asked for is an error.
    pub fn open(local: &mut Local, poller: Arc<Poller>) -> Result<Self> {
        let mut listeners = Self { poller, table: Slab::new(), paused: false };
        let (host, name) = (local.host.clone(), socket_name(local.address.id));
        let config = &host.config;
        let mut add = |socket: io::Result<Socket>, local, path, asked_by: Option<String>| match (
            socket, asked_by,
        ) {
            (Ok(socket), _) => {
                listeners.add(Listener { socket, local, queue: None, path }).map(drop)
            }
            (Err(error), _) if socket::is_out_of_descriptors(&error) => {
                Err(Error::system("listen", error))
            }
            (Err(error), Some(setting)) => {
                Err(Error::new(ErrorKind::Config, format!("cannot listen on {setting}: {error}")))
            }
            (Err(error), None) => {
                log!(debug, "not listening: {error}");
                Ok(())
            }
        };
        if local.lanes.contains(Lane::Mm) {
            add(socket::listen_unix(None, &name), true, None, None)?;
            if let Some(directory) = &config.socket_dir {
                let setting = format!("UCR_SOCKET_DIR={}", directory.display());
                add(
                    socket::listen_unix(Some(directory), &name),
                    true,
                    Some(directory.join(&name)),
                    Some(setting),
                )?;
            }
        }
        if [Lane::Tcp, Lane::Rc, Lane::Ud].into_iter().any(|lane| local.lanes.contains(lane)) {
            let (ports, listener) = (&config.tcp_port_range, listen_in_range(local));
            let bound =
                listener.as_ref().ok().and_then(|socket| socket.local_addr().ok()?.as_socket());
            local.address.port = bound.map_or(0, |bound| bound.port());
            let reaches = |bound: SocketAddr, ip: IpAddr| {
                bound.ip() == ip || bound.ip().is_unspecified() && (bound.is_ipv6() || ip.is_ipv4())
            };
            local.address.ips.retain(|&ip| bound.is_some_and(|bound| reaches(bound, ip)));
            let setting = (*ports.end() != 0).then(|| {
                format!("any port of UCR_TCP_PORT_RANGE={}-{}", ports.start(), ports.end())
            });
            add(listener, false, None, setting)?;
        } else {
            local.address.ips.clear();
        }
        Ok(listeners)
    }

    fn add(&mut self, listener: Listener) -> Result<usize> {
        if !self.paused {
            let token = Token::Listener(self.table.vacant_key()).encode();
            self.poller
                .add(&listener.socket, token, false)
                .map_err(|error| Error::system("watch a socket", error))?;
        }
        Ok(self.table.insert(listener))
    }

    /// Opens a listener of the application's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(usize, SocketAddr)> {
        let failed = |error| Error::system(format_args!("listen on {address}"), error);
        let socket = socket::listen_tcp(address).map_err(failed)?;
        let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(address);
        Ok((
            self.add(Listener {
                socket,
                local: false,
                queue: Some(AcceptQueue::default()),
                path: None,
            })?,
            bound,
        ))
    }

    /// Closes a listener, and returns the accepts that waited there.
    pub fn close(&mut self, index: usize) -> VecDeque<OpId> {
        let Some(mut listener) = self.table.try_remove(index) else { return VecDeque::new() };
        self.poller.remove(&listener.socket);
        // This stops it listening even while a forked child holds it.
        _ = listener.socket.shutdown(std::net::Shutdown::Both);
        listener.queue.take().unwrap_or_default().accepts
    }

    pub fn close_all(&mut self) {
        let all: Vec<_> = self.table.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| _ = self.close(index));
    }

    /// Returns a client that an accept has matched to the front of its listener's queue.
    pub fn give_back(&mut self, mut client: Client, ops: &mut Ops) {
        let listener =
            self.table.get_mut(client.listener).filter(|_| client.queue.strong_count() > 0);
        match listener.and_then(|listener| listener.queue.as_mut()) {
            Some(queue) => {
                queue.clients.push_front(client);
                queue.pair(ops);
            }
            None => say(&mut client.channel, &Message::Decline),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn pause(&mut self, paused: bool) {
        if std::mem::replace(&mut self.paused, paused) == paused {
            return;
        }
        for (index, listener) in &self.table {
            if paused {
                self.poller.remove(&listener.socket);
            } else if let Err(error) =
                self.poller.add(&listener.socket, Token::Listener(index).encode(), false)
            {
                log!(warn, "a listening socket is no longer watched: {error}");
            }
        }
    }
}

fn listen_in_range(local: &Local) -> io::Result<Socket> {
    let listen = |port| match local.loopback_only() {
        Some(ip) => socket::listen_tcp((ip, port).into()),
        None => {
            socket::listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| {
                match error.kind() {
                    io::ErrorKind::AddrInUse => Err(error),
                    _ => socket::listen_tcp((Ipv4Addr::UNSPECIFIED, port).into()),
                }
            })
        }
    };
    let taken = |result: &io::Result<Socket>| {
        result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let mut results = local.host.config.tcp_port_range.clone().map(listen);
    results.find(|result| !taken(result)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
}
