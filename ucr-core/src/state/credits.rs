//! Limits on what one sender can make a receiver hold.

/// What a message counts against the two limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Against `UCR_EAGER_LIMIT`.
    pub bytes: usize,
    /// Against `UCR_UNEXPECTED_LIMIT`.
    pub announcements: usize,
}

impl Cost {
    /// The bookkeeping that comes with each held message.
    const OVERHEAD_BYTES: usize = 128;

    #[inline(always)]
    pub fn eager(len: usize) -> Self {
        Self::eager_batch(1, len)
    }

    #[inline(always)]
    pub fn eager_batch(messages: usize, bytes: usize) -> Self {
        Self { bytes: bytes + messages * Self::OVERHEAD_BYTES, announcements: 0 }
    }

    #[inline]
    pub fn announcement(header_len: usize) -> Self {
        Self { bytes: 0, announcements: 1 + header_len / Self::OVERHEAD_BYTES }
    }

    #[inline(always)]
    pub fn fits(self, limit: Self) -> bool {
        self.bytes <= limit.bytes && self.announcements <= limit.announcements
    }

    #[inline(always)]
    pub fn add(&mut self, more: Self) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.announcements = self.announcements.saturating_add(more.announcements);
    }

    #[inline(always)]
    pub fn subtract(&mut self, less: Self) {
        self.bytes -= less.bytes;
        self.announcements -= less.announcements;
    }
}

/// The accounts with one peer.
#[derive(Debug, Default)]
pub struct Credits {
    /// What this side may still send.
    pub available: Cost,
    /// What this side holds of the peer's.
    pub held: Cost,
    /// What it has let go of, but not yet said.
    pub owed: Cost,
    /// Credit goes back in portions of this size.
    pub portion: Cost,
}

impl Credits {
    pub fn new(own_limit: Cost, peer_limit: Cost) -> Self {
        // The caps keep credit flowing under a huge limit, which `inf` is.
        let (bytes, announcements) =
            ((own_limit.bytes / 8).min(2 << 20), (own_limit.announcements / 8).min(1024));
        Self { available: peer_limit, portion: Cost { bytes, announcements }, ..Self::default() }
    }

    /// Lets go of a message. True if it is time to tell the sender.
    #[inline(always)]
    pub fn repay(&mut self, cost: Cost) -> bool {
        // Neither sum can overflow, since both start again past their portion.
        self.owed.bytes += cost.bytes;
        self.owed.announcements += cost.announcements;
        self.owed.bytes > self.portion.bytes
            || cost.announcements > 0 && self.owed.announcements > self.portion.announcements
    }
}
