//! Shared memory: one segment for each pair of workers, with one ring for each direction.

pub(crate) mod bulk;
mod cells;
mod claim;
mod doorbell;
mod lane;
mod layout;
#[cfg(all(test, loom))]
mod models;
mod pages;
mod reply;
mod ring;
mod segment;
mod spill;
mod status;
mod stores;
mod sync;
mod watch;
mod window;

pub use bulk::{HeapCopy, SelfCopy};
pub(crate) use claim::Offer;
pub use lane::{MmLane, Terms};
pub use pages::{Replacement, WindowPages};
pub use segment::Segment;
pub use watch::Watch;
pub use window::{MappedWindow, Passed, Reached};
