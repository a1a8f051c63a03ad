//! Data-parallel training, with a search for the learning rate.
//!
//! The ranks form teams, each of which trains its own copy of a network at its own rate. A team shares
//! out every batch, and a progress thread sums one layer's gradient while the next is computed. At the
//! end the best team's network goes to all ranks, which test it together.
//!
//! Run it under any launcher, for example `mpiexec -n 8 target/release/examples/train`.

mod network;
mod search;

use std::process::ExitCode;

fn main() -> ExitCode {
    match search::search() {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => eprintln!("train: the network has not learnt its task"),
        Err(error) => eprintln!("train: {error}"),
    }
    ExitCode::FAILURE
}
