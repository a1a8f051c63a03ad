//! Active messages: sending them, and setting their handlers.

mod inbox;
mod kept;
pub mod label;

use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;

use ucr::{Data, Pack, SendMode};

use self::inbox::{Callback, Handler};
pub use self::inbox::{Inbox, listen};
pub use self::kept::Bytes;
use self::label::Label;
use crate::abi::*;
use crate::boundary::{given, guard, guard_both, not_null};
use crate::datatype::{self, Buffer};
use crate::endpoint::{Effect, Endpoint};
use crate::options::{self, Direction, Options};
use crate::request;
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, enter};

/// MPICH sends headers of up to 16 KiB without asking.
pub const MAX_HEADER: usize = 32 << 10;
/// The limit of `Endpoint::send_active`.
const ENGINE_HEADER: usize = 1024;

fn set_handler(
    worker: Option<&Handle>,
    id: u16,
    (callback, arg): (Option<Callback>, *mut c_void),
    flags: u32,
) -> Outcome<ucs_status_t> {
    if let unknown @ 1.. = flags & !(UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA) {
        return Err(Failure::unsupported(format_args!("a handler's flags {unknown:#x}")));
    }
    let keeps = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0;
    enter(worker)?.set_handler(id, callback.map(|callback| Handler { callback, arg, keeps }));
    Ok(UCS_OK)
}

impl Endpoint {
    #[inline(always)]
    pub fn send_labelled_at_once(&self, label: Label, bytes: &[u8]) -> Option<ucs_status_ptr_t> {
        self.send_at_once(
            #[inline(always)]
            |engine| engine.try_send_active(label::CHANNEL, &label.to_bytes(), bytes),
        )
    }
}

fn short_id(id: c_uint) -> Outcome<u16> {
    id.try_into().map_err(|_| Failure::invalid(format_args!("id {id} does not fit 16 bits")))
}

/// A copy that goes with its send.
struct LongHeader(Vec<u8>);

impl Pack for LongHeader {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0[offset..][..bytes.len()]);
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Sends a header that is too long for the engine's ahead of its message.
#[cold]
fn send_ahead(endpoint: &Endpoint, label: &mut Label, header: &[u8]) -> Outcome<()> {
    if header.len() > MAX_HEADER {
        let len = header.len();
        return Err(Failure::invalid(format_args!(
            "a header has at most {MAX_HEADER} bytes, not {len}"
        )));
    }
    let own = Label { flags: label::IS_HEADER, ..*label }.to_bytes();
    let copy = Data::packed(header.len(), Box::new(LongHeader(header.to_vec())));
    // SAFETY: packed data borrows nothing, and the request is this function's own. What fails it
    // later also fails the message.
    unsafe {
        request::detach(endpoint.start_posting(
            &Options::default(),
            Effect::Eager,
            None,
            |token| {
                endpoint.engine.post_send_active(
                    label::CHANNEL,
                    &own,
                    copy,
                    SendMode::Buffered,
                    token,
                )
            },
        )?)
    }?;
    label.flags |= label::FOLLOWS_HEADER;
    Ok(())
}

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn send(
    endpoint: Option<&Endpoint>,
    id: u16,
    mut header: &[u8],
    buffer: (*const c_void, usize),
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    const PROTOCOLS: u32 = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;
    let endpoint = given(endpoint, "ep")?;
    let _locked = endpoint.worker.lock();
    options.check_flags(PROTOCOLS | UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_COPY_HEADER)?;
    let (mode, flags) = match options.flags & PROTOCOLS {
        0 => (SendMode::Standard, 0),
        UCP_AM_SEND_FLAG_EAGER => (SendMode::Buffered, label::WHOLE),
        UCP_AM_SEND_FLAG_RNDV => (SendMode::Synchronous, label::DESCRIBED),
        _ => return Err(Failure::invalid("a message cannot be both eager and a rendezvous")),
    };
    let reply = if options.flags & UCP_AM_SEND_FLAG_REPLY != 0 { label::REPLY } else { 0 };
    let mut label = Label { id, flags: flags | reply, ordinal: endpoint.partner.get() };
    if header.len() > ENGINE_HEADER - label::LEN {
        send_ahead(endpoint, &mut label, std::mem::take(&mut header))?;
    }
    let mut room = [MaybeUninit::uninit(); ENGINE_HEADER];
    room[..label::LEN].write_copy_of_slice(&label.to_bytes());
    if !header.is_empty() {
        room[label::LEN..][..header.len()].write_copy_of_slice(header);
    }
    // SAFETY: those bytes have just been written. The caller lends the buffer until the request completes.
    unsafe {
        let header = room[..label::LEN + header.len()].assume_init_ref();
        let effect = if mode == SendMode::Buffered { Effect::Eager } else { Effect::Message };
        endpoint.start_send(options, effect, Buffer::new(buffer, options)?, |data, token| {
            endpoint.engine.post_send_active(label::CHANNEL, header, data, mode, token)
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: Option<&Handle>,
    id: u16,
    callback: Option<ucp_am_callback_t>,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    guard(|| set_handler(worker, id, (callback.map(Callback::Plain), arg), flags))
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
        set_handler(worker, short_id(id)?, (callback.map(Callback::WithHeader), arg), flags)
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
        let options = Options { flags, ..Options::send(datatype, callback) };
        send(endpoint, id, &[], (buffer, count), &options)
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
    unsafe {
        guard_both(
            #[inline(always)]
            || {
                let bytes = options::plain((buffer, count), param).filter(|_| header_len == 0)?;
                let label = Label { id: id.try_into().ok()?, flags: 0, ordinal: 0 };
                endpoint?.send_labelled_at_once(label, &*bytes)
            },
            move || {
                let header = &*datatype::run(header, header_len)?;
                let options = Options::read(param, Direction::Send)?;
                send(endpoint, short_id(id)?, header, (buffer, count), &options)
            },
        )
    }
}
