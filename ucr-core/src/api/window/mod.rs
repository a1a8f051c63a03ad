//! Memory that peers read and write, at its owner.

pub mod slice;
pub mod subwindow;

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::{Ordering, fence};

use ucr_transports::copy::copy;

use super::buffer::{self, RecvBuffer};
use super::key::Key;
use super::plain::Plain;
use super::region::Region;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::rma::access::{Access, Atomic, Update, check_range};

mod sealed {
    pub trait Sealed: Copy + Send + Sync + std::fmt::Debug + 'static {
        fn to_wide(self) -> u64;
        fn from_wide(wide: u64) -> Self;
    }
}

/// A word that atomic operations work on: `u32` or `u64`.
pub trait Word: sealed::Sealed {}

impl Word for u32 {}
impl Word for u64 {}

impl sealed::Sealed for u32 {
    fn to_wide(self) -> u64 {
        self.into()
    }

    fn from_wide(wide: u64) -> Self {
        wide as Self
    }
}

impl sealed::Sealed for u64 {
    fn to_wide(self) -> u64 {
        self
    }

    fn from_wide(wide: u64) -> Self {
        wide
    }
}

#[cold]
pub(super) fn misaligned(offset: usize, width: usize) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("the word at offset {offset} is not aligned to {width} bytes"),
    )
}

/// Memory that peers with its [`Key`] can put to, get from and update atomically.
///
/// Since they may write it at any time, its owner copies in and out, or shuts them out while it
/// holds a [`slice`](Self::slice). A [`subwindow`](Self::subwindow) has a key to a part of it.
/// Dropping it revokes the key. `B` is the buffer that it was made from, if any.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let window = worker.window(4096, ucr::Access::all())?;
///
/// let remote = worker.connect(worker.address())?.open(&window.key())?;
/// remote.put(8, &[40_u64])?;
/// assert_eq!(remote.atomic(8, ucr::Atomic::Add(2_u64))?, 40);
///
/// let mut value = [0_u64];
/// window.read(8, &mut value)?;
/// assert_eq!(value, [42]);
/// # Ok::<(), ucr::Error>(())
/// ```
#[must_use = "dropping a window revokes its key"]
pub struct Window<B = ()> {
    /// Revokes when dropped, which comes before the buffer's drop.
    registration: ManuallyDrop<Registration>,
    /// Wrapped for the same reason as a request's.
    buffer: MaybeUninit<B>,
}

/// A region that opens only through one worker.
struct Registration {
    region: Region,
    worker: Worker,
}

impl Registration {
    fn new(worker: &Worker, region: Region) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { region, worker: worker.clone() })
    }
}

impl Worker {
    /// Allocates a zeroed window of `len` bytes. Peers on this host reach it by loads and stores.
    ///
    /// That takes a descriptor and a mapping, which a window of up to 64 KiB has only while a peer
    /// that has opened it is connected, or while it has a subwindow. Windows and regions take at most a
    /// quarter of the process's descriptors
    /// and mappings. Further ones are reached as [exposed](Self::expose) memory is, and each peer
    /// that opens one counts a fallback in its [`lanes`](crate::Endpoint::lanes).
    pub fn window(&self, len: usize, access: Access) -> Result<Window> {
        let region = Region::allocate(self.context(), Some(self.id()), (None, len), access)?;
        Ok(Window { registration: Registration::new(self, region), buffer: MaybeUninit::new(()) })
    }

    /// Makes a window of memory that the application has already: all of a `Vec`'s length.
    ///
    /// [`Window::revoke`] gives the buffer back. On an error it is dropped.
    pub fn expose<B: RecvBuffer>(&self, buffer: B, access: Access) -> Result<Window<B>> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was just initialized.
        let bytes = buffer::filled_part(unsafe { buffer.assume_init_mut() });
        // SAFETY: the window keeps the buffer, unused, until it has dropped the region.
        let lend = |bytes| unsafe { Region::lend(self.context(), Some(self.id()), bytes, access) };
        match bytes.and_then(lend) {
            Ok(region) => Ok(Window { registration: Registration::new(self, region), buffer }),
            Err(error) => {
                // SAFETY: it is initialized, and no window refers to it.
                unsafe { buffer.assume_init_drop() };
                Err(error)
            }
        }
    }
}

impl<B> Window<B> {
    /// What a peer passes to [`Endpoint::open`](crate::Endpoint::open).
    pub fn key(&self) -> Key {
        self.registration.region.key()
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.registration.region.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Checks that the window has these bytes.
    fn range(&self, bytes: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len().max(start),
        };
        let len = end.checked_sub(start).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("the range {start}..{end} ends before it starts"),
            )
        })?;
        check_range(start, len, self.len()).map(|()| start..end)
    }

    /// Runs `act` on the address of a range. The window does not move meanwhile.
    #[inline]
    fn reach<R>(&self, offset: usize, len: usize, act: impl FnOnce(*mut u8) -> R) -> Result<R> {
        let _engine = self.registration.worker.inspect()?;
        check_range(offset, len, self.len())?;
        Ok(act(self.registration.region.as_ptr().wrapping_add(offset)))
    }

    /// Copies out from the byte `offset` on. A put that runs meanwhile may show in part.
    pub fn read<T: Plain>(&self, offset: usize, buffer: &mut [T]) -> Result<()> {
        let (target, len) = (buffer.as_mut_ptr().cast(), size_of_val(buffer));
        // SAFETY: the range lies in the window, and any bytes are a `T`.
        self.reach(offset, len, |source| unsafe { copy(source, target, len) })?;
        // Pairs with the fence before a put: having seen it, later reads see the earlier puts.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies in from the byte `offset` on.
    pub fn write<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        let (source, len) = (data.as_ptr().cast(), size_of_val(data));
        // Pairs with the fence after a get.
        fence(Ordering::Release);
        // SAFETY: the range lies in the window, to which no reference exists.
        self.reach(offset, len, |target| unsafe { copy(source, target, len) })
    }

    /// Updates an aligned word, atomically with respect to every peer, and returns its old value.
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        let update = Update::new(atomic, W::to_wide);
        // SAFETY: the word lies in the window, to which no reference exists.
        let old = self.reach(offset, size_of::<W>(), |word| unsafe { update.apply(word) })?;
        old.map(W::from_wide).ok_or_else(|| misaligned(offset, size_of::<W>()))
    }

    /// Makes its key and those of its subwindows an error from now on, and gives the buffer back. No
    /// peer can still write it.
    pub fn revoke(self) -> B {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: neither field is used again, and the registration goes first.
        unsafe {
            ManuallyDrop::drop(&mut this.registration);
            this.buffer.assume_init_read()
        }
    }
}

impl<B> Drop for Window<B> {
    fn drop(&mut self) {
        // SAFETY: as in `revoke`.
        unsafe {
            ManuallyDrop::drop(&mut self.registration);
            self.buffer.assume_init_drop();
        }
    }
}

impl<B> fmt::Debug for Window<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
