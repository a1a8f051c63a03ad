//! Limiting what senders can make a receiver hold.
//!
//! A worker has one budget, from which it grants each peer a share. A share starts small, and grows
//! when the peer uses it or asks for more. When the budget runs short, unused credit is recalled.
//! Every peer keeps a minimum with which it can announce a message, and a peer that has left keeps
//! its share for as long as its messages are held. A peer that has been refused is told when it can
//! have more.

mod budget;
mod cost;

use ucr_transports::lane::Violation;

pub use self::budget::{Budget, Need};
pub use self::cost::Cost;
use super::frames::{self, CreditRecall, CreditReturn, CreditWanted, Handled};
use super::wire::Wire;

/// A new peer gets this part of what is free, up to [`FIRST_SHARE`].
const FIRST_PART: usize = 256;
const FIRST_SHARE: Cost = Cost { bytes: 1 << 20, announcements: 256 };
/// A share below this is repaid so often that the frames for that slow short messages down.
const SMALL_SHARE_BYTES: usize = 128 << 10;

/// Whether a message can be paid for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Afford {
    Yes,
    /// The receiver has been asked.
    Wait,
    /// The receiver has said no, and has not given credit since.
    No,
}

/// The accounts with one peer.
#[derive(Debug, Default)]
pub struct Credit {
    /// What this side may still send.
    available: Cost,
    /// What it has asked for last, and what has come of that.
    wanted: Cost,
    asking: Option<Afford>,
    /// What the peer may make this side hold. It has to spend, has sent, or is owed the rest.
    share: Cost,
    held: Cost,
    /// What this side has let go of without saying so yet. It is repaid beyond `portion`.
    owed: Cost,
    portion: Cost,
    is_recalling: bool,
    /// What the peer has asked for in vain, and has had no credit since.
    refused: Option<Cost>,
    is_newly_refused: bool,
    /// Held messages, which keep the peer from being forgotten.
    messages: usize,
}

impl Credit {
    /// What the peer may send at first. Asking again gives the same.
    pub fn first_share(&mut self, budget: &mut Budget) -> Cost {
        if self.share == Cost::default() {
            let part = budget.free() / FIRST_PART;
            let wanted = Cost { bytes: part, announcements: part / 16 / Cost::ANNOUNCEMENT_BYTES };
            // The minimum is granted even beyond the budget.
            budget.granted = budget.granted.saturating_add(Cost::MINIMUM.weight());
            self.set_share(Cost::MINIMUM);
            let wanted = wanted.zip(FIRST_SHARE, usize::min).minus(Cost::MINIMUM);
            let more = budget.offer(self.share, wanted, Need::None);
            self.grow(budget, more);
        }
        self.share
    }

    fn set_share(&mut self, share: Cost) {
        let (bytes, announcements) = (share.bytes / 8, share.announcements / 8);
        self.share = share;
        // The caps keep credit flowing under a huge limit, which `inf` is.
        self.portion = Cost { bytes: bytes.min(2 << 20), announcements: announcements.min(1024) };
    }

    fn grow(&mut self, budget: &mut Budget, more: Cost) {
        budget.granted = budget.granted.saturating_add(more.weight());
        self.set_share(self.share.plus(more));
    }

    fn shrink(&mut self, budget: &mut Budget, less: Cost) {
        budget.granted -= less.weight();
        self.set_share(self.share.minus(less));
    }

    /// Takes the peer's first share.
    pub fn start_with(&mut self, available: Cost) {
        self.available = available;
    }

    #[inline(always)]
    pub fn covers(&self, cost: Cost) -> bool {
        cost.fits(self.available)
    }

    /// Pays for a message that [`Self::covers`] has allowed.
    #[inline(always)]
    pub fn spend(&mut self, cost: Cost) {
        self.available = self.available.zip(cost, usize::wrapping_sub);
    }

    /// Like [`Self::covers`], but asks for what is lacking.
    pub fn afford(&mut self, wire: &mut Wire, cost: Cost) -> Afford {
        if self.covers(cost) {
            return Afford::Yes;
        } else if self.asking.is_none()
            || self.asking == Some(Afford::No) && !self.has_asked_for(cost)
        {
            (self.wanted, self.asking) = (cost, Some(Afford::Wait));
            wire.send(CreditWanted { bytes: cost.bytes, announcements: cost.announcements });
        }
        self.asking.unwrap_or(Afford::Wait)
    }

    /// A refusal of bytes says nothing of announcements, but one of announcements says it all.
    fn has_asked_for(&self, cost: Cost) -> bool {
        cost.announcements == 0 || self.wanted.announcements > 0
    }

    pub fn on_credit(&mut self, frame: frames::Credit) {
        let more = Cost { bytes: frame.bytes, announcements: frame.announcements };
        self.available = self.available.plus(more);
        if frame.is_answer {
            self.asking = (!self.covers(self.wanted)).then_some(Afford::No);
        } else if self.asking == Some(Afford::No) {
            self.asking = None;
        }
    }

    /// Returns unused credit. A sender that `has_queued` messages keeps what it has asked for last.
    pub fn on_recall(&mut self, wire: &mut Wire, frame: CreditRecall, has_queued: bool) {
        let kept = Cost { bytes: 0, announcements: frame.keep };
        let unused = self.available.minus(if has_queued { kept.plus(self.wanted) } else { kept });
        self.spend(unused);
        wire.send(CreditReturn { bytes: unused.bytes, announcements: unused.announcements });
    }

    /// Charges a message that is to be held.
    #[inline(always)]
    pub fn hold(&mut self, budget: &mut Budget, cost: Cost) -> Handled {
        let held = self.held.plus(cost);
        if !held.fits(self.share) {
            return Err(Violation("it sent more than its credit"));
        }
        (self.held, self.messages) = (held, self.messages + 1);
        budget.messages += 1;
        Ok(())
    }

    pub fn holds_messages(&self) -> bool {
        self.messages > 0
    }

    /// Lets go of a message that was held.
    #[inline(always)]
    pub fn let_go(&mut self, wire: &mut Wire, budget: &mut Budget, cost: Cost) {
        self.held = self.held.zip(cost, usize::wrapping_sub);
        self.messages -= 1;
        budget.messages -= 1;
        self.repay(wire, budget, cost);
    }

    /// Gives the peer the credit for a message back, in portions.
    #[inline(always)]
    pub fn repay(&mut self, wire: &mut Wire, budget: &mut Budget, cost: Cost) {
        // Neither sum can overflow, since both start again past their portion.
        self.owed = self.owed.zip(cost, usize::wrapping_add);
        if self.owed.bytes > self.portion.bytes
            || cost.announcements > 0 && self.owed.announcements > self.portion.announcements
        {
            self.repay_portion(wire, budget);
        }
    }

    #[cold]
    fn repay_portion(&mut self, wire: &mut Wire, budget: &mut Budget) {
        if wire.is_retired() {
            return self.retire(budget);
        }
        // A peer that is using its share gets more, so that it need not stop to ask.
        let wanted = self.owed.plus(self.owed);
        let more = if budget.is_ample() {
            budget.offer(self.share, wanted, Need::None)
        } else {
            // Idle peers may have all the rest, whereas this one's messages are being received.
            let bytes = wanted.bytes.min(SMALL_SHARE_BYTES.saturating_sub(self.share.bytes));
            budget.offer(self.share, Cost { bytes, announcements: 0 }, Need::Possible)
        };
        self.grant(wire, budget, more, false);
    }

    fn grant(&mut self, wire: &mut Wire, budget: &mut Budget, more: Cost, is_answer: bool) {
        self.grow(budget, more);
        self.refused = None;
        wire.expect_announcements(self.share.announcements);
        let Cost { bytes, announcements } = std::mem::take(&mut self.owed).plus(more);
        wire.send(frames::Credit { bytes, announcements, is_answer });
    }

    /// What the share can grow by for a message of this cost, unless that would not be enough.
    fn growth_for(&self, budget: &mut Budget, cost: Cost, need: Need) -> Option<Cost> {
        // Doubling keeps the number of requests small.
        let doubled =
            cost.zip(self.share, |cost, share| if cost > 0 { cost.max(share) } else { 0 });
        let more = budget.offer(self.share, doubled, need);
        self.held.plus(cost).fits(self.share.plus(more)).then_some(more)
    }

    pub fn on_wanted(
        &mut self,
        wire: &mut Wire,
        budget: &mut Budget,
        frame: CreditWanted,
        need: Need,
    ) {
        let cost = Cost { bytes: frame.bytes, announcements: frame.announcements };
        let more = self.growth_for(budget, cost, need);
        self.grant(wire, budget, more.unwrap_or_default(), true);
        if more.is_none() {
            if cost.announcements > 0 {
                // The next announcement that is let go may be the last before the awaited one.
                self.portion.announcements = 0;
            }
            self.refused = self.held.plus(cost).fits(budget.most_for_one).then_some(cost);
            self.is_newly_refused = self.refused.is_some();
            self.refused.inspect(|_| budget.note_refusal());
        }
    }

    /// Whether the peer has been refused for want of budget since the last call.
    #[inline]
    pub fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.is_newly_refused)
    }

    /// Whether the budget has had no room for what the peer is waiting for.
    pub fn is_starved(&self) -> bool {
        self.refused.is_some()
    }

    /// Grants that if it can be had now.
    pub fn reconsider(&mut self, wire: &mut Wire, budget: &mut Budget, need: Need) {
        if let Some(more) = self.refused.and_then(|cost| self.growth_for(budget, cost, need)) {
            self.grant(wire, budget, more, false);
        }
    }

    /// Asks for unused credit back, if the peer may have any.
    pub fn recall(&mut self, wire: &mut Wire, budget: &mut Budget) {
        if wire.is_open() && !self.is_recalling && !self.share.minus(self.held).fits(Cost::MINIMUM)
        {
            let owed = Cost { bytes: std::mem::take(&mut self.owed.bytes), announcements: 0 };
            self.shrink(budget, owed.zip(self.share.minus(self.held), usize::min));
            self.is_recalling = true;
            wire.send(CreditRecall { keep: Cost::MINIMUM.announcements });
        }
    }

    pub fn on_return(&mut self, budget: &mut Budget, frame: CreditReturn) -> Handled {
        let unused = Cost { bytes: frame.bytes, announcements: frame.announcements };
        if !unused.plus(self.held).fits(self.share) {
            return Err(Violation("it returned credit that it did not have"));
        }
        self.is_recalling = false;
        self.shrink(budget, unused);
        Ok(())
    }

    /// Takes back all but what is held, since the peer will send nothing more.
    pub fn retire(&mut self, budget: &mut Budget) {
        self.shrink(budget, self.share.minus(self.held));
        // From now on each message that is let go goes back to the budget at once.
        (self.owed, self.portion, self.refused) = Default::default();
    }
}

/// One peer's [`Credit`], in bytes of the budget.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub struct Accounts {
    pub available: usize,
    pub share: usize,
    pub held: usize,
    pub owed: usize,
}

#[cfg(test)]
impl Accounts {
    /// What each peer gets even beyond the budget.
    pub const MINIMUM: usize = Self::of_announcements(Cost::MINIMUM.announcements);

    pub const fn of_announcements(count: usize) -> usize {
        count * Cost::ANNOUNCEMENT_BYTES
    }
}

#[cfg(test)]
impl Credit {
    pub fn accounts(&self) -> Accounts {
        let [available, share, held, owed] =
            [self.available, self.share, self.held, self.owed].map(Cost::weight);
        Accounts { available, share, held, owed }
    }
}
