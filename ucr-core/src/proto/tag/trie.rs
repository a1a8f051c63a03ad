//! Finding the oldest of many patterns that agrees with another, whatever their masks.
//!
//! A hash table serves one shape of filter. This serves all at once, at the price of a walk down a
//! tree, and takes entries in any order. Each fork tests one bit, and the search skips every subtree
//! that disagrees as a whole or has nothing older than what has been found.

use std::collections::BTreeMap;

use super::filter::{Key, Pattern};

enum Branches<V> {
    /// Entries with one and the same pattern, by their order.
    Leaf(BTreeMap<u64, V>),
    /// By what they demand of the bit: nothing, a zero or a one. At least two of them exist.
    Fork { bit: u32, children: [Trie<V>; 3] },
}

struct Node<V> {
    /// What all the entries below demand.
    common: Pattern,
    oldest: u64,
    branches: Branches<V>,
}

/// No path tests a bit twice, so it is at most as deep as a pattern has bits.
pub struct Trie<V>(Option<Box<Node<V>>>);

impl<V> Default for Trie<V> {
    fn default() -> Self {
        Self(None)
    }
}

/// How many filters have ignored each bit. A search has to go both ways at a fork on such a bit.
#[derive(Default)]
pub struct Usage(Vec<u64>);

impl Usage {
    pub fn note(&mut self, filter: Pattern) {
        self.0.resize(Key::BITS as usize, 0);
        bits(filter.ignored()).for_each(|bit| self.0[bit as usize] += 1);
    }

    /// The one of these bits that is ignored least.
    fn choose(&self, candidates: Key) -> Option<u32> {
        bits(candidates).min_by_key(|&bit| self.0.get(bit as usize))
    }
}

fn bits(set: Key) -> impl Iterator<Item = u32> {
    let rests = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(Key::trailing_zeros)
}

/// Names an entry.
#[derive(Clone, Copy)]
pub struct Found {
    pub pattern: Pattern,
    pub order: u64,
}

impl<V> Trie<V> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Adds entries to `list` until that has `most`.
    pub fn list<'a>(&'a self, most: usize, list: &mut Vec<&'a V>) {
        match self.0.as_ref().filter(|_| list.len() < most).map(|node| &node.branches) {
            Some(Branches::Leaf(entries)) => list.extend(entries.values().take(most - list.len())),
            Some(Branches::Fork { children, .. }) => {
                children.iter().for_each(|child| child.list(most, list));
            }
            None => {}
        }
    }

    /// No two entries may have the same `order`.
    pub fn insert(&mut self, usage: &Usage, pattern: Pattern, order: u64, value: V) {
        let Some(node) = &mut self.0 else {
            let branches = Branches::Leaf(BTreeMap::from([(order, value)]));
            self.0 = Some(Box::new(Node { common: pattern, oldest: order, branches }));
            return;
        };
        let (common, oldest) = (node.common.shared_with(pattern), node.oldest.min(order));
        match &mut node.branches {
            Branches::Fork { bit, children } => {
                children[pattern.demand(*bit)].insert(usage, pattern, order, value);
            }
            Branches::Leaf(entries) => match usage.choose(node.common.bits_to_tell_from(pattern)) {
                None => _ = entries.insert(order, value),
                Some(bit) => {
                    let (mut children, place) = (<[Self; 3]>::default(), node.common.demand(bit));
                    children[pattern.demand(bit)].insert(usage, pattern, order, value);
                    children[place] = std::mem::take(self);
                    let branches = Branches::Fork { bit, children };
                    self.0 = Some(Box::new(Node { common, oldest, branches }));
                    return;
                }
            },
        }
        (node.common, node.oldest) = (common, oldest);
    }

    pub fn get(&self, at: Found) -> Option<&V> {
        match &self.0.as_ref()?.branches {
            Branches::Leaf(entries) => entries.get(&at.order),
            Branches::Fork { bit, children } => children[at.pattern.demand(*bit)].get(at),
        }
    }

    pub fn remove(&mut self, at: Found) -> Option<V> {
        let node = self.0.as_mut()?;
        match &mut node.branches {
            Branches::Leaf(entries) => {
                let value = entries.remove(&at.order);
                match entries.first_key_value() {
                    Some((&oldest, _)) => node.oldest = oldest,
                    None => self.0 = None,
                }
                value
            }
            Branches::Fork { bit, children } => {
                let value = children[at.pattern.demand(*bit)].remove(at);
                let mut left = children.iter_mut().filter(|child| !child.is_empty());
                if let (Some(only), None) = (left.next(), left.next()) {
                    *self = std::mem::take(only);
                    return value;
                }
                let summaries =
                    children.iter().flat_map(|it| &it.0).map(|it| (it.common, it.oldest));
                (node.common, node.oldest) = summaries
                    .reduce(|one, other| (one.0.shared_with(other.0), one.1.min(other.1)))?;
                value
            }
        }
    }

    /// The entry of the lowest order that agrees with `wanted`, and how many nodes it took to find that.
    pub fn oldest(&self, wanted: Pattern) -> (Option<Found>, usize) {
        let mut best = None;
        let visits = self.search(wanted, &mut best);
        #[cfg(test)]
        VISITS.set(VISITS.get() + visits as u64);
        (best, visits)
    }

    fn search(&self, wanted: Pattern, best: &mut Option<Found>) -> usize {
        let Some(node) = &self.0 else { return 0 };
        if !node.common.agrees_with(wanted) || best.is_some_and(|it| it.order < node.oldest) {
            return 1;
        }
        let Branches::Fork { children, .. } = &node.branches else {
            *best = Some(Found { pattern: node.common, order: node.oldest });
            return 1;
        };
        let mut children = children.each_ref();
        children.sort_unstable_by_key(|child| child.0.as_ref().map(|it| it.oldest));
        1 + children.into_iter().map(|child| child.search(wanted, best)).sum::<usize>()
    }
}

#[cfg(test)]
thread_local! {
    /// The nodes that searches have looked at.
    pub static VISITS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}
