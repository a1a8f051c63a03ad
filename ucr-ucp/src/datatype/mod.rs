//! Datatypes: how a pointer and a count become the bytes of a message.

mod generic;
mod recut;

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub use generic::Conversion;
use ucr::Data;

use crate::abi::*;
use crate::boundary::{guard, not_null};
use crate::options::Options;
use crate::status::{Failure, Outcome};

/// Contiguous elements of one byte, which is what a call without a datatype means.
pub const BYTES: ucp_datatype_t = contiguous(1);

pub const fn contiguous(element: usize) -> ucp_datatype_t {
    (element as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// The size of a contiguous datatype's elements.
#[inline(always)]
pub fn element_size(datatype: ucp_datatype_t) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// Memory that the client has lent to an operation.
pub enum Buffer {
    Contiguous(*mut [u8]),
    /// Runs that are not empty, and their total length.
    Scattered(Vec<*mut [u8]>, usize),
    /// The request has to finish it.
    Generic(Arc<Conversion>),
}

#[cold]
fn too_long() -> Failure {
    Failure::invalid("the length of the buffer overflows")
}

impl Buffer {
    /// # Safety
    /// The pointer, the count and the datatype keep the contract.
    #[inline(always)]
    pub unsafe fn new(buffer: (*const c_void, usize), options: &Options) -> Outcome<Self> {
        if let Some(run) = adjacent(buffer, options.datatype) {
            return run.map(Self::Contiguous);
        }
        // SAFETY: passed on to the caller.
        unsafe {
            match options.datatype & UCP_DATATYPE_CLASS_MASK {
                UCP_DATATYPE_IOV => Self::scattered(buffer),
                UCP_DATATYPE_GENERIC => {
                    generic::buffer(buffer, options.datatype, options.direction)
                }
                class => Err(Failure::unsupported(format_args!("datatypes of class {class}"))),
            }
        }
    }

    /// # Safety
    /// The list has `count` entries.
    #[inline(never)]
    unsafe fn scattered((list, count): (*const c_void, usize)) -> Outcome<Self> {
        let list = run(list, count)?.cast::<ucp_dt_iov_t>();
        let (mut runs, mut len) = (Vec::new(), 0_usize);
        // SAFETY: passed on to the caller.
        for entry in (0..count).map(|index| unsafe { list.add(index).read() }) {
            runs.extend(Some(run(entry.buffer, entry.length)?).filter(|run| !run.is_empty()));
            len = len.checked_add(entry.length).ok_or_else(too_long)?;
        }
        Ok(if let [only] = runs[..] { Self::Contiguous(only) } else { Self::Scattered(runs, len) })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Contiguous(run) => run.len(),
            Self::Scattered(_, len) => *len,
            Self::Generic(conversion) => conversion.len(),
        }
    }

    /// Its memory, unless only the client's callbacks know that.
    pub fn runs(&self) -> Option<&[*mut [u8]]> {
        match self {
            Self::Contiguous(run) => Some(std::slice::from_ref(run)),
            Self::Scattered(runs, _) => Some(runs),
            Self::Generic(_) => None,
        }
    }

    pub fn conversion(&self) -> Option<Arc<Conversion>> {
        if let Self::Generic(conversion) = self { Some(conversion.clone()) } else { None }
    }

    /// What the engine is given, and what the request keeps.
    #[inline(always)]
    pub fn into_parts(self) -> (Data, Option<Arc<Conversion>>) {
        let parts = |run: *mut [u8]| (run.cast_const().cast(), run.len());
        match self {
            Self::Contiguous(run) => (Data::contiguous(run.cast(), run.len()), None),
            Self::Scattered(runs, _) => (Data::scattered(runs.into_iter().map(parts)), None),
            Self::Generic(conversion) => (conversion.to_data(), Some(conversion)),
        }
    }

    /// Writes as much of `bytes` as fits from `offset` on, and tells how much that was.
    ///
    /// # Safety
    /// It is still lent, to a receive.
    pub unsafe fn store(&self, mut offset: usize, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len().saturating_sub(offset));
        let mut rest = &bytes[..len];
        if let (Self::Contiguous(run), 1..) = (self, len) {
            // SAFETY: the bytes fit the run from there on, which the caller vouches for.
            unsafe { run.cast::<u8>().add(offset).copy_from(rest.as_ptr(), len) };
            return len;
        }
        if let (Self::Generic(conversion), 1..) = (self, len) {
            conversion.unpack(offset, rest);
        }
        for run in self.runs().unwrap_or_default() {
            let skipped = offset.min(run.len());
            let part = rest.split_off(..rest.len().min(run.len() - skipped)).unwrap_or_default();
            // SAFETY: the part fits the run from there on, which the caller vouches for.
            unsafe { run.cast::<u8>().add(skipped).copy_from(part.as_ptr(), part.len()) };
            offset -= skipped;
        }
        len
    }
}

/// The memory of a contiguous datatype.
#[inline(always)]
pub fn adjacent(
    (start, count): (*const c_void, usize),
    datatype: ucp_datatype_t,
) -> Option<Outcome<*mut [u8]>> {
    let len = count.checked_mul(element_size(datatype)?);
    Some(len.ok_or_else(too_long).and_then(|len| run(start, len)))
}

/// C allows an empty buffer to be null, and Rust does not.
#[inline(always)]
pub fn run(start: *const c_void, len: usize) -> Outcome<*mut [u8]> {
    if len == 0 {
        return Ok(ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0));
    }
    not_null(start, "buffer")?;
    Ok(ptr::slice_from_raw_parts_mut(start.cast_mut().cast(), len))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    guard(|| unsafe {
        not_null(attr, "attr")?;
        let count = field!(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count).unwrap_or(1);
        let start = field!(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer).unwrap_or_default();
        let measure = || -> Outcome<usize> {
            if let Some(element) = element_size(datatype) {
                return count.checked_mul(element).ok_or_else(too_long);
            }
            let buffer = Buffer::new((start, count), &Options::send(datatype, None))?;
            buffer.conversion().map(Conversion::finish);
            Ok(buffer.len())
        };
        answer!(attr,
            UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => packed_size = measure()?,
            UCP_DATATYPE_ATTR_FIELD_BUFFER,
            UCP_DATATYPE_ATTR_FIELD_COUNT,
        );
        Ok(UCS_OK)
    })
}
