//! The nonblocking collectives: first timed alone, and then around as long a time of computing.

use std::hint::black_box;
use std::time::Instant;

use ucr::{Job, Sum};

use super::data::Data;
use super::{ROOT, floats, floats_mut, time_calls};
use crate::bench::catalog::Test;
use crate::bench::run::{Run, Timing, seconds};
use crate::exit::Result;

/// Where the time of a nonblocking collective goes, in seconds per call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Phases {
    /// A call that is waited for at once. The other phases are those of a call around computing.
    pub pure: f64,
    pub start: f64,
    pub compute: f64,
    /// Progressing the worker between stretches of computing.
    pub test: f64,
    pub wait: f64,
}

impl Phases {
    pub fn to_array(self) -> [f64; 5] {
        [self.pure, self.start, self.compute, self.test, self.wait]
    }

    pub fn from_array([pure, start, compute, test, wait]: [f64; 5]) -> Self {
        Self { pure, start, compute, test, wait }
    }
}

pub fn measure(run: &Run, size: usize, data: &mut Data) -> Result<Timing> {
    let (job, test) = (run.job, run.options.test);
    let at_once = |input: &_, output: &mut _, _: &_| call(job, test, input, output, || Ok(()));
    let pure = time_calls(run, size, data, at_once)?.mean;

    let mut totals = Phases::default();
    let timing = run.time_batches(size, |rounds, samples| {
        // Collectives are timed without pauses, so the last batch has all the rounds that count.
        totals = Phases::default();
        rounds.into_iter().try_fold(0.0, |total, round| {
            let took = overlapped(run, data, round, pure, &mut totals)?;
            samples.extend(run.options.tail_lat.is_some().then_some(took));
            Ok(total + took)
        })
    })?;
    let means = Phases::from_array(totals.to_array().map(|total| total / timing.iterations as f64));
    Ok(Timing { phases: Phases { pure, ..means }, ..timing })
}

/// Makes one call around `computing` seconds, adds its phases to `totals`, and returns its time.
fn overlapped(
    run: &Run,
    data: &mut Data,
    round: u64,
    computing: f64,
    totals: &mut Phases,
) -> ucr::Result<f64> {
    let (input, output, _) = data.prepare(round)?;
    let began = Instant::now();
    let (mut started, mut computed, mut testing) = (began, began, 0.0);
    call(run.job, run.options.test, input, output, || {
        started = Instant::now();
        testing = compute_and_test(run, computing)?;
        computed = Instant::now();
        Ok(())
    })?;
    let ended = Instant::now();
    totals.start += (started - began).as_secs_f64();
    totals.compute += (computed - started).as_secs_f64() - testing;
    totals.test += testing;
    totals.wait += (ended - computed).as_secs_f64();
    run.job.barrier()?;
    data.check(round)?;
    Ok((ended - began).as_secs_f64())
}

/// Starts the collective, calls `meanwhile`, and waits for it.
#[inline]
fn call(
    job: &Job,
    test: Test,
    input: &[u8],
    output: &mut [u8],
    meanwhile: impl FnOnce() -> ucr::Result<()>,
) -> ucr::Result<()> {
    job.scope(|scope| match test {
        Test::Ibarrier => {
            let call = scope.ibarrier();
            meanwhile().and_then(|()| call.wait().0)
        }
        Test::Ibcast => {
            let call = scope.ibroadcast(ROOT, output);
            meanwhile().and_then(|()| call.wait().0)
        }
        Test::Iallreduce => {
            let call = scope.iallreduce(floats(input), floats_mut(output), Sum);
            meanwhile().and_then(|()| call.wait().0)
        }
        Test::Ialltoall => {
            let call = scope.ialltoall(input, output);
            meanwhile().and_then(|()| call.wait().0)
        }
        _ => unreachable!("{test:?} is not a nonblocking collective"),
    })
}

/// Computes for `duration` seconds, in equal stretches that each end with a test call if there are
/// any, and returns the seconds of those calls.
fn compute_and_test(run: &Run, duration: f64) -> ucr::Result<f64> {
    let calls = run.options.num_test_calls.unwrap_or(0);
    if calls == 0 {
        compute(duration);
    }
    (0..calls).try_fold(0.0, |total, _| {
        compute(duration / f64::from(calls));
        Ok(total + seconds(|| run.worker().progress().map(drop))?)
    })
}

/// Keeps the CPU busy for `duration` seconds, without touching memory or the library.
fn compute(duration: f64) {
    let (began, mut value) = (Instant::now(), 1f32);
    while began.elapsed().as_secs_f64() < duration {
        value = black_box(value * 0.5 + 1.0);
    }
}
