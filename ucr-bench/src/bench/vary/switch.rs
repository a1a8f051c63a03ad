//! Turning from one job to another, each of which has its own worker.

use std::time::{Duration, Instant};

use ucr::Job;

use crate::exit::Result;

/// How long the workers that a rank has left may go without progress.
const PAUSE: Duration = Duration::from_millis(1);

/// Waits until every rank has turned to `job`, and meanwhile progresses the workers of the jobs that
/// were `left`. On `ud`, a rank whose last acknowledgement is lost cannot leave a job without that.
pub fn switch_to<'a>(job: &Job, left: impl IntoIterator<Item = &'a Job> + Clone) -> Result<()> {
    let mut barrier = job.ibarrier();
    loop {
        barrier = match barrier.wait_until(Instant::now() + PAUSE) {
            Ok((result, ())) => return Ok(result?),
            Err(pending) => pending,
        };
        for other in left.clone() {
            other.worker().progress()?;
        }
    }
}
