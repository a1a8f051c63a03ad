//! Closing an endpoint.

use std::ffi::c_uint;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucr::RawRequest;

use super::Endpoint;
use super::link::Stage;
use crate::abi::*;
use crate::boundary::{given, guard};
use crate::options::{Direction, Options};
use crate::request::{self, NO_INFO};
use crate::status::{Failure, Outcome};
use crate::tasks::next_turn;

/// How long a close waits for the next of its sends that need a receive. UCX does not wait at all, so
/// a program can reach `MPI_Finalize` with messages that nobody will receive.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same right after a close that has waited in vain, since a job closes its endpoints one by one.
const WORN_PATIENCE: Duration = Duration::from_millis(100);

impl Endpoint {
    /// Ends the sends without the peer's help.
    fn abort(&self) {
        let worker = &self.worker;
        self.link.stage.set(Stage::Abandoned);
        self.link.for_each_flight(|raw| worker.engine.abort_raw(raw));
        // A failure that has not been taken would fail the close of another endpoint to that peer.
        worker.collect();
        worker.endpoints.unlist_sender(&self.link);
        worker.endpoints.take_failure(Some(&self.link));
        // Not an abort, which would lose what has been sent and what has arrived.
        self.sockets.get().inspect(|_| drop(self.engine.iclose()));
    }

    /// Waits until the sends have ended, or none has for this long. True in the first case.
    async fn sends_end(&self, patience: Duration) -> bool {
        let (mut since, mut left) = (Instant::now(), self.link.in_flight());
        while self.link.has_sends() && since.elapsed() <= patience {
            next_turn().await;
            if self.link.in_flight() < left {
                (since, left) = (Instant::now(), self.link.in_flight());
            }
        }
        !self.link.has_sends()
    }

    /// Waits for the sends that need a receive, and takes back those that none matches in time.
    async fn await_receives(&self) {
        let (engine, gave_up_at) = (&self.worker.engine, &self.worker.endpoints.gave_up_at);
        let end_unmatched = |end: fn(&ucr::Worker, RawRequest)| {
            self.link
                .for_each_flight(|raw| _ = engine.awaits_receive(raw).then(|| end(engine, raw)));
        };
        let is_worn = gave_up_at.get().is_some_and(|then| then.elapsed() < PATIENCE);
        if self.sends_end(if is_worn { WORN_PATIENCE } else { PATIENCE }).await {
            return;
        }
        let left = self.link.in_flight();
        tracing::warn!("a close takes back any of its {left} sends that has no receive");
        end_unmatched(ucr::Worker::cancel_raw);
        // The peer gives back no message that a handler or a probe has taken.
        if !self.sends_end(PATIENCE).await {
            end_unmatched(ucr::Worker::abort_raw);
        }
        gave_up_at.set(Some(Instant::now()));
    }

    async fn flush_and_close(self: Rc<Self>) -> Outcome<()> {
        let (worker, link) = (&self.worker, &self.link);
        let sent = link.dispatched(self.worker).await;
        self.await_receives().await;
        worker.until(|| link.in_flight() == 0).await;
        worker.endpoints.unlist_sender(link);
        // The peer's receipt would also wait for the sends of the other endpoints on this connection.
        let mut flushed = match worker.endpoints.is_sending_to(link.peer) {
            true => self.engine.iflush_windows().await.0,
            false => self.engine.iflush().await.0,
        };
        if self.sockets.get().is_some() {
            flushed = flushed.and(self.engine.iclose().await.0);
        }
        worker.flush_result(Some(link), flushed).and(sent)
    }
}

/// # Safety
/// The handle is null or live, and is not used again.
unsafe fn close(handle: *const Endpoint, options: &Options) -> Outcome<ucs_status_ptr_t> {
    options.check_flags(UCP_EP_CLOSE_FLAG_FORCE)?;
    // SAFETY: passed on to the caller.
    let endpoint = given(unsafe { handle.as_ref() }, "ep")?;
    let worker = endpoint.worker;
    let worker = worker.lock();
    let endpoint = endpoint.share();
    worker.endpoints.remove(&endpoint);
    endpoint.link.stage.set(Stage::Closing);
    endpoint.handler.set(None);
    endpoint.watch.get().inspect(|&task| worker.tasks.cancel(task));
    endpoint.stream.discard(&endpoint);
    if options.flags & UCP_EP_CLOSE_FLAG_FORCE != 0 {
        endpoint.abort();
        // The client may free what the operations' callbacks use as soon as the close has ended.
        let always_request = options.always_request || worker.has_due();
        return worker.done(&Options { always_request, ..*options }, None, Ok(NO_INFO));
    }
    worker.start_task(options, endpoint.flush_and_close())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(
    endpoint: *const Endpoint,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe { close(endpoint, &Options::read(param, Direction::Send)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: c_uint) -> ucs_status_ptr_t {
    guard(|| {
        let flags = match mode {
            UCP_EP_CLOSE_MODE_FORCE => UCP_EP_CLOSE_FLAG_FORCE,
            UCP_EP_CLOSE_MODE_FLUSH => 0,
            _ => return Err(Failure::invalid(format_args!("{mode} is not a mode of closing"))),
        };
        // SAFETY: by the contract.
        unsafe { close(endpoint, &Options { flags, ..Options::default() }) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(endpoint: *const Endpoint) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    guard(|| unsafe { close(endpoint, &Options::default()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(endpoint: *const Endpoint) {
    // SAFETY: by the contract. The request is this function's own.
    guard(|| unsafe { request::wait(close(endpoint, &Options::default())?).map(drop) });
}
