//! Types that are nothing but their bytes.

/// A type that is nothing but its bytes. It travels in the sender's byte order.
///
/// Integers, floats and arrays of them are plain, and with the `half` feature so are `half::f16` and
/// `half::bf16`. [`plain!`](crate::plain) makes a struct plain, and checks that it is. By hand:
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
    const UCR_SCALAR: Scalar = Scalar::new(Class::Opaque, align_of::<Self>());
}

/// Defines a struct that is [`Plain`], without `unsafe`.
///
/// It adds `#[repr(C)]` and derives `Clone` and `Copy`. A field that is not plain, or any padding, does
/// not compile. To fill padding, add a field such as `_unused: [u8; 4]`.
///
/// ```
/// # use ucr_core as ucr;
/// ucr::plain! {
///     #[derive(Debug, Default, PartialEq)]
///     pub struct Particle {
///         pub id: u64,
///         pub position: [f32; 2],
///     }
/// }
/// let job = ucr::Job::from_env()?;
/// let mut all = vec![Particle::default(); job.size()];
/// job.allgather(&[Particle { id: job.rank() as u64, position: [0.5, 1.0] }], &mut all)?;
/// assert_eq!(all[0], Particle { id: 0, position: [0.5, 1.0] });
/// # Ok::<(), ucr::Error>(())
/// ```
#[macro_export]
macro_rules! plain {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)*
        }

        // It asks the struct itself for its fields, since an attribute may have changed them.
        const _: () = {
            const fn size<UcrField: $crate::Plain>(_: fn($name) -> UcrField) -> usize {
                ::core::mem::size_of::<UcrField>()
            }
            let fields = 0 $(+ size(|it| it.$field))*;
            let _exactly = |$name { $($field: _),* }: $name| ();
            ::core::assert!(fields == ::core::mem::size_of::<$name>(), "a plain struct must have no padding");
        };

        // SAFETY: its fields are plain, and their sizes add up to its own.
        unsafe impl $crate::Plain for $name {}
    )*};
}

/// What a [`Plain`] type is, or is an array of.
#[derive(Clone, Copy)]
pub struct Scalar {
    pub(crate) class: Class,
    /// A number's size or an opaque type's alignment, in bytes.
    pub(crate) width: usize,
    /// Whether the number is in a [`Located`].
    pub(crate) is_located: bool,
}

impl Scalar {
    const fn new(class: Class, width: usize) -> Self {
        Self { class, width, is_located: false }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Unsigned,
    Signed,
    Float,
    #[cfg_attr(not(feature = "half"), expect(dead_code, reason = "another rank may have it"))]
    BrainFloat,
    /// A type of the application's.
    Opaque,
}

impl Class {
    #[inline(always)]
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned | Self::Signed)
    }

    /// What the names of the numbers start with, for the class with this discriminant.
    pub fn letters(code: usize) -> Option<&'static str> {
        ["u", "i", "f", "bf"].get(code).copied()
    }
}

macro_rules! numbers {
    ($class:ident: $($number:ty)*) => {$(
        // SAFETY: a number has no padding, and any bytes are one.
        unsafe impl Plain for $number {
            const UCR_SCALAR: Scalar = Scalar::new(Class::$class, size_of::<Self>());
        }
    )*};
}
numbers!(Unsigned: u8 u16 u32 u64 u128 usize);
numbers!(Signed: i8 i16 i32 i64 i128 isize);
numbers!(Float: f32 f64);
#[cfg(feature = "half")]
numbers!(Float: half::f16);
#[cfg(feature = "half")]
numbers!(BrainFloat: half::bf16);

// SAFETY: an array adds nothing to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {
    const UCR_SCALAR: Scalar = T::UCR_SCALAR;
}

/// A value and where it is, such as a rank or an index, for a minimum or maximum with its location.
///
/// [`Min`](crate::Min) and [`Max`](crate::Max) choose by the value, as they do for plain numbers. Among
/// equal values, or NaNs, they choose the lowest location.
///
/// ```
/// # use ucr_core as ucr;
/// let job = ucr::Job::from_env()?;
/// let mut slowest = [ucr::Located::new(0.25_f64, job.rank())];
/// job.allreduce_in_place(&mut slowest, ucr::Max)?;
/// assert_eq!((slowest[0].value(), slowest[0].location()), (0.25, 0));
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    location: u64,
}

impl<T: Copy> Located<T> {
    /// `location` can be any number that the application knows the value by.
    #[inline]
    pub const fn new(value: T, location: usize) -> Self {
        Self { value, location: location as u64 }
    }

    /// What is compared.
    #[inline]
    pub const fn value(self) -> T {
        self.value
    }

    /// What was given with that value.
    #[inline]
    pub const fn location(self) -> usize {
        self.location as usize
    }
}

// SAFETY: it is packed, and both fields are plain.
unsafe impl<T: Plain> Plain for Located<T> {
    const UCR_SCALAR: Scalar = Scalar { is_located: true, ..T::UCR_SCALAR };
}
