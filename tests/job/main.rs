//! Jobs of real processes that meet through the `UCR_*` variables.

mod allocation;
mod collectives;
mod failure;
mod flux;
mod groups;
mod halo;
mod joining;
mod launches;
mod limits;
mod nonblocking;
mod remedies;
mod scaling;
mod servers;
mod shared;
mod train;
mod users;
mod watcher;

use ucr::{Error, Job, Sum};
use ucr_testkit::{Rank, Ranks};

#[track_caller]
fn run_job(ranks: Ranks, body: impl FnOnce(&Job, &Rank)) {
    ranks.job().run(|rank| body(&Job::from_env().unwrap(), rank));
}

fn count_ranks(job: &Job) -> usize {
    let mut count = [0];
    job.allreduce(&[1], &mut count, Sum).unwrap();
    count[0]
}

#[track_caller]
fn assert_says(error: &Error, text: &str) {
    assert!(error.to_string().contains(text), "expected {text:?} in {error:?}");
}
