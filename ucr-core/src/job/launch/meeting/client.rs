//! The side of the meeting that connects.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;
use ucr_transports::sys::socket::{dial_unix, is_out_of_descriptors, is_same_user};

use super::cipher::{self, Cipher, Salt};
use super::dialer::{Dialer, Greeted};
use super::{
    CARDS, GREETING_LEN, MAGIC, Participant, Place, REFUSED, REGISTERED, TIMED_OUT, VERSION,
    hung_up, local_name, secret, send, silent,
};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, job_error};
use crate::job::deadline::Deadline;
use crate::job::launch::{dial, is_transient};

/// After one address of a name has turned this rank away, the others get this long. The first may
/// be stale, and belong to another job by now.
const SECOND_OPINION_TIME: Duration = Duration::from_secs(3);
/// How long after the deadline the server may take to say who is missing.
const ANSWER_GRACE: Duration = Duration::from_secs(5);
/// A client that was registered so recently has only been sent away by a crowded server.
const QUEUE_TIME: Duration = Duration::from_secs(1);
/// Room in an answer for the text of an error, which may hold a path.
const MAX_TEXT: usize = 8192;

/// Connects again and again, until the server answers or the deadline passes.
pub fn join(me: &Participant<'_>) -> Result<Vec<u8>> {
    let (mut dialer, mut client) = (Dialer::new(me.place), Client::new(me));
    let mut rejection: Option<(Error, Deadline)> = None;
    loop {
        if let Some(greeted) = dialer.turn().map_err(cannot_dial)? {
            let address = greeted.address;
            match client.meet(greeted, || dialer.hang_up()) {
                Ok(Err(error)) if !client.is_registered() && dialer.exclude(address.ip()) => {
                    rejection =
                        Some((error, me.deadline.min(Deadline::after(SECOND_OPINION_TIME))));
                }
                Ok(answer) => return answer,
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(cannot_dial(error));
                }
                Err(error) => dialer.note_failure(address, error),
            }
        }
        let is_final = |(_, at): &mut (Error, Deadline)| at.has_passed() && !client.is_registered();
        if let Some((error, _)) = rejection.take_if(is_final) {
            return Err(error);
        }
        let grace = if client.has_reached_server() { ANSWER_GRACE } else { Duration::ZERO };
        if (me.deadline + grace).has_passed() {
            let (trouble, remedy) = dialer.trouble();
            let text = format!(
                "timed out waiting to join: {trouble}. {remedy}, or raise UCR_JOIN_TIMEOUT"
            );
            return Err(Error::new(ErrorKind::TimedOut, text).with_errno(dialer.errno()));
        }
        let is_queued = !client.in_queue_until.has_passed();
        me.notice.give_if_due(|| if is_queued { client.awaited() } else { dialer.trouble().0 });
    }
}

fn cannot_dial(cause: io::Error) -> Error {
    let remedy = if is_out_of_descriptors(&cause) { "; raise `ulimit -n`" } else { "" };
    job_error(format!("cannot join: {cause}{remedy}")).caused_by(cause)
}

/// What a client has learnt from its attempts so far.
pub struct Client<'a> {
    me: &'a Participant<'a>,
    has_reached_server: bool,
    /// The salt of the meeting at which this rank is registered.
    registered_at: Option<Salt>,
    /// The end of [`QUEUE_TIME`] after that.
    in_queue_until: Deadline,
    /// The server's namespaces keep it from telling which user this process is.
    is_unknown_to_server: bool,
}

impl<'a> Client<'a> {
    pub fn new(me: &'a Participant<'a>) -> Self {
        Self {
            me,
            has_reached_server: false,
            registered_at: None,
            in_queue_until: Deadline::after(Duration::ZERO),
            is_unknown_to_server: false,
        }
    }

    pub fn has_reached_server(&self) -> bool {
        self.has_reached_server
    }

    pub fn is_registered(&self) -> bool {
        self.registered_at.is_some()
    }

    /// Calls one address, and goes on as [`Self::meet`] does.
    pub fn try_join(
        &mut self,
        address: SocketAddr,
        greeting_time: Duration,
    ) -> io::Result<Result<Vec<u8>>> {
        let socket = dial::connect(address)?;
        let greeting = read(&socket, GREETING_LEN, Deadline::after(greeting_time), || ())?;
        self.meet(Greeted { socket, address, greeting }, || ())
    }

    /// One attempt to join, which calls `on_server` if the greeting is this job's. After the outer
    /// error the caller may try again; the inner result is final.
    fn meet(&mut self, greeted: Greeted, on_server: impl FnOnce()) -> io::Result<Result<Vec<u8>>> {
        let (me, Greeted { socket: network, address, greeting }) = (self.me, greeted);
        let salt = match self.check_greeting(&greeting, address)? {
            Ok(salt) => salt,
            Err(error) => return Ok(Err(error)),
        };
        on_server();
        network.set_nonblocking(false)?;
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
            REGISTERED => {
                (self.registered_at, self.in_queue_until) =
                    (Some(salt), Deadline::after(QUEUE_TIME))
            }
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
        let error = job_error(match (self.me.token, &no_secret) {
            (Some(_), _) => format!("wrong token: {refused}; {remedy}"),
            (None, Some(cause)) => format!("{refused}, which has no secret ({cause}); {remedy}"),
            (None, None) => format!(
                "{refused}: it is another user's, has a token, or does not see the same \
                 ~/.ucr-secret; {remedy}"
            ),
        });
        no_secret.into_iter().fold(error, Error::caused_by)
    }

    /// Reads from the server, which answers when the last rank has come.
    fn read(&self, socket: &Socket, len: usize) -> io::Result<Vec<u8>> {
        let meanwhile = || self.me.notice.give_if_due(|| self.awaited());
        read(socket, len, self.me.deadline + ANSWER_GRACE, meanwhile)
    }

    fn awaited(&self) -> String {
        let Place { server, host, .. } = self.me.place;
        format!("it has reached {server} on {host}, whose log names the missing ranks")
    }

    fn read_word(&self, socket: &Socket) -> io::Result<u32> {
        let word = self.read(socket, size_of::<u32>())?;
        Ok(u32::from_le_bytes(word.try_into().map_err(|_| not_a_job())?))
    }

    fn read_answer(&self, socket: &Socket, cipher: &Cipher) -> io::Result<Result<Vec<u8>>> {
        let (len, table_len) =
            (self.read_word(socket)? as usize, self.me.membership.size * CARD_LEN);
        if len > cipher::OVERHEAD + MAX_TEXT + table_len {
            return Err(not_a_job());
        }
        let encrypted = self.read(socket, len)?;
        let answer = cipher.decrypt(&encrypted).ok_or_else(not_a_job)?;
        let (&kind, body) = answer.split_first().ok_or_else(not_a_job)?;
        Ok(match kind {
            CARDS if body.len() == table_len => Ok(body.to_vec()),
            CARDS => return Err(not_a_job()),
            _ => {
                let (&rank, text) = body.split_first_chunk().ok_or_else(not_a_job)?;
                let kind = if kind == TIMED_OUT { ErrorKind::TimedOut } else { ErrorKind::Job };
                let rank = usize::try_from(i32::from_le_bytes(rank));
                let error = Error::new(kind, String::from_utf8_lossy(text));
                Err(rank.into_iter().fold(error, Error::with_rank))
            }
        })
    }
}

fn not_a_job() -> io::Error {
    io::Error::other("something else listens there")
}

/// Like `read_exact`, with one deadline for the whole, which neither signals nor a trickle extend.
fn read(
    mut socket: &Socket,
    len: usize,
    deadline: Deadline,
    meanwhile: impl Fn(),
) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        socket.set_read_timeout(Some(deadline.next_wait()))?;
        match socket.read(&mut bytes[filled..]) {
            Ok(0) => return Err(hung_up()),
            Ok(count) => filled += count,
            Err(_) if deadline.has_passed() => return Err(silent()),
            Err(error) if is_transient(&error) => meanwhile(),
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
