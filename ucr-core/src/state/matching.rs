//! Pairs messages with receives, oldest first.
//!
//! Traffic mostly matches in order, so each queue keeps its newest entries in a plain deque and
//! tries the front. Only entries that get passed over move to an index, each at most once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::id::{OpId, PeerId};

/// Which messages a receive takes.
///
/// ```
/// # use ucr_core as ucr;
/// // Any message whose upper half is 7, whatever the lower half.
/// let wanted = ucr::Match::masked(7 << 32, 0xffff_ffff_0000_0000);
/// assert_ne!(wanted, ucr::Match::any());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[must_use]
pub struct Match {
    pub(crate) mask: u64,
    /// Has no bit outside the mask.
    pub(crate) tag: u64,
    pub(crate) source: PeerId,
}

impl Match {
    /// Every message.
    #[inline]
    pub const fn any() -> Self {
        Self::masked(0, 0)
    }

    /// Messages with this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tag equals `tag` in the bits that `mask` has set.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { mask, tag: tag & mask, source: PeerId::ANY }
    }

    /// Only from one peer, given as `&Endpoint` or [`PeerId`]. The receive fails if that peer does.
    #[inline]
    pub fn from(self, peer: impl Into<PeerId>) -> Self {
        Self { source: peer.into(), ..self }
    }

    #[inline(always)]
    pub(crate) fn accepts(&self, tag: u64, source: PeerId) -> bool {
        tag & self.mask == self.tag && (self.source == source || self.source == PeerId::ANY)
    }

    fn shape(&self) -> Shape {
        Shape { mask: self.mask, any_source: self.source == PeerId::ANY }
    }
}

/// What a filter looks at. Of all filters with one shape, exactly one accepts a given message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    mask: u64,
    any_source: bool,
}

impl Shape {
    fn filter(self, tag: u64, source: PeerId) -> Match {
        Match::masked(tag, self.mask).from(if self.any_source { PeerId::ANY } else { source })
    }
}

/// Receives that wait for a message.
#[derive(Default)]
pub struct Posted {
    /// Those before `front` are gone. A plain vector is cheaper to walk than a deque.
    fresh: Vec<(Match, u64, OpId)>,
    front: usize,
    passed: BTreeMap<(Match, u64), OpId>,
    /// How many of `passed` have each shape.
    shapes: BTreeMap<Shape, usize>,
    serial: u64,
}

impl Posted {
    /// Returns the serial number that [`Self::remove`] needs.
    #[inline(always)]
    pub fn push(&mut self, filter: Match, op: OpId) -> u64 {
        self.serial += 1;
        self.fresh.push((filter, self.serial, op));
        self.serial
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.passed.is_empty()
    }

    /// The oldest receives, or none if some have been passed over.
    #[inline(always)]
    pub fn in_order(&self) -> &[(Match, u64, OpId)] {
        if self.passed.is_empty() { &self.fresh[self.front..] } else { &[] }
    }

    /// Removes the first `count` of [`Self::in_order`].
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.front += count;
        if self.front == self.fresh.len() {
            self.front = 0;
            self.fresh.clear();
        } else if self.front > 64 && self.front * 2 > self.fresh.len() {
            self.fresh.drain(..std::mem::take(&mut self.front));
        }
    }

    /// Removes the oldest receive that accepts this message.
    #[inline(always)]
    pub fn take(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        match self.in_order().first() {
            Some(&(filter, _, op)) if filter.accepts(tag, source) => {
                self.skip(1);
                Some(op)
            }
            _ => self.search(tag, source),
        }
    }

    fn pop(&mut self) -> Option<(Match, u64, OpId)> {
        let oldest = *self.fresh.get(self.front)?;
        self.skip(1);
        Some(oldest)
    }

    fn pass_over(&mut self, (filter, serial, op): (Match, u64, OpId)) {
        self.passed.insert((filter, serial), op);
        *self.shapes.entry(filter.shape()).or_default() += 1;
    }

    fn search(&mut self, tag: u64, source: PeerId) -> Option<OpId> {
        let oldest = |shape: &Shape| {
            let filter = shape.filter(tag, source);
            self.passed.range((filter, 0)..=(filter, u64::MAX)).next().map(|(&key, _)| key)
        };
        if let Some((filter, serial)) =
            self.shapes.keys().filter_map(oldest).min_by_key(|key| key.1)
        {
            return self.remove(filter, serial);
        }
        loop {
            match self.pop()? {
                (filter, _, op) if filter.accepts(tag, source) => return Some(op),
                other => self.pass_over(other),
            }
        }
    }

    pub fn remove(&mut self, filter: Match, serial: u64) -> Option<OpId> {
        if let Some((.., op)) = self.fresh.pop_if(|newest| newest.1 == serial) {
            self.skip(0);
            return Some(op);
        }
        while self.fresh.get(self.front).is_some_and(|oldest| oldest.1 <= serial) {
            match self.pop()? {
                (_, found, op) if found == serial => return Some(op),
                other => self.pass_over(other),
            }
        }
        let op = self.passed.remove(&(filter, serial))?;
        match self.shapes.get_mut(&filter.shape()) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.shapes.remove(&filter.shape()),
        }
        Some(op)
    }
}

/// Each shape that receives ask for gets its own index, up to this many.
const INDEXED_SHAPES: usize = 8;

struct Entry<M> {
    age: u64,
    tag: u64,
    source: PeerId,
    message: M,
}

/// Messages that wait for a receive.
pub struct Unexpected<M> {
    fresh: VecDeque<Entry<M>>,
    /// By age. All are older than those in `fresh`.
    passed: BTreeMap<u64, Entry<M>>,
    shapes: Vec<Shape>,
    index: BTreeSet<(Match, u64)>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self {
            fresh: VecDeque::new(),
            passed: BTreeMap::new(),
            shapes: Vec::new(),
            index: BTreeSet::new(),
        }
    }
}

/// Where [`Unexpected::find`] found a message.
#[derive(Clone, Copy)]
enum Place {
    Front,
    Passed(u64),
}

impl<M> Unexpected<M> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.passed.is_empty()
    }

    /// Adds a message whose `age` counts the messages that arrived before it, so it may be an old one.
    pub fn push(&mut self, age: u64, tag: u64, source: PeerId, message: M) {
        let entry = Entry { age, tag, source, message };
        let newest = self.fresh.back().or(self.passed.values().next_back());
        if newest.is_none_or(|newest| newest.age < age) {
            return self.fresh.push_back(entry);
        }
        while self.pass_over_front().is_some() {}
        self.file(entry);
    }

    fn file(&mut self, entry: Entry<M>) {
        self.index.extend(
            self.shapes.iter().map(|shape| (shape.filter(entry.tag, entry.source), entry.age)),
        );
        self.passed.insert(entry.age, entry);
    }

    fn pass_over_front(&mut self) -> Option<()> {
        self.fresh.pop_front().map(|entry| self.file(entry))
    }

    /// The ages of the passed-over messages that `filter` accepts, oldest first.
    fn ages(&mut self, filter: Match) -> impl Iterator<Item = u64> {
        let shape = filter.shape();
        if !self.shapes.contains(&shape) {
            if self.shapes.len() == INDEXED_SHAPES {
                let evicted = self.shapes.remove(0);
                self.index.retain(|(filter, _)| filter.shape() != evicted);
            }
            self.shapes.push(shape);
            self.index.extend(
                self.passed
                    .iter()
                    .map(|(&age, entry)| (shape.filter(entry.tag, entry.source), age)),
            );
        }
        self.index.range((filter, u64::MIN)..=(filter, u64::MAX)).map(|&(_, age)| age)
    }

    fn find(&mut self, filter: Match) -> Option<Place> {
        if !self.passed.is_empty()
            && let Some(age) = self.ages(filter).next()
        {
            return Some(Place::Passed(age));
        }
        while !self.fresh.front().is_some_and(|entry| filter.accepts(entry.tag, entry.source)) {
            self.pass_over_front()?;
        }
        Some(Place::Front)
    }

    fn unfile(&mut self, age: u64) -> Option<M> {
        let entry = self.passed.remove(&age)?;
        for shape in &self.shapes {
            self.index.remove(&(shape.filter(entry.tag, entry.source), age));
        }
        Some(entry.message)
    }

    /// The oldest message that `filter` accepts.
    pub fn peek(&mut self, filter: Match) -> Option<&M> {
        let entry = match self.find(filter)? {
            Place::Front => self.fresh.front(),
            Place::Passed(age) => self.passed.get(&age),
        };
        entry.map(|entry| &entry.message)
    }

    /// Removes the oldest message that `filter` accepts.
    pub fn take(&mut self, filter: Match) -> Option<M> {
        match self.find(filter)? {
            Place::Front => self.fresh.pop_front().map(|entry| entry.message),
            Place::Passed(age) => self.unfile(age),
        }
    }

    /// Removes up to `most` messages that `filter` and `chosen` accept.
    pub fn extract(&mut self, filter: Match, most: usize, chosen: impl Fn(&M) -> bool) -> Vec<M> {
        while self.pass_over_front().is_some() {}
        _ = self.ages(filter);
        let ages = self.index.range((filter, u64::MIN)..=(filter, u64::MAX)).map(|&(_, age)| age);
        let ages: Vec<_> =
            ages.filter(|age| chosen(&self.passed[age].message)).take(most).collect();
        ages.into_iter().filter_map(|age| self.unfile(age)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn both_queues_agree_with_a_linear_search(
            steps in prop::collection::vec((0..7, 0..8u64, 0..8u64, 0..3u64), 1..300),
        ) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receives, mut messages) = (Vec::<(Match, u64, OpId)>::new(), Vec::new());
            let mut taken = Vec::new();
            for (id, (action, tag, mask, source)) in (0..).zip(steps) {
                let filter = Match::masked(tag, mask).from(if source == 2 { PeerId::ANY } else { PeerId(source) });
                let source = PeerId(source % 2);
                match action {
                    0 => receives.push((filter, posted.push(filter, OpId(id)), OpId(id))),
                    1 => {
                        let oldest = receives.iter().position(|receive| receive.0.accepts(tag, source));
                        prop_assert_eq!(posted.take(tag, source), oldest.map(|at| receives.remove(at).2));
                    }
                    2 if !receives.is_empty() => {
                        let (filter, serial, op) = receives.remove(tag as usize % receives.len());
                        prop_assert_eq!(posted.remove(filter, serial), Some(op));
                    }
                    3 | 4 => {
                        unexpected.push(id, tag, source, id);
                        messages.push((tag, source, id));
                    }
                    5 if !taken.is_empty() => {
                        let (tag, source, id) = taken.swap_remove(0);
                        unexpected.push(id, tag, source, id);
                        messages.push((tag, source, id));
                        messages.sort_by_key(|message| message.2);
                    }
                    _ => {
                        let oldest = messages.iter().position(|message| filter.accepts(message.0, message.1));
                        let oldest = oldest.map(|at| messages.remove(at));
                        prop_assert_eq!(unexpected.take(filter), oldest.map(|message| message.2));
                        taken.extend(oldest);
                    }
                }
            }
        }
    }
}
