//! Tagged messages, one-sided operations and collectives over shared memory, RDMA and TCP.
#![doc = ""]
#![doc = include_str!("../docs/guide.md")]

#[cfg(feature = "tokio")]
pub use ucr_core::ByteStream;
pub use ucr_core::{
    Access, ActiveMessage, Address, Atomic, Block, Buf, Caller, Cause, Completion, Config, Context,
    Data, Device, Elements, Endpoint, Error, ErrorKind, Facts, ForkInit, Group, GroupScope,
    Headroom, Incoming, Job, Key, Lane, Lanes, Launcher, Listener, Located, Match, Max, Message,
    Min, Origin, Pack, Page, PeerId, Plain, Portable, Posted, Product, Protocol, RawRequest,
    Received, RecvBuffer, Reduce, Refusal, Region, RemoteWindow, Request, Result, Route, Scope,
    SendBuffer, SendMode, Setting, SharedActiveMessage, SharedEndpoint, SharedGroup,
    SharedIncoming, SharedJob, SharedListener, SharedRemoteWindow, SharedRequest, SharedSubwindow,
    SharedTransfer, SharedWindow, SharedWorker, SizeRange, Subwindow, Sum, Traffic, Window,
    WindowSlice, Word, Worker, plain,
};
pub use ucr_core::{bytes, inspect};

#[cfg(doctest)]
#[doc = include_str!("misuse.md")]
mod misuse {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/async.md")]
#[doc = include_str!("../docs/one-sided.md")]
#[doc = include_str!("../docs/bindings.md")]
#[doc = include_str!("../docs/collectives.md")]
mod manual {}
