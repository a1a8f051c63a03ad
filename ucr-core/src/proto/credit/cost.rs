//! The unit of credit.

/// What a message counts against a share, or the size of a share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Of eager messages.
    pub bytes: usize,
    pub announcements: usize,
}

impl Cost {
    /// The bookkeeping that comes with each eager message that is held.
    const OVERHEAD_BYTES: usize = 128;
    /// What one announcement counts against the budget.
    pub(super) const ANNOUNCEMENT_BYTES: usize = 256;
    /// Enough for two announcements of the greatest cost.
    pub(super) const MINIMUM: Self = Self { bytes: 0, announcements: 32 };

    #[inline(always)]
    pub fn eager(len: usize) -> Self {
        Self { bytes: len + Self::OVERHEAD_BYTES, announcements: 0 }
    }

    /// An announcement with this many bytes of descriptions and header.
    #[inline]
    pub fn announcement(len: usize) -> Self {
        Self { bytes: 0, announcements: 1 + len / Self::OVERHEAD_BYTES }
    }

    #[inline(always)]
    pub(super) fn fits(self, limit: Self) -> bool {
        self.bytes <= limit.bytes && self.announcements <= limit.announcements
    }

    #[inline(always)]
    pub(super) fn zip(self, other: Self, combine: fn(usize, usize) -> usize) -> Self {
        let announcements = combine(self.announcements, other.announcements);
        Self { bytes: combine(self.bytes, other.bytes), announcements }
    }

    #[inline(always)]
    pub(super) fn plus(self, more: Self) -> Self {
        self.zip(more, usize::saturating_add)
    }

    #[inline(always)]
    pub(super) fn minus(self, less: Self) -> Self {
        self.zip(less, usize::saturating_sub)
    }

    pub(super) fn weight(self) -> usize {
        self.announcements.saturating_mul(Self::ANNOUNCEMENT_BYTES).saturating_add(self.bytes)
    }
}
