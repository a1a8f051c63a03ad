//! The side of the meeting that listens: one thread serves all clients, and trusts none of them.

use std::io::{self, Read};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use ucr_transports::sys::descriptor;
use ucr_transports::sys::socket::{accept, is_same_user, listen_unix};

use super::cipher::{Cipher, Salt};
use super::registry::Registry;
use super::{
    HELLO_LEN, MAGIC, Participant, REFUSED, REGISTERED, VERSION, local_name, secret, send,
};
use crate::error::Result;
use crate::job::card::job_error;
use crate::job::deadline::Deadline;
use crate::job::launch::is_transient;

/// The most connections held at once. They also take no more than half of the process's descriptors.
const MAX_CONNECTIONS: usize = 512;
/// Those that have proved nothing get one in this many of these places on each route.
const UNPROVED_PART: usize = 4;
/// A connection that has not proved the token by then is closed when another needs its place.
const HELLO_TIME: Duration = Duration::from_millis(100);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub fn serve(me: &Participant<'_>, listener: Socket) -> Result<Vec<u8>> {
    let failed = |cause: io::Error| job_error(format!("cannot host at {}: {cause}", me.place));
    let mut salt = Salt::default();
    getrandom::fill(&mut salt).map_err(|cause| failed(io::Error::other(cause.to_string())))?;
    let mut keys = Keys { me, salt, by_route: [None, None] };
    let address = listener.local_addr().map_err(failed)?.as_socket();
    if !address.is_some_and(|address| address.ip().is_loopback()) {
        // The secret is read now, because clients may later hold every descriptor. A failure is
        // reported when a client needs it.
        let _ = keys.of(Route::Network);
    }
    let mut listeners = vec![(Route::Network, listener)];
    if me.token.is_none() {
        // If this socket cannot be made, clients on this machine prove the secret as the others do.
        listeners.extend(listen_unix(None, &local_name(&salt)).map(|it| (Route::Local, it)));
    }
    let greeting = [&MAGIC[..], &[VERSION], &me.place.name.to_le_bytes(), &salt].concat();
    let most =
        (descriptor::limit() / 2).clamp(UNPROVED_PART as u64, MAX_CONNECTIONS as u64) as usize;
    let mut sockets =
        Sockets { listeners, greeting, connections: Vec::new(), most, full: [false; 2] };
    let mut registry = Registry::new(me);
    loop {
        let mut ready = sockets.wait(registry.answer().is_some()).map_err(failed)?.into_iter();
        let readable =
            Vec::from_iter((0..sockets.listeners.len()).filter(|_| ready.next() == Some(true)));
        sockets
            .connections
            .retain_mut(|it| ready.next() != Some(true) || it.advance(&mut registry, &mut keys));
        for listener in readable {
            sockets.admit(listener, registry.answer().is_some()).map_err(failed)?;
        }
        if let Some(outcome) = registry.conclude() {
            return outcome.map(|()| registry.into_table());
        }
    }
}

/// How a connection came, which decides what it has to prove.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// By TCP. It proves the token, or else the user's secret.
    Network,
    /// By the unix socket, where the kernel says who it is.
    Local,
}

/// Each route's ciphers, made at first use so that a job on loopback needs no home directory.
struct Keys<'a> {
    me: &'a Participant<'a>,
    salt: Salt,
    by_route: [Option<RouteKeys>; 2],
}

struct RouteKeys {
    hello: Cipher,
    answer: Cipher,
    /// The answer as it travels, which is the same for all clients on the route.
    encrypted_answer: Option<Vec<u8>>,
}

impl Keys<'_> {
    fn of(&mut self, route: Route) -> io::Result<&mut RouteKeys> {
        let slot = &mut self.by_route[route as usize];
        if let Some(keys) = slot {
            return Ok(keys);
        }
        let secret = match (route, self.me.token) {
            (Route::Local, _) => String::new(),
            (Route::Network, Some(token)) => token.to_owned(),
            (Route::Network, None) => secret::load()?,
        };
        let (hello, answer) = Cipher::pair(&secret, self.me.place.name, &self.salt);
        Ok(slot.insert(RouteKeys { hello, answer, encrypted_answer: None }))
    }

    /// The text of a hello, or why its sender is turned away.
    fn decrypt(&mut self, route: Route, hello: &[u8]) -> Result<Vec<u8>, String> {
        let keys = self.of(route).map_err(|cause| {
            format!("without UCR_TOKEN this rank has no secret to check a caller by ({cause})")
        })?;
        keys.hello.decrypt(hello).ok_or_else(|| {
            "a caller was refused for another UCR_TOKEN, user or home directory".to_owned()
        })
    }
}

impl RouteKeys {
    fn encrypt_answer(&mut self, answer: &[u8]) -> &[u8] {
        self.encrypted_answer.get_or_insert_with(|| {
            let encrypted = self.answer.encrypt(answer);
            [&(encrypted.len() as u32).to_le_bytes()[..], &encrypted].concat()
        })
    }
}

struct Connection {
    socket: Socket,
    route: Route,
    state: State,
}

enum State {
    Unauthenticated {
        /// The end of its [`HELLO_TIME`].
        due: Deadline,
        hello: Vec<u8>,
    },
    /// `sent` bytes of the answer have gone out.
    Client { rank: usize, sent: usize },
}

impl Connection {
    /// When its hello is due, if that has not come.
    fn due(&self) -> Option<Deadline> {
        let State::Unauthenticated { due, .. } = self.state else { return None };
        Some(due)
    }

    fn is_silent(&self) -> bool {
        self.due().is_some_and(Deadline::has_passed)
    }

    /// Reads or writes what the socket is ready for. Returns whether to keep it.
    fn advance(&mut self, registry: &mut Registry<'_>, keys: &mut Keys<'_>) -> bool {
        match (&mut self.state, registry.answer()) {
            (State::Unauthenticated { hello, .. }, _) => {
                let wanted = (HELLO_LEN - hello.len()) as u64;
                let outcome = (&self.socket).take(wanted).read_to_end(hello);
                if hello.len() < HELLO_LEN {
                    return outcome.is_err_and(|error| is_transient(&error));
                }
                let decrypted = match self.route {
                    Route::Local if !is_same_user(&self.socket) => {
                        Err("another user's process was refused, for want of UCR_TOKEN".to_owned())
                    }
                    route => keys.decrypt(route, hello),
                };
                match decrypted.map(|hello| registry.register(&hello)) {
                    Ok(Some(rank)) => {
                        self.state = State::Client { rank, sent: 0 };
                        // If the client has gone, the next poll shows that.
                        let _ = send(&self.socket, &REGISTERED.to_le_bytes());
                        true
                    }
                    Ok(None) => false,
                    Err(reason) => {
                        registry.note_refusal(&reason);
                        let _ = send(&self.socket, &REFUSED.to_le_bytes());
                        false
                    }
                }
            }
            // A waiting client sends nothing, so a readable socket means that it has disconnected.
            (State::Client { rank, .. }, None) => {
                registry.note_departure(*rank);
                false
            }
            (State::Client { rank, sent }, Some(answer)) => {
                let Ok(keys) = keys.of(self.route) else { return false };
                let answer = keys.encrypt_answer(answer);
                match send(&self.socket, &answer[*sent..]) {
                    Ok(count) => *sent += count,
                    Err(error) => return is_transient(&error),
                }
                registry.note_delivery(*rank, *sent == answer.len());
                *sent < answer.len()
            }
        }
    }
}

/// The listeners and their connections, oldest first.
struct Sockets {
    listeners: Vec<(Route, Socket)>,
    greeting: Vec<u8>,
    connections: Vec<Connection>,
    most: usize,
    /// No connection could be closed to make room, so that route's listener is not polled for one turn.
    full: [bool; 2],
}

impl Sockets {
    /// Whether each listener, and then each connection, is ready.
    fn wait(&mut self, answering: bool) -> io::Result<Vec<bool>> {
        let full = std::mem::take(&mut self.full);
        let interest =
            |route| if full[route as usize] { PollFlags::empty() } else { PollFlags::IN };
        let mut sockets =
            Vec::from_iter(self.listeners.iter().map(|it| PollFd::new(&it.1, interest(it.0))));
        sockets.extend(self.connections.iter().map(|connection| {
            let writes = answering && matches!(connection.state, State::Client { .. });
            PollFd::new(&connection.socket, if writes { PollFlags::OUT } else { PollFlags::IN })
        }));
        match poll(&mut sockets, Some(&TICK)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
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
                if route == Route::Local || greet() {
                    let state = State::Unauthenticated {
                        due: Deadline::after(HELLO_TIME),
                        hello: Vec::new(),
                    };
                    self.connections.push(Connection { socket, route, state });
                }
            }
            Ok(None) => {}
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE) && self.connections.is_empty() =>
            {
                return Err(io::Error::other(format!("{error}; raise `ulimit -n`")));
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
