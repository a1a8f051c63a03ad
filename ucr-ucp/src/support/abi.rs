//! The types and constants of `libucs`, under their C names. `tests/drop_in/libucs.c` uses them
//! through UCX's headers.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_uint, c_void};

pub const UCS_LOG_LEVEL_WARN: c_uint = 2;
pub const UCS_MEMORY_TYPE_LAST: usize = 10;

/// The size of `ucs_global_opts_t` in any version that a wheel may bundle, with room to spare.
pub const GLOBAL_OPTS_BYTES: usize = 4096;

#[repr(C)]
pub struct ucs_string_set_t {
    n_buckets: u32,
    pub size: u32,
    n_occupied: u32,
    upper_bound: u32,
    flags: *mut u32,
    keys: *mut *mut c_char,
    pub vals: *mut c_void,
}

#[repr(C)]
pub struct ucs_string_buffer_t {
    pub buffer: *mut u8,
    pub length: usize,
    /// Two bit fields, of which the flag is the top bit.
    pub capacity_and_is_fixed: usize,
}
