//! Receives that wait for a message.
//!
//! Traffic mostly matches in order, so new receives stand in a plain line, whose front is tried.
//! One that a message passes over moves to a hash table, once. A message therefore costs one look-up
//! for each shape of filter in those tables, however many receives there are.

use std::collections::hash_map::Entry;

use super::filter::{ByKey, Match, Shape};
use crate::proto::id::{OpId, PeerId};

#[derive(Clone, Copy)]
struct Receive {
    filter: Match,
    serial: u64,
    op: OpId,
}

/// A receive that was passed over, in a circular list of those with the same filter.
#[derive(Clone, Copy)]
struct Listed {
    receive: Receive,
    older: usize,
    newer: usize,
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
    /// For each shape in use, the place in `listed` of the oldest receive with each filter.
    tables: Vec<(Shape, ByKey<usize>)>,
    /// By the operation's index.
    listed: Vec<Listed>,
    /// Empty tables, kept so that traffic out of order allocates nothing.
    spare: Vec<ByKey<usize>>,
    /// The last message that no receive in the tables accepted, which stays so until one is added.
    last_miss: Miss,
    serial: u64,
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

    /// Removes the oldest receive that accepts this message.
    #[inline(always)]
    pub fn take(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        if !self.tables.is_empty()
            && self.last_miss != Miss(tag, source)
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
        }
    }

    #[inline(never)]
    fn take_passed(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        let candidates =
            self.tables.iter().filter_map(|(shape, it)| it.get(&shape.key(tag, source)));
        let Some(&oldest) = candidates.min_by_key(|&&place| self.listed[place].receive.serial)
        else {
            self.last_miss = Miss(tag, source);
            return None;
        };
        self.unlist(oldest);
        Some(self.listed[oldest].receive.op)
    }

    /// Moves the front of the line to its table.
    #[inline(never)]
    fn pass_over(&mut self) {
        let receive = self.line[self.front];
        self.advance();
        let (place, shape) = (receive.op.index(), receive.filter.shape());
        let mut listed = Listed { receive, older: place, newer: place };
        self.listed.resize(self.listed.len().max(place + 1), listed);
        let table = self.tables.iter().position(|table| table.0 == shape).unwrap_or_else(|| {
            self.tables.push((shape, self.spare.pop().unwrap_or_default()));
            self.tables.len() - 1
        });
        let oldest = *self.tables[table].1.entry(receive.filter.key()).or_insert(place);
        if oldest != place {
            let newest = std::mem::replace(&mut self.listed[oldest].older, place);
            self.listed[newest].newer = place;
            (listed.older, listed.newer) = (newest, oldest);
        }
        (self.listed[place], self.last_miss) = (listed, Miss::default());
    }

    fn unlist(&mut self, place: usize) {
        let Listed { receive: Receive { filter, .. }, older, newer } = self.listed[place];
        self.listed[older].newer = newer;
        self.listed[newer].older = older;
        let Some(table) = self.tables.iter().position(|it| it.0 == filter.shape()) else { return };
        match self.tables[table].1.entry(filter.key()) {
            Entry::Occupied(oldest) if newer == place => _ = oldest.remove(),
            Entry::Occupied(mut oldest) if *oldest.get() == place => _ = oldest.insert(newer),
            _ => {}
        }
        if self.tables[table].1.is_empty() {
            self.spare.push(self.tables.swap_remove(table).1);
        }
    }

    /// Removes a receive that is waiting here.
    pub fn remove(&mut self, serial: u64, op: OpId) {
        while self.line.get(self.front).is_some_and(|oldest| oldest.serial <= serial) {
            if self.line[self.front].serial == serial {
                return self.advance();
            } else if self.line.pop_if(|newest| newest.serial == serial).is_some() {
                return;
            }
            self.pass_over();
        }
        self.unlist(op.index());
    }

    /// The receives whose filter names this source, which may be [`PeerId::ANY`], oldest first.
    pub fn naming(&self, source: PeerId) -> Vec<OpId> {
        let mut found = Vec::new();
        for (_, table) in &self.tables {
            for &oldest in
                table.values().filter(|&&it| self.listed[it].receive.filter.source == source)
            {
                let next =
                    |&place: &usize| Some(self.listed[place].newer).filter(|&it| it != oldest);
                found.extend(
                    std::iter::successors(Some(oldest), next).map(|it| self.listed[it].receive),
                );
            }
        }
        found.sort_unstable_by_key(|receive| receive.serial);
        found.extend(self.line[self.front..].iter().filter(|it| it.filter.source == source));
        found.into_iter().map(|receive| receive.op).collect()
    }
}
