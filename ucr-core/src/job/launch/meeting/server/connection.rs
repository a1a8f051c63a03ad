//! One caller of the server, from its hello to its answer.

use std::io::{self, Read};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use socket2::Socket;
use ucr_transports::sys::socket::{is_acknowledged, is_same_user};

use crate::job::deadline::Deadline;
use crate::job::launch::is_transient;
use crate::job::launch::meeting::cipher::{Cipher, Salt};
use crate::job::launch::meeting::registry::Registry;
use crate::job::launch::meeting::{HELLO_LEN, Participant, REFUSED, REGISTERED, secret, send};

/// A connection that has not proved the token by then is closed when another needs its place.
const HELLO_TIME: Duration = Duration::from_millis(100);

/// How a connection came, which decides what it has to prove.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// By TCP. It proves the token, or else the user's secret.
    Network,
    /// By the unix socket, where the kernel says who it is.
    Local,
}

/// Each route's ciphers, made at first use so that a job on loopback needs no home directory.
pub struct Keys<'a> {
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

impl<'a> Keys<'a> {
    pub fn new(me: &'a Participant<'a>, salt: Salt) -> Self {
        Self { me, salt, by_route: [None, None] }
    }

    /// Makes the route's keys now if it can. A failure is reported when a client needs them.
    pub fn prepare(&mut self, route: Route) {
        _ = self.of(route);
    }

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

pub struct Connection {
    socket: Socket,
    pub route: Route,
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
    /// The kernel has the whole answer, which is lost if a firewall has forgotten the connection.
    Answered { rank: usize },
}

impl Connection {
    pub fn new(socket: Socket, route: Route) -> Self {
        let state = State::Unauthenticated { due: Deadline::after(HELLO_TIME), hello: Vec::new() };
        Self { socket, route, state }
    }

    /// What to poll the socket for, while the server is `answering` or before.
    pub fn interest(&self, answering: bool) -> PollFd<'_> {
        let writes = answering && matches!(self.state, State::Client { .. });
        PollFd::new(&self.socket, if writes { PollFlags::OUT } else { PollFlags::IN })
    }

    /// Whether it waits for the peer's acknowledgement, which `poll` does not show.
    pub fn awaits_acknowledgement(&self) -> bool {
        matches!(self.state, State::Answered { .. })
    }

    /// When its hello is due, if that has not come.
    pub fn due(&self) -> Option<Deadline> {
        let State::Unauthenticated { due, .. } = self.state else { return None };
        Some(due)
    }

    pub fn rank(&self) -> Option<usize> {
        match self.state {
            State::Unauthenticated { .. } => None,
            State::Client { rank, .. } | State::Answered { rank } => Some(rank),
        }
    }

    pub fn is_silent(&self) -> bool {
        self.due().is_some_and(Deadline::has_passed)
    }

    /// Reads or writes what the socket is ready for. Returns whether to keep it.
    pub fn advance(&mut self, registry: &mut Registry<'_>, keys: &mut Keys<'_>) -> bool {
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
                        registry.note_obstacle(&reason);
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
                let is_out = *sent == answer.len();
                registry.note_delivery(*rank, is_out && self.route == Route::Local);
                if is_out {
                    self.state = State::Answered { rank: *rank };
                }
                !is_out || self.route == Route::Network
            }
            (State::Answered { rank }, _) => {
                // A client closes when it has read. One that is stopped has its kernel acknowledge.
                let has_arrived = match (&self.socket).read(&mut [0]) {
                    Ok(_) => true,
                    Err(error) if is_transient(&error) => is_acknowledged(&self.socket),
                    Err(_) => return false,
                };
                if has_arrived {
                    registry.note_delivery(*rank, true);
                }
                !has_arrived
            }
        }
    }
}
