//! The side of the meeting that listens: one thread serves all guests, and trusts none of them.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use ucr_transports::sys::socket::{accept, is_same_user, listen_unix};

use super::cipher::{Cipher, Salt};
use super::roll::Roll;
use super::{HELLO_LEN, MAGIC, Member, NOTED, REFUSED, VERSION, local_name, secret, send};
use crate::error::Result;
use crate::job::card::job_error;
use crate::job::launch::is_transient;

/// The most connections held at once.
const MAX_VISITORS: usize = 512;
/// A connection that has not proved the token by then gives way when room is short.
const HELLO_TIME: Duration = Duration::from_millis(100);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub fn serve(me: &Member<'_>, listener: Socket) -> Result<Vec<u8>> {
    let failed = |cause: io::Error| job_error(format!("cannot host at {}: {cause}", me.place));
    let mut salt = Salt::default();
    getrandom::fill(&mut salt).map_err(|cause| failed(io::Error::other(cause.to_string())))?;
    let mut keys = Keys { me, salt, by_route: [None, None] };
    let address = listener.local_addr().map_err(failed)?.as_socket();
    if !address.is_some_and(|address| address.ip().is_loopback()) {
        // Guests may later hold every descriptor. A failure shows when one needs the secret.
        let _ = keys.of(Route::Network);
    }
    let mut listeners = vec![(Route::Network, listener)];
    if me.token.is_none() {
        // Without it, guests on this machine prove the secret as the others do.
        listeners.extend(listen_unix(None, &local_name(&salt)).map(|it| (Route::Local, it)));
    }
    let greeting = [&MAGIC[..], &[VERSION], &me.place.name.to_le_bytes(), &salt].concat();
    let mut door = Door { listeners, greeting, visitors: Vec::new(), full: false };
    let mut roll = Roll::new(me);
    loop {
        let mut ready = door.wait(roll.answer().is_some()).map_err(failed)?.into_iter();
        let knocked =
            Vec::from_iter((0..door.listeners.len()).filter(|_| ready.next() == Some(true)));
        door.visitors
            .retain_mut(|it| ready.next() != Some(true) || it.advance(&mut roll, &mut keys));
        for listener in knocked {
            door.admit(listener, roll.answer().is_some()).map_err(failed)?;
        }
        if let Some(outcome) = roll.conclude() {
            return outcome.map(|()| roll.into_table());
        }
    }
}

/// How a visitor came, which decides what it has to prove.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// By TCP. It proves the token, or else the user's secret.
    Network,
    /// By the unix socket, where the kernel says who it is.
    Local,
}

/// Each route's ciphers, made at first use so that a job on loopback needs no home directory.
struct Keys<'a> {
    me: &'a Member<'a>,
    salt: Salt,
    by_route: [Option<RouteKeys>; 2],
}

struct RouteKeys {
    hello: Cipher,
    answer: Cipher,
    /// The answer as it travels, which is the same for all guests on the route.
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

struct Visitor {
    socket: Socket,
    route: Route,
    state: State,
}

enum State {
    Stranger {
        since: Instant,
        hello: Vec<u8>,
    },
    /// `sent` bytes of the answer have gone out.
    Guest {
        rank: usize,
        sent: usize,
    },
}

impl Visitor {
    /// Reads or writes what the socket is ready for. Returns whether to keep it.
    fn advance(&mut self, roll: &mut Roll<'_>, keys: &mut Keys<'_>) -> bool {
        match (&mut self.state, roll.answer()) {
            (State::Stranger { hello, .. }, _) => {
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
                match decrypted.map(|hello| roll.note(&hello)) {
                    Ok(Some(rank)) => {
                        self.state = State::Guest { rank, sent: 0 };
                        // If the guest has gone, the next turn shows it.
                        let _ = send(&self.socket, &NOTED.to_le_bytes());
                        true
                    }
                    Ok(None) => false,
                    Err(reason) => {
                        roll.note_refusal(&reason);
                        let _ = send(&self.socket, &REFUSED.to_le_bytes());
                        false
                    }
                }
            }
            // A waiting guest says nothing, so it has gone.
            (State::Guest { rank, .. }, None) => {
                roll.note_departure(*rank);
                false
            }
            (State::Guest { rank, sent }, Some(answer)) => {
                let Ok(keys) = keys.of(self.route) else { return false };
                let answer = keys.encrypt_answer(answer);
                match send(&self.socket, &answer[*sent..]) {
                    Ok(count) => *sent += count,
                    Err(error) => return is_transient(&error),
                }
                roll.note_delivery(*rank, *sent == answer.len());
                *sent < answer.len()
            }
        }
    }
}

/// The listeners and their connections, oldest first.
struct Door {
    listeners: Vec<(Route, Socket)>,
    greeting: Vec<u8>,
    visitors: Vec<Visitor>,
    /// Nobody could be sent away to make room, so the listeners rest for a turn.
    full: bool,
}

impl Door {
    /// Whether each listener, and then each visitor, is ready.
    fn wait(&mut self, answering: bool) -> io::Result<Vec<bool>> {
        let knock = if std::mem::take(&mut self.full) { PollFlags::empty() } else { PollFlags::IN };
        let mut sockets = Vec::from_iter(self.listeners.iter().map(|it| PollFd::new(&it.1, knock)));
        sockets.extend(self.visitors.iter().map(|visitor| {
            let writes = answering && matches!(visitor.state, State::Guest { .. });
            PollFd::new(&visitor.socket, if writes { PollFlags::OUT } else { PollFlags::IN })
        }));
        match poll(&mut sockets, Some(&TICK)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
    }

    fn admit(&mut self, listener: usize, answering: bool) -> io::Result<()> {
        if self.visitors.len() >= MAX_VISITORS {
            self.make_room(answering);
            return Ok(());
        }
        let (route, listener) = &self.listeners[listener];
        match accept(listener) {
            Ok(Some((socket, _))) => {
                // A local visitor has had the greeting by TCP.
                let greet = || send(&socket, &self.greeting).ok() == Some(self.greeting.len());
                if *route == Route::Local || greet() {
                    let state = State::Stranger { since: Instant::now(), hello: Vec::new() };
                    self.visitors.push(Visitor { socket, route: *route, state });
                }
            }
            Ok(None) => {}
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE) && self.visitors.is_empty() =>
            {
                return Err(io::Error::other(format!("{error}; raise `ulimit -n`")));
            }
            Err(error) if is_transient(&error) => {}
            Err(_) => self.make_room(answering),
        }
        Ok(())
    }

    fn make_room(&mut self, answering: bool) {
        let states = || self.visitors.iter().map(|visitor| &visitor.state);
        let silent = |state: &State| matches!(state, State::Stranger { since, .. } if since.elapsed() >= HELLO_TIME);
        let waiting = |state: &State| !answering && matches!(state, State::Guest { .. });
        match states().position(silent).or_else(|| states().position(waiting)) {
            Some(index) => drop(self.visitors.remove(index)),
            None => self.full = true,
        }
    }
}
