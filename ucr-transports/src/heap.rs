//! Memory that local peers can map read-only, and so copy from without the kernel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::sys::mapping::{self, Mapping};

/// Arenas are sparse, so a large one costs only address space, and saves descriptors.
const ARENA_BYTES: usize = 256 << 20;
const LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;

/// One file of the heap. It is freed with its last block.
#[derive(Debug)]
pub struct Arena {
    /// Unique within its heap, and never 0.
    pub id: u64,
    /// Its memory.
    pub mapping: Mapping,
    /// `None` where the kernel cannot seal a file against writes: the memory is private then.
    file: Option<OwnedFd>,
    /// Lengths of the free ranges, by offset.
    free: Mutex<BTreeMap<usize, usize>>,
}

impl Arena {
    fn new(id: u64, len: usize) -> io::Result<Self> {
        let (file, mapping) = match mapping::sealed_memory("ucr-heap", len, false) {
            Ok((file, mapping)) => (Some(file), mapping),
            Err(_) => (None, Mapping::private(0, len)?),
        };
        Ok(Self { id, mapping, file, free: Mutex::new(BTreeMap::from([(0, len)])) })
    }

    /// What a peer needs to map it.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    fn take(self: &Arc<Self>, len: usize, align: usize) -> Option<Block> {
        let mut free = self.free.lock();
        let fits = |(&start, &room): (&usize, &usize)| {
            let offset = start.next_multiple_of(align);
            (offset + len <= start + room).then_some((start, offset, start + room))
        };
        let (start, offset, end) = free.iter().find_map(fits)?;
        free.remove(&start);
        free.extend(
            [(start, offset - start), (offset + len, end - offset - len)]
                .into_iter()
                .filter(|rest| rest.1 > 0),
        );
        Some(Block { arena: self.clone(), offset, len })
    }
}

/// A range of an arena that nothing else uses until it is dropped.
#[derive(Debug)]
pub struct Block {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl Block {
    /// The first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.arena.mapping.start().wrapping_add(self.offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut free = self.arena.free.lock();
        let len = self.len + free.remove(&(self.offset + self.len)).unwrap_or(0);
        match free.range_mut(..self.offset).next_back() {
            Some((start, room)) if start + *room == self.offset => *room += len,
            _ => _ = free.insert(self.offset, len),
        }
    }
}

/// The arenas of one context.
#[derive(Debug, Default)]
pub struct Heap {
    /// Spares applications without a block the lock in `find`.
    used: AtomicBool,
    arenas: Mutex<(u64, Vec<Weak<Arena>>)>,
}

impl Heap {
    /// Allocates `len` zeroed bytes, aligned to a cache line, or to a page from that size on.
    pub fn allocate(&self, len: usize) -> io::Result<Block> {
        mapping::check_fits_in_memory(len)?;
        let align = if len < PAGE_BYTES { LINE_BYTES } else { PAGE_BYTES };
        let len = len.max(1).next_multiple_of(LINE_BYTES);
        // Relaxed: whoever passes the block to `find`'s thread orders the two.
        self.used.store(true, Ordering::Relaxed);
        let block = self.take(len, align)?;
        block.arena.mapping.reserve(block.offset, len)?;
        // SAFETY: the block lies in its arena's mapping, and nobody else has it yet.
        unsafe { block.start().write_bytes(0, len) };
        Ok(block)
    }

    fn take(&self, len: usize, align: usize) -> io::Result<Block> {
        let (last_id, arenas) = &mut *self.arenas.lock();
        arenas.retain(|arena| arena.strong_count() > 0);
        if let Some(block) = arenas.iter().find_map(|arena| arena.upgrade()?.take(len, align)) {
            return Ok(block);
        }
        *last_id += 1;
        let arena = Arc::new(Arena::new(*last_id, len.max(ARENA_BYTES))?);
        arenas.push(Arc::downgrade(&arena));
        arena.take(len, align).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }

    /// The arena that holds these bytes, and their offset in it.
    #[inline]
    pub fn find(&self, start: *const u8, len: usize) -> Option<(Arc<Arena>, usize)> {
        if !self.used.load(Ordering::Relaxed) {
            return None;
        }
        self.arenas.lock().1.iter().filter_map(Weak::upgrade).find_map(|arena| {
            let offset = start.addr().checked_sub(arena.mapping.start().addr())?;
            (offset.checked_add(len)? <= arena.mapping.size()).then_some((arena, offset))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_and_come_back_zeroed() {
        let heap = Heap::default();
        let [first, second, third, _keep] = [(); 4].map(|()| heap.allocate(8192).unwrap());
        let start = first.start();
        // SAFETY: the block has 8192 bytes.
        unsafe { second.start().write(7) };
        drop((first, third, second));
        let merged = heap.allocate(3 * 8192).unwrap();
        assert_eq!(merged.start(), start);
        // SAFETY: the block has 3 * 8192 bytes.
        assert_eq!(unsafe { start.add(8192).read() }, 0);
    }

    #[test]
    fn a_peer_cannot_map_the_heap_writable() {
        let heap = Heap::default();
        let block = heap.allocate(100).unwrap();
        let (arena, _) = heap.find(block.start(), 100).unwrap();
        assert!(Mapping::import(arena.file().unwrap(), 4096, false, false).is_ok());
        assert!(Mapping::import(arena.file().unwrap(), 4096, true, false).is_err());
    }
}
