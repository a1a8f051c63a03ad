//! Combining two vectors, so that an element's bits do not depend on which rank combines it.
//!
//! The library's own operations give the same bits however they are compiled. The application's need
//! not: which NaN `a + b` gives can differ between two loops, and between a loop's vector part and
//! its tail. So those go through a single loop, in blocks that are cut alike in every algorithm.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::operation::{Operation, Reduce};
use crate::Plain;
use crate::api::plain::Class;

/// Bytes in a block: enough to outweigh a function call, and few enough that recursive halving can
/// split a vector evenly.
const BLOCK_BYTES: usize = 512;
/// From this many bytes, wider vector instructions save more than the extra function call costs.
#[cfg(target_arch = "x86_64")]
const WIDE_BYTES: usize = 256;

/// Whether this library has implemented `R` for `T`.
#[inline(always)]
pub fn is_built_in<T: Plain, R>() -> bool {
    Operation::of::<R>() != Operation::Custom && T::UCR_SCALAR.class != Class::Opaque
}

/// The elements in a block of the application's operation.
#[inline(always)]
pub fn block_len(element_bytes: usize) -> usize {
    (BLOCK_BYTES / element_bytes.max(1)).max(1)
}

/// The operands and the result of one fold. Any two are the same or do not overlap.
#[derive(Clone, Copy)]
pub struct Vectors<T = u8> {
    pub lower: *const T,
    pub higher: *const T,
    pub into: *mut T,
    /// In elements.
    pub len: usize,
}

/// An operation and an element type, with both types erased.
#[derive(Clone, Copy)]
pub struct Folder {
    operation: *const (),
    fold: unsafe fn(*const (), Vectors) -> bool,
}

impl Folder {
    /// For the collectives whose schedules have no fold.
    pub const NONE: Self = Self { operation: ptr::null(), fold: |_, _| false };

    #[inline(always)]
    pub fn new<T: Plain, R: Reduce<T>>(operation: &R) -> Self {
        Self { operation: ptr::from_ref(operation).cast(), fold: fold::<T, R> }
    }

    /// True if an element has overflowed.
    ///
    /// # Safety
    /// The operation is alive and has not moved. The vectors hold aligned elements of its type, which
    /// nothing else writes meanwhile, and nothing else reads `into`.
    #[inline(always)]
    pub unsafe fn apply(self, vectors: Vectors) -> bool {
        // SAFETY: `new` has paired the function with the operation, and the rest is the caller's.
        unsafe { (self.fold)(self.operation, vectors) }
    }
}

/// # Safety
/// As for [`Folder::apply`], with an `R` at `operation`.
unsafe fn fold<T: Plain, R: Reduce<T>>(operation: *const (), vectors: Vectors) -> bool {
    let Vectors { lower, higher, into, len } = vectors;
    let vectors =
        Vectors::<T> { lower: lower.cast(), higher: higher.cast(), into: into.cast(), len };
    // SAFETY: all is passed on to the caller, but that the processor has AVX2, which is asked.
    unsafe {
        let operation = &*operation.cast::<R>();
        if !is_built_in::<T, R>() {
            custom(operation, vectors);
            return false;
        }
        #[cfg(target_arch = "x86_64")]
        if len * size_of::<T>() >= WIDE_BYTES && is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            unsafe fn with_avx2<T: Copy>(operation: &impl Reduce<T>, vectors: Vectors<T>) -> bool {
                // SAFETY: passed on to the caller.
                unsafe { built_in(operation, vectors) }
            }
            return with_avx2(operation, vectors);
        }
        built_in(operation, vectors)
    }
}

/// # Safety
/// As for [`Folder::apply`].
unsafe fn custom<T: Copy>(operation: &impl Reduce<T>, vectors: Vectors<T>) {
    /// Room for one block, with the alignment of a `T`.
    #[repr(C)]
    union Block<T: Copy> {
        one: T,
        many: [u8; BLOCK_BYTES],
    }
    let mut block = MaybeUninit::<Block<T>>::uninit();
    let (spare, most) = (block.as_mut_ptr().cast::<T>(), block_len(size_of::<T>()));
    for start in (0..vectors.len).step_by(most) {
        let len = most.min(vectors.len - start);
        // SAFETY: the block lies within each vector and fits `spare`. `higher` is moved out of the
        // way if it is `into`, so the two slices do not overlap.
        unsafe {
            let (mut higher, into) = (vectors.higher.add(start), vectors.into.add(start));
            if higher == into {
                spare.copy_from_nonoverlapping(higher, len);
                higher = spare;
            }
            if vectors.lower != vectors.into {
                into.copy_from_nonoverlapping(vectors.lower.add(start), len);
            }
            let (lower, higher) =
                (slice::from_raw_parts_mut(into, len), slice::from_raw_parts(higher, len));
            custom_block(operation, lower, higher);
        }
    }
}

#[inline(never)]
fn custom_block<T: Copy>(operation: &impl Reduce<T>, lower: &mut [T], higher: &[T]) {
    for (lower, higher) in lower.iter_mut().zip(higher) {
        *lower = operation.combine(*lower, *higher);
    }
}

/// Each way of overlapping has a loop of its own, since one that cannot tell does not vectorize.
///
/// # Safety
/// As for [`Folder::apply`].
#[inline(always)]
unsafe fn built_in<T: Copy>(operation: &impl Reduce<T>, vectors: Vectors<T>) -> bool {
    let Vectors { lower, higher, into, len } = vectors;
    // SAFETY: the operand that is `into` is read only through that slice.
    unsafe {
        let (lower, other) = match (lower == into, higher == into) {
            (true, _) => (true, higher),
            (_, true) => (false, lower),
            _ => {
                into.copy_from_nonoverlapping(lower, len);
                (true, higher)
            }
        };
        let (kept, other) =
            (slice::from_raw_parts_mut(into, len), slice::from_raw_parts(other, len));
        match lower {
            true => checked_loop::<T, true>(operation, kept, other),
            false => checked_loop::<T, false>(operation, kept, other),
        }
    }
}

/// It runs on after an overflow, because a loop with an exit does not vectorize.
#[inline(always)]
fn checked_loop<T: Copy, const KEPT_IS_LOWER: bool>(
    operation: &impl Reduce<T>,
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
