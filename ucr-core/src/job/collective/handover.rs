//! Seeing a call's messages across the network before it returns, since the rank may then exit.
//!
//! A kernel drops what a closed socket still holds as soon as the peer sends anything, and a device
//! stops with its process. The peer's host acknowledges data by itself, but late, so each rank also
//! gives receipts for what it has got.

use std::time::{Duration, Instant};

use super::link::Link;
use super::wait::Wait;
use crate::{ErrorKind, Result};

/// No event tells of the kernel's acknowledgement, so it is looked for after growing pauses.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

impl Link<'_> {
    /// Waits until each network peer's host has what this call has sent to it, or the peer has ended.
    #[inline(never)]
    pub fn hand_over(&self) -> Result<()> {
        let mut ranks = self.links.on_network.borrow_mut();
        let peers = || ranks.iter().filter_map(|&rank| self.links.peers[rank].get());
        peers().for_each(|peer| peer.endpoint.exchange_receipts());
        let (mut wait, mut pause) = (Wait::new(self, None), FIRST_PAUSE);
        for peer in peers().filter(|peer| peer.sent_in.get() == self.number) {
            let endpoint = &peer.endpoint;
            loop {
                let next_look = self.links.next_look.get();
                let deadline = next_look.min(Instant::now() + pause);
                match endpoint.worker().progress_until(Some(deadline), || endpoint.has_arrived()) {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    result => break result?,
                }
                if deadline == next_look { wait.look()? } else { pause *= 2 }
            }
        }
        ranks.clear();
        Ok(())
    }
}
