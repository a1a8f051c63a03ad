//! The latest ranges that have lost their pages. Its writer never waits for a reader.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

/// A reader that is this far behind has to take everything for lost.
pub const SLOTS: u64 = 1024;

/// A ring with one writer at a time, and any number of readers that each keep their own position.
#[derive(Debug)]
pub struct Log {
    slots: Box<[[AtomicUsize; 2]]>,
    written: AtomicU64,
}

impl Log {
    pub fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| Default::default()).collect(), written: 0.into() }
    }

    /// The position of the next range.
    pub fn end(&self) -> u64 {
        // Pairs with the store of `written` in `push`, so the slots before it are visible.
        self.written.load(Ordering::Acquire)
    }

    pub fn push(&self, lost: Range<usize>) {
        let position = self.end();
        let [start, end] = &self.slots[(position % SLOTS) as usize];
        // These pair with the loads in `since`: a reader that sees one also sees `position` as the end.
        start.store(lost.start, Ordering::Release);
        end.store(lost.end, Ordering::Release);
        // Pairs with the load in `end`.
        self.written.store(position + 1, Ordering::Release);
    }

    /// Reports the ranges from `from` on, and gives the position after them.
    pub fn since(&self, from: u64, mut lost: impl FnMut(Range<usize>)) -> u64 {
        let to = self.end();
        for position in from..to {
            let [start, end] = &self.slots[(position % SLOTS) as usize];
            // These pair with the stores of the slot in `push`.
            let range = start.load(Ordering::Acquire)..end.load(Ordering::Acquire);
            if self.end() - position >= SLOTS {
                lost(0..usize::MAX);
                break;
            }
            lost(range);
        }
        to
    }
}
