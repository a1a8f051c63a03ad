//! The way back into C: a failure becomes a return value, and a panic does not get there.

use std::ffi::c_uint;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::*;
use crate::status::{Failure, Outcome};

/// What a C function returns, with the value that stands for a failure.
pub trait Returned {
    fn failed(status: ucs_status_t) -> Self;
}

impl Returned for ucs_status_t {
    fn failed(status: ucs_status_t) -> Self {
        status
    }
}

impl Returned for ucs_status_ptr_t {
    fn failed(status: ucs_status_t) -> Self {
        std::ptr::without_provenance_mut(status as usize)
    }
}

impl Returned for isize {
    fn failed(status: ucs_status_t) -> Self {
        status.into()
    }
}

/// A count or a handle, of which there are then none.
macro_rules! returned_as_default {
    ($($type:ty),*) => {$(
        impl Returned for $type {
            fn failed(_: ucs_status_t) -> Self {
                Self::default()
            }
        }
    )*};
}

returned_as_default!((), c_uint, usize);

/// Runs the body of a C function. The panic hook has printed a panic's cause.
#[inline(always)]
pub fn guard<T: Returned>(body: impl FnOnce() -> Outcome<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(outcome) => returned(outcome),
        Err(_) => T::failed(UCS_ERR_IO_ERROR),
    }
}

#[inline(always)]
pub fn returned<T: Returned>(outcome: Outcome<T>) -> T {
    outcome.unwrap_or_else(|Failure(status)| T::failed(status))
}

/// Runs the `quick` way of a C function, which gives up where it does not apply, and then the whole.
#[inline(always)]
pub fn guard_both<T: Returned>(
    quick: impl FnOnce() -> Option<T>,
    whole: impl FnOnce() -> Outcome<T>,
) -> T {
    #[inline(never)]
    fn apart<T: Returned>(whole: impl FnOnce() -> Outcome<T>) -> T {
        guard(whole)
    }
    match catch_unwind(AssertUnwindSafe(quick)) {
        Ok(Some(value)) => value,
        Ok(None) => apart(whole),
        Err(_) => T::failed(UCS_ERR_IO_ERROR),
    }
}

/// An argument that must not be null.
#[inline(always)]
pub fn given<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| missing(name))
}

#[cold]
#[inline(never)]
fn missing(name: &str) -> Failure {
    Failure::invalid(format_args!("{name} is null"))
}

/// The same for a pointer that cannot become a reference.
#[inline(always)]
pub fn not_null<T>(pointer: *const T, name: &str) -> Outcome<()> {
    given((!pointer.is_null()).then_some(()), name)
}

/// Exports functions that only report that they are unsupported. They read no argument, so under
/// the C calling convention they need not declare any.
macro_rules! unsupported {
    ($($type:ty: $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $crate::boundary::guard(|| Err($crate::status::Failure::unsupported(stringify!($name))))
        }
    )*)*};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_status() {
        assert_eq!(guard::<ucs_status_t>(|| panic!("on purpose")), UCS_ERR_IO_ERROR);
        assert_eq!(guard::<ucs_status_ptr_t>(|| panic!("on purpose")).addr() as isize, -3);
    }
}
