//! Tagged messages, one-sided operations and collectives over shared memory, RDMA and TCP.

pub use ucr_core::*;

#[cfg(doctest)]
#[doc = include_str!("misuse.md")]
mod misuse {}

#[cfg(doctest)]
#[doc = include_str!("../docs/async.md")]
#[doc = include_str!("../docs/one-sided.md")]
mod manual {}
