//! The programs `ucr-bench` and `ucr-info`. This library is not part of the compatibility promise.

mod bench;
mod exit;
mod info;
mod json;
mod launch;

use std::process::ExitCode;

use clap::Parser;

/// Runs `ucr-bench`. It may fork, so call it before starting any thread.
#[doc(hidden)]
pub fn bench() -> ExitCode {
    exit::report("ucr-bench", bench::run(&bench::Arguments::from_command_line()))
}

/// Runs `ucr-info`. It may fork, so call it before starting any thread.
#[doc(hidden)]
pub fn info() -> ExitCode {
    exit::report("ucr-info", info::run(&info::Options::parse()))
}
