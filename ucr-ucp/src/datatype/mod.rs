//! Datatypes: how a buffer and a count become the bytes of a message.

mod generic;
mod recut;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

pub use generic::Conversion;
use ucr::Data;

use crate::abi::*;
use crate::boundary::not_null;
use crate::options::Options;
use crate::status::{Failure, Outcome};

/// Contiguous elements of one byte, which is what a call without a datatype means.
pub const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

pub struct Payload {
    pub data: Data,
    pub len: usize,
    /// A generic datatype's state, for the request to finish.
    pub conversion: Option<Arc<Conversion>>,
}

/// # Safety
/// The buffer, the count and the datatype keep the contract.
#[inline(always)]
pub unsafe fn payload(buffer: *const c_void, count: usize, options: &Options) -> Outcome<Payload> {
    let too_long = || Failure::invalid("the length of the buffer overflows");
    match options.datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_CONTIG => {
            let element = (options.datatype >> UCP_DATATYPE_SHIFT) as usize;
            let len = count.checked_mul(element).ok_or_else(too_long)?;
            Ok(Payload { data: Data::contiguous(start(buffer, len)?, len), len, conversion: None })
        }
        UCP_DATATYPE_IOV => {
            let list = start(buffer, count)?.cast::<ucp_dt_iov_t>();
            // SAFETY: the buffer of such a datatype is a list of `count` entries.
            let entries = (0..count).map(|index| unsafe { list.add(index).read() });
            let len = entries.clone().try_fold(0_usize, |len, entry| {
                start(entry.buffer, entry.length)?;
                len.checked_add(entry.length).ok_or_else(too_long)
            })?;
            let parts = entries.filter(|entry| entry.length != 0);
            let data = Data::scattered(
                parts.map(|entry| (entry.buffer.cast_const().cast(), entry.length)),
            );
            Ok(Payload { data, len, conversion: None })
        }
        // SAFETY: passed on to the caller.
        UCP_DATATYPE_GENERIC => unsafe { generic::payload(buffer, count, options) },
        class => Err(Failure::unsupported(format_args!("datatypes of class {class}"))),
    }
}

/// C allows an empty buffer to be null, and Rust does not.
#[inline(always)]
pub fn start(buffer: *const c_void, len: usize) -> Outcome<*mut u8> {
    if len == 0 {
        return Ok(NonNull::dangling().as_ptr());
    }
    not_null(buffer, "buffer")?;
    Ok(buffer.cast_mut().cast())
}
