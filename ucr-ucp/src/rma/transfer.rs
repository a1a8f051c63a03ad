//! Puts and gets.

use std::ffi::c_void;

use super::RemoteKey;
use crate::abi::*;
use crate::boundary::{given, guard, guard_both, returned};
use crate::datatype::{self, BYTES, Buffer};
use crate::endpoint::{Effect, Endpoint};
use crate::options::{self, Direction, Options};
use crate::request::{self, NO_INFO};
use crate::status::{Failure, Outcome};

#[derive(Clone, Copy)]
enum Way {
    Put,
    Get,
}

type Remote<'a> = (u64, Option<&'a RemoteKey>);

/// # Safety
/// The run is lent until the request completes.
#[inline(always)]
unsafe fn transfer_run(
    endpoint: &Endpoint,
    (way, run): (Way, *mut [u8]),
    (address, key): Remote,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    if run.is_empty() {
        return endpoint.worker.done(options, None, Ok(NO_INFO));
    }
    let (window, offset) = given(key, "rkey")?.reach(endpoint, address, run.len())?;
    endpoint.start_one_sided(
        options,
        Effect::OneSided,
        // SAFETY: passed on to the caller.
        #[inline(always)]
        |token| unsafe {
            match way {
                Way::Put => window.post_put(offset, run.cast(), run.len(), token),
                Way::Get => window.post_get(offset, run.cast(), run.len(), token),
            }
        },
    )
}

/// Moves each run by itself, and has a flush stand for them all.
///
/// # Safety
/// As for [`transfer_run`].
#[cold]
unsafe fn transfer_runs(
    endpoint: &Endpoint,
    (way, start, count): (Way, *const c_void, usize),
    (mut address, key): Remote,
    options: Options,
) -> Outcome<ucs_status_ptr_t> {
    // SAFETY: passed on to the caller.
    let (buffer, options) = (unsafe { Buffer::new((start, count), &options) }?, &options);
    let Some(runs) = buffer.runs() else {
        let failure = Failure::unsupported("a generic datatype in a put or a get");
        return endpoint.worker.done(options, buffer.conversion(), Err(failure));
    };
    given(key, "rkey")?.reach(endpoint, address, buffer.len())?;
    for &run in runs {
        // SAFETY: passed on to the caller. The request is this function's own.
        let started = unsafe {
            transfer_run(endpoint, (way, run), (address, key), &Options::default())
                .and_then(|request| request::detach(request))
        };
        // The earlier runs are in flight, so the failure has to wait for the flush too.
        if let Err(Failure(status)) = started {
            endpoint.worker.endpoints.note_failure(&endpoint.link, status);
            break;
        }
        address += run.len() as u64;
    }
    endpoint.flush(options)
}

/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn transfer(
    endpoint: Option<&Endpoint>,
    (way, buffer, count): (Way, *const c_void, usize),
    remote: Remote,
    options: &Options,
) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let _locked = endpoint.worker.lock();
    // SAFETY: passed on to the caller.
    unsafe {
        match datatype::adjacent((buffer, count), options.datatype) {
            Some(run) => transfer_run(endpoint, (way, run?), remote, options),
            // The copy keeps the other way from having to store the options.
            None => transfer_runs(endpoint, (way, buffer, count), remote, Options { ..*options }),
        }
    }
}

/// A put that needs no request, if it takes only stores.
///
/// # Safety
/// As for [`transfer`].
#[inline(always)]
unsafe fn put_at_once(
    endpoint: Option<&Endpoint>,
    bytes: *mut [u8],
    (address, key): Remote,
) -> Option<Outcome<ucs_status_ptr_t>> {
    let (endpoint, key) = (endpoint?, key?);
    endpoint.worker.unshared()?;
    let (window, offset) = key.find(endpoint, address, bytes.len())?;
    // SAFETY: passed on to the caller.
    match window.try_put(offset, unsafe { &*bytes }) {
        Ok(is_done) => is_done.then_some(Ok(std::ptr::null_mut())),
        Err(error) => Some(Err(endpoint.link.failure(error))),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        guard_both(
            #[inline(always)]
            || {
                put_at_once(endpoint, options::plain((buffer, count), param)?, (address, key))
                    .map(returned)
            },
            move || {
                let options = Options::read(param, Direction::Send)?;
                transfer(endpoint, (Way::Put, buffer, count), (address, key), &options)
            },
        )
    }
}

/// Exports a call that differs from the others in its last parameter, and in what it does with the request.
macro_rules! transfers {
    ($($name:ident($way:ident $(, $last:ident: $type:ty)?) -> $result:ty: $options:expr $(, $then:path)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<&RemoteKey>,
            $($last: $type)?
        ) -> $result {
            // SAFETY: by the contract.
            guard(|| unsafe {
                transfer(endpoint, (Way::$way, buffer, count), (address, key), &$options)
                    $(.and_then(|request| $then(request)))?
            })
        }
    )*};
}

type Callback = Option<ucp_send_callback_t>;

transfers! {
    ucp_get_nbx(Get, param: *const ucp_request_param_t) -> ucs_status_ptr_t:
        Options::read(param, Direction::Send)?;
    ucp_put_nb(Put, callback: Callback) -> ucs_status_ptr_t: Options::send(BYTES, callback);
    ucp_get_nb(Get, callback: Callback) -> ucs_status_ptr_t: Options::send(BYTES, callback);
    ucp_put_nbi(Put) -> ucs_status_t: Options::default(), request::detach;
    ucp_get_nbi(Get) -> ucs_status_t: Options::default(), request::detach;
    ucp_put(Put) -> ucs_status_t: Options::default(), request::wait;
    ucp_get(Get) -> ucs_status_t: Options::default(), request::wait;
}
