//! A 3-D halo exchange: heat diffuses through a periodic box, and particles drift through it.
//!
//! Run it under any launcher, for example `mpiexec -n 8 target/release/examples/halo`. The digest
//! depends on the number of ranks, but not on the lanes.

mod domain;

use std::process::ExitCode;

use domain::{Domain, Totals};
use ucr::Job;

fn simulate() -> ucr::Result<()> {
    let job = Job::from_env()?;
    let mut domain = Domain::new(&job);
    for step in 1..=20 {
        let totals = domain.step()?;
        if job.rank() == 0 && step % 5 == 0 {
            let Totals { heat, change, particles } = totals;
            println!("step {step:2}: heat {heat:.3}, change {change:.3}, {particles} particles");
        }
    }
    let digest = domain.digest()?;
    if job.rank() == 0 {
        println!("{} ranks (launcher: {}), digest {digest:016x}", job.size(), job.launcher());
    }
    Ok(())
}

fn main() -> ExitCode {
    simulate().map_or_else(
        |error| {
            eprintln!("halo: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
