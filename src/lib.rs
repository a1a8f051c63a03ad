//! Tagged messages, one-sided operations and collectives over shared memory, RDMA and TCP.

pub use ucr_core::*;
