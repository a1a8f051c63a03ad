//! Element types beyond the primitive numbers.

use half::{bf16, f16};
use ucr::{ErrorKind, Located, Max, Min, Product, Sum};
use ucr_testkit::Ranks;

use crate::{assert_says, run_job};

#[test]
fn a_minimum_or_maximum_tells_the_lowest_location_that_has_it() {
    run_job(Ranks::new(5), |job, _| {
        // Locations fall as ranks rise, so that the lowest is not simply the first.
        let location = 100 - job.rank();
        let columns = [[3.0, 1.0, 7.0, 1.0, 7.0], [2.0, f32::NAN, 9.0, f32::NAN, -1.0]];
        for repeats in [1, 3000] {
            let input = columns.map(|it| Located::new(it[job.rank()], location)).repeat(repeats);
            let (mut least, mut most) = (input.clone(), input.clone());
            job.allreduce(&input, &mut least, Min).unwrap();
            job.allreduce_in_place(&mut most, Max).unwrap();
            for (least, most) in least.chunks(2).zip(most.chunks(2)) {
                assert_eq!([least[0], most[0]], [Located::new(1.0, 97), Located::new(7.0, 96)]);
                assert!(
                    [least[1], most[1]].iter().all(|it| it.value().is_nan() && it.location() == 97)
                );
            }
        }
        let mut running = [Located::new([4_u8, 6, 2, 2, 0][job.rank()], job.rank())];
        job.scan_in_place(&mut running, Min).unwrap();
        assert_eq!(running[0].location(), [0, 0, 2, 2, 4][job.rank()]);
    });
}

#[test]
fn half_precision_numbers_reduce_with_the_rounding_of_their_type() {
    run_job(Ranks::new(4), |job, _| {
        macro_rules! check {
            ($($number:ident)*) => {$(
                for len in [1, 37, 5003] {
                    let value = |rank: usize, index: usize| $number::from_f32((rank * 7 + index % 89) as f32 * 0.137 - 5.0);
                    let input = Vec::from_iter((0..len).map(|index| value(job.rank(), index)));
                    let mut all = [(); 4].map(|()| input.clone());
                    job.allreduce(&input, &mut all[0], Sum).unwrap();
                    job.allreduce(&input, &mut all[1], Product).unwrap();
                    job.allreduce(&input, &mut all[2], Min).unwrap();
                    job.allreduce(&input, &mut all[3], Max).unwrap();
                    for index in 0..len {
                        let [a, b, c, d] = std::array::from_fn(|rank| value(rank, index));
                        assert_eq!(all.each_ref().map(|it| it[index]), [(a + b) + (c + d), (a * b) * (c * d), a, d]);
                    }
                    let mut nans = vec![$number::from_bits(0xffff - job.rank() as u16); len];
                    job.allreduce_in_place(&mut nans, Sum).unwrap();
                    assert!(nans.iter().all(|it| it.to_bits() == $number::NAN.to_bits()));
                }
            )*};
        }
        check!(f16 bf16);
    });
}

#[test]
fn types_of_one_size_are_told_apart() {
    for located in [false, true] {
        run_job(Ranks::new(2), |job, _| {
            let error = match (located, job.rank()) {
                (false, 0) => job.allreduce_in_place(&mut [f16::ONE], Max),
                (false, _) => job.allreduce_in_place(&mut [bf16::ONE], Max),
                (true, 0) => job.allreduce_in_place(&mut [Located::new(1_f64, 0)], Max),
                (true, _) => job.allreduce_in_place(&mut [Located::new(1_i64, 0)], Max),
            };
            let error = error.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Job);
            let names = if located { ["Located<f64>", "Located<i64>"] } else { ["f16", "bf16"] };
            names.iter().for_each(|name| assert_says(&error, &format!("1 x {name} with Max")));
        });
    }
}

ucr::plain! {
    #[derive(Debug, PartialEq)]
    struct Extent {
        bounds: [f64; 2],
        count: u32,
        flags: u32,
    }

    /// Longer than a block of a reduction, and more strictly aligned than the scratch memory.
    #[repr(align(256))]
    struct Histogram {
        bins: [u32; 192],
    }
}

#[test]
fn a_struct_of_the_applications_travels_and_reduces() {
    run_job(Ranks::new(3), |job, _| {
        let own = |rank: usize| Extent { bounds: [rank as f64; 2], count: 1, flags: 1 << rank };
        let mut all = [own(9); 3];
        job.allgather(&[own(job.rank())], &mut all).unwrap();
        assert_eq!(all, [0, 1, 2].map(own));
        let merge = |a: Extent, b: Extent| Extent {
            bounds: [a.bounds[0], b.bounds[1]],
            count: a.count + b.count,
            flags: a.flags | b.flags,
        };
        let mut merged = [own(job.rank())];
        job.allreduce_in_place(&mut merged, merge).unwrap();
        assert_eq!(merged, [Extent { bounds: [0.0, 2.0], count: 3, flags: 7 }]);

        let mut histograms = [Histogram { bins: [job.rank() as u32 + 1; 192] }; 5];
        let add = |a: Histogram, b: Histogram| Histogram {
            bins: std::array::from_fn(|it| a.bins[it] + b.bins[it]),
        };
        job.allreduce_in_place(&mut histograms, add).unwrap();
        assert!(histograms.iter().all(|it| it.bins == [6; 192]));
    });
}

#[test]
fn an_overflow_fails_the_ranks_whose_part_or_prefix_it_spoils() {
    for size in [4, 10] {
        run_job(Ranks::new(size), |job, _| {
            let (me, overflows) = (job.rank(), |result: ucr::Result<()>| {
                result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Overflow)).is_err()
            });
            assert_eq!(overflows(job.scan_in_place(&mut [100_u8], Sum)), me >= 2);
            assert_eq!(overflows(job.exclusive_scan_in_place(&mut [100_u8], Sum)), me >= 3);
            let mut data = vec![1_u8; 2000 * size];
            data[2000] = 200;
            assert_eq!(
                overflows(job.reduce_scatter_in_place(&mut data, &vec![2000; size], Sum)),
                me == 1
            );
            job.barrier().unwrap();
        });
    }
}
