//! What a worker knows: its operations, queues, peers and windows. The protocols act on these.

pub mod arrival;
pub mod blame;
pub mod credits;
pub mod delivery;
pub mod hub;
pub mod id;
pub mod kind;
pub mod matching;
pub mod memory;
pub mod ops;
pub mod outbox;
pub mod peer;
pub mod region;
pub mod salvage;
pub mod transfer;
pub mod tuner;
pub mod unseen;
pub mod verbs;
pub mod wire;
