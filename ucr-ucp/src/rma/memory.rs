//! Memory that peers may reach.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;

use ucr::{Access, Region};

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::context::Context;
use crate::options::check_memory_type;
use crate::status::{Failure, Outcome};

/// What a `ucp_mem_h` points to. It never changes, so any thread may use it.
pub struct Memory {
    /// `None` if it is empty.
    pub region: Option<Region>,
    /// Where the client has the region's first byte.
    pub base: *mut u8,
    pub access: Access,
    /// What the client has asked for, which may start a few bytes later.
    start: *mut u8,
    len: usize,
    /// Dropped after the region.
    _fixed: Option<FixedPages>,
}

/// Pages that have taken the place of whatever the client had mapped at their address.
struct FixedPages(*mut c_void, usize);

impl FixedPages {
    /// Shows a region's pages at `address` too, which works only if peers can map them.
    ///
    /// # Safety
    /// The client has given up that range.
    unsafe fn alias(region: &Region, address: *mut c_void) -> Option<Self> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: an old size of 0 leaves the region's own mapping as it is.
        let mapped =
            unsafe { libc::mremap(region.as_ptr().cast(), 0, region.len(), flags, address) };
        (mapped == address).then(|| Self(address, region.len()))
    }

    /// # Safety
    /// As for [`Self::alias`].
    unsafe fn private(address: *mut c_void, len: usize) -> Outcome<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: passed on to the caller.
        if unsafe { libc::mmap(address, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) }
            == address
        {
            return Ok(Self(address, len));
        }
        let cause = io::Error::last_os_error();
        let status = if cause.kind() == io::ErrorKind::InvalidInput {
            UCS_ERR_INVALID_PARAM
        } else {
            UCS_ERR_NO_MEMORY
        };
        Err(Failure::new(status, format_args!("cannot map {len} bytes at {address:p}: {cause}")))
    }
}

impl Drop for FixedPages {
    fn drop(&mut self) {
        // SAFETY: the range is this value's, and no region refers to it any more.
        unsafe { libc::munmap(self.0, self.1) };
    }
}

impl Memory {
    /// # Safety
    /// The bytes stay valid until it is dropped.
    unsafe fn register(
        engine: &ucr::Context,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Outcome<Self> {
        // The engine aligns atomic words by their offset. The bytes before share a word with the first.
        let skipped = start.addr() % size_of::<u64>();
        let (base, total) = (start.wrapping_sub(skipped), len.checked_add(skipped));
        let total = total.filter(|&total| base.addr().checked_add(total).is_some());
        let total = total.ok_or_else(|| Failure::invalid("the length of the memory overflows"))?;
        // SAFETY: passed on to the caller.
        let region = Some(unsafe { engine.register(base, total, access) }?);
        Ok(Self { region, base, access, start, len, _fixed: None })
    }

    /// # Safety
    /// The client has given up the range at `fixed`, if there is one.
    unsafe fn allocate(
        engine: &ucr::Context,
        fixed: Option<*mut c_void>,
        len: usize,
        access: Access,
    ) -> Outcome<Self> {
        let region = engine.region(len, access)?;
        // SAFETY: passed on to the caller. The private pages outlast their region.
        let (base, _fixed) = unsafe {
            match fixed.map(|address| (address, FixedPages::alias(&region, address))) {
                None => (region.as_ptr(), None),
                Some((address, Some(pages))) => (address.cast(), Some(pages)),
                Some((address, None)) => {
                    drop(region);
                    let _fixed = Some(FixedPages::private(address, len)?);
                    return Ok(Self {
                        _fixed,
                        ..Self::register(engine, address.cast(), len, access)?
                    });
                }
            }
        };
        Ok(Self { region: Some(region), base, access, start: base, len, _fixed })
    }
}

fn access_of(protection: Option<u32>) -> Access {
    let allows = |bit| protection.is_none_or(|bits| bits & bit != 0);
    match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Access::all(),
        (true, false) => Access::READ,
        (false, true) => Access::WRITE,
        (false, false) => Access::empty(),
    }
}

/// The flags that are not read here are hints about when pages are pinned.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: Option<&Context>,
    params: *const ucp_mem_map_params_t,
    handle: Option<&mut MaybeUninit<Box<Memory>>>,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask, and the client vouches for the range.
    guard(|| unsafe {
        let (engine, handle) = (&given(context, "context")?.engine, given(handle, "memh_p")?);
        not_null(params, "params")?;
        if (*params).field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER != 0 {
            return Err(Failure::unsupported("importing another process's memory handle"));
        }
        field!(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type)
            .map_or(Ok(()), check_memory_type)?;
        let len = given(field!(params, UCP_MEM_MAP_PARAM_FIELD_LENGTH, length), "length")?;
        let address = field!(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address).unwrap_or_default();
        let flags = field!(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let access = access_of(field!(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot));
        let has = |bits| flags & bits == bits;
        let fixed = Some(address).filter(|it| has(UCP_MEM_MAP_FIXED) && !it.is_null());
        let memory = if len == 0 {
            let (base, start) = Default::default();
            Memory { region: None, base, access, start, len, _fixed: None }
        } else if has(UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_LOCK) {
            return Err(Failure::invalid(
                "UCP_MEM_MAP_NONBLOCK and UCP_MEM_MAP_LOCK exclude each other",
            ));
        } else if has(UCP_MEM_MAP_ALLOCATE) {
            Memory::allocate(engine, fixed, len, access)?
        } else if address.is_null() || fixed.is_some() {
            return Err(Failure::invalid("a null or a fixed address needs UCP_MEM_MAP_ALLOCATE"));
        } else {
            Memory::register(engine, address.cast(), len, access)?
        };
        handle.write(memory.into());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: *mut c_void, memory: Option<Box<Memory>>) -> ucs_status_t {
    guard(|| given(memory, "memh").map(|_| UCS_OK))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_query(
    memory: Option<&Memory>,
    attr: *mut ucp_mem_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let memory = given(memory, "memh")?;
        answer!(attr,
            UCP_MEM_ATTR_FIELD_ADDRESS => address = memory.start.cast(),
            UCP_MEM_ATTR_FIELD_LENGTH => length = memory.len,
            UCP_MEM_ATTR_FIELD_MEM_TYPE => mem_type = UCS_MEMORY_TYPE_HOST,
        );
        Ok(UCS_OK)
    })
}

/// Memory that ucr allocates has its pages from the start, so advice leaves nothing to do but check it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_advise(
    _context: *mut c_void,
    memory: Option<&Memory>,
    params: *const ucp_mem_advise_params_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let memory = given(memory, "memh")?;
        not_null(params, "params")?;
        let address =
            given(field!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS, address), "address")?;
        let len = given(field!(params, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH, length), "length")?;
        let advice = given(field!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE, advice), "advice")?;
        let end =
            address.addr().checked_sub(memory.start.addr()).and_then(|at| at.checked_add(len));
        if end.is_none_or(|end| end > memory.len) {
            return Err(Failure::invalid("the advice is for a range outside the memory"));
        } else if !matches!(advice, UCP_MADV_NORMAL | UCP_MADV_WILLNEED) {
            return Err(Failure::invalid(format_args!("{advice} is no advice")));
        }
        Ok(UCS_OK)
    })
}

unsupported! {
    (): ucp_mem_print_info;
}
