//! libibverbs as a table of functions: loaded at run time, or linked with the `rdma-sys` feature.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::abi::*;
use super::fault::Fault;

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        $(#[since = $version:literal] $newer:ident($($parameter:ty),*) -> $value:ty;)*
    ) => {
        #[derive(Clone, Copy)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(
                #[doc = concat!("Missing before rdma-core ", $version, ".")]
                pub $newer: Option<unsafe extern "C" fn($($parameter),*) -> $value>,
            )*
        }

        #[cfg(feature = "rdma-sys")]
        fn load() -> Result<Library, Fault> {
            // The rdma-sys crate makes the linker bring these in.
            unsafe extern "C" {
                $(fn $name($(_: $argument),*) $(-> $result)?;)*
                $(fn $newer($(_: $parameter),*) -> $value;)*
            }
            Ok(Library { $($name,)* $($newer: Some($newer),)* })
        }

        #[cfg(not(feature = "rdma-sys"))]
        fn load() -> Result<Library, Fault> {
            let missing = |error: libloading::Error| {
                Fault::new(super::Cause::NoLibrary, format!("libibverbs does not load ({error})"))
            };
            if crate::sys::foreign::is_program_static() {
                let text = "a statically linked program cannot load libibverbs; link it dynamically";
                return Err(Fault::new(super::Cause::NoLibrary, text));
            }
            // SAFETY: libibverbs' initializers have no preconditions. It is never unloaded, so its
            // functions stay valid, and their types are the ones in verbs.h.
            unsafe {
                let library = libloading::Library::new("libibverbs.so.1").map_err(missing)?;
                let library = std::mem::ManuallyDrop::new(library);
                Ok(Library {
                    $($name: *library.get(stringify!($name).as_bytes()).map_err(missing)?,)*
                    $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|found| *found),)*
                })
            }
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(u32) -> *const c_char;
    ibv_wc_status_str(u32) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, u32, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    #[since = "25"] ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    #[since = "28"] ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    #[since = "35"] ibv_is_fork_initialized() -> u32;
}

/// Whether registered memory is safe across `fork`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkStatus {
    /// It is not: the kernel needs `ibv_fork_init`, and nobody called it.
    Disabled,
    /// Somebody called `ibv_fork_init`.
    Enabled,
    /// The kernel copies pinned pages by itself.
    Unneeded,
}

impl Library {
    /// The process's copy, loaded at the first call.
    pub fn get() -> Result<&'static Self, Fault> {
        static LIBRARY: OnceLock<Result<Library, Fault>> = OnceLock::new();
        LIBRARY.get_or_init(|| crate::sys::foreign::call(load)).as_ref().map_err(Fault::clone)
    }

    pub fn fork_status(&self) -> Option<ForkStatus> {
        // SAFETY: it takes no arguments and changes nothing.
        match unsafe { self.ibv_is_fork_initialized?() } {
            IBV_FORK_DISABLED => Some(ForkStatus::Disabled),
            IBV_FORK_ENABLED => Some(ForkStatus::Enabled),
            IBV_FORK_UNNEEDED => Some(ForkStatus::Unneeded),
            _ => None,
        }
    }
}

/// Asks libibverbs about `fork`, changing nothing. `None` if it is missing or too old to say.
pub fn fork_status() -> Option<ForkStatus> {
    Library::get().ok()?.fork_status()
}

/// Calls `ibv_fork_init`, which affects the whole process. Says whether it succeeded.
pub fn fork_init() -> bool {
    // SAFETY: it takes no arguments, and fails cleanly if memory was registered before.
    Library::get().is_ok_and(|library| unsafe { (library.ibv_fork_init)() } == 0)
}
