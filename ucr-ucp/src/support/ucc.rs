//! `libucc`, the library of collectives that Open MPI links but uses only when asked to.
//!
//! The real one is built on the internals of UCX, and does not load without them. This one declines
//! to start, so that its client uses other collectives.

use std::ffi::{c_char, c_int, c_uint};
use std::mem::MaybeUninit;

const UCC_ERR_NOT_SUPPORTED: c_int = -1;

/// Exports functions that read no argument, and so need not declare any. Those that return nothing
/// take an object, of which none can exist, and their callers ignore the status.
macro_rules! declining {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            tracing::info!("ucr does not support UCC, of which {} was called", stringify!($name));
            UCC_ERR_NOT_SUPPORTED
        }
    )*};
}

declining! {
    ucc_collective_finalize ucc_collective_init ucc_collective_init_and_post ucc_collective_post
    ucc_collective_triggered_post ucc_context_config_modify ucc_context_config_print
    ucc_context_config_read ucc_context_config_release ucc_context_create ucc_context_destroy
    ucc_context_get_attr ucc_context_progress ucc_dt_create_generic ucc_dt_destroy ucc_ee_ack_event
    ucc_ee_create ucc_ee_destroy ucc_ee_get_event ucc_ee_set_event ucc_ee_wait ucc_finalize
    ucc_init_version ucc_lib_config_modify ucc_lib_config_print ucc_lib_config_read
    ucc_lib_config_release ucc_lib_get_attr ucc_mem_map ucc_mem_unmap ucc_team_create_from_parent
    ucc_team_create_post ucc_team_create_test ucc_team_destroy ucc_team_get_attr
}

type Number<'a> = Option<&'a mut MaybeUninit<c_uint>>;

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version(major: Number, minor: Number, release: Number) {
    for place in [major, minor, release].into_iter().flatten() {
        place.write(0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> *const c_char {
    c"0.0.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: c_int) -> *const c_char {
    if status == 0 { c"Success" } else { c"ucr does not support UCC" }.as_ptr()
}
