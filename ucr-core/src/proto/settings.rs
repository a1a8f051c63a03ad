//! The settings that the protocols follow.

use std::io;
use std::time::Duration;

use crate::config::{Config, Thresholds};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Messages from this size wait for their receive. Without it the lane decides.
    pub rendezvous_from: Thresholds,
    /// Time the bulk methods whose speed varies.
    pub adaptive: bool,
    /// Local peers take turns on the CPUs, so a way of copying that needs both sides to run is slow.
    pub is_crowded: bool,
    /// The bytes that all peers together can make this worker hold.
    pub budget_bytes: usize,
    /// The bytes of whole messages, and the announcements, that one peer can make it hold.
    pub peer_bytes: usize,
    pub peer_announcements: usize,
    pub close_timeout: Duration,
    /// Answers that a peer may leave unread, besides those to its announcements. An honest one never does.
    pub most_unread_answers: usize,
    /// From this size, a message whose receive has timed out starts again instead of being kept.
    pub rewinds_from: usize,
    /// Whether the process can take this many more bytes.
    pub check_memory: fn(usize) -> io::Result<()>,
}

impl Settings {
    pub fn new(config: &Config, check_memory: fn(usize) -> io::Result<()>) -> Self {
        Self {
            rendezvous_from: config.rndv_thresh,
            adaptive: config.adaptive,
            is_crowded: false,
            budget_bytes: config.held_limit,
            peer_bytes: config.eager_limit,
            peer_announcements: config.unexpected_limit,
            close_timeout: config.close_timeout,
            most_unread_answers: 1 << 13,
            rewinds_from: 1 << 20,
            check_memory,
        }
    }
}
