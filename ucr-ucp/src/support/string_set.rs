//! A set of strings.
//!
//! Callers see a hash table, and read its size. The table has no buckets: the strings are behind
//! the pointer to its values, which a set does not use.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::abi::{ucs_string_buffer_t, ucs_string_set_t};
use super::text::lossy;
use crate::abi::{UCS_ERR_NO_MEMORY, UCS_OK, ucs_status_t};
use crate::boundary::{given, guard};
use crate::status::Failure;

type Strings = BTreeSet<String>;

#[unsafe(no_mangle)]
extern "C" fn ucs_string_set_init(set: Option<&mut MaybeUninit<ucs_string_set_t>>) {
    if let Some(set) = set {
        *set = MaybeUninit::zeroed();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_set_add(
    set: Option<&mut ucs_string_set_t>,
    text: *const c_char,
) -> ucs_status_t {
    guard(|| {
        let set = given(set, "sset")?;
        if set.vals.is_null() {
            set.vals = Box::into_raw(Box::<Strings>::default()).cast();
        }
        // SAFETY: only this function sets `vals`, and `text` is a string by the contract.
        let (strings, text) = unsafe { (&mut *set.vals.cast::<Strings>(), lossy(text)) };
        set.size += u32::from(strings.insert(text.into_owned()));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_set_print_sorted(
    set: Option<&ucs_string_set_t>,
    output: Option<&mut ucs_string_buffer_t>,
    separator: *const c_char,
) -> ucs_status_t {
    guard(|| {
        let (set, output) = (given(set, "sset")?, given(output, "strb")?);
        // SAFETY: `vals` is null or from `ucs_string_set_add`, and the rest holds by the contract.
        let complete = unsafe {
            let strings = set.vals.cast::<Strings>().as_ref().into_iter().flatten();
            output.append(strings.cloned().collect::<Vec<_>>().join(&lossy(separator)).as_bytes())
        };
        if !complete {
            return Err(Failure::new(UCS_ERR_NO_MEMORY, "a string buffer is too small for a set"));
        }
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_set_cleanup(set: Option<&mut ucs_string_set_t>) {
    if let Some(set) = set.filter(|set| !set.vals.is_null()) {
        // SAFETY: `ucs_string_set_add` has made the box, and the set forgets it.
        drop(unsafe { Box::from_raw(std::mem::take(&mut set.vals).cast::<Strings>()) });
        set.size = 0;
    }
}
