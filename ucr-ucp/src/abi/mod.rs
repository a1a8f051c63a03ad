//! UCX 1.22's types and constants, under their C names.
//!
//! A struct with a field mask may be shorter in the caller, so it is reached only through a raw
//! pointer, one field at a time.

#![allow(non_camel_case_types)]

/// Reads a field of the struct at a pointer, if the mask has its bit.
macro_rules! field {
    ($pointer:expr, $bit:expr, $name:ident) => {
        if (*$pointer).field_mask & $bit != 0 { Some((*$pointer).$name) } else { None }
    };
}

/// Writes those fields of the struct at a pointer that its mask asks for, and fails on other bits.
/// A bit that marks an argument is listed without a field.
macro_rules! answer {
    ($pointer:expr, $($bit:ident $(=> $name:ident = $value:expr)?,)*) => {{
        $crate::boundary::not_null($pointer, "attr")?;
        let mask = (*$pointer).field_mask;
        if let unknown @ 1.. = mask & !(0 $(| $bit)*) {
            let what = format_args!("the fields {unknown:#x} of this query");
            return Err($crate::status::Failure::unsupported(what));
        }
        $($(if mask & $bit != 0 {
            (*$pointer).$name = $value;
        })?)*
    }};
}

/// Declares constants, and lists them for the comparison with UCX's headers.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

/// Declares types, and lists C expressions for their layout with the values that they have here.
macro_rules! types {
    (
        $(type $alias:ident = $scalar:ty;)*
        $(struct $name:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(pub type $alias = $scalar;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(crate) const LAYOUTS: &[(&str, usize)] = &[
            $((concat!("sizeof(", stringify!($alias), ")"), size_of::<$alias>()),)*
            $(
                (concat!("sizeof(", stringify!($name), ")"), size_of::<$name>()),
                (concat!("_Alignof(", stringify!($name), ")"), align_of::<$name>()),
                $(
                    (
                        concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                        std::mem::offset_of!($name, $field),
                    ),
                    (
                        concat!("sizeof(((", stringify!($name), " *)0)->", stringify!($field), ")"),
                        size_of::<$type>(),
                    ),
                )*
            )*
        ];
    };
}

mod constants;
#[cfg(test)]
pub mod tests;
mod types;

pub use self::constants::*;
pub use self::types::*;
