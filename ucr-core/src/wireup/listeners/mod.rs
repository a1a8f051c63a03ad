//! The listening sockets: the worker's own, and the application's listeners.

mod queue;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::descriptor::{self, Spare};
use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::socket::{self, Socket};

pub use self::queue::{AcceptQueue, Client};
use super::dial::NO_PORT;
use super::local::Local;
use super::message::{Message, Why};
use crate::error::{Error, ErrorKind, Result, explain};
use crate::lane::Lane;
use crate::log::log;
use crate::proto::id::{OpId, WorkerId};
use crate::proto::ops::Ops;
use crate::token::Token;

pub fn say(channel: &mut Channel, message: &Message) {
    let (header, body) = message.encode();
    channel.send(header, &[], &body);
}

/// Call before closing a socket. Unlike that, this reaches the peer while a forked child holds it.
pub fn hang_up(socket: &Socket) {
    _ = socket.shutdown(Shutdown::Write);
}

struct Listener {
    socket: Socket,
    /// `None` for the worker's own listeners.
    queue: Option<AcceptQueue>,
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
    table: Slab<Listener>,
    /// Those that are out of the poller, since their callers have to wait.
    paused: Vec<usize>,
    spare: Spare,
    has_warned: bool,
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
        let (table, paused, spare, has_warned) = Default::default();
        let mut listeners = Self { poller, table, paused, spare, has_warned };
        let (host, name) = (local.host.clone(), socket_name(local.address.id));
        let config = &host.config;
        let mut add =
            |socket: io::Result<Socket>, path, asked_by: Option<String>| match (socket, asked_by) {
                (Ok(socket), _) => listeners.add(Listener { socket, queue: None, path }).map(drop),
                (Err(error), _) if socket::is_out_of_descriptors(&error) => {
                    Err(Error::system("listen", error))
                }
                (Err(error), Some(setting)) => Err(Error::new(
                    ErrorKind::Config,
                    format!("cannot listen on {setting}: {error}"),
                )),
                (Err(error), None) => {
                    log!(debug, "not listening: {error}");
                    Ok(())
                }
            };
        if local.lanes.contains(Lane::Mm) {
            add(socket::listen_unix(None, &name), None, None)?;
            if let Some(directory) = &config.socket_dir {
                let setting = format!("UCR_SOCKET_DIR={}", directory.display());
                add(
                    socket::listen_unix(Some(directory), &name),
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
            if listener.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
                let why = setting.map_or(format!("TCP: {NO_PORT}"), |setting| {
                    format!("{setting}: all are in use; each worker needs one, so widen the range")
                });
                return Err(Error::new(ErrorKind::Resource, format!("cannot listen on {why}")));
            }
            add(listener, None, setting)?;
        } else {
            local.address.ips.clear();
        }
        listeners.spare.refill();
        Ok(listeners)
    }

    fn add(&mut self, listener: Listener) -> Result<usize> {
        let token = Token::Listener(self.table.vacant_key()).encode();
        self.poller
            .add(&listener.socket, token, false)
            .map_err(|error| Error::system("watch a socket", error))?;
        Ok(self.table.insert(listener))
    }

    /// Opens a listener of the application's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(usize, SocketAddr)> {
        let failed = |error: io::Error| match (error.kind(), address.port()) {
            (io::ErrorKind::AddrInUse, 0) => {
                Error::new(ErrorKind::Resource, format!("cannot listen on {address}: {NO_PORT}"))
            }
            _ => Error::system(format_args!("listen on {address}"), error),
        };
        let socket = socket::listen_tcp(address).map_err(failed)?;
        let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(address);
        Ok((self.add(Listener { socket, queue: Some(AcceptQueue::default()), path: None })?, bound))
    }

    /// The queue of an application's listener.
    pub fn queue(&mut self, index: usize) -> Option<&mut AcceptQueue> {
        self.table.get_mut(index)?.queue.as_mut()
    }

    pub fn has_caller(&self, index: usize) -> bool {
        self.table.get(index).is_some_and(|listener| socket::has_caller(&listener.socket))
    }

    /// The next caller's socket, and its address unless that is a unix socket.
    pub fn accept(&mut self, index: usize) -> io::Result<Option<(Socket, Option<SocketAddr>)>> {
        // Another thread may have taken the spare's place while it was lent.
        self.spare.refill();
        let Some(listener) = self.table.get(index) else { return Ok(None) };
        let Some((mut socket, from)) = socket::accept(&listener.socket)? else { return Ok(None) };
        if let Err(error) = descriptor::lift_in_place(&mut socket) {
            self.warn(&error);
            decline(socket, &error);
            return Ok(None);
        }
        Ok(Some((socket, from)))
    }

    /// Tells the next caller that accepting it has failed with `error`. False if not even that works.
    pub fn turn_away(&mut self, index: usize, error: &io::Error) -> bool {
        self.warn(error);
        let listener = self.table.get(index).filter(|_| socket::is_out_of_descriptors(error));
        listener.is_some_and(|Listener { socket, .. }| {
            let decline = |caller: Option<_>| caller.map(|(socket, _)| decline(socket, error));
            self.spare.lend(|| socket::accept(socket).map(decline).is_ok())
        })
    }

    fn warn(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log!(warn, "new peers cannot be accepted: {}", explain(error));
        }
    }

    /// Closes a listener, and returns the accepts that waited there.
    pub fn close(&mut self, index: usize) -> VecDeque<OpId> {
        let Some(mut listener) = self.table.try_remove(index) else { return VecDeque::new() };
        self.poller.remove(&listener.socket);
        self.paused.retain(|&paused| paused != index);
        // This stops it listening even while a forked child holds it. The callers that a unix socket
        // has queued would go on waiting then.
        _ = listener.socket.shutdown(Shutdown::Both);
        self.spare.lend(|| while let Ok(Some(_)) = socket::accept(&listener.socket) {});
        listener.queue.take().unwrap_or_default().close()
    }

    pub fn close_all(&mut self) {
        let all: Vec<_> = self.table.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| _ = self.close(index));
    }

    /// Returns a client that an accept has matched to the front of its listener's queue.
    pub fn give_back(&mut self, mut client: Client, ops: &mut Ops) {
        match self.queue(client.listener).filter(|_| client.has_queue()) {
            Some(queue) => queue.put_back(client, ops),
            None => client.reject(),
        }
    }

    /// Whether clients wait for an accept, so that [`Self::sweep`] has work.
    pub fn has_clients(&self) -> bool {
        self.table.iter().any(|(_, it)| it.queue.as_ref().is_some_and(AcceptQueue::has_clients))
    }

    /// Drops the waiting clients that have left.
    pub fn sweep(&mut self) {
        self.table.iter_mut().filter_map(|(_, it)| it.queue.as_mut()).for_each(AcceptQueue::sweep);
    }

    /// Leaves a listener's callers in the kernel until [`Self::resume`].
    pub fn pause(&mut self, index: usize) {
        if let Some(listener) = self.table.get(index).filter(|_| !self.paused.contains(&index)) {
            self.poller.remove(&listener.socket);
            self.paused.push(index);
        }
    }

    /// Watches the paused listeners again, but for those whose queue is full. False if that fails.
    pub fn resume(&mut self) -> bool {
        let mut has_failed = false;
        self.paused.retain(|&index| {
            let Listener { socket, queue, .. } = &self.table[index];
            queue.as_ref().is_some_and(AcceptQueue::is_full) || {
                let watched = self.poller.add(socket, Token::Listener(index).encode(), false);
                watched.inspect_err(|_| has_failed = true).is_err()
            }
        });
        !has_failed
    }
}

/// Tells a caller which limit on descriptors keeps it out.
fn decline(socket: Socket, error: &io::Error) {
    let limit = if error.raw_os_error() == Some(libc::ENFILE) { 0 } else { descriptor::limit() };
    say(&mut Channel::new(socket, false), &Message::Decline(Why::NoDescriptor { limit }));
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
