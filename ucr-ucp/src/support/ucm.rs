//! `libucm`, which tells caches of registered memory what has been unmapped.
//!
//! ucr keeps no such cache and lets nobody add a handler, so an unmapping has nobody to reach.

use std::ffi::{c_int, c_void};

use crate::abi::*;

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(_events: c_int) {}

#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(_address: *mut c_void, _len: usize) {}

/// Open MPI asks this to learn whether unmapping can corrupt later messages, which it cannot.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(events: c_int) -> ucs_status_t {
    if events & !UCM_EVENT_VM_UNMAPPED == 0 { UCS_OK } else { UCS_ERR_UNSUPPORTED }
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(events: c_int) -> ucs_status_t {
    ucm_test_events(events)
}
