//! What a rank costs as the job grows. `--nocapture` shows the figures of docs/launchers.md.

use std::time::Instant;

use ucr::Job;
use ucr_testkit::{Ranks, usage};

#[test]
#[ignore = "starts 64 ranks"]
fn a_rank_holds_descriptors_only_for_the_ranks_that_it_talks_to() {
    for (lanes, size) in ["sm", "tcp"].into_iter().flat_map(|it| [2, 16, 64].map(|n| (it, n))) {
        Ranks::new(size).job().env("UCR_TLS", lanes).run(|rank| {
            rank.barrier();
            let (memory, descriptors) = (usage::resident(), usage::descriptors());
            let measure = |stage, start: Instant, job: &Job| {
                let time = start.elapsed();
                rank.barrier_while(|| _ = job.worker().progress());
                let (kib, open) =
                    (usage::resident().saturating_sub(memory) >> 10, usage::descriptors());
                if rank.index() == 1 {
                    let open = open - descriptors;
                    println!("{lanes} {size} {stage}: {time:.1?}, {kib} KiB, {open} descriptors");
                }
                rank.barrier_while(|| _ = job.worker().progress());
                open
            };
            let start = Instant::now();
            let job = Job::from_env().unwrap();
            let joined = measure("join", start, &job);
            assert!(joined - descriptors <= 10);

            let start = Instant::now();
            job.barrier().unwrap();
            // Where the ranks outnumber the CPUs, short data passes through rank 0.
            let neighbours =
                if rank.index() == 0 { size - 1 } else { 2 * size.ilog2() as usize - 1 };
            assert!(measure("barrier", start, &job) - joined <= 2 * neighbours);

            let start = Instant::now();
            job.alltoall(&vec![0_u8; size << 10], &mut vec![0; size << 10]).unwrap();
            assert!(measure("alltoall", start, &job) - joined <= 2 * (size - 1));
        });
    }
}
