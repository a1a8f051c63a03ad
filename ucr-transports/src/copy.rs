//! Copying payloads.

use crate::hint::unlikely;

const LINE_BYTES: usize = 64;

/// Copies `len` bytes. Short copies are inlined, since calling `memcpy` costs more than they do.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: each arm stays within `len` bytes, which the caller vouches for.
    unsafe {
        if len <= 16 {
            if !unlikely(len < 8) {
                copy_ends::<8>(source, target, len);
            } else if len >= 4 {
                copy_ends::<4>(source, target, len);
            } else if len > 0 {
                copy_ends::<1>(source, target, len);
                *target.add(len / 2) = *source.add(len / 2);
            }
        } else if len <= 32 {
            copy_ends::<16>(source, target, len);
        } else if len <= 64 {
            copy_ends::<32>(source, target, len);
        } else {
            std::ptr::copy_nonoverlapping(source, target, len);
        }
    }
}

/// Copies the first and the last `N` of `len >= N` bytes.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: both pieces lie within `len` bytes.
    unsafe {
        std::ptr::copy_nonoverlapping(source, target, N);
        std::ptr::copy_nonoverlapping(source.add(len - N), target.add(len - N), N);
    }
}

/// Copies `source` with stores that leave its whole cache lines in no cache, where the CPU has those.
/// They are ordered before whatever this thread stores afterwards.
///
/// # Safety
/// `target` must be writable for `source`, and not overlap it.
pub unsafe fn copy_past_cache(source: &[u8], target: *mut u8) {
    let (head, rest) = source.split_at(target.align_offset(LINE_BYTES).min(source.len()));
    let (lines, tail) = rest.as_chunks::<LINE_BYTES>();
    // SAFETY: the three parts lie end to end within `source.len()` bytes, and the lines are aligned.
    unsafe {
        copy(head.as_ptr(), target, head.len());
        copy(tail.as_ptr(), target.add(source.len() - tail.len()), tail.len());
        stream_lines(lines, target.add(head.len()));
    }
}

/// # Safety
/// `target` must be writable for `lines`, and aligned like a cache line unless there are none.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(lines: &[[u8; LINE_BYTES]], target: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    for (index, line) in lines.iter().enumerate() {
        let (from, to) = (line.as_ptr().cast::<__m128i>(), target.wrapping_add(index * LINE_BYTES));
        for part in 0..LINE_BYTES / size_of::<__m128i>() {
            // SAFETY: both lie within their lines, and the fence comes before any other access.
            unsafe {
                _mm_stream_si128(to.cast::<__m128i>().add(part), _mm_loadu_si128(from.add(part)))
            };
        }
    }
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() };
}

/// # Safety
/// `target` must be writable for `lines`.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream_lines(lines: &[[u8; LINE_BYTES]], target: *mut u8) {
    // SAFETY: passed on to the caller.
    unsafe { copy(lines.as_ptr().cast(), target, size_of_val(lines)) };
}

/// Copies `len` bytes that another thread may be changing, or holds a `&mut` to, as another process
/// would read them. Each byte of the result is one that the memory has held meanwhile.
///
/// # Safety
/// The bytes must stay mapped and readable.
pub unsafe fn copy_unsynchronized(source: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = Vec::<u8>::with_capacity(len);
    let mut foreign: unsafe extern "C" fn(_, _, _) -> _ = libc::memcpy;
    // SAFETY: the assembly only hides which function this is. To the compiler the call is then foreign
    // code that fills the vector with arbitrary bytes, so it is no access of Rust's that could race.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) foreign, options(nostack, preserves_flags));
        foreign(bytes.as_mut_ptr().cast(), source.cast(), len);
        bytes.set_len(len);
    }
    bytes
}

/// Starts to take a cache line for writing, so that a later store does not hold up those behind it.
#[inline(always)]
pub fn prefetch_for_write<T>(line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no value.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// Starts to fetch a cache line, so that a later load need not wait for all of that.
#[inline(always)]
pub fn prefetch_for_read<T>(line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no value.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_exactly() {
        let source: Vec<u8> = (0..9000).map(|at| (at % 251) as u8 + 1).collect();
        for len in (0..1100).chain([4095, 4096, 8191]) {
            for (skew, bypasses) in [0, 1, 63].into_iter().flat_map(|it| [(it, false), (it, true)])
            {
                let mut target = vec![0; len + 128];
                // SAFETY: both vectors hold at least `skew + len` bytes.
                unsafe {
                    let place = target.as_mut_ptr().add(skew);
                    match bypasses {
                        true => super::copy_past_cache(&source[..len], place),
                        false => super::copy(source.as_ptr(), place, len),
                    }
                }
                assert_eq!(target[skew..skew + len], source[..len]);
                assert!(target[..skew].iter().chain(&target[skew + len..]).all(|&byte| byte == 0));
            }
        }
    }
}
