//! Groups: how they are made, and that they leave each other alone.

use ucr::{ErrorKind, Group, Match, Sum};
use ucr_testkit::{Ranks, usage};

use crate::collectives::sequential::check_random_calls;
use crate::{assert_says, run_job};

#[track_caller]
fn assert_members(group: &Group, job_rank: usize, expected: &[usize]) {
    assert_eq!(Vec::from_iter(group.job_ranks()), expected);
    assert_eq!(expected[group.rank()], job_rank);
    let mut heard = vec![0; group.size()];
    group.allgather(&[job_rank], &mut heard).unwrap();
    assert_eq!(heard, expected);
}

#[test]
fn a_split_orders_ranks_by_key_and_then_as_they_were() {
    run_job(Ranks::new(7), |job, _| {
        let me = job.rank();
        let half = job.split(me % 2, [5, 0, 1, 0, 1, 0, 0][me]).unwrap();
        assert_members(&half, me, [&[6, 2, 4, 0][..], &[1, 3, 5]][me % 2]);
        let pair = job.worker().block_on(half.isplit(half.rank() / 2, 0)).unwrap().unwrap();
        assert_members(
            &pair,
            me,
            [&[4, 0][..], &[1, 3], &[6, 2], &[1, 3], &[4, 0], &[5], &[6, 2]][me],
        );
        check_random_calls(&half, 3, 3);

        let next = (half.rank() + 1) % half.size();
        half.endpoint(next).unwrap().send(0, &[half.rank()]).unwrap();
        let (received, sender) = job.worker().recv_vec::<usize>(Match::any()).unwrap();
        assert_eq!(half.rank_of(received.source), Some(sender[0]));
        assert_eq!(half.rank_of(job.endpoint((me + 1) % 6).unwrap().id()), None);
        assert_says(&half.endpoint(4).unwrap_err(), "no rank 4 in a group");
    });
}

#[test]
fn a_split_by_host_follows_the_nodes() {
    // Without a boot id, a rank's own host name makes it a node.
    let ranks = Ranks::new(5).confine(1, "no-proc,uts").confine(3, "no-proc,uts");
    run_job(ranks, |job, _| {
        assert_eq!(job.nodes(), [0, 1, 0, 2, 0]);
        let local = job.split_by_host().unwrap();
        let alone = [job.rank()];
        assert_members(&local, job.rank(), if job.rank() % 2 == 0 { &[0, 2, 4] } else { &alone });
        check_random_calls(job, 5, 3);
    });
}

#[test]
fn lists_make_groups_of_their_ranks_in_their_order() {
    run_job(Ranks::new(5), |job, _| {
        let (me, list) = (job.rank(), [4, 0, 2]);
        let group = job.subgroup(&list).unwrap();
        assert_eq!(group.is_some(), list.contains(&me));
        group.iter().for_each(|group| assert_members(group, me, &list));

        let list = [&[1, 0][..], &[1, 0], &[], &[3, 4], &[3, 4]][me];
        let group = job.worker().block_on(job.isubgroup(list)).unwrap().unwrap();
        assert_eq!(group.is_some(), me != 2);
        group.iter().for_each(|group| assert_members(group, me, list));
    });
}

#[test]
fn a_bad_list_is_named_and_leaves_nobody_waiting() {
    run_job(Ranks::new(3), |job, rank| {
        assert_says(&job.subgroup(&[1, 2, 1]).unwrap_err(), "the list names rank 1 twice");
        assert_says(&job.subgroup(&[0, 3]).unwrap_err(), "names rank 3, but there are only 3");
        let error =
            job.subgroup(if job.rank() == 2 { &[2, 1, 0] } else { &[0, 1, 2] }).unwrap_err();
        assert_says(&error, "which has passed another list");
        job.barrier().unwrap();

        let error = job.subgroup(if job.rank() == 1 { &[0, 0] } else { &[0, 1] }).unwrap_err();
        assert_says(&error, "the list names rank 0 twice");
        rank.barrier_while(|| _ = job.worker().progress());
    });
}

#[test]
fn groups_of_the_same_ranks_run_in_any_order_and_fail_alone() {
    run_job(Ranks::new(4), |job, rank| {
        let mut groups = Vec::from_iter((0..4).map(|index| (index, job.split(0, 0).unwrap())));
        groups.rotate_left(job.rank());
        for len in [1, 50_000] {
            let start = |(index, group): &(usize, Group)| {
                (*index, group.iallreduce_in_place(vec![*index; len], Sum))
            };
            for (index, request) in Vec::from_iter(groups.iter().map(start)).into_iter().rev() {
                let (result, sums) = request.wait();
                result.unwrap();
                assert!(sums == vec![4 * index; len]);
            }
        }
        groups.rotate_right(job.rank());
        let error =
            groups[0].1.allreduce_in_place(&mut vec![0; 1 + job.rank() / 3], Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Job);
        groups[1].1.barrier().unwrap();
        job.barrier().unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
    });
}

#[test]
fn a_death_ends_only_the_groups_of_that_rank_which_is_named_as_in_the_job() {
    run_job(Ranks::new(6), |job, rank| {
        let half = job.split(job.rank() % 2, 0).unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
        if job.rank() == 5 {
            rank.kill(5);
        }
        rank.await_exit(5);
        match half.allreduce_in_place(&mut [1], Sum) {
            Ok(()) => assert_eq!(job.rank() % 2, 0),
            Err(error) => {
                assert_eq!((job.rank() % 2, error.rank()), (1, Some(5)));
                assert_says(&error, "rank 5 is lost");
            }
        }
    });
}

#[test]
fn what_was_sent_in_a_group_that_has_failed_is_not_held() {
    // On one CPU, a group's messages are read only after it has failed.
    run_job(Ranks::new(2).confine_all("one-cpu"), |job, rank| {
        let churn = || {
            for _ in 0..20 {
                let group = job.split(0, 0).unwrap();
                if job.rank() == 0 {
                    (0..20).for_each(|_| group.broadcast(0, &mut [0_u8; 10_000]).unwrap());
                    rank.tell(1, &[]);
                } else {
                    rank.hear_while(0, || _ = job.worker().progress());
                    group.broadcast(0, &mut [0_u8]).unwrap_err();
                }
            }
            usage::heap()
        };
        let (before, after) = (churn(), churn());
        job.barrier().unwrap();
        assert!(after < before + (1 << 20), "{before} {after}");
    });
}

#[test]
fn groups_that_come_and_go_leave_nothing_behind() {
    // Timing decides when pools grow, and when the first message is held and brings the inbox's 32 KiB
    // of ballast. With this many groups, such steps stay far below one allocation for each.
    const GROUPS: usize = 8000;
    const SMALLEST_ALLOCATION: usize = 32;
    run_job(Ranks::new(3), |job, _| {
        let churn = |groups| {
            for colour in 0..groups {
                let group = job.split((job.rank() + colour) % 3 / 2, 0).unwrap();
                group.ibarrier().wait().0.unwrap();
            }
            (usage::heap(), usage::descriptors())
        };
        let (before, after) = (churn(500), churn(GROUPS));
        job.barrier().unwrap();
        let most = before.0 + GROUPS * SMALLEST_ALLOCATION / 2;
        assert!(after.0 < most && after.1 == before.1, "{before:?} {after:?}");
    });
}
