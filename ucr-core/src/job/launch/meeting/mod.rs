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
//! A server that is short of descriptors disconnects registered clients, and they connect again.
//! Callers that have proved nothing get a small share of them, and wait their turn in the kernel.

mod cipher;
mod client;
mod port;
mod registry;
mod secret;
mod server;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use siphasher::sip::SipHasher24;
use socket2::Socket;

use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, CardBytes, Membership, job_error};
use crate::job::deadline::Deadline;

const MAGIC: &[u8; 7] = b"ucr-job";
const VERSION: u8 = 3;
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

/// Derived ports lie below Linux's ephemeral range, Kubernetes' node ports and torch's defaults.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;
/// How long a name may take to appear in DNS, as a starting pod's does.
const RESOLVE_TIME: Duration = Duration::from_secs(10);
/// The longest that a client waits between attempts to connect.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Where two jobs may share a name, the server waits this long after the last rank has come. Any
/// other process that is waiting to join connects meanwhile, and is reported as a duplicate.
const SETTLE_TIME: Duration = LONGEST_PAUSE.saturating_mul(2);

/// Where the ranks meet.
#[derive(Debug, PartialEq)]
pub struct Place {
    host: String,
    /// The server takes the first that is free, and the clients try them all.
    ports: Vec<u16>,
    /// Tells jobs apart that try the same port.
    name: u64,
    /// Whether the name holds a launcher's id, so that no other job has it.
    is_unique: bool,
    /// Whether this process is the server.
    listens: bool,
    /// Whether other machines must get in, even if this one calls its own name loopback.
    spans_machines: bool,
}

impl Place {
    /// From `UCR_ROOT`.
    pub fn given(root: &str, listens: bool) -> Result<Self> {
        let split = root.rsplit_once(':').and_then(|(host, port)| {
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            Some((host.trim().trim_matches(['[', ']']).to_owned(), port))
        });
        let (host, port) = split.filter(|(host, _)| !host.is_empty()).ok_or_else(|| {
            let text = format!("UCR_ROOT={root:?} is not host:port, with a port from 1 to 65535");
            Error::new(ErrorKind::Config, text)
        })?;
        Ok(Self {
            host,
            ports: vec![port],
            name: 0,
            is_unique: false,
            listens,
            spans_machines: false,
        })
    }

    /// From a name that all ranks of a job know. Without a `host` they all run on this machine.
    pub fn derived(name: &str, host: Option<String>, listens: bool) -> Self {
        let name = SipHasher24::new().hash(name.as_bytes());
        let named = |host: &String| {
            host.parse::<IpAddr>().is_err() && !host.eq_ignore_ascii_case("localhost")
        };
        let spans_machines = host.as_ref().is_some_and(named);
        let host = host.unwrap_or_else(|| Ipv4Addr::LOCALHOST.to_string());
        let span = DERIVED_PORTS.end - DERIVED_PORTS.start;
        let port = |index: u32| (DERIVED_PORTS.start + name.rotate_left(16 * index) % span) as u16;
        let ports = (0..4).map(port).collect();
        Self { host, ports, name, is_unique: false, listens, spans_machines }
    }

    /// Admits only the ranks of the launch that `id` names, if it is known.
    pub fn of_launch(self, id: Option<&str>) -> Self {
        let Some(id) = id else { return self };
        let name = SipHasher24::new_with_keys(self.name, 0).hash(id.as_bytes());
        Self { name, is_unique: true, ..self }
    }

    /// The server's addresses, with port 0. There is at least one.
    fn resolve(&self, deadline: Deadline) -> Result<Vec<SocketAddr>> {
        let deadline = deadline.min(Deadline::after(RESOLVE_TIME));
        // A lookup cannot be cut into short waits, so the deadline counts little of a slow one. It
        // may also have been slow because the process was stopped, so one alone ends nothing.
        let mut in_lookups = Duration::ZERO;
        loop {
            let start = Instant::now();
            let cause = match (self.host.as_str(), 0).to_socket_addrs().map(Vec::from_iter) {
                Ok(addresses) if !addresses.is_empty() => return Ok(addresses),
                Ok(_) => io::ErrorKind::NotFound.into(),
                Err(cause) => cause,
            };
            in_lookups += start.elapsed().min(RESOLVE_TIME / 2);
            if deadline.has_passed() || in_lookups >= RESOLVE_TIME {
                return Err(job_error(format!(
                    "cannot resolve {:?}, where the ranks meet: {cause}. Set UCR_ROOT=host:port \
                     to an address of rank 0's host",
                    self.host
                )));
            }
            thread::sleep(Duration::from_millis(250));
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        write!(f, "{} port {}", self.host, ports.join(" or "))
    }
}

/// This process's part in the meeting.
struct Participant<'a> {
    place: &'a Place,
    token: Option<&'a str>,
    membership: Membership,
    card: &'a CardBytes,
    deadline: Deadline,
}

pub fn gather(
    place: &Place,
    token: Option<&str>,
    membership: Membership,
    card: &CardBytes,
    deadline: Deadline,
) -> Result<Vec<u8>> {
    if membership == Membership::ALONE {
        return Ok(card.to_vec());
    }
    let me = Participant { place, token, membership, card, deadline };
    if !place.listens {
        return client::join(&me);
    }
    match port::claim(&me)? {
        port::Claim::Listener(listener) => server::serve(&me, listener),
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
