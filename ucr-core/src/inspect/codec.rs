//! A report as bytes. The reader trusts none of them, and allocates only for what it has read.

use std::time::Duration;

use super::report::{Collective, Entry, Label, List, Peer, Process, State, Worker};
use crate::lane::Lane;
use crate::select::Traffic;

/// Starts every answer. The digit is raised with any change to the encoding.
pub const GREETING: &[u8] = b"ucr-info 1\n";
/// The whole answer to a process of another user.
pub const REFUSAL: &[u8] = b"ucr-info refused\n";

/// Longer texts are cut, so that a report stays small.
const MOST_TEXT_BYTES: usize = 512;
/// No list of a report is longer.
const MOST_ITEMS: usize = 1024;

pub trait Coded: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

impl Coded for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?))
    }
}

impl Coded for usize {
    fn put(&self, out: &mut Vec<u8>) {
        (*self as u64).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u64::take(bytes)?.try_into().ok()
    }
}

impl Coded for Duration {
    fn put(&self, out: &mut Vec<u8>) {
        (self.as_micros() as u64).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u64::take(bytes).map(Self::from_micros)
    }
}

impl Coded for String {
    fn put(&self, out: &mut Vec<u8>) {
        let len = self.floor_char_boundary(MOST_TEXT_BYTES);
        len.put(out);
        out.extend(&self.as_bytes()[..len]);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let len = usize::take(bytes)?;
        Self::from_utf8(bytes.split_off(..len)?.into()).ok()
    }
}

impl<T: Coded> Coded for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.is_some().into());
        self.iter().for_each(|value| value.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match bytes.split_off_first()? {
            0 => Some(None),
            _ => T::take(bytes).map(Some),
        }
    }
}

impl<T: Coded> Coded for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::take(bytes).filter(|&len| len <= MOST_ITEMS)?).map(|_| T::take(bytes)).collect()
    }
}

impl<A: Coded, B: Coded> Coded for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

impl<T: Coded> Coded for List<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.total.put(out);
        self.items.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (total, items): (_, Vec<T>) = Coded::take(bytes)?;
        (total >= items.len()).then_some(Self { total, items })
    }
}

impl Coded for Lane {
    fn put(&self, out: &mut Vec<u8>) {
        self.name().to_owned().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        String::take(bytes)?.parse().ok()
    }
}

impl Coded for State {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let code = *bytes.split_off_first()?;
        let all = [Self::Blocked, Self::Polling, Self::Armed, Self::Computing, Self::Unresponsive];
        all.into_iter().find(|state| *state as u8 == code)
    }
}

impl Coded for Label {
    fn put(&self, out: &mut Vec<u8>) {
        let words: (u64, (u64, u64)) = match *self {
            Self::Tag { tag, mask } => (0, (tag, mask)),
            Self::Collective => (1, (0, 0)),
            Self::Stream => (2, (0, 0)),
            Self::Handler(id) => (3, (id.into(), 0)),
        };
        words.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match <(u64, (u64, u64))>::take(bytes)? {
            (0, (tag, mask)) => Some(Self::Tag { tag, mask }),
            (1, _) => Some(Self::Collective),
            (2, _) => Some(Self::Stream),
            (3, (id, _)) => id.try_into().ok().map(Self::Handler),
            _ => None,
        }
    }
}

/// Encodes each struct as its fields in turn.
macro_rules! by_fields {
    ($($name:ident { $($field:ident)* })*) => {$(
        impl Coded for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Coded::take(bytes)?),* })
            }
        }
    )*};
}

by_fields! {
    Process { workers }
    Worker {
        name rank thread state duration call waits_for collectives receives unexpected operations peers
    }
    Entry { name label peer len }
    Collective { call duration waits_for }
    Peer { name host state error message bulk routes traffic }
    Traffic { sent received zero_copy fallbacks registrations registration_hits copied }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_survives_the_trip_and_no_damage_makes_its_reader_panic() {
        let entry = |label| Entry { name: "récv".into(), label: Some(label), peer: None, len: 3 };
        let labels = [Label::Tag { tag: 1, mask: 2 }, Label::Collective, Label::Handler(4)];
        let traffic = vec![(Lane::Tcp, Traffic { sent: 5, ..Traffic::default() })];
        let worker = Worker {
            rank: Some(6),
            state: State::Armed,
            duration: Duration::from_millis(7),
            receives: List::first(9, labels.into_iter().map(entry)),
            peers: List { total: 8, items: vec![Peer { traffic, ..Peer::default() }] },
            ..Worker::default()
        };
        let mut bytes = Vec::new();
        worker.put(&mut bytes);
        assert_eq!(Worker::take(&mut &bytes[..]).as_ref(), Some(&worker));
        for place in 0..bytes.len() {
            assert_eq!(Worker::take(&mut &bytes[..place]), None);
            let mut damaged = bytes.clone();
            damaged[place] = 0xff;
            _ = Worker::take(&mut &damaged[..]);
        }
    }
}
