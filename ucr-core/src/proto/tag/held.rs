//! Messages that wait for a receive.
//!
//! They stand in the order of their arrival. Each shape of filter has a hash table of the messages
//! that receives of that shape have passed over, and looks only at newer ones directly. So a receive
//! costs one look-up however many messages there are, and a message is listed once for each shape.

use std::collections::VecDeque;

use super::filter::{ByKey, Key, Match, Shape};
use crate::proto::id::PeerId;

/// The table that has gone unused for longest makes way for a further shape.
const MOST_TABLES: usize = 32;
/// The gaps that messages have left are closed when they outnumber the messages by this many.
const SPARE_GAPS: usize = 64;

struct Entry<M> {
    age: u64,
    tag: u64,
    source: PeerId,
    /// `None` in a gap.
    message: Option<M>,
}

/// Ends a list of places.
const NOWHERE: usize = usize::MAX;

struct Table {
    shape: Shape,
    /// The first and the last place in the list of the messages that each filter accepts. Some of
    /// those may be gaps by now.
    lists: ByKey<(usize, usize)>,
    /// By place: the next in the same list. Messages from its end on are not listed.
    next: Vec<usize>,
    last_use: u64,
}

impl Table {
    /// The first place in a filter's list that is no gap.
    fn first(&mut self, key: Key, is_gap: impl Fn(usize) -> bool) -> Option<usize> {
        let (first, _) = self.lists.get_mut(&key)?;
        while *first != NOWHERE && is_gap(*first) {
            *first = self.next[*first];
        }
        let first = Some(*first).filter(|&first| first != NOWHERE);
        first.or_else(|| self.lists.remove(&key).and(None))
    }

    /// Lists further messages, up to the first that is `wanted`, whose place is returned.
    fn list_until<M>(
        &mut self,
        entries: &VecDeque<Entry<M>>,
        first: usize,
        wanted: impl Fn(&Entry<M>) -> bool,
    ) -> Option<usize> {
        self.next.resize(self.next.len().max(first), NOWHERE);
        loop {
            let place = self.next.len();
            let entry = entries.get(place - first)?;
            if entry.message.is_some() && wanted(entry) {
                return Some(place);
            }
            self.next.push(NOWHERE);
            if entry.message.is_some() {
                let key = self.shape.key(entry.tag, entry.source);
                let (_, last) = self.lists.entry(key).or_insert((place, place));
                if *last != place {
                    self.next[std::mem::replace(last, place)] = place;
                }
            }
        }
    }

    /// Forgets all places, and keeps the memory for about `count` messages.
    fn reset(&mut self, count: usize) {
        self.lists.clear();
        self.lists.shrink_to(4 * (count + SPARE_GAPS));
        self.next.clear();
        self.next.shrink_to(4 * (count + SPARE_GAPS));
    }
}

pub struct Held<M> {
    entries: VecDeque<Entry<M>>,
    /// The place of the first entry. A place names one message until the gaps are closed.
    first: usize,
    count: usize,
    tables: Vec<Table>,
    uses: u64,
    /// The last filter that accepted no message, which stays so until one is added.
    last_miss: Match,
}

impl<M> Default for Held<M> {
    fn default() -> Self {
        let (entries, tables) = (VecDeque::new(), Vec::new());
        Self { entries, first: 0, count: 0, tables, uses: 0, last_miss: Match::NOTHING }
    }
}

impl<M> Held<M> {
    /// Adds a message whose `age` counts the messages that arrived before it, so it may be an old one.
    pub fn push(&mut self, age: u64, tag: u64, source: PeerId, message: M) {
        let entry = Entry { age, tag, source, message: Some(message) };
        (self.count, self.last_miss) = (self.count + 1, Match::NOTHING);
        if self.entries.back().is_none_or(|newest| newest.age <= age) {
            return self.entries.push_back(entry);
        }
        let index = self.entries.partition_point(|entry| entry.age < age);
        self.entries.insert(index, entry);
        let outdated = self.tables.iter_mut().filter(|it| it.next.len() > self.first + index);
        outdated.for_each(|table| table.reset(self.count));
    }

    /// The place of the oldest message that `filter` accepts.
    #[inline(always)]
    fn find(&mut self, filter: Match) -> Option<usize> {
        let Match { mask, tag, source } = &self.last_miss;
        if self.count == 0 || *tag == filter.tag && *mask == filter.mask && *source == filter.source
        {
            return None;
        }
        self.search(filter.copied())
    }

    #[inline(never)]
    fn search(&mut self, filter: Match) -> Option<usize> {
        // The first entry is never a gap.
        if self.entries.front().is_some_and(|oldest| filter.accepts(oldest.tag, oldest.source)) {
            return Some(self.first);
        }
        let table = self.table_for(filter.shape());
        let (table, entries, first) = (&mut self.tables[table], &self.entries, self.first);
        let is_gap = |place: usize| place < first || entries[place - first].message.is_none();
        let found = table.first(filter.key(), is_gap);
        let found = found
            .or_else(|| table.list_until(entries, first, |it| filter.accepts(it.tag, it.source)));
        if found.is_none() {
            self.last_miss = filter;
        }
        found
    }

    fn table_for(&mut self, shape: Shape) -> usize {
        let index =
            self.tables.iter().position(|table| table.shape == shape).unwrap_or_else(|| {
                if self.tables.len() == MOST_TABLES {
                    let stalest = self.tables.iter().map(|table| table.last_use).min();
                    self.tables.retain(|table| Some(table.last_use) != stalest);
                }
                self.tables.push(Table {
                    shape,
                    lists: ByKey::default(),
                    next: Vec::new(),
                    last_use: 0,
                });
                self.tables.len() - 1
            });
        self.uses += 1;
        self.tables[index].last_use = self.uses;
        index
    }

    fn remove(&mut self, place: usize) -> Option<M> {
        let message = self.entries.get_mut(place - self.first)?.message.take()?;
        self.count -= 1;
        while self.entries.pop_front_if(|entry| entry.message.is_none()).is_some() {
            self.first += 1;
        }
        // Rebuilding the tables then costs no more than the removals that led to it.
        if self.first + self.entries.len() > 2 * self.count + SPARE_GAPS {
            self.entries.retain(|entry| entry.message.is_some());
            self.first = 0;
            self.tables.iter_mut().for_each(|table| table.reset(self.count));
        }
        Some(message)
    }

    /// The oldest message that `filter` accepts.
    #[inline(always)]
    pub fn peek(&mut self, filter: Match) -> Option<&M> {
        let place = self.find(filter)?;
        self.entries[place - self.first].message.as_ref()
    }

    /// Removes the oldest message that `filter` accepts.
    #[inline(always)]
    pub fn take(&mut self, filter: Match) -> Option<M> {
        let place = self.find(filter)?;
        self.remove(place)
    }

    /// The place of the oldest message that both `filter` and `chosen` accept.
    fn find_chosen(&mut self, filter: Match, chosen: impl Fn(&M) -> bool) -> Option<usize> {
        let table = self.table_for(filter.shape());
        let (table, entries, first) = (&mut self.tables[table], &self.entries, self.first);
        table.list_until(entries, first, |_| false);
        let message = |place: usize| entries.get(place.checked_sub(first)?)?.message.as_ref();
        let oldest = table.first(filter.key(), |place| message(place).is_none());
        let next = |&place: &usize| Some(table.next[place]).filter(|&next| next != NOWHERE);
        std::iter::successors(oldest, next).find(|&place| message(place).is_some_and(&chosen))
    }

    /// Whether there is such a message.
    pub fn has_chosen(&mut self, filter: Match, chosen: impl Fn(&M) -> bool) -> bool {
        self.find_chosen(filter, chosen).is_some()
    }

    /// Removes that message.
    pub fn take_chosen(&mut self, filter: Match, chosen: impl Fn(&M) -> bool) -> Option<M> {
        let place = self.find_chosen(filter, chosen)?;
        self.remove(place)
    }
}
