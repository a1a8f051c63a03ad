//! The outside of the values that users store: a magic, a format version and a checksum.

use siphasher::sip::SipHasher13;

use crate::error::{Error, ErrorKind, Result};

/// Text longer than this is refused unread.
const MOST_BYTES: usize = 4096;

/// One kind of stored value.
pub struct Envelope {
    pub noun: &'static str,
    pub magic: [u8; 4],
    pub version: u8,
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (SipHasher13::new().hash(bytes) as u32).to_le_bytes()
}

impl Envelope {
    pub fn seal(&self, body: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.magic[..], &[self.version], body].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn invalid(&self, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::InvalidInput, format!("not a valid ucr {}: {why}", self.noun))
    }

    pub fn open<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let damaged = || self.invalid("it is truncated or altered");
        let rest = match bytes.strip_prefix(&self.magic) {
            None if self.magic.starts_with(bytes) => Err(damaged()),
            rest => rest.ok_or_else(|| self.invalid("it does not start like one")),
        }?;
        let (&version, rest) = rest.split_first().ok_or_else(damaged)?;
        if version != self.version {
            return Err(self.invalid(format_args!(
                "it has format version {version}, and this release reads version {}",
                self.version
            )));
        }
        let (body, sum) = rest.split_last_chunk().ok_or_else(damaged)?;
        (*sum == checksum(&bytes[..bytes.len() - 4])).then_some(body).ok_or_else(damaged)
    }

    /// The bytes of a value's text form, in either letter case and with any space around it.
    pub fn decode_text(&self, text: &str) -> Result<Vec<u8>> {
        match text.trim() {
            text if text.len() > 2 * MOST_BYTES => Err(self.invalid("it is too long")),
            text if text.len() % 2 == 1 => Err(self.invalid("it is truncated or altered")),
            text => hex::decode(text).map_err(|error| self.invalid(error)),
        }
    }
}
