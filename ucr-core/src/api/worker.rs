//! A worker's handle, and the way from it into the engine.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use super::active::Handlers;
use super::context::Context;
use super::endpoint::Endpoint;
use super::operation::Waiters;
use super::waiting::Patience;
use crate::engine::{Cutoff, Engine, EngineGuard, EngineLock};
use crate::error::{Error, Result};
use crate::proto::id::{PeerId, Space, WorkerId};
use crate::proto::ops;
use crate::proto::peers::Ranks;
use crate::proto::wire::Phase;
use crate::wireup::address::Address;
use crate::wireup::network::Publisher;

/// What all the handles of one worker refer to.
pub(super) struct Shared {
    /// Never entered while the application's code runs, and never dropped in a forked child.
    engine: ManuallyDrop<Arc<EngineLock>>,
    pub context: Context,
    pub handlers: RefCell<Handlers>,
    pub waiters: Waiters,
    pub patience: Cell<Patience>,
    /// How many scopes are open.
    pub scope_depth: Cell<u32>,
    /// A raw operation's callback is running within the call that started it. If that panics, later
    /// ones only wait for `progress`.
    pub calling_back: Cell<bool>,
    /// The address at first, which is all that a forked child gets.
    address: Address,
    publisher: Arc<Publisher>,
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
    /// What `shared` keeps alive, one load nearer.
    engine: NonNull<EngineLock>,
    pub(super) space: Space,
}

impl Worker {
    pub(super) fn new(
        context: Context,
        engine: Engine,
        lock: impl FnOnce(Engine) -> io::Result<Arc<EngineLock>>,
    ) -> Result<Self> {
        let publisher = engine.connector.local.publisher.clone();
        let address = publisher.address().clone();
        let descriptor = engine.poller().as_fd().as_raw_fd();
        let engine = lock(engine).map_err(|error| Error::system("map memory", error))?;
        context.census.enrol(&engine);
        let worker = Self::of(Rc::new(Shared {
            engine: ManuallyDrop::new(engine),
            context,
            handlers: RefCell::default(),
            waiters: Waiters::default(),
            patience: Cell::default(),
            scope_depth: Cell::new(0),
            calling_back: Cell::new(false),
            address,
            publisher,
            descriptor,
        }));
        if let Some(inspector) = &worker.context().inspector {
            let witness = worker.inspect()?.witness(&worker.shared.engine);
            inspector.enrol(witness);
        }
        Ok(worker)
    }

    #[inline(always)]
    pub(super) fn of(shared: Rc<Shared>) -> Self {
        Self { engine: NonNull::from(&**shared.engine), shared, space: Space::User }
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// What a peer needs to [`connect`](Self::connect) to this worker.
    ///
    /// It has the IP addresses that the host has now, so it may differ from an earlier one. That
    /// still stands for the same worker, and works while any of its IP addresses does.
    pub fn address(&self) -> &Address {
        if self.context().is_forked() { &self.shared.address } else { self.publisher().address() }
    }

    pub(crate) fn publisher(&self) -> &Arc<Publisher> {
        &self.shared.publisher
    }

    #[inline]
    pub(crate) fn id(&self) -> WorkerId {
        self.shared.address.id
    }

    /// Returns the endpoint to the worker at `address`, at once. Sends queue until it is connected.
    ///
    /// Two workers have one connection, whichever of them calls this, and however often. Setting it
    /// up needs both to progress, or to have a service thread; a failure shows in the endpoint's operations. The connection
    /// lasts until either side closes it or drops its worker.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        let endpoint = self.connect_lazily(address)?;
        self.enter()?.dial_if_dormant(endpoint.id);
        Ok(endpoint)
    }

    /// Like [`connect`](Self::connect), but costs no descriptor and no traffic until the endpoint's
    /// first send, [`open`](Endpoint::open) or [`connected`](Endpoint::connected), or until the peer
    /// connects. Before that, a receive that names the peer does not notice its end.
    ///
    /// A worker that has been idle for a second calls up to 32 such peers on other hosts anyway,
    /// since a firewall may keep them from calling it.
    pub fn connect_lazily(&self, address: &Address) -> Result<Endpoint> {
        let id = {
            let Engine { connector, node, .. } = &mut *self.enter()?;
            connector.find_or_add(node, address)?
        };
        Ok(Endpoint::new(self.clone(), id))
    }

    /// The endpoint that a message came from.
    ///
    /// # Errors
    /// [`Closed`](crate::ErrorKind::Closed) if it has ended and nothing refers to it any more.
    pub fn endpoint(&self, peer: PeerId) -> Result<Endpoint> {
        self.inspect()?.node.peer(peer).ok_or_else(ops::forgotten)?;
        Ok(Endpoint::new(self.clone(), peer))
    }

    /// Does what can be done without waiting, and tells whether that was anything.
    ///
    /// Callbacks, active-message handlers and wakers run here, and in the calls that block.
    #[inline(always)]
    pub fn progress(&self) -> Result<bool> {
        self.drive(
            #[inline(always)]
            |engine| engine.progress(true),
        )
    }

    /// [`progress`](Self::progress) for a caller that waits in a loop of its own, as an MPI does.
    ///
    /// While the program answers each message of a local peer with one, the first call after a send
    /// waits for the next for up to a few microseconds, which makes that arrive sooner.
    #[inline(always)]
    pub fn progress_expectantly(&self) -> Result<bool> {
        self.drive(
            #[inline(always)]
            |engine| engine.progress_expectantly(),
        )
    }

    /// Has peers named by their rank, remembered after their end, and offered a connection.
    pub(crate) fn join_job<'a>(
        &self,
        ranks: &Arc<Ranks>,
        ranks_per_cpu: usize,
        addresses: impl Iterator<Item = &'a Arc<Address>>,
    ) -> Result<()> {
        let Engine { connector, node, .. } = &mut *self.enter()?;
        node.join_job(ranks, ranks_per_cpu > 1);
        self.shared.patience.update(|patience| patience.among(ranks_per_cpu));
        addresses.for_each(|address| connector.note_address(node, address));
        Ok(())
    }

    pub(crate) fn worker_of(&self, id: PeerId) -> Option<WorkerId> {
        self.inspect().ok()?.node.worker_of(id)
    }

    /// The same worker, with the tags of another space.
    #[inline(always)]
    pub(crate) fn in_space(&self, space: Space) -> Self {
        Self { space, ..self.clone() }
    }

    #[inline(always)]
    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.shared, &other.shared)
    }

    /// The engine, for a call that leaves it no new work.
    #[inline(always)]
    pub(super) fn inspect(&self) -> Result<EngineGuard<'_>> {
        // SAFETY: `shared` keeps the lock alive, a worker's handles are all on one thread, and only
        // its drop takes the engine.
        unsafe { self.engine.as_ref().enter() }
    }

    /// For a call that has been refused the engine, and can do without it only in a forked child.
    #[cold]
    pub(super) fn assert_forked(&self, refusal: &Error) {
        assert!(self.context().is_forked(), "{refusal}");
    }

    /// The engine, for a call that may leave it work. An event loop that waits for it is woken.
    #[inline(always)]
    pub(super) fn enter(&self) -> Result<EngineGuard<'_>> {
        let mut engine = self.inspect()?;
        engine.sleep.rouse_if_armed();
        Ok(engine)
    }

    /// The engine, for a turn, which an event loop then no longer takes alone.
    #[inline(always)]
    pub(super) fn take_over(&self) -> Result<EngineGuard<'_>> {
        let mut engine = self.inspect()?;
        if engine.sleep.is_armed() {
            engine.resume();
        }
        Ok(engine)
    }

    /// Lets the engine take a turn, then tells the application what has come of it.
    #[inline(always)]
    pub(super) fn drive(&self, turn: impl FnOnce(&mut Engine) -> bool) -> Result<bool> {
        let mut engine = self.take_over()?;
        let worked = turn(&mut engine);
        self.tell_news(engine, worked, Cutoff::default())
    }

    /// The same, and both leave what they have no time for to the next call.
    #[inline(always)]
    pub(super) fn drive_until(
        &self,
        deadline: Instant,
        turn: impl FnOnce(&mut Engine) -> bool,
    ) -> Result<bool> {
        let mut engine = self.take_over()?;
        engine.cutoff = Cutoff::at(deadline);
        let worked = turn(&mut engine);
        engine.cutoff = Cutoff::default();
        self.tell_news(engine, worked, Cutoff::at(deadline))
    }

    #[inline(always)]
    fn tell_news(&self, mut engine: EngineGuard, worked: bool, cutoff: Cutoff) -> Result<bool> {
        if !engine.node.has_news() {
            return Ok(worked);
        }
        // The counts keep code that feeds itself from holding the caller for ever.
        let (due, active) = (engine.node.ops().due(), engine.node.active_count());
        if let Some(arrival) =
            (due == 0 && active == 1).then(|| engine.node.next_active()).flatten()
        {
            drop(engine);
            self.dispatch(arrival);
            return Ok(true);
        }
        drop(engine);
        self.report(due, active, cutoff).map(|()| true)
    }

    fn report(&self, due: usize, active: usize, mut cutoff: Cutoff) -> Result<()> {
        for _ in (0..due).take_while(|&told| !cutoff.has_passed() || told == 0) {
            let (mut engine, waiters) = (self.inspect()?, &self.shared.waiters);
            let Some(id) = engine.node.ops().next_due() else { break };
            if let Some((callback, received)) = waiters.take_plain(engine.node.ops(), id) {
                drop(engine);
                callback.succeed(received.tag, received.len, received.source);
            } else {
                let due = waiters.take(engine.node.ops(), id);
                drop(engine);
                due.tell();
            }
        }
        if due > 1 {
            self.shared.waiters.fit(self.inspect()?.node.ops().extent());
        }
        for _ in (0..active).take_while(|&handled| !cutoff.has_passed() || handled == 0) {
            let Some(arrival) = self.inspect()?.node.next_active() else { break };
            self.dispatch(arrival);
        }
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is the last handle.
        let Some(mut engine) = (unsafe { self.engine.take() }) else {
            // In a child, closing or unmapping anything could harm the parent, or the child itself.
            return self.waiters.leak();
        };
        let lock = Arc::as_ptr(&self.engine);
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.engine) };
        // A service thread that waits on the descriptor would keep that open.
        engine.sleep.rouse_if_armed();
        engine.linger();
        self.context.census.strike_off(lock, &mut engine);
        let ops = engine.node.ops();
        let next_due = || ops.next_due().map(|id| self.waiters.take(ops, id));
        let due: Vec<_> = std::iter::from_fn(next_due).collect();
        if engine.node.peers().any(|peer| peer.wire().phase() == Phase::Draining) {
            // A stopped peer may yet write to a receive's buffer, so those are never freed.
            std::mem::forget(std::mem::take(engine.node.ops()));
            self.waiters.leak();
        }
        drop(engine);
        due.into_iter().for_each(|due| due.tell());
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
