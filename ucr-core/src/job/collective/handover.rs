//! Waits until a call's messages have crossed the network, since the rank may exit as soon as the
//! call returns.
//!
//! A kernel drops what a closed socket still holds as soon as the peer sends anything, and a device
//! stops with its process. The peer's host acknowledges data by itself, but late, so each rank also
//! gives receipts for what it has got.

use std::time::{Duration, Instant};

use super::communicator::Execution;
use super::wait::Wait;
use crate::{ErrorKind, Result};

/// No event reports TCP's acknowledgement, so it is polled for, after pauses that double from this.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

impl Execution<'_> {
    /// Waits until each network peer's host has what this call has sent to it, or the peer has ended.
    #[inline(never)]
    pub fn await_delivery(&self) -> Result<()> {
        let mut ranks = self.communicator.on_network.borrow_mut();
        let peers = || ranks.iter().filter_map(|&rank| self.communicator.peers[rank].get());
        peers().for_each(|peer| peer.endpoint.exchange_receipts());
        let (mut wait, mut pause) = (Wait::new(self, None), FIRST_PAUSE);
        for peer in peers().filter(|peer| peer.sent_in.get() == self.number) {
            let endpoint = &peer.endpoint;
            loop {
                let next_check = self.communicator.next_check.get();
                let deadline = next_check.min(Instant::now() + pause);
                match endpoint.worker().progress_until(Some(deadline), || endpoint.has_arrived()) {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    result => break result?,
                }
                if deadline == next_check { wait.check_for_failure()? } else { pause *= 2 }
            }
        }
        ranks.clear();
        Ok(())
    }
}
