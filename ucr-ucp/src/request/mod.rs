//! Requests, and their life from the posting call to the callback.
//!
//! A request is a pointer with a [`Header`] before it and the client's own bytes after it. The same
//! pointer is the engine's token, so a completion finds its request without a table.

mod calls;
mod pool;

use std::cell::{Cell, RefCell};
use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use slab::Slab;
use ucr::{Posted, RawRequest, Received};

pub use self::calls::{MAX_DESCRIPTION, detach, wait};
use self::pool::Pool;
pub use self::pool::Shape;
use crate::abi::*;
use crate::datatype::Conversion;
use crate::endpoint::Flight;
use crate::options::{Callback, Direction, Options};
use crate::status::{Failure, Outcome};
use crate::worker::{Owner, Worker};

/// That of `malloc`, which the client's bytes may need.
const ALIGNMENT: usize = 16;

pub const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(ALIGNMENT);

/// How an operation has ended. A read has only the length.
pub type Info = ucp_tag_recv_info_t;

pub const NO_INFO: Info = Info { sender_tag: 0, length: 0 };

/// Its fields are written one by one: a copy from the stack would wait for the last message to leave.
struct Header {
    /// `UCS_INPROGRESS` until just before the callback. It is read without the worker's lock, and
    /// publishes `info`.
    status: AtomicI8,
    /// The status that a deferred request is going to get.
    outcome: Cell<ucs_status_t>,
    life: Cell<Life>,
    /// It is the receive of a tagged message. `ucp_request_cancel` cancels nothing else.
    is_receive: Cell<bool>,
    /// It goes back to the pool. Otherwise the storage is the caller's.
    is_pooled: bool,
    worker: Owner,
    info: Cell<Info>,
    callback: Cell<Option<Callback>>,
    /// The engine's name for its operation, or for an earlier one, which then means nothing.
    raw: Cell<Option<RawRequest>>,
    /// These three are `None` once the operation has ended.
    flight: Cell<Option<Flight>>,
    lodging: Cell<Option<usize>>,
    conversion: Cell<Option<Arc<Conversion>>>,
    /// The next among those that are free, or among those that are deferred.
    next: Cell<Option<Request>>,
}

impl Header {
    #[inline(always)]
    fn blank(worker: Owner, is_pooled: bool) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            outcome: Cell::new(UCS_OK),
            life: Cell::new(Life::Released),
            is_receive: Cell::new(false),
            is_pooled,
            worker,
            info: Cell::new(NO_INFO),
            callback: Cell::new(None),
            raw: Cell::new(None),
            flight: Cell::new(None),
            lodging: Cell::new(None),
            conversion: Cell::new(None),
            next: Cell::new(None),
        }
    }

    #[inline(always)]
    fn publish(&self, status: ucs_status_t, info: Info) {
        self.info.set(info);
        // Release: pairs with the load in `status`.
        self.status.store(status, Ordering::Release);
    }

    #[inline(always)]
    fn status(&self) -> ucs_status_t {
        self.status.load(Ordering::Acquire)
    }
}

/// A pooled request is reused once its callback has returned and the client has released it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    Released,
    Ended,
}

/// A request that has a header. Only its worker keeps one, and only while the storage lasts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request(NonNull<c_void>);

impl Request {
    /// # Safety
    /// There is room for a header before `end`, and nothing there that needs a drop.
    #[inline(always)]
    unsafe fn with_header(end: NonNull<c_void>, header: Header) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { end.byte_sub(HEADER_SIZE).cast().write(header) };
        Self(end)
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: by what the type stands for.
        unsafe { self.0.byte_sub(HEADER_SIZE).cast().as_ref() }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> ucs_status_ptr_t {
        self.0.as_ptr()
    }
}

#[inline(always)]
pub fn info_of(received: Received) -> Info {
    Info { sender_tag: received.tag, length: received.len }
}

type Ended = (Request, ucs_status_t, Info);

pub struct Requests {
    pool: Pool,
    /// The first and the last of those that have ended outside the engine's queue, and wait for
    /// their callback, and how many those are.
    deferred: [Cell<Option<Request>>; 2],
    deferred_count: Cell<c_uint>,
    /// A receive's callback is running within the call that has posted it.
    is_calling_back: Cell<bool>,
    /// The receives in their callers' storage, by which a cancel knows those from other addresses.
    lodged: RefCell<Slab<Request>>,
}

impl Requests {
    pub fn new(shape: Shape) -> Self {
        let (deferred, deferred_count, is_calling_back, lodged) = Default::default();
        Self { pool: Pool::new(shape), deferred, deferred_count, is_calling_back, lodged }
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        self.deferred[0].get().is_some()
    }

    #[inline(always)]
    fn push_deferred(&self, (request, status, info): Ended) {
        let (header, [first, last]) = (request.header(), &self.deferred);
        header.outcome.set(status);
        header.info.set(info);
        header.next.set(None);
        match last.replace(Some(request)).filter(|_| first.get().is_some()) {
            Some(before) => before.header().next.set(Some(request)),
            None => first.set(Some(request)),
        }
        self.deferred_count.update(|count| count + 1);
    }

    #[inline(always)]
    fn pop_deferred(&self) -> Option<Ended> {
        let request = self.deferred[0].get()?;
        self.deferred[0].set(request.header().next.get());
        self.deferred_count.update(|count| count - 1);
        Some((request, request.header().outcome.get(), request.header().info.get()))
    }
}

/// The status of an operation, in which a failed conversion counts.
#[inline(always)]
fn settle(status: ucs_status_t, conversion: Option<Arc<Conversion>>) -> ucs_status_t {
    let converted = conversion.map_or(UCS_OK, Conversion::finish);
    if converted == UCS_OK { status } else { converted }
}

impl Worker {
    /// Where the operation's request would lie.
    #[inline(always)]
    fn place(&self, options: &Options) -> Outcome<NonNull<c_void>> {
        match options.storage {
            Some(storage) => Ok(storage),
            None => Ok(self.requests.pool.next(self.as_owner())?.0),
        }
    }

    /// Makes the request at what [`Self::place`] has just given.
    #[inline(always)]
    fn occupy(
        &self,
        place: NonNull<c_void>,
        options: &Options,
        conversion: Option<Arc<Conversion>>,
    ) -> Request {
        let request = match options.storage {
            // SAFETY: by the contract, the caller's storage has room.
            Some(_) => unsafe {
                Request::with_header(place, Header::blank(self.as_owner(), false))
            },
            None => self.requests.pool.take(Request(place)),
        };
        let header = request.header();
        // Relaxed: the client hands the request to other threads by its own means.
        header.status.store(UCS_INPROGRESS, Ordering::Relaxed);
        header.life.set(Life::Running);
        header.is_receive.set(options.direction == Direction::Recv);
        header.callback.set(options.callback);
        if conversion.is_some() {
            header.conversion.set(conversion);
        }
        request
    }

    /// Has `post` start an operation under a token. Returns null if that is done, or its request.
    /// An operation on an endpoint gets its entry there from `launch`.
    #[inline(always)]
    pub fn start(
        &self,
        options: &Options,
        conversion: Option<Arc<Conversion>>,
        post: impl FnOnce(u64) -> Outcome<Posted>,
        launch: impl FnOnce(RawRequest) -> Option<Flight>,
    ) -> Outcome<ucs_status_ptr_t> {
        let place = self.place(options)?;
        match post(place.as_ptr().expose_provenance() as u64) {
            Ok(Posted::Pending(raw)) => {
                let request = self.occupy(place, options, conversion);
                let header = request.header();
                header.raw.set(Some(raw));
                if let flight @ Some(_) = launch(raw) {
                    header.flight.set(flight);
                } else if options.storage.is_some() && options.direction == Direction::Recv {
                    header.lodging.set(Some(self.requests.lodged.borrow_mut().insert(request)));
                }
                Ok(request.as_ptr())
            }
            Ok(Posted::Done(received)) => self.done(options, conversion, Ok(info_of(received))),
            Err(failure) => self.done(options, conversion, Err(failure)),
        }
    }

    /// What a call returns for an operation that has ended within it.
    #[inline(always)]
    pub fn done(
        &self,
        options: &Options,
        conversion: Option<Arc<Conversion>>,
        outcome: Outcome<Info>,
    ) -> Outcome<ucs_status_ptr_t> {
        let (status, info) = match outcome {
            Ok(info) if options.always_request || options.must_keep_order() && self.has_due() => {
                self.collect();
                let request = self.open(options, conversion)?;
                if options.may_call_back && !self.is_hushed.get() && !self.requests.has_deferred() {
                    self.complete_within_call((request, UCS_OK, info));
                } else {
                    self.defer((request, UCS_OK, info));
                }
                return Ok(request.as_ptr());
            }
            Ok(info) => (settle(UCS_OK, conversion), info),
            Err(Failure(status)) => (settle(status, conversion), NO_INFO),
        };
        // SAFETY: by the contract, the caller has lent the place that suits the direction.
        options.info.inspect(|place| unsafe {
            match options.direction {
                Direction::Read => place.cast().write(info.length),
                _ => place.cast().write(info),
            }
        });
        // Open MPI ignores what a receive returns, and reads the status from its own storage.
        if let Some(storage) = options.storage.filter(|_| options.direction != Direction::Send) {
            let request = self.occupy(storage, options, None);
            request.header().publish(status, info);
        }
        if status == UCS_OK { Ok(ptr::null_mut()) } else { Err(Failure(status)) }
    }

    /// A request that the library itself will [`end`](Self::end).
    #[inline(always)]
    pub fn open(&self, options: &Options, conversion: Option<Arc<Conversion>>) -> Outcome<Request> {
        Ok(self.occupy(self.place(options)?, options, conversion))
    }

    /// Its callback follows in progress, after those of all operations that have ended before.
    pub fn end(&self, request: Request, status: ucs_status_t, length: usize) {
        self.collect();
        self.defer((request, status, Info { length, ..NO_INFO }));
    }

    /// A request that ends with the status that `work` gives.
    pub fn start_task(
        &self,
        options: &Options,
        work: impl Future<Output = Outcome<()>> + 'static,
    ) -> Outcome<ucs_status_ptr_t> {
        let (request, worker) = (self.open(options, None)?, self.as_owner());
        self.spawn(async move {
            let status = work.await.map_or_else(|Failure(status)| status, |()| UCS_OK);
            worker.end(request, status, 0);
        });
        Ok(request.as_ptr())
    }

    /// Waits for a condition that only the engine's operations change.
    pub async fn until(&self, is_met: impl Fn() -> bool) {
        while {
            self.collect();
            !is_met()
        } {
            self.tasks.any_turn().await;
        }
    }

    #[inline(always)]
    fn defer(&self, ended: Ended) {
        self.requests.push_deferred(ended);
        self.rouse();
    }

    /// Takes the engine's oldest completion.
    #[inline(always)]
    fn next_ended(&self) -> Option<Ended> {
        let ucr::Completion { token, received, result, .. } = self.engine.next_completion()?;
        // Only `start` makes tokens, and a request lasts at least until its callback.
        let request = Request(NonNull::new(ptr::with_exposed_provenance_mut(token as usize))?);
        if let Some(key) = request.header().lodging.take() {
            self.requests.lodged.borrow_mut().remove(key);
        }
        let status = match request.header().flight.take() {
            Some(flight) => flight.land(self, result.map(|()| received.tag)),
            None => result.map_or_else(|error| Failure::from(error).0, |()| UCS_OK),
        };
        Some((request, status, info_of(received)))
    }

    /// Takes all of the engine's completions. Their callbacks wait for progress.
    #[inline]
    pub fn collect(&self) {
        while let Some(ended @ (request, ..)) = self.next_ended() {
            let header = request.header();
            let is_wanted = header.life.get() != Life::Released || header.callback.get().is_some();
            if is_wanted { self.defer(ended) } else { self.complete(ended) }
        }
    }

    #[inline(always)]
    pub fn has_due(&self) -> bool {
        self.requests.has_deferred() || self.engine.has_completions()
    }

    /// Runs the callbacks of the operations that have ended, and counts those.
    #[inline(never)]
    pub fn complete_due(&self) -> c_uint {
        // Callbacks that each defer another must not hold the caller for ever.
        let mut count = self.requests.deferred_count.get();
        for _ in 0..count {
            let Some(ended) = self.requests.pop_deferred() else { break };
            self.complete(ended);
        }
        // What has been deferred meanwhile is older than the rest.
        while !self.requests.has_deferred()
            && let Some(ended) = self.next_ended()
        {
            self.complete(ended);
            count += 1;
        }
        count
    }

    /// A callback that posts the next receive gets that one's from progress, so the stack stays short.
    #[inline(always)]
    fn complete_within_call(&self, ended: Ended) {
        if self.requests.is_calling_back.replace(true) {
            return self.defer(ended);
        }
        self.complete(ended);
        self.requests.is_calling_back.set(false);
    }

    #[inline(always)]
    fn complete(&self, (request, status, info): Ended) {
        let header = request.header();
        let status = settle(status, header.conversion.take());
        let (callback, is_pooled) = (header.callback.get(), header.is_pooled);
        header.publish(status, info);
        if let Some(callback) = callback {
            // SAFETY: it came with the request.
            unsafe { callback.call(request.as_ptr(), status, info) };
        }
        // The caller's own storage may be gone by now.
        match is_pooled.then(|| request.header().life.get()) {
            // It stays released, since MPICH releases some requests both in the callback and after it.
            Some(Life::Released) => self.requests.pool.put(request),
            Some(_) => request.header().life.set(Life::Ended),
            None => {}
        }
    }
}
