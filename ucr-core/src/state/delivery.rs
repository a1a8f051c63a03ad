//! How much of what this side has sent is known to be with the peer's worker.
//!
//! A send may end when the lane has its bytes, which says nothing of their arrival. So both sides
//! count one for each whole message and one for each byte of a message in `DATA`, and report the count.

use super::id::OpId;

#[derive(Default)]
pub struct Delivery {
    pub sent: u64,
    /// The same count for what this worker has taken from the peer.
    pub taken: u64,
    /// The last values of `taken` that the peer was told, and of `sent` that it was asked about.
    reported: u64,
    asked: u64,
    confirmed: u64,
    /// A send has failed because the connection ended.
    pub cut_short: bool,
    /// Flushes, each with the count that it waits for.
    flushes: Vec<(OpId, u64)>,
}

impl Delivery {
    pub fn is_confirmed(&self) -> bool {
        self.confirmed >= self.sent
    }

    pub fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count.min(self.sent));
    }

    /// Whether the peer has yet to hear of something that this worker has taken.
    pub fn owes_receipt(&self) -> bool {
        self.reported != self.taken
    }

    /// The count for a frame that is about to leave.
    pub fn report(&mut self) -> u64 {
        self.reported = self.taken;
        self.taken
    }

    /// Whether to ask for a receipt: once for each count that is not confirmed.
    pub fn should_ask(&mut self) -> bool {
        !self.is_confirmed() && std::mem::replace(&mut self.asked, self.sent) != self.sent
    }

    /// Has a flush wait for all that has been sent so far.
    pub fn await_receipt(&mut self, flush: OpId) {
        self.flushes.push((flush, self.sent));
    }

    /// Removes the flushes whose receipt has come, or with `all` the others too.
    pub fn take_flushes(&mut self, all: bool) -> Vec<OpId> {
        let ready = self.flushes.partition_point(|&(_, count)| all || count <= self.confirmed);
        self.flushes.drain(..ready).map(|(flush, _)| flush).collect()
    }
}
