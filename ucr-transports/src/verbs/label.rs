//! How a completion names its owner.

use super::abi::ibv_wc;

/// Names the owner of a queue in work requests: a serial number and a peer's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    const PEER_BITS: u32 = 24;
    pub const PEER_MASK: u64 = (1 << Self::PEER_BITS) - 1;
    /// Stands in the place of the peer for queues that a port owns.
    pub const PORT: usize = Self::PEER_MASK as usize;
    /// The flag of a receive in a request's id. The slot's index is below it, the label above.
    const RECEIVE: u64 = 1 << 15;
    /// The most slots in one queue.
    pub const SLOTS: u32 = Self::RECEIVE as u32;

    pub fn new(serial: u32, peer: usize) -> Self {
        Self((u64::from(serial) << Self::PEER_BITS | peer as u64) & u64::MAX >> 16)
    }

    pub fn peer(self) -> usize {
        (self.0 & Self::PEER_MASK) as usize
    }

    pub fn serial(self) -> usize {
        (self.0 >> Self::PEER_BITS) as usize
    }

    pub fn request_id(self, receive: bool, slot: usize) -> u64 {
        self.0 << 16 | (u64::from(receive) * Self::RECEIVE) | slot as u64
    }

    /// The label of a completed request, whether it was a receive, and its slot.
    pub fn of(completion: &ibv_wc) -> (Self, bool, usize) {
        let id = completion.wr_id;
        (Self(id >> 16), id & Self::RECEIVE != 0, (id & (Self::RECEIVE - 1)) as usize)
    }
}
