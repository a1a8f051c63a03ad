//! The tags of collectives, and the reports that ranks send each other beside their data.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::call::Call;
use crate::{ErrorKind, Match};

// From the highest bits, a tag holds its receiver's id for the group, two flags and the low bits of the call's number.
const REPORT: u64 = 1 << 31;
/// Marks data that is wrong because of an integer overflow, at the sender or at a rank that it has
/// heard from.
pub const OVERFLOWED: u64 = 1 << 30;
const NUMBER: u64 = OVERFLOWED - 1;
const ID: u64 = !(REPORT | OVERFLOWED | NUMBER);

/// One group's part of a rank's tag space.
#[derive(Clone, Copy)]
pub struct Tags(u64);

impl Tags {
    pub fn new(id: u32) -> Self {
        Self(u64::from(id) << ID.trailing_zeros())
    }

    #[inline(always)]
    pub fn data(self, number: u64) -> u64 {
        self.0 | number & NUMBER
    }

    pub fn report(self) -> u64 {
        self.0 | REPORT
    }

    #[inline(always)]
    pub fn any_data(self) -> Match {
        Match::masked(self.0, ID | REPORT)
    }

    pub fn any_report(self) -> Match {
        Match::masked(self.0 | REPORT, ID | REPORT)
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
    /// It has waited for too long, which has ended the group's collectives.
    TimedOut,
    /// The group's collectives have ended, with an error of this kind.
    Failed(ErrorKind),
}

/// By their code. A failure of any other kind arrives as the first.
const TOPICS: [Topic; 9] = [
    Topic::Failed(ErrorKind::Job),
    Topic::Failed(ErrorKind::PeerLost),
    Topic::Failed(ErrorKind::Closed),
    Topic::Failed(ErrorKind::Unreachable),
    Topic::Failed(ErrorKind::TimedOut),
    Topic::Receiving,
    Topic::Sending,
    Topic::Refused,
    Topic::TimedOut,
];

/// What a rank says about one of its calls.
pub struct Report {
    pub job_rank: usize,
    pub number: u64,
    pub call: Call,
    pub topic: Topic,
    /// The rank in the job that a failure or a timeout is put down to.
    pub culprit: Option<usize>,
    /// The text of the refusal or the failure, or whom the rank was waiting for.
    pub text: String,
}

/// What comes before a report's text. Its sender gives the rank.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// The addressee's id for the group.
    id: U32,
    number: U64,
    call: [u8; Call::BYTES],
    topic: u8,
    culprit: U32,
}

impl Report {
    /// Small enough to go at once on any lane.
    pub const MAX_BYTES: usize = 900;
    const NOBODY: u32 = u32::MAX;

    pub fn encode(&self, id: u32) -> Vec<u8> {
        let head = Head {
            id: id.into(),
            number: self.number.into(),
            call: self.call.to_bytes(),
            topic: TOPICS.iter().position(|&it| it == self.topic).unwrap_or(0) as u8,
            culprit: self.culprit.map_or(Self::NOBODY, |rank| rank as u32).into(),
        };
        let len = self.text.floor_char_boundary(Self::MAX_BYTES - size_of::<Head>());
        [head.as_bytes(), &self.text.as_bytes()[..len]].concat()
    }

    pub fn decode(job_rank: usize, bytes: &[u8]) -> Option<(u32, Self)> {
        let (Head { id, number, call, topic, culprit }, text) =
            Head::read_from_prefix(bytes).ok()?;
        let report = Self {
            job_rank,
            number: number.get(),
            call: Call::from_bytes(call),
            topic: *TOPICS.get(usize::from(topic))?,
            culprit: (culprit != Self::NOBODY).then_some(culprit.get() as usize),
            text: String::from_utf8_lossy(text).into_owned(),
        };
        Some((id.get(), report))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_numbers_are_recovered_on_both_sides_of_a_wrap() {
        let tags = Tags::new(u32::MAX);
        let numbers = [3 * OVERFLOWED - 70_000, 3 * OVERFLOWED - 1, 3 * OVERFLOWED + 5];
        for (sent, near) in numbers.into_iter().flat_map(|sent| numbers.map(|near| (sent, near))) {
            assert_eq!(number_in(tags.data(sent) | OVERFLOWED, near), sent);
        }
    }
}
