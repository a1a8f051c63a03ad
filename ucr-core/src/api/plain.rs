//! Types that are nothing but their bytes.

/// A type that is nothing but its bytes. It travels in the sender's byte order.
///
/// Integers, floats and arrays of them are plain. A struct can be:
///
/// ```
/// # use ucr_core as ucr;
/// #[derive(Clone, Copy)]
/// #[repr(C)]
/// struct Task {
///     id: u64,
///     position: [f32; 2],
/// }
/// // SAFETY: it is made of numbers, with no padding between or after them.
/// unsafe impl ucr::Plain for Task {}
/// ```
///
/// # Safety
/// The type has no padding, no pointers and no interior mutability, and any bytes are a valid value.
pub unsafe trait Plain: Copy + 'static {
    /// Lets collectives compare element types between programs.
    #[doc(hidden)]
    const UCR_SCALAR: Scalar = Scalar::Opaque { align: align_of::<Self>() };
}

/// What a [`Plain`] type is, or is an array of. Sizes and alignments are in bytes.
#[derive(Clone, Copy)]
pub enum Scalar {
    Unsigned {
        size: usize,
    },
    Signed {
        size: usize,
    },
    Float {
        size: usize,
    },
    /// A type of the application's.
    Opaque {
        align: usize,
    },
}

macro_rules! plain {
    ($class:ident: $($number:ty)*) => {$(
        // SAFETY: a primitive number has no padding, and any bytes are one.
        unsafe impl Plain for $number {
            const UCR_SCALAR: Scalar = Scalar::$class { size: size_of::<Self>() };
        }
    )*};
}
plain!(Unsigned: u8 u16 u32 u64 u128 usize);
plain!(Signed: i8 i16 i32 i64 i128 isize);
plain!(Float: f32 f64);

// SAFETY: an array adds nothing to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {
    const UCR_SCALAR: Scalar = T::UCR_SCALAR;
}
