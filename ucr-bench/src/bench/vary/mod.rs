//! `--vary` and `--rounds`: measures variants of the settings in turn, so that a ratio compares
//! measurements which were moments apart.

mod report;
mod summary;
mod switch;
mod values;

use ucr::{Context, Job};

use self::report::Comparison;
use self::switch::switch_to;
pub use self::values::{Variant, Varied, variants};
use super::figures::figures;
use super::measure::{first_mismatch, measure};
use super::record::Record;
use super::routes::Routes;
use super::run::Run;
use super::{Ending, Plan, ranks};
use crate::exit::Result;

/// Each variant gets a job of its own, which the ranks join through `meeting`.
pub fn compare(
    meeting: &Job,
    plan: &Plan,
    variants: &[Variant],
    record: &Record,
) -> Result<Ending> {
    let Plan { options, sizes } = plan;
    let (mut jobs, mut routes) = (Vec::new(), Vec::new());
    for variant in variants {
        under(variant, || {
            switch_to(meeting, &jobs)?;
            let job = join(meeting, variant)?;
            switch_to(&job, [meeting])?;
            routes.extend(Routes::at_rank_zero(&job, options.test, None)?);
            jobs.push(job);
            Ok(())
        })?;
    }
    let enter = |job| switch_to(job, jobs.iter().chain([meeting]));
    let print = |text| {
        enter(meeting)?;
        ranks::print(meeting, text)
    };
    let mut runs = Vec::from_iter(jobs.iter().map(|job| Run::new(job, options)));
    for (run, variant) in runs.iter_mut().zip(variants) {
        under(variant, || {
            enter(run.job)?;
            run.add_company()
        })?;
    }
    let mut report =
        (meeting.rank() == 0).then(|| Comparison::new(options, record, variants, &routes));
    let read = print(report.as_ref().map(Comparison::header))?;
    let mut ending = Ending { read, mismatch: None, chart: None };
    for &size in sizes {
        if ending.is_early() {
            break;
        }
        let mut rounds = vec![Vec::new(); variants.len()];
        for round in 0..options.rounds() {
            for index in order(round, variants.len()) {
                let (run, variant) = (&runs[index], &variants[index]);
                under(variant, || enter(run.job))?;
                let measured = under(variant, || measure(run, size, 0))?;
                let mismatch = under(variant, || first_mismatch(run))?;
                rounds[index].push(figures(options, size, &measured, mismatch.is_none()));
                let named = mismatch.map(|what| format!("{}: {what}", variant.label()));
                ending.mismatch = ending.mismatch.or(named);
            }
            if ending.is_early() {
                break;
            }
        }
        ending.read = print(report.as_mut().map(|it| it.rows(size, &rounds)))?;
    }
    let company = runs.iter_mut().map(|run| enter(run.job).and_then(|()| run.finish_company()));
    let company = company.collect::<Result<Vec<_>>>()?;
    ending.read &= print(report.as_ref().map(|report| report.footer(&company)))?;
    Ok(Ending { chart: report.map(Comparison::into_chart), ..ending })
}

fn join(meeting: &Job, variant: &Variant) -> ucr::Result<Job> {
    let worker =
        Context::with_config(variant.apply(meeting.worker().context().config())?)?.worker()?;
    Job::with_exchange(&worker, meeting.rank(), meeting.size(), |own, all| {
        meeting.allgather(own, all)
    })
}

/// Names the variant in a failure of `work`.
fn under<T>(variant: &Variant, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|failure| failure.within(variant.label()))
}

/// The variants take turns to be first, so that a drift in speed favours none of them.
fn order(round: usize, variants: usize) -> impl Iterator<Item = usize> {
    (0..variants).map(move |place| (round + place) % variants)
}
