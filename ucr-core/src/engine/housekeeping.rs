//! What a worker does as time passes: timeouts, parking idle rings, and giving memory back.

use std::time::Duration;

use ucr_transports::lane::Armed;
use ucr_transports::sys::clock::{self, Tick};

use super::Engine;
use super::poll::DIED;
use super::rings::MOST_IDLE;
use crate::wireup::connector::Connector;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// The period while something may time out. It is well within the longest gap that the stopwatch counts.
const TIMEOUT_PERIOD: Duration = Duration::from_millis(50);
/// How many peers a sweep checks for life. Each check can take 5 µs, in which no deadline is kept.
const CHECKS_PER_SWEEP: usize = 512;

#[derive(Default)]
pub struct Schedule {
    /// The coarse clock at the last tick.
    tick: Tick,
    next_sweep: Duration,
    next_timeouts: Duration,
    /// How many peers the next look for deaths skips.
    next_to_check: usize,
    /// The last sweep found peers, so another has to free what they leave.
    had_peers: bool,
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

    /// Plans what wire-up needs after one of its steps.
    pub fn plan_for(&mut self, connector: &Connector) {
        self.expects_handshake = connector.has_lately_stepped();
        self.next_timeouts = self.next_timeouts.min(clock::coarse() + connector.time_to_next());
    }
}

impl Engine {
    fn has_deadlines(&self) -> bool {
        self.node.has_deadlines() || self.connector.is_active() || self.outages.any()
    }

    /// How long the worker may sleep before [`Self::on_tick`] has work.
    pub(super) fn time_to_tick(&self) -> Duration {
        let has_others = self.node.has_peers()
            || self.connector.listeners.has_clients()
            || self.connector.has_offers();
        let sweep = (has_others || self.schedule.had_peers).then_some(self.schedule.next_sweep);
        let timeouts = self.has_deadlines().then_some(self.schedule.next_timeouts);
        let next = sweep
            .into_iter()
            .chain(timeouts)
            .chain(self.timers.next())
            .min()
            .unwrap_or(Duration::MAX);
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
        self.activity.on_tick(now);
        self.answer_inquiry();
        self.throttle.on_tick(&self.connector.local.host, now, self.pace.looks());
        let timeout = self.connector.local.host.config.peer_timeout;
        if now >= self.schedule.next_sweep {
            self.schedule.next_sweep = now + SWEEP_PERIOD.min(timeout / 4).max(TIMEOUT_PERIOD);
            self.sweep();
        }
        if now >= self.schedule.next_timeouts {
            self.schedule.next_timeouts = now + TIMEOUT_PERIOD;
            let counted = self.now();
            self.connector.set_time(counted);
            self.connector.on_time(&mut self.node);
            self.connector.resume_listeners();
            self.schedule.plan_for(&self.connector);
            self.node.on_time(counted);
            self.outages.on_time(&mut self.node, counted, timeout);
        }
        self.end_timers(now);
        self.rings.on_tick();
        self.park_idle_rings();
        self.node.has_agenda() && self.serve_agenda()
    }

    /// Looks for peers and clients that are gone without a word, and gives memory back.
    fn sweep(&mut self) {
        let now = self.now();
        self.node.peers().for_each(|peer| self.outages.look_at(peer.wire(), now));
        self.look_for_deaths();
        self.connector.listeners.sweep();
        self.connector.set_time(now);
        self.connector.make_offers(&mut self.node);
        self.connector.resume_listeners();
        self.schedule.plan_for(&self.connector);
        self.node.sweep();
        self.schedule.had_peers = self.node.has_peers();
    }

    /// Takes the next peers in turn, and ends those whose process has died unseen.
    fn look_for_deaths(&mut self) {
        let (first, mut count, mut dead) = (self.schedule.next_to_check, 0, Vec::new());
        for wire in self.node.peers().skip(first).take(CHECKS_PER_SWEEP).map(|peer| peer.wire()) {
            dead.extend(wire.lane().has_died_unseen().then(|| wire.id()));
            count += 1;
        }
        self.schedule.next_to_check = if count == CHECKS_PER_SWEEP { first + count } else { 0 };
        dead.into_iter().for_each(|id| self.node.hang_up(id, DIED));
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
