//! Finds `libpmix`, and declares the part of it that ucr calls.

use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, iter};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use ucr_transports::sys::foreign;

use crate::error::Result;
use crate::job::card::job_error;
use crate::job::launch::ancestry::ancestors;

const LIBRARY: &str = "libpmix.so.2";
/// Open MPI 4 by default builds its PMIx into this plugin, and installs no library.
const EMBEDDED: &str = "mca_pmix_pmix3x.so";

// The values and layouts of pmix_common.h.
pub const SUCCESS: c_int = 0;
pub const OPERATION_SUCCEEDED: c_int = -157;
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;
pub const TYPE_BOOL: u16 = 1;
pub const TYPE_UINT32: u16 = 14;
pub const TYPE_BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub uint32: u32,
    pub bytes: ByteObject,
    /// The union's largest member, `pmix_envar_t`.
    _largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ByteObject {
    pub start: *const u8,
    pub len: usize,
}

#[repr(C)]
pub struct Info {
    pub key: [u8; 512],
    pub flags: u32,
    pub value: Value,
}

type OnFence = unsafe extern "C" fn(c_int, *mut c_void);
type OnValue = unsafe extern "C" fn(c_int, *mut Value, *mut c_void);
type Key = *const c_char;

#[derive(Clone)]
pub struct Functions {
    pub init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    pub finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    pub abort: unsafe extern "C" fn(c_int, *const c_char, *const Proc, usize) -> c_int,
    pub put: unsafe extern "C" fn(u8, Key, *mut Value) -> c_int,
    pub commit: unsafe extern "C" fn() -> c_int,
    pub fence_nb:
        unsafe extern "C" fn(*const Proc, usize, *const Info, usize, OnFence, *mut c_void) -> c_int,
    pub get: unsafe extern "C" fn(*const Proc, Key, *const Info, usize, *mut *mut Value) -> c_int,
    pub get_nb:
        unsafe extern "C" fn(*const Proc, Key, *const Info, usize, OnValue, *mut c_void) -> c_int,
    pub error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Functions {
    /// Prefers the copy that belongs to the launcher, which surely speaks its server's protocol.
    pub fn load() -> Result<Self> {
        if foreign::is_program_static() {
            return Err(job_error(format!(
                "the launcher speaks PMIx, but a statically linked program cannot load {LIBRARY}. \
                 Link it dynamically"
            )));
        }
        let named = env::var_os("OMPI_LIBDIR_LOC").map(|dir| PathBuf::from(dir).join(LIBRARY));
        let is_pmix = |name: &str| name.starts_with(LIBRARY) || name == EMBEDDED;
        let mapped = iter::once_with(|| ancestors().iter().find_map(|it| it.mapped_file(is_pmix)));
        let mut own = named.into_iter().chain(mapped.flatten());
        let open = |path: &Path| foreign::call(|| Self::open(path));
        // In a container the launcher's copy may be missing, or lack what it depends on.
        let own = own.find_map(|path| open(&path).ok());
        own.map_or_else(|| open(LIBRARY.as_ref()), Ok).map_err(|cause| {
            job_error(format!(
                "the launcher speaks PMIx, but {LIBRARY} cannot be loaded: {cause}. Install it, or \
                 add its directory to LD_LIBRARY_PATH"
            ))
            .caused_by(cause)
        })
    }

    fn open(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: libpmix may be loaded at any time, and the signatures are those of pmix.h. It is
        // never unloaded, so they stay valid. Its plugins need its symbols to be global.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                get_nb: *library.get(b"PMIx_Get_nb")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}
