//! What a worker does as time passes: cooling idle peers, timeouts, and giving memory back.

use std::time::Duration;

use ucr_transports::sys::{barrier, clock, socket};

use super::Engine;
use crate::error::ErrorKind;
use crate::proto::{close, heap};
use crate::state::hub::Hub;
use crate::state::peer::{Peer, Phase};
use crate::state::wire::Wire;

/// This many peers are polled however idle they are, since that costs less than their kicks.
const ALWAYS_HOT: usize = 4;
/// Beyond those, a peer is left to wake the poller after this many clock ticks without traffic.
const IDLE_TICKS: u8 = 3;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// The period while a handshake or a close is under way.
const HURRIED_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Schedule {
    now: Duration,
    next_sweep: Duration,
    next_timeouts: Duration,
    /// A close is under way, as far as the last look could tell.
    closing: bool,
}

impl Schedule {
    #[inline]
    pub fn has_ticked(&mut self, now: Duration) -> bool {
        let has_ticked = self.now != now;
        if has_ticked {
            self.now = now;
        }
        has_ticked
    }

    /// Has the timeouts looked at soon.
    pub fn hurry(&mut self) {
        self.next_timeouts = self.next_timeouts.min(self.now + HURRIED_PERIOD);
    }

    pub fn note_close(&mut self) {
        self.closing = true;
        self.hurry();
    }
}

impl Engine {
    /// How long the worker may sleep before [`Self::on_tick`] has work.
    pub(super) fn time_to_tick(&self) -> Duration {
        let sweep = if self.peers.is_empty() { Duration::MAX } else { self.schedule.next_sweep };
        // The coarse clock lags, so a sleep that ends early would find nothing due.
        sweep
            .min(self.schedule.next_timeouts)
            .saturating_sub(clock::coarse())
            .saturating_add(Duration::from_millis(4))
    }

    pub(super) fn on_tick(&mut self) -> bool {
        let now = self.schedule.now;
        if now >= self.schedule.next_timeouts {
            self.wire_up(|connector, scene| connector.on_time(scene, now));
            self.note_network_peers();
            self.on_sockets = !self.network.is_empty() || self.connector.is_hurried(now);
            self.schedule.closing = self.schedule.closing && self.expire_closes(now);
            let hurried = self.schedule.closing || self.connector.is_active();
            self.schedule.next_timeouts =
                if hurried { now + HURRIED_PERIOD } else { Duration::MAX };
        }
        if now >= self.schedule.next_sweep {
            self.schedule.next_sweep =
                now + SWEEP_PERIOD.min(self.hub.config.peer_timeout / 4).max(HURRIED_PERIOD);
            self.peers.iter().for_each(|peer| sweep(peer, &mut self.hub));
        }
        self.cool() | self.serve_hot()
    }

    /// Ends the closes that are overdue, and tells whether any is left.
    fn expire_closes(&mut self, now: Duration) -> bool {
        let mut left = false;
        for peer in self.peers.iter() {
            match peer.phase {
                Phase::Closing { deadline, .. } if now >= deadline => {
                    close::on_deadline(peer);
                    self.hub.attend(peer);
                }
                Phase::Closing { .. } => left = true,
                _ => {}
            }
        }
        left
    }

    /// Takes idle peers off the hot list. This is the wake-up protocol, for them alone.
    fn cool(&mut self) -> bool {
        if self.hub.hot.len() <= ALWAYS_HOT {
            return false;
        }
        let (mut cooled, mut needs_barrier) = (Vec::new(), false);
        for &id in &self.hub.hot {
            let Some(peer) = self.peers.get(id) else { continue };
            peer.idle_ticks = peer.idle_ticks.saturating_add(1);
            if peer.idle_ticks > IDLE_TICKS
                && !peer.busy
                && !peer.readable
                && !matches!(peer.wire, Wire::Looped(_))
            {
                needs_barrier |= super::sleep::arm(peer);
                cooled.push(id);
            }
        }
        if needs_barrier && !barrier::heavy() {
            return false;
        }
        for id in cooled {
            if let Some(peer) = self.peers.get(id) {
                peer.hot = peer.wire.link().is_some_and(|link| link.is_readable());
            }
        }
        self.hub.hot.retain(|&id| self.peers.get(id).is_some_and(|peer| peer.hot));
        false
    }
}

fn sweep(peer: &mut Peer, hub: &mut Hub) {
    let timeout = hub.config.peer_timeout;
    if let Wire::Tcp(channel) | Wire::Verbs(channel, _) = &peer.wire
        && socket::is_silent(channel.socket(), timeout)
    {
        peer.fail(
            ErrorKind::PeerLost,
            format_args!("the link to it is cut: no answer within UCR_PEER_TIMEOUT ({timeout:?})"),
        );
        hub.attend(peer);
    }
    if peer.phase == Phase::Draining {
        // Nothing tells when the write that it had begun is over.
        peer.busy = true;
        hub.attend(peer);
    }
    heap::retract_freed(peer);
    let carried = peer
        .lanes
        .traffic
        .iter()
        .fold(0_u64, |sum, lane| sum.wrapping_add(lane.sent).wrapping_add(lane.received));
    if carried != peer.swept.0 {
        peer.swept = (carried, false);
    } else if !peer.swept.1 {
        if let Some(channel) = peer.wire.channel() {
            channel.trim();
        }
        peer.swept.1 = peer.wire.link().is_none_or(|link| link.trim());
        peer.wire.kick_if_asked();
    }
}
