//! Collectives that run while the program does something else.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ucr::{ErrorKind, Job, Match, Sum};
use ucr_testkit::Ranks;

use crate::{assert_says, run_job};

#[test]
fn a_start_returns_before_the_other_ranks_have_come() {
    for lanes in ["sm", "tcp"] {
        run_job(Ranks::new(3).env("UCR_TLS", lanes), |job, rank| {
            if job.rank() > 0 {
                rank.hear(job.rank() - 1);
            }
            let start = |call| job.iallreduce_in_place(vec![call; 1 + call * 9000 % 70_000], Sum);
            let requests =
                Vec::from_iter((0..300).map(|call| start(if call < 10 { call } else { 0 })));
            if job.rank() < 2 {
                job.worker().progress().unwrap();
                assert!(!requests[0].is_done());
                rank.tell(job.rank() + 1, &[]);
            }
            // A blocking call takes its turn behind them.
            job.barrier().unwrap();
            for (call, request) in requests.into_iter().enumerate() {
                assert!(request.is_done());
                let (result, sums) = request.wait();
                result.unwrap();
                assert!(sums.iter().all(|&sum| sum == if call < 10 { 3 * call } else { 0 }));
            }
        });
    }
}

#[test]
fn a_collective_advances_while_its_rank_blocks_in_another_call() {
    run_job(Ranks::new(4), |job, _| {
        let request = job.iallreduce_in_place(vec![1; 300_000], Sum);
        if job.rank() == 0 {
            // The sender's sum needs this rank to take several steps.
            job.worker().recv::<u8>(Match::tag(1), &mut []).unwrap();
        }
        let (result, sums) = request.wait();
        result.unwrap();
        assert!(sums == vec![4; 300_000]);
        if job.rank() == 3 {
            job.endpoint(0).unwrap().send::<u8>(1, &[]).unwrap();
        }
    });
}

#[test]
fn tokios_reactor_drives_a_collective_and_learns_that_ranks_disagree() {
    for lanes in ["sm", "tcp"] {
        run_job(Ranks::new(2).env("UCR_TLS", lanes), |job, rank| {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let calls = async {
                let (result, (_, all)) =
                    job.iallgather(vec![job.rank(); 40_000], vec![9; 80_000]).await;
                assert!(result.is_ok() && all == [[0; 40_000], [1; 40_000]].concat());
                // Each waits for the other and no message moves, so only a timer can end this.
                job.ibroadcast(1 - job.rank(), vec![0_u8]).await.0.unwrap_err()
            };
            let error = runtime.block_on(job.worker().progress_during(calls)).unwrap();
            assert_says(&error, "rank 1's call 2 is broadcast of 1 x u8 from root 0");
            rank.barrier_while(|| _ = job.worker().progress());
        });
    }
}

#[test]
fn a_collective_runs_to_its_end_whatever_becomes_of_its_request_or_its_group() {
    run_job(Ranks::new(2), |job, rank| {
        let group = job.split(0, 0).unwrap();
        let mut lent = vec![1; 100_000];
        if job.rank() == 0 {
            let cancelled = group.iallreduce_in_place(lent.clone(), Sum);
            cancelled.cancel();
            drop((cancelled, group.iallreduce_in_place(lent.clone(), Sum), group));
            // Memory that was freed too soon would be reused here.
            let _litter = std::hint::black_box(vec![vec![-1; 100_000]; 4]);
            job.scope(|scope| {
                std::mem::forget(scope.iallreduce_in_place(&mut lent, Sum));
                rank.tell(1, &[]);
            });
        } else {
            rank.hear_while(0, || _ = job.worker().progress());
            for group in [&group, &group, job] {
                lent.fill(1);
                group.allreduce_in_place(&mut lent, Sum).unwrap();
                assert!(lent == vec![2; 100_000]);
            }
        }
        assert!(lent == vec![2; 100_000]);
    });
}

#[test]
fn dropping_the_job_lets_a_running_collective_end_or_tells_the_others() {
    for is_in_time in [true, false] {
        let timeout = if is_in_time { "1m" } else { "10ms" };
        Ranks::new(2).job().env("UCR_CLOSE_TIMEOUT", timeout).run(|rank| {
            let job = Job::from_env().unwrap();
            job.barrier().unwrap();
            let worker = job.worker().clone();
            if job.rank() == 0 {
                let request = job.iallreduce_in_place(vec![1; 100_000], Sum);
                is_in_time.then(|| rank.tell(1, &[]));
                drop(job);
                assert_eq!(request.wait().0.is_ok(), is_in_time);
                rank.tell(1, &[]);
            } else {
                rank.hear(0);
                match job.allreduce_in_place(&mut vec![1; 100_000], Sum) {
                    Ok(()) => assert!(is_in_time),
                    Err(error) => assert_says(&error, "rank 0 has dropped its group"),
                }
            }
            rank.barrier_while(|| _ = worker.progress());
        });
    }
}

#[test]
fn a_scope_that_panics_has_its_memory_back_at_once_and_the_others_are_told() {
    run_job(Ranks::new(2), |job, rank| {
        job.barrier().unwrap();
        let mut data = vec![job.rank(); 100_000];
        if job.rank() == 0 {
            let body = || {
                job.scope(|scope| {
                    let _running = scope.ibroadcast(1, &mut data);
                    panic!("a fault of the program's")
                })
            };
            catch_unwind(AssertUnwindSafe(body)).unwrap_err();
            rank.tell(1, &[]);
        } else {
            rank.hear(0);
            assert_says(&job.broadcast(1, &mut data).unwrap_err(), "rank 0 panicked");
        }
        rank.barrier_while(|| _ = job.worker().progress());
        assert!(data == vec![job.rank(); 100_000]);
    });
}

#[test]
fn a_death_ends_every_queued_call_and_gives_the_buffers_back() {
    run_job(Ranks::new(3), |job, rank| {
        job.barrier().unwrap();
        if job.rank() == 2 {
            rank.hear_while(0, || _ = job.worker().progress());
            rank.hear(1);
            rank.kill(2);
        }
        let requests = [1, 200_000, 5].map(|len| (len, job.iallreduce_in_place(vec![1; len], Sum)));
        rank.tell(2, &[]);
        for (len, request) in requests {
            let (result, data) = job.worker().block_on(request).unwrap();
            assert_eq!((result.unwrap_err().rank(), data.len()), (Some(2), len));
        }
    });
}

#[test]
fn a_handler_may_start_and_wait_for_collectives_while_others_are_running() {
    run_job(Ranks::new(2), |job, _| {
        let (group, first) =
            (ucr::Group::clone(job), job.iallreduce_in_place(vec![1; 100_000], Sum));
        let (sender, results) = std::sync::mpsc::channel();
        job.worker().on_active_message(1, move |_| sender.send(group.barrier()).unwrap());
        job.endpoint(job.rank()).unwrap().send_active::<u8>(1, &[], &[]).unwrap();
        job.worker()
            .progress_until(None, || results.try_recv().map(Result::unwrap).is_ok())
            .unwrap();
        assert!(first.is_done());
        // The handler holds the group, and so the worker.
        job.worker().on_active_message(1, drop);
    });
}

#[test]
fn a_vector_that_has_been_emptied_is_an_empty_part() {
    run_job(Ranks::new(2), |job, _| {
        let mut output = vec![9; 4];
        output.truncate(2 * job.rank());
        let (result, (_, output)) = job.igather(1, vec![job.rank()], output).wait();
        assert!(result.is_ok() && output == [&[][..], &[0, 1]][job.rank()]);
    });
}

#[test]
fn an_overflow_that_nobody_has_looked_at_fails_one_later_call() {
    run_job(Ranks::new(2), |job, _| {
        let (mut dropped, kept) = ([200_u8], job.iallreduce_in_place(vec![200_u8; 2], Sum));
        job.barrier().unwrap();
        assert_eq!(kept.wait().0.unwrap_err().kind(), ErrorKind::Overflow);
        job.scope(|scope| drop(scope.iallreduce_in_place(&mut dropped, Sum)));
        job.worker().progress().unwrap();
        assert_says(
            &job.barrier().unwrap_err(),
            "was dropped: allreduce of 1 x u8 with Sum overflowed",
        );
        job.barrier().unwrap();
    });
}

#[test]
fn dropping_the_job_drives_the_calls_of_all_its_groups_and_an_abandoned_split() {
    Ranks::new(2).job().env("UCR_CLOSE_TIMEOUT", "1m").run(|rank| {
        let job = Job::from_env().unwrap();
        let groups = [(); 2].map(|()| job.split(0, 0).unwrap());
        if job.rank() == 0 {
            groups.into_iter().for_each(|it| drop(it.iallreduce_in_place(vec![1; 100_000], Sum)));
            drop(job.isplit(0, 0));
            return rank.tell(1, &[]);
        }
        rank.hear(0);
        job.split(0, 0).unwrap();
        for group in groups.iter().rev() {
            group.allreduce_in_place(&mut vec![1; 100_000], Sum).unwrap();
        }
    });
}

#[test]
fn a_forked_child_leaves_the_buffers_of_queued_calls_alone() {
    run_job(Ranks::new(2), |job, rank| {
        if job.rank() == 1 {
            rank.hear(0);
            return job.allgather(&[1_u8], &mut [0; 2]).unwrap();
        }
        // It waits for its connection, with the copy of its own part still to make.
        let request = job.iallgather(vec![7_u8], vec![0; 2]);
        // SAFETY: the child only calls ucr, and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let (result, (_, output)) = request.wait();
            let is_refused = job.barrier().is_err() && result.is_err();
            // SAFETY: it ends the process.
            unsafe { libc::_exit(i32::from(!is_refused || output != [0, 0])) }
        }
        let mut status = -1;
        // SAFETY: it writes only `status`.
        unsafe { libc::waitpid(child, &mut status, 0) };
        rank.tell(1, &[]);
        assert_eq!((status, request.wait().1.1), (0, vec![7, 1]));
    });
}

#[test]
fn a_root_may_exit_as_soon_as_its_broadcasts_have_ended() {
    const CALLS: usize = 100;
    run_job(Ranks::new(2).env("UCR_TLS", "tcp"), |job, _| {
        for call in 0..CALLS {
            let (result, data) = job.ibroadcast(0, vec![call * (1 - job.rank()); 4096]).wait();
            assert!(result.is_ok() && data == [call; 4096]);
            if job.rank() == 1 {
                // A message to a root that has gone makes its kernel drop what it still holds.
                _ = job.endpoint(0).unwrap().send(0, b"status");
                std::thread::sleep(std::time::Duration::from_micros(500));
            }
        }
        std::process::exit(0);
    });
}
