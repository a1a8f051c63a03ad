//! Tagged and active messages. Each module imports only those listed before it:
//!
//! `filter`, `trie`, `posted`, `held`, `arrival`, `active`, `salvage`, `tuner`, `split`, `send`,
//! `rendezvous`, `inbox`, `spanning`.

pub mod filter;

mod trie;

mod posted;

mod held;

pub mod arrival;

mod active;

pub mod salvage;

mod split;
mod tuner;

pub mod send;

pub(super) mod rendezvous;

pub mod inbox;

pub(super) mod spanning;

#[cfg(test)]
mod tests;
