//! Worker addresses. `ucp_ep_create` is given no length, so two bytes of it precede ucr's address.

use std::ffi::c_void;

use ucr::Address;

use crate::abi::*;
use crate::status::{Failure, Outcome};

const PREFIX: usize = size_of::<u16>();

/// MPICH copies this much from an address, whatever its length.
const STORAGE: usize = 4096;

/// MPICH writes an address in hexadecimal into a port's name, which has 256 characters in all.
const MOST_IN_PORT_NAME: usize = 114;

/// An address that fits an MPI port's name when it is exported.
pub fn for_port_name(address: &Address) -> Address {
    let short = address.shortened(MOST_IN_PORT_NAME - PREFIX);
    if short != *address {
        tracing::info!("advertising only {short:?}; choose interfaces with UCX_NET_DEVICES");
    }
    short
}

/// A copy for `ucp_worker_release_address` to free, and its length.
pub fn export(address: &Address) -> (*mut u8, usize) {
    let bytes = address.to_bytes();
    let mut storage = Box::new([0; STORAGE]);
    storage[..PREFIX].copy_from_slice(&(bytes.len() as u16).to_le_bytes());
    storage[PREFIX..][..bytes.len()].copy_from_slice(&bytes);
    (Box::into_raw(storage).cast(), PREFIX + bytes.len())
}

/// # Safety
/// `exported` points to a whole copy of what `export` made.
pub unsafe fn import(exported: *const u8) -> Outcome<Address> {
    // SAFETY: such a copy starts with the length of the rest.
    let bytes = unsafe {
        let len = u16::from_le_bytes(exported.cast::<[u8; PREFIX]>().read());
        std::slice::from_raw_parts(exported.add(PREFIX), len.into())
    };
    Address::from_bytes(bytes).map_err(|error| Failure::new(UCS_ERR_INVALID_ADDR, error))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(
    _worker: *mut c_void,
    address: Option<Box<[u8; STORAGE]>>,
) {
    drop(address);
}

unsupported! {
    ucs_status_t: ucp_worker_address_query;
}
