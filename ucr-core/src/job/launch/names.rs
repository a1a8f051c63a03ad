//! Follows a host's name, which may appear late, change, or keep the resolver busy for a long time.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::sys::resolver::{Lookup, known_addresses};

use crate::job::deadline::{Deadline, counting};

/// The pause between an answer and the next lookup doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(125), Duration::from_secs(2)];
/// Another lookup starts beside one that has taken this long. The time doubles with each that hangs.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Name<'a> {
    host: &'a str,
    /// All that are unanswered, because a resolver that is always slow answers the oldest first.
    lookups: Vec<Lookup>,
    next_lookup: Deadline,
    pause: Duration,
    failure: Option<io::Error>,
}

impl<'a> Name<'a> {
    pub fn new(host: &'a str) -> Self {
        let next_lookup = Deadline::after(Duration::ZERO);
        Self { host, lookups: Vec::new(), next_lookup, pause: PAUSES[0], failure: None }
    }

    /// The host's addresses, with port 0, whenever a lookup has just found them. Blocks only in
    /// a process that cannot start a thread.
    pub fn poll(&mut self) -> Option<Vec<SocketAddr>> {
        if self.next_lookup.has_passed() {
            self.next_lookup = Deadline::after(PATIENCE * (1 << self.lookups.len().min(16)));
            self.lookups.push(counting(|| Lookup::start(self.host, 0)));
        }
        let mut lookups = self.lookups.iter().enumerate();
        let (index, outcome) = lookups.find_map(|(at, it)| Some((at, it.wait(Duration::ZERO)?)))?;
        self.lookups.remove(index);
        self.next_lookup = Deadline::after(self.pause);
        self.pause = PAUSES[1].min(2 * self.pause);
        outcome.map_err(|cause| self.failure = Some(cause)).ok()
    }

    /// Whether a lookup may end at any moment, which no descriptor shows.
    pub fn is_pending(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// Whether the resolver decides what the name means.
    pub fn may_change(&self) -> bool {
        known_addresses(self.host).is_none()
    }

    /// Why there is no address yet.
    pub fn trouble(&self) -> String {
        match &self.failure {
            Some(cause) => format!("the name {:?} does not resolve ({cause})", self.host),
            None => format!("the resolver does not answer for the name {:?}", self.host),
        }
    }
}

/// Splits `host:port` or a lone host, which may be an IPv6 address with or without brackets.
pub fn split_port(text: &str) -> (&str, Option<&str>) {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.trim().ends_with(']') => {
            (host, Some(port.trim()))
        }
        _ => (text, None),
    };
    (host.trim().trim_matches(['[', ']']).trim(), port)
}

/// Whether this can be a name or an address. Waiting for anything else to resolve is pointless.
pub fn is_host(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_.:%".contains(c))
}
