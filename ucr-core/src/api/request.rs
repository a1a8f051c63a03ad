//! An operation in flight, with its buffer.

use std::any::Any;
use std::fmt;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::ptr;
use std::task::{self, Poll};
use std::time::Instant;

use super::worker::Worker;
use crate::engine::Started;
use crate::error::{Error, Result};
use crate::proto::cancel;
use crate::state::id::OpId;
use crate::state::ops::{Notify, Outcome, Received, Work};

type Convert<T, B> = fn(&mut B, &mut Outcome, &Worker) -> Result<T>;

/// Turns what the engine reports into a request's result.
///
/// The two commonest ways need no call, which would force the request out of registers.
pub(super) struct Finish<T, B>(Option<Convert<T, B>>);

impl<B> Finish<(), B> {
    pub const NOTHING: Self = Self(None);
}

impl<B> Finish<Received, B> {
    pub const MESSAGE: Self = Self(None);
}

impl<T, B> Finish<T, B> {
    #[inline(always)]
    pub fn with(convert: Convert<T, B>) -> Self {
        Self(Some(convert))
    }

    /// The result of a receive that has simply succeeded, if that needs no call.
    #[inline(always)]
    fn plain(&self, worker: &Worker, id: OpId) -> Option<T> {
        if self.0.is_some() || size_of::<T>() == 0 {
            return None;
        }
        let Received { tag, len, source } = worker.release_plain(id)?;
        // SAFETY: only the two constants have no function, and their `T` is `()` or `Received`.
        Some(unsafe { mem::transmute_copy(&Received { tag, len, source }) })
    }

    #[inline(always)]
    fn apply(
        self,
        mut buffer: MaybeUninit<B>,
        mut outcome: Outcome,
        worker: &Worker,
    ) -> (Result<T>, MaybeUninit<B>) {
        let result = match self.0 {
            // SAFETY: as in `plain`.
            None => outcome.result().map(|info| unsafe { mem::transmute_copy(&info) }),
            // SAFETY: a request's buffer is initialized, and its operation has ended.
            Some(convert) => convert(unsafe { buffer.assume_init_mut() }, &mut outcome, worker),
        };
        (result, buffer)
    }
}

/// The `product` of an operation that has succeeded.
pub(super) fn product<T: 'static>(outcome: &mut Outcome) -> Result<T> {
    outcome.result()?;
    let product = outcome.product.take().and_then(|product| product.downcast().ok());
    product.map(|product| *product).ok_or_else(|| {
        Error::new(crate::ErrorKind::Protocol, "the peer gave the wrong kind of answer")
    })
}

/// Whole words only, since reading back a value that was stored in odd pieces stalls the CPU.
#[repr(usize)]
enum State<T, B> {
    /// It succeeded at once.
    Done(T),
    Failed(Error),
    Pending {
        worker: Worker,
        id: OpId,
        finish: Finish<T, B>,
    },
    /// The result and the buffer have been handed out.
    Spent,
}

/// An operation in flight. It ends with a `Result<T>`, and gives its buffer `B` back either way.
///
/// [`wait`](Self::wait) for it, or `.await` it while something progresses the worker. It is safe to
/// drop at any moment: a receive that has not matched is cancelled, and anything else runs to its
/// end while the worker keeps the buffer. Dropping a receive that has matched discards its message.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let request = worker.irecv(ucr::Match::any(), Vec::<u32>::with_capacity(16));
/// worker.connect(worker.address())?.send(0, &[1_u32, 2, 3])?;
/// let (received, numbers) = request.wait();
/// assert_eq!((received?.len, numbers), (12, vec![1, 2, 3]));
/// # Ok::<(), ucr::Error>(())
/// ```
#[must_use = "a request that is dropped is cancelled if it is a receive, and its errors go unseen"]
pub struct Request<T, B = ()> {
    state: State<T, B>,
    /// Initialized unless `Spent`. The wrapper stops a move from asserting that `B`'s bytes are
    /// unaliased, as moving a `Box` or a reference otherwise would.
    buffer: MaybeUninit<B>,
}

/// It never pins its buffer.
impl<T, B> Unpin for Request<T, B> {}

impl<T, B> Request<T, B> {
    #[inline(always)]
    pub(super) fn failed(error: Error, buffer: B) -> Self {
        Self { state: State::Failed(error), buffer: MaybeUninit::new(buffer) }
    }

    /// Starts an operation on `buffer`. `start` may point it at the bytes that `B` points to.
    ///
    /// # Safety
    /// Those bytes stay valid if `B` is moved or forgotten, for as long as the operation runs.
    /// A `B` that has a destructor is `'static`.
    #[inline(always)]
    pub(super) unsafe fn start(
        worker: &Worker,
        buffer: B,
        finish: Finish<T, B>,
        start: impl FnOnce(&mut B) -> Result<Started>,
    ) -> Self {
        // If `start` panics, the buffer leaks, which is right.
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was just initialized.
        match start(unsafe { buffer.assume_init_mut() }) {
            Ok(Started::Pending(id)) => {
                Self { state: State::Pending { worker: worker.clone(), id, finish }, buffer }
            }
            Ok(Started::Done(info)) if finish.0.is_none() => {
                // SAFETY: as in `Finish::plain`.
                Self { state: State::Done(unsafe { mem::transmute_copy(&info) }), buffer }
            }
            Ok(Started::Done(info)) => {
                let (result, buffer) = finish.apply(buffer, Outcome::plain(info), worker);
                Self { state: result.map_or_else(State::Failed, State::Done), buffer }
            }
            Err(error) => Self { state: State::Failed(error), buffer },
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. This does not progress the worker.
    #[inline]
    pub fn is_done(&self) -> bool {
        match &self.state {
            State::Pending { worker, id, .. } => worker.is_done(*id),
            _ => true,
        }
    }

    /// Blocks until the operation ends.
    ///
    /// # Panics
    /// If the request has already given its result as a future.
    #[inline(always)]
    pub fn wait(self) -> (Result<T>, B) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and the request is not dropped. The buffer is initialized
        // unless `Spent`. Moving the state out whole would keep it from living in registers.
        unsafe {
            let buffer = ptr::read(&this.buffer);
            let result = match &this.state {
                State::Done(value) => Ok(ptr::read(value)),
                State::Failed(error) => Err(ptr::read(error)),
                State::Pending { worker, id, finish } => {
                    let (worker, finish) = (ptr::read(worker), ptr::read(finish));
                    match finish.plain(&worker, *id) {
                        Some(value) => Ok(value),
                        // Taken apart, or the other results would pass through its memory too.
                        None => match Self::wait_long(worker, *id, finish, buffer) {
                            (Ok(value), buffer) => return (Ok(value), buffer),
                            (Err(error), buffer) => return (Err(error), buffer),
                        },
                    }
                }
                State::Spent => panic!("the request has already given its result"),
            };
            (result, buffer.assume_init())
        }
    }

    #[inline(never)]
    fn wait_long(
        worker: Worker,
        id: OpId,
        finish: Finish<T, B>,
        buffer: MaybeUninit<B>,
    ) -> (Result<T>, B) {
        // A request again, which keeps the buffer safe if a callback panics.
        let mut this = Self { state: State::Pending { worker, id, finish }, buffer };
        if let State::Pending { worker, .. } = &this.state
            && !worker.is_done(id)
        {
            // Without a deadline it fails only in a forked child, which `take` reports.
            _ = worker.wait_for(id, None);
        }
        let result = this.take();
        mem::forget(this);
        result.expect("only a spent request has no result")
    }

    /// Like [`wait`](Self::wait), but gives the request back, still in flight, at the deadline.
    pub fn wait_until(self, deadline: Instant) -> Result<(Result<T>, B), Self> {
        if let State::Pending { worker, id, .. } = &self.state {
            _ = worker.wait_for(*id, Some(deadline));
        }
        if self.is_done() { Ok(self.wait()) } else { Err(self) }
    }

    /// Asks for the operation to end early. It still has to be waited for.
    ///
    /// It ends as [`Cancelled`](crate::ErrorKind::Cancelled) only if it had no effect, and normally
    /// otherwise. Taking back a send that the peer knows of needs the peer to progress.
    pub fn cancel(&self) {
        if let State::Pending { worker, id, .. } = &self.state {
            worker.cancel(*id, false);
        }
    }

    /// Hands out the result of an operation that is done.
    #[inline(always)]
    fn take(&mut self) -> Option<(Result<T>, B)> {
        let buffer = mem::replace(&mut self.buffer, MaybeUninit::uninit());
        let (result, buffer) = match mem::replace(&mut self.state, State::Spent) {
            State::Spent => return None,
            State::Done(value) => (Ok(value), buffer),
            State::Failed(error) => (Err(error), buffer),
            State::Pending { worker, id, finish } => match worker
                .release_plain(id)
                .map_or_else(|| worker.release(id), |info| Ok(Outcome::plain(info)))
            {
                Ok(outcome) => finish.apply(buffer, outcome, &worker),
                Err(error) => (Err(error), buffer),
            },
        };
        // SAFETY: it was initialized, and `Spent` keeps it from being read again.
        Some((result, unsafe { buffer.assume_init() }))
    }

    #[cold]
    fn abandon(&mut self) {
        let State::Pending { worker, id, .. } = &self.state else { return };
        let waits = worker.inspect().is_ok_and(|mut engine| {
            matches!(
                engine.hub.ops.at(*id).work,
                Work::Posted { .. } | Work::Waiting | Work::Opening(_)
            )
        });
        if waits {
            worker.cancel(*id, false);
        }
        if self.is_done() {
            return;
        }
        let State::Pending { worker, id, .. } = mem::replace(&mut self.state, State::Spent) else {
            return;
        };
        let parked = mem::needs_drop::<B>().then(|| {
            let parked: Box<dyn Erased + '_> =
                Box::new(Parked(mem::replace(&mut self.buffer, MaybeUninit::uninit())));
            // SAFETY: by `start`'s contract, this `B` is `'static`.
            Box::new(unsafe { mem::transmute::<Box<dyn Erased + '_>, Box<dyn Erased>>(parked) })
                as Box<dyn Any>
        });
        worker.set_notify(id, Notify::Abandoned(parked));
    }
}

trait Erased {}

/// A buffer whose request is gone. It is dropped when its operation has ended.
struct Parked<B>(MaybeUninit<B>);

impl<B> Erased for Parked<B> {}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: `abandon` moved an initialized buffer here.
        unsafe { self.0.assume_init_drop() };
    }
}

impl<T> Request<T> {
    /// Starts an operation that has no buffer.
    #[inline(always)]
    pub(super) fn bare(
        worker: &Worker,
        finish: Finish<T, ()>,
        start: impl FnOnce() -> Result<Started>,
    ) -> Self {
        // SAFETY: there are no bytes.
        unsafe { Self::start(worker, (), finish, |()| start()) }
    }
}

impl<T, B> Future for Request<T, B> {
    type Output = (Result<T>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if let State::Pending { worker, id, .. } = &self.state
            && !worker.is_done(*id)
        {
            worker.set_notify(*id, Notify::Task(context.waker().clone()));
            return Poll::Pending;
        }
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T, B> Drop for Request<T, B> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_done() {
            self.abandon();
        }
        self.take();
    }
}

impl<T, B> fmt::Debug for Request<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish_non_exhaustive()
    }
}

impl Worker {
    pub(super) fn cancel(&self, id: OpId, now: bool) {
        if let Ok(mut engine) = self.enter() {
            let engine = &mut *engine;
            cancel::cancel(&mut engine.peers, &mut engine.hub, id, now);
        }
    }

    /// Says who is to be told when an operation is done, which it may be already.
    #[inline(always)]
    pub(super) fn set_notify(&self, id: OpId, notify: Notify) {
        // Dropping a waker can drop a task and its requests, so the old one outlives the borrow.
        let Ok(mut engine) = self.inspect() else { return };
        let ops = &mut engine.hub.ops;
        if ops.at(id).done {
            ops.due.push_back(id);
        }
        let slot = &mut ops.at(id).notify;
        if matches!(slot, Notify::Nobody) {
            return mem::forget(mem::replace(slot, notify));
        }
        let _old = mem::replace(slot, notify);
        drop(engine);
    }

    /// Frees an operation if it is a receive that has simply succeeded.
    #[inline(always)]
    fn release_plain(&self, id: OpId) -> Option<Received> {
        self.inspect().ok()?.hub.ops.release_plain(id)
    }

    /// Frees an operation that is done.
    #[inline(always)]
    pub(super) fn release(&self, id: OpId) -> Result<Outcome> {
        let mut engine = self.inspect()?;
        if matches!(engine.hub.ops.at(id).notify, Notify::Nobody) {
            return Ok(engine.hub.ops.release(id));
        }
        let _waker = mem::take(&mut engine.hub.ops.at(id).notify);
        let outcome = engine.hub.ops.release(id);
        drop(engine);
        Ok(outcome)
    }

    /// Waits for an operation on borrowed memory. Even a panic in a callback leaves it ended.
    ///
    /// At the deadline it is cancelled, which must not have to wait for a peer.
    #[inline(always)]
    pub(super) fn block(&self, started: Started, deadline: Option<Instant>) -> Result<Received> {
        match started {
            Started::Done(info) => Ok(info),
            Started::Pending(id) => self.block_on_loan(id, deadline),
        }
    }

    fn block_on_loan(&self, id: OpId, deadline: Option<Instant>) -> Result<Received> {
        let loan = Loan { worker: self, id };
        self.wait_for(id, deadline)?;
        mem::forget(loan);
        self.release_plain(id).map_or_else(|| self.release(id)?.result(), Ok)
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
        self.worker.cancel(self.id, true);
        self.worker.drain(|engine| engine.hub.ops.at(self.id).done);
        _ = self.worker.release(self.id);
    }
}
