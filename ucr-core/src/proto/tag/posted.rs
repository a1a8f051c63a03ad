//! Receives that wait for a message.
//!
//! Traffic mostly matches in order, so new receives stand in a plain line, whose front is tried.
//! One that a message passes over moves to the hash table for its shape of filter, once. A message
//! therefore costs one look-up for each shape, however many receives there are. Shapes beyond the
//! first few share one [`Trie`].

use std::collections::hash_map::Entry;
use ucr_transports::hint::unlikely;

use super::filter::{ByKey, Match, Pattern, Shape};
use super::trie::{Found, Trie, Usage};
use crate::proto::id::{OpId, PeerId};
use crate::proto::trim::{Trim, UNTIL_SWEEP};

/// Each table costs every message a look-up.
const MOST_TABLES: usize = 8;
/// Stands for no place in a list.
const NOWHERE: usize = usize::MAX;

#[derive(Clone, Copy)]
struct Receive {
    filter: Match,
    serial: u64,
    op: OpId,
}

/// The two circular lists that a receive is in once it has been passed over.
#[derive(Clone, Copy)]
enum List {
    OfFilter,
    OfSource,
}

#[derive(Clone, Copy)]
struct Links {
    older: u32,
    newer: u32,
}

#[derive(Clone, Copy)]
struct Listed {
    receive: Receive,
    /// By [`List`].
    links: [Links; 2],
    is_in_trie: bool,
}

/// Receives that were passed over, by their operation's index.
#[derive(Default)]
struct Lists(Vec<Listed>);

impl Lists {
    fn links(&mut self, list: List, place: usize) -> &mut Links {
        &mut self.0[place].links[list as usize]
    }

    /// Makes the receive at `place`, which is linked to itself, the newest of a list.
    fn append(&mut self, list: List, oldest: &mut usize, place: usize) {
        if *oldest == NOWHERE {
            *oldest = place;
            return;
        }
        let newest = std::mem::replace(&mut self.links(list, *oldest).older, place as u32);
        self.links(list, newest as usize).newer = place as u32;
        *self.links(list, place) = Links { older: newest, newer: *oldest as u32 };
    }

    fn unlink(&mut self, list: List, oldest: &mut usize, place: usize) {
        let Links { older, newer } = *self.links(list, place);
        self.links(list, older as usize).newer = newer;
        self.links(list, newer as usize).older = older;
        if *oldest == place {
            *oldest = if newer as usize == place { NOWHERE } else { newer as usize };
        }
    }

    /// The places in one source's list.
    fn of_source(&self, oldest: usize) -> impl Iterator<Item = usize> {
        let newer = move |&place: &usize| {
            Some(self.0[place].links[List::OfSource as usize].newer as usize)
                .filter(|&newer| newer != oldest)
        };
        std::iter::successors(Some(oldest).filter(|&it| it != NOWHERE), newer)
    }
}

/// A message's tag and source. No message has the default.
#[derive(PartialEq)]
struct Miss(u64, PeerId);

impl Default for Miss {
    fn default() -> Self {
        Self(0, PeerId::ANY)
    }
}

#[derive(Default)]
pub struct Posted {
    /// Those before `front` are gone. A plain vector is cheaper to walk than a deque.
    line: Vec<Receive>,
    front: usize,
    /// How many have been passed over, and wait in `listed`.
    passed: usize,
    /// The most since the last trim.
    most_passed: usize,
    listed: Lists,
    /// For each shape in use, the place of the oldest receive with each filter.
    tables: Vec<(Shape, ByKey<usize>)>,
    /// The places of the receives whose shape had no table, by their serial number.
    others: Trie<usize>,
    usage: Usage,
    /// By [`source_index`]: the place of the oldest receive that names the source.
    sources: Vec<usize>,
    /// Empty tables, kept so that traffic out of order allocates nothing.
    spare: Vec<ByKey<usize>>,
    /// The last message that no listed receive accepted, which stays so until one is added.
    last_miss: Miss,
    serial: u64,
}

/// The receives that name a peer end before it does, so its index is enough.
fn source_index(source: PeerId) -> usize {
    if source == PeerId::ANY { 0 } else { source.index() + 1 }
}

impl Posted {
    /// Returns the serial number that [`Self::remove`] needs.
    #[inline(always)]
    pub fn push(&mut self, filter: Match, op: OpId) -> u64 {
        self.serial += 1;
        self.line.push(Receive { filter, serial: self.serial, op });
        self.serial
    }

    /// How many receives no message has passed over.
    #[inline(always)]
    pub fn in_line(&self) -> usize {
        self.line.len() - self.front
    }

    /// False only if no receive accepts this message.
    #[inline(always)]
    pub fn may_accept(&self, tag: u64, source: PeerId) -> bool {
        unlikely(self.in_line() > 0) || self.may_have_passed(tag, source)
    }

    #[inline(always)]
    fn may_have_passed(&self, tag: u64, source: PeerId) -> bool {
        unlikely(self.passed > 0) && self.last_miss != Miss(tag, source)
    }

    /// Removes the oldest receive that accepts this message.
    #[inline(always)]
    pub fn take(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        if self.may_have_passed(tag, source)
            && let Some(op) = self.take_passed(tag, source)
        {
            return Some(op);
        }
        loop {
            let Receive { filter, op, .. } = *self.line.get(self.front)?;
            if filter.accepts(tag, source) {
                self.advance();
                return Some(op);
            }
            self.pass_over();
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.front += 1;
        if self.front == self.line.len() {
            self.front = 0;
            self.line.clear();
        } else if self.front.is_multiple_of(128) {
            self.close_up();
        }
    }

    /// Frees the room of those that are gone, once they are the majority.
    #[cold]
    fn close_up(&mut self) {
        if self.front * 2 > self.line.len() {
            self.line.drain(..std::mem::take(&mut self.front));
            self.line.trim(UNTIL_SWEEP);
        }
    }

    #[inline(never)]
    fn take_passed(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        let in_tables =
            self.tables.iter().filter_map(|(shape, it)| it.get(&shape.key(tag, source)));
        let other = (!self.others.is_empty())
            .then(|| self.others.get(self.others.oldest(Pattern::of_message(tag, source)).0?));
        let oldest =
            in_tables.chain(other.flatten()).min_by_key(|&&it| self.listed.0[it].receive.serial);
        let Some(&oldest) = oldest else {
            self.last_miss = Miss(tag, source);
            return None;
        };
        Some(self.unlist(oldest))
    }

    /// Moves the front of the line to the lists.
    #[inline(never)]
    fn pass_over(&mut self) {
        let receive @ Receive { filter, serial, op } = self.line[self.front];
        self.advance();
        let (place, table) = (op.index(), self.table_for(filter.shape()));
        let links = [Links { older: place as u32, newer: place as u32 }; 2];
        let listed = Listed { receive, links, is_in_trie: table.is_none() };
        self.listed.0.resize(self.listed.0.len().max(place + 1), listed);
        self.listed.0[place] = listed;
        match table {
            Some(table) => {
                let oldest = self.tables[table].1.entry(filter.key()).or_insert(NOWHERE);
                self.listed.append(List::OfFilter, oldest, place);
            }
            None => {
                self.usage.note(Pattern::of_filter(filter));
                self.others.insert(&self.usage, Pattern::of_filter(filter), serial, place);
            }
        }
        let source = source_index(filter.source);
        self.sources.resize(self.sources.len().max(source + 1), NOWHERE);
        self.listed.append(List::OfSource, &mut self.sources[source], place);
        (self.passed, self.last_miss) = (self.passed + 1, Miss::default());
        self.most_passed = self.most_passed.max(self.passed);
    }

    fn table_for(&mut self, shape: Shape) -> Option<usize> {
        self.tables.iter().position(|table| table.0 == shape).or_else(|| {
            (self.tables.len() < MOST_TABLES).then(|| {
                self.tables.push((shape, self.spare.pop().unwrap_or_default()));
                self.tables.len() - 1
            })
        })
    }

    fn unlist(&mut self, place: usize) -> OpId {
        let Listed { receive: Receive { filter, serial, op }, is_in_trie, .. } =
            self.listed.0[place];
        self.listed.unlink(List::OfSource, &mut self.sources[source_index(filter.source)], place);
        if is_in_trie {
            self.others.remove(Found { pattern: Pattern::of_filter(filter), order: serial });
        } else if let Some(table) = self.tables.iter().position(|it| it.0 == filter.shape()) {
            if let Entry::Occupied(mut oldest) = self.tables[table].1.entry(filter.key()) {
                self.listed.unlink(List::OfFilter, oldest.get_mut(), place);
                if *oldest.get() == NOWHERE {
                    oldest.remove();
                }
            }
            if self.tables[table].1.is_empty() {
                self.spare.push(self.tables.swap_remove(table).1);
            }
        }
        self.passed -= 1;
        // Otherwise it is long because of other operations, and the next receive would grow it again.
        if self.passed == 0 && self.most_passed > UNTIL_SWEEP.max(self.listed.0.len() / 8) {
            self.trim(UNTIL_SWEEP);
        }
        op
    }

    /// Removes a receive that is waiting here.
    pub fn remove(&mut self, serial: u64, op: OpId) {
        while self.line.get(self.front).is_some_and(|oldest| oldest.serial <= serial) {
            if self.line[self.front].serial == serial {
                return self.advance();
            } else if self.line.pop_if(|newest| newest.serial == serial).is_some() {
                return self.line.trim(UNTIL_SWEEP);
            }
            self.pass_over();
        }
        self.unlist(op.index());
    }

    pub fn len(&self) -> usize {
        self.passed + self.in_line()
    }

    /// The first `most` receives, oldest first.
    pub fn oldest(&self, most: usize) -> impl Iterator<Item = OpId> {
        let places =
            self.sources.iter().flat_map(|&oldest| self.listed.of_source(oldest).take(most));
        let mut passed = Vec::from_iter(places.map(|place| &self.listed.0[place].receive));
        passed.sort_unstable_by_key(|receive| receive.serial);
        passed.into_iter().chain(&self.line[self.front..]).take(most).map(|receive| receive.op)
    }

    /// The filter of a receive that is waiting here.
    pub fn filter_of(&self, serial: u64, op: OpId) -> Option<Match> {
        let line = &self.line[self.front..];
        match line.binary_search_by_key(&serial, |receive| receive.serial) {
            Ok(place) => Some(line[place].filter),
            Err(_) => self.listed.0.get(op.index()).map(|listed| listed.receive.filter),
        }
    }

    /// The receives whose filter names this source, which may be [`PeerId::ANY`], oldest first.
    pub fn naming(&mut self, source: PeerId) -> impl Iterator<Item = OpId> {
        // Each receive is listed once, whereas each peer's end would search the whole line.
        while self.in_line() > 0 {
            self.pass_over();
        }
        let oldest = self.sources.get(source_index(source)).copied().unwrap_or(NOWHERE);
        self.listed.of_source(oldest).map(|place| self.listed.0[place].receive.op)
    }
}

impl Trim for Posted {
    fn trim(&mut self, kept: usize) {
        self.line.trim(kept);
        self.most_passed = self.passed;
        let in_use = self.tables.iter_mut().map(|table| &mut table.1);
        in_use.chain(&mut self.spare).for_each(|table| table.trim(kept));
        if self.listed.0.len() > kept.max(4 * self.passed) {
            let last = self.sources.iter().flat_map(|&oldest| self.listed.of_source(oldest)).max();
            self.listed.0.truncate(last.map_or(0, |last| last + 1));
            self.listed.0.trim(kept);
        }
    }
}
