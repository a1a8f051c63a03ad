//! `libuct`, for Open MPI's `btl uct` and `ucx_perftest`. It has no components, so nothing opens.

use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;

use crate::abi::*;
use crate::boundary::{given, guard};

#[unsafe(no_mangle)]
extern "C" fn uct_query_components(
    components: Option<&mut MaybeUninit<*mut c_void>>,
    count: Option<&mut MaybeUninit<c_uint>>,
) -> ucs_status_t {
    guard(|| {
        given(components, "components_p")?.write(std::ptr::null_mut());
        given(count, "num_components_p")?.write(0);
        Ok(UCS_OK)
    })
}

/// The empty list owns nothing.
#[unsafe(no_mangle)]
extern "C" fn uct_release_component_list(_components: *mut c_void) {}

unsupported! {
    ucs_status_t:
        ucs_async_context_create ucs_async_context_init ucs_empty_function_do_assert
        uct_component_query uct_ep_connect_to_ep uct_ep_create uct_ep_get_address
        uct_iface_get_address uct_iface_get_device_address uct_iface_mem_alloc uct_iface_open
        uct_iface_query uct_iface_set_am_handler uct_md_config_read uct_md_iface_config_read
        uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack uct_md_mkey_pack_v2 uct_md_open
        uct_md_query uct_md_query_tl_resources uct_rkey_release uct_rkey_unpack uct_worker_create;
    c_uint:
        uct_iface_is_reachable;
    ():
        ucs_async_context_cleanup ucs_async_context_destroy uct_config_release uct_ep_destroy
        uct_iface_close uct_iface_mem_free uct_md_close uct_release_tl_resource_list
        uct_worker_destroy;
}
