//! The shared-memory lane: one segment per pair of workers, with one ring for each direction.

mod baton;
mod bell;
mod cells;
mod claim;
mod link;
#[cfg(all(test, loom))]
mod models;
mod ring;
mod spill;
mod status;
mod sync;

pub use claim::{CLAIMS, Claim, MAX_CHUNKS};
pub use link::{Link, MAX_PAYLOAD};
pub use ring::Corrupt;
pub use status::Status;
