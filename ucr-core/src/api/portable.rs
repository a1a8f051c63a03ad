//! Letting threads take turns on one worker.

use std::ops::{Deref, DerefMut};

/// All the handles of a [`Worker`](crate::Worker), as one value that can go to another thread.
///
/// A worker's handles count their references without atomics, so none of them is `Send`. Nothing else
/// in a worker is tied to a thread, and operations stay in flight when it moves. Threads that share a
/// worker put this in a `Mutex`; threads that only take turns need no lock.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let peer = worker.connect(worker.address())?;
/// // SAFETY: these are the worker's only handles, and no clone of them is made.
/// let both = unsafe { ucr::Portable::new((worker, peer)) };
/// let send = move || both.1.send(1, b"from another thread").map(|()| both);
/// let both = std::thread::spawn(send).join().unwrap()?;
/// assert_eq!(both.0.recv_vec::<u8>(ucr::Match::tag(1))?.1, b"from another thread");
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Debug)]
pub struct Portable<T>(T);

// SAFETY: by the constructor's contract.
unsafe impl<T> Send for Portable<T> {}

impl<T> Portable<T> {
    /// # Safety
    /// Whenever the value changes threads, every handle of each worker that it refers to must be
    /// inside it: endpoints, requests, messages, windows and listeners too. Everything else in it, and
    /// each handler, callback, buffer and [`Pack`](crate::Pack) that those workers have, must be safe
    /// to send.
    pub unsafe fn new(handles: T) -> Self {
        Self(handles)
    }

    /// The handles, which then stay on this thread.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> Deref for Portable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Portable<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
