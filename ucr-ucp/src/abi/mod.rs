//! UCX 1.22's types and constants, under their C names.
//!
//! A struct with a field mask may be shorter in the caller, so it is reached only through a raw
//! pointer, one field at a time.

#![allow(non_camel_case_types)]

#[cfg(test)]
pub mod tests;

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Reads a field of the struct at a pointer, if the mask has its bit.
macro_rules! field {
    ($pointer:expr, $bit:expr, $name:ident) => {
        if (*$pointer).field_mask & $bit != 0 { Some((*$pointer).$name) } else { None }
    };
}

/// Declares constants, and lists them for the comparison with UCX's headers.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

/// Declares types, and lists C expressions for their layout with the values that they have here.
macro_rules! types {
    (
        $(type $alias:ident = $scalar:ty;)*
        $(struct $name:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(pub type $alias = $scalar;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        const LAYOUTS: &[(&str, usize)] = &[
            $((concat!("sizeof(", stringify!($alias), ")"), size_of::<$alias>()),)*
            $(
                (concat!("sizeof(", stringify!($name), ")"), size_of::<$name>()),
                (concat!("_Alignof(", stringify!($name), ")"), align_of::<$name>()),
                $(
                    (
                        concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                        std::mem::offset_of!($name, $field),
                    ),
                    (
                        concat!("sizeof(((", stringify!($name), " *)0)->", stringify!($field), ")"),
                        size_of::<$type>(),
                    ),
                )*
            )*
        ];
    };
}

constants! {
    c_uint {
        UCP_API_MAJOR = 1,
        UCP_API_MINOR = 22,
    }
    ucs_status_t {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_TIMED_OUT = -20,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
    }
    ucs_thread_mode_t {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_SERIALIZED = 1,
        UCS_THREAD_MODE_MULTI = 2,
    }
    ucs_memory_type_t {
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
    }
    ucp_err_handling_mode_t {
        UCP_ERR_HANDLING_MODE_NONE = 0,
    }
    ucp_datatype_t {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AM = 1 << 6,

        UCP_PARAM_FIELD_FEATURES = 1 << 0,
        UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,

        UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
        UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,

        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,

        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,

        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,

        UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
        UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
        UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
    }
    u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,

        UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,

        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
    }
    c_int {
        UCM_EVENT_VM_UNMAPPED = 1 << 17,
    }
}

types! {
    type ucs_status_t = i8;
    type ucs_status_ptr_t = *mut c_void;
    type ucs_thread_mode_t = c_uint;
    type ucs_memory_type_t = c_uint;
    type ucp_err_handling_mode_t = c_uint;
    type ucp_tag_t = u64;
    type ucp_datatype_t = u64;
    type ucp_request_init_callback_t = unsafe extern "C" fn(*mut c_void);
    type ucp_request_cleanup_callback_t = unsafe extern "C" fn(*mut c_void);
    type ucp_send_callback_t = unsafe extern "C" fn(*mut c_void, ucs_status_t);
    type ucp_send_nbx_callback_t = unsafe extern "C" fn(*mut c_void, ucs_status_t, *mut c_void);
    type ucp_tag_recv_callback_t =
        unsafe extern "C" fn(*mut c_void, ucs_status_t, *mut ucp_tag_recv_info_t);
    type ucp_tag_recv_nbx_callback_t =
        unsafe extern "C" fn(*mut c_void, ucs_status_t, *const ucp_tag_recv_info_t, *mut c_void);
    type ucp_am_callback_t =
        unsafe extern "C" fn(*mut c_void, *mut c_void, usize, *mut c_void, c_uint) -> ucs_status_t;
    type ucp_am_recv_callback_t = unsafe extern "C" fn(
        *mut c_void, *const c_void, usize, *mut c_void, usize, *const ucp_am_recv_param_t,
    ) -> ucs_status_t;

    struct ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Option<ucp_request_init_callback_t>,
        request_cleanup: Option<ucp_request_cleanup_callback_t>,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
        node_local_id: usize,
    }
    struct ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: ucs_thread_mode_t,
        memory_types: u64,
        name: [c_char; 32],
        device_counter_size: usize,
    }
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    struct ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        address_flags: u32,
        address: *mut u8,
        address_length: usize,
        max_am_header: usize,
        name: [c_char; 32],
        max_debug_string: usize,
    }
    struct ucp_err_handler_t {
        cb: *const c_void,
        arg: *mut c_void,
    }
    struct ucs_sock_addr_t {
        addr: *const c_void,
        addrlen: u32,
    }
    struct ucp_ep_params_t {
        field_mask: u64,
        address: *const u8,
        err_mode: ucp_err_handling_mode_t,
        err_handler: ucp_err_handler_t,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: *mut c_void,
        name: *const c_char,
        local_sockaddr: ucs_sock_addr_t,
    }
    struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: RequestCallback,
        datatype: ucp_datatype_t,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: ucs_memory_type_t,
        recv_info: *mut c_void,
        memh: *mut c_void,
        remote_datatype: ucp_datatype_t,
        remote: *const c_void,
        remote_count: usize,
    }
    struct ucp_tag_recv_info_t {
        sender_tag: ucp_tag_t,
        length: usize,
    }
    struct ucp_dt_iov_t {
        buffer: *mut c_void,
        length: usize,
    }
    struct ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void>,
        start_unpack: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void>,
        packed_size: Option<unsafe extern "C" fn(*mut c_void) -> usize>,
        pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize>,
        unpack:
            Option<unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> ucs_status_t>,
        finish: Option<unsafe extern "C" fn(*mut c_void)>,
    }
    struct ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void,
    }
    struct ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: *mut c_void,
    }
}

/// The unnamed union in `ucp_request_param_t`. The operation decides which member holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub union RequestCallback {
    pub send: Option<ucp_send_nbx_callback_t>,
    pub recv: Option<ucp_tag_recv_nbx_callback_t>,
}
