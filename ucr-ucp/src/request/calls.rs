//! What a client does with a request that it holds.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::{Header, Info, Life, Request};
use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::status::{Failure, Outcome};
use crate::text;
use crate::worker::{Handle, Worker};

/// Room enough for what `ucp_request_query` says.
pub const MAX_DESCRIPTION: usize = 128;
/// A blocking call yields its CPU after this many idle turns, in case the peer waits for that one.
const SPINS: u32 = 4096;

/// # Safety
/// The request is null, or it and its worker are live.
#[inline(always)]
unsafe fn live(request: *mut c_void) -> Outcome<Request> {
    given(NonNull::new(request), "request").map(Request)
}

/// Runs `act` under the lock of a request's worker.
///
/// # Safety
/// As for [`live`].
#[inline(always)]
unsafe fn with<T>(
    request: *mut c_void,
    act: impl FnOnce(&Worker, Request) -> Outcome<T>,
) -> Outcome<T> {
    // SAFETY: passed on to the caller.
    let request = unsafe { live(request) }?;
    let worker = request.header().worker;
    act(&worker.lock(), request)
}

#[inline(always)]
fn release(worker: &Worker, request: Request) -> Outcome<()> {
    if !request.header().is_pooled {
        return Err(Failure::invalid("the request is the caller's own"));
    } else if request.header().life.replace(Life::Released) == Life::Ended {
        worker.requests.pool.put(request);
    }
    Ok(())
}

/// Gives up what a posting call has returned, and tells whether the operation goes on.
///
/// # Safety
/// As for [`with`].
#[inline(always)]
pub unsafe fn detach(request: ucs_status_ptr_t) -> Outcome<ucs_status_t> {
    if request.is_null() {
        return Ok(UCS_OK);
    }
    // SAFETY: passed on to the caller.
    unsafe { ucp_request_free(request) };
    Ok(UCS_INPROGRESS)
}

/// Progresses until what a posting call has returned is done, and frees it.
///
/// # Safety
/// As for [`with`].
#[inline(always)]
pub unsafe fn wait(request: ucs_status_ptr_t) -> Outcome<ucs_status_t> {
    let turn = |worker: &Worker, request: Request| match request.header().status() {
        UCS_INPROGRESS => worker.progress().map(Err),
        status => release(worker, request).map(|()| Ok(status)),
    };
    let mut idle = 0;
    while !request.is_null() {
        // SAFETY: passed on to the caller.
        match unsafe { with(request, turn) }? {
            Ok(status) => return Ok(status),
            Err(0) if idle == SPINS => std::thread::yield_now(),
            Err(0) => idle += 1,
            Err(_) => idle = 0,
        }
    }
    Ok(UCS_OK)
}

/// The status, and a part of how the operation has ended if it has.
///
/// # Safety
/// As for [`with`].
#[inline(always)]
unsafe fn test<T>(
    request: *mut c_void,
    place: Option<&mut MaybeUninit<T>>,
    part: impl FnOnce(Info) -> T,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: passed on to the caller.
        let request = unsafe { live(request) }?;
        let status = request.header().status();
        if let Some(place) = place.filter(|_| status != UCS_INPROGRESS) {
            place.write(part(request.header().info.get()));
        }
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { test(request, None, drop) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: by the contract.
    c_int::from(unsafe { test(request, None, drop) } != UCS_INPROGRESS)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: Option<&mut MaybeUninit<Info>>,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { test(request, info, |info| info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: Option<&mut MaybeUninit<Info>>,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { ucp_request_test(request, info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { test(request, length, |info| info.length) }
}

/// The callback of a receive that is cancelled runs within this call, as in UCX: MPICH takes one
/// that has not run by then to mean that the receive has matched. All others wait for progress.
///
/// For a send to its own rank, MPICH passes an address that is no request.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Option<&Handle>, request: Option<NonNull<c_void>>) {
    guard(|| {
        let (worker, Some(request)) = (given(worker, "worker")?, request.map(Request)) else {
            return Ok(());
        };
        let is_pooled = worker.requests.pool.has(request);
        // UCXX cancels other requests too, while it holds a lock that their callbacks take.
        let may_cancel = |it: &Header| it.is_receive.get() && it.status() == UCS_INPROGRESS;
        if is_pooled && !may_cancel(request.header()) {
            return Ok(());
        }
        let worker = worker.lock();
        if !is_pooled && worker.requests.lodged.borrow().iter().all(|(_, &it)| it != request) {
            return Ok(());
        }
        request.header().raw.get().inspect(|&raw| worker.engine.cancel_raw(raw));
        while let Some(ended @ (other, status, _)) = worker.next_ended() {
            if other == request && status == UCS_ERR_CANCELED {
                worker.complete(ended);
                break;
            }
            worker.defer(ended);
        }
        Ok(())
    });
}

/// The operation goes on, and its callback still runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: by the contract.
    guard(|| unsafe { with(request, release) });
}

/// The operation goes on, without its callback.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    let free = |worker: &Worker, request: Request| {
        request.header().callback.set(None);
        release(worker, request)
    };
    // SAFETY: by the contract.
    guard(|| unsafe { with(request, free) });
}

/// It does not wait for the worker's lock, for the same reason as a cancel.
fn describe(header: &Header) -> String {
    let lanes = header.worker.try_lock().and_then(|worker| {
        let flight = header.flight.take();
        let lanes = flight.as_ref().map(|flight| flight.describe(&worker));
        header.flight.set(flight);
        lanes
    });
    let state = if header.status() == UCS_INPROGRESS { "in progress" } else { "ended" };
    format!("ucr: {}", lanes.as_deref().unwrap_or(state))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask, and the string its size.
    guard(|| unsafe {
        let request = live(request)?;
        answer!(attr,
            UCP_REQUEST_ATTR_FIELD_STATUS => status = request.header().status(),
            UCP_REQUEST_ATTR_FIELD_MEM_TYPE => mem_type = UCS_MEMORY_TYPE_HOST,
            UCP_REQUEST_ATTR_FIELD_INFO_STRING,
            UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        );
        if let Some(room) = field!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING, debug_string) {
            let size = field!(attr, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE, debug_string_size);
            let size = given(size, "debug_string_size")?;
            not_null(room, "debug_string")?;
            room.write_bytes(0, size);
            let description = describe(request.header());
            text::fill(std::slice::from_raw_parts_mut(room, size), description.as_bytes());
        }
        Ok(UCS_OK)
    })
}

// UCX has no such request either.
unsupported! {
    usize: ucp_request_alloc;
}
