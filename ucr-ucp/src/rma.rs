//! Mapped memory, keys, put, get, atomics and their flushes, none of which is supported.
//!
//! Clients bind every symbol when they load, so each must exist.

use crate::abi::*;
use crate::boundary::guard;
use crate::status::Failure;

/// MPICH tries this for every window, and then uses active messages.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map() -> ucs_status_t {
    guard(|| Err(Failure::declined("ucp_mem_map")))
}

unsupported! {
    ucs_status_t:
        ucp_mem_query ucp_mem_unmap ucp_rkey_pack ucp_ep_rkey_unpack
        ucp_put ucp_put_nbi ucp_get_nbi ucp_atomic_post ucp_ep_flush ucp_worker_fence;
    ucs_status_ptr_t:
        ucp_put_nb ucp_get_nb ucp_atomic_fetch_nb ucp_ep_flush_nb ucp_worker_flush_nb;
    (): ucp_rkey_buffer_release ucp_rkey_destroy;
}
