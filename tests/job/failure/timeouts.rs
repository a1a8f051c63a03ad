//! `UCR_COLLECTIVE_TIMEOUT`.

use std::time::Duration;

use ucr::{ErrorKind, Lane, Sum};
use ucr_testkit::Ranks;

use crate::{assert_says, run_job};

fn ranks(size: usize) -> Ranks {
    Ranks::new(size).env("UCR_COLLECTIVE_TIMEOUT", "500ms")
}

#[test]
fn a_rank_that_never_comes_is_named_by_those_that_wait_for_it() {
    for (lanes, is_connected, blocks) in
        [("sm", true, true), ("sm", false, false), ("tcp", true, false)]
    {
        run_job(ranks(4).env("UCR_TLS", lanes), |job, rank| {
            if is_connected {
                job.allreduce_in_place(&mut [0; 4], Sum).unwrap();
            }
            rank.barrier_while(|| _ = job.worker().progress());
            let call = || match blocks {
                true => job.allreduce_in_place(&mut [0_u64; 4], Sum),
                false => {
                    job.worker().block_on(job.iallreduce_in_place(vec![0_u64; 4], Sum)).unwrap().0
                }
            };
            if job.rank() == 3 {
                (0..3).for_each(|other| drop(rank.hear(other)));
            }
            // The late rank may find all that it needs, and fail only in its next call.
            let error = call().and_then(|()| job.barrier()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            let number = 1 + usize::from(is_connected);
            assert_says(
                &error,
                &format!(
                    "allreduce of 4 x u64 with Sum (call {number}) has exceeded UCR_COLLECTIVE_TIMEOUT"
                ),
            );
            if job.rank() < 3 {
                // Some wait only for a rank that waits for rank 3, and learn from that one who is missing.
                assert_says(&error, &format!("TIMEOUT: rank {} was waiting for rank", job.rank()));
                assert_says(&error, "was waiting for rank 3");
                assert_says(&error, "No answer has come from rank 3:");
                assert_eq!(error.rank(), Some(3));
                rank.tell(3, &[]);
            }
            rank.barrier_while(|| _ = job.worker().progress());
        });
    }
}

#[test]
fn the_root_of_a_gather_names_all_that_are_missing_and_no_other() {
    run_job(ranks(6), |job, rank| {
        job.alltoall_in_place(&mut [0; 6]).unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
        let gather = || job.gather(0, &[0], &mut [0; 6]);
        match job.rank() {
            0 => assert_says(&gather().unwrap_err(), "rank 0 was waiting for ranks 2, 5."),
            2 | 5 => {}
            _ => gather().unwrap(),
        }
        rank.barrier();
    });
}

#[test]
fn a_rank_that_stops_in_the_middle_of_a_long_message_holds_nobody() {
    for lanes in ["mm", "tcp"] {
        run_job(ranks(2).env("UCR_TLS", lanes), |job, rank| {
            let mut data = vec![job.rank() as u8; 64 << 20];
            job.barrier().unwrap();
            if job.rank() == 0 {
                let error = job.broadcast(1, &mut data).unwrap_err();
                assert_says(&error, "rank 0 was waiting for rank 1");
                assert_eq!((data[0], data[data.len() - 1]), (1, 0));
                data.fill(7);
            } else {
                let request = job.ibroadcast(1, data.clone());
                let peer = job.endpoint(0).unwrap();
                let sent = || {
                    [Lane::Mm, Lane::Tcp]
                        .map(|it| peer.lanes().traffic(it).sent)
                        .iter()
                        .sum::<u64>()
                };
                while sent() < 1 << 20 {
                    job.worker().progress().unwrap();
                }
                assert!(!request.is_done());
            }
            rank.barrier();
            rank.barrier_while(|| _ = job.worker().progress());
            assert!(job.rank() == 1 || data.iter().all(|&byte| byte == 7));
        });
    }
}

#[test]
fn only_time_without_headway_counts() {
    run_job(Ranks::new(8).env("UCR_COLLECTIVE_TIMEOUT", "2s"), |job, rank| {
        job.alltoall_in_place(&mut vec![0; 8000]).unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
        std::thread::sleep(Duration::from_millis(400) * job.rank() as u32);
        job.gather(0, &[0], &mut [0; 8]).unwrap();
    });
}
