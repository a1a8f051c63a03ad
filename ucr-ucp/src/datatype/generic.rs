//! Generic datatypes, which the client packs and unpacks by callback.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use ucr::{Data, Pack};

use super::Buffer;
use super::recut::Recut;
use crate::abi::*;
use crate::boundary::{given, guard};
use crate::options::Direction;
use crate::status::{Failure, Outcome};

/// The datatype is the address of this, with the class in the bits that alignment leaves free.
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

const _: () = assert!(align_of::<Generic>() as u64 > UCP_DATATYPE_CLASS_MASK);

fn address_of(datatype: ucp_datatype_t) -> *mut Generic {
    ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
}

/// The client's state for one operation. It has its own copy of the callbacks, since the datatype
/// may be destroyed first.
pub struct Conversion {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
    len: usize,
    /// Relaxed is enough: the engine's completion orders `finish` after the last callback.
    status: AtomicI8,
}

// SAFETY: the engine, and after it the request, use the client's state one at a time.
unsafe impl Send for Conversion {}
// SAFETY: as for `Send`.
unsafe impl Sync for Conversion {}

impl Conversion {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn to_data(self: &Arc<Self>) -> Data {
        let converter = Converter { conversion: self.clone(), recut: Recut::new(self.len) };
        Data::packed(self.len, Box::new(converter))
    }

    pub fn unpack(&self, offset: usize, bytes: &[u8]) {
        let Self { ops, state, status, .. } = self;
        if let Some(unpack) = ops.unpack.filter(|_| status.load(Ordering::Relaxed) == UCS_OK) {
            // SAFETY: the state is live until the operation ends, and `bytes` has that many.
            let unpacked = unsafe { unpack(*state, offset, bytes.as_ptr().cast(), bytes.len()) };
            status.store(unpacked, Ordering::Relaxed);
        }
    }

    /// Ends the client's state once the engine is done with it, and tells whether all went well.
    pub fn finish(self: Arc<Self>) -> ucs_status_t {
        if let Some(finish) = self.ops.finish {
            // SAFETY: the state is live, and the one request that holds it gives it up here.
            unsafe { finish(self.state) };
        }
        self.status.load(Ordering::Relaxed)
    }
}

struct Converter {
    conversion: Arc<Conversion>,
    recut: Recut,
}

impl Pack for Converter {
    fn pack(&mut self, offset: usize, out: &mut [u8]) {
        let Conversion { ops, state, status, .. } = &*self.conversion;
        let filled = self.recut.fill(offset, out, |offset, out| {
            // SAFETY: the state is live until the operation ends, and `out` has that many bytes.
            ops.pack.map_or(0, |pack| unsafe {
                pack(*state, offset, out.as_mut_ptr().cast(), out.len())
            })
        });
        if !filled {
            let failure = Failure::invalid("a datatype packs fewer bytes than its packed_size");
            status.store(failure.0, Ordering::Relaxed);
            // This is how a `Pack` fails its receive too. It runs no panic hook.
            std::panic::resume_unwind(Box::new(()));
        }
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.conversion.unpack(offset, bytes);
    }
}

/// # Safety
/// The datatype is a live generic one, and the buffer and the count are what it expects.
#[inline(never)]
pub unsafe fn buffer(
    (buffer, count): (*const c_void, usize),
    datatype: ucp_datatype_t,
    direction: Direction,
) -> Outcome<Buffer> {
    // SAFETY: passed on to the caller.
    let (ops, state, len) = unsafe {
        let Generic { ops, context } = *given(address_of(datatype).as_ref(), "datatype")?;
        let packed_size = given(ops.packed_size, "packed_size")?;
        let state = match direction {
            Direction::Send => {
                given(ops.pack.and(ops.start_pack), "pack or start_pack")?(context, buffer, count)
            }
            Direction::Recv | Direction::Read => {
                let start = given(ops.unpack.and(ops.start_unpack), "unpack or start_unpack")?;
                start(context, buffer.cast_mut(), count)
            }
        };
        (ops, state, packed_size(state))
    };
    Ok(Buffer::Generic(Arc::new(Conversion { ops, state, len, status: AtomicI8::new(UCS_OK) })))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: Option<&ucp_generic_dt_ops_t>,
    context: *mut c_void,
    datatype: Option<&mut MaybeUninit<ucp_datatype_t>>,
) -> ucs_status_t {
    guard(|| {
        let (ops, datatype) = (*given(ops, "ops")?, given(datatype, "datatype_p")?);
        let address = Box::into_raw(Box::new(Generic { ops, context })).expose_provenance();
        datatype.write(address as u64 | UCP_DATATYPE_GENERIC);
        Ok(UCS_OK)
    })
}

/// The other classes own nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: by the contract, `ucp_dt_create_generic` made it and it is not used again.
        drop(unsafe { Box::from_raw(address_of(datatype)) });
    }
}
