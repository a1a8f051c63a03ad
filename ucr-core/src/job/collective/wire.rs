//! The tags of collectives, and the reports that ranks send each other beside their data.

use super::call::Call;
use crate::{ErrorKind, Match};

// From the highest bits, a tag holds the job's id, two flags and the low bits of the call's number.
const REPORT: u64 = 1 << 31;
/// Marks data that is wrong because of an integer overflow, at the sender or at a rank that it has
/// heard from.
pub const OVERFLOWED: u64 = 1 << 30;
const NUMBER: u64 = OVERFLOWED - 1;
const JOB: u64 = !(REPORT | OVERFLOWED | NUMBER);

/// One job's part of the collectives' tag space.
#[derive(Clone, Copy)]
pub struct Tags(u64);

impl Tags {
    pub fn new(job_hash: u64) -> Self {
        Self(job_hash & JOB)
    }

    #[inline(always)]
    pub fn data(self, number: u64) -> u64 {
        self.0 | number & NUMBER
    }

    pub fn report(self, number: u64) -> u64 {
        self.data(number) | REPORT
    }

    #[inline(always)]
    pub fn any_data(self) -> Match {
        Match::masked(self.0, JOB | REPORT)
    }

    pub fn any_report(self) -> Match {
        Match::masked(self.0 | REPORT, JOB | REPORT)
    }
}

/// The call number in `tag` that is closest to `near`. To be half the range ahead, a rank would need
/// another to hold 64 GiB of its messages.
pub fn number_in(tag: u64, near: u64) -> u64 {
    let spare_bits = NUMBER.leading_zeros();
    near.saturating_add_signed((tag.wrapping_sub(near) << spare_bits).cast_signed() >> spare_bits)
}

/// Why a rank reports on one of its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// It has long been waiting for a message from the addressee.
    Receiving,
    /// It has long been waiting for the addressee to take a message.
    Sending,
    /// The call had a bad argument.
    Refused,
    /// The job's collectives have ended, with an error of this kind.
    Failed(ErrorKind),
}

/// By their code. A failure of any other kind arrives as the first.
const TOPICS: [Topic; 7] = [
    Topic::Failed(ErrorKind::Job),
    Topic::Failed(ErrorKind::PeerLost),
    Topic::Failed(ErrorKind::Closed),
    Topic::Failed(ErrorKind::Unreachable),
    Topic::Receiving,
    Topic::Sending,
    Topic::Refused,
];

/// What a rank says about one of its calls.
pub struct Report {
    pub rank: usize,
    pub number: u64,
    pub call: Call,
    pub topic: Topic,
    /// The text of the refusal or the failure.
    pub text: String,
}

impl Report {
    /// Small enough to go at once on any lane.
    pub const MAX_BYTES: usize = 900;

    /// All but the rank and the number, which a message's source and tag give.
    pub fn encode<'a>(
        call: Call,
        topic: Topic,
        text: &str,
        buffer: &'a mut [u8; Self::MAX_BYTES],
    ) -> &'a [u8] {
        let (head, rest) = buffer.split_at_mut(Call::BYTES + 1);
        head[..Call::BYTES].copy_from_slice(&call.to_bytes());
        head[Call::BYTES] = TOPICS.iter().position(|&it| it == topic).unwrap_or(0) as u8;
        let len = text.floor_char_boundary(rest.len());
        rest[..len].copy_from_slice(&text.as_bytes()[..len]);
        &buffer[..Call::BYTES + 1 + len]
    }

    pub fn decode(rank: usize, number: u64, bytes: &[u8]) -> Option<Self> {
        let (call, rest) = bytes.split_first_chunk()?;
        let (&topic, text) = rest.split_first()?;
        let (call, topic) = (Call::from_bytes(*call), *TOPICS.get(usize::from(topic))?);
        Some(Self { rank, number, call, topic, text: String::from_utf8_lossy(text).into_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_numbers_are_recovered_on_both_sides_of_a_wrap() {
        let tags = Tags::new(u64::MAX);
        let numbers = [3 * OVERFLOWED - 70_000, 3 * OVERFLOWED - 1, 3 * OVERFLOWED + 5];
        for (sent, near) in numbers.into_iter().flat_map(|sent| numbers.map(|near| (sent, near))) {
            assert_eq!(number_in(tags.data(sent) | OVERFLOWED, near), sent);
            assert_eq!(number_in(tags.report(sent), near), sent);
        }
    }
}
