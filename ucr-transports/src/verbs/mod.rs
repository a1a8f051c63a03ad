//! The rc and ud lanes, over libibverbs.
//!
//! A context has its [`Adapters`], and each of its workers one [`Fabric`]. For each peer the fabric
//! negotiates over that peer's socket, tries the ranked paths until one passes a round trip, and then
//! carries a [stream](crate::reliable) of frames on it. When the path dies the stream goes on through
//! the socket, until a path passes again.
//!
//! From the bottom up: `abi` and `library` reach libibverbs; `device`, `memory`, `pool`, `objects`,
//! `sends` and `receives` own its objects; `registry` keeps registrations; `address` and `paths`
//! rank; `port` holds what peers share; `survey` finds the usable ports; `link` and `rdma` drive one
//! path; `control`, `search` and `session` choose among paths.

mod abi;
mod adapters;
mod address;
mod budget;
mod bulk;
mod control;
mod datagrams;
mod device;
mod events;
mod fabric;
mod fault;
mod label;
mod lane;
mod library;
mod link;
mod locality;
mod memory;
mod objects;
mod paths;
mod pool;
mod port;
mod ports;
mod profile;
mod rdma;
mod receives;
mod registry;
mod search;
mod sends;
mod session;
mod survey;
#[cfg(test)]
mod tests;
mod watchdog;

use std::time::Duration;

pub use adapters::Adapters;
pub use budget::lockable;
pub use bulk::Rdma;
pub use fabric::Fabric;
pub use fault::{Cause, Fault};
pub use lane::{Change, Happened, VerbsLane};
pub use library::{ForkStatus, fork_init, fork_status};
pub use memory::Registration;
pub use rdma::{Direction, Ending, Part, Piece, RemoteMemory, Transfer};
pub use registry::most_cached;
pub use sends::Counters;
pub use session::{Event, Role, Route};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
pub type PortFilter = Box<dyn Fn(&str, u8) -> bool + Send + Sync>;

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
    /// The traffic class, in place of the port's own.
    pub traffic_class: Option<u8>,
    /// The service level.
    pub service_level: u8,
    /// An rc packet is sent again after 4.096 µs times two to this power.
    pub timeout_exponent: u8,
    /// Whether a device may write messages over PCI in any order.
    pub relaxed_ordering: bool,
    /// The most links to one peer.
    pub max_rails: u8,
    /// How many bytes of the application's memory may stay registered.
    pub cache_bytes: usize,
    /// Whether the user accepts that a forked child lacks registered pages.
    pub fork_init: bool,
    /// Peers beyond this many get ud.
    pub rc_max_peers: usize,
    /// How long a peer may have no lane at all.
    pub peer_timeout: Duration,
}
