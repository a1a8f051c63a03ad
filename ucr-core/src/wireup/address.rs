//! A worker's address.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use bytes::{Buf, BufMut, TryGetError};

use super::envelope::Envelope;
use crate::error::{Error, Result};
use crate::proto::id::WorkerId;

const FORMAT: Envelope = Envelope { noun: "address", magic: *b"ucrA", version: 1 };

/// Keeps the text form within what launchers exchange.
pub const MOST_IPS: usize = 16;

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
    pub(crate) ips: Vec<IpAddr>,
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
        for ip in &self.ips {
            match ip {
                IpAddr::V4(ip) => body.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => body.extend([6].into_iter().chain(ip.octets())),
            }
        }
        FORMAT.seal(&body)
    }

    /// The same address without as many IP addresses as keep its bytes from fitting `most_bytes`.
    ///
    /// Those that are least likely to work go first, IPv6 ones before IPv4 ones. The best of each
    /// kind besides loopback stays if there is room. With none left it still takes 44 bytes.
    pub fn shortened(&self, most_bytes: usize) -> Self {
        let mut address = self.clone();
        while address.to_bytes().len() > most_bytes {
            let ips = &address.ips;
            let worth = |&index: &usize| {
                let ip = ips[index];
                let is_rival = |it: &IpAddr| it.is_ipv4() == ip.is_ipv4() && !it.is_loopback();
                let is_best = !ip.is_loopback() && !ips[..index].iter().any(is_rival);
                (is_best, ip.is_ipv4(), Reverse(index))
            };
            let Some(least) = (0..ips.len()).min_by_key(worth) else { break };
            address.ips.remove(least);
        }
        address
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are truncated, altered, or of a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(FORMAT.open(bytes)?)
            .ok()
            .flatten()
            .ok_or_else(|| FORMAT.invalid("it is malformed"))
    }

    fn parse(mut body: &[u8]) -> Result<Option<Self>, TryGetError> {
        let mut address = Self {
            id: WorkerId(body.try_get_u64_le()?),
            secret: body.try_get_u128_le()?,
            lanes: body.try_get_u8()?,
            network: body.try_get_u64_le()?,
            port: body.try_get_u16_le()?,
            ips: Vec::new(),
        };
        while body.has_remaining() && address.ips.len() < MOST_IPS {
            address.ips.push(match body.try_get_u8()? {
                4 => Ipv4Addr::from_bits(body.try_get_u32()?).into(),
                6 => Ipv6Addr::from_bits(body.try_get_u128()?).into(),
                _ => return Ok(None),
            });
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
            .field("ips", &self.ips)
            .field("port", &self.port)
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
        let ips = |text: &str| text.split_whitespace().map(|ip| ip.parse().unwrap()).collect();
        let all = "127.0.0.1 ::1 10.0.0.1 10.0.0.2 fd00::1 fd00::2 172.17.0.1";
        let address =
            Address { id: WorkerId(1), secret: 2, lanes: 3, network: 4, port: 5, ips: ips(all) };
        for (most_bytes, left) in [
            (400, all),
            (81, "127.0.0.1 10.0.0.1 10.0.0.2 fd00::1 172.17.0.1"),
            (76, "127.0.0.1 10.0.0.1 10.0.0.2 fd00::1"),
            (66, "10.0.0.1 fd00::1"),
            (0, ""),
        ] {
            let expected = Address { ips: ips(left), ..address.clone() };
            assert_eq!(address.shortened(most_bytes), expected, "{most_bytes}");
        }
    }
}
