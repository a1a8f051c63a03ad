//! What a message means: matching, protocols, wire-up and jobs.
//!
//! Applications depend on [`ucr`](https://docs.rs/ucr), which re-exports the public part of this
//! crate. Anything else exported here is outside the compatibility promise.

mod error;
mod lane;

pub use error::{Error, ErrorKind, Result};
pub use lane::{Cause, Lane, Refusal};
