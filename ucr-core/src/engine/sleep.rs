//! Sleeping without missing anything, and being woken.

use std::sync::Arc;
use std::time::Duration;

use ucr_transports::sys::barrier;
use ucr_transports::sys::poller::{Alarm, Timer};

use super::Engine;
use crate::error::{Error, Result};
use crate::state::id::Token;
use crate::state::peer::Peer;

/// Without the barrier a kick can be missed, so a sleep is no longer than this.
const NAP: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Sleep {
    /// An event loop waits on the descriptor, so new work has to wake it.
    pub armed: bool,
    /// That has been done: the timer keeps the descriptor readable until the loop arms again.
    roused: bool,
    /// Both are made at their first use, to save descriptors.
    alarm: Option<Arc<Alarm>>,
    timer: Option<Timer>,
}

impl Sleep {
    /// Silences the alarm, and tells whether it had rung.
    pub fn silence(&mut self) -> bool {
        self.alarm.as_ref().is_some_and(|alarm| alarm.take())
    }

    /// Wakes the event loop. Unlike the alarm, the timer is not silenced by this worker's own polls.
    #[cold]
    pub fn rouse(&mut self) {
        if !self.roused {
            self.set_roused(true);
        }
    }

    fn set_roused(&mut self, roused: bool) {
        self.roused = roused;
        // It cannot fail for a timer that `arm` has set before.
        _ = self.timer.as_ref().map(|timer| timer.set(Duration::from_nanos(roused.into())));
    }
}

/// Asks a peer for a kick, and tells whether that needs the heavy barrier.
pub(super) fn arm(peer: &mut Peer) -> bool {
    let Some(link) = peer.wire.link() else { return false };
    link.arm(peer.outbox.blocked || peer.outbox.wants_room);
    let sleeper_pays = link.sleeper_pays;
    peer.wire.kick_if_asked();
    sleeper_pays && peer.wire.channel().is_some()
}

impl Engine {
    /// What wakes this worker from another thread.
    pub fn alarm(&mut self) -> Result<Arc<Alarm>> {
        if let Some(alarm) = &self.sleep.alarm {
            return Ok(alarm.clone());
        }
        let alarm = Alarm::new().and_then(|alarm| {
            self.hub.poller.add(&alarm, Token::Wake.encode(), false).map(|()| alarm)
        });
        Ok(self
            .sleep
            .alarm
            .insert(Arc::new(alarm.map_err(|error| Error::system("create an eventfd", error))?))
            .clone())
    }

    /// Arms the hot peers and looks once more. Returns how long it is then safe to sleep, if at all.
    fn prepare_to_sleep(&mut self) -> Option<Duration> {
        let mut needs_barrier = false;
        for &id in &self.hub.hot {
            needs_barrier |= self.peers.get(id).is_some_and(arm);
        }
        let longest = if needs_barrier && !barrier::heavy() { NAP } else { Duration::MAX };
        let unblocked =
            |id: &_| self.peers.get(*id).is_some_and(|peer| peer.busy && !peer.outbox.blocked);
        // A peer that only now finds its ring full has not asked to be told of room.
        let unsettled = self.hub.hot.iter().any(unblocked);
        let mut quiet = !self.serve_hot() && !unsettled;
        for &id in &self.hub.hot {
            if let Some(peer) = self.peers.get(id).filter(|peer| peer.outbox.wants_room) {
                peer.outbox.wants_room = peer.wire.link().is_some_and(|link| !link.has_made_room());
                quiet &= peer.outbox.wants_room;
            }
        }
        quiet.then(|| Some(self.time_to_tick().min(longest).min(self.arm_fabric()?)))?
    }

    /// Spares the hot peers their kicks, now that this side polls again.
    fn wake(&mut self) {
        self.sleep.armed = false;
        for &id in &self.hub.hot {
            if let Some(link) = self.peers.get(id).and_then(|peer| peer.wire.link()) {
                link.disarm();
            }
        }
    }

    /// Takes over from an event loop, whose descriptor may have become readable.
    #[cold]
    pub fn resume(&mut self) {
        self.sleep.rouse();
        self.wake();
        self.poll(Duration::ZERO);
    }

    /// Sleeps until something happens, for `timeout` at most. True if something did.
    pub fn doze(&mut self, timeout: Duration) -> bool {
        let roused = self.sleep.roused;
        if roused {
            self.sleep.set_roused(false);
        }
        let worked = self.prepare_to_sleep().is_none_or(|longest| self.poll(longest.min(timeout)));
        if roused {
            self.sleep.set_roused(true);
        }
        self.wake();
        worked | self.progress(true)
    }

    /// Prepares for an event loop to wait on the descriptor. False if there is work to do first.
    pub fn arm(&mut self) -> Result<bool> {
        let failed = |error| Error::system("set a timer", error);
        if self.sleep.timer.is_none() {
            let timer = Timer::new().map_err(failed)?;
            self.hub.poller.add(&timer, Token::Timer.encode(), false).map_err(failed)?;
            self.sleep.timer = Some(timer);
        }
        // The descriptor must be unreadable first, or an edge-triggered loop would not see it change.
        self.sleep.set_roused(false);
        let to_tell = self.poll(Duration::ZERO) || self.hub.has_news();
        let longest = if to_tell { None } else { self.prepare_to_sleep() };
        match (longest, &self.sleep.timer) {
            (Some(longest), Some(timer)) => {
                timer.set(longest).map_err(failed)?;
                self.sleep.armed = true;
            }
            _ => self.wake(),
        }
        Ok(self.sleep.armed)
    }
}
