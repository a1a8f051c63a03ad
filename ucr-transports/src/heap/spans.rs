//! A set of free ranges in several arenas, with every operation in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

/// A range of one arena. Spans sort by their length first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub len: usize,
    /// The arena's address.
    pub arena: usize,
    pub offset: usize,
}

#[derive(Debug, Default)]
pub(super) struct Spans {
    /// Lengths, by arena and offset.
    by_place: BTreeMap<(usize, usize), usize>,
    by_len: BTreeSet<Span>,
    bytes: usize,
}

impl Spans {
    /// The sum of the lengths.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn add(&mut self, span: Span) {
        self.by_place.insert((span.arena, span.offset), span.len);
        self.by_len.insert(span);
        self.bytes += span.len;
    }

    pub fn remove(&mut self, span: Span) {
        self.by_place.remove(&(span.arena, span.offset));
        self.by_len.remove(&span);
        self.bytes -= span.len;
    }

    /// Adds a span, and returns what it has become by merging with its neighbours.
    pub fn insert(&mut self, mut span: Span) -> Span {
        let (arena, end) = (span.arena, span.offset + span.len);
        if let Some(&len) = self.by_place.get(&(arena, end)) {
            self.remove(Span { len, arena, offset: end });
            span.len += len;
        }
        if let Some((&(_, offset), &len)) =
            self.by_place.range((arena, 0)..(arena, span.offset)).next_back()
            && offset + len == span.offset
        {
            self.remove(Span { len, arena, offset });
            (span.offset, span.len) = (offset, span.len + len);
        }
        self.add(span);
        span
    }

    /// Takes `len` bytes from the front of the shortest span that has them.
    pub fn take(&mut self, len: usize) -> Option<Span> {
        let found = *self.by_len.range(Span { len, arena: 0, offset: 0 }..).next()?;
        self.remove(found);
        if found.len > len {
            self.add(Span { len: found.len - len, offset: found.offset + len, ..found });
        }
        Some(Span { len, ..found })
    }

    /// Takes spans, shortest first, until no more than `most` bytes are left.
    pub fn trim(&mut self, most: usize) -> Vec<Span> {
        let next = || {
            let span = *self.by_len.first().filter(|_| self.bytes() > most)?;
            self.remove(span);
            Some(span)
        };
        std::iter::from_fn(next).collect()
    }
}
