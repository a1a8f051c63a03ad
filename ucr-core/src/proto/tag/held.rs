//! Messages that wait for a receive.
//!
//! They stand in the order of their arrival. Each shape of filter has a hash table of the messages
//! that receives of that shape have passed over, and looks only at newer ones directly. So a receive
//! costs one look-up however many messages there are, and a message is listed once for each shape.
//! Shapes beyond the first few share one [`Trie`], and so do messages that return out of their order.

use std::collections::VecDeque;
use ucr_transports::hint::unlikely;

use super::filter::{ByKey, Key, Match, Pattern, Shape};
use super::trie::{Found, Trie, Usage};
use crate::proto::id::PeerId;
use crate::proto::trim::{Trim, UNTIL_SWEEP};

/// Each table costs memory for every message.
const MOST_TABLES: usize = 8;
/// What a search of a trie takes whose forks suit the filter.
const USUAL_VISITS: usize = 48;
/// The gaps that messages have left are closed when they outnumber the messages by this many.
const SPARE_GAPS: usize = 64;

struct Entry<M> {
    age: u64,
    tag: u64,
    source: PeerId,
    /// `None` in a gap.
    message: Option<M>,
}

impl<M> Entry<M> {
    fn pattern(&self) -> Pattern {
        Pattern::of_message(self.tag, self.source)
    }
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
    /// It has been searched since the gaps were last closed.
    is_used: bool,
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
        self.is_used = false;
        self.lists.clear();
        self.lists.shrink_to(4 * (count + SPARE_GAPS));
        self.next.clear();
        self.next.shrink_to(4 * (count + SPARE_GAPS));
    }
}

/// Where a message is.
#[derive(Clone, Copy)]
enum Place {
    InLine(usize),
    Returned(Found),
}

pub struct Held<M> {
    entries: VecDeque<Entry<M>>,
    /// The place of the first entry. A place names one message until the gaps are closed.
    first: usize,
    /// Messages that are older than the newest entry was when they came, by their age.
    returned: Trie<M>,
    /// The messages of both kinds, and those that are in `returned`.
    count: usize,
    returned_count: usize,
    tables: Vec<Table>,
    /// For the shapes that have no table: the places of the entries before `unlisted`.
    others: Trie<()>,
    unlisted: usize,
    /// The filters that have searched it, and the nodes that they have visited beyond a usual number.
    usage: Usage,
    detours: usize,
    /// The last filter that accepted no message, which stays so until one is added.
    last_miss: Match,
}

impl<M> Default for Held<M> {
    fn default() -> Self {
        let (entries, first, returned, count, returned_count, tables) = Default::default();
        let (others, unlisted, usage, detours) = Default::default();
        let last_miss = Match::NOTHING;
        Self {
            entries,
            first,
            returned,
            count,
            returned_count,
            tables,
            others,
            unlisted,
            usage,
            detours,
            last_miss,
        }
    }
}

impl<M> Held<M> {
    pub fn len(&self) -> usize {
        self.count
    }

    /// The `most` oldest messages in line, and as many of those that have returned.
    pub fn some_oldest(&self, most: usize) -> Vec<&M> {
        let mut some = Vec::new();
        self.returned.list(most, &mut some);
        some.extend(self.entries.iter().filter_map(|entry| entry.message.as_ref()).take(most));
        some
    }

    /// Makes room for further messages. False if there is no memory for that.
    pub fn reserve(&mut self, count: usize) -> bool {
        self.entries.try_reserve(count).is_ok()
    }

    /// Adds a message whose `age` counts the messages that arrived before it, so it may be an old one.
    pub fn push(&mut self, age: u64, tag: u64, source: PeerId, message: M) {
        (self.count, self.last_miss) = (self.count + 1, Match::NOTHING);
        if self.entries.back().is_none_or(|newest| newest.age < age) {
            return self.entries.push_back(Entry { age, tag, source, message: Some(message) });
        }
        self.returned.insert(&self.usage, Pattern::of_message(tag, source), age, message);
        self.returned_count += 1;
    }

    /// False only if no message is held that `filter` accepts.
    #[inline(always)]
    fn may_have(&self, filter: Match) -> bool {
        let Match { mask, tag, source } = &self.last_miss;
        unlikely(self.count > 0)
            && !(*tag == filter.tag && *mask == filter.mask && *source == filter.source)
    }

    /// The place of the oldest message that `filter` accepts.
    #[inline(always)]
    fn find(&mut self, filter: Match) -> Option<Place> {
        let in_line = self.search_line(filter);
        let returned = (!self.returned.is_empty()).then(|| self.search_returned(filter, in_line));
        let found = returned.flatten().map(Place::Returned).or(in_line.map(Place::InLine));
        if found.is_none() {
            self.last_miss = filter;
        }
        found
    }

    /// The oldest returned message that `filter` accepts, unless the entry `in_line` is older.
    #[cold]
    fn search_returned(&self, filter: Match, in_line: Option<usize>) -> Option<Found> {
        let rival = in_line.map_or(u64::MAX, |place| self.entries[place - self.first].age);
        self.returned.oldest(Pattern::of_filter(filter)).0.filter(|found| found.order < rival)
    }

    #[inline(always)]
    fn search_line(&mut self, filter: Match) -> Option<usize> {
        // The first entry is never a gap.
        let oldest = self.entries.front()?;
        if filter.accepts(oldest.tag, oldest.source) {
            return Some(self.first);
        }
        self.search_passed(filter.copied())
    }

    #[inline(never)]
    fn search_passed(&mut self, filter: Match) -> Option<usize> {
        let Some(table) = self.table_for(filter.shape()) else { return self.search_others(filter) };
        let (table, entries, first) = (&mut self.tables[table], &self.entries, self.first);
        table.is_used = true;
        let is_gap = |place: usize| place < first || entries[place - first].message.is_none();
        table
            .first(filter.key(), is_gap)
            .or_else(|| table.list_until(entries, first, |it| filter.accepts(it.tag, it.source)))
    }

    fn table_for(&mut self, shape: Shape) -> Option<usize> {
        self.tables.iter().position(|table| table.shape == shape).or_else(|| {
            let (lists, next) = Default::default();
            (self.tables.len() < MOST_TABLES).then(|| {
                self.tables.push(Table { shape, lists, next, is_used: true });
                self.tables.len() - 1
            })
        })
    }

    /// Does for a shape without a table what that would: it lists only the messages that it passes over.
    fn search_others(&mut self, filter: Match) -> Option<usize> {
        self.usage.note(Pattern::of_filter(filter));
        if self.detours > USUAL_VISITS * self.entries.len() {
            // Its forks suit earlier filters, and making it anew costs less than that has by now.
            (self.others, self.unlisted, self.detours) = Default::default();
        }
        let (found, visits) = self.others.oldest(Pattern::of_filter(filter));
        self.detours += visits.saturating_sub(USUAL_VISITS);
        if let Some(found) = found {
            return Some(found.order as usize);
        }
        self.unlisted = self.unlisted.max(self.first);
        loop {
            let entry = self.entries.get(self.unlisted - self.first)?;
            if entry.message.is_some() && filter.accepts(entry.tag, entry.source) {
                return Some(self.unlisted);
            } else if entry.message.is_some() {
                self.others.insert(&self.usage, entry.pattern(), self.unlisted as u64, ());
            }
            self.unlisted += 1;
        }
    }

    #[inline(always)]
    fn get(&self, place: Place) -> Option<&M> {
        match place {
            Place::InLine(place) => self.entries[place - self.first].message.as_ref(),
            Place::Returned(found) => self.returned.get(found),
        }
    }

    #[inline(always)]
    fn remove(&mut self, place: Place) -> Option<M> {
        self.count -= 1;
        let place = match place {
            Place::InLine(place) => place,
            Place::Returned(found) => {
                self.returned_count -= 1;
                return self.returned.remove(found);
            }
        };
        let entry = &mut self.entries[place - self.first];
        if place < self.unlisted {
            self.others.remove(Found { pattern: entry.pattern(), order: place as u64 });
        }
        let message = entry.message.take();
        while self.entries.pop_front_if(|entry| entry.message.is_none()).is_some() {
            self.first += 1;
        }
        // Rebuilding the tables then costs no more than the removals that led to it.
        if self.first + self.entries.len() > 2 * (self.count - self.returned_count) + SPARE_GAPS {
            self.close_gaps();
        }
        message
    }

    #[inline(never)]
    fn close_gaps(&mut self) {
        self.entries.retain(|entry| entry.message.is_some());
        self.entries.trim(UNTIL_SWEEP);
        (self.first, self.others, self.unlisted) = Default::default();
        if self.tables.len() == MOST_TABLES {
            self.tables.retain(|table| table.is_used);
        }
        self.tables.iter_mut().for_each(|table| table.reset(self.entries.len()));
    }

    /// The oldest message that `filter` accepts.
    #[inline(always)]
    pub fn peek(&mut self, filter: Match) -> Option<&M> {
        self.may_have(filter).then(|| self.get_oldest(filter.tag, filter.mask, filter.source))?
    }

    /// The filter comes in words, or the caller would store it before it knows that it has to call.
    #[inline(never)]
    fn get_oldest(&mut self, tag: u64, mask: u64, source: PeerId) -> Option<&M> {
        self.find(Match { mask, tag, source }).and_then(|place| self.get(place))
    }

    /// Removes the oldest message that `filter` accepts.
    #[inline(always)]
    pub fn take(&mut self, filter: Match) -> Option<M> {
        self.may_have(filter).then(|| self.remove_oldest(filter.copied()))?
    }

    #[inline(never)]
    fn remove_oldest(&mut self, filter: Match) -> Option<M> {
        self.find(filter).and_then(|place| self.remove(place))
    }

    fn find_aged(&self, age: u64, tag: u64, source: PeerId) -> Option<Place> {
        let index = self.entries.binary_search_by_key(&age, |entry| entry.age);
        let in_line = index.ok().map(|index| Place::InLine(self.first + index));
        let returned = Found { pattern: Pattern::of_message(tag, source), order: age };
        in_line.into_iter().chain([Place::Returned(returned)]).find(|&it| self.get(it).is_some())
    }

    /// Whether the message that was added with this age, tag and source is still here.
    pub fn has_aged(&self, age: u64, tag: u64, source: PeerId) -> bool {
        self.find_aged(age, tag, source).is_some()
    }

    /// Removes that message.
    pub fn take_aged(&mut self, age: u64, tag: u64, source: PeerId) -> Option<M> {
        self.find_aged(age, tag, source).and_then(|place| self.remove(place))
    }
}

impl<M> Trim for Held<M> {
    fn trim(&mut self, kept: usize) {
        self.entries.trim(kept);
    }
}
