//! The rc and ud lanes, over libibverbs.
//!
//! A worker has one [`Fabric`]. For each peer it negotiates over that peer's socket, tries the
//! ranked paths until one passes a round trip, and then carries a [stream](crate::reliable) of
//! frames on it. When the path dies the stream goes on through the socket, until a path passes again.
//!
//! From the bottom up: `abi` and `library` reach libibverbs; `device`, `memory`, `objects` and
//! `queues` own its objects; `paths` ranks addresses; `port` holds what peers share; `survey` finds
//! the usable ports; `link` and `rdma` drive one path; `control` and `session` choose among paths.

mod abi;
mod bulk;
mod control;
mod device;
mod fabric;
mod fault;
mod lane;
mod library;
mod link;
mod memory;
mod objects;
mod paths;
mod port;
mod ports;
mod queues;
mod rdma;
mod search;
mod session;
mod survey;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use bulk::Rdma;
pub use fabric::Fabric;
pub use fault::{Cause, Fault};
pub use lane::{Change, Happened, VerbsLane};
pub use library::{ForkStatus, fork_init, fork_status};
pub use memory::Registration;
pub use queues::Counters;
pub use rdma::{Direction, Ending, Piece, RemoteMemory, Transfer};
pub use session::{Event, Role};
pub use survey::{PortReport, survey};

// A worker may move to another thread, and its registrations may be dropped on any.
const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<Fabric>();
    is_send::<Settings>();
    is_send::<Event>();
    is_send::<Registration>();
};

/// A kind of queue pair. The order is the ranking, and part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A reliable connection for each peer.
    Rc,
    /// Unreliable datagrams, with one queue pair for all peers.
    Ud,
}

impl Transport {
    /// Both, best first.
    pub const ALL: [Self; 2] = [Self::Rc, Self::Ud];
}

/// Says whether a device's port may be used.
pub type PortFilter = Box<dyn Fn(&str, u8) -> bool + Send>;

/// What the user has chosen.
pub struct Settings {
    /// Which transports may be used, indexed by [`Transport`].
    pub transports: [bool; 2],
    /// Which ports may be used.
    pub ports: PortFilter,
    /// The only GID to use.
    pub gid_index: Option<u32>,
    /// The only partition to use.
    pub pkey: Option<u16>,
    /// Whether the user accepts that a forked child lacks registered pages.
    pub fork_init: bool,
    /// Peers beyond this many get ud.
    pub rc_max_peers: usize,
    /// How long a peer may have no lane at all.
    pub peer_timeout: Duration,
}
