//! Sleeping without missing anything, and being woken.

use std::sync::Arc;
use std::time::Duration;

use ucr_transports::lane::Armed;
use ucr_transports::sys::clock;
use ucr_transports::sys::poller::{Alarm, Timer};

use super::Engine;
use super::service::Presence;
use crate::error::{Error, Result};
use crate::token::Token;

/// How soon a doorbell that was only almost armed is followed by another look at its ring.
const SECOND_LOOK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Sleep {
    /// Somebody waits on the descriptor: an event loop, or else the service thread.
    is_armed: bool,
    for_event_loop: bool,
    /// The timer keeps the descriptor readable until the loop arms again.
    is_roused: bool,
    /// The service thread has done something that the application may be waiting for.
    has_unreported_work: bool,
    /// When the rings have to be looked at again, whatever their doorbells do.
    second_look: Option<Duration>,
    /// Both are made at their first use, to save descriptors.
    alarm: Option<Arc<Alarm>>,
    timer: Option<Timer>,
    presence: Option<Arc<Presence>>,
}

impl Sleep {
    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    pub(super) fn is_for_event_loop(&self) -> bool {
        self.for_event_loop
    }

    /// Whether every doorbell that is armed can be relied on by now.
    pub(super) fn is_settled(&self) -> bool {
        self.second_look.is_none_or(|due| clock::precise() >= due)
    }

    /// Notes that a doorbell is only almost armed. Arming it again would not tell.
    pub(super) fn plan_second_look(&mut self, now: Duration) {
        self.second_look = Some(now + SECOND_LOOK);
    }

    pub(super) fn set_presence(&mut self, presence: Arc<Presence>) {
        self.presence = Some(presence);
    }

    /// Shows the service thread that the application is progressing the worker.
    #[inline]
    pub(super) fn note_presence(&self) {
        self.presence.iter().for_each(|presence| presence.note_turn());
    }

    /// Silences the alarm, and tells whether it had rung.
    pub(super) fn silence(&mut self) -> bool {
        self.alarm.as_ref().is_some_and(|alarm| alarm.take())
    }

    /// Wakes whoever waits on the descriptor, since a call may have left the worker work.
    #[inline(always)]
    pub fn rouse_if_armed(&mut self) {
        if self.is_armed {
            self.rouse();
        }
    }

    /// Unlike the alarm, the timer is not silenced by this worker's own polls.
    #[cold]
    fn rouse(&mut self) {
        self.presence.iter().for_each(|presence| presence.note_return());
        if self.for_event_loop && !self.is_roused {
            self.set_roused(true);
        }
    }

    fn set_roused(&mut self, is_roused: bool) {
        self.is_roused = is_roused;
        // It cannot fail for a timer that `arm` has set before.
        _ = self.timer.as_ref().map(|timer| timer.set(Duration::from_nanos(is_roused.into())));
    }
}

impl Engine {
    /// What wakes this worker from another thread.
    pub fn alarm(&mut self) -> Result<Arc<Alarm>> {
        if let Some(alarm) = &self.sleep.alarm {
            return Ok(alarm.clone());
        }
        let watch = |alarm| self.poller.add(&alarm, Token::Wake.encode(), false).map(|()| alarm);
        let alarm = Alarm::new()
            .and_then(watch)
            .map_err(|error| Error::system("create an eventfd", error))?;
        Ok(self.sleep.alarm.insert(Arc::new(alarm)).clone())
    }

    /// Arms the watched rings and looks once more. Returns how long it is then safe to sleep, if at all.
    fn prepare_to_sleep(&mut self) -> Option<Duration> {
        self.poll_every_socket();
        let (now, mut is_quiet) = (clock::precise(), true);
        self.sleep.second_look.take_if(|due| now >= *due);
        for (id, _) in self.rings.peers() {
            let Some(peer) = self.node.peer(id) else { continue };
            let for_room = peer.waits_for_room();
            if peer.wire().lane().arm(for_room) == Armed::Almost {
                self.sleep.plan_second_look(now);
            }
            is_quiet &= !peer.has_room_again();
        }
        // A peer that only now finds its ring full has not asked to be told of room.
        is_quiet &= self.node.is_stalled();
        is_quiet &=
            !(self.read_ring(self.rings.recent()) | self.read_all_quiet() | self.serve_agenda());
        let second_look = self.sleep.second_look.map_or(Duration::MAX, |due| due - now);
        is_quiet.then(|| Some(self.time_to_tick().min(second_look).min(self.arm_fabric()?)))?
    }

    /// Spares the peers that are in use their wake-ups, now that this side looks by itself again. The
    /// doorbells of idle ones stay armed, so a sleep costs nothing for those.
    fn wake(&mut self) {
        for (id, _) in self.rings.peers().filter(|&(_, is_idle)| !is_idle) {
            self.node.peer(id).into_iter().for_each(|peer| peer.wire().lane().disarm());
        }
    }

    /// Takes over from an event loop or the service thread. The descriptor may have become readable.
    #[cold]
    pub fn resume(&mut self) {
        self.sleep.rouse();
        (self.sleep.is_armed, self.sleep.for_event_loop) = (false, false);
        self.pace.look_now();
        // A loop that only its timer has woken is about to arm again.
        let worked = self.poll(Duration::ZERO);
        if worked || self.sleep.presence.is_some() {
            self.wake();
        }
        // The service thread can arm the worker between a wait's last check and its sleep.
        self.sleep.has_unreported_work |= worked && self.sleep.presence.is_some();
    }

    /// Sleeps until something happens, for `timeout` at most. True if something did.
    pub fn doze(&mut self, timeout: Duration) -> bool {
        self.answer_inquiry();
        if std::mem::take(&mut self.sleep.has_unreported_work) {
            return true;
        }
        let was_roused = self.sleep.is_roused;
        if was_roused {
            self.sleep.set_roused(false);
        }
        let longest = self.prepare_to_sleep();
        self.sleep.presence.iter().for_each(|presence| presence.note_sleep());
        let mut worked = longest.is_none_or(|longest| self.poll(longest.min(timeout)));
        self.sleep.presence.iter().for_each(|presence| presence.note_return());
        if was_roused {
            self.sleep.set_roused(true);
        }
        self.pace.look_now();
        worked |= self.progress(true);
        if worked {
            self.wake();
        }
        worked
    }

    /// Prepares for an event loop to wait on the descriptor. False if there is work to do first.
    pub fn arm(&mut self) -> Result<bool> {
        let failed = |error| Error::system("set a timer", error);
        if self.sleep.timer.is_none() {
            let timer = Timer::new().map_err(failed)?;
            self.poller.add(&timer, Token::Timer.encode(), false).map_err(failed)?;
            self.sleep.timer = Some(timer);
        }
        // The descriptor must be unreadable first, or an edge-triggered loop would not see it change.
        self.sleep.set_roused(false);
        let has_work =
            std::mem::take(&mut self.sleep.has_unreported_work) | self.poll(Duration::ZERO);
        let has_news = self.node.has_news() || self.node.ops().has_completions();
        let longest = if has_work || has_news { None } else { self.prepare_to_sleep() };
        match (longest, &self.sleep.timer) {
            (Some(longest), Some(timer)) => timer.set(longest).map_err(failed)?,
            _ => self.wake(),
        }
        self.sleep.presence.iter().for_each(|presence| presence.note_return());
        (self.sleep.is_armed, self.sleep.for_event_loop) = (longest.is_some(), longest.is_some());
        Ok(longest.is_some())
    }

    /// Takes turns for an application that computes. Returns how long the service thread may then
    /// wait on the descriptor, or `None` if there is more to do.
    pub(super) fn stand_in(&mut self) -> Option<Duration> {
        // The application's own turns are what the service thread counts.
        let presence = self.sleep.presence.take();
        if self.sleep.for_event_loop && !self.sleep.is_roused {
            // This turn takes the events that would have woken the loop.
            self.sleep.set_roused(true);
        }
        self.pace.look_now();
        let worked = self.poll(Duration::ZERO) | self.progress(true);
        let longest = if worked { None } else { self.prepare_to_sleep() };
        self.sleep.has_unreported_work |= longest.is_none();
        (self.sleep.presence, self.sleep.is_armed) = (presence, true);
        longest
    }

    /// Whether an event loop has armed the worker, and nothing has given it work since but the descriptor.
    pub(super) fn is_left_to_event_loop(&self) -> bool {
        self.sleep.for_event_loop && !self.sleep.is_roused
    }

    /// Whether the descriptor is kept readable for an event loop.
    pub(super) fn is_roused(&self) -> bool {
        self.sleep.is_roused
    }
}
