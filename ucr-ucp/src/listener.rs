//! Listeners, and the clients that call at them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucr::ErrorKind;

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::endpoint::{Endpoint, Sockets};
use crate::sockaddr;
use crate::status::{Failure, Outcome};
use crate::tasks::{TaskId, next_turn};
use crate::worker::{Handle, Owner, Worker, enter};

/// What a `ucp_listener_h` points to.
pub struct Listener {
    worker: Owner,
    address: SocketAddr,
    /// It owns the engine's listener.
    task: TaskId,
}

/// What a `ucp_conn_request_h` points to. It outlasts its listener, and any thread may answer it.
pub struct Caller {
    table: Weak<Callers>,
    sockets: Sockets,
    engine: ucr::Caller,
}

type Callers = Mutex<BTreeMap<usize, Arc<Caller>>>;

/// Both by their handles, since destroying a worker destroys them too.
#[derive(Default)]
pub struct Listeners {
    open: RefCell<BTreeMap<*const Listener, Rc<Listener>>>,
    callers: Arc<Callers>,
}

/// The client's callback and its argument, which is given a caller or else an endpoint.
#[derive(Clone, Copy)]
struct Handler {
    callback: ucp_listener_conn_callback_t,
    arg: *mut c_void,
    wants_endpoint: bool,
}

async fn serve(worker: Owner, listener: ucr::Listener, handler: Handler) {
    loop {
        let incoming = match listener.iaccept().await.0 {
            Ok(incoming) => incoming,
            Err(error) => return tracing::error!("a listener has stopped: {error}"),
        };
        let sockets =
            Sockets { local: Some(listener.local_addr()), remote: incoming.client_addr() };
        let table = Arc::downgrade(&worker.listeners.callers);
        let caller = Arc::new(Caller { table, sockets, engine: incoming.detach() });
        let handle = Arc::as_ptr(&caller);
        worker.listeners.callers.lock().insert(handle.addr(), caller);
        // SAFETY: the caller has just been made, and the client gave the callback with this argument.
        unsafe {
            if !handler.wants_endpoint {
                (handler.callback)(handle.cast_mut().cast(), handler.arg);
            } else if let Ok(endpoint) = accept(&worker, handle) {
                (handler.callback)(endpoint.as_handle(), handler.arg);
            }
        }
        // The callback may have destroyed the listener, which ends this task only where it waits.
        next_turn().await;
    }
}

/// # Safety
/// The handle is null or live, and is not used again.
unsafe fn take(handle: *const Caller) -> Outcome<Caller> {
    // SAFETY: passed on to the caller.
    let table = given(unsafe { handle.as_ref() }, "conn_request")?.table.upgrade();
    let caller = table.and_then(|it| it.lock().remove(&handle.addr())).and_then(Arc::into_inner);
    caller.ok_or_else(|| Failure::invalid("the connection request has been answered"))
}

/// Lets a caller in at any worker.
///
/// # Safety
/// As for [`take`].
pub unsafe fn accept(worker: &Worker, handle: *const Caller) -> Outcome<Rc<Endpoint>> {
    // SAFETY: passed on to the caller.
    let Caller { sockets, engine, .. } = unsafe { take(handle) }?;
    Ok(Endpoint::through_listener(worker, engine.accept(&worker.engine)?, sockets))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: Option<&Handle>,
    params: *const ucp_listener_params_t,
    handle: Option<&mut MaybeUninit<*const Listener>>,
) -> ucs_status_t {
    guard(|| {
        let (worker, handle) = (enter(worker)?, given(handle, "listener_p")?);
        not_null(params, "params")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        let (address, accepts, hears) = unsafe {
            let address = field!(params, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR, sockaddr);
            (
                sockaddr::import(given(address, "sockaddr")?)?,
                field!(params, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, accept_handler),
                field!(params, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, conn_handler),
            )
        };
        let (callback, arg) = match (accepts, hears) {
            (Some(handler), None) => (handler.cb, handler.arg),
            (None, Some(handler)) => (handler.cb, handler.arg),
            _ => return Err(Failure::invalid("a listener needs exactly one of its two handlers")),
        };
        let callback = given(callback, "the listener's handler")?;
        let handler = Handler { callback, arg, wants_endpoint: accepts.is_some() };
        let engine = worker.engine.listen(address).map_err(|error| match error.kind() {
            // Clients that search for a free port go on at this status.
            ErrorKind::Resource => Failure::new(UCS_ERR_BUSY, error),
            _ => error.into(),
        })?;
        let (owner, address) = (worker.as_owner(), engine.local_addr());
        let task = worker.spawn(serve(owner, engine, handler));
        let listener = Rc::new(Listener { worker: owner, address, task });
        worker.listeners.open.borrow_mut().insert(*handle.write(Rc::as_ptr(&listener)), listener);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_destroy(handle: *const Listener) {
    guard(|| {
        // SAFETY: by the contract.
        let Listener { worker, task, .. } = *given(unsafe { handle.as_ref() }, "listener")?;
        let worker = worker.lock();
        worker.tasks.cancel(task);
        worker.listeners.open.borrow_mut().remove(&handle);
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_query(
    listener: Option<&Listener>,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let address = given(listener, "listener")?.address;
        answer!(attr, UCP_LISTENER_ATTR_FIELD_SOCKADDR => sockaddr = sockaddr::export(address),);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_reject(
    _listener: *mut c_void,
    caller: *const Caller,
) -> ucs_status_t {
    // SAFETY: by the contract.
    guard(|| unsafe { take(caller) }.map(|_| UCS_OK))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_conn_request_query(
    caller: Option<&Caller>,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let address = given(caller, "conn_request")?.sockets.remote;
        answer!(attr,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => client_address = sockaddr::export(address),
        );
        Ok(UCS_OK)
    })
}
