//! Overflow, and the bits of NaNs and zeros.

use ucr::{ErrorKind, Job, Max, Min, Plain, Product, Reduce, Sum};
use ucr_testkit::{Rank, Ranks};

use crate::run_job;

#[test]
fn an_overflow_anywhere_fails_every_rank_that_gets_the_result_and_the_job_goes_on() {
    for size in [2, 3, 4, 7] {
        run_job(Ranks::new(size), |job, _| {
            for (len, at) in [(1, 0), (1000, 999), (1025, 0), (140_000, 70), (140_000, 139_999)] {
                for culprit in 0..size {
                    let (mut input, mut output) = (vec![1; len], vec![0; len]);
                    input[at] = if job.rank() == culprit { i32::MAX - size as i32 + 2 } else { 1 };
                    let error = job.allreduce(&input, &mut output, Sum).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Overflow);
                    let outcome = job.reduce(size / 2, &input, &mut output, Sum);
                    let expected = (job.rank() == size / 2).then_some(ErrorKind::Overflow);
                    assert_eq!(outcome.err().map(|error| error.kind()), expected);

                    job.allreduce(&input, &mut output, i32::wrapping_add).unwrap();
                    assert_eq!(output[at], i32::MIN);
                    input[at] -= i32::from(job.rank() == culprit);
                    job.allreduce(&input, &mut output, Sum).unwrap();
                    assert_eq!(output[at], i32::MAX);
                }
            }
        });
    }
}

#[test]
fn sums_and_products_fail_exactly_when_checked_arithmetic_does() {
    run_job(Ranks::new(2), |job, _| {
        macro_rules! check {
            ($($number:ty)*) => {$({
                let (min, max) = (<$number>::MIN, <$number>::MAX);
                let values = [min, min / 2, !0, 0, 1, 2, max / 2, max / 2 + 1, max];
                for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
                    let (input, mut output) = ([[a, b][job.rank()]; 300], [0; 300]);
                    let sum = job.allreduce(&input, &mut output, Sum).map(|()| output[0]);
                    assert_eq!(sum.ok(), a.checked_add(b), "{a} + {b}");
                    let product = job.allreduce(&input, &mut output, Product).map(|()| output[0]);
                    assert_eq!(product.ok(), a.checked_mul(b), "{a} * {b}");
                }
            })*};
        }
        check!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
    });
}

#[test]
fn a_partial_sum_that_overflows_fails_all_ranks_although_the_total_would_fit() {
    run_job(Ranks::new(3), |job, _| {
        for len in [1, 5000] {
            let input = vec![[100_i8, 100, -100][job.rank()]; len];
            let error = job.allreduce(&input, &mut vec![0; len], Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Overflow);
        }
    });
}

/// Returns the bits, which must be the same on all ranks and from `reduce`.
fn same_bits(
    job: &Job,
    rank: &Rank,
    input: &[f32],
    operation: impl Reduce<f32> + Copy,
) -> Vec<u32> {
    let (mut all, mut own) = (vec![0.0; input.len()], vec![0.0; input.len()]);
    job.allreduce(input, &mut all, operation).unwrap();
    (0..job.size()).for_each(|root| job.reduce(root, input, &mut own, operation).unwrap());
    let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
    assert!(bits(&all) == bits(&own), "reduce differs at length {}", input.len());
    rank.barrier_while(|| _ = job.worker().progress());
    let bytes = Vec::from_iter(all.iter().flat_map(|value| value.to_le_bytes()));
    assert!(rank.allgather(&bytes).iter().all(|other| *other == bytes));
    bits(&all)
}

#[test]
fn nans_and_zeros_have_the_same_bits_on_every_rank_and_in_reduce() {
    for size in [2, 3, 4] {
        run_job(Ranks::new(size), |job, rank| {
            let me = job.rank() as u32;
            let sign = (me % 2) << 31;
            for len in [1, 7, 67, 1024, 1031, 3001] {
                let nans = vec![f32::from_bits(sign | (0x7fc0_0001 + me)); len];
                assert!(same_bits(job, rank, &nans, Sum) == vec![f32::NAN.to_bits(); len]);
                assert!(same_bits(job, rank, &nans, Product) == vec![f32::NAN.to_bits(); len]);
                same_bits(job, rank, &nans, |a: f32, b: f32| a + b);
                same_bits(job, rank, &nans, |a: f32, b: f32| b * a);
                for input in [nans, vec![f32::from_bits(sign); len]] {
                    same_bits(job, rank, &input, Min);
                    same_bits(job, rank, &input, Max);
                }
            }
        });
    }
}

/// Two builds of one closure may differ in this way.
#[test]
fn a_closure_that_rounds_differently_on_each_rank_still_gives_all_the_same_bits() {
    fn check<T: Plain + PartialEq>(job: &Job, zero: T, operation: impl Fn(T, T) -> T) {
        let (mut own, mut all) = ([zero], vec![zero; job.size()]);
        job.allreduce(&[zero], &mut own, operation).unwrap();
        job.allgather(&own, &mut all).unwrap();
        assert!(all.iter().all(|&other| other == own[0]));
    }
    run_job(Ranks::new(5), |job, _| {
        let error = job.rank() as f64;
        check(job, 0.0, |a, b| a + b + error);
        check(job, [0.0; 2], |a, b| [a[0] + b[0] + error, a[1]]);
    });
}
