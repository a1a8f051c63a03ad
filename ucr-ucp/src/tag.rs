//! Tagged messages: sends, receives and probes.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use slab::Slab;
use ucr::{Match, Message, SendMode};

use crate::abi::*;
use crate::boundary::{given, guard, guard_both, returned};
use crate::datatype::Buffer;
use crate::endpoint::{Effect, Endpoint};
use crate::options::{self, Direction, Options};
use crate::request::info_of;
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, Worker, enter};

/// The messages that probes have taken out of matching.
pub type Claimed = RefCell<Slab<Message>>;

/// A `ucp_tag_message_h`: one more than an index into [`Claimed`], so that null means none.
type MessageHandle = usize;

/// The handle of a message that a probe has left in matching, which no call can receive.
const UNCLAIMED: MessageHandle = usize::MAX;

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn send(
    endpoint: Option<&Endpoint>,
    buffer: (*const c_void, usize),
    tag: ucp_tag_t,
    mode: SendMode,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let worker = endpoint.worker.lock();
    // SAFETY: passed on to the caller.
    let buffer = unsafe { Buffer::new(buffer, options) }?;
    let mode = match mode {
        SendMode::Standard if options.blocking && buffer.len() < worker.buffered_below => {
            SendMode::Buffered
        }
        mode => mode,
    };
    // SAFETY: the caller lends the buffer until the request completes.
    endpoint.start_send(options, Effect::Message, buffer, |data, token| unsafe {
        endpoint.engine.post_send(tag, data, mode, token)
    })
}

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn recv(
    worker: Option<&Handle>,
    (buffer, count): (*mut c_void, usize),
    filter: Match,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let worker = enter(worker)?;
    // SAFETY: passed on to the caller.
    unsafe { start_recv(&worker, Buffer::new((buffer, count), options)?, filter, options) }
}

/// # Safety
/// The caller lends the buffer until the request completes.
#[inline(always)]
unsafe fn start_recv(
    worker: &Worker,
    buffer: Buffer,
    filter: Match,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let (data, conversion) = buffer.into_parts();
    worker.start(
        options,
        conversion,
        // SAFETY: passed on to the caller.
        #[inline(always)]
        |token| Ok(unsafe { worker.engine.post_recv(filter, data, token) }?),
        |_| None,
    )
}

/// # Safety
/// The arguments keep the contract.
unsafe fn recv_claimed(
    worker: Option<&Handle>,
    (buffer, count): (*mut c_void, usize),
    handle: MessageHandle,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let worker = enter(worker)?;
    // SAFETY: passed on to the caller.
    let (data, conversion) = unsafe { Buffer::new((buffer, count), options) }?.into_parts();
    let post = |token| {
        let message = worker.claimed.borrow_mut().try_remove(handle.wrapping_sub(1));
        let message =
            message.ok_or_else(|| Failure::invalid("no probe has removed this message"))?;
        // SAFETY: the caller lends the buffer until the request completes.
        Ok(unsafe { message.post_recv(data, token) }?)
    };
    worker.start(options, conversion, post, |_| None)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        guard_both(
            #[inline(always)]
            || {
                let bytes = options::plain((buffer, count), param)?;
                endpoint?.send_at_once(
                    #[inline(always)]
                    |engine| engine.try_send(tag, &*bytes),
                )
            },
            move || {
                let options = Options::read(param, Direction::Send)?;
                send(endpoint, (buffer, count), tag, SendMode::Standard, &options)
            },
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let options = Options::read(param, Direction::Send)?;
        send(endpoint, (buffer, count), tag, SendMode::Synchronous, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nb(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    callback: Option<ucp_send_callback_t>,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let options = Options::send(datatype, callback);
        send(endpoint, (buffer, count), tag, SendMode::Standard, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    request: Option<NonNull<c_void>>,
) -> ucs_status_t {
    guard(|| {
        let storage = Some(given(request, "req")?);
        let options = Options { datatype, storage, blocking: true, ..Options::default() };
        // SAFETY: by the contract.
        let request = unsafe { send(endpoint, (buffer, count), tag, SendMode::Standard, &options) };
        Ok(if request?.is_null() { UCS_OK } else { UCS_INPROGRESS })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nb(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    callback: Option<ucp_send_callback_t>,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let options = Options::send(datatype, callback);
        send(endpoint, (buffer, count), tag, SendMode::Synchronous, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: Option<&Handle>,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        guard_both(
            #[inline(always)]
            || {
                let (worker, room) =
                    (worker?.unshared()?, options::adjacent((buffer, count), param)?);
                let (options, room) =
                    (Options::of(param, Direction::Recv).matching(mask), Buffer::Contiguous(room));
                Some(returned(start_recv(worker, room, Match::masked(tag, mask), &options)))
            },
            move || {
                let options = Options::read(param, Direction::Recv)?.matching(mask);
                recv(worker, (buffer, count), Match::masked(tag, mask), &options)
            },
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: Option<&Handle>,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    callback: Option<ucp_tag_recv_callback_t>,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let options = Options::recv(datatype, callback).matching(mask);
        recv(worker, (buffer, count), Match::masked(tag, mask), &options)
    })
}

/// The request tells how it has ended, even if that was at once.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: Option<&Handle>,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    request: Option<NonNull<c_void>>,
) -> ucs_status_t {
    guard(|| {
        let (direction, storage) = (Direction::Recv, Some(given(request, "req")?));
        let options = Options { direction, datatype, storage, ..Options::default() };
        // SAFETY: by the contract.
        unsafe { recv(worker, (buffer, count), Match::masked(tag, mask), &options) }.map(|_| UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Option<&Handle>,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    remove: c_int,
    info: Option<&mut MaybeUninit<ucp_tag_recv_info_t>>,
) -> MessageHandle {
    guard(|| {
        let (worker, info) = (enter(worker)?, given(info, "info")?);
        let filter = Match::masked(tag, mask);
        let found = if remove == 0 {
            worker.engine.peek(filter)?.map(|received| (received, UNCLAIMED))
        } else {
            let message = worker.engine.take(filter)?;
            message.map(|message| (message.info(), worker.claimed.borrow_mut().insert(message) + 1))
        };
        let Some((received, handle)) = found else { return Ok(0) };
        info.write(info_of(received));
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Option<&Handle>,
    buffer: *mut c_void,
    count: usize,
    message: MessageHandle,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        recv_claimed(worker, (buffer, count), message, &Options::read(param, Direction::Recv)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: Option<&Handle>,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: MessageHandle,
    callback: Option<ucp_tag_recv_callback_t>,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        recv_claimed(worker, (buffer, count), message, &Options::recv(datatype, callback))
    })
}
