//! Containers, revoked permissions, dying peers, cut links and junk, with real processes.
//!
//! The ignored tests need root, iproute2, Yama or much memory. `.ci/hostile` runs them.

#[path = "../support/mod.rs"]
mod support;

mod bursts;
mod chaos;
mod cma;
mod common;
mod company;
mod confined;
mod costs;
mod deadlines;
mod descriptors;
mod environment;
mod eviction;
mod guest;
mod handles;
mod heap;
mod identity;
mod in_flight;
mod junk;
mod limits;
mod network;
mod peers;
mod privacy;
mod process;
mod quota;
mod reconnecting;
mod regions;
mod service;
mod starving;
mod strangers;
mod timeouts;
mod windows;
