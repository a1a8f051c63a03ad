//! Collectives allocate nothing once they are warm.

use std::time::Instant;

use ucr::{Job, Max, Sum};
use ucr_testkit::{Ranks, usage};

use crate::run_job;

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

/// Pools grow whenever timing brings a new peak, so this repeats `stretch` until its count is at `most`
/// on every rank.
#[track_caller]
fn assert_settles(job: &Job, most: u64, mut stretch: impl FnMut() -> u64) {
    let mut counts = Vec::new();
    while counts.last().is_none_or(|&count| count > most) {
        assert!(counts.len() < 100, "{counts:?}");
        let mut count = [stretch()];
        job.allreduce_in_place(&mut count, Max).unwrap();
        counts.push(count[0]);
    }
}

#[test]
fn steady_collectives_allocate_nothing() {
    run_job(Ranks::new(3), |job, _| {
        for len in [3, 3000, 90_000] {
            let (input, mut output) = (vec![1.0; len], vec![0.0; len]);
            let mut round = || {
                job.barrier().unwrap();
                job.broadcast(1, &mut output).unwrap();
                job.reduce(2, &input, &mut output, Sum).unwrap();
                job.allreduce(&input, &mut output, Sum).unwrap();
                job.allgather(&input[..len / 3], &mut output).unwrap();
                job.alltoall(&input, &mut output).unwrap();
            };
            println!("{len} elements");
            assert_settles(job, 0, || {
                let start = Instant::now();
                let allocating: u64 = (0..50).map(|_| usage::allocations(&mut round).min(1)).sum();
                // Ten times a second, a call that waits checks for failures, and that allocates.
                allocating.saturating_sub(1 + start.elapsed().as_millis() as u64 / 100)
            });
        }
    });
}

#[test]
fn a_stream_of_broadcasts_allocates_next_to_nothing() {
    const CALLS: u64 = 20_000;
    run_job(Ranks::new(2), |job, _| {
        let stream = || (0..CALLS).for_each(|call| job.broadcast(0, &mut [call]).unwrap());
        assert_settles(job, 19, || usage::allocations(stream));
    });
}
