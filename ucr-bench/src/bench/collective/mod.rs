//! The collectives. Each call is timed alone, and a barrier keeps it from overlapping the next.

mod data;
mod nonblocking;

use bytemuck::{cast_slice, cast_slice_mut};
use ucr::{Job, Sum};

use self::data::Data;
pub use self::data::buffer_bytes;
pub use self::nonblocking::Phases;
use super::catalog::Test;
use super::run::{Run, Timing, seconds};
use crate::exit::Result;

/// The rank that sends or gets the whole, in the collectives that have one.
const ROOT: usize = 0;

pub fn measure(run: &Run, size: usize) -> Result<Timing> {
    let (test, mut data) = (run.options.test, Data::new(run, size)?);
    if test.is_nonblocking() {
        return nonblocking::measure(run, size, &mut data);
    }
    time_calls(run, size, &mut data, |input, output, counts| {
        call(run.job, test, input, output, counts)
    })
}

/// `call` gets the input, the output, and the count of each rank's elements.
fn time_calls(
    run: &Run,
    size: usize,
    data: &mut Data,
    call: impl Fn(&[u8], &mut [u8], &[usize]) -> ucr::Result<()>,
) -> Result<Timing> {
    run.time_each(size, |round| {
        let (input, output, counts) = data.prepare(round)?;
        let took = seconds(|| call(input, output, counts))?;
        if !run.options.test.is_barrier() {
            run.job.barrier()?;
        }
        data.check(round)?;
        Ok(took)
    })
}

#[inline]
fn call(
    job: &Job,
    test: Test,
    input: &[u8],
    output: &mut [u8],
    counts: &[usize],
) -> ucr::Result<()> {
    match test {
        Test::Barrier => job.barrier(),
        Test::Bcast => job.broadcast(ROOT, output),
        Test::Reduce => job.reduce(ROOT, floats(input), floats_mut(output), Sum),
        Test::Allreduce => job.allreduce(floats(input), floats_mut(output), Sum),
        Test::ReduceScatter => job.reduce_scatter(floats(input), floats_mut(output), counts, Sum),
        Test::Scan => job.scan(floats(input), floats_mut(output), Sum),
        Test::Gather => job.gather(ROOT, input, output),
        Test::Gatherv => job.gatherv(ROOT, input, output, counts),
        Test::Scatter => job.scatter(ROOT, input, output),
        Test::Scatterv => job.scatterv(ROOT, input, counts, output),
        Test::Allgather => job.allgather(input, output),
        Test::Allgatherv => job.allgatherv(input, output, counts),
        Test::Alltoall => job.alltoall(input, output),
        Test::Alltoallv => job.alltoallv(input, counts, output, counts),
        _ => unreachable!("{test:?} is not a blocking collective"),
    }
}

#[inline]
fn floats(bytes: &[u8]) -> &[f32] {
    cast_slice(bytes)
}

#[inline]
fn floats_mut(bytes: &mut [u8]) -> &mut [f32] {
    cast_slice_mut(bytes)
}
