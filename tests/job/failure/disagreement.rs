//! Ranks whose calls differ get an error that says how, and ranks whose calls are equal never do.

use ucr::{ErrorKind, Job, Max, Min, Plain, Product, Reduce, Result, Sum};
use ucr_testkit::{Rank, Ranks};

use crate::{assert_says, run_job};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Pair(u32, u32);
// SAFETY: it is two numbers without padding.
unsafe impl Plain for Pair {}

impl Reduce<Pair> for Min {
    fn combine(&self, a: Pair, b: Pair) -> Pair {
        Pair(a.0.min(b.0), a.1.min(b.1))
    }
}

impl Reduce<Pair> for Max {
    fn combine(&self, a: Pair, b: Pair) -> Pair {
        Pair(a.0.max(b.0), a.1.max(b.1))
    }
}

fn allreduce<T: Plain + Default>(job: &Job, len: usize, operation: impl Reduce<T>) -> Result<()> {
    job.allreduce(&vec![T::default(); len], &mut vec![T::default(); len], operation)
}

fn reduce(job: &Job, root: usize, len: usize) -> Result<()> {
    job.reduce(root, &vec![0_u8; len], &mut vec![0; len], Sum)
}

fn allgather(job: &Job, block: usize) -> Result<()> {
    job.allgather(&vec![0_u8; block], &mut vec![0; block * job.size()])
}

fn alltoall(job: &Job, block: usize) -> Result<()> {
    job.alltoall(&vec![0_u8; block * job.size()], &mut vec![0; block * job.size()])
}

/// Keeps every rank alive, so that nobody's exit can be what ends another's wait.
fn stay(job: &Job, rank: &Rank) {
    rank.barrier_while(|| _ = job.worker().progress());
}

/// A call, and how an error describes it.
type Described = (fn(&Job) -> Result<()>, &'static str);

/// Rank 1 makes the odd call. A rank that needs nothing from the others may only fail in the next.
#[track_caller]
fn assert_told(ranks: Ranks, (usual, usual_text): Described, (odd, odd_text): Described) {
    run_job(ranks, |job, rank| {
        job.barrier().unwrap();
        rank.barrier_while(|| _ = job.worker().progress());
        let (call, text) = if job.rank() == 1 { (odd, odd_text) } else { (usual, usual_text) };
        let mut outcome = call(job);
        if text.contains("root") {
            outcome = outcome.and_then(|()| job.barrier());
        }
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Job);
        assert_says(&error, &format!("rank 1's call 2 is {odd_text}"));
        if job.size() == 2 {
            assert_says(&error, &format!("rank 0's call 2 is {usual_text}"));
        }
        assert_eq!(job.barrier().unwrap_err().to_string(), error.to_string());
        stay(job, rank);
    });
}

#[test]
fn any_difference_from_an_allreduce_is_described() {
    let usual: Described = (|job| allreduce::<u64>(job, 4, Sum), "allreduce of 4 x u64 with Sum");
    let others: [Described; 13] = [
        (|job| job.barrier(), "barrier"),
        (|job| allgather(job, 32), "allgather of 32 x u8 per rank"),
        (|job| allreduce::<u64>(job, 0, Sum), "allreduce of 0 x u64 with Sum"),
        (|job| allreduce::<u64>(job, 5, Sum), "allreduce of 5 x u64 with Sum"),
        (|job| allreduce::<u64>(job, 200_000, Sum), "allreduce of 200000 x u64 with Sum"),
        (|job| allreduce::<u32>(job, 8, Sum), "allreduce of 8 x u32 with Sum"),
        (|job| allreduce::<i64>(job, 4, Sum), "allreduce of 4 x i64 with Sum"),
        (|job| allreduce::<f64>(job, 4, Sum), "allreduce of 4 x f64 with Sum"),
        (|job| allreduce::<u64>(job, 4, Product), "allreduce of 4 x u64 with Product"),
        (|job| allreduce::<u64>(job, 4, Min), "allreduce of 4 x u64 with Min"),
        (|job| allreduce::<u64>(job, 4, Max), "allreduce of 4 x u64 with Max"),
        (
            |job| allreduce(job, 4, u64::wrapping_add),
            "allreduce of 4 x u64 with a custom operation",
        ),
        (|job| allreduce(job, 4, |a: [u32; 2], _| a), "allreduce of 4 x [u32; 2] with a custom"),
    ];
    for odd in others {
        assert_told(Ranks::new(2), usual, odd);
    }
    assert_told(Ranks::new(5), usual, others[2]);
    assert_told(Ranks::new(3).env("UCR_TLS", "tcp"), usual, others[4]);
    assert_told(Ranks::new(2).env("UCR_RNDV_THRESH", "0"), usual, others[4]);
}

#[test]
fn custom_types_are_compared_by_layout_and_named_operations_on_them_by_name() {
    let text = "allreduce of 1 x a custom type (size 8, alignment 4) with Min";
    let usual: Described = (|job| allreduce::<Pair>(job, 1, Min), text);
    let text = "allreduce of 1 x a custom type (size 8, alignment 4) with Max";
    assert_told(Ranks::new(2), usual, (|job| allreduce::<Pair>(job, 1, Max), text));
    assert_told(
        Ranks::new(2),
        usual,
        (|job| allreduce::<u64>(job, 1, Min), "allreduce of 1 x u64"),
    );
}

#[test]
fn different_blocks_are_described_even_if_they_choose_different_algorithms() {
    for size in [2, 8] {
        let usual: Described = (|job| alltoall(job, 1), "alltoall of 1 x u8 per rank");
        assert_told(Ranks::new(size), usual, (|job| alltoall(job, 0), "alltoall of 0 x u8"));
        assert_told(Ranks::new(size), usual, (|job| alltoall(job, 300), "alltoall of 300 x u8"));
        let usual: Described = (|job| allgather(job, 0), "allgather of 0 x u8 per rank");
        assert_told(Ranks::new(size), usual, (|job| allgather(job, 70_000), "allgather of 70000"));
    }
}

#[test]
fn ranks_that_only_wait_for_each_other_are_told() {
    let waits_for_1: Described =
        (|job| job.broadcast(1, &mut [0_u8]), "broadcast of 1 x u8 from root 1");
    let waits_for_0: Described =
        (|job| job.broadcast(0, &mut [0_u8]), "broadcast of 1 x u8 from root 0");
    let sends_to_1: Described =
        (|job| reduce(job, 1, 400_000), "reduce of 400000 x u8 with Sum to root 1");
    let sends_to_0: Described =
        (|job| reduce(job, 0, 400_000), "reduce of 400000 x u8 with Sum to root 0");
    for lanes in ["sm", "tcp"] {
        assert_told(Ranks::new(2).env("UCR_TLS", lanes), waits_for_1, waits_for_0);
        assert_told(Ranks::new(2).env("UCR_TLS", lanes), sends_to_1, sends_to_0);
    }
    assert_told(Ranks::new(4), waits_for_1, waits_for_0);
}

#[test]
fn ranks_that_all_go_on_being_the_root_fail_by_the_next_call() {
    for (lanes, size) in [("sm", 2), ("tcp", 2), ("sm", 5), ("tcp", 3)] {
        run_job(Ranks::new(size).env("UCR_TLS", lanes), |job, rank| {
            job.barrier().unwrap();
            stay(job, rank);
            let first = job.broadcast(job.rank(), &mut [0_u8]);
            rank.barrier();
            let error = first.and_then(|()| job.broadcast(job.rank(), &mut [0_u8])).unwrap_err();
            assert_says(&error, "call 2 is broadcast of 1 x u8 from root");
            stay(job, rank);
        });
    }
}

#[test]
fn a_message_of_an_earlier_call_is_never_taken_for_data() {
    run_job(Ranks::new(2), |job, rank| {
        job.barrier().unwrap();
        if job.rank() == 0 {
            rank.hear(1);
            return assert_says(&job.broadcast(0, &mut [1]).unwrap_err(), "from root 1");
        }
        job.broadcast(1, &mut [1]).unwrap();
        rank.tell(0, &[]);
        assert_says(&job.broadcast(0, &mut [2]).unwrap_err(), "rank 0's call 2 is broadcast");
    });
}

#[test]
fn a_bad_argument_on_one_rank_fails_the_others_without_its_next_call() {
    let bad_calls: [Described; 3] = [
        (|job| job.allreduce(&[1], &mut [0; 2], Sum), "allreduce: the output has 2 elements"),
        (|job| job.broadcast(9, &mut [0]), "broadcast: there is no rank 9"),
        (|job| job.alltoall(&[0], &mut [0]), "alltoall: the input's 1 elements"),
    ];
    for ((bad_call, reason), size) in bad_calls.into_iter().zip([2, 3, 6]) {
        run_job(Ranks::new(size), |job, rank| {
            if job.rank() == 1 {
                assert_eq!(bad_call(job).unwrap_err().kind(), ErrorKind::InvalidInput);
            } else {
                let error = job.allreduce(&[1], &mut [0], Sum).unwrap_err();
                assert_says(&error, &format!("rank 1's call 1 is a refused call ({reason}"));
            }
            stay(job, rank);
            assert_says(&job.allreduce(&[2], &mut [0], Sum).unwrap_err(), reason);
            stay(job, rank);
        });
    }
}

#[test]
fn a_rank_that_goes_on_after_a_bad_argument_spoils_no_sum() {
    run_job(Ranks::new(2), |job, _| {
        let mut output = vec![0; 1 + job.rank()];
        job.allreduce(&[1], &mut output, Sum).unwrap_err();
        assert_says(&job.allreduce(&[2], &mut [0], Sum).unwrap_err(), "the output has 2 elements");
    });
}

#[test]
fn equal_calls_agree_however_they_are_written() {
    struct Add;
    impl Reduce<u64> for Add {
        fn combine(&self, lower: u64, higher: u64) -> u64 {
            lower + higher
        }
    }
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Renamed(u32, u32);
    // SAFETY: it is two numbers without padding.
    unsafe impl Plain for Renamed {}

    run_job(Ranks::new(3), |job, _| {
        let (mut sum, add) = ([0], |a: u64, b: u64| a + b);
        if job.rank() == 0 {
            job.allreduce(&[1], &mut sum, |a: u64, b: u64| a + b).unwrap();
            allreduce::<usize>(job, 1, Sum).unwrap();
            job.broadcast(0, &mut [Pair(1, 2)]).unwrap();
        } else {
            let add: &dyn Fn(u64, u64) -> u64 = &add;
            match job.rank() {
                1 => job.allreduce(&[1], &mut sum, add).unwrap(),
                _ => job.allreduce(&[1], &mut sum, Add).unwrap(),
            }
            allreduce::<u64>(job, 1, Sum).unwrap();
            let mut data = [Renamed(0, 0)];
            job.broadcast(0, &mut data).unwrap();
            assert_eq!((data[0].0, data[0].1), (1, 2));
        }
        assert_eq!(sum, [3]);
    });
}

#[test]
fn roots_and_leaves_run_ahead_of_ranks_that_have_not_arrived() {
    run_job(Ranks::new(2), |job, rank| {
        job.barrier().unwrap();
        // Rank 0 waits long enough to report its call.
        if job.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(350));
        }
        job.broadcast(1, &mut [0]).unwrap();
        if job.rank() == 0 {
            rank.hear_while(1, || _ = job.worker().progress());
        }
        for step in 0..300 {
            let (mut data, mut sum) = ([step * job.rank()], [0]);
            job.broadcast(1, &mut data).unwrap();
            job.reduce(0, &data, &mut sum, Sum).unwrap();
            assert!(job.rank() == 1 || sum == [2 * step]);
        }
        if job.rank() == 1 {
            rank.tell(0, &[]);
        }
        job.barrier().unwrap();
    });
}

/// One rank's random call differs from the others' in a random sequence of equal ones.
#[test]
fn every_rank_fails_after_a_random_difference_and_none_before() {
    for seed in 0..12 {
        run_job(Ranks::new(2 + seed as usize % 6), |job, rank| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut draw = || {
                let len = [0, 3, 3, 100_000][random.usize(..4)];
                match random.usize(..7) {
                    kind @ ..4 => (kind / 2, random.usize(..job.size()), len),
                    kind => (kind, 0, len),
                }
            };
            let make = |(kind, root, len)| match kind {
                0 => job.broadcast(root, &mut vec![0_u8; len]),
                1 => reduce(job, root, len),
                4 => allreduce::<u8>(job, len, Sum),
                5 => allgather(job, len),
                _ => alltoall(job, len),
            };
            (0..20).for_each(|_| make(draw()).unwrap());
            stay(job, rank);
            let usual = draw();
            let odd = std::iter::repeat_with(&mut draw).find(|&odd| odd != usual).unwrap();
            let is_odd = job.rank() == seed as usize % job.size();
            let outcome = make(if is_odd { odd } else { usual })
                .and_then(|()| make(draw()))
                .and_then(|()| job.barrier());
            assert_says(&outcome.unwrap_err(), "call 21 is");
            stay(job, rank);
        });
    }
}
