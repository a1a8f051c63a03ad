//! The memory of an operation in flight.

use ucr_transports::frame::Frame;

/// One run of bytes, or a list of runs that count as one. It borrows them without a lifetime.
#[derive(Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
    /// Behind a thin pointer, since it is rare.
    runs: Option<Box<Runs>>,
}

/// Each nonempty run under the offset at which it ends.
type Runs = Vec<(usize, *mut [u8])>;

impl Memory {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, runs: None };

    /// # Safety
    /// Until the operation is done, the bytes must stay allocated and be left to it: readable if it
    /// sends, writable if it receives. Only an operation that receives may write through this.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // Callers in C pass null for nothing, which no slice may be made from.
        let start = if len == 0 { std::ptr::dangling_mut() } else { start.cast_mut() };
        Self { start, len, runs: None }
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
            [(_, only)] => Self { start: only.cast(), len, runs: None },
            _ => Self { len, runs: Some(Box::new(runs)), ..Self::EMPTY },
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Says that an operation which is about to end has filled no more than `len` bytes.
    pub fn shorten(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The first byte, if all the others follow it.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.runs.is_none().then_some(self.start)
    }

    /// All the bytes, if they are adjacent.
    #[inline(always)]
    pub fn whole(&self) -> Option<*mut [u8]> {
        self.contiguous().map(|start| std::ptr::slice_from_raw_parts_mut(start, self.len))
    }

    /// Up to `most` adjacent bytes from `offset` on; none if that is past the end.
    #[inline]
    pub fn run(&self, offset: usize, most: usize) -> *mut [u8] {
        let whole = (self.len, std::ptr::slice_from_raw_parts_mut(self.start, self.len));
        let (end, run) = match &self.runs {
            Some(runs) if offset < self.len => {
                runs[runs.partition_point(|&(end, _)| end <= offset)]
            }
            _ => whole,
        };
        let left = end.saturating_sub(offset);
        std::ptr::slice_from_raw_parts_mut(
            run.cast::<u8>().wrapping_add(run.len() - left),
            left.min(most),
        )
    }

    /// [`Self::run`] of an operation that sends.
    #[inline]
    pub fn bytes(&self, offset: usize, most: usize) -> &[u8] {
        // SAFETY: by the constructors' contract.
        unsafe { &*self.run(offset, most) }
    }

    /// Appends everything to `packed`.
    pub fn gather(&self, packed: &mut Vec<u8>) {
        let base = packed.len();
        while packed.len() - base < self.len {
            packed.extend_from_slice(self.bytes(packed.len() - base, usize::MAX));
        }
    }

    /// Stores as much of the frame's payload as fits from `offset` on.
    #[inline(always)]
    pub fn store(&self, offset: usize, frame: Frame) {
        if self.runs.is_none() && offset == 0 {
            // SAFETY: by the constructors' contract.
            unsafe { { frame }.take_into(self.start, self.len) };
        } else {
            self.scatter(offset, frame);
        }
    }

    #[inline(never)]
    fn scatter(&self, mut offset: usize, mut frame: Frame) {
        while offset < self.len && frame.remaining() > 0 {
            let run = self.run(offset, usize::MAX);
            // SAFETY: by the constructors' contract.
            offset += unsafe { frame.take_into(run.cast(), run.len()) };
        }
    }

    /// Overwrites the first `len` bytes of an operation that receives with zeros.
    #[cold]
    pub fn wipe(&self, len: usize) {
        let (mut offset, len) = (0, len.min(self.len));
        while offset < len {
            let run = self.run(offset, len - offset);
            // SAFETY: by the constructors' contract.
            unsafe { run.cast::<u8>().write_bytes(0, run.len()) };
            offset += run.len();
        }
    }

    /// Stores as much of `bytes` as fits.
    #[inline]
    pub fn store_bytes(&self, bytes: &[u8]) {
        let header = ucr_transports::frame::Header::new(0, 0);
        // SAFETY: the frame ends with this statement.
        self.store(0, unsafe { Frame::new(header, bytes.as_ptr(), bytes.len()) });
    }
}
