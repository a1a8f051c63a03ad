//! The context, and the version.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;
use std::mem::MaybeUninit;

use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::config::Settings;
use crate::status::Failure;
use crate::text::{self, Name};
use crate::{request, traffic};

/// NIXL asks for `UCP_FEATURE_DEVICE` on any host. As in UCX without a GPU, its calls then fail.
const FEATURES: u64 = UCP_FEATURE_TAG
    | UCP_FEATURE_RMA
    | UCP_FEATURE_AMO32
    | UCP_FEATURE_AMO64
    | UCP_FEATURE_WAKEUP
    | UCP_FEATURE_STREAM
    | UCP_FEATURE_AM
    | UCP_FEATURE_DEVICE;

/// What a `ucp_context_h` points to. It never changes, so any thread may use it.
pub struct Context {
    pub engine: ucr::Context,
    pub features: u64,
    pub requests: request::Shape,
    pub buffered_below: usize,
    name: Name,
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

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        answer!(attr,
            UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => max_thread_level = UCS_THREAD_MODE_MULTI,
        );
        Ok(UCS_OK)
    })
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
        let (features, size, init, cleanup, name) = unsafe {
            (
                field!(params, UCP_PARAM_FIELD_FEATURES, features).unwrap_or(0),
                field!(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size).unwrap_or(0),
                field!(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init).flatten(),
                field!(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup).flatten(),
                text::name(field!(params, UCP_PARAM_FIELD_NAME, name), c"ucr"),
            )
        };
        if features == 0 {
            return Err(Failure::invalid("ucp_init needs at least one feature"));
        } else if let unknown @ 1.. = features & !FEATURES {
            return Err(Failure::unsupported(format_args!("the features {unknown:#x}")));
        }
        let requests = request::Shape::new(size, init, cleanup)?;
        let engine = ucr::Context::with_config(config.engine()?)?;
        let buffered_below = config.buffered_below();
        let context =
            context.write(Box::new(Context { engine, features, requests, buffered_below, name }));
        traffic::enrol((&raw const **context).addr(), &context.engine);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Option<Box<Context>>) {
    guard(|| given(context, "context").map(|it| traffic::strike_off((&raw const *it).addr())));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(
    context: Option<&Context>,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let context = given(context, "context")?;
        answer!(attr,
            UCP_ATTR_FIELD_REQUEST_SIZE => request_size = request::HEADER_SIZE,
            UCP_ATTR_FIELD_THREAD_MODE => thread_mode = UCS_THREAD_MODE_MULTI,
            UCP_ATTR_FIELD_MEMORY_TYPES => memory_types = 1 << UCS_MEMORY_TYPE_HOST,
            UCP_ATTR_FIELD_NAME => name = context.name,
            UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE => device_counter_size = size_of::<u64>(),
        );
        Ok(UCS_OK)
    })
}

/// Open MPI and UCXX parse these lines for the transports and devices, so their form is part of the ABI.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: Option<&Context>, stream: *mut libc::FILE) {
    guard(|| {
        let (devices, mut lines) = (given(context, "context")?.engine.devices(), String::new());
        for (index, device) in devices.iter().filter(|it| it.refusal.is_none()).enumerate() {
            let (lane, name) = (device.lane, &device.name);
            _ = writeln!(lines, "resource {index} : md 0 dev {index} flags -- {lane}/{name}");
        }
        // SAFETY: by the contract.
        unsafe { text::describe(stream, &lines) }
    });
}

// The calls for code that runs on a GPU. Nothing can have made a list to release or to measure.
unsupported! {
    ucs_status_t:
        ucp_device_counter_init ucp_device_local_mem_list_create ucp_device_remote_mem_list_create;
    usize: ucp_device_counter_read ucp_device_get_mem_list_length;
    (): ucp_device_mem_list_release;
}
