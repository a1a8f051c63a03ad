//! Message buffers: slices of one page-aligned allocation.

use std::ops::{Deref, DerefMut};

use ucr::Context;

use super::options::MemoryKind;
use crate::exit::{Code, Failure, Result};

const CACHE_LINE: usize = 64;

/// `len` bytes of ordinary memory, all resident.
pub fn heap(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| too_large(len))?;
    bytes.resize(len, 1);
    Ok(bytes)
}

fn too_large(len: usize) -> Failure {
    Failure::new(Code::Failed, format!("cannot allocate {len} bytes; lower -m or -W"))
}

enum Allocation {
    Heap(Vec<u8>),
    Ucr(ucr::Buf),
}

/// Bytes that start on a page boundary, as OSU's do.
pub struct Memory {
    allocation: Allocation,
    start: usize,
    len: usize,
}

impl Memory {
    pub fn new(context: &Context, kind: MemoryKind, len: usize) -> Result<Self> {
        let page = rustix::param::page_size();
        let padded = len.saturating_add(page);
        let (address, allocation) = match kind {
            MemoryKind::Heap => heap(padded).map(|v| (v.as_ptr().addr(), Allocation::Heap(v)))?,
            MemoryKind::Ucr => {
                let mut buf = context.alloc(padded)?;
                buf.fill(1);
                (buf.as_ptr().addr(), Allocation::Ucr(buf))
            }
        };
        Ok(Self { allocation, start: address.next_multiple_of(page) - address, len })
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &self.allocation {
            Allocation::Heap(bytes) => bytes,
            Allocation::Ucr(buf) => buf,
        };
        &all[self.start..][..self.len]
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let all: &mut [u8] = match &mut self.allocation {
            Allocation::Heap(bytes) => bytes,
            Allocation::Ucr(buf) => buf,
        };
        &mut all[self.start..][..self.len]
    }
}

/// Where the messages of one window lie in their memory.
#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    pub messages: usize,
    /// From one message to the next; 0 if they share a buffer.
    pub stride: usize,
}

impl Layout {
    pub fn new(size: usize, messages: usize, shared: bool) -> Self {
        let stride = if shared { 0 } else { size.max(1).next_multiple_of(CACHE_LINE) };
        Self { size, messages, stride }
    }

    /// Messages with no gaps between them, as OSU lays them in a window.
    pub fn end_to_end(size: usize, messages: usize) -> Self {
        Self { size, messages, stride: size.max(1) }
    }

    pub fn bytes(self) -> usize {
        self.stride.saturating_mul(self.messages).max(self.size).max(1)
    }

    /// Each message's offset and bytes.
    #[inline]
    pub fn messages(self, memory: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
        let offsets = (0..self.messages).map(move |index| index * self.stride);
        offsets.map(move |offset| (offset, &memory[offset..offset + self.size]))
    }

    /// Each buffer once, even if messages share it.
    #[inline]
    pub fn buffers(self, memory: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
        let step = if self.stride == 0 { memory.len() } else { self.stride };
        memory.chunks_exact_mut(step).map(move |buffer| &mut buffer[..self.size])
    }
}

/// Gives an emptied vector's allocation to elements that differ only in their lifetime, so that
/// one vector serves the requests of every scope.
#[inline]
pub fn recycle<A, B>(mut vector: Vec<A>) -> Vec<B> {
    vector.clear();
    vector.into_iter().map(|_| unreachable!("the vector is empty")).collect()
}

#[cfg(test)]
mod tests {
    use crate::bench::options::Options;

    #[test]
    fn the_operations_of_a_one_sided_window_lie_end_to_end() {
        for test in ["put_bw", "get_bw"] {
            let layout = Options::parse_line(&format!("{test} -W 3")).layout(8);
            let offsets = Vec::from_iter(layout.messages(&[0; 24]).map(|(offset, _)| offset));
            assert_eq!((offsets, layout.bytes()), (vec![0, 8, 16], 24));
        }
    }

    #[test]
    fn recycling_keeps_the_allocation() {
        let byte = 0;
        let mut borrowed = Vec::with_capacity(64);
        borrowed.push(&byte);
        assert_eq!(super::recycle::<_, &'static u8>(borrowed).capacity(), 64);
    }
}
