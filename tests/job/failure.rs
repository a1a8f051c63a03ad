//! Ranks that die, leave, dawdle or disagree.

mod arguments;
mod disagreement;
mod timeouts;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ucr::{ErrorKind, Match, Sum};
use ucr_testkit::Ranks;

use crate::{assert_says, run_job};

#[test]
fn every_survivor_learns_which_rank_died_while_the_others_stay_alive() {
    const VICTIM: usize = 5;
    let cases = [("sm", 1, true), ("sm", 1 << 16, true), ("sm", 1, false), ("tcp", 1 << 16, true)];
    for (lanes, len, connected) in cases {
        run_job(Ranks::new(8).env("UCR_TLS", lanes), |job, rank| {
            let (input, mut output) = (vec![1.0; len], vec![0.0; len]);
            if connected {
                job.allreduce(&input, &mut output, Sum).unwrap();
                rank.barrier_while(|| _ = job.worker().progress());
            }
            if job.rank() == VICTIM {
                rank.kill(VICTIM);
            }
            let error = job.allreduce(&input, &mut output, Sum).unwrap_err();
            assert_says(&error, "rank 5 is lost");
            assert_eq!(job.barrier().unwrap_err().to_string(), error.to_string());
            // The survivors neither exit nor progress until all of them have their error.
            let survivors = || (0..8).filter(|&index| index != VICTIM);
            survivors().for_each(|other| rank.tell(other, &[]));
            survivors().for_each(|other| drop(rank.hear(other)));
        });
    }
}

#[test]
fn a_large_send_to_a_survivor_that_gave_up_fails_and_endpoints_go_on() {
    run_job(Ranks::new(4), |job, rank| {
        job.barrier().unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
        // Rank 0 waits for rank 1 first, so rank 2's data is never received.
        match job.rank() {
            1 => rank.kill(1),
            3 => return job.reduce(0, &[1; 50_000], &mut [], Sum).unwrap(),
            _ => {}
        }
        if job.rank() == 0 {
            rank.await_exit(3);
        }
        let error = job.reduce(0, &[1; 50_000], &mut [0; 50_000], Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert_says(&error, "rank 1 is lost");
        let other = 2 - job.rank();
        rank.tell(other, &[]);
        rank.hear(other);
        job.endpoint(other).unwrap().send(0, b"still here").unwrap();
        assert_eq!(job.worker().recv_vec::<u8>(Match::any()).unwrap().1, b"still here");
    });
}

#[test]
fn ranks_that_finish_and_exit_early_fail_nobody() {
    for (lanes, abruptly) in [("sm", false), ("sm", true), ("tcp", false), ("tcp", true)] {
        run_job(Ranks::new(2).env("UCR_TLS", lanes), |job, rank| {
            let mut data = [job.rank() + 7; 1000];
            if job.rank() == 1 {
                rank.hear_while(0, || _ = job.worker().progress());
                rank.await_exit(0);
                job.worker().progress().unwrap();
            }
            job.broadcast(0, &mut data).unwrap();
            assert_eq!(data, [7; 1000]);
            if job.rank() == 0 {
                rank.tell(1, &[]);
            }
            if abruptly {
                std::process::exit(0);
            }
        });
    }
}

#[test]
fn every_broadcast_of_a_root_that_exits_reaches_a_rank_that_lags() {
    const CALLS: usize = 300;
    for abruptly in [false, true] {
        run_job(Ranks::new(2).env("UCR_TLS", "tcp").env("UCR_CLOSE_TIMEOUT", "1ms"), |job, _| {
            for call in 0..CALLS {
                let mut data = [if job.rank() == 0 { call } else { 0 }; 4096];
                job.broadcast(0, &mut data).unwrap();
                assert_eq!(data, [call; 4096]);
                if job.rank() == 1 {
                    // A message to a root that has gone makes its kernel drop what it still holds.
                    _ = job.endpoint(0).unwrap().send(0, b"status");
                    std::thread::sleep(Duration::from_micros(500));
                }
            }
            if abruptly {
                std::process::exit(0);
            }
        });
    }
}

#[test]
fn errors_name_the_rank_that_failed_first_and_not_only_the_one_that_followed() {
    for (lanes, killed) in [("sm", true), ("sm", false), ("tcp", true)] {
        run_job(Ranks::new(4).env("UCR_TLS", lanes), |job, rank| {
            job.alltoall(&[0; 4], &mut [0; 4]).unwrap();
            rank.barrier_while(|| _ = job.worker().progress());
            // Each waits for the rank above it, and gives up without another call.
            if job.rank() == 3 {
                if killed {
                    rank.kill(3);
                }
                return;
            }
            let above = job.endpoint(job.rank() + 1).unwrap();
            assert_says(
                &job.worker().recv_vec::<u8>(Match::any().from(&above)).unwrap_err(),
                "rank 3",
            );
            std::process::exit(0);
        });
    }
}

#[test]
fn a_rank_that_finished_early_is_not_blamed_for_a_later_failure() {
    run_job(Ranks::new(3), |job, rank| {
        job.barrier().unwrap();
        if job.rank() == 0 {
            return;
        }
        job.endpoint(0).unwrap().closed().wait().0.unwrap();
        if job.rank() == 1 {
            rank.hear(2);
            rank.kill(1);
        }
        rank.tell(1, &[]);
        let text = job.endpoint(1).unwrap().closed().wait().0.unwrap_err().to_string();
        assert!(text.contains("rank 1") && !text.contains("rank 0"), "{text}");
    });
}

#[test]
fn a_rank_that_leaves_without_its_part_is_named() {
    run_job(Ranks::new(3), |job, _| {
        job.barrier().unwrap();
        if job.rank() != 2 {
            assert_says(&job.barrier().unwrap_err(), "rank 2 has left");
        }
    });
}

#[test]
fn survivors_that_exit_at_their_error_do_not_get_the_blame() {
    for (size, victim) in [(6, 3), (11, 0), (11, 9)] {
        run_job(Ranks::new(size), |job, rank| {
            job.alltoall(&vec![0_u8; size << 10], &mut vec![0; size << 10]).unwrap();
            rank.barrier_while(|| _ = job.worker().progress());
            if job.rank() == victim {
                rank.kill(victim);
            }
            let error = job.allreduce(&[1], &mut [0], Sum).unwrap_err();
            assert_says(&error, &format!("rank {victim} is lost"));
            std::process::exit(0);
        });
    }
}

/// The others wait long enough to report their calls, which the slow rank must not take amiss.
#[test]
fn a_slow_rank_is_waited_for() {
    for (name, value) in [("UCR_TLS", "sm"), ("UCR_TLS", "tcp"), ("UCR_RNDV_THRESH", "0")] {
        run_job(Ranks::new(3).env(name, value), |job, _| {
            job.barrier().unwrap();
            for len in [1, 100_000] {
                if job.rank() == 1 {
                    std::thread::sleep(Duration::from_millis(350));
                }
                let mut output = vec![job.rank(); len];
                job.broadcast(1, &mut output).unwrap();
                assert_eq!(output, vec![1; len]);
                job.allreduce(&vec![1; len], &mut output, Sum).unwrap();
                assert_eq!(output, vec![3; len]);
            }
        });
    }
}

#[test]
fn a_caught_panic_in_an_operation_ends_the_collectives_for_all() {
    run_job(Ranks::new(4), |job, _| {
        let add = |a: i32, b: i32| if job.rank() == 0 { panic!("overflow") } else { a + b };
        let first = catch_unwind(AssertUnwindSafe(|| job.allreduce(&[1], &mut [0], add)));
        assert_eq!(first.is_err(), job.rank() == 0);
        assert_says(&job.allreduce(&[1], &mut [0], Sum).unwrap_err(), "rank 0 panicked");
    });
}

#[test]
fn a_rank_too_busy_for_its_first_handshake_is_named_with_the_setting() {
    run_job(
        Ranks::new(2).env("UCR_TLS", "tcp").env("UCR_CONNECT_TIMEOUT", "200ms"),
        |job, rank| {
            if job.rank() == 1 {
                let error = job.barrier().unwrap_err();
                assert_says(&error, "rank 0");
                assert_says(&error, "UCR_CONNECT_TIMEOUT");
            }
            rank.barrier();
        },
    );
}

#[test]
fn a_rank_that_has_sent_and_left_is_still_known_by_its_rank() {
    run_job(Ranks::new(2), |job, _| {
        if job.rank() == 1 {
            return job.endpoint(0).unwrap().send(1, b"result").unwrap();
        }
        let source = job.worker().recv(Match::tag(1), &mut [0_u8; 6]).unwrap().source;
        _ = job.worker().recv::<u8>(Match::any().from(source), &mut []).unwrap_err();
        assert_eq!(job.worker().endpoint(source).unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(job.rank_of(source), Some(1));
        assert_says(&job.endpoint(1).unwrap().send(1, b"thanks").unwrap_err(), "rank 1");
    });
}
