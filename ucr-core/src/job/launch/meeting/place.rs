//! Where a job's ranks meet: a host, its ports, and the name that tells the job from others there.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use siphasher::sip::SipHasher24;
use ucr_transports::sys::resolver::known_addresses;

use crate::error::{Error, ErrorKind, Result};
use crate::job::launch::names::{is_host, split_port};

/// Derived ports lie below Linux's ephemeral range, Kubernetes' node ports and torch's defaults.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;

#[derive(Debug, PartialEq)]
pub struct Place {
    pub(super) host: String,
    /// The server takes the first that is free, and the clients try them all.
    pub(super) ports: Vec<u16>,
    /// A port of the application's, on which the server listens too if it is free. It may be the
    /// only one that a Kubernetes Service or network policy lets through.
    pub(super) borrowed_port: Option<u16>,
    /// Tells jobs apart that try the same port.
    pub(super) name: u64,
    /// Whether the name holds a launcher's id, so that no other job has it.
    pub(super) is_unique: bool,
    /// Whether this process is the server.
    pub(super) listens: bool,
    /// What messages call the server.
    pub(super) server: &'static str,
    /// Whether other machines must get in even if `host` is loopback.
    spans_machines: bool,
}

impl Place {
    fn new(host: String, ports: Vec<u16>, name: u64, listens: bool) -> Self {
        Self {
            host,
            ports,
            borrowed_port: None,
            name,
            is_unique: false,
            listens,
            server: "rank 0",
            spans_machines: false,
        }
    }

    /// From `UCR_ROOT`.
    pub fn given(root: &str, listens: bool) -> Result<Self> {
        // The last colon starts the port, also after an IPv6 address without brackets.
        let split = root.rsplit_once(':').and_then(|(host, port)| {
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            let (host, None) = split_port(host) else { return None };
            is_host(host).then_some((host, port))
        });
        let (host, port) = split.ok_or_else(|| {
            let text = format!("UCR_ROOT={root:?} is not host:port, with a port from 1 to 65535");
            Error::new(ErrorKind::Config, text)
        })?;
        Ok(Self::new(host.to_owned(), vec![port], 0, listens))
    }

    /// From a name that all ranks of a job know. Without a `host` they all run on this machine.
    pub fn derived(name: &str, host: Option<String>, listens: bool) -> Self {
        let name = SipHasher24::new().hash(name.as_bytes());
        let host = host.unwrap_or_else(|| Ipv4Addr::LOCALHOST.to_string());
        let span = DERIVED_PORTS.end - DERIVED_PORTS.start;
        let port = |index: u32| (DERIVED_PORTS.start + name.rotate_left(16 * index) % span) as u16;
        Self::new(host, (0..4).map(port).collect(), name, listens)
    }

    /// Admits only the ranks of the launch that `id` names, if it is known.
    pub fn of_launch(self, id: Option<String>) -> Self {
        let Some(id) = id else { return self };
        let name = SipHasher24::new_with_keys(self.name, 0).hash(id.as_bytes());
        Self { name, is_unique: true, ..self }
    }

    pub fn served_by(self, server: &'static str) -> Self {
        Self { server, ..self }
    }

    /// For Kubernetes, where some operators give the first pod `localhost` and the others its name.
    pub fn among_pods(self, free_port: Option<u16>) -> Self {
        let borrowed_port = free_port.filter(|port| !self.ports.contains(port));
        Self { borrowed_port, spans_machines: true, ..self }
    }

    pub(super) fn all_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().copied().chain(self.borrowed_port)
    }

    /// The addresses to listen on, best first. A name is never looked up: what it means here says
    /// nothing about what it means to the other ranks. An address that this host does not have may
    /// be forwarded to it.
    pub(super) fn listening_addresses(&self) -> Vec<IpAddr> {
        let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
        match known_addresses(&self.host) {
            Some(own) if !own[0].is_loopback() => [&own[..], &everywhere].concat(),
            Some(loopback) if !self.spans_machines => loopback,
            _ => everywhere.to_vec(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = Vec::from_iter(self.all_ports().map(|port| port.to_string()));
        write!(f, "{} port {}", self.host, ports.join(" or "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_is_a_host_and_a_port() {
        for root in [" [::1] : 80 ", "::1:80"] {
            assert_eq!(Place::given(root, false).unwrap().host, "::1");
        }
        let no_port = ["node", "node:", "node:0", "node:65536", "node:http"];
        for root in no_port.into_iter().chain([":80", "tcp://node:80", "$(JOB)-0:80", "a:1:80"]) {
            assert_eq!(Place::given(root, false).unwrap_err().kind(), ErrorKind::Config, "{root}");
        }
    }

    #[test]
    fn a_loopback_root_listens_on_loopback_only() {
        for root in ["localhost:1", "127.0.0.1:1", "[::1]:1"] {
            let addresses = Place::given(root, true).unwrap().listening_addresses();
            assert!(addresses.iter().all(IpAddr::is_loopback));
        }
    }
}
