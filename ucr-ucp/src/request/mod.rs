//! Requests, and their life from the posting call to the callback.
//!
//! A request is a pointer with a [`Header`] before it and the client's own bytes after it. The same
//! pointer is the engine's token, so a completion finds its request without a table.

mod calls;
mod pool;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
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

struct Header {
    /// `UCS_INPROGRESS` until just before the callback. It is read without the worker's lock, and
    /// publishes `info`.
    status: AtomicI8,
    /// It is the receive of a tagged message.
    is_receive: bool,
    life: Cell<Life>,
    /// It goes back to the pool. Otherwise the storage is the caller's.
    is_pooled: bool,
    worker: Owner,
    info: Cell<Info>,
    callback: Cell<Option<Callback>>,
    role: Cell<Role>,
    conversion: Cell<Option<Arc<Conversion>>>,
    next_free: Cell<Option<Request>>,
}

impl Header {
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

/// What has to be known of an operation while the engine holds it.
#[derive(Default)]
pub enum Role {
    #[default]
    Plain,
    /// The receive of a tagged message. `ucp_request_cancel` cancels nothing else.
    Receive(RawRequest),
    /// The same in the caller's storage, with its key among those.
    LodgedReceive(usize),
    /// A send or a one-sided operation.
    Outgoing(Flight),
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
    /// Those that have ended outside the engine's queue, and wait for their callback.
    deferred: RefCell<VecDeque<Ended>>,
    /// The receives in their callers' storage, by which a cancel knows those from other addresses.
    lodged: RefCell<Slab<(Request, RawRequest)>>,
}

impl Requests {
    pub fn new(shape: Shape) -> Self {
        Self { pool: Pool::new(shape), deferred: Default::default(), lodged: Default::default() }
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        !self.deferred.borrow().is_empty()
    }
}

/// The status of an operation, in which a failed conversion counts.
#[inline(always)]
fn settle(status: ucs_status_t, conversion: Option<Arc<Conversion>>) -> ucs_status_t {
    let converted = conversion.map_or(UCS_OK, Conversion::finish);
    if status == UCS_OK { converted } else { status }
}

impl Worker {
    #[inline(always)]
    fn fresh_header(&self, options: &Options) -> Header {
        Header {
            status: AtomicI8::new(UCS_INPROGRESS),
            is_receive: options.direction == Direction::Recv,
            life: Cell::new(Life::Running),
            is_pooled: options.storage.is_none(),
            worker: self.as_owner(),
            info: Cell::new(NO_INFO),
            callback: Cell::new(options.callback),
            role: Cell::new(Role::Plain),
            conversion: Cell::new(None),
            next_free: Cell::new(None),
        }
    }

    /// Where the operation's request would lie.
    #[inline(always)]
    fn place(&self, options: &Options) -> Outcome<NonNull<c_void>> {
        match options.storage {
            Some(storage) => Ok(storage),
            None => Ok(self.requests.pool.next(|| self.fresh_header(options))?.0),
        }
    }

    /// Makes the request at what [`Self::place`] has just given.
    #[inline(always)]
    fn occupy(
        &self,
        place: NonNull<c_void>,
        options: &Options,
        (conversion, role): (Option<Arc<Conversion>>, Role),
    ) -> Request {
        if options.storage.is_none() {
            self.requests.pool.take(Request(place));
        }
        let (conversion, role) = (conversion.into(), role.into());
        // SAFETY: a free request holds nothing, and by the contract the caller's storage has room.
        unsafe {
            Request::with_header(place, Header { conversion, role, ..self.fresh_header(options) })
        }
    }

    /// Has `post` start an operation under a token. Returns null if that is done, or its request.
    #[inline(always)]
    pub fn start(
        &self,
        options: &Options,
        conversion: Option<Arc<Conversion>>,
        post: impl FnOnce(u64) -> Outcome<Posted>,
        role: impl FnOnce(RawRequest) -> Role,
    ) -> Outcome<ucs_status_ptr_t> {
        let place = self.place(options)?;
        match post(place.as_ptr().expose_provenance() as u64) {
            Ok(Posted::Pending(raw)) => {
                let role = match role(raw) {
                    Role::Receive(raw) if options.storage.is_some() => Role::LodgedReceive(
                        self.requests.lodged.borrow_mut().insert((Request(place), raw)),
                    ),
                    role => role,
                };
                Ok(self.occupy(place, options, (conversion, role)).as_ptr())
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
            Ok(info) if options.always_request => {
                let request = self.open(options, conversion)?;
                self.defer((request, UCS_OK, info));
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
            let request = self.occupy(storage, options, (None, Role::Plain));
            request.header().publish(status, info);
        }
        if status == UCS_OK { Ok(ptr::null_mut()) } else { Err(Failure(status)) }
    }

    /// A request that the library itself will [`end`](Self::end).
    #[inline]
    pub fn open(&self, options: &Options, conversion: Option<Arc<Conversion>>) -> Outcome<Request> {
        Ok(self.occupy(self.place(options)?, options, (conversion, Role::Plain)))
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

    #[inline]
    fn defer(&self, ended: Ended) {
        self.requests.deferred.borrow_mut().push_back(ended);
        self.rouse();
    }

    /// Takes the engine's oldest completion.
    #[inline(always)]
    fn next_ended(&self) -> Option<Ended> {
        let ucr::Completion { token, received, result, .. } = self.engine.next_completion()?;
        // Only `start` makes tokens, and a request lasts at least until its callback.
        let request = Request(NonNull::new(ptr::with_exposed_provenance_mut(token as usize))?);
        let role = request.header().role.take();
        if let Role::LodgedReceive(key) = role {
            self.requests.lodged.borrow_mut().remove(key);
        }
        let status = match role {
            Role::Outgoing(flight) => flight.land(self, result.map(|()| received.tag)),
            _ => result.map_or_else(|error| Failure::from(error).0, |()| UCS_OK),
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

    /// Runs the callbacks of the operations that have ended, and counts those.
    #[inline(always)]
    pub fn complete_due(&self) -> c_uint {
        let mut count = if self.requests.has_deferred() { self.complete_deferred() } else { 0 };
        while let Some(ended) = self.next_ended() {
            self.complete(ended);
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn complete_deferred(&self) -> c_uint {
        // Callbacks that each defer another must not hold the caller for ever.
        let count = self.requests.deferred.borrow().len();
        let deferred = std::iter::from_fn(|| self.requests.deferred.borrow_mut().pop_front());
        deferred.take(count).for_each(|ended| self.complete(ended));
        count as c_uint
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
