//! The ways to try for one peer, and what became of each.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::channel::Channel;
use ucr_transports::sys::socket;

use super::address::Address;
use super::attempt::{Abandoned, Then};
use super::listeners::socket_name;
use super::local::Local;
use super::message::Invitation;
use crate::error::{ErrorKind, explain};
use crate::lane::{Lane, LaneSet};
use crate::select;

/// How often a socket that connected and then closed is dialled again. A peer that has proved itself
/// is dialled again for as long as it takes, but only this often at once.
const RETRIES: u32 = 3;
/// The pause before something is tried again that has just failed.
pub const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// The first and the longest pause before a peer that has had no room more than once is dialled again.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(4));
/// How long a shortage is taken for a passing one.
const PATIENCE: Duration = Duration::from_secs(1);
pub const NO_PORT: &str = "no local port is free; close connections, or widen the sysctl \
    net.ipv4.ip_local_port_range";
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
    /// The same listener, for a client that has its ticket but has had to give up its socket.
    Return(SocketAddr),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract => f.write_str("mm: local socket"),
            Self::Directory => f.write_str("mm: socket in UCR_SOCKET_DIR"),
            Self::Tcp(address) | Self::Listener(address) | Self::Return(address) => {
                write!(f, "tcp: {address}")
            }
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
    /// Before this no route is tried, and the peer is not given up for lack of one.
    pub rests_until: Duration,
    /// When the dial began, or the peer last showed that it is there.
    pub heard_at: Duration,
    retries: u32,
    redials: u32,
    dismissals: u32,
    short_since: Option<Duration>,
    /// The way back to a listener that has had no room, for when no other route is left.
    way_back: Option<Route>,
    /// The attempts that are known to be this peer's, and the one that this side has committed to.
    pub attempts: Vec<usize>,
    pub committed: Option<usize>,
    pub segment_errno: i32,
    pub failures: Vec<String>,
    /// The failure that explains more than the list of them all would.
    cause: Option<(ErrorKind, String)>,
    /// The ticket that this side has issued to a client.
    pub ticket: Option<u64>,
}

impl Route {
    fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Abstract | Self::Directory => None,
            Self::Tcp(address) | Self::Listener(address) | Self::Return(address) => Some(address),
        }
    }

    fn is_local(self) -> bool {
        self.address().is_none()
    }
}

impl Dial {
    pub fn new(now: Duration) -> Self {
        Self { heard_at: now, ..Self::default() }
    }

    /// Notes a step of the peer's. One that keeps hanging up gains no more time by them.
    pub fn note_step(&mut self, now: Duration) {
        if self.redials.max(self.dismissals) <= RETRIES {
            self.heard_at = now;
        }
    }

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
                Route::Tcp(target) | Route::Listener(target) | Route::Return(target) => {
                    socket::dial_tcp(target)
                }
            };
            match socket {
                Ok(socket) => return Some((route, Channel::new(socket, route.is_local()))),
                // The peer's queue of connections is full: it is there, but busy.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.routes.push_front(route);
                    return None;
                }
                Err(error) => self.not_opened(route, &error),
            }
        }
    }

    /// Notes that this side could not get a socket for a route, or the system has refused it at once.
    fn not_opened(&mut self, route: Route, error: &io::Error) {
        let short = Then::Blame(ErrorKind::Resource);
        let (then, why) = match (route, error.raw_os_error().filter(|&errno| is_shortage(errno))) {
            (Route::Abstract | Route::Directory, Some(errno)) => {
                self.segment_errno = errno;
                (Then::Stop(ErrorKind::Resource), explain(error))
            }
            (_, Some(_)) => (short, explain(error)),
            (Route::Tcp(to) | Route::Listener(to) | Route::Return(to), _)
                if socket::is_out_of_ports(error, to) =>
            {
                (short, NO_PORT.into())
            }
            (Route::Abstract, _) if error.kind() == io::ErrorKind::ConnectionRefused => {
                (Then::TryOthers, NO_LOCAL_SOCKET.into())
            }
            _ => (Then::TryOthers, explain(error)),
        };
        self.note_failure(then, format!("{route}: {why}"));
    }

    /// Notes a failed attempt, and plans its route again if that may help.
    pub fn failed(
        &mut self,
        route: Option<Route>,
        Abandoned { why, then }: Abandoned,
        now: Duration,
    ) {
        if then == Then::Outwait {
            return self.outwait(route, why, now);
        }
        let Some(route) = route else { return self.note_failure(then, why) };
        // A second request would reach the server as a second client.
        let is_invited = self.target.is_some() && matches!(route, Route::Listener(_));
        match then {
            Then::Retry if !is_invited && self.retries < RETRIES => {
                self.retries += 1;
                self.routes.push_front(route);
            }
            Then::ComeBack if is_invited => self.way_back = route.address().map(Route::Return),
            Then::AskAnew => self.way_back = route.address().map(Route::Listener),
            Then::ComeBack => self.back_off(route, now),
            Then::Redial if !is_invited => {
                self.redials = self.redials.saturating_add(1);
                self.rests_until = if self.redials > RETRIES { now + RETRY_PERIOD } else { now };
                self.routes.push_front(route);
            }
            _ => self.note_failure(then, format!("{route}: {why}")),
        }
    }

    /// Plans a route again after a growing pause. Otherwise a crowd that is too slow for its grace
    /// would keep pushing its own members out.
    fn back_off(&mut self, route: Route, now: Duration) {
        let pause =
            self.dismissals.checked_sub(1).map(|doublings| BACKOFF.0 * (1 << doublings.min(8)));
        self.rests_until = now + pause.unwrap_or_default().min(BACKOFF.1);
        self.dismissals += 1;
        self.routes.push_front(route);
    }

    /// Plans a route again while a shortage is young. The side that was dialled waits for that.
    fn outwait(&mut self, route: Option<Route>, why: String, now: Duration) {
        let (since, short) =
            (*self.short_since.get_or_insert(now), Then::Blame(ErrorKind::Resource));
        match route {
            Some(route) if now < since + PATIENCE => {
                self.rests_until = now + RETRY_PERIOD + (now - since) / 4;
                self.routes.push_front(route);
            }
            Some(route) => self.note_failure(short, format!("{route}: {why}")),
            None => {
                if self.routes.is_empty() {
                    self.rests_until = self.rests_until.max(since + 2 * PATIENCE);
                }
                self.note_failure(short, why);
            }
        }
    }

    fn note_failure(&mut self, then: Then, why: String) {
        if let Then::Blame(kind) | Then::Stop(kind) = then {
            self.cause.get_or_insert_with(|| (kind, why.clone()));
        }
        if let Then::Stop(_) = then {
            self.routes.clear();
        }
        // A peer can dial and hang up any number of times.
        if !self.failures.contains(&why) {
            self.failures.push(why);
        }
    }

    /// Plans the way back to a listener. False if there is none.
    pub fn come_back(&mut self, now: Duration) -> bool {
        let Some(route) = self.way_back.take() else { return false };
        if let Route::Listener(_) = route {
            *self = Self { dismissals: self.dismissals, ..Self::new(self.heard_at) };
        }
        self.back_off(route, now);
        true
    }

    /// Whether its next step may be up to the clock, rather than to one of its sockets.
    pub fn waits_for_time(&self, now: Duration) -> bool {
        now >= self.rests_until
            && (!self.routes.is_empty() || self.attempts.is_empty() || !self.rests_until.is_zero())
    }

    /// What the peer fails with when nothing is left to try.
    pub fn verdict(&mut self) -> (ErrorKind, String) {
        self.cause.take().unwrap_or_else(|| {
            (ErrorKind::Unreachable, format!("no lane reaches it: {}", self.failures.join("; ")))
        })
    }
}

/// Whether an errno means that a process or its host has run short, rather than that a way is barred.
pub fn is_shortage(errno: i32) -> bool {
    matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ETOOMANYREFS)
}
