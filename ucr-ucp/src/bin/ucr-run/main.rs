//! Runs a command with ucr in the place of UCX.

mod environment;
mod files;

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use crate::files::Files;

const USAGE: &str = "\
usage: ucr-run [--traffic] [--] COMMAND...
       ucr-run --install PREFIX

Runs COMMAND with ucr in the place of UCX, so that Open MPI, OSHMEM, MPICH, NIXL and UCXX send
through ucr. It may stand before the launcher or after it. Variables that are set keep their values.

  --traffic         each process prints at its end how many bytes it sent on each lane
  --install PREFIX  copy ucr-run to PREFIX/bin and its libraries to PREFIX/lib/ucr
  -V, --version     print the version";

/// The exit codes are those of `env`.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

fn fail(code: u8, message: impl std::fmt::Display) -> ExitCode {
    _ = writeln!(io::stderr(), "ucr-run: {message}");
    code.into()
}

fn finish(result: io::Result<()>) -> ExitCode {
    result.map_or_else(|error| fail(OWN_FAILURE, error), |()| ExitCode::SUCCESS)
}

fn install(arguments: Vec<OsString>) -> ExitCode {
    match &arguments[..] {
        [prefix] if !prefix.is_empty() => finish(Files::find().and_then(|files| {
            files.install(prefix.as_ref())?;
            writeln!(io::stdout(), "installed {}", Path::new(prefix).join("bin/ucr-run").display())
        })),
        _ => fail(OWN_FAILURE, format_args!("--install takes one directory\n{USAGE}")),
    }
}

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1).peekable();
    let mut traffic = false;
    while let Some(option) = arguments.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
        match &*option.to_string_lossy() {
            "--" => break,
            "--traffic" => traffic = true,
            "--install" => return install(arguments.collect()),
            "-h" | "--help" => return finish(writeln!(io::stdout(), "{USAGE}")),
            "-V" | "--version" => {
                return finish(writeln!(io::stdout(), "ucr-run {}", env!("CARGO_PKG_VERSION")));
            }
            other => return fail(OWN_FAILURE, format_args!("{other} is not an option\n{USAGE}")),
        }
    }
    let Some(program) = arguments.next() else {
        return fail(OWN_FAILURE, format_args!("no command was given\n{USAGE}"));
    };
    let mut command = Command::new(&program);
    let prepared = Files::find().and_then(|it| environment::prepare(&mut command, &it, traffic));
    if let Err(error) = prepared {
        return fail(OWN_FAILURE, error);
    }
    let error = command.args(arguments).exec();
    let code = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
    fail(code, format_args!("cannot run {}: {error}", program.display()))
}
