//! From an address to a connected peer.
//!
//! Each way to reach a peer is an *attempt*: a socket on which both sides prove the address's
//! secret. Attempts race, in both directions if both sides connect at once, and the side with the
//! greater id commits to the first that is proved.

pub mod address;
mod attempt;
mod auth;
pub mod changes;
pub mod connector;
mod dial;
pub mod envelope;
mod establish;
mod fabric;
#[cfg(test)]
mod golden;
pub mod listeners;
pub mod local;
pub mod message;
pub mod network;
mod room;
mod route;
#[cfg(test)]
mod tests;

use crate::error::{Error, Result, no_randomness};

/// Bits that nobody can guess.
pub fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::system("get random numbers", no_randomness(error)))?;
    Ok(u128::from_le_bytes(bytes))
}
