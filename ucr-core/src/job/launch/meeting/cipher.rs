//! Authenticated encryption under the job's token, because cards hold the workers' secrets.
//!
//! HKDF-SHA-256 derives the keys from the token and the server's salt, and XChaCha20-Poly1305
//! encrypts. All clients of a meeting share one key, so they cannot number their messages. A
//! message's nonce is the HMAC of its plain text instead, which differs whenever the text does.

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use hkdf::Hkdf;
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// Random bytes from the server, which make the keys of one meeting useless at any other.
pub type Salt = [u8; 16];

const KEY_LEN: usize = 32;
const NONCE_LEN: usize = 24;
const TAG_LEN: usize = 16;
/// An encrypted message is this much longer: its nonce comes first, and its tag last.
pub const OVERHEAD: usize = NONCE_LEN + TAG_LEN;

/// The keys for one kind of message at one meeting.
pub struct Cipher {
    aead: XChaCha20Poly1305,
    nonces: Hmac<Sha256>,
}

impl Cipher {
    /// The ciphers of the clients' hellos and of the server's answer.
    pub fn pair(token: &str, name: u64, salt: &Salt) -> (Self, Self) {
        let master = Hkdf::<Sha256>::new(Some(salt), token.as_bytes());
        let cipher = |label: &[u8]| {
            let mut keys = [[0; KEY_LEN]; 2];
            master
                .expand_multi_info(&[label, &name.to_le_bytes()], keys.as_flattened_mut())
                .expect("two keys are within HKDF's limit");
            Self {
                aead: XChaCha20Poly1305::new(&keys[0].into()),
                nonces: Hmac::new_from_slice(&keys[1]).expect("HMAC takes a key of any length"),
            }
        };
        (cipher(b"ucr-job hello"), cipher(b"ucr-job answer"))
    }

    pub fn encrypt(&self, plain: &[u8]) -> Vec<u8> {
        let digest = self.nonces.clone().chain_update(plain).finalize().into_bytes();
        let nonce: [u8; NONCE_LEN] = std::array::from_fn(|index| digest[index]);
        let text = self.aead.encrypt(&nonce.into(), plain).expect("no job has 256 GiB of cards");
        [&nonce[..], &text].concat()
    }

    /// `None` if the message was encrypted under other keys, or altered.
    pub fn decrypt(&self, message: &[u8]) -> Option<Vec<u8>> {
        let (&nonce, text) = message.split_first_chunk::<NONCE_LEN>()?;
        self.aead.decrypt(&nonce.into(), text).ok()
    }
}
