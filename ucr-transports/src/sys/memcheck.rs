//! Client requests to valgrind. Without valgrind each is a few instructions that have no effect.
//!
//! The crates for these run bindgen on valgrind's headers. The sequences and the numbers below are
//! those of `valgrind.h` and `memcheck.h`, which valgrind keeps stable.

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = 0x4d43_000b;

/// Whether this process runs under valgrind.
pub fn is_running() -> bool {
    request([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}

/// Tells memcheck that another process or a device initializes these bytes, which it cannot see.
#[inline]
pub fn mark_initialized(bytes: *const [u8]) {
    request([MAKE_MEM_DEFINED_IF_ADDRESSABLE, bytes.addr(), bytes.len(), 0, 0, 0]);
}

/// Valgrind's answer to a request and its five arguments, or 0.
#[inline(always)]
fn request(words: [usize; 6]) -> usize {
    let mut answer = 0;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the rotations add up to two whole turns, and the exchange is with the same register.
    // Valgrind only reads the words.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &words, inout("rdx") answer, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") &words, inout("x3") answer, options(nostack),
        );
    }
    // Other architectures make no request.
    _ = (&words, &mut answer);
    answer
}
