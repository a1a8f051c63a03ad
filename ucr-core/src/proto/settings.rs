//! The settings that the protocols follow.

use std::time::Duration;

use crate::config::Config;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Messages from this size wait for their receive. Without it the lane decides.
    pub rendezvous_from: Option<usize>,
    /// Time the bulk methods whose speed varies.
    pub adaptive: bool,
    /// The bytes that all peers together can make this worker hold.
    pub budget_bytes: usize,
    /// The bytes of whole messages, and the announcements, that one peer can make it hold.
    pub peer_bytes: usize,
    pub peer_announcements: usize,
    pub close_timeout: Duration,
    /// Answers that a peer may leave unread. One that keeps to its credit never leaves this many.
    pub most_unread_answers: usize,
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        Self {
            rendezvous_from: config.rndv_thresh,
            adaptive: config.adaptive,
            budget_bytes: config.held_limit,
            peer_bytes: config.eager_limit,
            peer_announcements: config.unexpected_limit,
            close_timeout: config.close_timeout,
            most_unread_answers: 1 << 20,
        }
    }
}
