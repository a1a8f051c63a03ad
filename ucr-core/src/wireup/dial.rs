//! The ways to try for one peer, and what became of each.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::channel::Channel;
use ucr_transports::sys::socket;

use super::address::Address;
use super::listeners::socket_name;
use super::local::Local;
use super::message::Invitation;
use crate::lane::{Lane, LaneSet};
use crate::select;

/// How often a socket that connected and then closed is dialled again. An acceptor drops
/// handshakes that stall, which an honest dialer's does while it computes.
const RETRIES: u8 = 3;
const NO_LOCAL_SOCKET: &str = "not there (the peer has ended, is on another host, or is in another \
    network namespace and needs a shared UCR_SOCKET_DIR)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The abstract unix socket.
    Abstract,
    /// The unix socket in `UCR_SOCKET_DIR`.
    Directory,
    Tcp(SocketAddr),
    /// A listener, at which a client first has to ask to be let in.
    Listener(SocketAddr),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract => f.write_str("mm: local socket"),
            Self::Directory => f.write_str("mm: socket in UCR_SOCKET_DIR"),
            Self::Tcp(address) | Self::Listener(address) => write!(f, "tcp: {address}"),
        }
    }
}

/// A peer that is not yet connected.
#[derive(Default)]
pub struct Dial {
    /// Whom to ask for, with which secret. `None` while only the peer is dialling.
    pub target: Option<Invitation>,
    pub routes: VecDeque<Route>,
    /// When the next route joins the race.
    pub next_route_at: Duration,
    retries: u8,
    /// The attempts that are known to be this peer's, and the one that this side has committed to.
    pub attempts: Vec<usize>,
    pub committed: Option<usize>,
    pub segment_errno: i32,
    pub failures: Vec<String>,
    /// The ticket that this side has issued to a client.
    pub ticket: Option<u64>,
}

impl Dial {
    /// Plans the unix sockets, which are tried first.
    pub fn aim(&mut self, local: &Local, target: Invitation) {
        self.target = Some(target);
        match select::disabled(Lane::Mm, local.lanes, target.lanes) {
            Some(refusal) => self.failures.push(refusal.to_string()),
            None => self.routes.extend(
                [Route::Abstract]
                    .into_iter()
                    .chain(local.host.config.socket_dir.as_ref().map(|_| Route::Directory)),
            ),
        }
    }

    /// Plans every way to a worker's address.
    pub fn aim_at(&mut self, local: &Local, address: &Address) {
        let lanes = LaneSet(address.lanes.into());
        self.aim(
            local,
            Invitation { worker: address.id, ticket: address.id.0, secret: address.secret, lanes },
        );
        let refusals =
            [Lane::Tcp, Lane::Rc, Lane::Ud].map(|lane| select::disabled(lane, local.lanes, lanes));
        if refusals.iter().all(Option::is_some) {
            return self.failures.extend(refusals.iter().flatten().map(ToString::to_string));
        }
        let mut targets: Vec<_> =
            address.ips.iter().map(|&ip| SocketAddr::new(ip, address.port)).collect();
        // Loopback is the best way to a peer that may be here, and the last to one that seems not to be.
        let (here, there) = (local.address.network, address.network);
        let elsewhere = here != 0 && there != 0 && here != there;
        targets.sort_by_key(|target| target.ip().is_loopback() == elsewhere);
        if targets.is_empty() {
            self.failures.push("tcp: the peer has no network interface".into());
        }
        self.routes.extend(targets.into_iter().map(Route::Tcp));
    }

    /// Opens the next route that does not fail at once.
    pub fn open_next(&mut self, local: &Local) -> Option<(Route, Channel)> {
        loop {
            let route = self.routes.pop_front()?;
            let name = self.target.map(|target| socket_name(target.worker)).unwrap_or_default();
            let socket = match route {
                Route::Abstract => socket::dial_unix(None, &name),
                Route::Directory => {
                    socket::dial_unix(local.host.config.socket_dir.as_deref(), &name)
                }
                Route::Tcp(target) if !local.may_dial(target) => {
                    Err(io::Error::other("no interface in UCR_NET_DEVICES leads there"))
                }
                Route::Tcp(target) | Route::Listener(target) => socket::dial_tcp(target),
            };
            match socket {
                Ok(socket) => {
                    return Some((
                        route,
                        Channel::new(socket, matches!(route, Route::Abstract | Route::Directory)),
                    ));
                }
                // The peer's queue of connections is full: it is there, but busy.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.routes.push_front(route);
                    return None;
                }
                Err(error)
                    if route == Route::Abstract
                        && error.kind() == io::ErrorKind::ConnectionRefused =>
                {
                    self.failures.push(format!("{route}: {NO_LOCAL_SOCKET}"));
                }
                Err(error) => {
                    self.failures.push(format!("{route}: {}", crate::error::explain(&error)))
                }
            }
        }
    }

    /// Notes a failed attempt, and plans it again if that may help.
    pub fn failed(&mut self, route: Route, why: &str, retry: bool) {
        if retry && self.retries < RETRIES {
            self.retries += 1;
            self.routes.push_front(route);
        } else {
            self.failures.push(format!("{route}: {why}"));
        }
    }
}
