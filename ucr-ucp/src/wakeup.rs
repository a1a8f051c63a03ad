//! Sleeping until a worker has something to do.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use crate::abi::*;
use crate::boundary::{given, guard};
use crate::status::{Failure, Outcome};
use crate::worker::{Handle, Worker, enter};

/// What makes a worker's descriptor readable, besides the engine.
pub struct Wakeup {
    waker: Waker,
    /// A signal lasts until an arm reports it, whatever progress there is in between.
    is_signalled: AtomicBool,
    is_armed: Cell<bool>,
}

impl Wakeup {
    pub fn new(engine: &ucr::Worker) -> Outcome<Self> {
        Ok(Self { waker: engine.waker()?, is_signalled: false.into(), is_armed: false.into() })
    }
}

/// Has the client's epoll set report the worker with `data`.
pub fn join(engine: &ucr::Worker, epoll: c_int, data: *mut c_void, by_edge: bool) -> Outcome<()> {
    let events = (libc::EPOLLIN | if by_edge { libc::EPOLLET } else { 0 }) as u32;
    let mut event = libc::epoll_event { events, u64: data.expose_provenance() as u64 };
    // SAFETY: the call only reads the event.
    match unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, engine.as_raw_fd(), &raw mut event) }
    {
        0 => Ok(()),
        _ => Err(Failure::invalid(format_args!("event_fd: {}", io::Error::last_os_error()))),
    }
}

impl Worker {
    fn wakeup(&self) -> Outcome<&Wakeup> {
        self.wakeup.as_ref().ok_or_else(|| Failure::invalid("this needs UCP_FEATURE_WAKEUP"))
    }

    /// Wakes whoever sleeps on the worker, since a call has left it work that the engine does not see.
    #[inline]
    pub fn rouse(&self) {
        if let Some(wakeup) = self.wakeup.as_ref().filter(|it| it.is_armed.take()) {
            wakeup.waker.wake_by_ref();
        }
    }

    /// False if there is work to do first.
    fn arm(&self) -> Outcome<bool> {
        let wakeup = self.wakeup()?;
        // The flag is read last, since arming the engine takes the waker's event. SeqCst: pairs with
        // the store in `ucp_worker_signal`.
        let is_idle =
            !self.tasks.has_due() && !self.requests.has_deferred() && self.engine.arm()?;
        wakeup.is_armed.set(!wakeup.is_signalled.swap(false, Ordering::SeqCst) && is_idle);
        Ok(wakeup.is_armed.get())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(
    worker: Option<&Handle>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> ucs_status_t {
    guard(|| {
        let worker = enter(worker)?;
        worker.wakeup()?;
        given(descriptor, "fd")?.write(worker.engine.as_raw_fd());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Option<&Handle>) -> ucs_status_t {
    guard(|| Ok(if enter(worker)?.arm()? { UCS_OK } else { UCS_ERR_BUSY }))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(handle: Option<&Handle>) -> ucs_status_t {
    guard(|| {
        let worker = enter(handle)?;
        if !worker.arm()? {
            return Ok(UCS_OK);
        }
        let mut wait =
            libc::pollfd { fd: worker.engine.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        drop(worker);
        // SAFETY: it is given one entry.
        while unsafe { libc::poll(&raw mut wait, 1, -1) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(Failure::new(UCS_ERR_IO_ERROR, format_args!("cannot wait: {error}")));
            }
        }
        Ok(UCS_OK)
    })
}

/// Any thread may call this in any thread mode, so it takes no lock and uses only what is `Sync`.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: Option<&Handle>) -> ucs_status_t {
    guard(|| {
        let wakeup = given(worker, "worker")?.wakeup()?;
        wakeup.is_signalled.store(true, Ordering::SeqCst);
        wakeup.waker.wake_by_ref();
        Ok(UCS_OK)
    })
}

/// A hint within the caller's own loop, which may return before the memory has changed.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: *mut c_void, _address: *mut c_void) {
    std::hint::spin_loop();
}
