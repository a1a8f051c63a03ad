//! A rank that `.ci/launchers` links statically, as `static-rank`.

fn main() -> ucr::Result<()> {
    let job = ucr::Job::from_env().inspect_err(|error| eprintln!("{error}"))?;
    println!("joined by {}", job.launcher());
    job.barrier()
}
