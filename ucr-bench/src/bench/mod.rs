//! `ucr-bench`: runs one test at each size, and has rank 0 print the rows as they finish.

mod budget;
mod collective;
mod company;
mod figures;
mod footprint;
mod lane;
mod memory;
mod one_sided;
mod options;
mod overlap;
mod payload;
mod ping_pong;
mod quiet;
mod report;
mod run;
mod stream;
mod tags;
mod watch;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ucr::Job;

use self::figures::Measured;
use self::one_sided::Operation;
pub use self::options::{Options, seconds as parse_seconds, size as parse_size};
use self::options::{Test, name};
pub use self::payload::{Payload, Stamp};
use self::report::Report;
pub use self::run::Timing;
use self::run::{Partner, Run};
use self::watch::Watch;
use crate::exit::{self, Code, Failure, Result};
use crate::launch;

pub fn run(options: &Options) -> Result<()> {
    let usage = |message| Failure::new(Code::Usage, message);
    options.check().map_err(usage)?;
    let sizes = options.sizes().map_err(usage)?;
    let config = launch::configure()?;
    let local = launch::local_ranks(&config, options.ranks)?;
    local.map_or(Ok(()), |ranks| options.test.check_ranks(ranks)).map_err(usage)?;
    if let Some(refusal) = local.and_then(|ranks| budget::local_refusal(options, &sizes, ranks)) {
        return Err(usage(refusal));
    }
    // Joining the job already takes shared memory.
    let shared_before =
        if options.test == Test::SharedMemory { footprint::host_total()? } else { 0 };
    launch::run(config, local, |job| {
        options.test.check_ranks(job.size()).map_err(usage)?;
        agree(job, options)?;
        if options.test.needs_one_host() && job.nodes().iter().any(|&node| node != job.nodes()[0]) {
            return Err(usage(format!("{} needs all ranks on one host", name(&options.test))));
        }
        if let Some((rank, refusal)) =
            first_complaint(job, budget::own_refusal(job, options, &sizes)?)?
        {
            return Err(usage(format!("at rank {rank}, {refusal}")));
        }
        sweep(Run::new(job, options), &sizes, shared_before)
    })
}

fn agree(job: &Job, options: &Options) -> Result<()> {
    let own = BuildHasherDefault::<DefaultHasher>::new().hash_one(options.agreement());
    let mut all = vec![0; job.size()];
    job.allgather(&[own], &mut all)?;
    let Some(other) = all.iter().position(|&digest| digest != own) else { return Ok(()) };
    let message =
        format!("rank {other} runs another test, sizes, iterations, window, company or -c");
    Err(Failure::new(Code::Usage, message))
}

fn sweep(mut run: Run, sizes: &[usize], shared_before: u64) -> Result<()> {
    let job = run.job;
    let mut report = (job.rank() == 0).then(|| Report::new(run.options, job)).transpose()?;
    run.add_company()?;
    // Rank 0 prints, and all ranks learn whether anybody still reads.
    let mut print = |text: &dyn Fn(&mut Report) -> String| -> Result<bool> {
        let printed = report.as_mut().map(|report| exit::print(&text(report))).transpose()?;
        let mut read = [u8::from(printed == Some(true))];
        job.broadcast(0, &mut read)?;
        Ok(read == [1])
    };
    let mut read = print(&|report| report.header())?;
    let mut mismatch = None;
    for &size in sizes {
        if !read || mismatch.is_some() {
            break;
        }
        let measured = measure(&run, size, shared_before)?;
        mismatch = first_mismatch(&run)?;
        read = print(&|report| report.row(size, &measured, mismatch.is_none()))?;
    }
    let company = run.finish_company()?;
    print(&|report| report.footer(company))?;
    job.barrier()?;
    // Every rank says it, because the first to exit may have the others killed.
    mismatch.map_or(Ok(()), |what| Err(Failure::new(Code::Mismatch, what)))
}

fn measure(run: &Run, size: usize, shared_before: u64) -> Result<Measured> {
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
        Test::Barrier => collective::barrier(run),
        Test::Bcast => collective::broadcast(run, size),
        Test::Allreduce => collective::allreduce(run, size),
        Test::Allgather => collective::allgather(run, size),
        Test::Alltoall => collective::alltoall(run, size),
        Test::SharedMemory => {
            return footprint::measure(run, size, shared_before).map(Measured::Memory);
        }
    };
    gather(run.job, own?).map(Measured::Times)
}

/// Every rank's timing.
fn gather(job: &Job, own: Timing) -> Result<Vec<Timing>> {
    let [p50, p90, p99] = own.percentiles;
    let mut all = vec![[0.0; 4]; job.size()];
    job.allgather(&[[own.mean, p50, p90, p99]], &mut all)?;
    Ok(all.iter().map(|&[mean, percentiles @ ..]| Timing { mean, percentiles, ..own }).collect())
}

/// What the first rank that saw wrong data says of it.
fn first_mismatch(run: &Run) -> Result<Option<String>> {
    let first = first_complaint(run.job, run.payload.mismatch().cloned())?;
    Ok(first.map(|(rank, what)| format!("wrong data at rank {rank}: {what}")))
}

/// The first rank that has a complaint, and what that is.
fn first_complaint(job: &Job, own: Option<String>) -> Result<Option<(usize, String)>> {
    let mut said = own.unwrap_or_default().into_bytes();
    let mut lens = vec![0; job.size()];
    job.allgather(&[said.len() as u64], &mut lens)?;
    let Some(rank) = lens.iter().position(|&len| len > 0) else { return Ok(None) };
    said.resize(lens[rank] as usize, 0);
    job.broadcast(rank, &mut said)?;
    Ok(Some((rank, String::from_utf8_lossy(&said).into_owned())))
}
