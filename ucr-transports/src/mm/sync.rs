//! The primitives that shared memory is made of, or loom's stand-ins for them.

#[cfg(loom)]
pub use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU64, fence},
};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU64, fence};

/// A cell with the interface of loom's.
#[cfg(not(loom))]
#[derive(Default)]
#[repr(transparent)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A word with two cache lines to itself, since processors fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Padded(pub AtomicU64);
