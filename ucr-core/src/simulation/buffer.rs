//! The programs' memory. It outlives every run, so a late access shows as wrong bytes, not a crash.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;

use crate::proto::memory::{Memory, Pack};

/// What a program writes to memory that it has back, and what a receive's memory starts with.
pub const REUSED: u8 = 0xfe;
pub const BLANK: u8 = 0xff;

/// The payload of the operation with this index. It has no zero, and neither of the bytes above.
pub fn payload(index: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = Rng::with_seed(0);
        (0..1 << 17).map(|_| rng.u8(1..0xf0)).collect()
    });
    &NOISE[index * 67..][..len]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Whole,
    /// In this many runs, which lie in reverse order.
    Scattered(usize),
    Packed,
}

#[derive(Clone)]
pub struct Buffer {
    cells: Rc<Vec<Cell<u8>>>,
    pub shape: Shape,
}

impl Buffer {
    pub fn new(bytes: &[u8], shape: Shape) -> Self {
        let buffer = Self { cells: Rc::new(vec![Cell::new(0); bytes.len()]), shape };
        buffer.write(bytes);
        buffer
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// A range of the bytes, as they lie in memory.
    pub fn raw(&self, range: Range<usize>) -> *mut [u8] {
        let cells = &self.cells[range];
        slice_from_raw_parts_mut(cells.as_ptr().cast::<u8>().cast_mut(), cells.len())
    }

    /// A copy of such a range.
    pub fn copy(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the cells are initialized, and nothing else runs during the copy.
        unsafe { &*self.raw(range) }.to_vec()
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: cells may be written through a shared reference, and nothing else runs meanwhile.
        unsafe { &mut *self.raw(offset..offset + bytes.len()) }.copy_from_slice(bytes);
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (len, count) = (self.len(), if let Shape::Scattered(it) = self.shape { it } else { 1 });
        (0..count).rev().map(move |run| len * run / count..len * (run + 1) / count)
    }

    pub fn read(&self) -> Vec<u8> {
        self.runs().map(|run| self.copy(run)).collect::<Vec<_>>().concat()
    }

    fn write(&self, mut bytes: &[u8]) {
        self.runs().for_each(|run| self.store(run.start, bytes.split_off(..run.len()).unwrap()));
    }

    /// Puts it to another use.
    pub fn reuse(&self) {
        self.store(0, &vec![REUSED; self.len()]);
    }

    pub fn is_all(&self, byte: u8) -> bool {
        self.read() == vec![byte; self.len()]
    }

    pub fn lend(&self) -> Memory {
        match self.shape {
            Shape::Packed => Memory::packed(self.len(), Box::new(self.clone())),
            // SAFETY: the world keeps every buffer until its workers are gone, and holds no
            // reference to the bytes while one of them runs.
            _ => unsafe { Memory::scattered(self.runs().map(|run| self.raw(run))) },
        }
    }
}

impl Pack for Buffer {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.copy(offset..offset + bytes.len()));
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.store(offset, bytes);
    }
}
