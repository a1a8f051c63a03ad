//! Active messages on their way to a handler.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::arrival::{ActiveTag, Arrival};
use super::filter::Match;
use super::held::Held;
use crate::proto::trim::{Trim, UNTIL_SWEEP};

#[derive(Default)]
pub(super) struct Active {
    /// Those that no handler has been asked for yet. There is mostly at most one, which a deque is too
    /// slow for. `None` only if `rest` is empty.
    first: Option<Arrival>,
    rest: VecDeque<Arrival>,
    /// Older ones, whose handler was missing or running.
    parked: Held<Arrival>,
    resumed: Resumed,
}

/// The ids whose parked messages are to be offered again, each with an age that none of those is below.
#[derive(Default)]
struct Resumed {
    by_age: BTreeSet<(u64, u16)>,
    ages: BTreeMap<u16, u64>,
}

impl Resumed {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.ages.is_empty()
    }

    fn set(&mut self, id: u16, age: Option<u64>) {
        self.ages.remove(&id).inspect(|&former| _ = self.by_age.remove(&(former, id)));
        self.ages.extend(age.map(|age| (id, age)));
        self.by_age.extend(age.map(|age| (age, id)));
    }
}

fn for_handler(id: u16) -> Match {
    Match::masked(id.into(), u16::MAX.into())
}

impl Active {
    #[inline(always)]
    pub fn has_next(&self) -> bool {
        self.first.is_some() || !self.resumed.is_empty()
    }

    /// How often [`Self::next`] has to be called, at most, until it has nothing more.
    #[inline(always)]
    pub fn count(&self) -> usize {
        let parked = if self.resumed.is_empty() { 0 } else { self.parked.len() + 1 };
        usize::from(self.first.is_some()) + self.rest.len() + parked
    }

    /// Makes room for further messages. False if there is no memory for that.
    pub fn reserve(&mut self, count: usize) -> bool {
        self.rest.try_reserve(count).is_ok() && self.parked.reserve(self.rest.len() + count)
    }

    #[inline(always)]
    pub fn push(&mut self, arrival: Arrival) {
        match self.first {
            None => self.first = Some(arrival),
            Some(_) => self.rest.push_back(arrival),
        }
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Arrival> {
        std::mem::replace(&mut self.first, self.rest.pop_front())
    }

    /// The oldest message whose handler may be free.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Arrival> {
        if self.resumed.is_empty() { self.pop() } else { self.next_resumed() }
    }

    #[cold]
    fn next_resumed(&mut self) -> Option<Arrival> {
        while let Some(&(least, id)) = self.resumed.by_age.first() {
            match self.parked.peek(for_handler(id)).map(|oldest| oldest.age) {
                Some(age) if age == least => return self.parked.take(for_handler(id)),
                age => self.resumed.set(id, age),
            }
        }
        self.pop()
    }

    /// Keeps a message, and those behind it for the same handler, until that is resumed.
    pub fn park(&mut self, arrival: Arrival) {
        self.resumed.set(ActiveTag::decode(arrival.info.tag).handler, None);
        self.rest.trim(UNTIL_SWEEP);
        self.parked.push(arrival.age, arrival.info.tag, arrival.info.source, arrival);
    }

    pub fn resume(&mut self, id: u16) {
        self.resumed.set(id, Some(0));
    }

    /// All the messages, where they can be searched. Each is moved there only once.
    pub fn all(&mut self) -> &mut Held<Arrival> {
        while let Some(arrival) = self.pop() {
            self.resume(ActiveTag::decode(arrival.info.tag).handler);
            self.parked.push(arrival.age, arrival.info.tag, arrival.info.source, arrival);
        }
        &mut self.parked
    }
}

impl Trim for Active {
    fn trim(&mut self, kept: usize) {
        self.rest.trim(kept);
        self.parked.trim(kept);
    }
}
