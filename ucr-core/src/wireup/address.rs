//! A worker's address.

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
