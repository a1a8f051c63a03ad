//! The exchange for launchers that have none: one rank hosts a TCP port, and the others visit it.
//!
//! 1. The host greets: [`MAGIC`], [`VERSION`], the job's public name, and a nonce.
//! 2. The guest sends a sealed hello: how many milliseconds it will wait, and its card.
//! 3. When all have come, the host sends a length and a sealed answer: the cards, or an error. A
//!    length of zero says at once that the hello was not sealed with the host's token.
//!
//! A host short of descriptors hangs up on guests that it has noted, and they come back.

mod guest;
mod host;
mod seal;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use siphasher::sip::SipHasher24;

use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, CardBytes, Seat, job_error};

const MAGIC: &[u8; 7] = b"ucr-job";
const VERSION: u8 = 1;
const GREETING_LEN: usize = MAGIC.len() + 1 + size_of::<u64>() + size_of::<seal::Nonce>();
const HELLO_LEN: usize = seal::OVERHEAD + size_of::<u64>() + CARD_LEN;

// The first byte of an answer.
const CARDS: u8 = 0;
const TIMED_OUT: u8 = 1;
const FAILED: u8 = 2;

/// Derived ports lie below Linux's ephemeral range, Kubernetes' node ports and torch's defaults.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;
/// How long a name may take to appear in DNS, as a starting pod's does.
const RESOLVE_TIME: Duration = Duration::from_secs(10);

/// Where the ranks meet.
#[derive(Debug, PartialEq)]
pub struct Place {
    host: String,
    /// The host takes the first that is free, and the guests try them all.
    ports: Vec<u16>,
    /// Tells jobs apart that try the same port.
    name: u64,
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
        Ok(Self { host, ports: vec![port], name: 0, listens, spans_machines: false })
    }

    /// From a name that all ranks of a job know. Without a `host` they all run on this machine.
    pub fn derived(name: &str, host: Option<String>, listens: bool) -> Self {
        let name = SipHasher24::new().hash(name.as_bytes());
        let span = DERIVED_PORTS.end - DERIVED_PORTS.start;
        let port = |index: u32| (DERIVED_PORTS.start + name.rotate_left(16 * index) % span) as u16;
        let named = |host: &String| {
            host.parse::<IpAddr>().is_err() && !host.eq_ignore_ascii_case("localhost")
        };
        let spans_machines = host.as_ref().is_some_and(named);
        let host = host.unwrap_or_else(|| Ipv4Addr::LOCALHOST.to_string());
        Self { host, ports: (0..4).map(port).collect(), name, listens, spans_machines }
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
    token: &'a str,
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
    let me = Member { place, token: token.unwrap_or_default(), seat, card, deadline };
    if !place.listens {
        return guest::visit(&me, deadline);
    }
    if token.is_none() {
        tracing::info!("UCR_TOKEN is not set: whoever reaches {place} can take a rank's place");
    }
    let listener = host::listen(place, deadline)?.or_else(|cause| {
        // If another process hosts this job in the same rank, a visit tells both.
        let taken = cause.kind() == io::ErrorKind::AddrInUse;
        let visit = taken.then(|| guest::visit(&me, Instant::now() + Duration::from_secs(1)));
        match visit {
            Some(Err(error)) if error.kind() == ErrorKind::Job => {
                Err(job_error(format!("another process already listens on {place}: {error}")))
            }
            _ => host::listen(place, deadline)?.map_err(|cause| {
                job_error(format!(
                    "rank {} cannot listen on {place}: {cause}. Set UCR_ROOT=host:port to an \
                     address of rank 0's host and a free port",
                    seat.rank
                ))
            }),
        }
    })?;
    host::serve(&me, &listener)
}
