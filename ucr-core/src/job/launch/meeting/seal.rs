//! Authenticated encryption under the job's token, because cards hold the workers' secrets.
//!
//! This is the SIV construction with 128-bit SipHash-2-4 as its pseudo-random function: the tag is
//! the function of the plain text, and the key stream is the function of the tag and a counter.

use siphasher::sip128::SipHasher24;

pub type Nonce = [u8; 16];

/// A sealed message is this much longer: its tag comes first.
pub const OVERHEAD: usize = 16;

/// The keys for one kind of message at one meeting.
pub struct Seal {
    authenticate: SipHasher24,
    encrypt: SipHasher24,
}

impl Seal {
    /// The seals of the guests' hellos and of the host's answer.
    pub fn pair(token: &str, name: u64, nonce: &Nonce) -> (Self, Self) {
        let master = SipHasher24::new().hash(token.as_bytes()).as_bytes();
        let key = |purpose: u8| {
            let context = [&[purpose][..], &name.to_le_bytes(), nonce].concat();
            SipHasher24::new_with_key(&SipHasher24::new_with_key(&master).hash(&context).as_bytes())
        };
        let seal = |first| Self { authenticate: key(first), encrypt: key(first + 1) };
        (seal(0), seal(2))
    }

    pub fn close(&self, plain: &[u8]) -> Vec<u8> {
        let tag = self.authenticate.hash(plain).as_bytes();
        let mut sealed = [&tag, plain].concat();
        self.apply_key_stream(&tag, &mut sealed[OVERHEAD..]);
        sealed
    }

    /// Decrypts in place. `None` if the message was sealed otherwise, or altered.
    pub fn open<'a>(&self, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (tag, text) = sealed.split_first_chunk_mut()?;
        self.apply_key_stream(tag, text);
        // Integers compare in constant time.
        let expected = u128::from_le_bytes(self.authenticate.hash(text).as_bytes());
        (expected == u128::from_le_bytes(*tag)).then_some(text)
    }

    fn apply_key_stream(&self, tag: &[u8; OVERHEAD], text: &mut [u8]) {
        let first = u128::from_le_bytes(*tag);
        for (index, block) in (0..).zip(text.chunks_mut(16)) {
            let stream = self.encrypt.hash(&first.wrapping_add(index).to_le_bytes()).as_bytes();
            block.iter_mut().zip(stream).for_each(|(byte, key)| *byte ^= key);
        }
    }
}
