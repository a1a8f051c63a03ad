//! The collectives. Each call is timed alone, and a barrier keeps it from overlapping the next.

use bytemuck::{cast_slice, cast_slice_mut};
use ucr::Match;

use super::payload::Stamp;
use super::run::{Run, Timing, seconds};
use super::tags::ENTERED;
use crate::exit::Result;

pub fn barrier(run: &Run) -> Result<Timing> {
    let (job, payload) = (run.job, &run.payload);
    if !payload.is_checked() {
        return run.time(0, |_| job.barrier());
    }
    // A barrier carries no data, so -c passes a message around the ring of ranks across each one.
    let before = (job.rank() + job.size() - 1) % job.size();
    let (next, previous) = (job.endpoint((job.rank() + 1) % job.size())?, job.endpoint(before)?);
    let mut word = [0u8; 8];
    run.time_each(0, |round| {
        payload.produce([&mut word[..]], Stamp::new(job.rank(), round));
        next.send(ENTERED, &word)?;
        let took = seconds(|| job.barrier())?;
        run.worker().recv(Match::tag(ENTERED).from(&previous), &mut word)?;
        payload.consume([word], Stamp::new(before, round));
        Ok(took)
    })
}

pub fn broadcast(run: &Run, size: usize) -> Result<Timing> {
    let (job, payload) = (run.job, &run.payload);
    let buffer = &mut *run.memory(size)?;
    apart(run, size, |round| {
        if job.rank() == 0 {
            payload.produce([&mut *buffer], Stamp::new(0, round));
        }
        let took = seconds(|| job.broadcast(0, buffer))?;
        payload.consume([&*buffer], Stamp::new(0, round));
        Ok(took)
    })
}

/// Terms are whole numbers below 256, whose sum over up to 65,536 ranks is exact in any order.
pub fn allreduce(run: &Run, size: usize) -> Result<Timing> {
    let (job, payload) = (run.job, &run.payload);
    let (mut input, mut output) = (run.memory(size)?, run.memory(size)?);
    let (input, output) = (&mut *input, &mut *output);
    cast_slice_mut(input).fill(1f32);
    let own_part = (job.rank() % 128) as f32;
    let all_parts = (0..job.size()).map(|rank| rank % 128).sum::<usize>() as f32;
    apart(run, size, |round| {
        // A prime period, so that a block which lands in the wrong place shows.
        let start = payload.first_word(Stamp::new(0, round)) % 127;
        let common = (0..127u8).cycle().skip(start as usize).map(f32::from);
        if payload.is_checked() {
            let terms = cast_slice_mut::<u8, f32>(input).iter_mut();
            terms.zip(common.clone()).for_each(|(term, common)| *term = common + own_part);
        } else if run.options.touch {
            cast_slice_mut(input).fill(start as f32);
        }
        let took =
            seconds(|| job.allreduce::<f32>(cast_slice(input), cast_slice_mut(output), ucr::Sum))?;
        if payload.is_checked() {
            let expected = common.map(|common| common * job.size() as f32 + all_parts);
            let mut sums = cast_slice::<u8, f32>(output).iter().zip(expected);
            if let Some(index) = sums.position(|(sum, expected)| *sum != expected) {
                payload.fail(|| format!("sum {index} of {size} bytes is wrong in round {round}"));
            }
        } else {
            payload.consume([&*output], Stamp::new(0, round));
        }
        Ok(took)
    })
}

pub fn allgather(run: &Run, size: usize) -> Result<Timing> {
    exchange(run, size, size, 0, |input, output| run.job.allgather(input, output))
}

pub fn alltoall(run: &Run, size: usize) -> Result<Timing> {
    let sent = size.saturating_mul(run.job.size());
    exchange(run, size, sent, run.job.rank(), |input, output| run.job.alltoall(input, output))
}

/// Each rank sends `sent` bytes in blocks of `size`, and gets block `index` of every rank.
fn exchange(
    run: &Run,
    size: usize,
    sent: usize,
    index: usize,
    call: impl Fn(&[u8], &mut [u8]) -> ucr::Result<()>,
) -> Result<Timing> {
    let (job, payload) = (run.job, &run.payload);
    let input = &mut *run.memory(sent)?;
    let output = &mut *run.memory(size.saturating_mul(job.size()))?;
    apart(run, size, |round| {
        payload.produce(input.chunks_mut(size.max(1)), Stamp::new(job.rank(), round));
        let took = seconds(|| call(input, output))?;
        for (sender, block) in output.chunks(size.max(1)).enumerate() {
            payload.consume([block], Stamp { sender, round, index });
        }
        Ok(took)
    })
}

fn apart(run: &Run, size: usize, mut step: impl FnMut(u64) -> ucr::Result<f64>) -> Result<Timing> {
    run.time_each(size, |round| {
        let took = step(round)?;
        run.job.barrier()?;
        Ok(took)
    })
}
