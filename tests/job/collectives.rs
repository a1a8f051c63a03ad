//! Every algorithm's result, at lengths on both sides of each threshold.

mod arithmetic;
mod elements;
pub mod sequential;

use ucr::{ErrorKind, Job, Lane, Match, Max, Min, Product, Sum};
use ucr_testkit::{Ranks, check, pattern};

use crate::run_job;

fn check_spreading(job: &Job, len: usize) {
    let (me, size) = (job.rank(), job.size());
    for root in [0, size / 2, size - 1] {
        let mut data = pattern(me as u64, len * size + 1);
        job.broadcast(root, &mut data).unwrap();
        check(root as u64, &data);
    }
    let mut output = vec![0; len * size];
    job.allgather(&pattern(me as u64, len), &mut output).unwrap();
    (0..size).for_each(|from| check(from as u64, &output[from * len..][..len]));

    let seed = |from, to| (from * size + to) as u64;
    let input: Vec<_> = (0..size).map(|to| pattern(seed(me, to), len)).collect();
    job.alltoall(&input.concat(), &mut output).unwrap();
    (0..size).for_each(|from| check(seed(from, me), &output[from * len..][..len]));
}

/// Composing maps `x -> a x + b` is associative, but shows any operand that is out of order.
fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn check_reducing(job: &Job, len: usize) {
    let map = |rank: usize, index: usize| [(2 * rank + 3) as u32, (index + rank * rank) as u32];
    let input: Vec<_> = (0..len).map(|index| map(job.rank(), index)).collect();
    let composed = |index| (0..job.size()).map(|rank| map(rank, index)).reduce(compose).unwrap();
    let expected: Vec<_> = (0..len).map(composed).collect();
    let mut output = vec![[0; 2]; len];
    job.allreduce(&input, &mut output, compose).unwrap();
    assert!(output == expected, "allreduce of {len}");
    for root in 0..job.size() {
        let mut output = vec![[0; 2]; if root == job.rank() { len } else { 0 }];
        job.reduce(root, &input, &mut output, compose).unwrap();
        assert!(root != job.rank() || output == expected, "reduce of {len} to {root}");
    }
}

#[test]
fn results_are_right_for_any_number_of_ranks() {
    for size in [1, 2, 3, 4, 6, 7, 8, 11] {
        run_job(Ranks::new(size), |job, _| {
            [0, 1, 256, 257, 512, 513, 40_001]
                .into_iter()
                .for_each(|len| check_spreading(job, len));
            [0, 1, 512, 513, 65_537].into_iter().for_each(|len| check_reducing(job, len));
        });
    }
}

#[test]
fn the_named_operations_do_what_they_say() {
    run_job(Ranks::new(3), |job, _| {
        macro_rules! check {
            ($($number:ty)*) => {$({
                let (input, mut all) = ([[5 as $number, 2 as _, 7 as _][job.rank()]], [[0 as _]; 4]);
                job.allreduce(&input, &mut all[0], Sum).unwrap();
                job.allreduce(&input, &mut all[1], Product).unwrap();
                job.allreduce(&input, &mut all[2], Min).unwrap();
                job.allreduce(&input, &mut all[3], Max).unwrap();
                assert_eq!(all, [14, 70, 2, 7].map(|value| [value as $number]));
            })*};
        }
        check!(u8 i128 f32);
        let input = [0, 1, 2].map(|rank| if rank == job.rank() { f32::NAN } else { 1.0 });
        let mut output = [0.0; 3];
        job.allreduce(&input, &mut output, Min).unwrap();
        assert!(output.iter().all(|value| value.is_nan()));
    });
}

#[test]
fn float_sums_have_the_same_bits_on_every_lane_rank_and_length() {
    for (lanes, lane) in [("mm,cma", Lane::Mm), ("tcp", Lane::Tcp)] {
        run_job(Ranks::new(6).env("UCR_TLS", lanes), |job, _| {
            let value = |rank: usize, index: usize| ((rank * 31 + index % 97) as f64).exp().sin();
            let sum = |index| {
                let [a, b, c, d, e, f] = std::array::from_fn(|rank| value(rank, index));
                (((a + b) + (c + d)) + (e + f)).to_bits()
            };
            for len in [97, 70_000] {
                let input: Vec<_> = (0..len).map(|index| value(job.rank(), index)).collect();
                let (mut all, mut own) = (vec![0.0; len], vec![0.0; len]);
                job.allreduce(&input, &mut all, Sum).unwrap();
                (0..6).for_each(|root| job.reduce(root, &input, &mut own, Sum).unwrap());
                for output in [all, own] {
                    assert!(output.iter().map(|it| it.to_bits()).eq((0..len).map(sum)));
                }
            }
            let partner = if job.rank() < 4 { job.rank() ^ 1 } else { 9 - job.rank() };
            assert_eq!(job.endpoint(partner).unwrap().lanes().message, Some(lane));
        });
    }
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_rank_enters() {
    run_job(Ranks::new(5), |job, rank| {
        let marker = |index: usize| rank.directory().join(index.to_string());
        for last in 0..job.size() {
            if job.rank() == last {
                let others = (0..job.size()).filter(|&other| other != last);
                others.for_each(|other| drop(rank.hear(other)));
                let soon = std::time::Instant::now() + std::time::Duration::from_millis(30);
                job.worker().progress_until(Some(soon), || false).unwrap_err();
                std::fs::write(marker(last), "").unwrap();
            } else {
                rank.tell(last, &[]);
            }
            job.barrier().unwrap();
            assert!(marker(last).exists());
        }
    });
}

#[test]
fn the_applications_messages_and_another_jobs_stay_apart_from_collectives() {
    run_job(Ranks::new(2), |job, _| {
        let exchange = |mine: &[u8], all: &mut [u8]| job.allgather(mine, all);
        let twin = Job::with_exchange(job.worker(), job.rank(), 2, exchange).unwrap();
        let wildcard = job.worker().irecv_vec::<u8>(Match::any());
        let mut turns = [(job, 1), (&twin, 2)];
        turns.iter().for_each(|(job, _)| job.barrier().unwrap());
        turns.rotate_left(job.rank());
        for (job, value) in turns {
            let mut data = [if job.rank() == 0 { value } else { 0 }];
            job.broadcast(0, &mut data).unwrap();
            assert_eq!(data, [value]);
        }
        job.endpoint(1 - job.rank()).unwrap().send(u64::MAX, b"mine").unwrap();
        let (received, bytes) = wildcard.wait();
        assert_eq!(job.rank_of(received.unwrap().source), Some(1 - job.rank()));
        assert_eq!(bytes, b"mine");
    });
}

#[test]
fn bad_arguments_are_refused_and_the_job_goes_on() {
    run_job(Ranks::new(2), |job, _| {
        for outcome in [
            job.endpoint(2).map(drop),
            job.broadcast(2, &mut [0]),
            job.reduce(2, &[0], &mut [0], Sum),
            job.reduce(job.rank(), &[0], &mut [], Sum),
            job.allreduce(&[0], &mut [0; 2], Sum),
            job.allgather(&[0], &mut [0]),
            job.alltoall(&[0; 3], &mut [0; 3]),
            job.alltoall(&[0; 2], &mut [0; 4]),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let nested = |a: i32, b: i32| {
            assert_eq!(job.barrier().unwrap_err().kind(), ErrorKind::InvalidInput);
            a + b
        };
        let mut output = [0];
        job.allreduce(&[4], &mut output, nested).unwrap();
        assert_eq!(output, [8]);
        job.barrier().unwrap();
    });
}
