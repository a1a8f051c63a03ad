//! Parts of one pool that are owned separately.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use super::{RecvBuffer, SendBuffer, as_bytes, as_items, filled_part};
use crate::api::plain::Plain;
use crate::error::{Error, ErrorKind, Result};

/// The buffer that pages lie in. It is only kept alive, and asked whether a `fork` has taken its bytes.
trait Pool: Any + Send + Sync {
    fn check_fork(&self) -> Result<()>;
}

impl<B: RecvBuffer + Send + Sync> Pool for B {
    fn check_fork(&self) -> Result<()> {
        self.check_present()
    }
}

/// An owned part of a pool, which one request or task uses while others use the rest.
///
/// A page is a slice of `T`, and a buffer for any send, receive, put or get. The pool is freed with
/// its last page. Pages of a [`Buf`](crate::Buf) are as quick to send as the `Buf` is, share its
/// registration on `rc`, and like it have no bytes in a forked child.
///
/// ```
/// # use ucr_core as ucr;
/// let context = ucr::Context::new()?;
/// let worker = context.worker()?;
/// let window = worker.expose(b"abcdefgh".to_vec(), ucr::Access::READ)?;
/// let remote = worker.connect(worker.address())?.open(&window.key())?;
///
/// let mut pool = ucr::Page::<u8>::split(context.alloc(6)?, 2)?;
/// let wanted = vec![pool.remove(2), pool.remove(0)];
/// let fetch = remote.iget_pages(&[6, 2], wanted);
/// pool[0].copy_from_slice(b"--");
/// let (result, pages) = fetch.wait();
/// result?;
/// assert_eq!((&*pages[0], &*pages[1]), (&b"gh"[..], &b"cd"[..]));
///
/// pool.extend(pages);
/// assert_eq!(&*ucr::Page::join::<ucr::Buf>(pool).unwrap(), b"cd--gh");
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct Page<T: Plain = u8> {
    items: *mut [T],
    index: usize,
    pool: Arc<dyn Pool>,
}

// SAFETY: a page owns its items as a box does, and its pool may be shared and dropped on any thread.
unsafe impl<T: Plain + Send> Send for Page<T> {}
// SAFETY: as above.
unsafe impl<T: Plain + Sync> Sync for Page<T> {}

impl<T: Plain> Page<T> {
    /// Cuts `pool`, all of a `Vec`'s length, into pages of `len` items. The last may be shorter.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a page would have no bytes, or if the pool's
    /// address or length does not suit `T`. The pool is then dropped.
    pub fn split<B: RecvBuffer + Send + Sync>(pool: B, len: usize) -> Result<Vec<Self>> {
        if len == 0 || size_of::<T>() == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "a page must have at least one byte"));
        }
        // The address is taken where the buffer stays, since moving a box would invalidate it.
        let mut pool = Arc::new(pool);
        let bytes = filled_part(Arc::get_mut(&mut pool).expect("a new Arc is not shared"))?;
        let items = as_items::<T>(bytes)?;
        let page = |(index, first): (usize, usize)| {
            let (start, len) =
                (items.cast::<T>().wrapping_add(first), len.min(items.len() - first));
            Self { items: slice_from_raw_parts_mut(start, len), index, pool: pool.clone() }
        };
        let (firsts, mut pages) = ((0..items.len()).step_by(len), Vec::new());
        let list_bytes = firsts.len().saturating_mul(size_of::<Self>());
        pages.try_reserve_exact(firsts.len()).map_err(|_| {
            let act = format_args!("list {} pages", firsts.len());
            Error::allocation(act, list_bytes, rustix::io::Errno::NOMEM.into())
        })?;
        pages.extend(firsts.enumerate().map(page));
        Ok(pages)
    }

    /// Its place in the pool, counted in pages from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Gives back the pool, if these are all the pages that are left of one, in any order, and it is
    /// a `B`. Otherwise it gives back the pages.
    pub fn join<B: RecvBuffer + Send + Sync>(pages: Vec<Self>) -> Result<B, Vec<Self>> {
        let Some(first) = pages.first() else { return Err(pages) };
        let is_whole = Arc::strong_count(&first.pool) == pages.len()
            && pages.iter().all(|page| Arc::ptr_eq(&page.pool, &first.pool));
        let pool: Arc<dyn Any + Send + Sync> = first.pool.clone();
        let (true, Ok(pool)) = (is_whole, pool.downcast::<B>()) else { return Err(pages) };
        drop(pages);
        Arc::into_inner(pool).ok_or_else(Vec::new)
    }

    #[inline]
    fn items(&self) -> *mut [T] {
        // A slice has no way to return an error, and an empty one would pass for the data.
        if let Err(error) = self.pool.check_fork() {
            panic!("{error}");
        }
        self.items
    }
}

impl<T: Plain> Deref for Page<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the items are aligned, initialized and in no other page, and the pool outlives them.
        unsafe { &*self.items() }
    }
}

impl<T: Plain> DerefMut for Page<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.items() }
    }
}

impl<T: Plain> AsRef<[T]> for Page<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Plain> AsMut<[T]> for Page<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

// SAFETY: the items lie in the pool, which does not move, and only this page can change them.
unsafe impl<T: Plain> SendBuffer for Page<T> {
    #[inline]
    fn as_bytes(&self) -> &[u8] {
        as_bytes(self)
    }

    #[inline]
    fn check_present(&self) -> Result<()> {
        self.pool.check_fork()
    }
}

// SAFETY: nothing else refers to the items, and any bytes are a `T`.
unsafe impl<T: Plain> RecvBuffer for Page<T> {
    #[inline]
    fn room(&mut self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.items().cast(), self.items.len() * size_of::<T>())
    }
}

impl<T: Plain> fmt::Debug for Page<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (index, len) = (&self.index, &self.items.len());
        f.debug_struct("Page").field("index", index).field("len", len).finish_non_exhaustive()
    }
}
