//! How much memory a port may lock for its queues.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::reliable::MAX_CREDITS;

/// A process that cannot lock this many bytes gets the [`TIGHT`] budget.
const ROOMY_BYTES: usize = 4 << 20;
/// The most [`Budget::pool_bytes`], which are an eighth of what may be locked.
const POOL_BYTES: usize = 16 << 20;

/// The sizes of a port's queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    /// Bytes in an rc packet.
    pub packet: usize,
    /// The most bytes in a datagram.
    pub datagram: usize,
    /// Requests in a send queue, and the most credits that a peer begins with.
    pub window: u32,
    /// Buffers that a send queue has to itself.
    pub reserve: usize,
    /// The most bytes of a port's kept streams, and of its datagram receives. Those of rc get twice that.
    pub pool_bytes: usize,
}

/// Leaves most of a 64 KiB limit to the provider's own queues. It has no buffers to lend.
pub const TIGHT: Budget =
    Budget { packet: 2048, datagram: 1024, window: 4, reserve: 4, pool_bytes: 0 };

impl Budget {
    pub fn new(lockable: usize) -> Self {
        // A message of 8 KiB fits with its headers.
        let (packet, pool_bytes) = (8192 + 256, (lockable / 8).min(POOL_BYTES));
        let window = MAX_CREDITS.min((pool_bytes / packet / 2) as u32);
        let roomy = Self { packet, datagram: 4096, window, reserve: 2, pool_bytes };
        if lockable < ROOMY_BYTES { TIGHT } else { roomy }
    }

    /// The most receives in the queue that a port's rc links share.
    pub fn shared_receives(&self) -> u32 {
        (2 * self.pool_bytes / self.packet).max(56) as u32
    }

    /// The most receives in a datagram queue whose buffers have `size` bytes.
    pub fn datagram_receives(&self, size: usize) -> u32 {
        (self.pool_bytes / size).clamp(11, 4096) as u32
    }

    /// Entries for the completion queue of a port that may get `links` rc links.
    pub fn completions(&self, links: usize) -> u32 {
        let receives =
            self.shared_receives() + 2 * (self.datagram_receives(self.datagram) + self.window);
        let sends = links.clamp(64, 2048) * self.window as usize / 2;
        // An entry takes 64 bytes on common devices.
        receives + sends.min(self.pool_bytes / 128).max(128) as u32
    }
}

/// How many bytes this process may lock.
pub fn lockable() -> usize {
    // The capability lifts the limit only in the first user namespace, whose map has every id.
    let is_exempt = || {
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
            && std::fs::read_to_string("/proc/self/uid_map")
                .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt());
    limit.map_or(usize::MAX, |limit| limit as usize)
}
