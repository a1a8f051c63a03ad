//! What requests and blocking calls do with an operation's entry in the worker.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem;
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Instant;

use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{Ops, Outcome, Received, Started, Watcher};

/// What the application has left with an operation. It is kept outside the engine, which so holds
/// nothing that is tied to a thread, and runs none of the application's code.
#[derive(Default)]
#[repr(usize)]
pub(super) enum Waiter {
    #[default]
    None,
    Task(Waker),
    Observer(Weak<dyn Observer>),
    /// The buffer of a request that was dropped, if it has a destructor.
    Parked(#[expect(dead_code, reason = "held for its destructor")] Option<Box<dyn Any>>),
}

/// A part of the library that goes on when an operation has ended.
pub(crate) trait Observer {
    fn on_end(self: Rc<Self>);
}

/// The application's closure. A success is passed in registers: a structure would be copied through
/// the stack, and that waits for the payload's copy before it.
pub(super) trait Call {
    fn succeed(self: Box<Self>, tag: u64, len: usize, source: PeerId);
    fn fail(self: Box<Self>, error: Error);
}

impl<F: FnOnce(Result<Received>)> Call for F {
    fn succeed(self: Box<Self>, tag: u64, len: usize, source: PeerId) {
        self(Ok(Received { tag, len, source }));
    }

    fn fail(self: Box<Self>, error: Error) {
        self(Err(error));
    }
}

type Callback = Box<dyn Call>;

/// Waiters and callbacks by their operation's index. An operation has at most one of the two.
#[derive(Default)]
pub(super) struct Waiters {
    waiters: RefCell<Vec<Waiter>>,
    /// Apart, because a callback moves in two registers, and a `Waiter` through the stack.
    callbacks: RefCell<Vec<Option<Callback>>>,
    /// That of the table of operations, when it was last looked at.
    extent: Cell<usize>,
}

/// Who is to be told that an operation is done.
pub(super) enum Due {
    /// With the result, unless a request still has that.
    Waiter(
        Waiter,
        #[expect(dead_code, reason = "held for its destructor")] Option<Result<Received>>,
    ),
    Call(Callback, Result<Received>),
}

impl Due {
    pub fn tell(self) {
        match self {
            Self::Waiter(Waiter::Task(waker), _) => waker.wake(),
            Self::Waiter(Waiter::Observer(it), _) => {
                it.upgrade().into_iter().for_each(Observer::on_end)
            }
            Self::Waiter(..) => {}
            Self::Call(callback, Ok(it)) => callback.succeed(it.tag, it.len, it.source),
            Self::Call(callback, Err(error)) => callback.fail(error.seen()),
        }
    }
}

#[inline(always)]
fn replace<T: Default>(table: &RefCell<Vec<T>>, id: OpId, entry: T) -> T {
    let mut table = table.borrow_mut();
    if table.len() <= id.index() {
        table.resize_with(id.index() + 1, T::default);
    }
    mem::replace(&mut table[id.index()], entry)
}

/// The entries that it drops are empty, since their operations have been released.
#[cold]
fn cut<T>(table: &RefCell<Vec<T>>, extent: usize) {
    let mut table = table.borrow_mut();
    table.truncate(extent);
    table.shrink_to_fit();
}

impl Waiters {
    #[inline(always)]
    fn replace(&self, id: OpId, waiter: Waiter) -> Waiter {
        replace(&self.waiters, id, waiter)
    }

    /// [`Self::take`] for a receive that has a callback and has simply succeeded.
    #[inline(always)]
    pub fn take_plain(&self, ops: &mut Ops, id: OpId) -> Option<(Callback, Received)> {
        let mut callbacks = self.callbacks.borrow_mut();
        let callback = callbacks.get_mut(id.index()).filter(|it| it.is_some())?;
        let received = ops.release_plain(id)?;
        Some((callback.take()?, received))
    }

    /// Takes the waiter of an operation that is due, and releases that unless a request still holds it.
    #[inline(never)]
    pub fn take(&self, ops: &mut Ops, id: OpId) -> Due {
        self.fit(ops.extent());
        let mut release = || ops.release(id).0.result();
        if let Some(callback) =
            self.callbacks.borrow_mut().get_mut(id.index()).and_then(Option::take)
        {
            return Due::Call(callback, release());
        }
        let waiter = self.replace(id, Waiter::None);
        let result = matches!(waiter, Waiter::Parked(_)).then(release);
        Due::Waiter(waiter, result)
    }

    /// Follows the table of operations when that has shrunk to `extent`.
    #[inline(always)]
    pub fn fit(&self, extent: usize) {
        if self.extent.replace(extent) > extent {
            cut(&self.waiters, extent);
            cut(&self.callbacks, extent);
        }
    }

    /// For an operation that the worker has taken over, and releases by itself.
    pub fn forget(&self, id: OpId) {
        self.replace(id, Waiter::None);
    }

    pub fn leak(&self) {
        mem::forget((self.waiters.take(), self.callbacks.take()));
    }
}

impl Worker {
    pub(super) fn cancel(&self, id: OpId, now: bool) {
        if let Ok(mut engine) = self.enter() {
            engine.node.cancel(id, now);
        }
    }

    /// An entry for an operation that has succeeded already.
    #[cold]
    pub(super) fn finished(&self, info: Received, memory: Memory) -> Result<OpId> {
        let mut engine = self.enter()?;
        let id = engine.node.ops().create(info.source, info.tag, memory);
        engine.node.ops().complete_plainly(id, info);
        Ok(id)
    }

    /// Frees the memory of an operation whose caller is unwinding. True if the worker releases it.
    pub(super) fn interrupt(&self, id: OpId) -> bool {
        let taken_over = self.enter().is_ok_and(|mut engine| engine.node.interrupt(id));
        if taken_over {
            self.set_waiter(id, Waiter::Parked(None));
        }
        taken_over
    }

    /// Has the handle hear when an operation is done. False in a forked child, where it never is.
    #[inline(always)]
    fn watch(&self, id: OpId) -> bool {
        self.inspect().map(|mut engine| engine.node.ops().watch(id, Watcher::Handle)).is_ok()
    }

    /// Says who is to be told when an operation is done, which it may be already.
    #[inline(always)]
    pub(super) fn set_waiter(&self, id: OpId, waiter: Waiter) {
        if !self.watch(id) {
            return mem::forget(waiter);
        }
        // Dropping a waker can drop a task and its requests, so that waits until the engine is free.
        match self.shared.waiters.replace(id, waiter) {
            none @ Waiter::None => mem::forget(none),
            old => drop(old),
        }
    }

    /// The same for the callback of an operation that has just been started.
    #[inline(always)]
    pub(super) fn set_callback(&self, id: OpId, callback: Callback) {
        if !self.watch(id) {
            return mem::forget(callback);
        }
        // A released operation has left no callback there.
        mem::forget(replace(&self.shared.waiters.callbacks, id, Some(callback)));
    }

    /// Frees an operation if it is a receive that has simply succeeded.
    #[inline(always)]
    pub(super) fn release_plain(&self, id: OpId) -> Option<Received> {
        self.inspect().ok()?.node.ops().release_plain(id)
    }

    /// Frees an operation that is done.
    #[inline(always)]
    pub(super) fn release(&self, id: OpId) -> Result<Outcome> {
        let mut engine = self.inspect()?;
        let is_watched = engine.node.ops().is_watched(id);
        let (mut outcome, memory) = engine.node.ops().release(id);
        let waiter = is_watched.then(|| self.shared.waiters.replace(id, Waiter::None));
        self.shared.waiters.fit(engine.node.ops().extent());
        drop(engine);
        drop(waiter);
        if !memory.finish() {
            outcome
                .error
                .get_or_insert_with(|| Error::new(ErrorKind::Cancelled, "a Pack has panicked"));
        }
        Ok(outcome)
    }

    /// Waits for an operation on borrowed memory. Even a panic in a callback leaves it ended.
    ///
    /// At the deadline it is cancelled, which must not have to wait for a peer.
    #[inline(always)]
    pub(super) fn block(&self, started: Started, deadline: Option<Instant>) -> Result<Received> {
        match started {
            Started::Done(info, _) => Ok(info),
            Started::Pending(id) => self.block_on_loan(id, deadline),
        }
    }

    fn block_on_loan(&self, id: OpId, deadline: Option<Instant>) -> Result<Received> {
        let loan = Loan { worker: self, id };
        self.wait_for(id, deadline).inspect_err(|_| self.cancel(id, true))?;
        mem::forget(loan);
        self.release_plain(id).map_or_else(|| self.release(id)?.result().map_err(Error::seen), Ok)
    }
}

/// Ends an operation whose memory is about to go back to the caller.
pub(super) struct Loan<'a> {
    pub worker: &'a Worker,
    pub id: OpId,
}

impl Drop for Loan<'_> {
    #[cold]
    fn drop(&mut self) {
        if self.worker.interrupt(self.id) {
            return;
        }
        self.worker.abandon(self.id);
        self.worker.drain(|engine| engine.node.ops().at(self.id).is_done());
        _ = self.worker.release(self.id);
    }
}
