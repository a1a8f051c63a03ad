//! One turn of a worker, whose cost follows the peers that have work.
//!
//! A turn reads the recent ring and serves the agenda. If it finds nothing, it looks at a few quiet
//! rings. Every few microseconds it also *looks around*: at all rings, at the devices, at the clock,
//! and as often as they deserve at the sockets.

use std::time::Duration;

use ucr_transports::sys::clock;

use super::Engine;
use crate::proto::id::PeerId;

/// A worker that has one ring and nothing else looks around after this many turns.
const MOST_TURNS: i32 = 256;
/// Any other adapts its number of turns, so that it looks around at about this interval.
const LOOK_INTERVAL: Duration = Duration::from_nanos(3400);
/// While frames flow on rings, quiet sockets are polled this often, which costs about a hundredth.
const SOCKET_INTERVAL: Duration = Duration::from_micros(16);
/// Rings count as flowing, and sockets as busy, for this long after their last frame.
const AFTERGLOW: Duration = Duration::from_micros(50);
/// Sockets on which only a new peer or a peer's end is expected are polled after this many looks
/// around, or after two in a row that follow no work.
const LOOKS_PER_POLL: u32 = 64;

/// When a worker looks around next.
#[derive(Default)]
pub struct Pace {
    /// Turns until then, out of `turns`.
    countdown: i32,
    turns: i32,
    /// The last look came much later than it should have.
    was_late: bool,
    /// A ring has had a frame since the last look.
    has_flowed: bool,
    /// Frames are expected from the network and none flow on rings, so every turn looks around.
    prefers_network: bool,
    looked_at: Duration,
    flowed_at: Duration,
    polled_at: Duration,
    network_worked_at: Duration,
    looks: u32,
    idle_looks: u32,
}

impl Pace {
    pub fn look_now(&mut self) {
        self.countdown = 0;
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.countdown <= 0
    }

    #[inline(always)]
    pub fn prefers_network(&self) -> bool {
        self.prefers_network
    }

    /// Counts a message that a receive has taken outside a turn. A long one counts for its time.
    #[inline(always)]
    pub fn count_message(&mut self, len: usize) {
        self.countdown -= 1 + (len >> 9) as i32;
        self.has_flowed = true;
    }

    fn adapt(&mut self, now: Duration) {
        let interval = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        if interval > 2 * LOOK_INTERVAL {
            // The application may compute between its calls, but one interrupt should not count for much.
            self.turns /= if std::mem::replace(&mut self.was_late, true) { 8 } else { 2 };
        } else {
            let step = self.turns / 8 + 1;
            self.turns += if interval > LOOK_INTERVAL { -step } else { step };
            self.was_late = false;
        }
        self.turns = self.turns.clamp(1, MOST_TURNS);
    }
}

impl Engine {
    /// One turn. With `checks_clock`, an idle one also finds out whether the caller has been away.
    #[inline(always)]
    pub fn progress(&mut self, checks_clock: bool) -> bool {
        let worked = self.node.read(self.rings.recent());
        self.finish_turn(worked, checks_clock)
    }

    /// All of a turn but the reading of the recent ring, which has `worked` or not.
    #[inline(always)]
    fn finish_turn(&mut self, mut worked: bool, checks_clock: bool) -> bool {
        if worked {
            self.pace.has_flowed = true;
        } else if let Some(id) = self.rings.search_slice() {
            worked = self.read_quiet(id);
        }
        if self.node.has_agenda() {
            worked |= self.serve_agenda();
        }
        self.pace.countdown -= 1;
        if self.pace.is_due() || checks_clock && !worked && self.schedule.lags() {
            worked |= self.look_around(worked);
        }
        worked
    }

    /// Reads a ring whose watch is raised, and makes it the recent one if it has a frame.
    #[inline(never)]
    fn read_quiet(&mut self, id: PeerId) -> bool {
        let has_frame = self.node.is_readable(id);
        match has_frame {
            true => self.rings.favour(&mut self.node, id),
            false => self.rings.note_active(&mut self.node, id),
        }
        self.pace.has_flowed |= has_frame;
        has_frame && self.node.read(id)
    }

    /// Whether a blocking call should start by spinning on the rings.
    #[inline(always)]
    pub(super) fn may_spin(&self) -> bool {
        !self.pace.prefers_network() && !self.node.has_agenda() && !self.node.has_news()
    }

    /// A turn that first waits a moment for a frame, if rings are the likeliest to bring one.
    #[inline(always)]
    pub fn spin_and_progress(&mut self) -> bool {
        if !self.may_spin() {
            return self.progress(false);
        }
        let worked = self.node.read_after(
            self.rings.recent(),
            #[inline(always)]
            |lane| self.rings.spin(lane),
        );
        self.finish_turn(worked, false)
    }

    /// Gives each peer that has work one turn.
    #[inline(never)]
    pub(super) fn serve_agenda(&mut self) -> bool {
        let (mut due, mut worked) = (std::mem::take(&mut self.due), false);
        self.node.take_agenda(&mut due);
        due.drain(..).for_each(|id| worked |= self.serve(id));
        self.due = due;
        if worked && self.has_company() {
            // Such a turn may have been long.
            self.pace.look_now();
        }
        worked
    }

    fn serve(&mut self, id: PeerId) -> bool {
        let mut worked = self.node.exchange(id);
        self.tell_time(id);
        if self.node.copy(id) {
            self.tell_time(id);
            worked = true;
        }
        worked |= self.take_notices(id);
        self.rings.note_active(&mut self.node, id);
        if self.node.peer(id).is_some_and(|peer| peer.wire().fault().is_some()) {
            self.retire(id);
            worked = true;
        }
        self.node.end_turn(id);
        worked
    }

    fn tell_time(&mut self, id: PeerId) {
        if let Some(peer) = self.node.peer(id).filter(|peer| peer.awaits_time()) {
            peer.note_time(clock::precise());
        }
    }

    /// Whether frames are expected on sockets or devices.
    fn has_network(&self) -> bool {
        !self.on_sockets.is_empty()
            || self.schedule.expects_handshake()
            || self.connector.fabric().is_some()
    }

    fn has_company(&self) -> bool {
        self.rings.len() > 1 || self.rings.has_parked() || self.has_network()
    }

    /// Reads every quiet ring that has a frame, and tells whether any had.
    pub(super) fn read_all_quiet(&mut self) -> bool {
        self.rings.forget_searches();
        self.read_rest_of_quiet()
    }

    /// The same for the rings that idle turns have not looked at since.
    fn read_rest_of_quiet(&mut self) -> bool {
        let mut any = false;
        while let Some(id) = self.rings.search_rest() {
            any |= self.node.read(id);
            self.rings.note_active(&mut self.node, id);
        }
        any
    }

    /// Looks at everything but the recent ring. The turn that leads here has `worked`, or not.
    #[inline(never)]
    pub(super) fn look_around(&mut self, worked: bool) -> bool {
        self.sleep.note_presence();
        let mut found = self.rings.len() > 1 && self.read_rest_of_quiet();
        let has_flowed = std::mem::take(&mut self.pace.has_flowed) | found;
        self.pace.looks = self.pace.looks.wrapping_add(1);
        self.pace.idle_looks = if has_flowed | worked { 0 } else { self.pace.idle_looks + 1 };
        let mut polls = self.pace.idle_looks >= 2 || self.pace.looks.is_multiple_of(LOOKS_PER_POLL);
        (self.pace.countdown, self.pace.prefers_network) = (MOST_TURNS, false);
        if self.has_company() {
            let (now, has_network, pace) = (clock::precise(), self.has_network(), &mut self.pace);
            pace.adapt(now);
            pace.flowed_at = if has_flowed { now } else { pace.flowed_at };
            pace.prefers_network = has_network && now.saturating_sub(pace.flowed_at) > AFTERGLOW;
            pace.countdown = if pace.prefers_network { 0 } else { pace.turns };
            let is_busy =
                pace.prefers_network || now.saturating_sub(pace.network_worked_at) < AFTERGLOW;
            let is_overdue = now.saturating_sub(pace.polled_at) >= SOCKET_INTERVAL;
            if has_network || self.rings.has_parked() {
                polls = is_overdue;
                pace.polled_at = if polls { now } else { pace.polled_at };
                if self.look_at_network(is_busy && !worked, std::mem::take(&mut polls)) {
                    (found, self.pace.network_worked_at) = (true, now);
                }
            }
        }
        if self.schedule.has_ticked() {
            // The application may have been away since the idle turns looked.
            found |= self.read_all_quiet() | self.poll(Duration::ZERO) | self.on_tick();
        } else if polls {
            self.pace.idle_looks = 0;
            found |= self.poll(Duration::ZERO);
        }
        if found && self.node.has_agenda() {
            // Answers leave in this same turn.
            self.serve_agenda();
        }
        found
    }

    /// Takes the devices' completions, and polls the sockets if they are `busy` or their time `is_up`.
    fn look_at_network(&mut self, is_busy: bool, is_up: bool) -> bool {
        let has_completions = self.poll_fabric(false);
        let is_only_source = !self.schedule.expects_handshake() && !self.rings.has_parked();
        has_completions
            | match (self.on_sockets.first(), self.on_sockets.len()) {
                _ if is_up => self.poll(Duration::ZERO),
                _ if !is_busy || has_completions => false,
                (None, _) if is_only_source => false,
                // Reading the only socket outright saves asking the poller first.
                (Some(&only), 1) if is_only_source => self.node.fetch(only),
                _ => self.poll(Duration::ZERO),
            }
    }
}
