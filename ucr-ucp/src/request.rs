//! Requests: their storage, and their life from the posting call to the callback.
//!
//! A request is a pointer with a [`Header`] before it and the client's own bytes after it. The same
//! pointer is the engine's token, so a completion finds its request without a table.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use slab::Slab;
use ucr::{Posted, RawRequest, Received};

use crate::abi::*;
use crate::boundary::{given, guard};
use crate::datatype::Conversion;
use crate::endpoint::Serial;
use crate::lock::{Lock, Locked};
use crate::options::{Callback, Direction, Options};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, enter};

/// That of `malloc`, which the client's bytes may need.
const ALIGNMENT: usize = 16;

pub const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(ALIGNMENT);

struct Header {
    /// `UCS_INPROGRESS` until just before the callback.
    status: Cell<ucs_status_t>,
    life: Cell<Life>,
    info: Cell<ucp_tag_recv_info_t>,
    callback: Cell<Option<Callback>>,
    held: Cell<Option<Held>>,
    conversion: Cell<Option<Arc<Conversion>>>,
    owner: NonNull<Requests>,
    /// It goes back to its owner. Otherwise the storage is the caller's.
    is_pooled: bool,
}

/// An operation that the engine still holds, and that the client can end early.
#[derive(Clone, Copy)]
enum Held {
    /// `ucp_request_cancel` cancels nothing else.
    Receive(RawRequest),
    /// Its key among the worker's sends.
    Send(usize),
}

/// A pooled request is reused once its callback has returned and the client has released it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    Released,
    Ended,
}

/// # Safety
/// `start` has prepared the request, and its storage lasts for `'a`.
unsafe fn header<'a>(request: NonNull<c_void>) -> &'a Header {
    // SAFETY: passed on to the caller.
    unsafe { request.byte_sub(HEADER_SIZE).cast().as_ref() }
}

/// The header of a request that the client has passed, under its worker's lock.
///
/// # Safety
/// The request is null, or it and its worker are live for `'a`.
unsafe fn locked<'a>(request: *mut c_void) -> Outcome<Locked<'a, Header>> {
    // SAFETY: passed on to the caller. Neither `owner` nor its `lock` changes meanwhile.
    unsafe {
        let header = header(given(NonNull::new(request), "request")?);
        Ok(header.owner.as_ref().lock.hold(header))
    }
}

pub fn info_of(received: Received) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: received.tag, length: received.len }
}

type Ended = (NonNull<c_void>, ucs_status_t, Received);

/// How the client wants its requests made.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: Option<ucp_request_init_callback_t>,
    cleanup: Option<ucp_request_cleanup_callback_t>,
}

impl Shape {
    pub fn new(
        client_size: usize,
        init: Option<ucp_request_init_callback_t>,
        cleanup: Option<ucp_request_cleanup_callback_t>,
    ) -> Outcome<Self> {
        let layout = Layout::from_size_align(HEADER_SIZE.saturating_add(client_size), ALIGNMENT)
            .map_err(|_| Failure::invalid("request_size is too large"))?;
        Ok(Self { layout, init, cleanup })
    }
}

/// One worker's requests. It must not move once it has started one.
pub struct Requests {
    /// The whole worker's. It lies here because some calls are given only a request.
    pub lock: Lock,
    shape: Shape,
    allocated: RefCell<Vec<NonNull<c_void>>>,
    free: RefCell<Vec<NonNull<c_void>>>,
    /// Those that have ended outside progress, and wait for their callback.
    deferred: RefCell<VecDeque<Ended>>,
    /// The sends in flight, for a forced close: the engine does not tell one peer's endpoints apart.
    sends: RefCell<Slab<(Serial, RawRequest)>>,
}

impl Requests {
    pub fn new(shape: Shape, lock: Lock) -> Self {
        Self {
            lock,
            shape,
            allocated: Default::default(),
            free: Default::default(),
            deferred: Default::default(),
            sends: Default::default(),
        }
    }

    /// The client's `init` runs once for each allocation, and its bytes survive reuse.
    #[cold]
    fn allocate(&self) -> Outcome<NonNull<c_void>> {
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(self.shape.layout) })
            .ok_or_else(|| Failure::new(UCS_ERR_NO_MEMORY, "cannot allocate a request"))?;
        // SAFETY: the layout starts with the header.
        let request = unsafe { start.add(HEADER_SIZE).cast() };
        self.allocated.borrow_mut().push(request);
        if let Some(init) = self.shape.init {
            // SAFETY: the request has the bytes that the client asked for.
            unsafe { init(request.as_ptr()) };
        }
        Ok(request)
    }

    /// Has `post` start an operation under a token. Returns null if that is done, or its request.
    /// A send names its `endpoint`.
    #[inline(always)]
    pub fn start(
        &self,
        endpoint: Option<Serial>,
        options: &Options,
        conversion: Option<Arc<Conversion>>,
        post: impl FnOnce(u64) -> Outcome<Posted>,
    ) -> Outcome<ucs_status_ptr_t> {
        let reused = options.storage.or_else(|| self.free.borrow_mut().pop());
        let request = reused.map_or_else(|| self.allocate(), Ok)?;
        let fresh = Header {
            status: Cell::new(UCS_INPROGRESS),
            life: Cell::new(Life::Running),
            info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
            callback: Cell::new(options.callback),
            held: Cell::new(None),
            conversion: Cell::new(conversion),
            owner: self.into(),
            is_pooled: options.storage.is_none(),
        };
        // SAFETY: pooled storage has room for a header, and by the contract so has the caller's.
        let header = unsafe {
            request.byte_sub(HEADER_SIZE).cast().write(fresh);
            header(request)
        };
        let status = match post(request.as_ptr().expose_provenance() as u64) {
            Ok(Posted::Pending(raw)) => {
                header.held.set(match endpoint {
                    Some(serial) => Some(Held::Send(self.sends.borrow_mut().insert((serial, raw)))),
                    None => (options.direction == Direction::Recv).then_some(Held::Receive(raw)),
                });
                return Ok(request.as_ptr());
            }
            Ok(Posted::Done(received)) if options.always_request => {
                self.deferred.borrow_mut().push_back((request, UCS_OK, received));
                return Ok(request.as_ptr());
            }
            Ok(Posted::Done(received)) => {
                header.info.set(info_of(received));
                if let Some(info) = options.info {
                    // SAFETY: by the contract, the caller has lent it for this call.
                    unsafe { info.write(info_of(received)) };
                }
                UCS_OK
            }
            Err(Failure(status)) => status,
        };
        // Open MPI ignores what a receive returns, and reads the status from its own storage.
        let status = header.settle(status);
        if header.is_pooled {
            self.free.borrow_mut().push(request);
        }
        if status == UCS_OK { Ok(ptr::null_mut()) } else { Err(Failure(status)) }
    }

    /// Takes the engine's oldest completion.
    #[inline]
    fn next_ended(&self, engine: &ucr::Worker) -> Option<Ended> {
        let completion = engine.next_completion()?;
        let status = completion.result.map_or_else(|error| Failure::from(error).0, |()| UCS_OK);
        let request = NonNull::new(ptr::with_exposed_provenance_mut(completion.token as usize));
        let request = request.expect("a token is a request");
        // SAFETY: only `start` makes tokens, and a request lasts at least until its callback.
        if let Some(Held::Send(key)) = unsafe { header(request) }.held.take() {
            self.sends.borrow_mut().remove(key);
        }
        Some((request, status, completion.received))
    }

    /// Ends an endpoint's sends without its peer's help. Their callbacks wait for progress.
    pub fn abort_sends(&self, engine: &ucr::Worker, endpoint: Serial) {
        for (_, &(_, raw)) in self.sends.borrow().iter().filter(|(_, send)| send.0 == endpoint) {
            engine.abort_raw(raw);
        }
        // A failure that has not been taken would fail the close of another endpoint to that peer.
        while let Some(ended) = self.next_ended(engine) {
            self.deferred.borrow_mut().push_back(ended);
        }
    }

    /// Runs the callbacks of the operations that have ended, and counts those.
    pub fn complete_due(&self, engine: &ucr::Worker) -> c_uint {
        let mut count = 0;
        // Callbacks that each defer another must not hold the caller for ever.
        let deferred = self.deferred.borrow().len();
        for _ in 0..deferred {
            let Some((request, status, received)) = self.deferred.borrow_mut().pop_front() else {
                break;
            };
            // SAFETY: it was queued once, when its operation ended.
            unsafe { self.complete(request, status, received) };
            count += 1;
        }
        while let Some((request, status, received)) = self.next_ended(engine) {
            // SAFETY: only `start` makes tokens, and the engine gives each back once.
            unsafe { self.complete(request, status, received) };
            count += 1;
        }
        count
    }

    /// # Safety
    /// The request is one of this worker's whose operation has just ended.
    unsafe fn complete(&self, request: NonNull<c_void>, status: ucs_status_t, received: Received) {
        // SAFETY: its storage lasts at least until the callback.
        let header = unsafe { header(request) };
        header.info.set(info_of(received));
        let (status, pooled) = (header.settle(status), header.is_pooled);
        if let Some(callback) = header.callback.take() {
            // SAFETY: it came with the request.
            unsafe { callback.call(request.as_ptr(), status, info_of(received)) };
        }
        // The caller's own storage may be gone by now.
        if pooled && header.life.replace(Life::Ended) == Life::Released {
            self.free.borrow_mut().push(request);
        }
    }
}

impl Header {
    /// Records the end of the operation. Returns its status, in which a failed conversion counts.
    #[inline(always)]
    fn settle(&self, status: ucs_status_t) -> ucs_status_t {
        let converted = self.conversion.take().map_or(UCS_OK, |conversion| conversion.finish());
        self.status.set(if status == UCS_OK { converted } else { status });
        self.status.get()
    }
}

/// Operations in flight get no callback, and their conversions no `finish`: Open MPI has already
/// freed what those would touch.
impl Drop for Requests {
    fn drop(&mut self) {
        for &request in self.allocated.get_mut().iter() {
            // SAFETY: `allocate` made it with this layout, `start` then wrote its header, and by the
            // contract no request outlives its worker.
            unsafe {
                if let Some(cleanup) = self.shape.cleanup {
                    cleanup(request.as_ptr());
                }
                let header = request.byte_sub(HEADER_SIZE).cast::<Header>();
                header.drop_in_place();
                alloc::dealloc(header.as_ptr().cast(), self.shape.layout);
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    // SAFETY: by the contract, the request is live.
    guard(|| Ok(unsafe { locked(request) }?.status.get()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: by the contract, the request is live.
    c_int::from(unsafe { ucp_request_check_status(request) } != UCS_INPROGRESS)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: Option<&mut MaybeUninit<ucp_tag_recv_info_t>>,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: by the contract, the request is live.
        let header = unsafe { locked(request) }?;
        if let Some(info) = info.filter(|_| header.status.get() != UCS_INPROGRESS) {
            info.write(header.info.get());
        }
        Ok(header.status.get())
    })
}

/// The callback of a receive that is cancelled runs within this call, as in UCX: MPICH takes one
/// that has not run by then to mean that the receive has matched. All others wait for progress.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_cancel(worker: Option<&Handle>, request: *mut c_void) {
    guard(|| {
        let worker = enter(worker)?;
        // SAFETY: by the contract, the request is live.
        let header = unsafe { locked(request) }?;
        if let Some(Held::Receive(raw)) = header.held.get() {
            worker.engine.cancel_raw(raw);
            while let Some(ended @ (other, status, received)) =
                worker.requests.next_ended(&worker.engine)
            {
                if other.as_ptr() == request && status == UCS_ERR_CANCELED {
                    // SAFETY: the engine has just given its token back.
                    unsafe { worker.requests.complete(other, status, received) };
                    break;
                }
                worker.requests.deferred.borrow_mut().push_back(ended);
            }
        }
        Ok(())
    });
}

/// The operation goes on, and its callback still runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    guard(|| {
        // SAFETY: by the contract, the request is live.
        let header = unsafe { locked(request) }?;
        if !header.is_pooled {
            return Err(Failure::invalid("the request is the caller's own"));
        }
        if header.life.replace(Life::Released) == Life::Ended {
            // SAFETY: a live request's worker is live.
            unsafe { header.owner.as_ref() }.free.borrow_mut().extend(NonNull::new(request));
        }
        Ok(())
    });
}

/// The operation goes on, without its callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    // SAFETY: by the contract, the request is live.
    guard(|| unsafe {
        locked(request)?.callback.set(None);
        ucp_request_release(request);
        Ok(())
    });
}
