//! Text on its way from C and back.

use std::ffi::{CStr, c_char};

use crate::boundary::not_null;
use crate::status::Outcome;

/// The name of a context, a worker or an endpoint, as a query gives it.
pub type Name = [c_char; 32];

/// Copies as much as fits before a terminator, which is written if there is any room.
pub fn fill(room: &mut [c_char], text: &[u8]) {
    let len = text.len().min(room.len().saturating_sub(1));
    let bytes = text[..len].iter().chain([&0]);
    room.iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte as c_char);
}

/// The name that the client has given, or else `default`.
///
/// # Safety
/// A pointer is null or points to a C string.
pub unsafe fn name(given: Option<*const c_char>, default: &CStr) -> Name {
    let mut name = [0; _];
    // SAFETY: passed on to the caller.
    let given = given.filter(|it| !it.is_null()).map(|it| unsafe { CStr::from_ptr(it) });
    fill(&mut name, given.unwrap_or(default).to_bytes());
    name
}

/// Writes `text` with a `#` before each line, as UCP's descriptions have it.
///
/// # Safety
/// The stream is null or open.
pub unsafe fn describe(stream: *mut libc::FILE, text: &str) -> Outcome<()> {
    not_null(stream, "stream")?;
    let text: String = text.lines().map(|line| format!("# {line}\n")).collect();
    // SAFETY: passed on to the caller.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
    Ok(())
}
