//! A bad argument on one rank is named there, and leaves no other rank waiting.

use ucr::{ErrorKind, Job, Result, Sum};
use ucr_testkit::Ranks;

use crate::{assert_says, run_job};

type Call = fn(&Job) -> Result<()>;

#[test]
fn counts_that_do_not_fit_their_buffers_are_named() {
    let calls: [(Call, &str); 10] = [
        (
            |job| job.gatherv(job.rank(), &[0], &mut [0; 4], &[1, 1]),
            "gatherv: the counts add up to 2, but the output has 4",
        ),
        (
            |job| job.scatterv(job.rank(), &[0; 2], &[2], &mut [0]),
            "scatterv: there are 1 counts for 2 ranks",
        ),
        (
            |job| job.allgatherv(&[0; 3], &mut [0; 2], &[1, 1]),
            "the input has 3 elements, but needs 1: rank",
        ),
        (
            |job| job.allgatherv_in_place(&mut [0], &[usize::MAX, 2]),
            "add up to 18446744073709551617, but the data has 1",
        ),
        (
            |job| job.alltoallv(&[0; 2], &[1, 1], &mut [0; 2], &[1, 2]),
            "the receive counts add up to 3",
        ),
        (
            |job| job.alltoallv(&[0; 2], &[1, 1], &mut [0; 2], &[0, 2]),
            "send itself 1 elements, but receive",
        ),
        (
            |job| job.reduce_scatter(&[0; 3], &mut [0], &[1, 1], Sum),
            "reduce_scatter: the counts add up to 2, but the input has 3",
        ),
        (
            |job| job.scatter(job.rank(), &[0; 3], &mut [0]),
            "the input has 3 elements, but needs 2: one output per rank",
        ),
        (
            |job| job.igather(2, vec![0], vec![0; 2]).wait().0,
            "gather: there is no rank 2 among 2 to be the root",
        ),
        (|job| job.iscan(vec![0], vec![0; 2], Sum).wait().0, "scan: the output has 2 elements"),
    ];
    run_job(Ranks::new(2), |job, _| {
        for (call, reason) in calls {
            let error = call(job).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert_says(&error, reason);
        }
        job.barrier().unwrap();
    });
}

/// The two ranks are no partners in any ring or in the tree of rank 0. The one that is refused comes
/// last, when the ranks between have finished, and does not progress afterwards.
#[test]
fn a_refusal_reaches_whichever_rank_waits_for_it_in_a_call_with_a_root() {
    let gather: Call = |job| {
        let counts = Vec::from_iter((0..12).map(|rank| if rank == 7 { 100_000 } else { 1 }));
        job.gatherv(1, &vec![0; counts[job.rank()]], &mut vec![0; 100_011], &counts)
    };
    let reduce: Call = |job| job.reduce(1, &[0], &mut [0], Sum);
    let cases: [(_, Call, _, Call, _); 3] = [
        ((12, 1), gather, 7, |job| job.gatherv(99, &[0], &mut [], &[]), "there is no rank 99"),
        ((12, 7), gather, 1, |job| job.gatherv(1, &[0], &mut [], &[1; 12]), "add up to 12"),
        ((6, 1), reduce, 4, |job| job.reduce(9, &[0], &mut [0], Sum), "there is no rank 9"),
    ];
    for ((size, waiting), good_call, refused, bad_call, reason) in cases {
        run_job(Ranks::new(size), |job, rank| {
            // Connections that the group does not know of.
            job.split(0, 0).unwrap().alltoall_in_place(&mut vec![0; size << 10]).unwrap();
            if job.rank() == waiting {
                assert_says(&good_call(job).unwrap_err(), reason);
                rank.tell(refused, &[]);
            } else if job.rank() == refused {
                (0..size)
                    .filter(|it| ![waiting, refused].contains(it))
                    .for_each(|it| drop(rank.hear(it)));
                assert_says(&bad_call(job).unwrap_err(), reason);
                rank.hear(waiting);
            } else {
                good_call(job).unwrap();
                rank.tell(refused, &[]);
            }
            rank.barrier_while(|| _ = job.worker().progress());
        });
    }
}

#[test]
fn counts_on_which_two_ranks_disagree_are_named_on_every_rank() {
    // Long parts go in segments, of which the first few agree here.
    for (sent, expected) in [(0, 1), (5, 4), (1, 9000), (3 << 20, 2 << 20)] {
        run_job(Ranks::new(3), |job, rank| {
            let (mut sends, mut gets) = ([1; 3], [1; 3]);
            match job.rank() {
                1 => sends[2] = sent,
                2 => gets[1] = expected,
                _ => {}
            }
            let (input, mut output) = (vec![0_u8; sends.iter().sum()], vec![0; gets.iter().sum()]);
            let outcome = job.alltoallv(&input, &sends, &mut output, &gets);
            assert!(job.rank() != 2 || outcome.is_err());
            let text =
                format!("rank 1 sends {sent} elements to rank 2, whose counts have {expected}");
            assert_says(&outcome.and_then(|()| job.barrier()).unwrap_err(), &text);
            rank.barrier_while(|| _ = job.worker().progress());
        });
    }
}

#[test]
fn common_counts_that_differ_are_found_although_they_add_up_alike() {
    run_job(Ranks::new(4), |job, rank| {
        let counts = if job.rank() == 3 { [2, 1, 1, 1] } else { [1, 2, 1, 1] };
        let error = job.allgatherv_in_place(&mut [0; 5], &counts).unwrap_err();
        assert_says(
            &error,
            "allgatherv of 5 x i32 in all, but rank 3's call 1 is the same with other counts",
        );
        rank.barrier_while(|| _ = job.worker().progress());
    });
}
