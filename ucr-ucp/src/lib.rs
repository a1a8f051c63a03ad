//! A drop-in for UCX 1.22's `libucp`, on ucr. It has no Rust API: see `docs/mpi.md`.
//!
//! Each module is one concept of UCP, and exports that concept's C functions. Their safety contract
//! is UCP's own, which comments call "the contract": a handle is null or live, a pointer covers what
//! its length or field mask says, a buffer stays lent until its operation ends, and one thread at a
//! time uses a worker and all that belongs to it. In `UCS_THREAD_MODE_MULTI` the worker's lock sees
//! to that, so each function holds it while it uses them.

#[macro_use]
mod abi;
#[macro_use]
mod boundary;

mod active;
mod address;
mod config;
mod context;
mod datatype;
mod endpoint;
mod listener;
mod lock;
mod options;
mod request;
mod rma;
mod sockaddr;
mod status;
mod stream;
mod support;
mod tag;
mod tasks;
mod text;
mod traffic;
mod wakeup;
mod worker;
