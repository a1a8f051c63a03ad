//! What a worker does as time passes: timeouts, parking idle rings, and giving memory back.

use std::time::Duration;

use ucr_transports::lane::Armed;
use ucr_transports::sys::clock::{self, Tick};

use super::Engine;
use super::rings::MOST_IDLE;
use crate::error::ErrorKind;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// The period while a handshake or a close is under way.
const TIMEOUT_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Schedule {
    /// The coarse clock at the last tick.
    tick: Tick,
    next_sweep: Duration,
    next_timeouts: Duration,
    /// A handshake has made a step so lately that its next is worth polling for.
    expects_handshake: bool,
}

impl Schedule {
    /// Whether the coarse clock has moved since the last tick.
    #[inline(always)]
    pub fn lags(&self) -> bool {
        self.tick != Tick::now()
    }

    /// The same, and the caller will run [`Engine::on_tick`] if so.
    #[inline]
    pub fn has_ticked(&mut self) -> bool {
        std::mem::replace(&mut self.tick, Tick::now()) != self.tick
    }

    pub fn expects_handshake(&self) -> bool {
        self.expects_handshake
    }

    pub fn expect_handshake(&mut self, expects: bool) {
        self.expects_handshake = expects;
    }
}

impl Engine {
    fn has_deadlines(&self) -> bool {
        self.node.has_deadlines() || self.connector.is_active()
    }

    /// How long the worker may sleep before [`Self::on_tick`] has work.
    pub(super) fn time_to_tick(&self) -> Duration {
        let sweep = self.node.has_peers().then_some(self.schedule.next_sweep);
        let timeouts = self.has_deadlines().then_some(self.schedule.next_timeouts);
        let next = sweep.into_iter().chain(timeouts).min().unwrap_or(Duration::MAX);
        // The coarse clock lags, so a sleep that ends early would find nothing due.
        next.saturating_sub(clock::coarse()).saturating_add(Duration::from_millis(4))
    }

    /// Notices a dead peer within a clock tick, for callers that otherwise need no progress.
    #[inline]
    pub(super) fn keep_time(&mut self) {
        if self.schedule.lags() {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        self.pace.look_now();
        self.look_around(false);
        self.read_ring(self.rings.recent());
    }

    pub(super) fn on_tick(&mut self) -> bool {
        let now = clock::coarse();
        if now >= self.schedule.next_timeouts {
            self.connector.on_time(&mut self.node, now);
            self.node.on_time(now);
            self.schedule.expects_handshake = self.connector.has_lately_stepped(now);
            self.schedule.next_timeouts = now + TIMEOUT_PERIOD;
        }
        if now >= self.schedule.next_sweep {
            let timeout = self.connector.local.host.config.peer_timeout;
            self.schedule.next_sweep = now + SWEEP_PERIOD.min(timeout / 4).max(TIMEOUT_PERIOD);
            for wire in self.node.peers().map(|peer| peer.wire()) {
                if wire.lane().is_silent(timeout) {
                    let cause = format_args!(
                        "the link to it is cut: no answer within UCR_PEER_TIMEOUT ({timeout:?})"
                    );
                    wire.fail(ErrorKind::PeerLost, cause);
                }
            }
            self.node.sweep();
        }
        self.rings.on_tick();
        self.park_idle_rings();
        self.node.has_agenda() && self.serve_agenda()
    }

    /// Leaves idle rings to their doorbells, as far as there are too many to watch.
    fn park_idle_rings(&mut self) {
        let excess = self.rings.len().saturating_sub(MOST_IDLE);
        let idle = self.rings.peers().filter(|&(_, is_idle)| is_idle).take(excess);
        for (id, _) in idle.collect::<Vec<_>>() {
            let Some(peer) = self.node.peer(id) else { continue };
            let is_looped = peer.identity().worker == Some(self.connector.local.address.id);
            let (for_room, wire) = (peer.waits_for_room(), peer.wire());
            if wire.lane().arm(for_room) == Armed::Almost {
                self.sleep.plan_second_look(clock::precise());
            } else if !is_looped
                && !for_room
                && !wire.has_work()
                && !wire.lane().is_readable()
                && self.sleep.is_settled()
            {
                self.rings.remove(&mut self.node, id, true);
            }
        }
    }
}
