//! What the application is doing with a worker. Only paths that are slow anyway note it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use slab::Slab;
use ucr_transports::sys::clock;

use super::Engine;
use crate::inspect::{self, Entry, List, MOST_ENTRIES, State};
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::RUNS_APPLICATION;

/// A worker that has not progressed for this long counts as left alone.
const ABSENCE: Duration = Duration::from_millis(100);

/// What a blocking call waits for.
#[derive(Clone, Copy)]
pub enum Awaited {
    Operation(OpId),
    /// A condition of the call with this name.
    Condition(&'static &'static str),
}

/// A call that has had to wait, and since when.
pub type Call = (Awaited, Instant);

/// A collective that is on show.
pub struct Collective {
    pub call: Box<dyn Display + Send>,
    pub since: Instant,
    /// A blocking call runs it, so it is what the worker's thread waits in.
    pub blocks: bool,
    pub waits_for: Vec<PeerId>,
}

pub struct Activity {
    pub call: Option<Call>,
    pub collectives: Slab<Collective>,
    /// Both are on the coarse clock.
    progressed_at: Duration,
    quiet_since: Duration,
    /// Anything has happened since the last tick.
    has_worked: bool,
}

impl Default for Activity {
    fn default() -> Self {
        let (now, (call, collectives, has_worked)) = (clock::coarse(), Default::default());
        Self { call, collectives, progressed_at: now, quiet_since: now, has_worked }
    }
}

impl Activity {
    #[inline(always)]
    pub(super) fn note_work(&mut self, has_worked: bool) {
        self.has_worked |= has_worked;
    }

    pub(super) fn on_tick(&mut self, now: Duration) {
        // The service thread's turns are no sign of the application.
        if RUNS_APPLICATION.get() {
            let absence = now.saturating_sub(std::mem::replace(&mut self.progressed_at, now));
            if std::mem::take(&mut self.has_worked) || absence > ABSENCE {
                self.quiet_since = now;
            }
        }
    }
}

impl Engine {
    /// All that is shown of this worker but the name of its thread. A visit finds that outside the engine.
    pub(super) fn report(&mut self, is_visit: bool) -> inspect::Worker {
        let Self { activity, node, sleep, .. } = self;
        let mut running = Vec::from_iter(activity.collectives.iter().map(|(_, it)| it));
        running.sort_by_key(|collective| collective.since);
        let blocking = running.iter().rfind(|collective| collective.blocks);
        let named = |name: String| Some(Entry { name, ..Entry::default() });
        let now = clock::coarse();
        let absence = now.saturating_sub(activity.progressed_at);
        // Only joining waits outside the engine. Any other call has been left for a callback.
        let is_joining = blocking.is_some_and(|it| it.waits_for.is_empty());
        let is_away = is_visit && absence > ABSENCE && !is_joining;
        let (blocking, call) = (blocking.filter(|_| !is_away), activity.call.filter(|_| !is_away));
        let (state, duration, entry) = match (blocking, call) {
            (Some(it), _) => (State::Blocked, it.since.elapsed(), named(it.call.to_string())),
            (_, Some((Awaited::Operation(id), since))) => {
                (State::Blocked, since.elapsed(), node.describe(id))
            }
            (_, Some((Awaited::Condition(name), since))) => {
                (State::Blocked, since.elapsed(), named(name.to_string()))
            }
            _ if sleep.is_for_event_loop() => (State::Armed, absence, None),
            _ if absence > ABSENCE => (State::Computing, absence, None),
            _ => (State::Polling, now.saturating_sub(activity.quiet_since), None),
        };
        let needed = match (blocking, call) {
            (Some(collective), _) if !collective.waits_for.is_empty() => {
                collective.waits_for.clone()
            }
            (_, Some((Awaited::Operation(id), _))) => node.peers_needed_by(Some(id)),
            _ if state == State::Computing => Vec::new(),
            _ => node.peers_needed_by(None),
        };
        let collectives = running.iter().map(|collective| inspect::Collective {
            call: collective.call.to_string(),
            duration: collective.since.elapsed(),
            waits_for: node.names_of(&collective.waits_for),
        });
        let collectives = List::first(MOST_ENTRIES, collectives);
        inspect::Worker { state, duration, call: entry, collectives, ..node.report(&needed) }
    }
}
