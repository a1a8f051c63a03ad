//! The service thread, which takes a worker's turns while the worker's own thread computes.
//!
//! It looks at each worker of its context every few milliseconds. One that has taken no turn since
//! the last look is served until its thread calls again: the service thread takes the turns, arms the
//! worker and waits on its descriptor. It runs none of the application's code.
//!
//! An event loop gets the same few milliseconds to answer the descriptor. After that the descriptor
//! stays readable until the loop is back, so the service thread waits for its edges.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ucr_transports::sys::fork::ForkGuard;
use ucr_transports::sys::poller::{Alarm, Poller};
use ucr_transports::sys::{barrier, clock, thread};

use super::{Engine, EngineLock};
use crate::error::{Error, Result};
use crate::log::log;
use crate::proto::memory::RUNS_APPLICATION;

/// How long a worker is left to its own thread before it counts as unattended.
const PATIENCE: Duration = Duration::from_millis(5);
/// Turns in a row for one worker, before the others get theirs.
const TURNS: usize = 16;

/// The worker's thread may be taking turns.
const AWAKE: u8 = 0;
/// It sleeps in a blocking call.
const ASLEEP: u8 = 1;
/// The service thread has stopped looking at the worker, and has to be told when its thread is back.
const UNWATCHED: u8 = 2;

/// What a worker's thread shows the service thread of itself. None of it orders other memory.
pub struct Presence {
    turns: AtomicU32,
    state: AtomicU8,
    alarm: Arc<Alarm>,
}

impl Presence {
    #[inline]
    pub fn note_turn(&self) {
        self.turns.store(self.turns.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    pub fn note_sleep(&self) {
        _ = self.state.compare_exchange(AWAKE, ASLEEP, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn note_return(&self) {
        if self.state.load(Ordering::Relaxed) != AWAKE
            && self.state.swap(AWAKE, Ordering::Relaxed) == UNWATCHED
        {
            self.alarm.ring();
        }
    }

    /// Whether the worker's thread sleeps, and will tell when it wakes.
    fn leave_asleep(&self) -> bool {
        self.state.compare_exchange(ASLEEP, UNWATCHED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

/// A worker, as the service thread knows it.
struct Charge {
    engine: Weak<EngineLock>,
    presence: Arc<Presence>,
    /// Its count of turns at the last look.
    turns: u32,
    /// When it is looked at next, unless something tells the service thread sooner.
    due: Duration,
    /// Its poller, while the service thread waits on that.
    polled: Option<Arc<Poller>>,
    /// That wait is for edges. It lasts from one look to the next, since a new one reports at once.
    awaits_edges: bool,
    is_left_alone: bool,
    event_loop: EventLoop,
}

/// What the service thread expects of a worker's event loop.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum EventLoop {
    #[default]
    Unknown,
    /// It has armed the worker, and has first call on the descriptor.
    Waiting,
    /// The descriptor has become readable, and the loop has not come since.
    Called,
}

struct Shared {
    poller: Poller,
    alarm: Arc<Alarm>,
    /// Workers that the thread has not taken over yet. `None` tells it to end.
    new: Mutex<Option<Vec<Charge>>>,
}

/// A context's service thread. Dropping this ends it.
pub struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    has_barrier: bool,
    fork: Arc<ForkGuard>,
}

impl Service {
    pub fn start(fork: Arc<ForkGuard>) -> Result<Self> {
        let failed = |error| Error::system("start the service thread", error);
        let (poller, alarm) = (Poller::new().map_err(failed)?, Alarm::new().map_err(failed)?);
        poller.add(&alarm, 0, false).map_err(failed)?;
        let shared = Arc::new(Shared { poller, alarm: alarm.into(), new: Some(Vec::new()).into() });
        // Registering is quick only while the process has one thread.
        let (registered, theirs) = (barrier::register_for_process(), shared.clone());
        let thread = thread::spawn("ucr-service", move || run(&theirs)).map_err(failed)?;
        let has_barrier = registered.unwrap_or_else(|error| {
            let why = thread::why_not_started(&error);
            log!(info, "each call runs a memory barrier, since no child can try membarrier: {why}");
            false
        });
        Ok(Self { shared, thread: Some(thread), has_barrier, fork })
    }

    /// Puts an engine under its lock, and in the thread's care.
    pub fn adopt(&self, mut engine: Engine) -> std::io::Result<Arc<EngineLock>> {
        let alarm = self.shared.alarm.clone();
        let presence = Arc::new(Presence { turns: 0.into(), state: AWAKE.into(), alarm });
        engine.sleep.set_presence(presence.clone());
        let lock = Arc::new(EngineLock::new(engine, self.has_barrier)?);
        let (engine, due) = (Arc::downgrade(&lock), clock::precise() + PATIENCE);
        let (turns, polled, awaits_edges, is_left_alone, event_loop) = Default::default();
        let charge = Charge {
            engine,
            presence,
            turns,
            due,
            polled,
            awaits_edges,
            is_left_alone,
            event_loop,
        };
        self.shared.new.lock().iter_mut().zip([charge]).for_each(|(new, charge)| new.push(charge));
        self.shared.alarm.ring();
        Ok(lock)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.fork.forked() {
            // A child has neither the thread nor the use of what that shares with the parent.
            return std::mem::forget((self.thread.take(), self.shared.clone()));
        }
        *self.shared.new.lock() = None;
        self.shared.alarm.ring();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(shared: &Shared) {
    RUNS_APPLICATION.set(false);
    let (mut charges, mut ready) = (Vec::<Charge>::new(), Vec::new());
    loop {
        match &mut *shared.new.lock() {
            Some(new) => charges.append(new),
            None => return,
        }
        let now = clock::precise();
        charges
            .retain_mut(|charge| charge.look(&shared.poller, now, ready.contains(&charge.token())));
        let next = charges.iter().map(|charge| charge.due).min().unwrap_or(Duration::MAX);
        ready.clear();
        if let Err(error) = shared.poller.wait(next.saturating_sub(clock::precise()), &mut ready) {
            return log!(warn, "the service thread ends, since it cannot wait: {error}");
        } else if ready.contains(&0) {
            shared.alarm.take();
        }
    }
}

impl Charge {
    fn token(&self) -> u64 {
        Arc::as_ptr(&self.presence).addr() as u64
    }

    /// Does what the worker needs now. False if it is gone.
    fn look(&mut self, poller: &Poller, now: Duration, is_ready: bool) -> bool {
        let is_back =
            self.is_left_alone && self.presence.state.load(Ordering::Relaxed) != UNWATCHED;
        if !is_back && !is_ready && now < self.due && self.engine.strong_count() > 0 {
            return true;
        }
        let Some(engine) = self.engine.upgrade() else {
            self.stop_waiting(poller);
            return false;
        };
        let turns = self.presence.turns.load(Ordering::Relaxed);
        let is_attended = std::mem::replace(&mut self.turns, turns) != turns;
        if is_back || is_attended || !self.awaits_edges {
            self.stop_waiting(poller);
        }
        (self.due, self.is_left_alone) = (now + PATIENCE, false);
        if is_back || is_attended {
            self.event_loop = EventLoop::Unknown;
        } else if self.event_loop == EventLoop::Waiting {
            self.event_loop = EventLoop::Called;
        } else if self.presence.leave_asleep() {
            (self.due, self.is_left_alone) = (Duration::MAX, true);
        } else {
            // Without the barrier the lock is not biased, and so does not ask for it.
            (0..TURNS).find(|_| {
                engine.visit(true, |engine| self.serve(engine, poller, now)) != Some(false)
            });
        }
        true
    }

    /// Takes one turn for the worker, and tells whether that was the last for now.
    fn serve(&mut self, engine: &mut Engine, poller: &Poller, now: Duration) -> bool {
        self.due = now + PATIENCE;
        if engine.is_left_to_event_loop() && self.event_loop != EventLoop::Called {
            self.event_loop = EventLoop::Waiting;
            self.wait_on(engine, poller, Duration::MAX);
            return true;
        }
        self.event_loop = EventLoop::Unknown;
        let Some(longest) = engine.stand_in() else {
            self.due = now;
            return false;
        };
        self.wait_on(engine, poller, now.saturating_add(longest));
        true
    }

    /// Leaves the worker alone until it is `due`, its descriptor is readable or its thread is back.
    fn wait_on(&mut self, engine: &Engine, poller: &Poller, due: Duration) {
        if std::mem::replace(&mut self.awaits_edges, engine.is_roused()) != self.awaits_edges {
            self.stop_waiting(poller);
        }
        let add = || match self.awaits_edges {
            true => poller.add_edges(&**engine.poller(), self.token()),
            false => poller.add(&**engine.poller(), self.token(), false),
        };
        if self.polled.is_some() || add().is_ok() {
            self.presence.state.store(UNWATCHED, Ordering::Relaxed);
            (self.due, self.is_left_alone) = (due, true);
            self.polled = Some(engine.poller().clone());
        }
    }

    fn stop_waiting(&mut self, poller: &Poller) {
        self.polled.take().inspect(|polled| poller.remove(&**polled));
    }
}
