//! Atomic operations.

use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use ucr::{Atomic, Word};

use super::RemoteKey;
use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::datatype;
use crate::endpoint::{Effect, Endpoint};
use crate::options::{Direction, Options};
use crate::request;
use crate::status::{Failure, Outcome};

/// The word that an operation is on.
type Target<'a> = (Option<&'a Endpoint>, u64, Option<&'a RemoteKey>);

/// The code in `ucp_atomic_op_t`, the operand, and the word for the old value. That holds the new
/// value of a compare-and-swap, whose operand is the expected one.
type Operation<W> = (c_uint, W, Option<NonNull<c_void>>);

/// # Safety
/// The word for the old value is lent until the request completes.
#[inline(always)]
unsafe fn update<W: Word>(
    (endpoint, address, key): Target,
    (code, operand, reply): Operation<W>,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let _locked = endpoint.worker.lock();
    let atomic = match code {
        UCP_ATOMIC_OP_ADD => Atomic::Add(operand),
        UCP_ATOMIC_OP_AND => Atomic::And(operand),
        UCP_ATOMIC_OP_OR => Atomic::Or(operand),
        UCP_ATOMIC_OP_XOR => Atomic::Xor(operand),
        UCP_ATOMIC_OP_SWAP => Atomic::Swap(operand),
        UCP_ATOMIC_OP_CSWAP => {
            // SAFETY: passed on to the caller.
            let new = unsafe { given(reply, "reply_buffer")?.cast().read_unaligned() };
            Atomic::CompareSwap { expected: operand, new }
        }
        _ => return Err(Failure::invalid("the opcode is no atomic operation")),
    };
    let (window, offset) = given(key, "rkey")?.reach(endpoint, address, size_of::<W>())?;
    let effect = reply.map_or(Effect::OneSided, |word| Effect::Fetch(word, size_of::<W>() as u8));
    let request = endpoint.start_one_sided(
        options,
        effect,
        #[inline(always)]
        |token| window.post_atomic(offset, atomic, token),
    )?;
    // As in UCX, one that gives nothing back is done as soon as it has its operand. OSHMEM would
    // not free a request.
    if reply.is_none() && !options.always_request && options.storage.is_none() {
        // SAFETY: the request has just been made.
        return unsafe { request::detach(request) }.map(|_| ptr::null_mut());
    }
    Ok(request)
}

/// The same for a word of `width` bytes.
///
/// # Safety
/// As for [`update`].
#[inline(always)]
unsafe fn update_sized(
    target: Target,
    (code, operand, reply): Operation<u64>,
    width: usize,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    // SAFETY: passed on to the caller.
    unsafe {
        match width {
            4 => update(target, (code, operand as u32, reply), options),
            8 => update(target, (code, operand, reply), options),
            _ => Err(Failure::invalid("an atomic operation is on one word of 4 or 8 bytes")),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: Option<&Endpoint>,
    code: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract, which gives the operand the datatype's size.
    guard(|| unsafe {
        let options = Options::read(param, Direction::Send)?;
        not_null(operand, "buffer")?;
        let reply = match (*param).op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER {
            0 => None,
            _ => Some(given(NonNull::new((*param).reply_buffer), "reply_buffer")?),
        };
        let width = datatype::element_size(options.datatype).filter(|_| count == 1).unwrap_or(0);
        let operand = match width {
            4 => operand.cast::<u32>().read_unaligned().into(),
            8 => operand.cast::<u64>().read_unaligned(),
            _ => 0,
        };
        update_sized((endpoint, address, key), (code, operand, reply), width, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_post(
    endpoint: Option<&Endpoint>,
    code: c_uint,
    operand: u64,
    width: usize,
    address: u64,
    key: Option<&RemoteKey>,
) -> ucs_status_t {
    let code = match code {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => c_uint::MAX,
    };
    // SAFETY: it has no word for the old value.
    guard(|| unsafe {
        update_sized((endpoint, address, key), (code, operand, None), width, &Options::default())
            .map(|_| UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: Option<&Endpoint>,
    code: c_uint,
    operand: u64,
    result: Option<NonNull<c_void>>,
    width: usize,
    address: u64,
    key: Option<&RemoteKey>,
    callback: Option<ucp_send_callback_t>,
) -> ucs_status_ptr_t {
    let code = match code {
        UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
        UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
        UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
        _ => c_uint::MAX,
    };
    // SAFETY: by the contract.
    guard(|| unsafe {
        let operation = (code, operand, Some(given(result, "result")?));
        let options = Options::send(datatype::BYTES, callback);
        update_sized((endpoint, address, key), operation, width, &options)
    })
}

/// Exports the blocking calls of UCP's first version, for one width.
macro_rules! blocking {
    ($word:ty: $add:ident $fetch_add:ident $swap:ident $compare_swap:ident) => {
        blocking!($word: $add UCP_ATOMIC_OP_ADD);
        blocking!($word: $fetch_add UCP_ATOMIC_OP_ADD, result);
        blocking!($word: $swap UCP_ATOMIC_OP_SWAP, result);
        blocking!($word: $compare_swap UCP_ATOMIC_OP_CSWAP, result, new);
    };
    ($word:ty: $name:ident $code:ident $(, $result:ident $(, $new:ident)?)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            endpoint: Option<&Endpoint>,
            operand: $word,
            $($($new: $word,)?)?
            address: u64,
            key: Option<&RemoteKey>,
            $($result: Option<NonNull<$word>>)?
        ) -> ucs_status_t {
            // SAFETY: by the contract. The request is this function's own.
            guard(|| unsafe {
                let reply = None$(.or(Some({
                    let word = given($result, "result")?;
                    $(word.write($new);)?
                    word.cast()
                })))?;
                let target = (endpoint, address, key);
                request::wait(update(target, ($code, operand, reply), &Options::default())?)
            })
        }
    };
}

blocking!(u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32);
blocking!(u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64);
