//! The context, and the version.

use std::ffi::c_uint;
use std::mem::MaybeUninit;

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::config::Settings;
use crate::request;
use crate::status::Failure;

/// MPICH does not start without `UCP_FEATURE_RMA`, and uses active messages in its place once
/// `ucp_mem_map` declines.
const FEATURES: u64 = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA;

/// What a `ucp_context_h` points to. It never changes, so any thread may use it.
pub struct Context {
    pub engine: ucr::Context,
    pub requests: request::Shape,
    pub buffered_below: usize,
}

type Number<'a> = Option<&'a mut MaybeUninit<c_uint>>;

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Number, minor: Number, release: Number) {
    for (place, value) in [(major, UCP_API_MAJOR), (minor, UCP_API_MINOR), (release, 0)] {
        if let Some(place) = place {
            place.write(value);
        }
    }
}

/// Field masks make every minor version compatible. The fields that are not read here are hints.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    major: c_uint,
    _minor: c_uint,
    params: *const ucp_params_t,
    config: Option<&Settings>,
    context: Option<&mut MaybeUninit<Box<Context>>>,
) -> ucs_status_t {
    guard(|| {
        let config = config.map_or_else(crate::config::read, |config| Ok(config.clone()))?;
        let context = given(context, "context_p")?;
        not_null(params, "params")?;
        if major != UCP_API_MAJOR {
            return Err(Failure::unsupported(format_args!("version {major} of UCP")));
        }
        // SAFETY: by the contract, the struct has the fields of its mask.
        let (features, size, init, cleanup) = unsafe {
            (
                field!(params, UCP_PARAM_FIELD_FEATURES, features).unwrap_or(0),
                field!(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size).unwrap_or(0),
                field!(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init).flatten(),
                field!(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup).flatten(),
            )
        };
        if features == 0 {
            return Err(Failure::invalid("ucp_init needs at least one feature"));
        } else if features & !FEATURES != 0 {
            return Err(Failure::declined(format_args!("features {:#x}", features & !FEATURES)));
        }
        let requests = request::Shape::new(size, init, cleanup)?;
        let engine = ucr::Context::with_config(config.engine()?)?;
        let buffered_below = config.buffered_below();
        context.write(Box::new(Context { engine, requests, buffered_below }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Option<Box<Context>>) {
    guard(|| given(context, "context").map(drop));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(
    context: Option<&Context>,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    const KNOWN: u64 =
        UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_THREAD_MODE | UCP_ATTR_FIELD_MEMORY_TYPES;
    guard(|| {
        given(context, "context")?;
        not_null(attr, "attr")?;
        // SAFETY: by the contract, the struct has the fields of its mask.
        unsafe {
            let mask = (*attr).field_mask;
            if mask & !KNOWN != 0 {
                return Err(Failure::unsupported(format_args!(
                    "context fields {:#x}",
                    mask & !KNOWN
                )));
            }
            if mask & UCP_ATTR_FIELD_REQUEST_SIZE != 0 {
                (*attr).request_size = request::HEADER_SIZE;
            }
            if mask & UCP_ATTR_FIELD_THREAD_MODE != 0 {
                (*attr).thread_mode = UCS_THREAD_MODE_MULTI;
            }
            if mask & UCP_ATTR_FIELD_MEMORY_TYPES != 0 {
                (*attr).memory_types = 1 << UCS_MEMORY_TYPE_HOST;
            }
        }
        Ok(UCS_OK)
    })
}

/// Open MPI parses these lines for the transports and devices, so their form is part of the ABI.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: Option<&Context>, stream: *mut libc::FILE) {
    guard(|| {
        not_null(stream, "stream")?;
        let devices = given(context, "context")?.engine.devices();
        for (index, device) in devices.iter().filter(|device| device.refusal.is_none()).enumerate()
        {
            let (lane, name) = (device.lane, &device.name);
            let line = format!("# resource {index} : md 0 dev {index} flags -- {lane}/{name}\n");
            // SAFETY: the stream is open by the contract, and `line` has that many bytes.
            unsafe { libc::fwrite(line.as_ptr().cast(), 1, line.len(), stream) };
        }
        Ok(())
    });
}
