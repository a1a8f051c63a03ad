//! The protocols: what each call and each frame does to a worker's state.
//!
//! Nothing here reads a clock or a socket, or knows which lane or bulk method it is using. Each
//! module imports only those listed before it:
//!
//! `id`, `trim`, `settings`, `memory`, `frames`, `ops`, `wire`, `unseen`, `delivery`, `credit`, `meter`,
//! `methods`, `connection`, `tag`, `rma`, `close`, `peer`, `peers`, `node`.

pub mod id;

pub mod trim;

pub mod settings;

pub mod memory;

mod frames;

pub mod ops;

pub mod wire;

mod unseen;

mod delivery;

pub mod credit;

mod meter;

pub mod methods;

pub mod connection;

pub mod tag;

pub mod rma;

mod close;

pub mod peer;

pub mod peers;

pub mod node;
