//! A worker's address.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use bytes::{Buf, BufMut, TryGetError};
use ucr_transports::sys::interfaces::needs_scope;

use super::envelope::Envelope;
use crate::error::{Error, Result};
use crate::proto::id::WorkerId;

const FORMAT: Envelope = Envelope { noun: "address", magic: *b"ucrA", version: 1 };

/// Keeps the text form within what launchers exchange.
pub const MOST_BYTES: usize = 400;
pub const MOST_TARGETS: usize = 64;
/// Marks an IP address that has a port of its own.
const WITH_PORT: u8 = 1;

/// How to reach a worker, and the secret that lets one in.
///
/// Whoever has the address can send to the worker, so pass it on like a password.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let text = worker.address().to_string();
/// assert_eq!(&text.parse::<ucr::Address>()?, worker.address());
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) id: WorkerId,
    pub(crate) secret: u128,
    /// The bits of a `LaneSet`.
    pub(crate) lanes: u8,
    /// A hash of the boot id and the network namespace; 0 if either is unknown.
    pub(crate) network: u64,
    pub(crate) port: u16,
    /// Best first. Only forwarded ones have another port than `port`.
    pub(crate) targets: Vec<SocketAddr>,
}

impl Address {
    pub(crate) fn id(&self) -> WorkerId {
        self.id
    }

    /// At most 400 bytes, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.put_u64_le(self.id.0);
        body.put_u128_le(self.secret);
        body.put_u8(self.lanes);
        body.put_u64_le(self.network);
        body.put_u16_le(self.port);
        for target in &self.targets {
            let mark = if target.port() == self.port { 0 } else { WITH_PORT };
            match target.ip() {
                IpAddr::V4(ip) => body.extend([4 | mark].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => body.extend([6 | mark].into_iter().chain(ip.octets())),
            }
            if mark == WITH_PORT {
                body.put_u16_le(target.port());
            }
        }
        FORMAT.seal(&body)
    }

    /// The same address without as many IP addresses as keep its bytes from fitting `most_bytes`.
    ///
    /// Those that are least likely to work go first: link-local ones, then other IPv6 ones, then
    /// IPv4 ones, and of each kind those of the slowest interfaces. The best of each kind besides
    /// loopback stays if there is room. With none left it still takes 44 bytes.
    pub fn shortened(&self, most_bytes: usize) -> Self {
        let mut address = self.clone();
        while address.to_bytes().len() > most_bytes {
            let ips = Vec::from_iter(address.targets.iter().map(SocketAddr::ip));
            let kind = |ip: IpAddr| (!needs_scope(ip), ip.is_ipv4());
            let is_lone = ips.iter().all(|&ip| ip.is_loopback() || needs_scope(ip));
            let worth = |&index: &usize| {
                let ip = ips[index];
                let is_rival = |&it: &IpAddr| kind(it) == kind(ip) && !it.is_loopback();
                let is_first = !ip.is_loopback() && !ips[..index].iter().any(is_rival);
                let is_spare = ip.is_loopback() && ips[..index].iter().any(IpAddr::is_loopback);
                (is_first && (is_lone || !needs_scope(ip)), !is_spare, kind(ip), Reverse(index))
            };
            let Some(least) = (0..ips.len()).min_by_key(worth) else { break };
            address.targets.remove(least);
        }
        address
    }

    /// With the IP addresses that `other`, of the same worker, has besides. `None` if it has none.
    pub(crate) fn joined(&self, other: &Self) -> Option<Self> {
        let new = other.targets.iter().filter(|it| !self.targets.contains(it));
        (self.secret == other.secret && new.clone().next().is_some()).then(|| {
            let targets = new.chain(&self.targets).copied().take(MOST_TARGETS).collect();
            Self { targets, ..self.clone() }
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are truncated, altered, or of a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(FORMAT.open(bytes)?)
            .ok()
            .flatten()
            .filter(|_| bytes.len() <= MOST_BYTES)
            .ok_or_else(|| FORMAT.invalid("it is malformed"))
    }

    fn parse(mut body: &[u8]) -> Result<Option<Self>, TryGetError> {
        let mut address = Self {
            id: WorkerId(body.try_get_u64_le()?),
            secret: body.try_get_u128_le()?,
            lanes: body.try_get_u8()?,
            network: body.try_get_u64_le()?,
            port: body.try_get_u16_le()?,
            targets: Vec::new(),
        };
        while body.has_remaining() && address.targets.len() < MOST_TARGETS {
            let mark = body.try_get_u8()?;
            let ip = match mark & !WITH_PORT {
                4 => Ipv4Addr::from_bits(body.try_get_u32()?).into(),
                6 => Ipv6Addr::from_bits(body.try_get_u128()?).into(),
                _ => return Ok(None),
            };
            let own = (mark & WITH_PORT != 0).then(|| body.try_get_u16_le()).transpose()?;
            if own == Some(address.port) {
                return Ok(None);
            }
            address.targets.push(SocketAddr::new(ip, own.unwrap_or(address.port)));
        }
        Ok(body.is_empty().then_some(address))
    }
}

/// The bytes in hexadecimal.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

/// Leaves the secret out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = format_args!("{:016x}", self.id.0);
        f.debug_struct("Address")
            .field("id", &id)
            .field("targets", &self.targets)
            .finish_non_exhaustive()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&FORMAT.decode_text(text)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_address_keeps_the_best_of_each_kind() {
        let address = |text: &str| {
            let targets = text.split_whitespace().map(|ip| SocketAddr::new(ip.parse().unwrap(), 5));
            let targets = targets.collect();
            Address { id: WorkerId(1), secret: 2, lanes: 3, network: 4, port: 5, targets }
        };
        let all = "127.0.0.1 ::1 10.0.0.1 10.0.0.2 fd00::1 fd00::2 172.17.0.1 fe80::1";
        for (all, most_bytes, left) in [
            (all, 400, all),
            (all, 98, "127.0.0.1 10.0.0.1 10.0.0.2 fd00::1 fd00::2 172.17.0.1"),
            (all, 81, "127.0.0.1 10.0.0.1 10.0.0.2 fd00::1 172.17.0.1"),
            (all, 76, "127.0.0.1 10.0.0.1 10.0.0.2 fd00::1"),
            (all, 66, "10.0.0.1 fd00::1"),
            (all, 0, ""),
            ("127.0.0.1 ::1 fe80::1 fe80::2", 61, "fe80::1"),
        ] {
            assert_eq!(address(all).shortened(most_bytes), address(left), "{most_bytes}");
        }
    }
}
