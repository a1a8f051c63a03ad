//! Registered buffers that are lent out one by one, and made as they are needed.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::abi::ibv_sge;
use super::device::Device;
use super::fault::Fault;
use super::memory::Slots;
use crate::reliable::{Buffer, Lender};

/// A pool grows by at least this many buffers, since each step is a registration.
const LEAST_STEP: usize = 16;
/// After a step has failed, this many requests are refused before the next is tried.
const REFUSALS: u32 = 4096;

/// What the lent buffers keep alive.
#[derive(Default)]
struct Shelf {
    /// The address and key of each free buffer. The last was used last, and is likeliest in cache.
    free: Mutex<Vec<(usize, u32)>>,
    memory: Mutex<Vec<Slots>>,
}

impl Lender for Shelf {
    fn take_back(&self, start: *mut u8, key: u32) {
        self.free.lock().push((start.addr(), key));
    }
}

pub struct Pool {
    shelf: Arc<Shelf>,
    device: Arc<Device>,
    size: usize,
    count: usize,
    /// It does not grow by itself beyond this many buffers.
    pub most: usize,
    refusals: u32,
}

impl Pool {
    /// An empty pool of buffers with `size` bytes each.
    pub fn new(device: &Arc<Device>, size: usize, most: usize) -> Self {
        Self { shelf: Arc::default(), device: device.clone(), size, count: 0, most, refusals: 0 }
    }

    pub fn buffer_size(&self) -> usize {
        self.size
    }

    pub fn grow(&mut self, count: usize) -> Result<(), Fault> {
        let slots = Slots::new(&self.device, count, self.size)?;
        let entry = |index| (slots.bytes(index).addr(), slots.key());
        self.shelf.free.lock().extend((0..count).rev().map(entry));
        self.shelf.memory.lock().push(slots);
        self.count += count;
        Ok(())
    }

    pub fn take(&mut self) -> Option<Buffer> {
        let free = self.shelf.free.lock().pop();
        let (start, key) = free.or_else(|| self.grow_and_take())?;
        let bytes =
            ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), self.size);
        // SAFETY: the bytes are a slot that was free, in a zeroed mapping that the shelf keeps.
        Some(unsafe { Buffer::lent(bytes, self.shelf.clone(), key) })
    }

    #[cold]
    fn grow_and_take(&mut self) -> Option<(usize, u32)> {
        let step = (self.count / 4).max(LEAST_STEP).min(self.most.saturating_sub(self.count));
        if self.refusals > 0 {
            self.refusals -= 1;
        } else if step > 0 && self.grow(step).is_err() {
            self.refusals = REFUSALS;
        }
        self.shelf.free.lock().pop()
    }
}

/// A range of a buffer from a pool, for a work request.
pub fn entry(buffer: &Buffer, range: Range<usize>) -> ibv_sge {
    assert!(range.end <= buffer.size());
    let addr = (buffer.start().addr() + range.start) as u64;
    ibv_sge { addr, length: range.len() as u32, lkey: buffer.key().unwrap_or_default() }
}
