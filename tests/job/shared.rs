//! Jobs on a progress thread.

use ucr::{Job, Match, SharedJob, Sum};
use ucr_testkit::Ranks;

use crate::assert_says;

#[test]
fn a_collective_ends_while_the_thread_that_started_it_never_calls_ucr() {
    for lanes in ["sm", "tcp"] {
        Ranks::new(3).job().env("UCR_TLS", lanes).run(|rank| {
            let mut sums = vec![1.0; 400_000];
            if rank.index() == 0 {
                Job::from_env().unwrap().allreduce_in_place(&mut sums, Sum).unwrap();
                (1..3).for_each(|other| rank.tell(other, &[]));
            } else {
                let job = SharedJob::from_env().unwrap();
                let request = job.allreduce_in_place(sums, Sum);
                rank.hear(0);
                let result;
                (result, sums) = request.wait();
                result.unwrap();
            }
            assert!(sums == vec![3.0; 400_000]);
        });
    }
}

#[test]
fn tasks_of_a_runtime_each_use_a_group_and_pass_messages() {
    Ranks::new(4).job().run(|_| {
        let job = SharedJob::from_env().unwrap();
        let (me, runtime) = (job.rank(), tokio::runtime::Runtime::new().unwrap());
        runtime.block_on(async {
            let groups = (job.split(me / 2, 0), job.split_by_host(), job.subgroup(&[3, 1]));
            let groups = [groups.0.await.ok(), groups.1.await.ok(), groups.2.await.unwrap()];
            assert_eq!(groups.each_ref().map(Option::is_some), [true, true, me % 2 == 1]);
            let work = |group: ucr::SharedGroup| async move {
                let counts = Vec::from_iter(group.job_ranks());
                let expected = Vec::from_iter(counts.iter().flat_map(|&it| vec![it; it]));
                for _ in 0..50 {
                    let output = vec![9; expected.len()];
                    let (result, (_, all)) = group.allgatherv(vec![me; me], output, &counts).await;
                    assert!(result.is_ok() && all == expected);
                }
                group.barrier().await.unwrap();
            };
            for task in
                Vec::from_iter(groups.into_iter().flatten().map(|it| tokio::spawn(work(it))))
            {
                task.await.unwrap();
            }
            job.endpoint((me + 1) % 4).await.unwrap().send(1, vec![me]).await.0.unwrap();
            let (received, sender) = job.worker().recv_vec::<usize>(Match::tag(1)).await.unwrap();
            assert_eq!(job.rank_of(received.source).await.unwrap(), Some(sender[0]));
            job.barrier().await.unwrap();
        });
    });
}

#[test]
fn a_panic_in_an_operation_fails_the_group_but_not_the_progress_thread() {
    Ranks::new(2).job().run(|rank| {
        let job = SharedJob::from_env().unwrap();
        let (group, me) = (job.split(0, 0).wait().unwrap(), job.rank());
        let add =
            move |a: f32, b: f32| if me == 0 { panic!("a fault of the program's") } else { a + b };
        let (result, data) = group.allreduce_in_place(vec![1.0; 1000], add).wait();
        assert_eq!((result.is_err(), data.len()), (true, 1000));
        assert_says(&group.barrier().wait().unwrap_err(), "rank 0 panicked");
        job.barrier().wait().unwrap();
        rank.barrier();
    });
}
