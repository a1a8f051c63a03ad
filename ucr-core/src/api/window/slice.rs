//! A window's memory as a slice, at its owner.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::{Ordering, fence};

use super::{Registration, Window};
use crate::api::buffer::as_items;
use crate::api::plain::Plain;
use crate::error::{Error, Result};

/// Bytes of a [`Window`] that its owner has borrowed, as a slice of `T` to read and change.
///
/// No peer can write them until it is dropped. Peers go on reading them, and may see a part of a
/// change. The worker stays usable, so the slice can be sent, received into or reduced.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let mut window = worker.window(24, ucr::Access::all())?;
/// let remote = worker.connect(worker.address())?.open(&window.key())?;
/// remote.put(0, &[3.0_f64, 1.0, 2.0])?;
///
/// let mut numbers = window.slice::<f64>(..)?;
/// numbers.sort_by(f64::total_cmp);
/// assert_eq!(*numbers, [1.0, 2.0, 3.0]);
/// assert!(remote.put(0, &[0.0_f64]).is_err());
/// drop(numbers);
/// remote.put(0, &[0.0_f64])?;
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct WindowSlice<'a, T: Plain = u8> {
    registration: &'a Registration,
    items: *mut [T],
    borrow: PhantomData<&'a mut [T]>,
}

impl<B> Window<B> {
    /// Borrows these `bytes` of the window as a slice, and keeps every peer from writing them meanwhile.
    ///
    /// A put or an atomic operation that reaches them in that time fails as
    /// [`Access`](crate::ErrorKind::Access), and its key stays valid. If a local peer has mapped the
    /// window for writing, the window moves to new pages, which takes one copy of all of it.
    /// [Exposed](crate::Worker::expose) memory and a window that allows no puts never move.
    ///
    /// # Errors
    /// [`Access`](crate::ErrorKind::Access) if the window lacks one of the bytes,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if their address or number does not suit `T`,
    /// and [`Resource`](crate::ErrorKind::Resource) if there is no memory for a move.
    pub fn slice<T: Plain>(
        &mut self,
        bytes: impl RangeBounds<usize>,
    ) -> Result<WindowSlice<'_, T>> {
        let (registration, bytes) = (&*self.registration, self.range(bytes)?);
        let Registration { region, worker } = registration;
        let mut engine = worker.enter()?;
        let bytes =
            slice_from_raw_parts_mut(region.as_ptr().wrapping_add(bytes.start), bytes.len());
        let items = as_items(bytes)?;
        engine.begin_borrow(region.key().0, region.exposed(), bytes)?;
        // Pairs with the fence before a put, as in `read`.
        fence(Ordering::Acquire);
        Ok(WindowSlice { registration, items, borrow: PhantomData })
    }
}

impl<T: Plain> WindowSlice<'_, T> {
    #[inline]
    fn items(&self) -> *mut [T] {
        // A child lacks the pages that the library has allocated, and a slice cannot return an error.
        assert!(!self.registration.worker.context().is_forked(), "{}", Error::forked());
        self.items
    }
}

impl<T: Plain> Deref for WindowSlice<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the items are aligned and initialized. The owner's other calls need the window, which
        // is borrowed. Until the drop, the engine neither moves the items, nor lets a peer write them,
        // nor reads them other than by `copy_unsynchronized`.
        unsafe { &*self.items() }
    }
}

impl<T: Plain> DerefMut for WindowSlice<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.items() }
    }
}

impl<T: Plain> Drop for WindowSlice<'_, T> {
    fn drop(&mut self) {
        let Registration { region, worker } = self.registration;
        // Pairs with the fence after a get, as in `write`.
        fence(Ordering::Release);
        if let Ok(mut engine) = worker.enter() {
            engine.end_borrow(region.key().0, region.exposed());
        }
    }
}

impl<T: Plain> fmt::Debug for WindowSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowSlice").field("len", &self.items.len()).finish_non_exhaustive()
    }
}
