//! Workers, and their progress.

use std::ffi::c_uint;
use std::mem::MaybeUninit;

use ucr::Portable;

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::context::Context;
use crate::lock::{Lock, Locked};
use crate::status::{Failure, Outcome};
use crate::{active, address, endpoint, request, tag};

/// What a `ucp_worker_h` points to.
pub type Handle = Portable<Worker>;

/// The fields drop in this order: the engine ends with its last handle, and the requests outlast it.
pub struct Worker {
    pub endpoints: endpoint::Endpoints,
    pub claimed: tag::Claimed,
    pub inbox: active::Inbox,
    pub engine: ucr::Worker,
    pub requests: request::Requests,
    pub buffered_below: usize,
    thread_mode: ucs_thread_mode_t,
}

/// The worker behind a handle, for one call.
#[inline(always)]
pub fn enter(handle: Option<&Handle>) -> Outcome<Locked<'_, Worker>> {
    Ok(given(handle, "worker")?.lock())
}

impl Worker {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, Self> {
        self.requests.lock.hold(self)
    }

    /// Runs the callbacks and the handlers. Nothing is borrowed meanwhile.
    pub fn progress(&self) -> Outcome<c_uint> {
        let worked = self.engine.progress()?;
        Ok(c_uint::from(worked) + self.requests.complete_due(&self.engine) + self.inbox.deliver())
    }
}

/// The fields that are not read here are hints, or serve features that `ucp_init` declines.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: Option<&Context>,
    params: *const ucp_worker_params_t,
    handle: Option<&mut MaybeUninit<Box<Handle>>>,
) -> ucs_status_t {
    guard(|| {
        let (context, handle) = (given(context, "context")?, given(handle, "worker_p")?);
        not_null(params, "params")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        let (thread_mode, event_fd, alignment) = unsafe {
            (
                field!(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode),
                field!(params, UCP_WORKER_PARAM_FIELD_EVENT_FD, event_fd),
                field!(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment),
            )
        };
        let thread_mode = match thread_mode.unwrap_or(UCS_THREAD_MODE_SINGLE) {
            mode
            @ (UCS_THREAD_MODE_SINGLE | UCS_THREAD_MODE_SERIALIZED | UCS_THREAD_MODE_MULTI) => mode,
            mode => return Err(Failure::invalid(format_args!("{mode} is not a thread mode"))),
        };
        if event_fd.is_some() || alignment.is_some_and(|alignment| alignment > 1) {
            return Err(Failure::unsupported("a worker's event_fd or am_alignment"));
        }
        let worker = Worker {
            endpoints: Default::default(),
            claimed: Default::default(),
            inbox: Default::default(),
            engine: context.engine.worker()?,
            requests: request::Requests::new(
                context.requests,
                Lock::new(thread_mode == UCS_THREAD_MODE_MULTI),
            ),
            buffered_below: context.buffered_below,
            thread_mode,
        };
        // SAFETY: it owns every handle of the engine, and threads take turns on it, by the contract
        // or by its lock.
        handle.write(Box::new(unsafe { Portable::new(worker) }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Option<Box<Handle>>) {
    guard(|| given(worker, "worker").map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Option<&Handle>) -> c_uint {
    guard(|| enter(worker)?.progress())
}

/// One address serves local and remote peers, so `address_flags` changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(
    worker: Option<&Handle>,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    const KNOWN: u64 = UCP_WORKER_ATTR_FIELD_THREAD_MODE
        | UCP_WORKER_ATTR_FIELD_ADDRESS
        | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS
        | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER;
    guard(|| {
        let worker = enter(worker)?;
        not_null(attr, "attr")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        unsafe {
            let mask = (*attr).field_mask;
            if mask & !KNOWN != 0 {
                return Err(Failure::unsupported(format_args!(
                    "worker fields {:#x}",
                    mask & !KNOWN
                )));
            }
            if mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE != 0 {
                (*attr).thread_mode = worker.thread_mode;
            }
            if mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
                ((*attr).address, (*attr).address_length) =
                    address::export(worker.engine.address());
            }
            if mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER != 0 {
                (*attr).max_am_header = active::MAX_HEADER;
            }
        }
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: Option<&Handle>,
    address: Option<&mut MaybeUninit<*mut u8>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    guard(|| {
        let (address, length) = (given(address, "address_p")?, given(length, "address_length_p")?);
        let (bytes, len) = address::export(enter(worker)?.engine.address());
        address.write(bytes);
        length.write(len);
        Ok(UCS_OK)
    })
}
