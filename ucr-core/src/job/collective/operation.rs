//! What reductions do with two elements.

use std::any::type_name;

use crate::Located;

/// An associative operation, for [`allreduce`](crate::Group::allreduce) and the other reductions. It need
/// not be commutative.
///
/// [`Sum`], [`Product`], [`Min`] and [`Max`] implement it for all integers and floats, and so does
/// any `Fn(T, T) -> T`. `Min` and `Max` also do for a [`Located`] number.
///
/// ```
/// # use ucr_core as ucr;
/// use ucr::Reduce;
/// assert_eq!(ucr::Sum.combine(25_u8, 10), 35);
/// assert!(ucr::Max.combine(1.0, f64::NAN).is_nan());
/// ```
pub trait Reduce<T> {
    /// Combines the value of some ranks with that of the ranks just above them.
    ///
    /// It cannot fail, so here an integer [`Sum`] or [`Product`] wraps. A collective reports that.
    fn combine(&self, lower: T, higher: T) -> T;

    /// Whether `combine` wraps for these values.
    #[doc(hidden)]
    #[inline]
    fn ucr_overflows(&self, _lower: T, _higher: T) -> bool {
        false
    }
}

impl<T, F: Fn(T, T) -> T> Reduce<T> for F {
    #[inline]
    fn combine(&self, lower: T, higher: T) -> T {
        self(lower, higher)
    }
}

/// Reduces by adding.
///
/// If an integer sum or a partial one does not fit, the collective fails with
/// [`Overflow`](crate::ErrorKind::Overflow). A sum that is NaN has the bits of the constant `NAN`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sum;

/// Reduces by multiplying. Overflow and NaN are treated as in [`Sum`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Product;

/// Reduces to the least value, or to NaN if there is one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Min;

/// Reduces to the greatest value, or to NaN if there is one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Max;

macro_rules! implement {
    ($name:ident for $number:ty, |$a:ident, $b:ident| $value:expr $(, overflows if $test:expr)?) => {
        impl Reduce<$number> for $name {
            #[inline]
            fn combine(&self, $a: $number, $b: $number) -> $number {
                $value
            }

            $(#[inline]
            fn ucr_overflows(&self, $a: $number, $b: $number) -> bool {
                $test
            })?
        }
    };
}

/// The one whose value `beats` the other's, or else the one with the lower location.
#[inline(always)]
fn located<T: Copy>(a: Located<T>, b: Located<T>, beats: impl Fn(T, T) -> bool) -> Located<T> {
    let is_tie = || !beats(a.value(), b.value());
    if beats(b.value(), a.value()) || is_tie() && b.location() < a.location() { b } else { a }
}

macro_rules! integers {
    ($($number:ty)*) => {$(
        // A sum falls exactly if its second term is negative. Unlike `checked_add`, this vectorizes.
        implement!(Sum for $number, |a, b| a.wrapping_add(b),
            overflows if (a.wrapping_add(b) < a) != (b < <$number>::default()));
        implement!(Product for $number, |a, b| a.wrapping_mul(b),
            overflows if a.checked_mul(b).is_none());
        implement!(Min for $number, |a, b| a.min(b));
        implement!(Max for $number, |a, b| a.max(b));
        implement!(Min for Located<$number>, |a, b| located(a, b, |a, b| a < b));
        implement!(Max for Located<$number>, |a, b| located(a, b, |a, b| a > b));
    )*};
}
integers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);

/// Which NaN arithmetic gives depends on the processor and on how the compiler orders the operands,
/// so all are replaced by one. `Min` and `Max` only choose an operand, which keeps its bits.
macro_rules! floats {
    ($($number:ty)*) => {$(
        implement!(Sum for $number, |a, b| if (a + b).is_nan() { <$number>::NAN } else { a + b });
        implement!(Product for $number, |a, b| if (a * b).is_nan() { <$number>::NAN } else { a * b });
        implement!(Min for $number, |a, b| if b < a || b.is_nan() { b } else { a });
        implement!(Max for $number, |a, b| if b > a || b.is_nan() { b } else { a });
        implement!(Min for Located<$number>, |a, b| located(a, b, |a, b| a < b || a.is_nan() && !b.is_nan()));
        implement!(Max for Located<$number>, |a, b| located(a, b, |a, b| a > b || a.is_nan() && !b.is_nan()));
    )*};
}
floats!(f32 f64);
#[cfg(feature = "half")]
floats!(half::f16 half::bf16);

/// An operation, as far as ranks can compare it. All closures count as equal, because a closure's
/// type means nothing in another program, and the same closure written twice has two types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Sum,
    Product,
    Min,
    Max,
    Custom,
}

impl Operation {
    /// Recognizes the operation by its type's name, which never leaves this process. That also
    /// finds a `Sum` that the application has implemented for a type of its own, and `R` need not
    /// be `'static`.
    #[inline(always)]
    pub fn of<R>() -> Self {
        match type_name::<R>() {
            name if name == type_name::<Sum>() => Self::Sum,
            name if name == type_name::<Product>() => Self::Product,
            name if name == type_name::<Min>() => Self::Min,
            name if name == type_name::<Max>() => Self::Max,
            _ => Self::Custom,
        }
    }

    /// Names the operation with this discriminant.
    pub fn describe(code: usize) -> &'static str {
        ["Sum", "Product", "Min", "Max"].get(code).unwrap_or(&"a custom operation")
    }
}
