//! Streams: ordered bytes between two endpoints that are paired.

mod queue;

use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use ucr::{ActiveMessage, SendMode};

use self::queue::Read;
pub use self::queue::Stream;
use crate::abi::*;
use crate::active::label::{self, Label};
use crate::boundary::{given, guard, guard_both, not_null};
use crate::datatype::{self, Buffer};
use crate::endpoint::{Effect, Endpoint};
use crate::options::{self, Callback, Direction, Options};
use crate::request::{Info, NO_INFO};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, Worker, enter};

#[inline(always)]
fn label_of(endpoint: &Endpoint) -> Label {
    Label { id: 0, flags: label::STREAM, ordinal: endpoint.partner.get() }
}

#[inline(never)]
pub fn on_message(worker: &Worker, ordinal: u32, message: ActiveMessage) {
    let (endpoints, source) = (&worker.endpoints, message.source());
    let endpoint = match endpoints.find(source, ordinal) {
        Some(endpoint) => endpoint,
        // The client has closed it.
        None if endpoints.has_made(source, ordinal) => return,
        None => endpoints.find_or_add(worker, &message.endpoint(), ordinal),
    };
    if !message.is_empty() {
        endpoint.stream.push(&endpoint, message);
    }
}

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn send(
    endpoint: Option<&Endpoint>,
    buffer: (*const c_void, usize),
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let _locked = endpoint.worker.lock();
    options.check_flags(0)?;
    let label = label_of(endpoint).to_bytes();
    // SAFETY: the caller lends the buffer until the request completes.
    unsafe {
        endpoint.start_send(options, Effect::Eager, Buffer::new(buffer, options)?, |data, token| {
            endpoint.engine.post_send_active(
                label::CHANNEL,
                &label,
                data,
                SendMode::Standard,
                token,
            )
        })
    }
}

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn recv(
    endpoint: Option<&Endpoint>,
    buffer: (*const c_void, usize),
    length: *mut usize,
    options: Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let worker = endpoint.worker.lock();
    options.check_flags(UCP_STREAM_RECV_FLAG_WAITALL)?;
    let options = Options { info: NonNull::new(length.cast()).or(options.info), ..options };
    // SAFETY: passed on to the caller.
    let buffer = unsafe { Buffer::new(buffer, &options) }?;
    let unit = match options.flags {
        0 => datatype::element_size(options.datatype).unwrap_or(1),
        _ => buffer.len(),
    };
    let (conversion, mut read) = (buffer.conversion(), Read { buffer, filled: 0, unit });
    match endpoint.stream.read_now(endpoint, &mut read) {
        Ok(false) => {
            endpoint.watch();
            let request = worker.open(&options, conversion)?;
            endpoint.stream.enqueue(request, read);
            Ok(request.as_ptr())
        }
        ended => worker.done(
            &options,
            conversion,
            ended.map(|_| Info { length: read.filled, ..NO_INFO }),
        ),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        guard_both(
            #[inline(always)]
            || {
                endpoint?.send_labelled_at_once(
                    label_of(endpoint?),
                    &*options::plain((buffer, count), param)?,
                )
            },
            move || send(endpoint, (buffer, count), &Options::read(param, Direction::Send)?),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nb(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    callback: Option<ucp_send_callback_t>,
    flags: c_uint,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        send(endpoint, (buffer, count), &Options { flags, ..Options::send(datatype, callback) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        recv(endpoint, (buffer, count), length, Options::read(param, Direction::Read)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    callback: Option<ucp_stream_recv_callback_t>,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let (direction, callback) = (Direction::Read, callback.map(Callback::Read));
    let options = Options { direction, datatype, callback, flags, ..Options::default() };
    // SAFETY: by the contract.
    guard(|| unsafe { recv(endpoint, (buffer, count), length, options) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(
    endpoint: Option<&Endpoint>,
    length: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, length) = (given(endpoint, "ep")?, given(length, "length")?);
        let _locked = endpoint.worker.lock();
        endpoint.watch();
        let Some((data, len)) = endpoint.stream.lend(endpoint)? else { return Ok(ptr::null_mut()) };
        length.write(len);
        Ok(data)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: Option<&Endpoint>, data: *mut c_void) {
    guard(|| {
        let endpoint = given(endpoint, "ep")?;
        let _locked = endpoint.worker.lock();
        let released = endpoint.stream.release(data).then_some(());
        released.ok_or_else(|| Failure::invalid("the stream has given out no data at this address"))
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: Option<&Handle>,
    entries: *mut ucp_stream_poll_ep_t,
    most: usize,
    _reserved_flags: c_uint,
) -> isize {
    guard(|| {
        let worker = enter(worker)?;
        not_null(entries, "poll_eps")?;
        let listed = std::iter::from_fn(|| worker.endpoints.readable.borrow_mut().pop_first());
        let mut count = 0;
        for (_, endpoint) in listed.filter(|(_, it)| it.stream.is_readable()).take(most) {
            let (ep, user_data) = (endpoint.as_handle(), endpoint.user_data.get());
            let entry = ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; _] };
            // SAFETY: by the contract, there is room for `most` entries.
            unsafe { entries.offset(count).write(entry) };
            count += 1;
        }
        Ok(count)
    })
}
