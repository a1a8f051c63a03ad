//! The messages that clients write to UCX's log.

use std::ffi::{c_char, c_uint};
use std::sync::atomic::{AtomicU32, Ordering};

use super::abi::{GLOBAL_OPTS_BYTES, UCS_LOG_LEVEL_WARN};
use super::text::lossy;
use super::variadic::Arguments;
use crate::boundary::guard;
use crate::config::log;

/// Clients read the log level from this. A bundled UCX fills in the rest for itself.
#[repr(C, align(64))]
struct GlobalOptions {
    log_level: AtomicU32,
    others: [AtomicU32; GLOBAL_OPTS_BYTES / 4 - 1],
}

#[unsafe(no_mangle)]
static ucs_global_opts: GlobalOptions = GlobalOptions {
    log_level: AtomicU32::new(UCS_LOG_LEVEL_WARN),
    others: [const { AtomicU32::new(0) }; _],
};

/// Tells clients up to which `ucs_log_level_t` to send their messages.
pub fn publish_log_level(level: c_uint) {
    // Relaxed is enough for a number that guards no other memory.
    ucs_global_opts.log_level.store(level, Ordering::Relaxed);
}

/// Takes the file, line and function that both kinds of message start with.
unsafe fn source(arguments: &mut Arguments) -> String {
    // SAFETY: the caller vouches that these are the next arguments.
    let (file, line, _function): (_, c_uint, *const c_char) =
        unsafe { (lossy(arguments.next()), arguments.next(), arguments.next()) };
    format!("{}:{line}", file.rsplit('/').next().unwrap_or_default())
}

variadic!(ucs_log_dispatch => dispatch);
variadic!(ucs_fatal_error_format => fail);

/// The caller has compared the level with its own limit, which for UCXX is not that of ucr.
unsafe extern "C" fn dispatch(arguments: &mut Arguments) {
    guard(|| {
        // SAFETY: the source is followed by a level, a component and the arguments of `printf`.
        let (source, level, _component, text): (_, c_uint, *const u8, _) = unsafe {
            (source(arguments), arguments.next(), arguments.next(), arguments.formatted())
        };
        log::write_for_client(level, &source, &String::from_utf8_lossy(&text));
        Ok(())
    });
}

/// A client's assertion has failed. Its compiler has been told that this call does not return.
unsafe extern "C" fn fail(arguments: &mut Arguments) {
    // SAFETY: the source is followed by the arguments of `printf`.
    let (source, text) = unsafe { (source(arguments), arguments.formatted()) };
    log::write_for_client(0, &source, &String::from_utf8_lossy(&text));
    std::process::abort()
}
