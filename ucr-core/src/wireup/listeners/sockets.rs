//! The sockets of one listener, which has several if it listens on single addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ucr_transports::sys::poller::Poller;
use ucr_transports::sys::socket::{self, Socket};

pub struct Sockets {
    poller: Arc<Poller>,
    token: u64,
    all: Vec<Socket>,
    /// They are out of the poller, since their callers have to wait.
    is_paused: bool,
}

fn ip_of(socket: &Socket) -> Option<IpAddr> {
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}

impl Sockets {
    pub(super) fn new(poller: Arc<Poller>, token: u64) -> Self {
        Self { poller, token, all: Vec::new(), is_paused: false }
    }

    pub fn add(&mut self, socket: Socket) -> io::Result<()> {
        if !self.is_paused {
            self.poller.add(&socket, self.token, false)?;
        }
        self.all.push(socket);
        Ok(())
    }

    /// The addresses that they are bound to.
    pub fn ips(&self) -> Vec<IpAddr> {
        self.all.iter().filter_map(ip_of).collect()
    }

    /// Closes those whose address is not to be kept.
    pub fn retain(&mut self, keeps: impl Fn(IpAddr) -> bool) {
        for socket in self.all.extract_if(.., |it| !ip_of(it).is_none_or(&keeps)) {
            stop(&self.poller, &socket);
        }
    }

    pub(super) fn has_caller(&self) -> bool {
        self.all.iter().any(socket::has_caller)
    }

    /// The sockets take turns, so that a flood at one keeps nobody from the others.
    pub(super) fn accept(&mut self) -> io::Result<Option<(Socket, Option<SocketAddr>)>> {
        for _ in 0..self.all.len() {
            self.all.rotate_left(1);
            if let Some(caller) = socket::accept(&self.all[0])? {
                return Ok(Some(caller));
            }
        }
        Ok(None)
    }

    pub(super) fn pause(&mut self) {
        self.all.iter().for_each(|socket| self.poller.remove(socket));
        self.is_paused = true;
    }

    /// They stay paused if this fails.
    pub(super) fn resume(&mut self) -> io::Result<()> {
        self.is_paused = false;
        let watched = self.all.iter().try_for_each(|it| self.poller.add(it, self.token, false));
        watched.inspect_err(|_| self.pause())
    }

    /// Lets no further caller in. Those that a unix socket has queued can still be accepted.
    pub(super) fn stop(&mut self) {
        self.all.iter().for_each(|socket| stop(&self.poller, socket));
    }
}

/// Unlike closing it, this stops a socket listening even while a forked child holds it.
fn stop(poller: &Poller, socket: &Socket) {
    poller.remove(socket);
    _ = socket.shutdown(std::net::Shutdown::Both);
}
