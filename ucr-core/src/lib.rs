//! What a message means: matching, protocols, wire-up and jobs.
//!
//! Applications depend on `ucr`, which re-exports the public part of this
//! crate. Anything else exported here is outside the compatibility promise.

mod allocation;
mod api;
mod config;
mod device;
mod engine;
mod error;
pub mod inspect;
#[cfg(feature = "internal")]
#[doc(hidden)]
pub mod internal;
mod job;
mod lane;
mod log;
mod probe;
mod proto;
#[cfg(feature = "tokio")]
mod reactor;
mod select;
#[cfg(feature = "serde")]
mod serialize;
mod shared;
#[cfg(test)]
mod simulation;
mod token;
mod wireup;

pub use api::active::ActiveMessage;
pub use api::buf::Buf;
pub use api::buffer::page::Page;
pub use api::buffer::{RecvBuffer, SendBuffer};
pub use api::context::Context;
pub use api::endpoint::Endpoint;
pub use api::headroom::Headroom;
pub use api::key::Key;
pub use api::listener::{Caller, Incoming, Listener};
pub use api::message::Message;
pub use api::plain::{Located, Plain};
pub use api::portable::Portable;
pub use api::posting::{Completion, Data, Posted};
pub use api::raw::RawRequest;
pub use api::region::Region;
pub use api::remote_window::RemoteWindow;
pub use api::request::Request;
pub use api::scope::Scope;
pub use api::window::slice::WindowSlice;
pub use api::window::subwindow::Subwindow;
pub use api::window::{Window, Word};
pub use api::worker::Worker;
pub use bytes;
pub use config::{Config, Origin, Setting};
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use job::{Elements, Group, GroupScope, Job, Launcher, Max, Min, Product, Reduce, Sum};
pub use lane::{Cause, Lane, Refusal};
pub use probe::{Facts, ForkInit};
pub use proto::id::PeerId;
pub use proto::memory::Pack;
pub use proto::ops::Received;
pub use proto::rma::access::{Access, Atomic, Block};
pub use proto::tag::filter::Match;
pub use proto::tag::send::SendMode;
pub use select::{Lanes, Protocol, Route, SizeRange, Traffic};
#[cfg(feature = "tokio")]
pub use shared::ByteStream;
pub use shared::{
    SharedActiveMessage, SharedEndpoint, SharedGroup, SharedIncoming, SharedJob, SharedListener,
    SharedRemoteWindow, SharedRequest, SharedSubwindow, SharedTransfer, SharedWindow, SharedWorker,
};
pub use wireup::address::Address;
