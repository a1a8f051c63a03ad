//! Mapped memory, keys, put, get, atomics and their flushes. All but one flush are unsupported.
//!
//! Clients bind every symbol when they load, so each must exist.

use std::ffi::c_uint;

use crate::abi::*;
use crate::boundary::guard;
use crate::datatype;
use crate::options::Options;
use crate::status::Failure;
use crate::worker::{Handle, enter};

/// MPICH tries this for every window, and then uses active messages.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map() -> ucs_status_t {
    guard(|| Err(Failure::declined("ucp_mem_map")))
}

/// It covers one-sided operations, not messages. MPICH calls it in `MPI_Init`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush_nb(
    worker: Option<&Handle>,
    _reserved_flags: c_uint,
    callback: Option<ucp_send_callback_t>,
) -> ucs_status_ptr_t {
    guard(|| {
        let worker = enter(worker)?;
        // SAFETY: by the contract.
        let options = unsafe { Options::send(datatype::BYTES, callback) };
        worker
            .requests
            .start(None, &options, None, |token| Ok(worker.engine.iflush_windows().post(token)?))
    })
}

unsupported! {
    ucs_status_t:
        ucp_mem_query ucp_mem_unmap ucp_rkey_pack ucp_ep_rkey_unpack
        ucp_put ucp_put_nbi ucp_get_nbi ucp_atomic_post ucp_ep_flush ucp_worker_fence;
    ucs_status_ptr_t:
        ucp_put_nb ucp_get_nb ucp_atomic_fetch_nb ucp_ep_flush_nb;
    (): ucp_rkey_buffer_release ucp_rkey_destroy;
}
