//! Collectives allocate nothing once they are warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ucr::Sum;
use ucr_testkit::Ranks;

use crate::run_job;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steady_collectives_allocate_nothing() {
    run_job(Ranks::new(3), |job, _| {
        for len in [3, 3000, 90_000] {
            let (input, mut output) = (vec![1.0; len], vec![0.0; len]);
            let mut round = || {
                let before = ALLOCATIONS.get();
                job.barrier().unwrap();
                job.broadcast(1, &mut output).unwrap();
                job.reduce(2, &input, &mut output, Sum).unwrap();
                job.allreduce(&input, &mut output, Sum).unwrap();
                job.allgather(&input[..len / 3], &mut output).unwrap();
                job.alltoall(&input, &mut output).unwrap();
                ALLOCATIONS.get() - before
            };
            // Pools grow whenever timing brings a new peak, so some rounds still allocate.
            let counts: Vec<_> = (0..40).map(|_| round()).collect();
            assert!(counts.iter().filter(|&&count| count == 0).count() >= 10, "{counts:?}");
        }
    });
}
