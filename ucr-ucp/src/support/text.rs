//! C strings: reading them, and filling buffers of a fixed size.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use super::variadic::Arguments;

/// # Safety
///
/// `text` is a C string or null, which reads as empty.
pub unsafe fn lossy<'a>(text: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller vouches for the string.
    if text.is_null() { "".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy() }
}

/// Copies as much as fits beside a terminator, and returns how much that was.
///
/// # Safety
///
/// `buffer` is null or has `size` bytes, none of which are part of `text`.
pub unsafe fn copy_terminated(text: &[u8], buffer: *mut u8, size: usize) -> usize {
    if buffer.is_null() || size == 0 {
        return 0;
    }
    let len = text.len().min(size - 1);
    // SAFETY: `len + 1` bytes fit.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), len);
        buffer.add(len).write(0);
    }
    len
}

/// The same, and zeroes the rest of the buffer.
unsafe fn copy_padded(text: &[u8], buffer: *mut u8, size: usize) {
    if !buffer.is_null() {
        // SAFETY: as for `copy_terminated`.
        unsafe {
            buffer.write_bytes(0, size);
            copy_terminated(text, buffer, size);
        }
    }
}

/// The bytes before the terminator, which need not come within `limit`.
unsafe fn at_most<'a>(text: *const c_char, limit: usize) -> &'a [u8] {
    if text.is_null() {
        return &[];
    }
    // SAFETY: the caller vouches for the string up to its terminator or the limit.
    unsafe { std::slice::from_raw_parts(text.cast(), libc::strnlen(text, limit)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_strncpy_safe(to: *mut u8, from: *const c_char, size: usize) -> *mut u8 {
    // SAFETY: by the contract, which is that of `strncpy`.
    unsafe { copy_terminated(at_most(from, size), to, size) };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_strncpy_zero(to: *mut u8, from: *const c_char, size: usize) {
    // SAFETY: by the contract, which is that of `strncpy`.
    unsafe { copy_padded(at_most(from, size), to, size) }
}

variadic!(ucs_snprintf_safe => print_terminated);
variadic!(ucs_snprintf_zero => print_padded);

unsafe extern "C" fn print_terminated(arguments: &mut Arguments) {
    // SAFETY: the arguments are those of `snprintf`.
    unsafe {
        let (buffer, size) = (arguments.next(), arguments.next());
        copy_terminated(&arguments.formatted(), buffer, size);
    }
}

unsafe extern "C" fn print_padded(arguments: &mut Arguments) {
    // SAFETY: the arguments are those of `snprintf`.
    unsafe {
        let (buffer, size) = (arguments.next(), arguments.next());
        copy_padded(&arguments.formatted(), buffer, size);
    }
}
