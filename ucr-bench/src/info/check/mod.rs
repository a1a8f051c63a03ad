//! `--check`: tries every lane and pair of devices, and has rank 0 print one report.
//!
//! Rank 0 directs the trials by messages, and never by a collective, which one dead rank would end.
//! Each side of a trial has a context and a thread of its own, so that a device which hangs holds up
//! nothing else.

mod agent;
mod coordinator;
mod exercise;
mod findings;
mod inventory;
mod messages;
mod outcome;
mod plan;
mod report;
mod side;
mod text;

use std::time::{Duration, Instant};

use serde_json::json;
use ucr::{Config, Job};

use self::agent::Agent;
use self::coordinator::Coordinator;
use self::messages::Limits;
use self::outcome::Status;
use crate::bench::{parse_seconds, parse_size};
use crate::exit::{self, Code, Failure, Result};
use crate::launch::{self, Ending};

/// How often rank 0 looks at its deadlines.
const TICK: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// With --check: how long a trial may take to connect, and again to run. With -e: half of how long
    /// a pair may take to connect
    #[arg(long, value_name = "SECONDS", default_value = "10", requires = "job")]
    #[arg(value_parser = parse_seconds)]
    pub timeout: f64,
    /// With --check: the size of the large messages, from 128k to 64M
    #[arg(long, default_value = "1M", requires = "check", value_parser = large_size)]
    size: usize,
    /// With --check: vary the pattern; ranks with different seeds find wrong data
    #[arg(long, value_name = "N", default_value_t = 0, requires = "check")]
    seed: u64,
}

/// A smaller message would be eager, and a window of larger ones would take gigabytes.
fn large_size(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)?).filter(|size| (128 << 10..=64 << 20).contains(size));
    size.ok_or_else(|| "it is not between 128k and 64M".into())
}

pub fn run(config: Config, options: &super::Options) -> Result<()> {
    let Options { timeout, size, seed } = options.trials;
    let limits = Limits { timeout: Duration::from_secs_f64(timeout), size };
    let local = launch::local_ranks(&config, options.ranks)?;
    // The orders must not depend on the devices that are under test.
    let for_orders = limits.apply(config.clone())?.set("TLS", "mm,tcp")?;
    launch::run_until(Ending::RankZero, for_orders, local, |job| {
        if job.size() < 2 {
            return Err(Failure::new(Code::Usage, "--check needs at least two ranks"));
        }
        let agent = Agent::start(job, config, seed)?;
        if job.rank() == 0 { lead(job, agent, limits, options.json) } else { follow(job, agent) }
    })
}

fn lead(job: &Job, mut agent: Agent, limits: Limits, as_json: bool) -> Result<()> {
    let mut coordinator = Coordinator::start(job, limits);
    while coordinator.advance() {
        agent.serve(Some(Instant::now() + TICK), || coordinator.has_news())?;
    }
    let (roster, outcomes) = coordinator.results();
    let report = report::report(job.launcher(), limits, roster, outcomes);
    let printed = exit::print(&match as_json {
        true => format!("{:#}\n", json!({ "check": report })),
        false => text::describe(&report),
    });
    let corrupt = outcomes.iter().any(|outcome| outcome.status == Status::Corrupt);
    // The report is out before any rank ends, since a launcher may then end them all.
    coordinator.dismiss();
    printed?;
    match (corrupt, report["passed"] == true) {
        (true, _) => Err(Failure::new(Code::Mismatch, "the check found wrong data")),
        (_, false) => Err(Failure::new(Code::Failed, "the check found problems")),
        _ => Ok(()),
    }
}

fn follow(job: &Job, mut agent: Agent) -> Result<()> {
    while !agent.is_dismissed() {
        if let Err(Failure { message, .. }) = agent.serve(None, || false) {
            let why = message.unwrap_or_default();
            // Failing would have the launcher end rank 0, whose report names this rank.
            launch::warn(format!(
                "rank {} leaves the check, having lost rank 0: {why}",
                job.rank()
            ));
            break;
        }
    }
    Ok(())
}
