//! Endpoints.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ucr::Address;

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::lock::Locked;
use crate::options::{Direction, Options};
use crate::status::{Failure, Outcome};
use crate::traffic::Tally;
use crate::worker::{Handle, Worker, enter};
use crate::{address, request};

/// Tells a worker's endpoints apart. Their addresses do not, since a send can outlast its endpoint.
pub type Serial = u64;

/// What a `ucp_ep_h` points to.
pub struct Endpoint {
    pub engine: ucr::Endpoint,
    pub serial: Serial,
    worker: NonNull<Worker>,
    peer: Address,
}

impl Endpoint {
    pub fn worker(&self) -> Locked<'_, Worker> {
        // SAFETY: the worker owns its endpoints, and does not move.
        unsafe { self.worker.as_ref() }.lock()
    }
}

/// Owns a worker's open endpoints, since destroying a worker destroys them too.
#[derive(Default)]
pub struct Endpoints {
    open: RefCell<HashSet<NonNull<Endpoint>>>,
    created: Cell<Serial>,
    traffic: RefCell<Tally>,
}

impl Endpoints {
    fn add(&self, endpoint: Endpoint) -> NonNull<Endpoint> {
        let handle = NonNull::from(Box::leak(Box::new(endpoint)));
        self.open.borrow_mut().insert(handle);
        handle
    }

    /// # Safety
    /// The endpoint is not used again.
    unsafe fn remove(&self, handle: NonNull<Endpoint>) -> Outcome<ucr::Endpoint> {
        if !self.open.borrow_mut().remove(&handle) {
            return Err(Failure::invalid("the endpoint is not open"));
        }
        // SAFETY: it was in the set, so `add` boxed it and nothing has freed it.
        let Endpoint { engine, peer, .. } = *unsafe { Box::from_raw(handle.as_ptr()) };
        self.traffic.borrow_mut().record(peer, || engine.lanes());
        Ok(engine)
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        for handle in self.open.get_mut().clone() {
            // SAFETY: by the contract, an endpoint does not outlive its worker.
            drop(unsafe { self.remove(handle) });
        }
        self.traffic.get_mut().print();
    }
}

/// The name and the user data are not kept, since only `ucp_ep_query` would give them back.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: Option<&Handle>,
    params: *const ucp_ep_params_t,
    handle: Option<&mut MaybeUninit<NonNull<Endpoint>>>,
) -> ucs_status_t {
    guard(|| {
        let (worker, handle) = (enter(worker)?, given(handle, "ep_p")?);
        not_null(params, "params")?;
        // SAFETY: by the contract, the struct has the fields of its mask, and the address is whole.
        let peer = unsafe {
            let by_socket = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST;
            if (*params).field_mask & by_socket != 0 {
                return Err(Failure::unsupported("connecting by socket address"));
            }
            if field!(params, UCP_EP_PARAM_FIELD_FLAGS, flags).is_some_and(|flags| flags != 0) {
                return Err(Failure::unsupported("an endpoint's flags"));
            }
            let mode = field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode);
            let handler = field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler);
            if mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE)
                || handler.is_some_and(|handler| !handler.cb.is_null())
            {
                return Err(Failure::unsupported("an endpoint's error handling"));
            }
            let exported = field!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address);
            address::import(given(exported.filter(|bytes| !bytes.is_null()), "address")?)?
        };
        let engine = worker.engine.connect_lazily(&peer)?;
        let serial = worker.endpoints.created.replace(worker.endpoints.created.get() + 1);
        handle.write(worker.endpoints.add(Endpoint {
            engine,
            serial,
            worker: NonNull::from(&*worker),
            peer,
        }));
        Ok(UCS_OK)
    })
}

/// Frees the endpoint and flushes or aborts its sends. Returns its worker, and the request or null.
///
/// # Safety
/// The endpoint is live, and is not used again.
unsafe fn close<'a>(
    handle: Option<NonNull<Endpoint>>,
    options: &Options,
) -> Outcome<(&'a Worker, ucs_status_ptr_t)> {
    let handle = given(handle, "ep")?;
    if options.flags & !UCP_EP_CLOSE_FLAG_FORCE != 0 {
        return Err(Failure::unsupported(format_args!("close flags {:#x}", options.flags)));
    }
    // SAFETY: passed on to the caller. The worker outlives the endpoint.
    let (worker, serial) = unsafe { (handle.as_ref().worker.as_ref(), handle.as_ref().serial) };
    let _locked = worker.lock();
    // SAFETY: passed on to the caller.
    let engine = unsafe { worker.endpoints.remove(handle) }?;
    if options.flags & UCP_EP_CLOSE_FLAG_FORCE != 0 {
        // `Endpoint::abort` would end the connection, which other endpoints share.
        worker.requests.abort_sends(&worker.engine, serial);
        return Ok((worker, std::ptr::null_mut()));
    }
    let post = |token| Ok(engine.leave().post(token)?);
    Ok((worker, worker.requests.start(None, options, None, post)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(
    handle: Option<NonNull<Endpoint>>,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| Ok(unsafe { close(handle, &Options::read(param, Direction::Send)?) }?.1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(handle: Option<NonNull<Endpoint>>) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| Ok(unsafe { close(handle, &Options::default()) }?.1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(handle: Option<NonNull<Endpoint>>) {
    // SAFETY: by the contract. The request is this function's own until it frees it.
    guard(|| unsafe {
        let (worker, request) = close(handle, &Options::default())?;
        if !request.is_null() {
            while request::ucp_request_check_status(request) == UCS_INPROGRESS {
                worker.lock().progress()?;
            }
            request::ucp_request_free(request);
        }
        Ok(())
    });
}

unsupported! {
    ucs_status_t: ucp_ep_query;
}
