//! Puts and gets.

use std::ffi::c_void;

use super::RemoteKey;
use crate::abi::*;
use crate::boundary::{given, guard};
use crate::datatype::{self, Buffer};
use crate::endpoint::{Effect, Endpoint};
use crate::options::{Direction, Options};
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

/// Exports the four generations of a call: with parameters, with a callback, implicit and blocking.
macro_rules! generations {
    ($way:expr, $nbx:ident, $nb:ident, $nbi:ident, $blocking:ident) => {
        generations!(@one $way, $nbx(param: *const ucp_request_param_t) -> ucs_status_ptr_t,
            Options::read(param, Direction::Send)?);
        generations!(@one $way, $nb(callback: Option<ucp_send_callback_t>) -> ucs_status_ptr_t,
            Options::send(datatype::BYTES, callback));
        generations!(@one $way, $nbi() -> ucs_status_t, Options::default(), request::detach);
        generations!(@one $way, $blocking() -> ucs_status_t, Options::default(), request::wait);
    };
    (@one $way:expr, $name:ident($($last:ident: $type:ty)?) -> $result:ty, $options:expr $(, $then:path)?) => {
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
                transfer(endpoint, ($way, buffer, count), (address, key), &$options)
                    $(.and_then(|request| $then(request)))?
            })
        }
    };
}

generations!(Way::Put, ucp_put_nbx, ucp_put_nb, ucp_put_nbi, ucp_put);
generations!(Way::Get, ucp_get_nbx, ucp_get_nb, ucp_get_nbi, ucp_get);
