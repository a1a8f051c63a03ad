//! A collective's buffers: how long they are, what goes into them, and what must come out.

use ucr::Match;

use super::{ROOT, floats, floats_mut};
use crate::bench::catalog::Test;
use crate::bench::memory::Memory;
use crate::bench::payload::Stamp;
use crate::bench::run::Run;
use crate::bench::tags::ENTERED;
use crate::exit::Result;

const FLOAT: usize = size_of::<f32>();
/// The terms of a sum repeat with a prime period, so that a block in the wrong place shows.
const PERIOD: u8 = 127;

/// The bytes of the input and of the output at one of `ranks`. A broadcast works in its output.
pub fn buffer_bytes(test: Test, size: usize, (rank, ranks): (usize, usize)) -> (usize, usize) {
    use Test::*;
    let all = size.saturating_mul(ranks);
    let at_root = |bytes| if rank == ROOT { bytes } else { 0 };
    match test {
        Bcast | Ibcast => (0, size),
        Reduce => (size, at_root(size)),
        Allreduce | Iallreduce | Scan => (size, size),
        ReduceScatter => (size, share(size, rank, ranks) * FLOAT),
        Gather | Gatherv => (size, at_root(all)),
        Scatter | Scatterv => (at_root(all), size),
        Allgather | Allgatherv => (size, all),
        Alltoall | Alltoallv | Ialltoall => (all, all),
        _ => (0, 0),
    }
}

/// The floats that a rank gets from `reduce_scatter`. The first ranks take what does not divide.
fn share(size: usize, rank: usize, ranks: usize) -> usize {
    let floats = size / FLOAT;
    floats / ranks + usize::from(rank < floats % ranks)
}

/// What a rank adds to the common part of each of its terms. Terms are whole numbers below 256,
/// whose sum over up to 65,536 ranks is exact in any order.
fn own_part(rank: usize) -> f32 {
    (rank % 128) as f32
}

pub struct Data<'a> {
    run: &'a Run<'a>,
    size: usize,
    input: Memory,
    output: Memory,
    /// The elements of each rank's part.
    counts: Vec<usize>,
}

impl<'a> Data<'a> {
    pub fn new(run: &'a Run, size: usize) -> Result<Self> {
        let (test, ranks) = (run.options.test, run.job.size());
        let (input, output) = buffer_bytes(test, size, (run.job.rank(), ranks));
        let (mut input, output) = (run.memory(input)?, run.memory(output)?);
        if test.is_sum() {
            floats_mut(&mut input).fill(1.0);
        }
        let count =
            |rank| if test == Test::ReduceScatter { share(size, rank, ranks) } else { size };
        Ok(Self { run, size, input, output, counts: (0..ranks).map(count).collect() })
    }

    /// Writes what this rank contributes, and returns the input, the output and the counts.
    pub fn prepare(&mut self, round: u64) -> ucr::Result<(&[u8], &mut [u8], &[usize])> {
        let Run { job, payload, options, .. } = self.run;
        let stamp = Stamp::new(job.rank(), round);
        match options.test {
            // A barrier carries no data, so -c passes a message around the ring across each one.
            test if test.is_barrier() && payload.is_checked() => {
                let mut word = [0u8; 8];
                payload.produce([&mut word[..]], stamp);
                job.endpoint((job.rank() + 1) % job.size())?.send(ENTERED, &word)?;
            }
            Test::Bcast | Test::Ibcast if job.rank() == ROOT => {
                payload.produce([&mut *self.output], stamp);
            }
            test if test.is_sum() => self.write_terms(round),
            _ => payload.produce(self.input.chunks_mut(self.size.max(1)), stamp),
        }
        Ok((&self.input, &mut self.output, &self.counts))
    }

    /// Reads what this rank got.
    pub fn check(&self, round: u64) -> ucr::Result<()> {
        use Test::*;
        let Run { job, payload, options, .. } = self.run;
        match options.test {
            test if test.is_barrier() && payload.is_checked() => {
                let (before, mut word) = ((job.rank() + job.size() - 1) % job.size(), [0u8; 8]);
                job.worker().recv(Match::tag(ENTERED).from(&job.endpoint(before)?), &mut word)?;
                payload.consume([word], Stamp::new(before, round));
            }
            test if test.is_sum() && payload.is_checked() => self.check_sums(round),
            test => {
                let addressed =
                    matches!(test, Scatter | Scatterv | Alltoall | Alltoallv | Ialltoall);
                let index = if addressed { job.rank() } else { 0 };
                for (sender, block) in self.output.chunks(self.size.max(1)).enumerate() {
                    payload.consume([block], Stamp { sender, round, index });
                }
            }
        }
        Ok(())
    }

    /// The part of each term that is the same on all ranks, from the term `first` on.
    fn common_parts(&self, round: u64, first: usize) -> impl Iterator<Item = f32> + use<> {
        let start = self.run.payload.first_word(Stamp::new(0, round)) % u64::from(PERIOD);
        (0..PERIOD).cycle().skip((start as usize + first) % usize::from(PERIOD)).map(f32::from)
    }

    fn write_terms(&mut self, round: u64) {
        if self.run.payload.is_checked() {
            let (common, own) = (self.common_parts(round, 0), own_part(self.run.job.rank()));
            let terms = floats_mut(&mut self.input).iter_mut();
            terms.zip(common).for_each(|(term, common)| *term = common + own);
        } else if self.run.options.touch {
            floats_mut(&mut self.input).fill(f32::from(round as u8));
        }
    }

    fn check_sums(&self, round: u64) {
        let job = self.run.job;
        let (first, ranks) = match self.run.options.test {
            Test::ReduceScatter => (self.counts[..job.rank()].iter().sum(), job.size()),
            Test::Scan => (0, job.rank() + 1),
            _ => (0, job.size()),
        };
        let own_parts: f32 = (0..ranks).map(own_part).sum();
        let expected = self.common_parts(round, first).map(|it| it * ranks as f32 + own_parts);
        let mut sums = floats(&self.output).iter().zip(expected);
        if let Some(index) = sums.position(|(sum, expected)| *sum != expected) {
            let (index, size) = (first + index, self.size);
            self.run
                .payload
                .fail(|| format!("sum {index} of {size} bytes is wrong in round {round}"));
        }
    }
}
