//! One-sided operations: starting them, and the flushes and fences that order them.

mod atomic;
mod key;
mod memory;
mod transfer;

use std::ffi::c_uint;
use std::rc::Rc;

use ucr::Posted;

pub use self::key::Keys;
use self::key::RemoteKey;
use crate::abi::*;
use crate::boundary::{given, guard};
use crate::datatype;
use crate::endpoint::{Effect, Endpoint, Link};
use crate::options::{Direction, Options};
use crate::request::{self, NO_INFO, Role};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, Worker, enter};

/// From this many operations in flight on, starting one more also progresses the engine. A client
/// that is given no requests has no reason to.
const CROWD: usize = 1024;

impl Endpoint {
    /// Has `post` start an operation under a token.
    #[inline(always)]
    fn start_one_sided(
        &self,
        options: &Options,
        effect: Effect,
        post: impl FnOnce(u64) -> ucr::Result<Posted>,
    ) -> Outcome<ucs_status_ptr_t> {
        if self.link.in_flight() >= CROWD {
            self.worker.catch_up()?;
        }
        let post = |token| {
            let posted = post(token).map_err(|error| self.link.failure(error))?;
            if let Posted::Done(old) = posted {
                effect.deliver(old.tag);
            }
            Ok(posted)
        };
        self.worker.start(options, None, post, |raw| Role::Outgoing(self.link.launch(raw, effect)))
    }

    #[inline(always)]
    fn flush(&self, options: &Options) -> Outcome<ucs_status_ptr_t> {
        // A client of a listener flushes in order to wait until it has been let in.
        let admitted = self.link.is_dialled.get().then(|| self.engine.connected());
        self.worker.flush(Some(&self.link), admitted, self.engine.iflush_windows(), options)
    }
}

impl Worker {
    #[cold]
    fn catch_up(&self) -> Outcome<()> {
        self.hushed(|| self.engine.progress())?;
        self.collect();
        Ok(())
    }

    /// The result of a flush of one link, or else of all, which the engine has ended with `flushed`.
    #[inline(always)]
    fn flush_result(&self, link: Option<&Link>, flushed: ucr::Result<()>) -> Outcome<()> {
        let earlier = self.endpoints.take_failure(link);
        flushed.map_err(|error| match link {
            Some(link) => link.failure(error),
            None => error.into(),
        })?;
        earlier.map_or(Ok(()), |status| Err(Failure(status)))
    }

    /// Ends after the engine's requests, and after the callbacks of the operations that those cover.
    #[inline(always)]
    fn flush(
        &self,
        link: Option<&Rc<Link>>,
        admitted: Option<ucr::Request<()>>,
        flushed: ucr::Request<()>,
        options: &Options,
    ) -> Outcome<ucs_status_ptr_t> {
        if flushed.is_done() && admitted.as_ref().is_none_or(ucr::Request::is_done) {
            self.collect();
            if !self.requests.has_deferred() {
                let result = self.flush_result(link.map(Rc::as_ref), flushed.wait().0);
                return self.done(options, None, result.map(|()| NO_INFO));
            }
        }
        let (worker, link) = (self.as_owner(), link.cloned());
        self.start_task(options, async move {
            let admitted = if let Some(admitted) = admitted { admitted.await.0 } else { Ok(()) };
            let flushed = admitted.and(flushed.await.0);
            worker.collect();
            worker.flush_result(link.as_deref(), flushed)
        })
    }
}

#[inline(always)]
fn flush_endpoint(endpoint: Option<&Endpoint>, options: &Options) -> Outcome<ucs_status_ptr_t> {
    let endpoint = given(endpoint, "ep")?;
    let _locked = endpoint.worker.lock();
    endpoint.flush(options)
}

#[inline(always)]
fn flush_worker(worker: Option<&Handle>, options: &Options) -> Outcome<ucs_status_ptr_t> {
    let worker = enter(worker)?;
    worker.flush(None, None, worker.engine.iflush_windows(), options)
}

/// Exports the three generations of a flush. As UCP has it, they do not wait for messages.
macro_rules! flushes {
    ($flush:ident($type:ty): $nbx:ident $nb:ident $blocking:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbx(
            handle: Option<&$type>,
            param: *const ucp_request_param_t,
        ) -> ucs_status_ptr_t {
            // SAFETY: by the contract.
            guard(|| $flush(handle, &unsafe { Options::read(param, Direction::Send) }?))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nb(
            handle: Option<&$type>,
            _reserved_flags: c_uint,
            callback: Option<ucp_send_callback_t>,
        ) -> ucs_status_ptr_t {
            // SAFETY: by the contract.
            guard(|| $flush(handle, &unsafe { Options::send(datatype::BYTES, callback) }))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $blocking(handle: Option<&$type>) -> ucs_status_t {
            // SAFETY: the request is this function's own.
            guard(|| unsafe { request::wait($flush(handle, &Options::default())?) })
        }
    };
}

flushes!(flush_endpoint(Endpoint): ucp_ep_flush_nbx ucp_ep_flush_nb ucp_ep_flush);
flushes!(flush_worker(Handle): ucp_worker_flush_nbx ucp_worker_flush_nb ucp_worker_flush);

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: Option<&Handle>) -> ucs_status_t {
    guard(|| {
        enter(worker)?.engine.fence_windows();
        Ok(UCS_OK)
    })
}
