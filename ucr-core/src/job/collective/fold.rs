//! Combining two vectors, so that an element's bits do not depend on which rank combines it.
//!
//! The library's own operations give the same bits however they are compiled. The application's need
//! not: which NaN `a + b` gives can differ between two loops, and between a loop's vector part and
//! its tail. So those go through a single loop, in blocks that are cut alike in every algorithm.

use super::operation::{Operation, Reduce};
use crate::Plain;
use crate::api::plain::Scalar;

/// Bytes in a block: enough to outweigh a function call, and few enough that recursive halving can
/// split a vector evenly.
const BLOCK_BYTES: usize = 512;
/// From this many bytes, wider vector instructions save more than the extra function call costs.
#[cfg(target_arch = "x86_64")]
const WIDE_BYTES: usize = 256;

/// Whether this library has implemented `R` for `T`.
#[inline(always)]
pub fn is_built_in<T: Plain, R>() -> bool {
    Operation::of::<R>() != Operation::Custom && !matches!(T::UCR_SCALAR, Scalar::Opaque { .. })
}

/// Whether two ranks get the same bits from the same operands, even if their programs differ.
#[inline(always)]
pub fn is_reproducible<T: Plain, R>() -> bool {
    is_built_in::<T, R>()
        || matches!(T::UCR_SCALAR, Scalar::Unsigned { .. } | Scalar::Signed { .. })
}

/// A vector may be cut only at multiples of this many elements.
#[inline(always)]
pub fn block_len<T: Plain, R>() -> usize {
    if is_built_in::<T, R>() { 1 } else { (BLOCK_BYTES / size_of::<T>().max(1)).max(1) }
}

/// Replaces each element of `lower` by its combination with that of `higher`. True if one overflowed.
#[inline(always)]
pub fn into_lower<T: Plain, R: Reduce<T>>(operation: &R, lower: &mut [T], higher: &[T]) -> bool {
    if is_built_in::<T, R>() {
        return built_in::<T, R, true>(operation, lower, higher);
    }
    let len = block_len::<T, R>();
    for (lower, higher) in lower.chunks_mut(len).zip(higher.chunks(len)) {
        custom_block(operation, lower, higher);
    }
    false
}

/// Like [`into_lower`], but the result replaces `higher`. Only for built-in operations.
#[inline(always)]
pub fn into_higher<T: Plain, R: Reduce<T>>(operation: &R, lower: &[T], higher: &mut [T]) -> bool {
    built_in::<T, R, false>(operation, higher, lower)
}

#[inline(never)]
fn custom_block<T: Copy>(operation: &impl Reduce<T>, lower: &mut [T], higher: &[T]) {
    for (lower, higher) in lower.iter_mut().zip(higher) {
        *lower = operation.combine(*lower, *higher);
    }
}

#[inline(always)]
fn built_in<T: Copy, R: Reduce<T>, const KEPT_IS_LOWER: bool>(
    operation: &R,
    kept: &mut [T],
    other: &[T],
) -> bool {
    #[cfg(target_arch = "x86_64")]
    if size_of_val(kept) >= WIDE_BYTES && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Copy, R: Reduce<T>, const KEPT_IS_LOWER: bool>(
            operation: &R,
            kept: &mut [T],
            other: &[T],
        ) -> bool {
            checked_loop::<T, R, KEPT_IS_LOWER>(operation, kept, other)
        }
        // SAFETY: the processor has just been found to have AVX2.
        return unsafe { with_avx2::<T, R, KEPT_IS_LOWER>(operation, kept, other) };
    }
    checked_loop::<T, R, KEPT_IS_LOWER>(operation, kept, other)
}

/// It runs on after an overflow, because a loop with an exit does not vectorize.
#[inline(always)]
fn checked_loop<T: Copy, R: Reduce<T>, const KEPT_IS_LOWER: bool>(
    operation: &R,
    kept: &mut [T],
    other: &[T],
) -> bool {
    let mut overflowed = false;
    for (kept, other) in kept.iter_mut().zip(other) {
        let (lower, higher) = if KEPT_IS_LOWER { (*kept, *other) } else { (*other, *kept) };
        overflowed |= operation.ucr_overflows(lower, higher);
        *kept = operation.combine(lower, higher);
    }
    overflowed
}
