//! What a receive asks for, and how the queues of matching look that up.

use std::collections::HashMap;

use crate::proto::id::PeerId;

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
    /// Accepts no message.
    pub(super) const NOTHING: Self = Self { mask: 0, tag: 1, source: PeerId::ANY };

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

    /// A copy for a call that is rarely made. Passing the filter itself would have the common path
    /// keep it in memory, and reading that back in one piece stalls the CPU.
    #[inline(always)]
    pub(crate) fn copied(&self) -> Self {
        Self { mask: self.mask, tag: self.tag, source: self.source }
    }

    #[inline(always)]
    pub(super) fn key(&self) -> Key {
        key(self.tag, self.source)
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> Shape {
        Shape { mask: self.mask, any_source: self.source == PeerId::ANY }
    }
}

/// What a filter looks at. Of all filters with one shape, exactly one accepts a given message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    mask: u64,
    any_source: bool,
}

/// Tells apart the filters of one shape.
pub(super) type Key = u128;

/// A table by filters of one shape. Its seed is random, so a peer cannot aim tags at one bucket.
pub(super) type ByKey<V> = HashMap<Key, V, foldhash::fast::RandomState>;

#[inline(always)]
fn key(tag: u64, source: PeerId) -> Key {
    u128::from(tag) | u128::from(source.0) << 64
}

impl Shape {
    /// The key of the one filter of this shape that accepts the message.
    #[inline(always)]
    pub fn key(self, tag: u64, source: PeerId) -> Key {
        key(tag & self.mask, if self.any_source { PeerId::ANY } else { source })
    }
}

/// The bits of a tag and a source that a filter or a message needs to be ones, and zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pattern {
    ones: Key,
    zeros: Key,
}

impl Pattern {
    pub fn of_message(tag: u64, source: PeerId) -> Self {
        Self { ones: key(tag, source), zeros: !key(tag, source) }
    }

    pub fn of_filter(filter: Match) -> Self {
        let source_mask = if filter.source == PeerId::ANY { 0 } else { u64::MAX };
        let (mask, value) = (key(filter.mask, PeerId(source_mask)), filter.key());
        Self { ones: value & mask, zeros: !value & mask }
    }

    fn conflicts(self, other: Self) -> Key {
        self.ones & other.zeros | self.zeros & other.ones
    }

    pub fn agrees_with(self, other: Self) -> bool {
        self.conflicts(other) == 0
    }

    /// What both demand.
    pub fn shared_with(self, other: Self) -> Self {
        Self { ones: self.ones & other.ones, zeros: self.zeros & other.zeros }
    }

    /// 0 if it takes either value of a bit, 1 if it needs a zero, and 2 if it needs a one.
    pub fn demand(self, bit: u32) -> usize {
        (self.zeros >> bit & 1 | (self.ones >> bit & 1) << 1) as usize
    }

    pub fn ignored(self) -> Key {
        !(self.ones | self.zeros)
    }

    /// Bits of which the two demand different things: opposite ones if there are any, since a search
    /// then has only one of them to look at.
    pub fn bits_to_tell_from(self, other: Self) -> Key {
        match self.conflicts(other) {
            0 => self.ones ^ other.ones | self.zeros ^ other.zeros,
            conflicts => conflicts,
        }
    }
}
