//! Aliases, callbacks and structs.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::sockaddr_storage;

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
    type ucp_stream_recv_callback_t = unsafe extern "C" fn(*mut c_void, ucs_status_t, usize);
    type ucp_stream_recv_nbx_callback_t =
        unsafe extern "C" fn(*mut c_void, ucs_status_t, usize, *mut c_void);
    type ucp_err_handler_cb_t = unsafe extern "C" fn(*mut c_void, *mut c_void, ucs_status_t);
    type ucp_listener_conn_callback_t = unsafe extern "C" fn(*mut c_void, *mut c_void);

    struct ucp_lib_attr_t {
        field_mask: u64,
        max_thread_level: ucs_thread_mode_t,
    }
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
        cb: Option<ucp_err_handler_cb_t>,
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
    struct ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    struct ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: c_uint,
        entry_size: usize,
    }
    struct ucp_ep_attr_t {
        field_mask: u64,
        name: [c_char; 32],
        local_sockaddr: sockaddr_storage,
        remote_sockaddr: sockaddr_storage,
        transports: ucp_transports_t,
        user_data: *mut c_void,
    }
    struct ucp_ep_evaluate_perf_param_t {
        field_mask: u64,
        message_size: usize,
    }
    struct ucp_ep_evaluate_perf_attr_t {
        field_mask: u64,
        estimated_time: f64,
    }
    struct ucp_listener_conn_handler_t {
        cb: Option<ucp_listener_conn_callback_t>,
        arg: *mut c_void,
    }
    struct ucp_listener_accept_handler_t {
        cb: Option<ucp_listener_conn_callback_t>,
        arg: *mut c_void,
    }
    struct ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t,
        accept_handler: ucp_listener_accept_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    struct ucp_listener_attr_t {
        field_mask: u64,
        sockaddr: sockaddr_storage,
    }
    struct ucp_conn_request_attr_t {
        field_mask: u64,
        client_address: sockaddr_storage,
        client_id: u64,
    }
    struct ucp_stream_poll_ep_t {
        ep: *mut c_void,
        user_data: *mut c_void,
        flags: c_uint,
        reserved: [u8; 16],
    }
    struct ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: ucs_memory_type_t,
        exported_memh_buffer: *const c_void,
    }
    struct ucp_mem_attr_t {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        mem_type: ucs_memory_type_t,
    }
    struct ucp_mem_advise_params_t {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        advice: c_uint,
    }
    struct ucp_memh_pack_params_t {
        field_mask: u64,
        flags: u64,
    }
    struct ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char,
        debug_string_size: usize,
        status: ucs_status_t,
        mem_type: ucs_memory_type_t,
    }
    struct ucp_datatype_attr_t {
        field_mask: u64,
        packed_size: usize,
        buffer: *const c_void,
        count: usize,
    }
}

/// The unnamed union in `ucp_request_param_t`. The operation decides which member holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub union RequestCallback {
    pub send: Option<ucp_send_nbx_callback_t>,
    pub recv: Option<ucp_tag_recv_nbx_callback_t>,
    /// That for the data of an active message has the same type.
    pub recv_stream: Option<ucp_stream_recv_nbx_callback_t>,
}
