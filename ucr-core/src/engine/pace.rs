//! When a worker glances at its rings, looks around, and polls its sockets.
//!
//! Reading the clock in every turn would cost more than a message does. So the worker counts turns,
//! and adapts their number whenever it does read the clock.

use std::time::Duration;

/// A worker that has one ring and nothing else looks around after this many turns.
const MOST_TURNS: i32 = 256;
/// Any other looks around at about this interval.
const LOOK_INTERVAL: Duration = Duration::from_nanos(6600);
/// Glances between two such looks.
const GLANCES: u32 = 2;
/// While frames flow on rings, quiet sockets are polled at the first look after this time.
const SOCKET_INTERVAL: Duration = Duration::from_micros(17);
/// While the only socket with frames is read outright, a poll can only find room, or a new peer.
const LONE_SOCKET_INTERVAL: Duration = Duration::from_micros(100);
/// Rings count as flowing, and sockets as busy, for this long after their last frame.
const AFTERGLOW: Duration = Duration::from_micros(50);
/// Sockets on which only a new peer or a peer's end is expected are polled after this many looks
/// around, or after two in a row that follow no work.
const LOOKS_PER_POLL: u32 = 64;

#[derive(Default)]
pub struct Pace {
    /// Turns until the next glance or look, out of `turns`.
    countdown: i32,
    turns: i32,
    glances_left: u32,
    /// The last look came much later than it should have.
    was_late: bool,
    /// A ring has had a frame since the last look.
    has_flowed: bool,
    /// Frames are expected from the network and none flow on rings, so every turn looks around.
    prefers_network: bool,
    /// That was so before this look.
    looked_each_turn: bool,
    looked_at: Duration,
    flowed_at: Duration,
    polled_at: Duration,
    network_worked_at: Duration,
    looks: u32,
    idle_looks: u32,
}

impl Pace {
    pub fn look_now(&mut self) {
        (self.countdown, self.glances_left) = (0, 0);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.countdown <= 0
    }

    #[inline(always)]
    pub fn prefers_network(&self) -> bool {
        self.prefers_network
    }

    #[inline(always)]
    pub fn count_turns(&mut self, turns: u32) {
        self.countdown -= turns as i32;
    }

    #[inline(always)]
    pub fn note_flow(&mut self, has_flowed: bool) {
        self.has_flowed |= has_flowed;
    }

    /// Counts a message that a receive has taken outside a turn. A long one counts for its time.
    #[inline(always)]
    pub fn count_message(&mut self, len: usize) {
        self.count_turns(1 + (len >> 9) as u32);
        self.has_flowed = true;
    }

    /// Whether a glance will do this time, which is then counted.
    #[inline(always)]
    pub fn take_glance(&mut self) -> bool {
        let suffices = self.is_due() && self.glances_left > 0;
        if suffices {
            (self.countdown, self.glances_left) = (self.turns, self.glances_left - 1);
        }
        suffices
    }

    pub fn take_flow(&mut self) -> bool {
        std::mem::take(&mut self.has_flowed)
    }

    /// Counts a look, and plans the next as for a worker without company. True if it is time to poll
    /// the sockets on which no frame is expected.
    pub fn count_look(&mut self, follows_work: bool) -> bool {
        (self.countdown, self.glances_left) = (MOST_TURNS, 0);
        self.looked_each_turn = std::mem::take(&mut self.prefers_network);
        self.looks = self.looks.wrapping_add(1);
        self.idle_looks = if follows_work { 0 } else { self.idle_looks.saturating_add(1) };
        self.idle_looks >= 2 || self.looks.is_multiple_of(LOOKS_PER_POLL)
    }

    /// How many looks there have been. It wraps around.
    pub fn looks(&self) -> u32 {
        self.looks
    }

    pub fn note_idle_poll(&mut self) {
        self.idle_looks = 0;
    }

    /// Plans the next look of a worker that has company.
    pub fn keep_up(&mut self, now: Duration, has_flowed: bool, has_network: bool) {
        self.adapt(now);
        self.flowed_at = if has_flowed { now } else { self.flowed_at };
        self.prefers_network = has_network && now.saturating_sub(self.flowed_at) > AFTERGLOW;
        self.countdown = if self.prefers_network { 0 } else { self.turns };
        // An application that calls rarely must not spend its calls on glances.
        self.glances_left = if self.prefers_network || self.was_late { 0 } else { GLANCES };
    }

    fn adapt(&mut self, now: Duration) {
        let interval = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        if interval > 2 * LOOK_INTERVAL {
            // The application may compute between its calls, but one interrupt should not count for much.
            self.turns /= if std::mem::replace(&mut self.was_late, true) { 8 } else { 2 };
        } else if !self.looked_each_turn {
            let step = self.turns / 8 + 1;
            self.turns += if interval > LOOK_INTERVAL { -step } else { step };
            self.was_late = false;
        }
        self.turns = self.turns.clamp(1, MOST_TURNS);
    }

    pub fn is_network_busy(&self, now: Duration) -> bool {
        self.prefers_network || now.saturating_sub(self.network_worked_at) < AFTERGLOW
    }

    pub fn note_network_work(&mut self, now: Duration) {
        self.network_worked_at = now;
    }

    /// Whether it is time to poll the quiet sockets, which is then counted as done.
    pub fn take_poll(&mut self, now: Duration, is_read_outright: bool) -> bool {
        let interval = if is_read_outright { LONE_SOCKET_INTERVAL } else { SOCKET_INTERVAL };
        let is_up = now.saturating_sub(self.polled_at) >= interval;
        self.polled_at = if is_up { now } else { self.polled_at };
        is_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest times between two glances and between two polls, once the pace has settled.
    fn longest_gaps(pace: &mut Pace, now: &mut Duration, turn: Duration) -> [Duration; 2] {
        let (mut last, mut longest, settled) =
            ([*now; 2], [Duration::ZERO; 2], *now + 20_000 * turn);
        for _ in 0..40_000 {
            *now += turn;
            pace.count_turns(1);
            let glances = pace.is_due();
            let polls = glances && !pace.take_glance() && {
                pace.count_look(true);
                pace.keep_up(*now, true, true);
                pace.take_poll(*now, false)
            };
            for (index, _) in [glances, polls].iter().enumerate().filter(|(_, is)| **is) {
                let gap = *now - std::mem::replace(&mut last[index], *now);
                longest[index] = if *now > settled { longest[index].max(gap) } else { gap };
            }
        }
        longest
    }

    #[test]
    fn a_worker_that_is_progressed_rarely_polls_in_every_turn() {
        let (mut now, turn) = (Duration::from_secs(1), Duration::from_micros(100));
        assert_eq!(longest_gaps(&mut Pace::default(), &mut now, turn), [turn; 2]);
    }

    #[test]
    fn a_pause_on_the_rings_does_not_spoil_the_pace_for_when_they_flow_again() {
        let (mut pace, mut now) = (Pace::default(), Duration::from_secs(1));
        longest_gaps(&mut pace, &mut now, Duration::from_nanos(300));
        let turns = pace.turns;
        for _ in 0..1000 {
            now += if pace.prefers_network() { Duration::from_nanos(500) } else { LOOK_INTERVAL };
            pace.count_look(false);
            pace.keep_up(now, false, true);
        }
        assert!(pace.prefers_network() && pace.turns < 4 * turns, "{} after {turns}", pace.turns);
    }

    #[test]
    fn rings_and_sockets_keep_their_intervals_whatever_a_turn_takes() {
        let (mut pace, mut now) = (Pace::default(), Duration::from_secs(1));
        for nanos in [10, 300, 25, 900, 10] {
            let [rings, sockets] = longest_gaps(&mut pace, &mut now, Duration::from_nanos(nanos));
            assert!((1500..3000).contains(&rings.as_nanos()), "{nanos}: {rings:?}");
            assert!((17..26).contains(&sockets.as_micros()), "{nanos}: {sockets:?}");
        }
    }
}
