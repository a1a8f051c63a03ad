//! Keys: what opens one process's memory to another.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use ucr::{Access, Key, PeerId, RemoteWindow};

use super::memory::Memory;
use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::endpoint::Endpoint;
use crate::status::{Failure, Outcome};
use crate::worker::Owner;

/// A packed key: the address, the length, the rights, the length of ucr's key, and that. Unpacking is
/// given no length.
type Packed = [u8; FIXED_PART + 64];

const FIXED_PART: usize = 18;

/// What a `ucp_rkey_h` points to.
pub struct RemoteKey {
    /// `None` once that is destroyed, which some clients do first.
    worker: Cell<Option<Owner>>,
    /// `None` then too, and for empty memory.
    window: RefCell<Option<RemoteWindow>>,
    key: Option<Key>,
    /// `ucp_rkey_ptr` has waited for the owner's answer.
    is_answered: Cell<bool>,
    peer: PeerId,
    /// The owner's address of the window's first byte.
    base: u64,
}

/// The keys that have been unpacked on a worker, and hold handles of its engine.
#[derive(Default)]
pub struct Keys(RefCell<BTreeSet<NonNull<RemoteKey>>>);

impl Drop for Keys {
    fn drop(&mut self) {
        for key in self.0.get_mut().iter() {
            // SAFETY: a key leaves the set before it is freed.
            let key = unsafe { key.as_ref() };
            key.worker.set(None);
            key.window.take();
        }
    }
}

#[cold]
fn outside(address: u64, len: usize) -> Failure {
    let cause = format_args!("{len} bytes at {address:#x} lie outside the memory of the key");
    Failure::new(UCS_ERR_INVALID_ADDR, cause)
}

impl RemoteKey {
    /// The window that has these bytes, and their offset in it.
    #[inline(always)]
    fn window_at(&self, address: u64, len: usize) -> Option<(Ref<'_, RemoteWindow>, usize)> {
        let offset = address.wrapping_sub(self.base) as usize;
        let holds = |window: &&RemoteWindow| offset <= window.len() && len <= window.len() - offset;
        let window = Ref::filter_map(self.window.borrow(), |it| it.as_ref().filter(holds));
        Some((window.ok()?, offset))
    }

    #[inline(always)]
    fn locate(&self, address: u64, len: usize) -> Outcome<(Ref<'_, RemoteWindow>, usize)> {
        self.window_at(address, len).ok_or_else(|| outside(address, len))
    }

    /// [`Self::reach`] for a quick way, which leaves a failure and its log to the whole one.
    #[inline(always)]
    pub fn find(
        &self,
        endpoint: &Endpoint,
        address: u64,
        len: usize,
    ) -> Option<(Ref<'_, RemoteWindow>, usize)> {
        self.window_at(address, len).filter(|_| self.peer == endpoint.engine.id())
    }

    /// [`Self::locate`] for an operation on an endpoint.
    #[inline(always)]
    pub fn reach(
        &self,
        endpoint: &Endpoint,
        address: u64,
        len: usize,
    ) -> Outcome<(Ref<'_, RemoteWindow>, usize)> {
        if self.peer != endpoint.engine.id() {
            return Err(Failure::invalid("the key was unpacked for another peer or worker"));
        }
        self.locate(address, len)
    }
}

fn pack(
    memory: Option<&Memory>,
    buffer: Option<&mut MaybeUninit<Box<Packed>>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> Outcome<ucs_status_t> {
    let (memory, buffer) = (given(memory, "memh")?, given(buffer, "buffer_p")?);
    let (len, key) =
        memory.region.as_ref().map_or((0, Vec::new()), |it| (it.len(), it.key().to_bytes()));
    let words = [memory.base.expose_provenance(), len].map(|word| (word as u64).to_le_bytes());
    let bytes = [words.as_flattened(), &[memory.access.bits(), key.len() as u8], &key].concat();
    given(size, "size_p")?.write(bytes.len());
    buffer.write(Box::new([0; _]))[..bytes.len()].copy_from_slice(&bytes);
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: *mut c_void,
    memory: Option<&Memory>,
    buffer: Option<&mut MaybeUninit<Box<Packed>>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    guard(|| pack(memory, buffer, size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_pack(
    memory: Option<&Memory>,
    params: *const ucp_memh_pack_params_t,
    buffer: Option<&mut MaybeUninit<Box<Packed>>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    guard(|| {
        not_null(params, "params")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        match unsafe { field!(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags) } {
            None | Some(0) => pack(memory, buffer, size),
            Some(_) => Err(Failure::unsupported("exporting a memory handle")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(buffer: Option<Box<Packed>>) {
    drop(buffer);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(buffer: Option<Box<Packed>>, _params: *const c_void) {
    drop(buffer);
}

/// It costs no traffic, since a job unpacks the keys of peers that it never reaches.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: Option<&Endpoint>,
    packed: *const u8,
    handle: Option<&mut MaybeUninit<NonNull<RemoteKey>>>,
) -> ucs_status_t {
    guard(|| {
        let (endpoint, handle) = (given(endpoint, "ep")?, given(handle, "rkey_p")?);
        let worker = endpoint.worker.lock();
        not_null(packed, "rkey_buffer")?;
        // SAFETY: by the contract it is a whole copy of what `pack` made, which says how long it is.
        let ([base, len], access, key) = unsafe {
            let [access, key_len] = packed.add(FIXED_PART - 2).cast::<[u8; 2]>().read();
            let key = std::slice::from_raw_parts(packed.add(FIXED_PART), key_len.into());
            (packed.cast::<[[u8; 8]; 2]>().read().map(u64::from_le_bytes), access, key)
        };
        let key = (len > 0).then(|| Key::from_bytes(key)).transpose()?;
        let open = |key| {
            endpoint.engine.open_lazily(key, len as usize, Access::from_bits_truncate(access))
        };
        let (window, peer) = (key.as_ref().map(open).into(), endpoint.engine.id());
        let (owner, is_answered) = (Some(endpoint.worker).into(), false.into());
        let key = RemoteKey { worker: owner, window, key, is_answered, peer, base };
        worker.keys.0.borrow_mut().insert(*handle.write(Box::leak(Box::new(key)).into()));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_destroy(handle: Option<NonNull<RemoteKey>>) {
    // SAFETY: by the contract, `ucp_ep_rkey_unpack` made it and it is not used again.
    guard(|| unsafe {
        let handle = given(handle, "rkey")?;
        let worker = handle.as_ref().worker.get();
        let locked = worker.as_ref().map(|worker| worker.lock());
        locked.as_ref().map(|worker| worker.keys.0.borrow_mut().remove(&handle));
        drop(Box::from_raw(handle.as_ptr()));
        Ok(())
    });
}

/// Only the owner's answer tells whether there is a mapping, so the first call waits for that.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(
    remote: Option<&RemoteKey>,
    address: u64,
    pointer: Option<&mut MaybeUninit<*mut u8>>,
) -> ucs_status_t {
    guard(|| {
        let (remote, pointer) = (given(remote, "rkey")?, given(pointer, "addr_p")?);
        let worker = given(remote.worker.get(), "the key's worker")?;
        let worker = worker.lock();
        let (window, offset) =
            remote.locate(address, 0).map(|(it, offset)| (it.clone(), offset))?;
        if !remote.is_answered.get() && window.access().contains(Access::READ) {
            // Any operation has the key presented, and this one changes nothing.
            worker.hushed(|| window.get(0, &mut [0_u8]))?;
            remote.is_answered.set(true);
        }
        let is_own = || window.endpoint().lanes().message == Some(ucr::Lane::Loopback);
        let own = || is_own().then(|| ptr::with_exposed_provenance_mut(remote.base as usize));
        // Clients ask in order to choose another way, so this is no error for the log.
        let start = window.as_ptr().or_else(own).ok_or(Failure(UCS_ERR_UNREACHABLE))?;
        pointer.write(start.wrapping_add(offset));
        Ok(UCS_OK)
    })
}

/// Keys are equal only if they open the same memory of the same peer.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: *mut c_void,
    first: Option<&RemoteKey>,
    second: Option<&RemoteKey>,
    _params: *const c_void,
    result: Option<&mut MaybeUninit<c_int>>,
) -> ucs_status_t {
    guard(|| {
        let identity = |it: &RemoteKey| (it.peer, it.key.as_ref().map(Key::to_bytes));
        let order = identity(given(first, "rkey1")?).cmp(&identity(given(second, "rkey2")?));
        given(result, "result")?.write(order as c_int);
        Ok(UCS_OK)
    })
}
