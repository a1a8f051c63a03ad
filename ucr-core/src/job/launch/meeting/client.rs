//! The side of the meeting that connects.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};
use ucr_transports::sys::descriptor::lift;
use ucr_transports::sys::socket::{dial_unix, is_out_of_descriptors, is_same_user};

use super::cipher::{self, Cipher, Salt};
use super::{
    CARDS, GREETING_LEN, LONGEST_PAUSE, MAGIC, Participant, REFUSED, REGISTERED, TIMED_OUT,
    VERSION, local_name, secret, send,
};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, job_error};
use crate::job::deadline::Deadline;
use crate::job::launch::is_transient;

/// How long one address and port may take to greet before the next is tried, at first.
const GREETING_TIME: Duration = Duration::from_secs(3);
/// How long after the deadline the server may take to say who is missing.
const ANSWER_GRACE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// Room in an answer for the text of an error, which may hold a path.
const MAX_TEXT: usize = 8192;

/// Connects again and again, until the server answers or the deadline passes.
pub fn join(me: &Participant<'_>) -> Result<Vec<u8>> {
    let addresses = me.place.resolve(me.deadline)?;
    let mut client = Client::new(me, GREETING_TIME);
    let mut pause = FIRST_PAUSE;
    let mut cause = io::Error::from(io::ErrorKind::ConnectionRefused);
    let (mut patience, mut was_kept_waiting) = (GREETING_TIME, false);
    loop {
        // A client that gives up loses its place in the server's queue, which strangers may have
        // made long. So it waits longer each time.
        if std::mem::take(&mut was_kept_waiting) {
            patience = patience.saturating_mul(2);
        }
        for &port in &me.place.ports {
            for mut address in addresses.iter().copied() {
                address.set_port(port);
                client.greeting_time = patience.min(me.deadline.left() / 2).max(GREETING_TIME);
                match client.try_join(address) {
                    Ok(answer) => return answer,
                    Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE)) => {
                        return Err(job_error(format!("cannot join: {error}; raise `ulimit -n`")));
                    }
                    // Most ports are closed, so a refusal must not replace a more telling error.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                    Err(error) => {
                        was_kept_waiting |= error.kind() == io::ErrorKind::TimedOut;
                        cause = error;
                    }
                }
            }
        }
        let grace = if client.has_reached_server() { ANSWER_GRACE } else { Duration::ZERO };
        if (me.deadline + grace).has_passed() {
            let text = format!(
                "timed out waiting to join: rank 0 did not answer at {} ({cause}). Check that it \
                 started there, that no firewall is in the way and that no other process joined \
                 as rank {}, or raise UCR_JOIN_TIMEOUT",
                me.place, me.membership.rank
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + pause / 4);
    }
}

/// What a client has learnt from its attempts so far.
pub struct Client<'a> {
    me: &'a Participant<'a>,
    greeting_time: Duration,
    has_reached_server: bool,
    /// The salt of the meeting at which this rank is registered.
    registered_at: Option<Salt>,
    /// The server's namespaces keep it from telling which user this process is.
    is_unknown_to_server: bool,
}

impl<'a> Client<'a> {
    pub fn new(me: &'a Participant<'a>, greeting_time: Duration) -> Self {
        Self {
            me,
            greeting_time,
            has_reached_server: false,
            registered_at: None,
            is_unknown_to_server: false,
        }
    }

    pub fn has_reached_server(&self) -> bool {
        self.has_reached_server
    }

    /// One attempt to join. After the outer error the caller may try again; the inner result is final.
    pub fn try_join(&mut self, address: SocketAddr) -> io::Result<Result<Vec<u8>>> {
        let me = self.me;
        let network = connect(address)?;
        let greeting = read(&network, GREETING_LEN, Deadline::after(self.greeting_time))?;
        let salt = match self.check_greeting(&greeting, address)? {
            Ok(salt) => salt,
            Err(error) => return Ok(Err(error)),
        };
        let local = self.dial_own_user(&salt)?;
        let is_local = local.is_some();
        let socket = local.unwrap_or(network);
        let secret = match me.token {
            Some(token) => Ok(token.to_owned()),
            None if is_local => Ok(String::new()),
            None => secret::load(),
        };
        // A rank without a secret sends a hello under a random one, so that the server can say why
        // it is missing.
        let key = secret.as_ref().map_or_else(|_| secret::random(), |it| Ok(it.clone()))?;
        let (hello, answer) = Cipher::pair(&key, me.place.name, &salt);
        let timeout = u64::try_from(me.deadline.left().as_millis()).unwrap_or(u64::MAX);
        let hello = hello.encrypt(&[&timeout.to_le_bytes()[..], me.card].concat());
        // An empty socket has room for the whole of so short a message.
        if send(&socket, &hello)? < hello.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        match self.read_word(&socket)? {
            REGISTERED => self.registered_at = Some(salt),
            REFUSED if is_local => {
                self.is_unknown_to_server = true;
                return Err(io::Error::other("it cannot tell this rank's user"));
            }
            REFUSED => return Ok(Err(self.refusal(address, secret.err()))),
            _ => return Err(not_a_job()),
        }
        self.read_answer(&socket, &answer)
    }

    fn check_greeting(&mut self, greeting: &[u8], from: SocketAddr) -> io::Result<Result<Salt>> {
        let (&version, rest) =
            greeting.strip_prefix(MAGIC).and_then(<[u8]>::split_first).ok_or_else(not_a_job)?;
        let salt = rest.strip_prefix(&self.me.place.name.to_le_bytes()).ok_or_else(|| {
            io::Error::other("a job of another launch listens there; give each job its own port")
        })?;
        if version != VERSION {
            return Ok(Err(job_error(format!(
                "the rank at {from} joins by version {version} of the protocol, and this one by \
                 version {VERSION}; build all ranks with one release of ucr"
            ))));
        }
        let salt = Salt::try_from(salt).map_err(io::Error::other)?;
        if self.registered_at.is_some_and(|earlier| earlier != salt) {
            return Ok(Err(job_error(format!(
                "the rank that listened at {from} ended while rank {} waited for the others, and \
                 the one there now may be another job's; start all ranks again",
                self.me.membership.rank
            ))));
        }
        self.has_reached_server = true;
        Ok(Ok(salt))
    }

    /// The server's unix socket, if it is in reach and the kernel says that this user holds it.
    fn dial_own_user(&self, salt: &Salt) -> io::Result<Option<Socket>> {
        if self.me.token.is_some() || self.is_unknown_to_server {
            return Ok(None);
        }
        match dial_unix(None, &local_name(salt)) {
            Ok(socket) if is_same_user(&socket) => {
                socket.set_nonblocking(false).map(|()| Some(socket))
            }
            Err(error) if is_transient(&error) || is_out_of_descriptors(&error) => Err(error),
            _ => Ok(None),
        }
    }

    fn refusal(&self, address: SocketAddr, no_secret: Option<io::Error>) -> Error {
        let refused = format!("the job at {address} refused rank {}", self.me.membership.rank);
        let remedy = "give every rank the same UCR_TOKEN";
        job_error(match (self.me.token, no_secret) {
            (Some(_), _) => format!("wrong token: {refused}; {remedy}"),
            (None, Some(cause)) => format!("{refused}, which has no secret ({cause}); {remedy}"),
            (None, None) => format!(
                "{refused}: it is another user's, has a token, or does not see the same \
                 ~/.ucr-secret; {remedy}"
            ),
        })
    }

    fn read_word(&self, socket: &Socket) -> io::Result<u32> {
        let word = read(socket, size_of::<u32>(), self.me.deadline + ANSWER_GRACE)?;
        Ok(u32::from_le_bytes(word.try_into().map_err(|_| not_a_job())?))
    }

    fn read_answer(&self, socket: &Socket, cipher: &Cipher) -> io::Result<Result<Vec<u8>>> {
        let (len, table_len) =
            (self.read_word(socket)? as usize, self.me.membership.size * CARD_LEN);
        if len > cipher::OVERHEAD + MAX_TEXT + table_len {
            return Err(not_a_job());
        }
        let encrypted = read(socket, len, self.me.deadline + ANSWER_GRACE)?;
        let answer = cipher.decrypt(&encrypted).ok_or_else(not_a_job)?;
        let (&kind, body) = answer.split_first().ok_or_else(not_a_job)?;
        Ok(match kind {
            CARDS if body.len() == table_len => Ok(body.to_vec()),
            CARDS => return Err(not_a_job()),
            TIMED_OUT => Err(Error::new(ErrorKind::TimedOut, String::from_utf8_lossy(body))),
            _ => Err(job_error(String::from_utf8_lossy(body))),
        })
    }
}

fn not_a_job() -> io::Error {
    io::Error::other("something else listens there")
}

fn connect(address: SocketAddr) -> io::Result<Socket> {
    let socket =
        lift(Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?)?;
    // While nobody listens, the kernel may pick the server's port as this end's, and connect the
    // socket to itself. That must not keep the server from binding it.
    socket.set_reuse_address(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => await_connection(&socket)?,
        outcome => outcome?,
    }
    socket.set_nonblocking(false)?;
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket)
}

fn await_connection(socket: &Socket) -> io::Result<()> {
    let deadline = Deadline::after(GREETING_TIME);
    while !deadline.has_passed() {
        let wait = Timespec::try_from(deadline.next_wait()).map_err(io::Error::other)?;
        if poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&wait)) == Ok(1) {
            return socket.take_error()?.map_or(Ok(()), Err);
        }
    }
    Err(io::Error::other("connection timed out"))
}

/// Like `read_exact`, with one deadline for the whole, which neither signals nor a trickle extend.
fn read(mut socket: &Socket, len: usize, deadline: Deadline) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        socket.set_read_timeout(Some(deadline.next_wait()))?;
        match socket.read(&mut bytes[filled..]) {
            Ok(0) => return Err(io::Error::other("it hung up")),
            Ok(count) => filled += count,
            Err(_) if deadline.has_passed() => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "it is silent"));
            }
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
