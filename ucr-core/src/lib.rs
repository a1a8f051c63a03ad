//! What a message means: matching, protocols, wire-up and jobs.
//!
//! Applications depend on [`ucr`](https://docs.rs/ucr), which re-exports the public part of this
//! crate. Anything else exported here is outside the compatibility promise.

mod config;
mod error;
mod lane;
mod probe;

pub use config::{Config, Origin, Setting};
pub use error::{Error, ErrorKind, Result};
pub use lane::{Cause, Lane, Refusal};
pub use probe::{Facts, ForkInit};
