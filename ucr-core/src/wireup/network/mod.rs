//! The host's IP networks: which of them a worker may use, and which of them is best for a peer.

pub mod contest;
pub mod gauge;
mod publisher;
mod view;
mod ways;

pub use self::publisher::Publisher;
pub use self::view::{Scope, View};
pub use self::ways::{MOST_WAYS, Way, Whereabouts};
