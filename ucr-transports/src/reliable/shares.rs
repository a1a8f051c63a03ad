//! Dividing the receives of a queue among its senders, so that together they cannot overrun it.
//!
//! Each sender may always have its floor in flight. Those that want more borrow it from a common
//! pool, in equal parts, and pay it back when they go quiet.

use super::MAX_CREDITS;

/// Receives that each sender takes beyond its credits, for acknowledgements and repeated packets.
const OVERHEAD: u32 = 3;
/// The most receives in the common pool.
const POOL: u32 = 2 * MAX_CREDITS;
/// The highest floor, which lets the longest eager message leave while its receiver computes.
const HIGHEST_FLOOR: u32 = 32;
const LOWEST_FLOOR: u32 = 2;

/// One sender's part of the [`Shares`].
#[derive(Debug, Default)]
pub struct Share {
    floor: u32,
    borrowed: u32,
    is_borrower: bool,
    /// It has wanted more since the last sweep.
    has_asked: bool,
}

impl Share {
    /// How many packets the sender may have in flight.
    pub fn credits(&self) -> u32 {
        self.floor + self.borrowed
    }
}

/// The accounts of one queue.
#[derive(Debug)]
pub struct Shares {
    /// The most receives that the queue can have.
    capacity: u32,
    /// The most that are for lending.
    most_lent: u32,
    senders: u32,
    /// The senders' floors, with their overhead.
    reserved: u32,
    borrowers: u32,
    lent: u32,
}

impl Shares {
    /// For a queue that can have `capacity` receives.
    pub fn new(capacity: u32, lends: bool) -> Self {
        let most_lent = if lends { POOL } else { 0 };
        Self { capacity, most_lent, senders: 0, reserved: 0, borrowers: 0, lent: 0 }
    }

    /// Sets how many receives the queue can have, as memory allows.
    pub fn limit(&mut self, capacity: u32) {
        self.capacity = capacity;
    }

    fn pool(&self) -> u32 {
        self.most_lent.min(self.capacity / 2).min(self.capacity.saturating_sub(self.reserved))
    }

    /// How many receives the queue should have posted.
    pub fn receives(&self) -> u32 {
        (self.reserved + self.pool()).min(self.capacity)
    }

    /// Adds a sender whose floor need not exceed `most`. Floors fall as senders multiply, so that
    /// hundreds of them fit.
    pub fn join(&mut self, most: u32) -> Share {
        self.senders += 1;
        let free = self.capacity.saturating_sub(self.reserved + self.pool());
        let floor = (16 * HIGHEST_FLOOR / self.senders).min(free / 6).min(most);
        let floor = floor.clamp(LOWEST_FLOOR, HIGHEST_FLOOR);
        self.reserved += floor + OVERHEAD;
        Share { floor, ..Share::default() }
    }

    /// Removes a sender.
    pub fn leave(&mut self, mut share: Share) {
        self.lend(&mut share, 0);
        self.borrowers -= u32::from(share.is_borrower);
        (self.senders, self.reserved) = (self.senders - 1, self.reserved - share.floor - OVERHEAD);
    }

    fn lend(&mut self, share: &mut Share, borrowed: u32) {
        self.lent = self.lent - std::mem::replace(&mut share.borrowed, borrowed) + borrowed;
    }

    /// Brings a share up to date, just before its sender is told of it.
    pub fn adjust(&mut self, share: &mut Share, wants_more: bool) {
        if wants_more {
            self.borrowers += u32::from(!share.is_borrower);
            (share.is_borrower, share.has_asked) = (true, true);
        } else if !share.is_borrower {
            return;
        }
        let fair = (self.pool() / self.borrowers).min(MAX_CREDITS - share.floor);
        let free = if wants_more { self.pool().saturating_sub(self.lent) } else { 0 };
        self.lend(share, fair.min(share.borrowed + free));
    }

    /// Halves the loan of a sender that has not wanted more lately. Call it about once a second.
    pub fn sweep(&mut self, share: &mut Share) {
        if !std::mem::take(&mut share.has_asked) && share.is_borrower {
            self.lend(share, share.borrowed / 2);
            share.is_borrower = share.borrowed > 0;
            self.borrowers -= u32::from(!share.is_borrower);
        }
    }
}
