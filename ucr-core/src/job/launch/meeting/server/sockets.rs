//! The server's sockets, and who gets one when there are not enough.

use std::io;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use ucr_transports::sys::descriptor;
use ucr_transports::sys::socket::accept;

use super::connection::{Connection, Keys, Route};
use crate::error::restated;
use crate::job::launch::meeting::registry::Registry;
use crate::job::launch::meeting::send;
use crate::job::launch::{dial, is_transient};

/// The most connections held at once. They also take no more than half of the process's descriptors.
const MAX_CONNECTIONS: usize = 512;
/// Those that have proved nothing get one in this many of these places on each route.
const UNPROVED_PART: usize = 4;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The listeners and their connections, oldest first.
pub struct Sockets {
    listeners: Vec<(Route, Socket)>,
    greeting: Vec<u8>,
    connections: Vec<Connection>,
    most: usize,
    /// No connection could be closed to make room, so that route's listener is not polled for one turn.
    full: [bool; 2],
}

impl Sockets {
    pub fn new(listeners: Vec<(Route, Socket)>, greeting: Vec<u8>) -> Self {
        let most = (descriptor::limit() / 2).clamp(UNPROVED_PART as u64, MAX_CONNECTIONS as u64);
        Self { listeners, greeting, connections: Vec::new(), most: most as usize, full: [false; 2] }
    }

    /// Waits a moment, and serves whatever is ready.
    pub fn turn(&mut self, registry: &mut Registry<'_>, keys: &mut Keys<'_>) -> io::Result<()> {
        let mut ready = self.wait(registry.answer().is_some())?.into_iter();
        let called =
            Vec::from_iter((0..self.listeners.len()).filter(|_| ready.next() == Some(true)));
        self.advance(ready, registry, keys);
        called.into_iter().try_for_each(|at| self.admit(at, registry.answer().is_some()))
    }

    /// How many registered clients are connected.
    pub fn clients(&self) -> usize {
        self.connections.iter().filter_map(Connection::rank).count()
    }

    pub fn close_last_listener(&mut self) {
        self.listeners.pop();
    }

    /// Whether each listener, and then each connection, is ready.
    fn wait(&mut self, answering: bool) -> io::Result<Vec<bool>> {
        let full = std::mem::take(&mut self.full);
        let interest =
            |route| if full[route as usize] { PollFlags::empty() } else { PollFlags::IN };
        let mut sockets =
            Vec::from_iter(self.listeners.iter().map(|it| PollFd::new(&it.1, interest(it.0))));
        sockets.extend(self.connections.iter().map(|it| it.interest(answering)));
        match poll(&mut sockets, Some(&TICK)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
    }

    /// Serves the connections that are `ready`, and those that wait for an acknowledgement.
    fn advance(
        &mut self,
        mut ready: impl Iterator<Item = bool>,
        registry: &mut Registry<'_>,
        keys: &mut Keys<'_>,
    ) {
        let mut registered = Vec::new();
        self.connections.retain_mut(|it| {
            let (is_ready, was_unknown) = (ready.next() == Some(true), it.rank().is_none());
            let is_idle = !is_ready && !it.awaits_acknowledgement();
            let keep = is_idle || it.advance(registry, keys);
            registered.extend(it.rank().filter(|_| was_unknown));
            keep
        });
        // A client that comes again has lost its earlier connection, whose end would be taken for
        // its departure. After a failure, two processes of one rank both wait to be told.
        for rank in registered.into_iter().filter(|_| !registry.has_failed()) {
            let is_its = |it: &Connection| it.rank() == Some(rank);
            while self.connections.iter().filter(|it| is_its(it)).count() > 1 {
                let earliest = self.connections.iter().position(is_its).unwrap_or_default();
                self.connections.remove(earliest);
            }
        }
    }

    fn admit(&mut self, listener: usize, answering: bool) -> io::Result<()> {
        let route = self.listeners[listener].0;
        let unproved = self.connections.iter().filter(|it| it.route == route && it.due().is_some());
        let has_room = if unproved.count() >= self.most / UNPROVED_PART {
            self.close_first(route, |it| it.route == route && it.is_silent())
        } else {
            self.connections.len() < self.most || self.make_room(route, answering)
        };
        if !has_room {
            return Ok(());
        }
        match accept(&self.listeners[listener].1) {
            Ok(Some((socket, _))) => {
                // A local connection has had the greeting by TCP.
                let greet = || send(&socket, &self.greeting).ok() == Some(self.greeting.len());
                if route == Route::Network {
                    dial::keep_alive(&socket);
                }
                if route == Route::Local || greet() {
                    self.connections.push(Connection::new(socket, route));
                }
            }
            Ok(None) => {}
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE) && self.connections.is_empty() =>
            {
                let text = format!("{error}; raise `ulimit -n`");
                return Err(restated(error, text));
            }
            Err(error) if is_transient(&error) => {}
            Err(_) => _ = self.make_room(route, answering),
        }
        Ok(())
    }

    /// Closes a silent connection, or else that of a client which only waits and will come again.
    fn make_room(&mut self, route: Route, answering: bool) -> bool {
        self.close_first(route, Connection::is_silent)
            || !answering && self.close_first(route, |it| it.due().is_none())
    }

    /// Closes the oldest connection that is `spare`, for a caller on `route`. False if there is none.
    fn close_first(&mut self, route: Route, spare: impl Fn(&Connection) -> bool) -> bool {
        let closed = self.connections.iter().position(spare).map(|at| self.connections.remove(at));
        self.full[route as usize] = closed.is_none();
        closed.is_some()
    }
}
