//! A string that grows, or that is cut off at the end of the caller's array.

use super::abi::ucs_string_buffer_t;
use super::text::copy_terminated;
use super::variadic::Arguments;

const IS_FIXED: usize = 1 << (usize::BITS - 1);

impl ucs_string_buffer_t {
    fn is_fixed(&self) -> bool {
        self.capacity_and_is_fixed & IS_FIXED != 0
    }

    fn capacity(&self) -> usize {
        self.capacity_and_is_fixed & !IS_FIXED
    }

    /// Appends what fits. Returns whether that was all.
    ///
    /// # Safety
    ///
    /// The buffer has its capacity, and comes from `malloc` unless it is fixed.
    pub unsafe fn append(&mut self, text: &[u8]) -> bool {
        let needed = self.length + text.len() + 1;
        if needed > self.capacity() && !self.is_fixed() {
            let capacity = needed.next_power_of_two();
            // SAFETY: the buffer is null or comes from `malloc`.
            let grown = unsafe { libc::realloc(self.buffer.cast(), capacity) };
            if !grown.is_null() {
                (self.buffer, self.capacity_and_is_fixed) = (grown.cast(), capacity);
            }
        }
        let room = self.capacity().saturating_sub(self.length);
        // SAFETY: the buffer has `room` bytes after its text.
        let copied = unsafe { copy_terminated(text, self.buffer.wrapping_add(self.length), room) };
        self.length += copied;
        copied == text.len()
    }
}

variadic!(ucs_string_buffer_appendf => append_formatted);

unsafe extern "C" fn append_formatted(arguments: &mut Arguments) {
    // SAFETY: the arguments are an initialized buffer and those of `printf`.
    unsafe {
        let string: *mut ucs_string_buffer_t = arguments.next();
        let text = arguments.formatted();
        if let Some(string) = string.as_mut() {
            string.append(&text);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_string_buffer_cstr(string: Option<&ucs_string_buffer_t>) -> *const u8 {
    string.filter(|string| string.length > 0).map_or(c"".as_ptr().cast(), |string| string.buffer)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_buffer_cleanup(string: Option<&mut ucs_string_buffer_t>) {
    if let Some(string) = string.filter(|string| !string.is_fixed()) {
        // SAFETY: a buffer that is not fixed is null or comes from `malloc`.
        unsafe { libc::free(string.buffer.cast()) };
        (string.buffer, string.length, string.capacity_and_is_fixed) = (std::ptr::null_mut(), 0, 0);
    }
}
