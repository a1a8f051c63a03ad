//! One-sided operations: starting them, and the flushes and fences that order them.

mod atomic;
mod key;
mod memory;
mod transfer;

use std::ffi::c_uint;

use ucr::Posted;

pub use self::key::Keys;
use self::key::RemoteKey;
use crate::abi::*;
use crate::boundary::{given, guard};
use crate::datatype;
use crate::endpoint::{Effect, Endpoint, Link};
use crate::options::{Direction, Options};
use crate::request::{self, NO_INFO};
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
        self.worker.start(
            options,
            None,
            #[inline(always)]
            |token| {
                let posted = post(token).map_err(|error| self.link.failure(error))?;
                if let Posted::Done(old) = posted {
                    effect.deliver(old.tag);
                }
                Ok(posted)
            },
            |raw| Some(self.link.launch(&self.worker, raw, effect)),
        )
    }

    #[inline(always)]
    fn flush(&self, options: &Options) -> Outcome<ucs_status_ptr_t> {
        let (worker, link, flushed) = (self.worker, &self.link, self.engine.iflush_windows());
        // A client of a listener flushes in order to wait until it has been let in.
        let admitted =
            link.is_dialled.get().then(|| self.engine.connected()).filter(|it| !it.is_done());
        if flushed.is_done() && admitted.is_none() && !link.has_sends() && worker.is_settled() {
            return worker.done(
                options,
                None,
                worker.flush_result(Some(link), flushed.wait().0).map(|()| NO_INFO),
            );
        }
        let (dispatched, link) = (link.dispatched(worker), link.clone());
        worker.start_task(options, async move {
            let admitted = if let Some(admitted) = admitted { admitted.await.0 } else { Ok(()) };
            let sent = dispatched.await;
            worker.flush_result(Some(&link), admitted.and(flushed.await.0)).and(sent)
        })
    }
}

impl Worker {
    #[cold]
    fn catch_up(&self) -> Outcome<()> {
        self.hushed(|| self.engine.progress())?;
        self.collect();
        Ok(())
    }

    /// Whether every operation that has ended has had its callback, which a flush must not overtake.
    #[inline(always)]
    fn is_settled(&self) -> bool {
        self.collect();
        !self.requests.has_deferred()
    }

    /// The result of a flush of one link, or else of all, which the engine has ended with `flushed`.
    #[inline(always)]
    pub fn flush_result(&self, link: Option<&Link>, flushed: ucr::Result<()>) -> Outcome<()> {
        self.collect();
        let earlier = self.endpoints.take_failure(link);
        flushed.map_err(|error| match link {
            Some(link) => link.failure(error),
            None => error.into(),
        })?;
        earlier.map_or(Ok(()), |status| Err(Failure(status)))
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
    let (flushed, senders) = (worker.engine.iflush_windows(), worker.endpoints.senders());
    if flushed.is_done() && senders.is_empty() && worker.is_settled() {
        return worker.done(
            options,
            None,
            worker.flush_result(None, flushed.wait().0).map(|()| NO_INFO),
        );
    }
    let owner = worker.as_owner();
    let dispatched: Vec<_> = senders.iter().map(|link| link.dispatched(owner)).collect();
    worker.start_task(options, async move {
        let mut sent = Ok(());
        for sends in dispatched {
            match sends.await {
                // The client has closed that endpoint.
                Ok(()) | Err(Failure(UCS_ERR_CANCELED)) => {}
                lost => sent = sent.and(lost),
            }
        }
        owner.flush_result(None, flushed.await.0).and(sent)
    })
}

/// Exports the three generations of a flush. They wait for no receive.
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

/// The engine's fence does not hold messages back. So where there can be any, this waits for a
/// flush, as UCX's does across lanes.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(handle: Option<&Handle>) -> ucs_status_t {
    const MESSAGES: u64 = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM;
    guard(|| {
        if given(handle, "worker")?.features & MESSAGES != 0 {
            return Ok(ucp_worker_flush(handle));
        }
        enter(handle)?.engine.fence_windows();
        Ok(UCS_OK)
    })
}
