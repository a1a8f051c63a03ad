//! The way into an engine: for the worker's thread at the cost of a flag, and for the service thread.

use std::cell::UnsafeCell;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU8, Ordering};

use ucr_transports::sys::barrier;
use ucr_transports::sys::biased::BiasedLock;
use ucr_transports::sys::fork::ForkGuard;

use super::Engine;
use super::eviction::STORE_TIME;
use crate::error::{Error, ErrorKind, Result};

pub struct EngineLock {
    lock: BiasedLock,
    /// Nonzero while the worker's thread may simply enter. It lies in the page of `fork`, which a
    /// forked child finds wiped, so one load checks for both that and the service thread.
    welcome: *const AtomicU8,
    fork: ForkGuard,
    engine: UnsafeCell<Option<Engine>>,
}

// SAFETY: an engine is `Send`, `welcome` points into `fork`'s page, and the lock lets one thread at a
// time at the engine.
unsafe impl Send for EngineLock {}
// SAFETY: as above.
unsafe impl Sync for EngineLock {}

/// The worker's thread inside the engine.
pub struct EngineGuard<'a>(&'a EngineLock, PhantomData<*mut Engine>);

impl EngineLock {
    /// Unless `is_biased`, the worker's thread runs a barrier each time that it enters.
    pub fn new(engine: Engine, is_biased: bool) -> io::Result<Self> {
        let fork = ForkGuard::new()?;
        let welcome = fork.second_mark();
        welcome.fetch_and(is_biased.into(), Ordering::Relaxed);
        Ok(Self { lock: BiasedLock::default(), welcome, fork, engine: Some(engine).into() })
    }

    #[inline(always)]
    fn welcome(&self) -> &AtomicU8 {
        // SAFETY: `fork` keeps the page.
        unsafe { &*self.welcome }
    }

    /// Enters for the worker's thread.
    ///
    /// # Safety
    /// No two threads may be in this call or hold its guard at once, and the engine must not have been taken.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Result<EngineGuard<'_>> {
        if self.lock.is_held() {
            return Err(self.refusal());
        } else if !self.lock.enter(self.welcome()) {
            self.wait()?;
        }
        Ok(EngineGuard(self, PhantomData))
    }

    #[cold]
    fn wait(&self) -> Result<()> {
        if self.fork.forked() {
            return Err(self.refusal());
        }
        self.lock.wait_for_guest();
        Ok(())
    }

    #[cold]
    fn refusal(&self) -> Error {
        match self.fork.forked() {
            true => Error::forked(),
            false => {
                Error::new(ErrorKind::InvalidInput, "a worker cannot be called from within a Pack")
            }
        }
    }

    /// Takes the engine for good, so that the service thread finds none. `None` in a forked child.
    ///
    /// # Safety
    /// As for [`Self::enter`], which may not be called afterwards.
    pub unsafe fn take(&self) -> Option<Engine> {
        // SAFETY: passed on to the caller.
        let _guard = unsafe { self.enter() }.ok()?;
        // SAFETY: the lock is held.
        unsafe { &mut *self.engine.get() }.take()
    }

    /// Runs `work` for another thread, unless the worker's thread is inside or has taken the engine.
    /// `has_barrier` tells whether the process has registered for that.
    pub(super) fn visit<R>(
        &self,
        has_barrier: bool,
        work: impl FnOnce(&mut Engine) -> R,
    ) -> Option<R> {
        let fence_owner = || {
            has_barrier && barrier::in_process() || {
                // Later visits do without the barrier, once an entry that was under way shows.
                std::thread::sleep(STORE_TIME);
                false
            }
        };
        // SAFETY: the lock is held.
        let work = || unsafe { &mut *self.engine.get() }.as_mut().map(work);
        self.lock.visit(self.welcome(), fence_owner, work).flatten()
    }
}

impl Deref for EngineGuard<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: the lock is held, and the engine is there by `enter`'s contract.
        unsafe { (*self.0.engine.get()).as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for EngineGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as for `deref`.
        unsafe { (*self.0.engine.get()).as_mut().unwrap_unchecked() }
    }
}

impl Drop for EngineGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.lock.leave();
    }
}
