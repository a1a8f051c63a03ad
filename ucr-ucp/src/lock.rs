//! The lock that has threads take turns on a worker in `UCS_THREAD_MODE_MULTI`.

use std::ops::Deref;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

/// Reentrant, since callbacks run under it and call the library. The other modes pay one branch.
pub struct Lock(Option<ReentrantMutex<()>>);

/// Something of a worker's, which no other thread uses while this lasts.
pub struct Locked<'a, T> {
    value: &'a T,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Lock {
    pub fn new(is_needed: bool) -> Self {
        Self(is_needed.then(ReentrantMutex::default))
    }

    #[inline(always)]
    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    pub fn hold<'a, T>(&'a self, value: &'a T) -> Locked<'a, T> {
        Locked { value, _guard: self.0.as_ref().map(ReentrantMutex::lock) }
    }

    pub fn try_hold<'a, T>(&'a self, value: &'a T) -> Option<Locked<'a, T>> {
        let _guard = self.0.as_ref().map_or(Some(None), |mutex| mutex.try_lock().map(Some))?;
        Some(Locked { value, _guard })
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}
