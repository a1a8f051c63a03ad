//! The memory that an operation has been lent. Lending it is unsafe, and using it is safe.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::slice_from_raw_parts_mut;

use smallvec::{SmallVec, smallvec};
use ucr_transports::bulk::Piece;
use ucr_transports::frame::{Frame, Header};

/// A run this long is sent from where it lies. Shorter ones are gathered into one frame.
const LONG_RUN_BYTES: usize = 8 << 10;
/// The most pieces that one transfer of a bulk method is offered.
const MOST_PIECES: usize = 1024;

/// Turns a datatype of the application's into the bytes of a message, and back, a part at a time.
///
/// Its methods run on the thread that is calling the worker, and within that call, so anything that
/// they ask of the same worker fails. A part may be asked for more than once. A panic fails the operation.
///
/// They must leave that worker's handles alone too. Waiting for a request or cloning an endpoint
/// panics there. A request or a message that is dropped there leaks, with whatever it matches.
pub trait Pack {
    /// Fills `bytes` with the message's bytes from `offset` on.
    fn pack(&mut self, offset: usize, bytes: &mut [u8]);

    /// Takes the message's bytes from `offset` on. The parts come in order.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

thread_local! {
    /// False on a thread of the library's own, which leaves all packing to the application's.
    pub static RUNS_APPLICATION: Cell<bool> = const { Cell::new(true) };
}

/// Why the bytes of a send cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// Not on this thread.
    Later,
    /// The application's [`Pack`] has panicked.
    Panicked,
}

/// One run of bytes, a list of runs that count as one, or callbacks. It borrows without a lifetime.
pub struct Memory {
    start: *mut u8,
    len: usize,
    /// Behind a thin pointer, since it is rare.
    layout: Option<Box<Layout>>,
}

// SAFETY: the bytes are left to the operation, whichever thread carries that out. A `Pack` is called
// only where `RUNS_APPLICATION` holds, and dropped by whoever takes the operation's result.
unsafe impl Send for Memory {}

#[derive(Default)]
struct Layout {
    /// Each nonempty run, under the offset at which it ends.
    runs: Vec<(usize, *mut [u8])>,
    pack: Option<Box<dyn Pack>>,
    has_panicked: bool,
    /// Bytes from `staged_at` on: those gathered last, or those that have yet to be unpacked.
    staged: Vec<u8>,
    staged_at: usize,
    awaits_unpacking: bool,
}

impl Layout {
    fn call(&mut self, call: impl FnOnce(&mut dyn Pack, usize, &mut [u8])) {
        if let (Some(pack), false) = (&mut self.pack, self.has_panicked) {
            let call = AssertUnwindSafe(|| call(&mut **pack, self.staged_at, &mut self.staged));
            self.has_panicked = catch_unwind(call).is_err();
        }
    }

    fn unpack(&mut self) {
        if RUNS_APPLICATION.get() && std::mem::take(&mut self.awaits_unpacking) {
            self.call(|pack, offset, bytes| pack.unpack(offset, bytes));
            self.staged.clear();
        }
    }
}

impl Memory {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, layout: None };

    /// # Safety
    /// Until the operation is done, the bytes must stay allocated and be left to it: readable if it
    /// sends, writable if it receives. Only an operation that receives may write through this.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // Callers in C pass null for nothing, which no slice may be made from.
        let start = if len == 0 { std::ptr::dangling_mut() } else { start.cast_mut() };
        Self { start, len, layout: None }
    }

    /// # Safety
    /// As for [`Self::new`], for each run.
    pub unsafe fn scattered(runs: impl Iterator<Item = *mut [u8]>) -> Self {
        let mut len = 0_usize;
        let ending = |run: *mut [u8]| {
            len = len.saturating_add(run.len());
            (len, run)
        };
        let runs: Vec<_> = runs.filter(|run| !run.is_empty()).map(ending).collect();
        match runs[..] {
            [] => Self::EMPTY,
            [(_, only)] => Self { start: only.cast(), len, layout: None },
            _ => Self {
                len,
                layout: Some(Box::new(Layout { runs, ..Layout::default() })),
                ..Self::EMPTY
            },
        }
    }

    /// A message of `len` bytes that exists only by way of `pack`.
    pub fn packed(len: usize, pack: Box<dyn Pack>) -> Self {
        let layout = Layout { pack: Some(pack), ..Layout::default() };
        Self { len, layout: Some(Box::new(layout)), ..Self::EMPTY }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Says that an operation which is about to end has filled no more than `len` bytes.
    pub fn shorten(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// All the bytes, if they are adjacent.
    #[inline(always)]
    pub fn whole(&self) -> Option<*mut [u8]> {
        self.layout.is_none().then(|| slice_from_raw_parts_mut(self.start, self.len))
    }

    /// All the bytes of an operation that sends, if they are adjacent.
    #[inline(always)]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: by the constructors' contract.
        self.whole().map(|bytes| unsafe { &*bytes })
    }

    /// Its runs. Packed memory has none.
    #[inline]
    pub fn runs(&self) -> SmallVec<[*mut [u8]; 1]> {
        match &self.layout {
            Some(layout) => layout.runs.iter().map(|&(_, run)| run).collect(),
            None if self.len == 0 => SmallVec::new(),
            None => smallvec![slice_from_raw_parts_mut(self.start, self.len)],
        }
    }

    /// How long its runs are on average.
    pub fn mean_run(&self) -> usize {
        self.layout.as_ref().map_or(self.len, |it| self.len.checked_div(it.runs.len()).unwrap_or(0))
    }

    /// Up to `most` adjacent bytes from `offset` on. There are none past the end, or in packed memory.
    #[inline]
    pub fn run(&self, offset: usize, most: usize) -> *mut [u8] {
        let nothing = (0, slice_from_raw_parts_mut(self.start, 0));
        let (end, run) = match &self.layout {
            None => (self.len, slice_from_raw_parts_mut(self.start, self.len)),
            Some(layout) => {
                let index = layout.runs.partition_point(|&(end, _)| end <= offset);
                layout.runs.get(index).copied().unwrap_or(nothing)
            }
        };
        let left = end.saturating_sub(offset);
        let len = left.min(most).min(self.len.saturating_sub(offset));
        slice_from_raw_parts_mut(run.cast::<u8>().wrapping_add(run.len() - left), len)
    }

    /// The first runs of the `len` bytes at `offset`, each with its offset.
    #[inline]
    pub fn pieces(&self, mut offset: usize, len: usize) -> SmallVec<[Piece; 1]> {
        let (end, first) = (offset + len, self.run(offset, len));
        if first.len() == len && len > 0 {
            return SmallVec::from_buf([Piece { local: first.cast(), remote: offset as u64, len }]);
        }
        let next = || {
            let run = Some(self.run(offset, end - offset)).filter(|run| !run.is_empty())?;
            offset += run.len();
            Some(Piece { local: run.cast(), remote: (offset - run.len()) as u64, len: run.len() })
        };
        std::iter::from_fn(next).take(MOST_PIECES).collect()
    }

    /// The `len` bytes at `offset` of an operation that sends. Unless `all`, it may give fewer.
    #[inline]
    pub fn read(&mut self, offset: usize, len: usize, all: bool) -> Result<&[u8], Unavailable> {
        let run = self.run(offset, len);
        if run.len() == len || !all && run.len() >= LONG_RUN_BYTES {
            // SAFETY: by the constructors' contract.
            return Ok(unsafe { &*run });
        }
        self.stage(offset, len)
    }

    /// Keeps what it has staged, since a full lane has the same bytes asked for again.
    fn stage(&mut self, offset: usize, len: usize) -> Result<&[u8], Unavailable> {
        let Some(layout) = &mut self.layout else { return Ok(&[]) };
        if (layout.staged_at, layout.staged.len()) != (offset, len) {
            if layout.pack.is_some() && !RUNS_APPLICATION.get() {
                return Err(Unavailable::Later);
            }
            let (mut staged, is_packed) =
                (std::mem::take(&mut layout.staged), layout.pack.is_some());
            staged.resize(if is_packed { len } else { 0 }, 0);
            self.gather(offset, len, &mut staged);
            if let Some(layout) = &mut self.layout {
                (layout.staged, layout.staged_at) = (staged, offset);
                layout.call(|pack, offset, bytes| pack.pack(offset, bytes));
            }
        }
        let layout = self.layout.as_ref().filter(|layout| !layout.has_panicked);
        layout.map(|layout| &layout.staged[..]).ok_or(Unavailable::Panicked)
    }

    /// Appends up to `len` initialized bytes from `offset` on to `bytes`.
    pub fn gather(&self, mut offset: usize, len: usize, bytes: &mut Vec<u8>) {
        let end = offset.saturating_add(len);
        // SAFETY: by the constructors' contract.
        while let run @ [_, ..] = unsafe { &*self.run(offset, end - offset) } {
            bytes.extend_from_slice(run);
            offset += run.len();
        }
    }

    /// Stores as much of the frame's payload as fits from `offset` on.
    #[inline(always)]
    pub fn store(&mut self, offset: usize, frame: Frame) {
        if self.layout.is_none() && offset == 0 {
            // SAFETY: by the constructors' contract.
            unsafe { { frame }.take_into(self.start, self.len) };
        } else {
            self.scatter(offset, frame);
        }
    }

    #[inline(never)]
    fn scatter(&mut self, mut offset: usize, mut frame: Frame) {
        if let Some(layout) = self.layout.as_mut().filter(|layout| layout.pack.is_some()) {
            if !std::mem::replace(&mut layout.awaits_unpacking, true) {
                layout.staged_at = offset;
            }
            frame.take_onto(&mut layout.staged, self.len.saturating_sub(offset));
            return layout.unpack();
        }
        while offset < self.len && frame.remaining() > 0 {
            let run = self.run(offset, usize::MAX);
            // SAFETY: by the constructors' contract.
            offset += unsafe { frame.take_into(run.cast(), run.len()) };
        }
    }

    /// Stores as much of `bytes` as fits.
    #[inline(always)]
    pub fn store_bytes(&mut self, bytes: &[u8]) {
        self.store_bytes_at(0, bytes);
    }

    /// The same from `offset` on.
    #[inline(always)]
    pub fn store_bytes_at(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the frame ends with this statement.
        self.store(offset, unsafe { Frame::new(Header::new(0, 0), bytes.as_ptr(), bytes.len()) });
    }

    /// Overwrites the first `len` bytes of an operation that receives with zeros.
    #[cold]
    pub fn wipe(&self, len: usize) {
        let mut offset = 0;
        while let Some(run) = Some(self.run(offset, len - offset)).filter(|run| !run.is_empty()) {
            // SAFETY: by the constructors' contract.
            unsafe { run.cast::<u8>().write_bytes(0, run.len()) };
            offset += run.len();
        }
    }

    /// Unpacks what another thread has had to leave. False if a [`Pack`] has ever panicked.
    #[inline]
    pub fn finish(self) -> bool {
        self.layout.is_none_or(|mut layout| {
            layout.unpack();
            !layout.has_panicked
        })
    }
}
