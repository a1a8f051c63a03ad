//! Memory, processors and the other small things that `ucx_perftest` takes from `libucs`.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::hash::{BuildHasher, RandomState};

use libc::cpu_set_t;

use super::abi::UCS_MEMORY_TYPE_LAST;
use crate::abi::{UCS_OK, ucs_status_t};

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _purpose: *const c_char) -> *mut c_void {
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(memory: *mut c_void) {
    // SAFETY: by the contract, it is null or comes from `malloc`.
    unsafe { libc::free(memory) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_get_page_size() -> usize {
    rustix::param::page_size()
}

#[unsafe(no_mangle)]
extern "C" fn ucs_sys_get_num_cpus() -> c_long {
    // SAFETY: it only reads a number.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sys_getaffinity(cpus: *mut cpu_set_t) -> c_int {
    // SAFETY: by the contract, the set may be written.
    unsafe { libc::sched_getaffinity(0, size_of::<cpu_set_t>(), cpus) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sys_setaffinity(cpus: *const cpu_set_t) -> c_int {
    // SAFETY: by the contract, the set may be read.
    unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), cpus) }
}

/// A number that is unlikely to come up twice. It is no secret.
#[unsafe(no_mangle)]
extern "C" fn ucs_generate_uuid(seed: u64) -> u64 {
    RandomState::new().hash_one((seed, std::process::id()))
}

/// Loads the modules that are installed, which for ucr are none.
#[unsafe(no_mangle)]
extern "C" fn ucs_load_modules() {}

/// Null says that no statistics are kept.
#[unsafe(no_mangle)]
extern "C" fn ucs_stats_get_root() -> *mut c_void {
    std::ptr::null_mut()
}

/// Clients put this one and the next into tables of functions where nothing needs doing.
#[unsafe(no_mangle)]
extern "C" fn ucs_empty_function() {}

#[unsafe(no_mangle)]
extern "C" fn ucs_empty_function_return_success() -> ucs_status_t {
    UCS_OK
}

/// A table by `ucs_memory_type_t`, with an entry for an unknown type and a null at its end.
#[repr(transparent)]
struct ByMemoryType([*const c_char; UCS_MEMORY_TYPE_LAST + 2]);

// SAFETY: it points only to constants.
unsafe impl Sync for ByMemoryType {}

impl ByMemoryType {
    const fn new(texts: [&'static CStr; UCS_MEMORY_TYPE_LAST + 1]) -> Self {
        let (mut table, mut at) = ([std::ptr::null(); _], 0);
        while at < texts.len() {
            table[at] = texts[at].as_ptr();
            at += 1;
        }
        Self(table)
    }
}

#[unsafe(no_mangle)]
static ucs_memory_type_names: ByMemoryType = ByMemoryType::new([
    c"host",
    c"cuda",
    c"cuda-managed",
    c"rocm",
    c"rocm-managed",
    c"rdma",
    c"ze-host",
    c"ze-device",
    c"ze-managed",
    c"gaudi",
    c"unknown",
]);

#[unsafe(no_mangle)]
static ucs_memory_type_descs: ByMemoryType = ByMemoryType::new({
    let mut texts = [c"device memory, which ucr does not support"; _];
    texts[0] = c"host memory";
    texts
});
