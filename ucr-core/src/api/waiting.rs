//! Waiting: spin, then yield, then sleep.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use ucr_transports::sys::poller::Alarm;

use super::worker::Worker;
use crate::engine::{Awaited, Call, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::OpId;

/// Idle turns between two readings of the clock. A ping-pong on shared memory never gets that far.
const TURNS_PER_SPIN: u32 = 256;
const SPIN_FOR: Duration = Duration::from_micros(20);
/// Being woken takes tens of microseconds, which this keeps small beside the wait itself.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// Where ranks take turns on a CPU, a wait yields for [`YIELD_FOR`] times their number, divided by this.
const RANKS_PER_YIELD_FOR: u16 = 2;
/// A yield that takes this long has let another thread run.
const SWITCH: Duration = Duration::from_nanos(1500);
/// After a yield that gave a whole time slice away, some waits sleep instead, since a sleeper gets the
/// CPU back when it is woken. Their number doubles up to this while that keeps happening.
const WAITS_WITHOUT_YIELD: u8 = 64;

/// What earlier waits have shown about who else wants this CPU.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    /// Spinning would only keep the peer from running.
    pub crowded: bool,
    no_yield: u8,
    /// What `no_yield` was last set to, less one for each quick yield since.
    penalty: u8,
    /// How many ranks of its job are known to take turns on this CPU, or 0.
    ranks_per_cpu: u16,
}

impl Patience {
    pub fn among(self, ranks_per_cpu: usize) -> Self {
        Self { ranks_per_cpu: ranks_per_cpu.try_into().unwrap_or(u16::MAX), ..self }
    }

    /// How long a wait yields before it sleeps. A yield that takes as long has given a time slice away.
    /// Where many ranks take turns, one round of their own yields may last longer than [`YIELD_FOR`].
    fn yield_for(self) -> Duration {
        let rounds = if self.crowded { self.ranks_per_cpu / RANKS_PER_YIELD_FOR } else { 0 };
        YIELD_FOR * u32::from(rounds.max(1))
    }
}

#[cold]
pub(super) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the deadline passed")
}

/// Whether a wait runs the application's callbacks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Callbacks {
    Run,
    /// The caller may be unwinding, where a second panic would abort.
    Defer,
}

/// A wait that has outlasted its first bout of spinning. `ucr-info -p` shows it until it is dropped.
struct LongWait<'a> {
    worker: &'a Worker,
    /// The wait whose callback has begun this one.
    outer: Option<Call>,
    idle_since: Option<Instant>,
}

impl<'a> LongWait<'a> {
    fn begin(worker: &'a Worker, call: Call) -> Self {
        let outer = worker.inspect().ok().and_then(|mut engine| engine.activity.call.replace(call));
        Self { worker, outer, idle_since: None }
    }
}

impl Drop for LongWait<'_> {
    #[cold]
    fn drop(&mut self) {
        if let Ok(mut engine) = self.worker.inspect() {
            engine.activity.call = self.outer;
        }
    }
}

impl Worker {
    /// Progresses until `done` returns true. It is asked after everything that happens.
    ///
    /// The wait spins, then yields, then sleeps. If `done` depends on another thread, that thread
    /// has to use [`waker`](Self::waker).
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) once the deadline has passed.
    #[inline]
    pub fn progress_until(
        &self,
        deadline: Option<Instant>,
        done: impl FnMut() -> bool,
    ) -> Result<()> {
        self.context().check_fork()?;
        self.wait(Awaited::Condition(&"progress_until"), deadline, Callbacks::Run, done)
    }

    /// Progresses until an operation is done.
    #[inline]
    pub(crate) fn wait_for(&self, id: OpId, deadline: Option<Instant>) -> Result<()> {
        self.wait(
            Awaited::Operation(id),
            deadline,
            Callbacks::Run,
            #[inline(always)]
            || self.is_done(id),
        )
    }

    /// The same without a deadline, in one place for every type of request.
    #[inline(never)]
    pub(super) fn wait_out(&self, id: OpId) {
        // It fails only in a forked child or within a `Pack`, and then the operation's release does too.
        _ = self.wait_for(id, None);
    }

    /// Progresses until `done`, without running any of the application's code.
    pub(super) fn drain(&self, mut done: impl FnMut(&mut Engine) -> bool) {
        // It fails only in a forked child, whose memory no peer writes.
        _ = self.wait(
            Awaited::Condition(&"end of a scope or a loan"),
            None,
            Callbacks::Defer,
            || self.inspect().map_or(true, |mut engine| done(&mut engine)),
        );
    }

    /// Like [`progress_until`](Self::progress_until), without running any of the application's code.
    #[cold]
    pub(crate) fn wait_quietly(&self, deadline: Instant, done: impl FnMut() -> bool) -> Result<()> {
        let awaited = Awaited::Condition(&"end of a failed collective");
        self.wait(awaited, Some(deadline), Callbacks::Defer, done)
    }

    /// In a forked child everything is done, with an error. Within a `Pack` nothing is.
    #[inline(always)]
    pub(crate) fn is_done(&self, id: OpId) -> bool {
        match self.inspect() {
            Ok(mut engine) => engine.node.ops().at(id).is_done(),
            Err(_) => self.context().is_forked(),
        }
    }

    #[inline(always)]
    fn turn(
        &self,
        manner: (Callbacks, Option<Instant>),
        turn: impl FnOnce(&mut Engine) -> bool,
    ) -> Result<bool> {
        match manner {
            (Callbacks::Run, None) => self.drive(turn),
            (Callbacks::Run, Some(deadline)) => self.drive_until(deadline, turn),
            (Callbacks::Defer, _) => Ok(turn(&mut *self.take_over()?)),
        }
    }

    #[inline(always)]
    fn wait(
        &self,
        awaited: Awaited,
        deadline: Option<Instant>,
        callbacks: Callbacks,
        mut done: impl FnMut() -> bool,
    ) -> Result<()> {
        if done() {
            return Ok(());
        } else if !self.shared.patience.get().crowded {
            self.turn(
                (callbacks, deadline),
                #[inline(always)]
                |engine| engine.spin_and_progress(),
            )?;
            if done() {
                return Ok(());
            }
        }
        let mut long = None;
        loop {
            let crowded = self.shared.patience.get().crowded;
            let mut worked = false;
            for _ in 0..if crowded { 1 } else { TURNS_PER_SPIN } {
                if done() {
                    return Ok(());
                }
                worked |= self.turn((callbacks, deadline), |engine| engine.progress(false))?;
                if worked && deadline.is_some() {
                    break;
                }
            }
            if done() {
                return Ok(());
            }
            self.rest((awaited, &mut long), deadline, callbacks, worked, &mut done)?;
        }
    }

    /// Yields, and learns from the time that has passed `since` who else wants the CPU.
    fn yield_since(&self, since: Instant) -> (Instant, Patience) {
        std::thread::yield_now();
        let now = Instant::now();
        let before = Patience { crowded: now - since >= SWITCH, ..self.shared.patience.get() };
        let is_slice = now - since >= before.yield_for();
        let penalty = match is_slice {
            true => (2 * before.penalty).clamp(2, WAITS_WITHOUT_YIELD),
            false => before.penalty.saturating_sub(1),
        };
        let no_yield = if is_slice { penalty } else { 0 };
        let patience = Patience { no_yield, penalty, ..before };
        self.shared.patience.set(patience);
        (now, patience)
    }

    /// Yields unless sleeping has lately been better, and tells whether another thread has run.
    pub(super) fn try_yield(&self) -> bool {
        self.shared.patience.get().no_yield == 0 && self.yield_since(Instant::now()).1.crowded
    }

    /// Called between bouts of spinning. Returns when it is time for the next.
    #[inline(never)]
    fn rest<'a>(
        &'a self,
        (awaited, long): (Awaited, &mut Option<LongWait<'a>>),
        deadline: Option<Instant>,
        callbacks: Callbacks,
        worked: bool,
        done: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let mut patience = self.shared.patience.get();
        let mut now = Instant::now();
        let LongWait { idle_since, .. } =
            long.get_or_insert_with(|| LongWait::begin(self, (awaited, now)));
        let left = |now| match deadline {
            Some(deadline) if now >= deadline => Err(timed_out()),
            deadline => Ok(deadline.map_or(Duration::MAX, |deadline| deadline - now)),
        };
        if left(now).is_err() {
            // What has arrived by the deadline counts, even from a peer that is not being polled.
            self.turn((callbacks, deadline), |engine| {
                engine.poll(Duration::ZERO) | engine.progress_everywhere()
            })?;
            return if done() { Ok(()) } else { Err(timed_out()) };
        }
        let since = *idle_since.get_or_insert(now);
        if worked {
            *idle_since = None;
            return Ok(());
        } else if !patience.crowded && now - since < SPIN_FOR {
            return Ok(());
        }
        *idle_since = None;
        patience.no_yield = patience.no_yield.saturating_sub(1);
        self.shared.patience.set(patience);
        while patience.no_yield == 0 && now - since < patience.yield_for() {
            left(now)?;
            (now, patience) = self.yield_since(now);
            if self.turn((callbacks, deadline), |engine| {
                engine.progress_everywhere() || engine.poll(Duration::ZERO)
            })? || done()
            {
                return Ok(());
            } else if self.inspect()?.throttle.is_thrifty() {
                // A yield that finds the CPU free spends the quota as spinning does.
                break;
            }
        }
        loop {
            let left = left(Instant::now())?;
            if self.turn((callbacks, deadline), |engine| engine.doze(left))? || done() {
                return Ok(());
            }
        }
    }

    /// Runs a future on this thread, progressing the worker while it is pending.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let worker = ucr::Context::new()?.worker()?;
    /// let peer = worker.connect(worker.address())?;
    /// let (received, text) = worker.block_on(async {
    ///     let reply = worker.irecv(ucr::Match::tag(1), Vec::<u8>::with_capacity(64));
    ///     peer.isend(1, "hello").await.0?;
    ///     Ok::<_, ucr::Error>(reply.await)
    /// })??;
    /// assert_eq!((received?.len, &text[..]), (5, &b"hello"[..]));
    /// # Ok::<(), ucr::Error>(())
    /// ```
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        let signal =
            Arc::new(Signal { woken: AtomicBool::new(false), alarm: self.inspect()?.alarm()? });
        let (waker, mut future) = (Waker::from(signal.clone()), pin!(future.into_future()));
        loop {
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut task::Context::from_waker(&waker))
            {
                return Ok(output);
            }
            // A future that is always ready to go on must not starve the worker.
            self.progress()?;
            // Acquire: pairs with the swap in `wake_by_ref`.
            self.wait(Awaited::Condition(&"block_on"), None, Callbacks::Run, || {
                signal.woken.load(Ordering::Relaxed) && signal.woken.swap(false, Ordering::Acquire)
            })?;
        }
    }

    /// Prepares for an event loop to wait until this worker's descriptor is readable.
    ///
    /// Returns false if there is work to do first: [`progress`](Self::progress) and ask again.
    /// After true, the descriptor becomes readable when a peer, a timer, [`waker`](Self::waker) or
    /// a call on this thread gives the worker something to do.
    pub fn arm(&self) -> Result<bool> {
        self.inspect()?.arm()
    }

    /// A waker for any thread. It makes the descriptor readable, and ends a sleep in
    /// [`progress_until`](Self::progress_until) so that `done` is asked again.
    pub fn waker(&self) -> Result<Waker> {
        Ok(Arc::new(Signal { woken: AtomicBool::new(false), alarm: self.inspect()?.alarm()? })
            .into())
    }
}

struct Signal {
    woken: AtomicBool,
    alarm: Arc<Alarm>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.swap(true, Ordering::Release);
        self.alarm.ring();
    }
}
