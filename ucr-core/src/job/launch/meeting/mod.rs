//! The exchange for launchers that have none: one rank hosts a TCP port, and the others visit it.
//!
//! 1. The host greets: [`MAGIC`], [`VERSION`], the job's public name, and a salt.
//! 2. The guest sends an encrypted hello: how many milliseconds it will wait, and its card.
//! 3. The host replies at once with [`NOTED`], or with [`REFUSED`] if it cannot decrypt the hello.
//! 4. When all have come, the host sends a length and an encrypted answer: the cards, or an error.
//!
//! The keys derive from the token, or else from the user's [`secret`]. A host without a token also
//! listens on a unix socket that is named after the salt. A guest that finds its own user there
//! goes on from step 2 on that socket, where the kernel's word for each side replaces the secret.
//!
//! A host short of descriptors hangs up on guests that it has noted, and they come back.

mod cipher;
mod guest;
mod host;
mod port;
mod roll;
mod secret;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use siphasher::sip::SipHasher24;
use socket2::Socket;

use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, CardBytes, Seat, job_error};

const MAGIC: &[u8; 7] = b"ucr-job";
const VERSION: u8 = 3;
/// The greeting has one layout in every version, so that a guest can name the host's version.
const GREETING_LEN: usize = MAGIC.len() + 1 + size_of::<u64>() + size_of::<cipher::Salt>();
const HELLO_LEN: usize = cipher::OVERHEAD + size_of::<u64>() + CARD_LEN;

// The replies to a hello.
const REFUSED: u32 = 0;
const NOTED: u32 = 1;

// The first byte of an answer.
const CARDS: u8 = 0;
const TIMED_OUT: u8 = 1;
const FAILED: u8 = 2;

/// Derived ports lie below Linux's ephemeral range, Kubernetes' node ports and torch's defaults.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;
/// How long a name may take to appear in DNS, as a starting pod's does.
const RESOLVE_TIME: Duration = Duration::from_secs(10);
/// The longest that a guest rests between calls.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Where two jobs may share a name, the host waits this long after the last rank has come. Every
/// other process that is waiting to join calls meanwhile, and shows as a duplicate.
const SETTLE_TIME: Duration = LONGEST_PAUSE.saturating_mul(2);

/// Where the ranks meet.
#[derive(Debug, PartialEq)]
pub struct Place {
    host: String,
    /// The host takes the first that is free, and the guests try them all.
    ports: Vec<u16>,
    /// Tells jobs apart that try the same port.
    name: u64,
    /// Whether the name holds a launcher's id, so that no other job has it.
    is_unique: bool,
    /// Whether this process is the host.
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

    /// The host's addresses, with port 0. There is at least one.
    fn resolve(&self, deadline: Instant) -> Result<Vec<SocketAddr>> {
        let deadline = deadline.min(Instant::now() + RESOLVE_TIME);
        loop {
            let cause = match (self.host.as_str(), 0).to_socket_addrs().map(Vec::from_iter) {
                Ok(addresses) if !addresses.is_empty() => return Ok(addresses),
                Ok(_) => io::ErrorKind::NotFound.into(),
                Err(cause) => cause,
            };
            if Instant::now() >= deadline {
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

/// What a process brings to the meeting.
struct Member<'a> {
    place: &'a Place,
    token: Option<&'a str>,
    seat: Seat,
    card: &'a CardBytes,
    deadline: Instant,
}

pub fn gather(
    place: &Place,
    token: Option<&str>,
    seat: Seat,
    card: &CardBytes,
    deadline: Instant,
) -> Result<Vec<u8>> {
    if seat == Seat::ALONE {
        return Ok(card.to_vec());
    }
    let me = Member { place, token, seat, card, deadline };
    if !place.listens {
        return guest::visit(&me);
    }
    match port::claim(&me)? {
        port::Claim::Listener(listener) => host::serve(&me, listener),
        port::Claim::Cards(cards) => Ok(cards),
    }
}

/// The host's abstract unix socket. Nobody can take the name first, because the salt is random.
fn local_name(salt: &cipher::Salt) -> String {
    format!("ucr-job-{}", hex::encode(salt))
}

/// Writes without SIGPIPE, by which a caller that hangs up could otherwise kill the process.
fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}
