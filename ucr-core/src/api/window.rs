//! Memory that peers read and write, at its owner.

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ucr_transports::copy::copy;
use ucr_transports::sys::mapping::{self, Mapping};

use super::buffer::{self, Plain, RecvBuffer};
use super::key::Key;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::state::region::{self, Access, Atomic, Region, Update};
use crate::wireup::random;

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
/// Since they may write it at any time, its owner copies in and out instead of holding a slice.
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

struct Registration {
    worker: Worker,
    token: u128,
    bytes: *mut [u8],
    /// Holds the seal, and the bytes too unless they are the application's.
    mapping: ManuallyDrop<Mapping>,
    seal: *const AtomicU64,
}

impl Registration {
    fn new(
        worker: &Worker,
        mapping: Mapping,
        seal_offset: usize,
        bytes: *mut [u8],
        access: Access,
        file: Option<std::os::fd::OwnedFd>,
    ) -> Result<Self> {
        let (token, seal) =
            (random()?, mapping.start().wrapping_add(seal_offset).cast::<AtomicU64>().cast_const());
        // SAFETY: the callers leave room for the seal, aligned. Peers learn of it only later.
        unsafe { &*seal }.store(region::seal(token), Ordering::Relaxed);
        worker.inspect()?.hub.windows.insert(
            token,
            Region {
                start: bytes.cast(),
                len: bytes.len(),
                access,
                file,
                seal,
                exposures: Default::default(),
                holders: Default::default(),
            },
        );
        Ok(Self { worker: worker.clone(), token, bytes, mapping: ManuallyDrop::new(mapping), seal })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child does not have the mapping.
        if let Ok(mut engine) = self.worker.enter() {
            engine.hub.windows.remove(&self.token);
            // SAFETY: the seal is in the mapping, which is not used after this.
            unsafe {
                (*self.seal).store(0, Ordering::Relaxed);
                // Orders the store before any reuse of the bytes; pairs with the readers' fences.
                fence(Ordering::SeqCst);
                ManuallyDrop::drop(&mut self.mapping);
            }
        }
    }
}

impl Worker {
    /// Allocates a zeroed window of `len` bytes. Peers on this host reach it by loads and stores.
    pub fn window(&self, len: usize, access: Access) -> Result<Window> {
        let failed = |error| Error::system(format_args!("allocate a window of {len} bytes"), error);
        mapping::check_fits_in_memory(len).map_err(failed)?;
        let seal_offset = region::seal_offset(len)
            .ok_or_else(|| failed(std::io::ErrorKind::OutOfMemory.into()))?;
        let size = seal_offset + region::SEAL_BYTES;
        let (file, mapping) =
            match mapping::sealed_memory("ucr-window", size, access.contains(Access::WRITE)) {
                Ok((file, mapping)) => (Some(file), mapping),
                Err(_) => (None, Mapping::private(0, size).map_err(failed)?),
            };
        mapping.reserve(0, size).map_err(failed)?;
        let bytes = std::ptr::slice_from_raw_parts_mut(mapping.start(), len);
        let registration = Registration::new(self, mapping, seal_offset, bytes, access, file)?;
        Ok(Window { registration: ManuallyDrop::new(registration), buffer: MaybeUninit::new(()) })
    }

    /// Makes a window of memory that the application has already: all of a `Vec`'s length.
    ///
    /// [`Window::revoke`] gives the buffer back. On an error it is dropped.
    pub fn expose<B: RecvBuffer>(&self, buffer: B, access: Access) -> Result<Window<B>> {
        let mapping = Mapping::private(0, region::SEAL_BYTES)
            .map_err(|error| Error::system("map memory", error))?;
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was just initialized.
        let bytes = buffer::filled_part(unsafe { buffer.assume_init_mut() });
        match bytes.and_then(|bytes| Registration::new(self, mapping, 0, bytes, access, None)) {
            Ok(registration) => {
                Ok(Window { registration: ManuallyDrop::new(registration), buffer })
            }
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
        Key(self.registration.token)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.registration.bytes.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    fn reach(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.registration.worker.context().check_fork()?;
        region::check_range(offset, len, self.len())?;
        Ok(self.registration.bytes.cast::<u8>().wrapping_add(offset))
    }

    /// Copies out from the byte `offset` on. A put that runs meanwhile may show in part.
    pub fn read<T: Plain>(&self, offset: usize, buffer: &mut [T]) -> Result<()> {
        let source = self.reach(offset, size_of_val(buffer))?;
        // SAFETY: the range lies in the window, and any bytes are a `T`.
        unsafe { copy(source, buffer.as_mut_ptr().cast(), size_of_val(buffer)) };
        // Pairs with the fence before a put: having seen it, later reads see the earlier puts.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies in from the byte `offset` on.
    pub fn write<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        let target = self.reach(offset, size_of_val(data))?;
        // Pairs with the fence after a get.
        fence(Ordering::Release);
        // SAFETY: the range lies in the window, to which no reference exists.
        unsafe { copy(data.as_ptr().cast(), target, size_of_val(data)) };
        Ok(())
    }

    /// Updates an aligned word, atomically with respect to every peer, and returns its old value.
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        let word = self.reach(offset, size_of::<W>())?;
        // SAFETY: the word lies in the window, to which no reference exists.
        let old = unsafe { Update::new(atomic, W::to_wide).apply(word) };
        old.map(W::from_wide).ok_or_else(|| misaligned(offset, size_of::<W>()))
    }

    /// Makes the key an error from now on, and gives the buffer back. No peer can still write it.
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
