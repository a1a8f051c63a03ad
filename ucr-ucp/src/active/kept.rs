//! The data of active messages that handlers have been given for keeping.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;

use ucr::{ActiveMessage, RecvBuffer, SendBuffer};

use crate::abi::*;
use crate::boundary::guard;
use crate::datatype::Buffer;
use crate::options::{Direction, Options};
use crate::request::{Info, NO_INFO};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, enter};

/// A payload in memory of the library's, with an address of its own even if it is empty.
pub struct Bytes {
    /// Padding, and then the payload if that has come.
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Bytes {
    /// Room for `len` bytes. The alignment is a power of two.
    pub fn new(len: usize, alignment: usize) -> Outcome<Self> {
        let mut storage = Vec::<u8>::new();
        storage.try_reserve_exact(len.saturating_add(alignment)).map_err(|error| {
            Failure::new(UCS_ERR_NO_MEMORY, format_args!("a message of {len} bytes: {error}"))
        })?;
        let start = storage.as_ptr().addr().wrapping_neg() & (alignment - 1);
        storage.resize(start, 0);
        Ok(Self { storage, start, len })
    }

    /// A message's payload, wherever that is now.
    pub async fn gather(message: ActiveMessage, alignment: usize) -> Outcome<Self> {
        let room = Self::new(message.len(), alignment)?;
        let (received, bytes) = message.irecv(room).await;
        Ok(received.map(|_| bytes)?)
    }

    pub fn copy_of(payload: &[u8], alignment: usize) -> Outcome<Self> {
        let mut bytes = Self::new(payload.len(), alignment)?;
        bytes.storage.extend_from_slice(payload);
        Ok(bytes)
    }

    /// The address that the client is given, and may write through.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.storage.as_mut_ptr().wrapping_add(self.start)
    }
}

// SAFETY: the bytes are a vector's, which never grows beyond the capacity that it starts with.
unsafe impl SendBuffer for Bytes {
    fn as_bytes(&self) -> &[u8] {
        &self.storage[self.start..]
    }
}

// SAFETY: as above, and the room lies within that capacity.
unsafe impl RecvBuffer for Bytes {
    fn room(&mut self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), self.len)
    }

    unsafe fn set_filled(&mut self, len: usize) -> bool {
        // SAFETY: the padding is initialized, and the caller vouches for the rest.
        unsafe { self.storage.set_len(self.start + len) };
        true
    }
}

pub enum Data {
    Here(Bytes),
    /// The client has the box's address as a descriptor.
    AtSender(Box<ActiveMessage>),
}

/// By the address that the client has.
#[derive(Default)]
pub struct Kept(RefCell<BTreeMap<*mut c_void, Data>>);

impl Kept {
    pub fn add(&self, mut data: Data) -> *mut c_void {
        let address = match &mut data {
            Data::Here(bytes) => bytes.as_mut_ptr().cast(),
            Data::AtSender(message) => (&raw mut **message).cast(),
        };
        self.0.borrow_mut().insert(address, data);
        address
    }

    fn take(&self, address: *mut c_void) -> Option<Data> {
        self.0.borrow_mut().remove(&address)
    }

    /// Lets go of data that the client has not received, and tells whether there was any. Unless it
    /// `is_refused`, the sender hears of no failure.
    pub fn release(&self, address: *mut c_void, is_refused: bool) -> bool {
        match self.take(address) {
            Some(Data::AtSender(message)) if !is_refused => drop(message.irecv(Vec::<u8>::new())),
            data => return data.is_some(),
        }
        true
    }
}

fn not_kept() -> Failure {
    Failure::invalid("no handler has kept an active message's data at this address")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Option<&Handle>, data: *mut c_void) {
    guard(|| enter(worker)?.inbox.kept.release(data, false).then_some(()).ok_or_else(not_kept));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&Handle>,
    descriptor: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract. The caller lends the buffer until the request completes.
    guard(|| unsafe {
        let (worker, options) = (enter(worker)?, Options::read(param, Direction::Read)?);
        let buffer = Buffer::new((buffer, count), &options)?;
        let outcome = match worker.inbox.kept.take(descriptor) {
            Some(Data::AtSender(message)) => {
                let (data, conversion) = buffer.into_parts();
                let post = |token| Ok(message.post_recv(data, token)?);
                return worker.start(&options, conversion, post, |_| None);
            }
            Some(Data::Here(bytes)) => match buffer.store(0, bytes.as_bytes()) {
                length if length == bytes.len => Ok(Info { length, ..NO_INFO }),
                _ => Err(Failure(UCS_ERR_MESSAGE_TRUNCATED)),
            },
            None => Err(not_kept()),
        };
        worker.done(&options, buffer.conversion(), outcome)
    })
}
