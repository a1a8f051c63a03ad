//! An operation in flight, with its buffer.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::ptr;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Instant;

use super::finish::Finish;
use super::giving_back::Ticket;
use super::operation::Waiter;
use super::worker::{Shared, Worker};
use crate::error::{Error, Result};
use crate::proto::id::{OpId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{Outcome, Received, Started};
use crate::proto::tag::filter::Match;
use crate::proto::tag::salvage::{Kept, copy_of};

/// A receive that matched at once, with what it takes to give its message back.
struct Matched<T> {
    /// Always a `Received`. Naming that type would make the requests of sends larger.
    info: T,
    /// In the request's buffer.
    bytes: *const u8,
    shared: Rc<Shared>,
    /// As in `Op::age`.
    age: Cell<u64>,
}

impl<T> Matched<T> {
    fn received(&self) -> Received {
        // SAFETY: only `Request::receive` makes one, and its `T` is `Received`.
        unsafe { mem::transmute_copy(&self.info) }
    }
}

/// Whole words only, since reading back a value that was stored in odd pieces stalls the CPU.
#[repr(usize)]
enum State<T, B> {
    /// It succeeded at once.
    Done(T),
    /// It has no entry in the worker.
    Matched(Matched<T>),
    /// Without an error, the result and the buffer have been handed out. A fifth state would make the
    /// choice among them an indirect jump.
    Over(Option<Error>),
    Pending {
        worker: Worker,
        id: OpId,
        finish: Finish<T, B>,
    },
}

impl<T, B> State<T, B> {
    const SPENT: Self = Self::Over(None);

    #[inline(always)]
    fn failed(error: Error) -> Self {
        Self::Over(Some(error))
    }
}

/// An operation in flight. It ends with a `Result<T>`, and gives its buffer `B` back either way.
///
/// [`wait`](Self::wait) for it, or `.await` it while something progresses the worker. It is safe to
/// drop at any moment. A receive or an accept then gives back what it has matched, to the next one,
/// unless [`is_done`](Self::is_done) has returned true. Anything else runs to its end while the worker
/// keeps the buffer, and if it fails, so does the endpoint's next flush.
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
#[must_use = "a request that is dropped is cancelled if it is a receive, and otherwise leaves its error to a flush"]
pub struct Request<T, B = ()> {
    state: State<T, B>,
    /// Initialized unless `SPENT`. The wrapper stops a move from asserting that `B`'s bytes are
    /// unaliased, as moving a `Box` or a reference otherwise would.
    buffer: MaybeUninit<B>,
}

/// It never pins its buffer.
impl<T, B> Unpin for Request<T, B> {}

impl<T, B> Request<T, B> {
    #[inline(always)]
    pub(crate) fn failed(error: Error, buffer: B) -> Self {
        Self { state: State::failed(error), buffer: MaybeUninit::new(buffer) }
    }

    /// Starts an operation on `buffer`. `start` may point it at the bytes that `B` points to.
    ///
    /// # Safety
    /// Those bytes stay valid if `B` is moved or forgotten, for as long as the operation runs.
    /// A `B` that has a destructor is `'static`, or a `Vec` of references, whose drop follows none.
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
            Ok(Started::Done(info, _)) => {
                if let Some(value) = finish.plain(info) {
                    return Self { state: State::Done(value), buffer };
                }
                // SAFETY: as above.
                let result =
                    finish.apply(unsafe { buffer.assume_init_mut() }, Outcome::plain(info), worker);
                Self { state: result.map_or_else(State::failed, State::Done), buffer }
            }
            Err(error) => Self { state: State::failed(error), buffer },
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. This does not progress the worker.
    ///
    /// After true, a receive has its message for good: dropping the request no longer gives it back.
    #[inline]
    pub fn is_done(&self) -> bool {
        match &self.state {
            State::Pending { worker, id, .. } => worker.is_seen_done(*id),
            State::Matched(matched) => {
                matched.age.set(0);
                true
            }
            _ => true,
        }
    }

    fn is_pending(&self) -> bool {
        matches!(&self.state, State::Pending { worker, id, .. } if !worker.is_done(*id))
    }

    /// Blocks until the operation ends.
    ///
    /// # Panics
    /// If the request has already given its result as a future, or is waited for within a
    /// [`Pack`](crate::Pack) of its worker.
    #[inline(always)]
    pub fn wait(self) -> (Result<T>, B) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and the request is not dropped. The buffer is initialized
        // unless `SPENT`, and the `T` of `Matched` is `Received`. Moving the state out whole would keep
        // it from living in registers.
        unsafe {
            let buffer = ptr::read(&this.buffer);
            let result = match &this.state {
                State::Done(value) => Ok(ptr::read(value)),
                State::Matched(matched) => {
                    drop(ptr::read(&matched.shared));
                    Ok(mem::transmute_copy(&matched.received().copied()))
                }
                State::Over(error) => Err(seen(ptr::read(error))),
                State::Pending { worker, id, finish } => {
                    let (worker, finish) = (ptr::read(worker), *finish);
                    match finish.release_plain(&worker, *id) {
                        Some(value) => Ok(value),
                        // Taken apart, or the other results would pass through its memory too.
                        None => match Self::wait_long(worker, *id, finish, buffer) {
                            (Ok(value), buffer) => return (Ok(value), buffer),
                            (Err(error), buffer) => return (Err(error), buffer),
                        },
                    }
                }
            };
            (result, buffer.assume_init())
        }
    }

    /// [`Self::wait`] for a request in flight, or one whose result needs a call.
    #[cold]
    #[inline(never)]
    fn wait_long(
        worker: Worker,
        id: OpId,
        finish: Finish<T, B>,
        mut buffer: MaybeUninit<B>,
    ) -> (Result<T>, B) {
        let unwinding = Unwinding { worker: &worker, id, finish, buffer: &mut buffer };
        worker.wait_out(id);
        mem::forget(unwinding);
        // SAFETY: it is initialized, and is used only after its operation's release, or in a forked child,
        // whose memory no peer writes. A panic from here on leaks it.
        unsafe {
            // Results that met in one variable would be copied through the stack.
            match finish.release_filled(&worker, id, buffer.assume_init_mut()) {
                Some(Ok(value)) => (Ok(value), buffer.assume_init()),
                Some(Err(error)) => (Err(error.seen()), buffer.assume_init()),
                None => {
                    let result = finish.release_any(&worker, id, buffer.assume_init_mut());
                    (result.map_err(Error::seen), buffer.assume_init())
                }
            }
        }
    }

    /// Like [`wait`](Self::wait), but gives the request back, still in flight, at the deadline.
    pub fn wait_until(self, deadline: Instant) -> Result<(Result<T>, B), Self> {
        if let State::Pending { worker, id, .. } = &self.state {
            _ = worker.wait_for(*id, Some(deadline));
        }
        if self.is_pending() { Err(self) } else { Ok(self.wait()) }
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
        let result = match mem::replace(&mut self.state, State::SPENT) {
            State::Over(None) => return None,
            State::Done(value) => Ok(value),
            State::Matched(matched) => Ok(matched.info),
            State::Over(Some(error)) => Err(error),
            State::Pending { worker, id, finish } => {
                // SAFETY: it is initialized unless `SPENT`. A panic from here on leaks it.
                let buffer = unsafe { self.buffer.assume_init_mut() };
                let filled = finish.release_filled(&worker, id, buffer);
                filled.unwrap_or_else(|| finish.release_any(&worker, id, buffer))
            }
        };
        // SAFETY: it was initialized, and `SPENT` keeps it from being read again.
        Some((result, unsafe { self.buffer.assume_init_read() }))
    }

    #[cold]
    fn abandon(&mut self) {
        match &self.state {
            State::Pending { worker, id, .. } => worker.abandon(*id),
            State::Matched(matched) if matched.age.get() != 0 => {
                let (info, worker) = (matched.received(), Worker::of(matched.shared.clone()));
                // SAFETY: the buffer holds the message there, and has not been used since.
                let message = copy_of(&unsafe { Memory::new(matched.bytes, info.len) });
                worker.give_back(info, matched.age.get(), message.map(Kept::from));
            }
            _ => {}
        }
        if !self.is_pending() {
            return;
        }
        let State::Pending { worker, id, .. } = mem::replace(&mut self.state, State::SPENT) else {
            return;
        };
        let parked = mem::needs_drop::<B>().then(|| {
            let parked: Box<dyn Erased + '_> =
                Box::new(Parked(mem::replace(&mut self.buffer, MaybeUninit::uninit())));
            // SAFETY: by `start`'s contract, this `B` can be dropped at any later time.
            Box::new(unsafe { mem::transmute::<Box<dyn Erased + '_>, Box<dyn Erased>>(parked) })
                as Box<dyn Any>
        });
        worker.set_waiter(id, Waiter::Parked(parked));
    }
}

/// The parts of a request whose wait runs callbacks. If one panics, they are dropped as a request.
struct Unwinding<'a, T, B> {
    worker: &'a Worker,
    id: OpId,
    finish: Finish<T, B>,
    buffer: &'a mut MaybeUninit<B>,
}

impl<T, B> Drop for Unwinding<'_, T, B> {
    #[cold]
    fn drop(&mut self) {
        let state =
            State::Pending { worker: self.worker.clone(), id: self.id, finish: self.finish };
        drop(Request { state, buffer: mem::replace(self.buffer, MaybeUninit::uninit()) });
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

impl Request<()> {
    /// Takes the request apart: its operation if that is in flight, or else its result.
    pub(super) fn into_operation(mut self) -> Result<Option<(Worker, OpId)>> {
        match mem::replace(&mut self.state, State::SPENT) {
            State::Pending { worker, id, .. } => Ok(Some((worker, id))),
            State::Over(Some(error)) => Err(error.seen()),
            _ => Ok(None),
        }
    }
}

impl<B> Request<Received, B> {
    /// Starts a receive into the `room` of `buffer`, for the `scope` at that depth or for none.
    ///
    /// If it matches at once, `filled` tells the buffer the message's length and returns bytes that
    /// start with the message, or leaves all that to `finish`.
    ///
    /// # Safety
    /// As for [`Self::start`], for the room and for those bytes.
    #[inline(always)]
    pub(super) unsafe fn receive(
        worker: &Worker,
        (scope, filter): (Option<u32>, Match),
        buffer: B,
        finish: Finish<Received, B>,
        room: impl FnOnce(&mut B) -> *mut [u8],
        filled: impl FnOnce(&mut B, usize) -> Option<&[u8]>,
    ) -> Self {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was just initialized.
        let lent = unsafe { buffer.assume_init_mut() };
        let room = room(lent);
        // SAFETY: passed on to the caller.
        let memory = || unsafe { Memory::new(room.cast(), room.len()) };
        let pending = |id| State::Pending { worker: worker.clone(), id, finish };
        // Only the library's own handles are in another space, and those have no scopes.
        let space = if scope.is_some() { Space::User } else { worker.space };
        let state =
            match worker.post((scope.unwrap_or(0), scope.is_none()), space, filter, memory()) {
                Ok(Started::Done(info, age)) => match filled(lent, info.len).map(<[u8]>::as_ptr) {
                    Some(bytes) => {
                        let age = Cell::new(if space == Space::User { age } else { 0 });
                        State::Matched(Matched { info, bytes, shared: worker.shared.clone(), age })
                    }
                    None => {
                        worker.finished(info.copied(), memory()).map_or_else(State::failed, pending)
                    }
                },
                Ok(Started::Pending(id)) => pending(id),
                Err(error) => State::failed(error),
            };
        Self { state, buffer }
    }
}

impl<T, B> Request<T, B> {
    /// Whether the operation has ended. If not, the task is woken when it has.
    pub(crate) fn poll_end(&self, context: &mut task::Context<'_>) -> Poll<()> {
        match &self.state {
            State::Pending { worker, id, .. } if !worker.is_done(*id) => {
                worker.set_waiter(*id, Waiter::Task(context.waker().clone()));
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// The outcome of an operation that has ended, for a caller that only passes it on. A failure
    /// does not count as seen, and a receive comes with what it takes to give its message back.
    pub(crate) fn pass_on(mut self) -> Option<(Result<T>, B, Option<Ticket>)> {
        let ticket = match &self.state {
            State::Pending { worker, id, .. } => worker.ticket(*id),
            State::Matched(matched) => Ticket::whole(matched.received(), matched.age.get()),
            _ => None,
        };
        self.take().map(|(result, buffer)| (result, buffer, ticket))
    }
}

impl<T, B> Future for Request<T, B> {
    type Output = (Result<T>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        task::ready!(self.poll_end(context));
        let Some((result, buffer)) = self.take() else { return Poll::Pending };
        Poll::Ready((result.map_err(Error::seen), buffer))
    }
}

impl<T, B> Drop for Request<T, B> {
    #[inline]
    fn drop(&mut self) {
        if let State::Pending { .. } | State::Matched(_) = self.state {
            self.abandon();
        }
        self.take();
    }
}

impl<T, B> fmt::Debug for Request<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &!self.is_pending()).finish_non_exhaustive()
    }
}

/// The error of a request that is over.
#[cold]
#[inline(never)]
fn seen(error: Option<Error>) -> Error {
    error.expect("the request has already given its result").seen()
}
