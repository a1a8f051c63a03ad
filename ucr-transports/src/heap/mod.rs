//! Memory that local peers can map read-only, and so copy from without the kernel.

mod arena;
mod owned;
mod spans;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use rustix::param::page_size;

pub use self::arena::Arena;
pub use self::owned::{Owned, Record};
use self::spans::{Span, Spans};
use crate::sys::allocation::Allocation;
use crate::sys::headroom::check_fits_in_memory;

/// Messages up to this size are copied through the ring anyway, so such blocks need no sharing.
const SMALL_BYTES: usize = 64 << 10;
/// Freed pages that are kept for the next blocks, since a new page costs ten times its zeroing.
const WARM_BYTES: usize = 32 << 20;

/// Memory that nothing else uses until it is dropped.
#[derive(Debug)]
pub struct Block {
    start: *mut u8,
    record: Option<Record>,
    home: Home,
    heap: Arc<Heap>,
}

#[derive(Debug)]
enum Home {
    Allocator(#[expect(dead_code, reason = "held for its destructor")] Allocation),
    Arena(Span),
}

// SAFETY: a block hands out only a raw pointer, and its heap has a lock.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// The first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.record = None;
        let mut state = self.heap.state.lock();
        state.blocks -= 1;
        let kept = if state.blocks == 0 { 0 } else { WARM_BYTES };
        let surplus = match self.home {
            Home::Allocator(_) => state.warm.trim(kept),
            Home::Arena(span) if span.len <= kept => {
                let older = state.warm.trim(kept - span.len);
                state.warm.insert(span);
                older
            }
            Home::Arena(span) => [state.warm.trim(kept), vec![span]].concat(),
        };
        release(&mut state, surplus);
    }
}

/// The arenas of one context. Without a block it holds no memory and no descriptor.
#[derive(Debug, Default)]
pub struct Heap {
    /// Spares applications without a large block the lock in `find`.
    used: AtomicBool,
    state: Mutex<State>,
    /// Its blocks, and the context's other memory that stays in place.
    pub owned: Arc<Owned>,
}

#[derive(Debug, Default)]
struct State {
    /// By their address. Each stays until all of it is cold.
    arenas: BTreeMap<usize, Arc<Arena>>,
    last_id: u64,
    blocks: usize,
    /// Free spans that still have their pages, and those that have none.
    warm: Spans,
    cold: Spans,
}

/// Makes spans that are in neither set cold. Other threads can use the heap meanwhile.
fn release(state: &mut MutexGuard<State>, spans: Vec<Span>) {
    for span in spans {
        let arena = state.arenas[&span.arena].clone();
        MutexGuard::unlocked(state, || arena.release(span.offset, span.len));
        let merged = state.cold.insert(span);
        if merged.len == arena.mapping.size() {
            state.cold.remove(merged);
            state.arenas.remove(&span.arena);
        }
    }
}

impl Heap {
    /// Allocates `len` zeroed bytes, aligned to a cache line.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        let mut block = self.take(len)?;
        block.record = self.owned.record(block.start, len);
        Ok(block)
    }

    fn take(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        if len <= SMALL_BYTES {
            let allocation = Allocation::zeroed(len)?;
            let start = allocation.start();
            return Ok(self.block(&mut self.state.lock(), start, Home::Allocator(allocation)));
        }
        let len = len.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)?;
        // Relaxed: whoever passes the block to `find`'s thread orders the two.
        self.used.store(true, Ordering::Relaxed);
        let block = match self.take_warm(len) {
            Some(block) => block,
            None => self.take_cold(len).or_else(|_| {
                // The pages that are kept, or their arenas, may be what stands in the way.
                let state = &mut self.state.lock();
                let warm = state.warm.trim(0);
                release(state, warm);
                MutexGuard::unlocked(state, || self.take_cold(len))
            })?,
        };
        // SAFETY: the block lies in its arena's mapping, and nobody else has it yet.
        unsafe { block.start().write_bytes(0, len) };
        Ok(block)
    }

    fn block(self: &Arc<Self>, state: &mut State, start: *mut u8, home: Home) -> Block {
        state.blocks += 1;
        Block { start, record: None, home, heap: self.clone() }
    }

    fn block_of(self: &Arc<Self>, state: &mut State, span: Span) -> Block {
        let start = state.arenas[&span.arena].mapping.start().wrapping_add(span.offset);
        self.block(state, start, Home::Arena(span))
    }

    fn take_warm(self: &Arc<Self>, len: usize) -> Option<Block> {
        let state = &mut self.state.lock();
        state.warm.take(len).map(|span| self.block_of(state, span))
    }

    fn take_cold(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        check_fits_in_memory(len)?;
        let state = &mut self.state.lock();
        let span = loop {
            match state.cold.take(len) {
                Some(span) => break span,
                None => state.grow(len)?,
            }
        };
        let arena = state.arenas[&span.arena].clone();
        MutexGuard::unlocked(state, || arena.mapping.populate(span.offset, len))
            .inspect_err(|_| release(state, vec![span]))?;
        Ok(self.block_of(state, span))
    }

    /// The arena that holds these bytes, and their offset in it.
    #[inline]
    pub fn find(&self, start: *const u8, len: usize) -> Option<(Arc<Arena>, usize)> {
        if !self.used.load(Ordering::Relaxed) {
            return None;
        }
        let state = self.state.lock();
        let (address, arena) = state.arenas.range(..=start.addr()).next_back()?;
        let offset = start.addr() - address;
        (offset.checked_add(len)? <= arena.mapping.size()).then(|| (arena.clone(), offset))
    }
}

impl State {
    /// Adds an arena with room for `len` bytes.
    fn grow(&mut self, len: usize) -> io::Result<()> {
        self.last_id += 1;
        let existing = self.arenas.values().map(|arena| arena.mapping.size()).sum();
        let arena = Arena::new(self.last_id, len, existing)?;
        let address = arena.mapping.start().addr();
        self.cold.insert(Span { len: arena.mapping.size(), arena: address, offset: 0 });
        self.arenas.insert(address, Arc::new(arena));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MprotectFlags, mprotect};

    use super::*;
    use crate::sys::mapping::Mapping;

    const LEN: usize = 2 * SMALL_BYTES;

    #[test]
    fn freed_neighbours_merge_and_come_back_zeroed() {
        let heap = Arc::<Heap>::default();
        let [first, second, third, _keep] = [(); 4].map(|()| heap.allocate(LEN).unwrap());
        let start = first.start();
        // SAFETY: the block has `LEN` bytes.
        unsafe { second.start().write(7) };
        drop((first, third, second));
        let merged = heap.allocate(3 * LEN).unwrap();
        assert_eq!(merged.start(), start);
        // SAFETY: the block has `3 * LEN` bytes.
        assert_eq!(unsafe { start.add(LEN).read() }, 0);
    }

    #[test]
    fn a_peer_cannot_map_the_heap_writable() {
        let heap = Arc::<Heap>::default();
        let block = heap.allocate(LEN).unwrap();
        let (arena, _) = heap.find(block.start(), LEN).unwrap();
        let (file, both) = (arena.file().unwrap(), MprotectFlags::READ | MprotectFlags::WRITE);
        assert!(Mapping::import(file, LEN, true, false).is_err());
        assert!(rustix::io::write(file, &[1]).is_err());
        let peers = Mapping::import(file, LEN, false, false).unwrap();
        assert!(peers.release(0, LEN).is_err());
        // SAFETY: the range is this test's own mapping.
        assert!(unsafe { mprotect(peers.start().cast(), LEN, both) }.is_err());
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(8))]

        #[test]
        fn blocks_never_overlap_and_the_last_takes_every_arena_along(
            steps in proptest::collection::vec((0_usize..24, 0_usize..3 << 20), 64),
        ) {
            let (heap, mut slots) = (Arc::<Heap>::default(), [const { None }; 24]);
            for (slot, len) in steps {
                let block = heap.allocate(len).unwrap();
                let (start, end) = (block.start().addr(), block.start().addr() + len);
                assert!(slots.iter().flatten().all(|&(_, from, to)| to <= start || end <= from));
                assert_eq!(heap.find(block.start(), len).is_some(), len > SMALL_BYTES);
                slots[slot] = Some((block, start, end));
            }
            drop(slots);
            assert!(heap.state.lock().arenas.is_empty());
        }
    }
}
