//! Active messages, which carry MPICH's one-sided operations.
//!
//! A handler always gets the whole payload, and only for the time of its call. One sender's messages
//! reach their handlers in order, whatever their ids and sizes.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_uint, c_void};
use std::ptr;
use std::rc::Rc;

use ucr::{ActiveMessage, PeerId, SendMode};

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::datatype::{self, Payload};
use crate::endpoint::Endpoint;
use crate::options::{Direction, Options};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, Worker, enter};

/// The limit of `Endpoint::send_active`.
pub const MAX_HEADER: usize = 1024;

#[derive(Clone, Copy)]
enum Handler {
    Plain(ucp_am_callback_t, *mut c_void),
    WithHeader(ucp_am_recv_callback_t, *mut c_void),
}

struct Arrival {
    id: u16,
    source: PeerId,
    header: Vec<u8>,
    payload: ucr::Request<ucr::Received, Vec<u8>>,
}

/// A worker's handlers, and the messages on their way to them.
#[derive(Default)]
pub struct Inbox {
    handlers: RefCell<HashMap<u16, Handler>>,
    arrivals: Rc<RefCell<VecDeque<Arrival>>>,
}

impl Inbox {
    /// The oldest message that is whole, and not behind one of its sender's that is not.
    fn next_whole(&self) -> Option<Arrival> {
        let mut arrivals = self.arrivals.borrow_mut();
        let mut held_up = Vec::new();
        let index = arrivals.iter().position(|arrival| {
            if held_up.contains(&arrival.source) {
                return false;
            }
            let whole = arrival.payload.is_done();
            held_up.extend((!whole).then_some(arrival.source));
            whole
        })?;
        arrivals.remove(index)
    }

    /// Runs the handlers of the messages that are whole, and counts those.
    #[inline]
    pub fn deliver(&self) -> c_uint {
        let mut count = 0;
        while let Some(Arrival { id, header, payload, .. }) = self.next_whole() {
            count += 1;
            let (received, mut payload) = payload.wait();
            let (data, len) = (payload.as_mut_ptr().cast(), payload.len());
            let handler = self.handlers.borrow().get(&id).copied();
            // No flag lets the handler keep the data, so what it returns changes nothing.
            match (received, handler) {
                (Err(error), _) => tracing::error!("active message {id} is lost: {error}"),
                (_, None) => tracing::warn!("active message {id} is dropped: it has no handler"),
                // SAFETY: the client gave the handler with this argument, and the bytes outlast it.
                (_, Some(Handler::Plain(handler, arg))) => unsafe {
                    handler(arg, data, len, ptr::null_mut(), 0);
                },
                // SAFETY: as above.
                (_, Some(Handler::WithHeader(handler, arg))) => unsafe {
                    let param = ucp_am_recv_param_t { recv_attr: 0, reply_ep: ptr::null_mut() };
                    handler(arg, header.as_ptr().cast(), header.len(), data, len, &raw const param);
                },
            }
        }
        count
    }
}

fn set_handler(
    worker: &Worker,
    id: u16,
    handler: Option<Handler>,
    flags: u32,
) -> Outcome<ucs_status_t> {
    if flags & !UCP_AM_FLAG_WHOLE_MSG != 0 {
        return Err(Failure::unsupported(format_args!("handler flags {flags:#x}")));
    }
    match handler {
        Some(handler) => worker.inbox.handlers.borrow_mut().insert(id, handler),
        None => worker.inbox.handlers.borrow_mut().remove(&id),
    };
    // The arrivals hold the engine, so a strong reference would keep both for ever.
    let arrivals = Rc::downgrade(&worker.inbox.arrivals);
    worker.engine.on_active_message(id, move |message: ActiveMessage| {
        let Some(arrivals) = arrivals.upgrade() else { return };
        let mut room = Vec::new();
        if let Err(error) = room.try_reserve_exact(message.len()) {
            return tracing::error!("active message {id} is refused: {error}");
        }
        let (source, header) = (message.endpoint().id(), message.header().to_vec());
        let payload = message.irecv(room);
        arrivals.borrow_mut().push_back(Arrival { id, source, header, payload });
    });
    Ok(UCS_OK)
}

fn short_id(id: c_uint) -> Outcome<u16> {
    id.try_into().map_err(|_| Failure::invalid(format_args!("id {id} does not fit 16 bits")))
}

/// # Safety
/// The arguments keep the contract.
unsafe fn send(
    endpoint: Option<&Endpoint>,
    id: u16,
    header: &[u8],
    (buffer, count): (*const c_void, usize),
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    if options.flags & !(UCP_AM_SEND_FLAG_COPY_HEADER | UCP_AM_SEND_FLAG_EAGER) != 0 {
        return Err(Failure::unsupported(format_args!(
            "active-message flags {:#x}",
            options.flags
        )));
    }
    // SAFETY: passed on to the caller.
    let Payload { data, conversion, .. } = unsafe { datatype::payload(buffer, count, options) }?;
    let is_eager = options.flags & UCP_AM_SEND_FLAG_EAGER != 0;
    let mode = if is_eager { SendMode::Buffered } else { SendMode::Standard };
    // SAFETY: the caller lends the buffer until the request completes.
    let post =
        |token| Ok(unsafe { endpoint.engine.post_send_active(id, header, data, mode, token) }?);
    endpoint.worker().requests.start(Some(endpoint.serial), options, conversion, post)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: Option<&Handle>,
    id: u16,
    callback: Option<ucp_am_callback_t>,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    let handler = callback.map(|callback| Handler::Plain(callback, arg));
    guard(|| set_handler(&*enter(worker)?, id, handler, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Option<&Handle>,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    guard(|| {
        not_null(param, "param")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        let (id, callback, arg, flags) = unsafe {
            (
                field!(param, UCP_AM_HANDLER_PARAM_FIELD_ID, id),
                field!(param, UCP_AM_HANDLER_PARAM_FIELD_CB, cb),
                field!(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg).unwrap_or_default(),
                field!(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags).unwrap_or(0),
            )
        };
        let (id, callback) =
            id.zip(callback).ok_or_else(|| Failure::invalid("a handler needs its id and cb"))?;
        let handler = callback.map(|callback| Handler::WithHeader(callback, arg));
        set_handler(&*enter(worker)?, short_id(id)?, handler, flags)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nb(
    endpoint: Option<&Endpoint>,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    callback: Option<ucp_send_callback_t>,
    flags: c_uint,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        send(
            endpoint,
            id,
            &[],
            (buffer, count),
            &Options { flags, ..Options::send(datatype, callback) },
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const c_void,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let header = std::slice::from_raw_parts(datatype::start(header, header_len)?, header_len);
        let options = Options::read(param, Direction::Send)?;
        send(endpoint, short_id(id)?, header, (buffer, count), &options)
    })
}

// No handler is given a descriptor to receive from.
unsupported! {
    ucs_status_ptr_t: ucp_am_recv_data_nbx;
}
