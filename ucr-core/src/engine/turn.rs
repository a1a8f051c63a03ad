//! One turn of a worker, whose cost follows the peers that have work.
//!
//! A turn reads the recent ring and serves the agenda. If it finds nothing, it looks at a few quiet
//! rings. Every two microseconds it *glances* at all rings, and each third time it *looks around*
//! instead: also at the devices, at the clock, and as often as they deserve at the sockets.

use std::time::Duration;

use ucr_transports::sys::clock;

use super::Engine;
use crate::proto::id::PeerId;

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
            self.pace.note_flow(true);
            self.tell_time(self.rings.recent());
        } else if let Some(id) = self.rings.search_slice() {
            worked = self.read_quiet(id);
        }
        if self.node.has_agenda() {
            worked |= self.serve_agenda();
        }
        self.pace.count_turns(1);
        if checks_clock && !worked && self.schedule.lags() {
            self.pace.look_now();
        }
        if self.pace.is_due() {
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
        self.pace.note_flow(has_frame);
        has_frame && self.read_ring(id)
    }

    /// Handles a ring's frames, which may end a transfer that is being timed.
    pub(super) fn read_ring(&mut self, id: PeerId) -> bool {
        let any = self.node.read(id);
        self.tell_time(id);
        any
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
            |lane| self.rings.spin(lane, &mut self.pace),
        );
        self.finish_turn(worked, false)
    }

    /// A turn that first waits a moment for an answer, if the program trades messages one for one.
    #[inline(always)]
    pub fn progress_expectantly(&mut self) -> bool {
        let worked = self.node.read_after(
            self.rings.recent(),
            #[inline(always)]
            |lane| {
                if lane.is_in_rally() { self.rings.await_answer(lane) } else { lane.is_readable() }
            },
        );
        self.finish_turn(worked, true)
    }

    /// Gives each peer that has work one turn.
    #[inline(never)]
    pub(super) fn serve_agenda(&mut self) -> bool {
        let (mut due, mut worked) = (std::mem::take(&mut self.due), false);
        self.node.take_agenda(&mut due);
        let mut rest = due.drain(..);
        while let Some(id) = rest.next() {
            worked |= self.serve(id);
            if rest.len() > 0 && self.cutoff.has_passed() {
                self.node.put_off(&mut rest);
            }
        }
        drop(rest);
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

    #[inline(always)]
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
            any |= self.read_ring(id);
            self.rings.note_active(&mut self.node, id);
            if any && self.cutoff.has_passed() {
                break;
            }
        }
        any
    }

    /// Looks at everything but the recent ring. The turn that leads here has `worked`, or not.
    #[inline(never)]
    pub(super) fn look_around(&mut self, worked: bool) -> bool {
        let found = self.rings.len() > 1 && self.read_rest_of_quiet();
        if self.pace.take_glance() && !self.node.has_agenda() {
            self.pace.note_flow(found);
            return found;
        }
        self.look_beyond_rings(worked, found)
    }

    #[inline(never)]
    fn look_beyond_rings(&mut self, worked: bool, mut found: bool) -> bool {
        self.sleep.note_presence();
        let has_flowed = self.pace.take_flow() | found;
        let mut polls = self.pace.count_look(has_flowed | worked);
        if self.has_company() {
            let (now, has_network) = (clock::precise(), self.has_network());
            self.pace.keep_up(now, has_flowed, has_network);
            if has_network || self.rings.has_parked() {
                polls = false;
                if self.look_at_network(now, self.pace.is_network_busy(now) && !worked) {
                    self.pace.note_network_work(now);
                    found = true;
                }
            }
        }
        self.activity.note_work(has_flowed | worked | found);
        if self.schedule.has_ticked() {
            // The application may have been away since the idle turns looked.
            found |= self.read_all_quiet() | self.poll(Duration::ZERO) | self.on_tick();
        } else if polls {
            self.pace.note_idle_poll();
            found |= self.poll(Duration::ZERO);
        }
        if found && self.node.has_agenda() {
            // Answers leave in this same turn.
            self.serve_agenda();
        }
        found
    }

    /// Takes the devices' completions, and polls the sockets if they are `busy` or their time is up.
    fn look_at_network(&mut self, now: Duration, is_busy: bool) -> bool {
        let has_completions = self.poll_fabric(false);
        let is_only_source = !self.schedule.expects_handshake() && !self.rings.has_parked();
        let is_read_outright =
            is_busy && !has_completions && is_only_source && self.on_sockets.len() == 1;
        let is_up = self.pace.take_poll(now, is_read_outright);
        if is_up && !(is_only_source && self.on_sockets.len() == 1) {
            self.poll_every_socket();
        }
        has_completions
            | match (self.on_sockets.first(), self.on_sockets.len()) {
                _ if is_up => self.poll(Duration::ZERO),
                _ if !is_busy || has_completions => false,
                (None, _) if is_only_source => false,
                (Some(&only), _) if is_read_outright => self.read_lone_socket(only),
                _ => self.poll(Duration::ZERO),
            }
    }
}
