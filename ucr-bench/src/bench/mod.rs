//! `ucr-bench`: runs each test at each size, and has rank 0 print the rows as they finish.

mod budget;
mod catalog;
mod chart;
mod collective;
mod company;
mod figures;
mod footprint;
mod format;
mod lane;
mod measure;
mod memory;
mod one_sided;
mod options;
mod overlap;
mod payload;
mod ping_pong;
mod quiet;
mod ranks;
mod record;
mod report;
mod routes;
mod run;
mod stream;
mod tags;
mod vary;
mod watch;

use ucr::Job;

use self::catalog::Test;
use self::chart::Chart;
use self::measure::{first_mismatch, measure};
pub use self::options::{Arguments, seconds as parse_seconds, size as parse_size};
use self::options::{Options, name};
pub use self::payload::{Payload, Stamp};
use self::record::Record;
use self::report::Report;
use self::routes::Routes;
use self::run::Run;
use crate::exit::{Code, Failure, Result};
use crate::launch;

/// One test of those that were named.
struct Plan {
    options: Options,
    sizes: Vec<usize>,
}

/// How a test ended, short of a failure.
struct Ending {
    /// Whether anybody still reads the output.
    read: bool,
    /// The first wrong data that `-c` found.
    mismatch: Option<String>,
    /// The figures, at rank 0.
    chart: Option<Chart>,
}

impl Ending {
    fn is_early(&self) -> bool {
        !self.read || self.mismatch.is_some()
    }
}

fn usage(message: String) -> Failure {
    Failure::new(Code::Usage, message)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let plan = |options: Options| Ok(Plan { sizes: options.sizes()?, options });
    let plans: Result<Vec<_>, _> =
        arguments.per_test().map_err(usage)?.into_iter().map(plan).collect();
    let plans = plans.map_err(usage)?;
    let variants = vary::variants(&plans[0].options).map_err(usage)?;
    let config = launch::configure()?;
    let local = launch::local_ranks(&config, plans[0].options.ranks)?;
    if let Some(ranks) = local {
        for Plan { options, sizes } in &plans {
            options.test.check_ranks(ranks).map_err(usage)?;
            let refusal = budget::local_refusal(options, sizes, ranks);
            let refusal = refusal.or_else(|| options.svg.as_deref().and_then(chart::refusal));
            refusal.map_or(Ok(()), |refusal| Err(usage(refusal)))?;
        }
    }
    // Joining the job already takes shared memory.
    let counts_memory = plans.iter().any(|plan| plan.options.test == Test::SharedMemory);
    let shared_before = if counts_memory { footprint::host_total()? } else { 0 };
    launch::run(config, local, |job| {
        ranks::agree(job, &String::from_iter(plans.iter().map(|plan| plan.options.agreement())))?;
        plans.iter().try_for_each(|plan| check(job, plan))?;
        let mut routes = None;
        for plan in &plans {
            let record = Record::gather(job, &plan.options, &variants)?;
            let ending = if plan.options.is_comparison() {
                vary::compare(job, plan, &variants, &record)?
            } else {
                sweep(job, plan, &record, &mut routes, shared_before)?
            };
            // A chart could not show that its figures are of wrong data.
            let chart = ending.chart.as_ref().filter(|_| ending.mismatch.is_none());
            if let (Some(path), Some(chart)) = (&plan.options.svg, chart) {
                chart.write(path, &record)?;
            }
            job.barrier()?;
            if ending.is_early() {
                // Every rank says it, because the first to exit may have the others killed.
                return ending.mismatch.map_or(Ok(()), |it| Err(Failure::new(Code::Mismatch, it)));
            }
        }
        Ok(())
    })
}

/// Refuses on every rank what any of them cannot run.
fn check(job: &Job, Plan { options, sizes }: &Plan) -> Result<()> {
    options.test.check_ranks(job.size()).map_err(usage)?;
    if options.test.needs_one_host() && job.nodes().iter().any(|&node| node != job.nodes()[0]) {
        return Err(usage(format!("{} needs all ranks on one host", name(&options.test))));
    }
    let svg = options.svg.as_deref().filter(|_| job.rank() == 0);
    let own = budget::own_refusal(job, options, sizes)?.or_else(|| svg.and_then(chart::refusal));
    match ranks::first_complaint(job, own.as_deref())? {
        Some((rank, refusal)) => Err(usage(format!("at rank {rank}, {refusal}"))),
        None => Ok(()),
    }
}

/// Measures each size once. `routes` are those of the test before, and then those of this one.
fn sweep(
    job: &Job,
    Plan { options, sizes }: &Plan,
    record: &Record,
    routes: &mut Option<Routes>,
    shared_before: u64,
) -> Result<Ending> {
    *routes = Routes::at_rank_zero(job, options.test, routes.as_ref())?;
    let mut report = routes.as_ref().map(|routes| Report::new(options, record, routes));
    let mut run = Run::new(job, options);
    run.add_company()?;
    let read = ranks::print(job, report.as_ref().map(Report::header))?;
    let mut ending = Ending { read, mismatch: None, chart: None };
    for &size in sizes {
        if ending.is_early() {
            break;
        }
        let measured = measure(&run, size, shared_before)?;
        ending.mismatch = first_mismatch(&run)?;
        let row = report.as_mut().map(|it| it.row(size, &measured, ending.mismatch.is_none()));
        ending.read = ranks::print(job, row)?;
    }
    let company = run.finish_company()?;
    ending.read &= ranks::print(job, report.as_ref().map(|report| report.footer(company)))?;
    Ok(Ending { chart: report.map(Report::into_chart), ..ending })
}
