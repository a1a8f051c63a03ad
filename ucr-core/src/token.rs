//! The names under which a worker's poller reports its descriptors.

use crate::proto::id::PeerId;

/// What a descriptor in the worker's poller stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// The worker's alarm.
    Wake,
    /// The timer that wakes an event loop.
    Timer,
    /// A listening socket.
    Listener(usize),
    /// A socket whose handshake is under way.
    Attempt(usize),
    /// A peer's socket.
    Socket(PeerId),
    /// A peer's pidfd.
    Exit(PeerId),
    /// The RDMA devices.
    Fabric,
}

impl Token {
    pub fn encode(self) -> u64 {
        let (class, value) = match self {
            Self::Wake => (0, 0),
            Self::Timer => (0, 1),
            Self::Listener(index) => (1, index as u64),
            Self::Attempt(index) => (2, index as u64),
            Self::Socket(peer) => (3, peer.0),
            Self::Exit(peer) => (4, peer.0),
            Self::Fabric => (5, 0),
        };
        class << PeerId::BITS | value
    }

    pub fn decode(bits: u64) -> Self {
        let value = bits & ((1 << PeerId::BITS) - 1);
        match bits >> PeerId::BITS {
            1 => Self::Listener(value as usize),
            2 => Self::Attempt(value as usize),
            3 => Self::Socket(PeerId(value)),
            4 => Self::Exit(PeerId(value)),
            5 => Self::Fabric,
            _ if value == 1 => Self::Timer,
            _ => Self::Wake,
        }
    }
}
