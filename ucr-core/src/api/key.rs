//! A window's key.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::wireup::envelope::Envelope;

const FORMAT: Envelope = Envelope { noun: "key", magic: *b"ucrK", version: 1 };

/// The secret that opens one [`Window`](crate::Window) or [`Subwindow`](crate::Subwindow),
/// for any peer of its owner that has it.
///
/// It says nothing of the window's size, place or rights, so altering it gains nothing.
///
/// ```
/// # use ucr_core as ucr;
/// let window = ucr::Context::new()?.worker()?.window(8, ucr::Access::READ)?;
/// let bytes = window.key().to_bytes();
/// assert_eq!(ucr::Key::from_bytes(&bytes)?, window.key());
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(pub(super) u128);

impl Key {
    /// At most 64 bytes, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.seal(&self.0.to_le_bytes())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are truncated, altered, or of a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let token =
            FORMAT.open(bytes)?.try_into().map_err(|_| FORMAT.invalid("it is malformed"))?;
        Ok(Self(u128::from_le_bytes(token)))
    }
}

/// The bytes in hexadecimal.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

/// Leaves the secret out.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&FORMAT.decode_text(text)?)
    }
}
