//! How bytes move between processes. Nothing here knows of tags or requests.
//!
//! This crate is internal to `ucr`. What it exports is for `ucr-core` alone
//! and is outside the compatibility promise.

pub mod bulk;
pub mod channel;
pub mod cma;
pub mod copy;
pub mod deframer;
pub mod frame;
pub mod heap;
pub mod hint;
pub mod lane;
pub mod logging;
pub mod mm;
pub mod obstacle;
pub mod page_cache;
pub mod reliable;
#[cfg(feature = "sim")]
pub mod sim;
pub mod sys;
pub mod tcp;
pub mod verbs;
