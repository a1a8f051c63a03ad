//! The fabric's share of the loop. A worker without peers on rc or ud never gets here.

use std::time::{Duration, Instant};

use super::Engine;
use crate::proto::fabric;

impl Engine {
    /// Takes the devices' completions, and tells whether anything happened.
    #[inline(never)]
    pub(super) fn serve_fabric(&mut self, readable: bool) -> bool {
        let Some(verbs) = self.hub.verbs.clone() else { return false };
        let mut worked =
            if readable { verbs.fabric().on_readable() } else { verbs.fabric().poll() };
        loop {
            let Some((index, event)) = verbs.fabric().next_event() else { break };
            if let Some(peer) = self.peers.get(verbs.peer(index)) {
                fabric::on_event(peer, &mut self.hub, event);
                self.hub.attend(peer);
            }
            worked = true;
        }
        if verbs.switched.take() {
            self.note_network_peers();
        }
        self.hub.on_fabric = verbs.fabric().has_peers();
        worked
    }

    /// How long the fabric lets the worker sleep, if at all.
    pub(super) fn arm_fabric(&mut self) -> Option<Duration> {
        let Some(verbs) = self.hub.verbs.as_ref().filter(|_| self.hub.on_fabric) else {
            return Some(Duration::MAX);
        };
        let mut fabric = verbs.fabric();
        // A timer of zero would never fire.
        let left = |due: Instant| {
            due.saturating_duration_since(Instant::now()).max(Duration::from_micros(1))
        };
        fabric.arm().then(|| fabric.deadline().map_or(Duration::MAX, left))
    }
}
