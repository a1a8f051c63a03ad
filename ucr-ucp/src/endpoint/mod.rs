//! Endpoints: making them, sending on them, and hearing of their peer's end.

mod closing;
mod link;
mod query;
mod table;

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use ucr::{Data, Lane, Posted};

pub use self::link::{Effect, Flight, Link};
pub use self::table::Endpoints;
use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::datatype::{Buffer, Conversion};
use crate::options::Options;
use crate::status::{Failure, Outcome};
use crate::stream::Stream;
use crate::tasks::TaskId;
use crate::text::{self, Name};
use crate::worker::{Handle, Owner, Worker, enter};
use crate::{address, listener, sockaddr};

/// What a `ucp_ep_h` points to. It lies in an `Rc`, of which the worker's table has one.
pub struct Endpoint {
    pub engine: ucr::Endpoint,
    pub worker: Owner,
    pub link: Rc<Link>,
    pub stream: Stream,
    pub user_data: Cell<*mut c_void>,
    /// The ordinal of the peer's endpoint that it is paired with.
    pub partner: Cell<u32>,
    /// The client has made it, or has been given it to reply on.
    pub is_known: Cell<bool>,
    this: Weak<Self>,
    ordinal: u32,
    handler: Cell<Option<ucp_err_handler_t>>,
    /// The task that waits for the connection's end.
    watch: Cell<Option<TaskId>>,
    /// If it goes through a listener, and so has the connection to itself.
    sockets: Cell<Option<Sockets>>,
    name: Cell<Name>,
}

#[derive(Clone, Copy)]
pub struct Sockets {
    /// Known only at the listener.
    pub local: Option<SocketAddr>,
    pub remote: SocketAddr,
}

impl Endpoint {
    fn new(worker: &Worker, engine: ucr::Endpoint, link: Link, ordinal: u32) -> Rc<Self> {
        let (stream, user_data, is_known, handler, watch, sockets, name) = Default::default();
        let (worker, link, partner) = (worker.as_owner(), link.into(), ordinal.into());
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            engine,
            worker,
            link,
            stream,
            user_data,
            partner,
            is_known,
            ordinal,
            handler,
            watch,
            sockets,
            name,
        })
    }

    /// The client's endpoint for a connection through a listener.
    pub fn through_listener(worker: &Worker, engine: ucr::Endpoint, sockets: Sockets) -> Rc<Self> {
        let endpoint = worker.endpoints.make(worker, engine);
        endpoint.sockets.set(Some(sockets));
        endpoint.link.is_dialled.set(sockets.local.is_none());
        endpoint
    }

    #[inline(always)]
    pub fn as_handle(self: &Rc<Self>) -> *mut c_void {
        Rc::as_ptr(self).cast_mut().cast()
    }

    /// Another reference to it, which outlasts its close.
    pub fn share(&self) -> Rc<Self> {
        self.this.upgrade().expect("it is borrowed")
    }

    /// Null if `attempt` has sent a message. A failure is left to the send that follows.
    #[inline(always)]
    pub fn send_at_once(
        &self,
        attempt: impl FnOnce(&ucr::Endpoint) -> ucr::Result<bool>,
    ) -> Option<ucs_status_ptr_t> {
        self.worker.unshared()?;
        matches!(attempt(&self.engine), Ok(true)).then(std::ptr::null_mut)
    }

    /// Has `post` start a send of `buffer` under a token.
    #[inline(always)]
    pub fn start_send(
        &self,
        options: &Options,
        effect: Effect,
        buffer: Buffer,
        post: impl FnOnce(Data, u64) -> ucr::Result<Posted>,
    ) -> Outcome<ucs_status_ptr_t> {
        let (data, conversion) = buffer.into_parts();
        self.start_posting(options, effect, conversion, |token| post(data, token))
    }

    /// The same for a `post` that has its data.
    #[inline(always)]
    pub fn start_posting(
        &self,
        options: &Options,
        effect: Effect,
        conversion: Option<Arc<Conversion>>,
        post: impl FnOnce(u64) -> ucr::Result<Posted>,
    ) -> Outcome<ucs_status_ptr_t> {
        let post = |token| post(token).map_err(|error| self.link.failure(error));
        let launch = |raw| Some(self.link.launch(&self.worker, raw, effect));
        self.worker.start(options, conversion, post, launch)
    }

    /// Connects, and has the connection's end reach the stream and the error handler.
    #[inline]
    pub fn watch(&self) {
        if self.watch.get().is_none() {
            self.start_watching();
        }
    }

    #[cold]
    fn start_watching(&self) {
        drop(self.engine.connected());
        let (endpoint, closed) = (self.share(), self.engine.closed());
        self.watch.set(Some(self.worker.spawn(async move {
            let failure = closed.await.0.err().map(|error| endpoint.link.failure(error));
            endpoint.on_end(failure.map_or(UCS_ERR_CONNECTION_RESET, |Failure(status)| status));
        })));
    }

    fn on_end(self: &Rc<Self>, status: ucs_status_t) {
        self.stream.finish(self, status);
        if !self.is_known.get() {
            return self.worker.endpoints.remove(self);
        }
        // The operations' callbacks come first, and may close the endpoint, which takes its handler.
        self.worker.complete_due();
        if let Some(ucp_err_handler_t { cb: Some(handler), arg }) = self.handler.take() {
            // SAFETY: the client gave the handler with this argument.
            unsafe { handler(arg, self.as_handle(), status) };
        }
    }

    /// Takes the parameters that can change later.
    ///
    /// # Safety
    /// The struct has the fields of its mask.
    unsafe fn adjust(&self, params: *const ucp_ep_params_t) {
        // SAFETY: passed on to the caller.
        let (data, handler) = unsafe {
            (
                field!(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data),
                field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler),
            )
        };
        data.inspect(|&data| self.user_data.set(data));
        if let Some(handler) = handler {
            self.handler.set(Some(handler));
            self.link.is_watched.set(handler.cb.is_some());
        }
        if self.link.is_watched.get() {
            self.watch();
        }
    }
}

/// # Safety
/// The struct keeps the contract.
unsafe fn create(worker: &Worker, params: *const ucp_ep_params_t) -> Outcome<Rc<Endpoint>> {
    // SAFETY: passed on to the caller.
    unsafe {
        let flags = field!(params, UCP_EP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let known = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
        let mode = field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode);
        if let unknown @ 1.. = flags & !known {
            return Err(Failure::unsupported(format_args!("an endpoint's flags {unknown:#x}")));
        } else if (*params).field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR != 0 {
            return Err(Failure::unsupported("a client's choice of its own socket address"));
        } else if mode.unwrap_or(UCP_ERR_HANDLING_MODE_NONE) > UCP_ERR_HANDLING_MODE_FAILOVER {
            return Err(Failure::invalid("err_mode is not a mode of error handling"));
        }
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            let remote = field!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR, sockaddr);
            let remote = sockaddr::import(given(remote, "sockaddr")?)?;
            let engine = worker.engine.dial(remote)?;
            return Ok(Endpoint::through_listener(worker, engine, Sockets { local: None, remote }));
        } else if let Some(caller) = field!(params, UCP_EP_PARAM_FIELD_CONN_REQUEST, conn_request) {
            return listener::accept(worker, caller.cast());
        }
        let exported = field!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address);
        let peer = address::import(given(exported.filter(|bytes| !bytes.is_null()), "address")?)?;
        let endpoint = worker.endpoints.make(worker, worker.engine.connect_lazily(&peer)?);
        // Such endpoints of one worker are paired with each other.
        let is_own = || endpoint.engine.lanes().message == Some(Lane::Loopback);
        if flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && is_own() {
            endpoint.partner.set(endpoint.ordinal ^ 1);
        }
        Ok(endpoint)
    }
}

/// ucr handles a peer's end in every mode, so the mode changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: Option<&Handle>,
    params: *const ucp_ep_params_t,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> ucs_status_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let (worker, handle) = (enter(worker)?, given(handle, "ep_p")?);
        not_null(params, "params")?;
        let endpoint = create(&worker, params)?;
        let name = field!(params, UCP_EP_PARAM_FIELD_NAME, name);
        endpoint.name.set(text::name(name, c"ucr endpoint"));
        endpoint.adjust(params);
        handle.write(endpoint.as_handle());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_modify_nb(
    endpoint: Option<&Endpoint>,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let endpoint = given(endpoint, "ep")?;
        let _locked = endpoint.worker.lock();
        not_null(params, "params")?;
        if (*params).field_mask & !(UCP_EP_PARAM_FIELD_USER_DATA | UCP_EP_PARAM_FIELD_ERR_HANDLER)
            != 0
        {
            return Err(Failure::invalid("only the user data and the error handler can change"));
        }
        endpoint.adjust(params);
        Ok(std::ptr::null_mut())
    })
}
