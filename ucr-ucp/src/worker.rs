//! Workers, and their progress.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;

use ucr::Portable;

use crate::abi::*;
use crate::boundary::{given, guard, guard_both, not_null};
use crate::context::Context;
use crate::lock::{Lock, Locked};
use crate::status::{Failure, Outcome};
use crate::tasks::{TaskId, Tasks};
use crate::text::{self, Name};
use crate::wakeup::{self, Wakeup};
use crate::{active, address, endpoint, listener, request, rma, tag};

/// What a `ucp_worker_h` points to.
pub type Handle = Portable<Worker>;

/// The fields drop in this order: the engine ends with its last handle, and the requests outlast it.
pub struct Worker {
    pub tasks: Tasks,
    pub listeners: listener::Listeners,
    pub keys: rma::Keys,
    pub claimed: tag::Claimed,
    pub inbox: active::Inbox,
    pub endpoints: endpoint::Endpoints,
    pub engine: ucr::Worker,
    pub requests: request::Requests,
    pub wakeup: Option<Wakeup>,
    pub buffered_below: usize,
    pub features: u64,
    /// The engine is progressing within a call that must not run the client's handlers.
    pub is_hushed: Cell<bool>,
    lock: Lock,
    thread_mode: ucs_thread_mode_t,
    name: Name,
}

/// The way back to a worker from what it owns. Nothing uses it while it is being dropped.
#[derive(Clone, Copy)]
pub struct Owner(NonNull<Worker>);

impl Deref for Owner {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        // SAFETY: a worker is boxed before it has an `Owner`, and outlives what it owns.
        unsafe { self.0.as_ref() }
    }
}

/// The worker behind a handle, for one call.
#[inline(always)]
pub fn enter(handle: Option<&Handle>) -> Outcome<Locked<'_, Worker>> {
    Ok(given(handle, "worker")?.lock())
}

impl Worker {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, Self> {
        self.lock.hold(self)
    }

    /// The worker, if one thread at a time uses it and so it needs no lock.
    #[inline(always)]
    pub fn unshared(&self) -> Option<&Self> {
        (!self.lock.is_needed()).then_some(self)
    }

    pub fn try_lock(&self) -> Option<Locked<'_, Self>> {
        self.lock.try_hold(self)
    }

    #[inline(always)]
    pub fn as_owner(&self) -> Owner {
        Owner(self.into())
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) -> TaskId {
        self.rouse();
        self.tasks.spawn(future)
    }

    /// Runs the handlers, the tasks and the callbacks. Nothing is borrowed meanwhile.
    #[inline(always)]
    pub fn progress(&self) -> Outcome<c_uint> {
        let mut count = c_uint::from(self.engine.progress_expectantly()?);
        if self.tasks.has_work() {
            count += self.tasks.run();
        }
        Ok(if self.has_due() { count + self.complete_due() } else { count })
    }

    /// Runs a call of the engine that progresses it. Active messages wait for [`Self::progress`].
    pub fn hushed<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = self.is_hushed.replace(true);
        let result = call();
        self.is_hushed.set(before);
        result
    }
}

/// The fields that are not read here are hints, but for the client's id, which no endpoint can send.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: Option<&Context>,
    params: *const ucp_worker_params_t,
    handle: Option<&mut MaybeUninit<*mut Handle>>,
) -> ucs_status_t {
    guard(|| {
        let (context, handle) = (given(context, "context")?, given(handle, "worker_p")?);
        not_null(params, "params")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        let (thread_mode, event_fd, events, data, alignment, name) = unsafe {
            (
                field!(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode),
                field!(params, UCP_WORKER_PARAM_FIELD_EVENT_FD, event_fd),
                field!(params, UCP_WORKER_PARAM_FIELD_EVENTS, events).unwrap_or(0),
                field!(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data).unwrap_or_default(),
                field!(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment).unwrap_or(1),
                text::name(field!(params, UCP_WORKER_PARAM_FIELD_NAME, name), c"ucr worker"),
            )
        };
        let thread_mode = match thread_mode.unwrap_or(UCS_THREAD_MODE_SINGLE) {
            mode
            @ (UCS_THREAD_MODE_SINGLE | UCS_THREAD_MODE_SERIALIZED | UCS_THREAD_MODE_MULTI) => mode,
            mode => return Err(Failure::invalid(format_args!("{mode} is not a thread mode"))),
        };
        let (inbox, engine) = (active::Inbox::new(alignment)?, context.engine.worker()?);
        let sleeps = context.features & UCP_FEATURE_WAKEUP != 0;
        if let Some(epoll) = event_fd.filter(|_| sleeps) {
            wakeup::join(&engine, epoll, data, events & UCP_WAKEUP_EDGE != 0)?;
        }
        let worker = Worker {
            tasks: Default::default(),
            listeners: Default::default(),
            keys: Default::default(),
            claimed: Default::default(),
            inbox,
            endpoints: Default::default(),
            wakeup: sleeps.then(|| Wakeup::new(&engine)).transpose()?,
            engine,
            requests: request::Requests::new(context.requests),
            buffered_below: context.buffered_below,
            features: context.features,
            is_hushed: false.into(),
            lock: Lock::new(thread_mode == UCS_THREAD_MODE_MULTI),
            thread_mode,
            name,
        };
        // SAFETY: it owns or keeps track of every handle of the engine, and threads take turns on
        // it, by the contract or by its lock. The box has just been made.
        unsafe { active::listen(&**handle.write(Box::into_raw(Box::new(Portable::new(worker))))) };
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Option<Box<Handle>>) {
    guard(|| given(worker, "worker").map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Option<&Handle>) -> c_uint {
    guard_both(
        #[inline(always)]
        || Some(worker?.unshared()?.progress().unwrap_or(0)),
        move || enter(worker)?.progress(),
    )
}

/// One address serves local and remote peers, so `address_flags` changes nothing. None of this ever
/// changes, so it takes no lock: UCXX asks while it holds one that its callbacks take.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(
    worker: Option<&Handle>,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let worker = given(worker, "worker")?;
        answer!(attr,
            UCP_WORKER_ATTR_FIELD_THREAD_MODE => thread_mode = worker.thread_mode,
            UCP_WORKER_ATTR_FIELD_ADDRESS => address = {
                let (bytes, len) = address::export(worker.engine.address());
                (*attr).address_length = len;
                bytes
            },
            UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
            UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => max_am_header = active::MAX_HEADER,
            UCP_WORKER_ATTR_FIELD_NAME => name = worker.name,
            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => max_debug_string = request::MAX_DESCRIPTION,
        );
        Ok(UCS_OK)
    })
}

/// This is the call that MPICH makes.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: Option<&Handle>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    guard(|| {
        let (address, length) = (given(address, "address_p")?, given(length, "address_length_p")?);
        let (bytes, len) =
            address::export(&address::for_port_name(enter(worker)?.engine.address()));
        address.write(bytes.cast());
        length.write(len);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_print_info(worker: Option<&Handle>, stream: *mut libc::FILE) {
    guard(|| {
        let lines = format!("UCP worker on ucr\n{:?}", enter(worker)?.engine.address());
        // SAFETY: by the contract.
        unsafe { text::describe(stream, &lines) }
    });
}
