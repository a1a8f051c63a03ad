//! C functions with a variable number of arguments, which stable Rust cannot define.
//!
//! A few instructions do what `va_start` does before the first argument. The body takes its named
//! arguments from that list, and hands the rest to the C library.

use std::ffi::{c_char, c_int};

/// A `va_list`, as the System V ABI lays it out.
#[cfg(target_arch = "x86_64")]
#[repr(C)]
pub struct Arguments {
    /// From `integers` to the next integer argument.
    integer_offset: i32,
    float_offset: i32,
    stack: *const u8,
    integers: *const u8,
}

/// A `va_list`, as AAPCS64 lays it out.
#[cfg(target_arch = "aarch64")]
#[repr(C)]
pub struct Arguments {
    stack: *const u8,
    integers: *const u8,
    floats: *const u8,
    /// From `integers` to the next integer argument.
    integer_offset: i32,
    float_offset: i32,
}

unsafe extern "C" {
    /// Both ABIs pass a `va_list` by its address.
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, rest: *mut Arguments) -> c_int;
}

impl Arguments {
    /// # Safety
    ///
    /// The next argument is a `T`, which is an integer or a pointer, and is among the first six.
    pub unsafe fn next<T>(&mut self) -> T {
        // SAFETY: the first six are in the saved registers, whose low bytes come first.
        let value =
            unsafe { self.integers.offset(self.integer_offset as isize).cast::<T>().read() };
        self.integer_offset += 8;
        value
    }

    /// What `printf` makes of the remaining arguments, or nothing if memory has run out.
    ///
    /// # Safety
    ///
    /// As for `next`, with a format or null. The arguments after it are those that it names.
    pub unsafe fn formatted(&mut self) -> Vec<u8> {
        let mut text = std::ptr::null_mut();
        // SAFETY: the caller vouches for the arguments. On success, `text` is an allocation of
        // `malloc` with `len` bytes.
        unsafe {
            let format: *const c_char = self.next();
            let len = if format.is_null() { -1 } else { vasprintf(&mut text, format, self) };
            let Ok(len) = usize::try_from(len) else { return Vec::new() };
            let bytes = std::slice::from_raw_parts(text.cast(), len).to_vec();
            libc::free(text.cast());
            bytes
        }
    }
}

/// Exports `$name`, which calls `$body`, an `unsafe extern "C" fn(&mut Arguments)`.
macro_rules! variadic {
    ($name:ident => $body:ident) => {
        const _: unsafe extern "C" fn(&mut $crate::support::variadic::Arguments) = $body;

        // SAFETY: the frame holds the list and a copy of every argument register, and keeps the
        // stack aligned. No register that the callee must preserve is changed.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "sub rsp, 216; .cfi_adjust_cfa_offset 216",
                "mov [rsp + 32], rdi; mov [rsp + 40], rsi; mov [rsp + 48], rdx",
                "mov [rsp + 56], rcx; mov [rsp + 64], r8; mov [rsp + 72], r9",
                "movups [rsp + 80], xmm0; movups [rsp + 96], xmm1; movups [rsp + 112], xmm2",
                "movups [rsp + 128], xmm3; movups [rsp + 144], xmm4; movups [rsp + 160], xmm5",
                "movups [rsp + 176], xmm6; movups [rsp + 192], xmm7",
                "mov dword ptr [rsp], 0; mov dword ptr [rsp + 4], 48",
                "lea rax, [rsp + 224]; mov [rsp + 8], rax",
                "lea rax, [rsp + 32]; mov [rsp + 16], rax",
                "mov rdi, rsp; call {body}",
                "add rsp, 216; .cfi_adjust_cfa_offset -216",
                "ret",
                ".cfi_endproc",
                body = sym $body,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "stp x29, x30, [sp, -240]!",
                ".cfi_def_cfa_offset 240; .cfi_offset x29, -240; .cfi_offset x30, -232",
                "mov x29, sp",
                "stp x0, x1, [sp, 48]; stp x2, x3, [sp, 64]",
                "stp x4, x5, [sp, 80]; stp x6, x7, [sp, 96]",
                "stp q0, q1, [sp, 112]; stp q2, q3, [sp, 144]",
                "stp q4, q5, [sp, 176]; stp q6, q7, [sp, 208]",
                "add x9, sp, 240; add x10, sp, 112; stp x9, x10, [sp, 16]; str x9, [sp, 32]",
                "mov w9, -64; mov w10, -128; stp w9, w10, [sp, 40]",
                "add x0, sp, 16; bl {body}",
                "ldp x29, x30, [sp], 240",
                ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
                "ret",
                ".cfi_endproc",
                body = sym $body,
            );
        }
    };
}
