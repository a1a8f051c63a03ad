//! What a caller asks of one nonblocking operation, whichever generation of the API it uses.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use crate::abi::*;
use crate::boundary::not_null;
use crate::datatype;
use crate::status::{Failure, Outcome};

#[derive(Clone, Copy)]
pub enum Callback {
    Send(ucp_send_callback_t),
    SendNbx(ucp_send_nbx_callback_t, *mut c_void),
    Recv(ucp_tag_recv_callback_t),
    RecvNbx(ucp_tag_recv_nbx_callback_t, *mut c_void),
    Read(ucp_stream_recv_callback_t),
    ReadNbx(ucp_stream_recv_nbx_callback_t, *mut c_void),
}

impl Callback {
    /// # Safety
    /// The client gave this callback for `request`.
    #[inline(always)]
    pub unsafe fn call(
        self,
        request: *mut c_void,
        status: ucs_status_t,
        mut info: ucp_tag_recv_info_t,
    ) {
        // SAFETY: each gets the arguments that UCP promises it.
        unsafe {
            match self {
                Self::Send(callback) => callback(request, status),
                Self::SendNbx(callback, data) => callback(request, status, data),
                Self::Recv(callback) => callback(request, status, &raw mut info),
                Self::RecvNbx(callback, data) => callback(request, status, &raw const info, data),
                Self::Read(callback) => callback(request, status, info.length),
                Self::ReadNbx(callback, data) => callback(request, status, info.length, data),
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Also any other operation that ends with only a status.
    Send,
    /// The receive of a tagged message.
    Recv,
    /// A receive that ends with only a length: from a stream, or of an active message's data.
    Read,
}

/// Only the unsafe constructors put pointers here, so their users can rely on the contract.
pub struct Options {
    pub direction: Direction,
    pub datatype: ucp_datatype_t,
    pub callback: Option<Callback>,
    /// The operation's own flags.
    pub flags: u32,
    /// The end of the caller's storage for the request.
    pub storage: Option<NonNull<c_void>>,
    /// Where a receive that completes at once describes its message, or a read gives its length.
    pub info: Option<NonNull<c_void>>,
    /// The caller wants a request and its callback even if the operation is done at once.
    pub always_request: bool,
    /// That callback may run within the call.
    pub may_call_back: bool,
    /// The caller blocks until the operation ends.
    pub blocking: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            direction: Direction::Send,
            datatype: datatype::BYTES,
            callback: None,
            flags: 0,
            storage: None,
            info: None,
            always_request: false,
            may_call_back: false,
            blocking: false,
        }
    }
}

#[inline(always)]
pub fn check_memory_type(memory_type: ucs_memory_type_t) -> Outcome<()> {
    match memory_type {
        UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN => Ok(()),
        _ => Err(Failure::unsupported("memory other than the host's")),
    }
}

/// The memory of a call, if that is adjacent bytes and the call has none of the `special` bits and
/// nothing that [`Options::read`] has to check.
///
/// # Safety
/// `param` is null or keeps the contract.
#[inline(always)]
unsafe fn simple(
    (start, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
    special: u32,
) -> Option<*mut [u8]> {
    const CHECKED: u32 = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    // SAFETY: passed on to the caller.
    unsafe {
        let mask = (!param.is_null()).then(|| (*param).op_attr_mask)?;
        let len = match mask & UCP_OP_ATTR_FIELD_DATATYPE {
            0 => count,
            _ => count.checked_mul(datatype::element_size((*param).datatype)?)?,
        };
        (mask & (CHECKED | special) == 0 && !start.is_null())
            .then(|| ptr::slice_from_raw_parts_mut(start.cast_mut().cast(), len))
    }
}

/// The memory of a call that can do with [`Options::of`].
///
/// # Safety
/// As for [`simple`].
#[inline(always)]
pub unsafe fn adjacent(
    buffer: (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> Option<*mut [u8]> {
    // SAFETY: passed on to the caller.
    unsafe { simple(buffer, param, 0) }
}

/// The memory of a call that needs no more of its parameters if it ends at once.
///
/// # Safety
/// As for [`simple`].
#[inline(always)]
pub unsafe fn plain(
    buffer: (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> Option<*mut [u8]> {
    // SAFETY: passed on to the caller.
    unsafe { simple(buffer, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_FLAGS) }
}

impl Options {
    /// Fails if the operation has been given a flag that is not among the `known`.
    #[inline(always)]
    pub fn check_flags(&self, known: u32) -> Outcome<()> {
        match self.flags & !known {
            0 => Ok(()),
            flags => Err(Failure::unsupported(format_args!("the flags {flags:#x} of this call"))),
        }
    }

    /// A client that posts its next receive from a callback must not get that before an earlier one.
    #[inline(always)]
    pub fn must_keep_order(&self) -> bool {
        self.direction != Direction::Send && self.callback.is_some()
    }

    /// For a receive of the tags that agree in the bits of `mask`.
    ///
    /// If its message is here, UCX runs the callback within the call. That spares MPICH a yield of
    /// the CPU, but hangs it if the receive is from any source. So only one without wildcards
    /// follows UCX, and MPICH's two bits for errors do not count as such.
    #[inline(always)]
    pub fn matching(self, mask: ucp_tag_t) -> Self {
        Self { may_call_back: mask.count_zeros() <= 2, ..self }
    }

    /// For a send whose name ends in `_nb`.
    ///
    /// # Safety
    /// The arguments keep the contract.
    pub unsafe fn send(datatype: ucp_datatype_t, callback: Option<ucp_send_callback_t>) -> Self {
        Self { datatype, callback: callback.map(Callback::Send), ..Self::default() }
    }

    /// For a receive whose name ends in `_nb`, which always returns a request.
    ///
    /// # Safety
    /// The arguments keep the contract.
    pub unsafe fn recv(
        datatype: ucp_datatype_t,
        callback: Option<ucp_tag_recv_callback_t>,
    ) -> Self {
        let (direction, callback) = (Direction::Recv, callback.map(Callback::Recv));
        Self { direction, datatype, callback, always_request: true, ..Self::default() }
    }

    /// For an operation whose name ends in `_nbx`.
    ///
    /// # Safety
    /// `param` is null or keeps the contract.
    #[inline(always)]
    pub unsafe fn read(param: *const ucp_request_param_t, direction: Direction) -> Outcome<Self> {
        not_null(param, "param")?;
        // SAFETY: the struct has the fields of its mask.
        unsafe {
            let has = |bit| (*param).op_attr_mask & bit != 0;
            if has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
                return Err(Failure::unsupported("UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL"));
            }
            if has(UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
                check_memory_type((*param).memory_type)?;
            }
            Ok(Self::of(param, direction))
        }
    }

    /// The same without the checks.
    ///
    /// # Safety
    /// `param` keeps the contract.
    #[inline(always)]
    pub unsafe fn of(param: *const ucp_request_param_t, direction: Direction) -> Self {
        let mut options = Self { direction, ..Self::default() };
        // SAFETY: the struct has the fields of its mask, and the callback is that of the direction.
        unsafe {
            let mask = (*param).op_attr_mask;
            let has = |bit| mask & bit != 0;
            if has(UCP_OP_ATTR_FIELD_CALLBACK) {
                let data = if has(UCP_OP_ATTR_FIELD_USER_DATA) {
                    (*param).user_data
                } else {
                    ptr::null_mut()
                };
                options.callback = match direction {
                    Direction::Send => (*param).cb.send.map(|cb| Callback::SendNbx(cb, data)),
                    Direction::Recv => (*param).cb.recv.map(|cb| Callback::RecvNbx(cb, data)),
                    Direction::Read => {
                        (*param).cb.recv_stream.map(|cb| Callback::ReadNbx(cb, data))
                    }
                };
            }
            if has(UCP_OP_ATTR_FIELD_DATATYPE) {
                options.datatype = (*param).datatype;
            }
            if has(UCP_OP_ATTR_FIELD_FLAGS) {
                options.flags = (*param).flags;
            }
            if has(UCP_OP_ATTR_FIELD_REQUEST) {
                options.storage = NonNull::new((*param).request);
            }
            if has(UCP_OP_ATTR_FIELD_RECV_INFO) && direction != Direction::Send {
                options.info = NonNull::new((*param).recv_info);
            }
            options.always_request = has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            options.blocking = has(UCP_OP_ATTR_FLAG_FAST_CMPL);
        }
        options
    }
}
