//! The part of libibverbs' ABI that ucr uses, under libibverbs' own names.
//!
//! With the `rdma-sys` feature the sizes, offsets and constants are asserted against that crate.
//! Structures that only the library allocates stop after the last field that is read here.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// Declares C structures. Fields after `;` stand for ones that ucr does not name. `==` marks a
/// structure of fixed size, `<=` a prefix, and `>=` one with room for newer libraries' fields.
macro_rules! structures {
    ($($name:ident $size:tt { $($field:ident: $type:ty),* $(; $($rest:ident: $filler:ty),*)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type,)* $($(pub $rest: $filler,)*)? }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are integers, raw pointers and optional functions.
                unsafe { std::mem::zeroed() }
            }
        }

        #[cfg(feature = "rdma-sys")]
        const _: () = {
            use std::mem::offset_of;
            assert!(size_of::<$name>() $size size_of::<rdma_sys::$name>());
            $(assert!(offset_of!($name, $field) == offset_of!(rdma_sys::$name, $field));)*
        };
    )*};
}

/// Declares constants, grouped by the C enumeration that holds them.
macro_rules! constants {
    ($($($enumeration:ident)? $(.$inner:tt)? { $name:ident = $value:expr })*) => {$(
        pub const $name: u32 = $value;
        #[cfg(feature = "rdma-sys")]
        const _: () = assert!($name as i64 == rdma_sys::$($enumeration::)?$name$(.$inner)? as i64);
    )*};
}

pub type ibv_pd = c_void;
pub type ibv_ah = c_void;
pub type ibv_gid = [u64; 2];
type Unused = usize;
pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub type PostRecv<Queue> =
    unsafe extern "C" fn(*mut Queue, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;

/// The provider's fast path, which C programs reach through inline functions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_context_ops {
    _before_poll: [Unused; 11],
    pub poll_cq: Option<PollCq>,
    pub req_notify_cq: Option<NotifyCq>,
    _before_srq: [Unused; 7],
    pub post_srq_recv: Option<PostRecv<ibv_srq>>,
    _before_send: [Unused; 4],
    pub post_send: Option<PostSend>,
    pub post_recv: Option<PostRecv<ibv_qp>>,
    _after: [Unused; 5],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union wr_t {
    pub rdma: rdma_t,
    pub ud: ud_t,
    _atomic: [u64; 4],
}

structures! {
    ibv_device <= {
        _ops: [Unused; 2], node_type: u32, transport_type: u32, name: [c_char; 64],
        dev_name: [c_char; 64], dev_path: [c_char; 256], ibdev_path: [c_char; 256]
    }
    ibv_context <= {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int
    }
    ibv_device_attr == {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        max_ee: u32, max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32,
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32,
        max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8
    }
    ibv_port_attr >= {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8;
        _newer: [u32; 20]
    }
    ibv_async_event == { element: *mut c_void, event_type: u32 }
    ibv_comp_channel == { context: *mut ibv_context, fd: c_int, refcnt: c_int }
    ibv_cq <= {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void,
        handle: u32, cqe: u32
    }
    ibv_wc == {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32; _rest: [u32; 6]
    }
    ibv_mr == {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32,
        lkey: u32, rkey: u32
    }
    ibv_global_route == {
        dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8
    }
    ibv_ah_attr == {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8
    }
    ibv_srq <= { context: *mut ibv_context }
    ibv_srq_attr == { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr == { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_qp <= {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: *mut ibv_srq, handle: u32, qp_num: u32
    }
    ibv_qp_cap == {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32
    }
    ibv_qp_init_attr == {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int
    }
    ibv_qp_attr == {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32
    }
    ibv_sge == { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr == { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    rdma_t == { remote_addr: u64, rkey: u32 }
    ud_t == { ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 }
    ibv_send_wr == {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32; _immediate: u32, wr: wr_t, _rest: [u64; 7]
    }
}

#[cfg(feature = "rdma-sys")]
const _: () = {
    use std::mem::offset_of;
    macro_rules! same_offsets {
        ($name:ident: $($field:ident),*) => {
            $(assert!(offset_of!($name, $field) == offset_of!(rdma_sys::$name, $field));)*
        };
    }
    same_offsets!(ibv_context_ops: poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv);
    same_offsets!(ibv_send_wr: wr);
};

/// The first of the optional flags, which a kernel that lacks them ignores.
pub const IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

// rdma-sys leaves out the anonymous enumerations that hold these three.
pub const IBV_LINK_LAYER_INFINIBAND: u8 = 1;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;

constants! {
    { IBV_FORK_DISABLED = 0 }
    { IBV_FORK_ENABLED = 1 }
    { IBV_FORK_UNNEEDED = 2 }
    ibv_mtu { IBV_MTU_256 = 1 }
    ibv_transport_type { IBV_TRANSPORT_IWARP = 1 }
    ibv_port_state { IBV_PORT_ACTIVE = 4 }
    ibv_atomic_cap { IBV_ATOMIC_HCA = 1 }
    ibv_atomic_cap { IBV_ATOMIC_GLOB = 2 }
    ibv_access_flags.0 { IBV_ACCESS_LOCAL_WRITE = 1 }
    ibv_access_flags.0 { IBV_ACCESS_REMOTE_WRITE = 2 }
    ibv_access_flags.0 { IBV_ACCESS_REMOTE_READ = 4 }
    ibv_qp_type { IBV_QPT_RC = 2 }
    ibv_qp_type { IBV_QPT_UD = 4 }
    ibv_qp_state { IBV_QPS_INIT = 1 }
    ibv_qp_state { IBV_QPS_RTR = 2 }
    ibv_qp_state { IBV_QPS_RTS = 3 }
    ibv_qp_state { IBV_QPS_ERR = 6 }
    ibv_qp_attr_mask.0 { IBV_QP_STATE = 1 }
    ibv_qp_attr_mask.0 { IBV_QP_ACCESS_FLAGS = 1 << 3 }
    ibv_qp_attr_mask.0 { IBV_QP_PKEY_INDEX = 1 << 4 }
    ibv_qp_attr_mask.0 { IBV_QP_PORT = 1 << 5 }
    ibv_qp_attr_mask.0 { IBV_QP_QKEY = 1 << 6 }
    ibv_qp_attr_mask.0 { IBV_QP_AV = 1 << 7 }
    ibv_qp_attr_mask.0 { IBV_QP_PATH_MTU = 1 << 8 }
    ibv_qp_attr_mask.0 { IBV_QP_TIMEOUT = 1 << 9 }
    ibv_qp_attr_mask.0 { IBV_QP_RETRY_CNT = 1 << 10 }
    ibv_qp_attr_mask.0 { IBV_QP_RNR_RETRY = 1 << 11 }
    ibv_qp_attr_mask.0 { IBV_QP_RQ_PSN = 1 << 12 }
    ibv_qp_attr_mask.0 { IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13 }
    ibv_qp_attr_mask.0 { IBV_QP_MIN_RNR_TIMER = 1 << 15 }
    ibv_qp_attr_mask.0 { IBV_QP_SQ_PSN = 1 << 16 }
    ibv_qp_attr_mask.0 { IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17 }
    ibv_qp_attr_mask.0 { IBV_QP_DEST_QPN = 1 << 20 }
    ibv_wr_opcode { IBV_WR_RDMA_WRITE = 0 }
    ibv_wr_opcode { IBV_WR_SEND = 2 }
    ibv_wr_opcode { IBV_WR_RDMA_READ = 4 }
    ibv_send_flags.0 { IBV_SEND_SIGNALED = 2 }
    ibv_send_flags.0 { IBV_SEND_INLINE = 8 }
    ibv_wc_status { IBV_WC_SUCCESS = 0 }
    ibv_wc_status { IBV_WC_LOC_LEN_ERR = 1 }
    ibv_wc_status { IBV_WC_REM_ACCESS_ERR = 10 }
    ibv_event_type { IBV_EVENT_CQ_ERR = 0 }
    ibv_event_type { IBV_EVENT_QP_FATAL = 1 }
    ibv_event_type { IBV_EVENT_QP_REQ_ERR = 2 }
    ibv_event_type { IBV_EVENT_QP_ACCESS_ERR = 3 }
    ibv_event_type { IBV_EVENT_DEVICE_FATAL = 8 }
    ibv_event_type { IBV_EVENT_PORT_ERR = 10 }
    ibv_event_type { IBV_EVENT_LID_CHANGE = 11 }
    ibv_event_type { IBV_EVENT_PKEY_CHANGE = 12 }
    ibv_event_type { IBV_EVENT_SRQ_ERR = 14 }
    ibv_event_type { IBV_EVENT_GID_CHANGE = 18 }
}
