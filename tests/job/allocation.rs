//! Collectives allocate nothing once they are warm.

use ucr::Sum;
use ucr_testkit::{Ranks, usage};

use crate::run_job;

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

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
            // Pools grow whenever timing brings a new peak, so look for a quiet stretch.
            let mut counts = Vec::new();
            while counts.last() != Some(&0) {
                assert!(counts.len() < 100, "at {len} elements: {counts:?}");
                let before = usage::allocations();
                assert!(before > 0, "allocations are not counted");
                (0..50).for_each(|_| round());
                let mut count = [usage::allocations() - before];
                job.allreduce_in_place(&mut count, Sum).unwrap();
                counts.push(count[0]);
            }
        }
    });
}

#[test]
fn a_stream_of_broadcasts_allocates_next_to_nothing() {
    const CALLS: u64 = 20_000;
    run_job(Ranks::new(2), |job, _| {
        let stream = || {
            let before = usage::allocations();
            (0..CALLS).for_each(|call| job.broadcast(0, &mut [call]).unwrap());
            usage::allocations() - before
        };
        let counts = [stream(), stream(), stream(), stream()];
        assert!(counts.iter().any(|&count| count < 20), "{counts:?}");
    });
}
