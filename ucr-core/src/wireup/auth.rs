//! Proving an address's secret in both directions without revealing it. No I/O.

use siphasher::sip128::SipHasher24;

use super::message::{Hello, Message};

/// Which side a proof comes from, so that neither can be played back as the other.
#[derive(Clone, Copy)]
enum Prover {
    Acceptor,
    Dialer,
}

fn mac(secret: u128, prover: Prover, hello: &Hello, acceptor_nonce: u128) -> u128 {
    let (_, transcript) = Message::Hello(*hello).encode();
    let text = [&[prover as u8][..], &transcript, &acceptor_nonce.to_le_bytes()].concat();
    SipHasher24::new_with_key(&secret.to_le_bytes()).hash(&text).as_u128()
}

/// The acceptor's answer to a hello, and the proof that the dialer must then give.
pub fn welcome(secret: u128, hello: &Hello, nonce: u128) -> (Message, u128) {
    let welcome = Message::Welcome { nonce, mac: mac(secret, Prover::Acceptor, hello, nonce) };
    (welcome, mac(secret, Prover::Dialer, hello, nonce))
}

/// The dialer's proof, if the acceptor's was right.
pub fn confirm(secret: u128, hello: &Hello, nonce: u128, proof: u128) -> Option<u128> {
    (proof == mac(secret, Prover::Acceptor, hello, nonce))
        .then(|| mac(secret, Prover::Dialer, hello, nonce))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::id::WorkerId;

    #[test]
    fn only_the_same_secret_and_transcript_pass() {
        let hello = Hello { target: 1, dialer: WorkerId(2), nonce: 3 };
        let (Message::Welcome { nonce, mac }, expected) = welcome(7, &hello, 4) else { panic!() };
        assert_eq!(confirm(7, &hello, nonce, mac), Some(expected));
        assert_ne!(mac, expected);
        assert_eq!(confirm(8, &hello, nonce, mac), None);
        assert_eq!(confirm(7, &Hello { nonce: 5, ..hello }, nonce, mac), None);
    }
}
