//! A worker's handle, and the way from it into the engine.

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use super::active::Handlers;
use super::context::Context;
use super::endpoint::Endpoint;
use super::waiting::Patience;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::state::id::{PeerId, Space, WorkerId};
use crate::state::matching::Match;
use crate::state::ops::{Notify, Outcome};
use crate::state::peer::{self, Phase, Ranks};
use crate::wireup::address::Address;

pub(super) struct Shared {
    pub context: Context,
    /// The context's, kept here to save every call a load.
    fork_mark: *const u8,
    /// Never borrowed while the application's code runs, and never dropped in a forked child.
    engine: ManuallyDrop<RefCell<Engine>>,
    pub handlers: RefCell<Handlers>,
    pub patience: Cell<Patience>,
    /// A raw operation's callback is running within the call that started it. If that panics, later
    /// ones only wait for `progress`.
    pub calling_back: Cell<bool>,
    address: Address,
    descriptor: RawFd,
}

/// One thread's access to the network: it receives messages, and owns the endpoints that send them.
///
/// Nothing moves unless the worker progresses, which every blocking call makes it do. Clones are
/// handles to the same worker, as are its endpoints and requests. Dropping the last of them closes
/// every connection, and waits up to `UCR_CLOSE_TIMEOUT` for messages that have not arrived. To know
/// that they have, [`flush`](Endpoint::flush) first.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let peer = worker.connect(worker.address())?;
/// peer.send(7, &[1.5_f64, 2.5])?;
/// let (received, numbers) = worker.recv_vec::<f64>(ucr::Match::tag(7))?;
/// assert_eq!((received.source, numbers), (peer.id(), vec![1.5, 2.5]));
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone)]
pub struct Worker {
    pub(super) shared: Rc<Shared>,
    pub(super) space: Space,
}

impl Worker {
    pub(super) fn new(context: Context, engine: Engine) -> Self {
        let (address, descriptor) =
            (engine.connector.local.address.clone(), engine.hub.poller.as_fd().as_raw_fd());
        let (engine, handlers, patience) =
            (ManuallyDrop::new(engine.into()), RefCell::default(), Cell::default());
        Self::of(Rc::new(Shared {
            fork_mark: context.fork_mark(),
            context,
            engine,
            handlers,
            patience,
            calling_back: Cell::new(false),
            address,
            descriptor,
        }))
    }

    #[inline(always)]
    pub(super) fn of(shared: Rc<Shared>) -> Self {
        Self { shared, space: Space::User }
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// What a peer needs to [`connect`](Self::connect) to this worker.
    #[inline]
    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    /// Returns the endpoint to the worker at `address`, at once. Sends queue until it is connected.
    ///
    /// Two workers have one connection, whichever of them calls this, and however often. Setting it
    /// up needs both to progress; a failure shows in the endpoint's operations. The connection
    /// lasts until either side closes it or drops its worker.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        let id = self.enter()?.wire_up(|connector, scene| connector.connect(scene, address))?;
        Ok(Endpoint::new(self.clone(), id))
    }

    /// The endpoint that a message came from.
    ///
    /// # Errors
    /// [`Closed`](crate::ErrorKind::Closed) if it has ended and nothing refers to it any more.
    pub fn endpoint(&self, peer: PeerId) -> Result<Endpoint> {
        self.inspect()?.peers.get(peer).ok_or_else(peer::forgotten)?;
        Ok(Endpoint::new(self.clone(), peer))
    }

    /// Does what can be done without waiting, and tells whether that was anything.
    ///
    /// Callbacks, active-message handlers and wakers run here, and in the calls that block.
    #[inline]
    pub fn progress(&self) -> Result<bool> {
        self.drive(|engine| engine.progress(true))
    }

    /// Like [`progress`](Self::progress), but is sure to look at quiet peers and at the sockets.
    pub(crate) fn poll_all(&self) -> Result<bool> {
        self.drive(|engine| engine.poll(Duration::ZERO) | engine.progress(false))
    }

    /// Has peers named by their rank, and remembered after their end.
    pub(crate) fn join_job(&self, ranks: &Rc<Ranks>) -> Result<()> {
        let jobs = &mut self.inspect()?.peers.jobs;
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Rc::downgrade(ranks));
        Ok(())
    }

    pub(crate) fn worker_of(&self, id: PeerId) -> Option<WorkerId> {
        self.inspect().ok()?.peers.worker_of(id)
    }

    /// The same worker, with the tags of another space.
    #[inline(always)]
    pub(crate) fn in_space(&self, space: Space) -> Self {
        Self { shared: self.shared.clone(), space }
    }

    #[inline(always)]
    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.shared, &other.shared)
    }

    /// The engine, for a call that leaves it no new work.
    #[inline(always)]
    pub(super) fn inspect(&self) -> Result<RefMut<'_, Engine>> {
        // SAFETY: the context keeps the byte alive, and only the kernel changes it.
        if unsafe { self.shared.fork_mark.read_volatile() } == 0 {
            self.shared.context.check_fork()?;
        }
        Ok(self.shared.engine.borrow_mut())
    }

    /// The engine, for a call that may leave it work. An event loop that waits for it is woken.
    #[inline(always)]
    pub(super) fn enter(&self) -> Result<RefMut<'_, Engine>> {
        let mut engine = self.inspect()?;
        if engine.sleep.armed {
            engine.sleep.rouse();
        }
        Ok(engine)
    }

    /// The engine, for a turn, which an event loop then no longer takes alone.
    #[inline(always)]
    pub(super) fn take_over(&self) -> Result<RefMut<'_, Engine>> {
        let mut engine = self.inspect()?;
        if engine.sleep.armed {
            engine.resume();
        }
        Ok(engine)
    }

    /// Lets the engine take a turn, then tells the application what has come of it.
    #[inline(always)]
    pub(super) fn drive(&self, turn: impl FnOnce(&mut Engine) -> bool) -> Result<bool> {
        let mut engine = self.take_over()?;
        let worked = turn(&mut engine);
        if !engine.hub.has_news() {
            return Ok(worked);
        }
        if engine.hub.ops.due.is_empty()
            && engine.hub.active.len() == 1
            && let Some(arrival) = engine.hub.active.pop_front()
        {
            drop(engine);
            self.dispatch(arrival);
            return Ok(true);
        }
        drop(engine);
        self.report()?;
        Ok(true)
    }

    fn report(&self) -> Result<()> {
        // The counts keep code that feeds itself from holding the caller for ever.
        let (due, active) =
            self.inspect().map(|engine| (engine.hub.ops.due.len(), engine.hub.active.len()))?;
        for _ in 0..due {
            let plain = self.inspect()?.hub.ops.take_plain_call();
            if let Some((callback, info)) = plain {
                callback(Ok(info));
                continue;
            }
            let next = self.inspect()?.hub.ops.take_due();
            let Some(next) = next else { break };
            tell(next);
        }
        for _ in 0..active {
            let Some(arrival) = self.inspect()?.hub.active.pop_front() else { break };
            self.dispatch(arrival);
        }
        Ok(())
    }
}

#[inline(always)]
fn tell(due: (Notify, Option<Outcome>)) {
    match due {
        (Notify::Task(waker), _) => waker.wake(),
        (Notify::Call(callback), Some(mut outcome)) => {
            callback(outcome.result().map_err(Error::seen))
        }
        _ => {}
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // In a child, closing or unmapping anything could harm the parent, or the child itself.
        if self.context.is_forked() {
            return;
        }
        // SAFETY: the engine is not used again.
        let mut engine = unsafe { ManuallyDrop::take(&mut self.engine) }.into_inner();
        let waiting = self.handlers.get_mut().take_waiting(Match::any());
        waiting.into_iter().for_each(|arrival| engine.discard(arrival));
        engine.linger();
        let due: Vec<_> = std::iter::from_fn(|| engine.hub.ops.take_due()).collect();
        if engine.peers.iter().any(|peer| peer.phase == Phase::Draining) {
            // A stopped peer may yet write to a parked buffer, so those are never freed.
            std::mem::forget(std::mem::take(&mut engine.hub.ops));
        }
        drop(engine);
        due.into_iter().for_each(tell);
    }
}

/// The descriptor that an event loop waits on after [`Worker::arm`].
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the engine keeps its poller open for as long as any handle exists.
        unsafe { BorrowedFd::borrow_raw(self.shared.descriptor) }
    }
}

impl AsRawFd for Worker {
    fn as_raw_fd(&self) -> RawFd {
        self.shared.descriptor
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(self.address()).finish()
    }
}
