//! The exchange for launchers that have none: one rank is a TCP server, and the rest are clients.
//!
//! 1. The server greets: [`MAGIC`], [`VERSION`], the job's public name, and a salt.
//! 2. The client sends an encrypted hello: how many milliseconds it will wait, and its card.
//! 3. The server replies at once with [`REGISTERED`], or with [`REFUSED`] if it cannot decrypt it.
//! 4. When all have come, the server sends a length and an encrypted answer: the cards or an error.
//!
//! The keys derive from the token, or else from the user's [`secret`]. A server without a token
//! also listens on a unix socket that is named after the salt. A client that finds its own user
//! there goes on from step 2 on that socket, where the kernel's credentials replace the secret.
//!
//! A client whose connection ends connects again: a firewall may have forgotten it, and a server
//! that is short of descriptors disconnects registered clients.
//! Callers that have proved nothing get a small share of them, and wait their turn in the kernel.

mod cipher;
mod client;
mod dialer;
mod place;
mod port;
mod registry;
mod secret;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

use socket2::Socket;

pub use self::place::Place;
use super::notice::Notice;
use crate::error::Result;
use crate::job::card::{CARD_LEN, CardBytes, Membership};
use crate::job::deadline::Deadline;

const MAGIC: &[u8; 7] = b"ucr-job";
const VERSION: u8 = 4;
/// The greeting has one layout in every version, so that a client can name the server's version.
const GREETING_LEN: usize = MAGIC.len() + 1 + size_of::<u64>() + size_of::<cipher::Salt>();
const HELLO_LEN: usize = cipher::OVERHEAD + size_of::<u64>() + CARD_LEN;

// The replies to a hello.
const REFUSED: u32 = 0;
const REGISTERED: u32 = 1;

// The first byte of an answer.
const CARDS: u8 = 0;
const TIMED_OUT: u8 = 1;
const FAILED: u8 = 2;

/// The longest that a client waits between attempts to connect.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Where two jobs may share a name, the server waits this long after the last rank has come. Any
/// other process that is waiting to join connects meanwhile, and is reported as a duplicate.
const SETTLE_TIME: Duration = LONGEST_PAUSE.saturating_mul(2);

/// This process's part in the meeting.
pub struct Participant<'a> {
    pub place: &'a Place,
    pub token: Option<&'a str>,
    pub membership: Membership,
    pub card: &'a CardBytes,
    pub deadline: Deadline,
    pub notice: Notice<'a>,
}

pub fn gather(me: &Participant<'_>) -> Result<Vec<u8>> {
    if me.membership == Membership::ALONE {
        return Ok(me.card.to_vec());
    }
    if !me.place.listens {
        return client::join(me);
    }
    match port::claim(me)? {
        port::Claim::Listener(listener) => server::serve(me, listener),
        port::Claim::Cards(cards) => Ok(cards),
    }
}

/// The server's abstract unix socket. Nobody can take the name first, because the salt is random.
fn local_name(salt: &cipher::Salt) -> String {
    format!("ucr-job-{}", hex::encode(salt))
}

/// Writes without SIGPIPE, by which a peer that disconnects could otherwise kill the process.
fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

fn hung_up() -> io::Error {
    io::Error::other("it hung up")
}

fn silent() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it is silent")
}
