//! The listening sockets: the worker's own, and the application's listeners.

mod queue;
mod sockets;

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;
use ucr_transports::channel::Channel;
use ucr_transports::sys::descriptor::{self, Spare};
use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::socket::{self, Socket};

pub use self::queue::{AcceptQueue, Client};
pub use self::sockets::Sockets;
use super::dial::{NO_PORT, is_shortage};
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
    /// Shared with the worker's publisher, if this is its TCP listener.
    sockets: Arc<Mutex<Sockets>>,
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
    /// Opens the worker's own listeners.
    ///
    /// A listener that the system does not offer costs its lanes. One that the user asked for is an error.
    pub fn open(local: &Local, poller: Arc<Poller>) -> Result<Self> {
        let (table, paused, spare, has_warned) = Default::default();
        let mut listeners = Self { poller, table, paused, spare, has_warned };
        let (config, name) = (&local.host.config, socket_name(local.address.id));
        if local.lanes.contains(Lane::Mm) {
            let added =
                socket::listen_unix(None, &name).and_then(|it| listeners.add(it, None, None));
            excuse(added.map(drop), None)?;
            if let Some(directory) = &config.socket_dir {
                let added = socket::listen_unix(Some(directory), &name)
                    .and_then(|it| listeners.add(it, None, Some(directory.join(&name))));
                excuse(added.map(drop), Some(format!("UCR_SOCKET_DIR={}", directory.display())))?;
            }
        }
        if [Lane::Tcp, Lane::Rc, Lane::Ud].into_iter().any(|lane| local.lanes.contains(lane)) {
            let (ports, index) = (&config.tcp_port_range, listeners.add_empty(None, None));
            let listened = local.publisher.listen(&listeners.table[index].sockets);
            let setting = (*ports.end() != 0).then(|| {
                format!("any port of UCR_TCP_PORT_RANGE={}-{}", ports.start(), ports.end())
            });
            if listened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
                let why = setting.map_or(format!("TCP: {NO_PORT}"), |setting| {
                    format!("{setting}: all are in use; each worker needs one, so widen the range")
                });
                let error = Error::new(ErrorKind::Resource, format!("cannot listen on {why}"));
                return Err(error.with_errno(Some(libc::EADDRINUSE)));
            }
            excuse(listened, setting)?;
        }
        listeners.spare.refill();
        Ok(listeners)
    }

    fn add_empty(&mut self, queue: Option<AcceptQueue>, path: Option<PathBuf>) -> usize {
        let token = Token::Listener(self.table.vacant_key()).encode();
        let sockets = Arc::new(Sockets::new(self.poller.clone(), token).into());
        self.table.insert(Listener { sockets, queue, path })
    }

    fn add(
        &mut self,
        socket: Socket,
        queue: Option<AcceptQueue>,
        path: Option<PathBuf>,
    ) -> io::Result<usize> {
        let index = self.add_empty(queue, path);
        let added = self.table[index].sockets.lock().add(socket);
        added.map(|()| index).inspect_err(|_| _ = self.table.remove(index))
    }

    /// Opens a listener of the application's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(usize, SocketAddr)> {
        let failed = |error: io::Error| match (error.kind(), address.port()) {
            (io::ErrorKind::AddrInUse, 0) => {
                Error::new(ErrorKind::Resource, format!("cannot listen on {address}: {NO_PORT}"))
                    .caused_by(error)
            }
            _ => Error::system(format_args!("listen on {address}"), error),
        };
        let socket = socket::listen_tcp(address).map_err(failed)?;
        let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(address);
        Ok((self.add(socket, Some(AcceptQueue::default()), None).map_err(failed)?, bound))
    }

    /// The queue of an application's listener.
    pub fn queue(&mut self, index: usize) -> Option<&mut AcceptQueue> {
        self.table.get_mut(index)?.queue.as_mut()
    }

    pub fn has_caller(&self, index: usize) -> bool {
        self.table.get(index).is_some_and(|listener| listener.sockets.lock().has_caller())
    }

    /// The next caller's socket, and its address unless that is a unix socket.
    pub fn accept(&mut self, index: usize) -> io::Result<Option<(Socket, Option<SocketAddr>)>> {
        // Another thread may have taken the spare's place while it was lent.
        self.spare.refill();
        let Some(listener) = self.table.get(index) else { return Ok(None) };
        let Some((mut socket, from)) = listener.sockets.lock().accept()? else { return Ok(None) };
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
        listener.is_some_and(|Listener { sockets, .. }| {
            let decline = |caller: Option<_>| caller.map(|(socket, _)| decline(socket, error));
            self.spare.lend(|| sockets.lock().accept().map(decline).is_ok())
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
        self.paused.retain(|&paused| paused != index);
        let mut sockets = listener.sockets.lock();
        sockets.stop();
        // The callers that a unix socket has queued would go on waiting while a forked child holds it.
        self.spare.lend(|| while let Ok(Some(_)) = sockets.accept() {});
        drop(sockets);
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
            listener.sockets.lock().pause();
            self.paused.push(index);
        }
    }

    /// Watches the paused listeners again, but for those whose queue is full. False if that fails.
    pub fn resume(&mut self) -> bool {
        let mut has_failed = false;
        self.paused.retain(|&index| {
            let Listener { sockets, queue, .. } = &self.table[index];
            queue.as_ref().is_some_and(AcceptQueue::is_full)
                || sockets.lock().resume().inspect_err(|_| has_failed = true).is_err()
        });
        !has_failed
    }
}

/// Tells a caller which limit on descriptors keeps it out.
fn decline(socket: Socket, error: &io::Error) {
    let limit = if error.raw_os_error() == Some(libc::ENFILE) { 0 } else { descriptor::limit() };
    say(&mut Channel::new(socket, false), &Message::Decline(Why::NoDescriptor { limit }));
}

/// Passes over a failure to listen, unless a resource has run out or a setting has `asked_for` it.
fn excuse(listened: io::Result<()>, asked_for: Option<String>) -> Result<()> {
    let Err(error) = listened else { return Ok(()) };
    // A poller that has reached its limit of watches says that it has no space.
    if error.raw_os_error().is_some_and(|errno| is_shortage(errno) || errno == libc::ENOSPC) {
        return Err(Error::system("listen", error));
    } else if let Some(setting) = asked_for {
        let text = format!("cannot listen on {setting}: {error}");
        return Err(Error::new(ErrorKind::Config, text).caused_by(error));
    }
    log!(debug, "not listening: {error}");
    Ok(())
}
