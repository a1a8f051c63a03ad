//! One measurement: runs a test at one size, and brings the ranks' timings together.

use super::catalog::{Family, Test};
use super::collective::{self, Phases};
use super::figures::{Measured, Times};
use super::one_sided::{self, Operation};
use super::run::{Partner, Run, Timing};
use super::watch::Watch;
use super::{footprint, ping_pong, quiet, ranks, stream};
use crate::exit::Result;

/// `shared_before` is the host's shared memory before the job began.
pub fn measure(run: &Run, size: usize, shared_before: u64) -> Result<Measured> {
    let paired = |test: &dyn Fn(&Run, &Partner, usize) -> Result<Timing>| {
        let partner = run.partner()?;
        let _watch = run.options.any_source().then(|| Watch::new(run.job.rank(), &partner));
        test(run, &partner, size).map_err(|failure| match partner.endpoint.status() {
            Ok(()) => failure,
            Err(_) => failure.within(format_args!("lost rank {}", partner.rank)),
        })
    };
    let one_sided =
        |operation| paired(&|run, partner, size| one_sided::measure(run, partner, size, operation));
    let own = match run.options.test {
        Test::Latency => paired(&ping_pong::tagged),
        Test::AmLatency => paired(&ping_pong::active),
        Test::QuietLatency => paired(&quiet::measure),
        Test::Bw | Test::MbwMr => paired(&stream::one_way),
        Test::Bibw => paired(&stream::both_ways),
        Test::PutLatency | Test::PutBw => one_sided(Operation::Put),
        Test::GetLatency | Test::GetBw => one_sided(Operation::Get),
        Test::FopLatency => one_sided(Operation::FetchAdd),
        Test::SharedMemory => {
            return footprint::measure(run, size, shared_before).map(Measured::Memory);
        }
        _ => collective::measure(run, size),
    };
    gather(run, own?).map(Measured::Times)
}

/// What the first rank that saw wrong data says of it.
pub fn first_mismatch(run: &Run) -> Result<Option<String>> {
    let first = ranks::first_complaint(run.job, run.payload.mismatch().map(String::as_str))?;
    Ok(first.map(|(rank, what)| format!("wrong data at rank {rank}: {what}")))
}

fn gather(run: &Run, own: Timing) -> Result<Times> {
    let job = run.job;
    let (mut means, mut phases) = (vec![0.0; job.size()], Vec::new());
    job.allgather(&[own.mean], &mut means)?;
    if run.options.test.is_nonblocking() {
        phases.resize(job.size(), Phases::default().to_array());
        job.allgather(&[own.phases.to_array()], &mut phases)?;
    }
    Ok(Times {
        iterations: own.iterations,
        means,
        phases: phases.into_iter().map(Phases::from_array).collect(),
        percentiles: gather_percentiles(run, own.samples)?,
    })
}

/// The time of an iteration at each percentile that the options ask for.
fn gather_percentiles(run: &Run, mut samples: Vec<f64>) -> Result<Vec<f64>> {
    let (job, family, wanted) = (run.job, run.options.test.family(), run.options.percentiles());
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(count) = run.options.test.averaged_ranks(job.size()) {
        let own = if job.rank() < count { samples.clone() } else { vec![0.0; samples.len()] };
        job.allreduce(&own, &mut samples, ucr::Sum)?;
        samples.iter_mut().for_each(|sum| *sum /= count as f64);
    }
    let mut times = percentiles(family, &mut samples, wanted);
    job.broadcast(usize::from(family == Family::Quiet), &mut times)?;
    Ok(times)
}

/// As in OSU, percentile p is the last of the lowest p% of the figures. A bandwidth is lowest where
/// the time is longest.
fn percentiles(family: Family, times: &mut [f64], wanted: &[u8]) -> Vec<f64> {
    times.sort_by(f64::total_cmp);
    if family == Family::Bandwidth {
        times.reverse();
    }
    let index = |&p: &u8| (times.len() * usize::from(p) / 100).saturating_sub(1);
    wanted.iter().map(|p| times.get(index(p)).copied().unwrap_or(0.0)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_count_up_from_the_lowest_latency_or_the_lowest_bandwidth() {
        let of = |family, count: u8| {
            percentiles(family, &mut Vec::from_iter((1..=count).map(f64::from)), &[50, 90, 99])
        };
        assert_eq!(of(Family::Latency, 100), [50.0, 90.0, 99.0]);
        assert_eq!(of(Family::Bandwidth, 20), [11.0, 3.0, 2.0]);
        assert_eq!(of(Family::Latency, 1), [1.0; 3]);
    }
}
