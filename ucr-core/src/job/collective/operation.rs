//! What reductions do with two elements.

/// An associative operation, for [`Job::reduce`](crate::Job::reduce) and
/// [`Job::allreduce`](crate::Job::allreduce). It need not be commutative.
///
/// [`Sum`], [`Product`], [`Min`] and [`Max`] implement it for all integers and floats, and so does
/// any `Fn(T, T) -> T`.
///
/// ```
/// # use ucr_core as ucr;
/// use ucr::Reduce;
/// assert_eq!(ucr::Sum.combine(250_u8, 10), 4);
/// assert!(ucr::Max.combine(1.0, f64::NAN).is_nan());
/// ```
pub trait Reduce<T> {
    /// Combines the value of some ranks with that of the ranks just above them.
    fn combine(&self, lower: T, higher: T) -> T;
}

impl<T, F: Fn(T, T) -> T> Reduce<T> for F {
    #[inline]
    fn combine(&self, lower: T, higher: T) -> T {
        self(lower, higher)
    }
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident |$a:ident, $b:ident| $integers:expr, $floats:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name;
        operations!(@ $name $a $b $integers, u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
        operations!(@ $name $a $b $floats, f32 f64);
    )*};
    (@ $name:ident $a:ident $b:ident $body:expr, $($number:ty)*) => {$(
        impl Reduce<$number> for $name {
            #[inline]
            fn combine(&self, $a: $number, $b: $number) -> $number {
                $body
            }
        }
    )*};
}

operations! {
    /// Reduces by adding. Integers wrap.
    Sum |a, b| a.wrapping_add(b), a + b;
    /// Reduces by multiplying. Integers wrap.
    Product |a, b| a.wrapping_mul(b), a * b;
    /// Reduces to the least value, or to NaN if there is one.
    Min |a, b| a.min(b), if b < a || b.is_nan() { b } else { a };
    /// Reduces to the greatest value, or to NaN if there is one.
    Max |a, b| a.max(b), if b > a || b.is_nan() { b } else { a };
}

/// Replaces each element of `kept` by its combination with that of `other`.
#[inline]
pub fn fold<T: Copy>(operation: &impl Reduce<T>, kept: &mut [T], other: &[T], kept_is_lower: bool) {
    // One plain loop for each order, so that both vectorize.
    let pairs = kept.iter_mut().zip(other);
    if kept_is_lower {
        pairs.for_each(|(kept, other)| *kept = operation.combine(*kept, *other));
    } else {
        pairs.for_each(|(kept, other)| *kept = operation.combine(*other, *kept));
    }
}
