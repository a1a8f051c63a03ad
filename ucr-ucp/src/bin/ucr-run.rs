//! Runs a command with ucr in the place of UCX.

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const USAGE: &str = "\
usage: ucr-run [--traffic] [--] COMMAND...

Runs COMMAND so that Open MPI and MPICH send through ucr. Variables that are set stay as they are.

  --traffic  each process prints at its end how many bytes it sent on each lane";

/// Left to themselves, neither MPI sends through UCX on one host.
const STEERING: [(&str, &str); 6] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    // It needs atomics, and without them prints an error for each window before it stands back.
    ("OMPI_MCA_osc", "^ucx"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// The library, and the stand-ins that `build.rs` has made.
fn libraries() -> io::Result<[PathBuf; 4]> {
    // `cargo build` copies the library next to this program, but `cargo test` renews only this one.
    let library = env::current_exe()?.with_file_name("deps/libucr_ucp.so");
    let stand_in = |name| Path::new(env!("OUT_DIR")).join(name);
    Ok([library, stand_in("libucs.so.0"), stand_in("libuct.so.0"), stand_in("libucm.so.0")])
}

/// The user's libraries, then ucr's. A search path would not do, since an MPI's `RPATH` outranks it.
fn preload() -> io::Result<OsString> {
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    for library in libraries()? {
        // The loader would only warn of either fault, and then run the command on UCX.
        let fault = if !library.is_file() {
            "is missing; `cargo build --workspace` makes it, and ucr-run runs from there"
        } else if library.to_string_lossy().contains([' ', ':']) {
            "has a space or a colon in its path, which LD_PRELOAD cannot hold"
        } else {
            list.push(if list.is_empty() { "" } else { ":" });
            list.push(library);
            continue;
        };
        return Err(io::Error::other(format!("{} {fault}", library.display())));
    }
    Ok(list)
}

/// The exit codes are those of `env`.
fn fail(code: u8, message: impl std::fmt::Display) -> ExitCode {
    eprintln!("ucr-run: {message}");
    code.into()
}

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1).peekable();
    let mut traffic = false;
    while let Some(option) = arguments.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
        match option.to_str() {
            Some("--") => break,
            Some("--traffic") => traffic = true,
            Some("-h" | "--help") => {
                println!("{USAGE}");
                return ExitCode::SUCCESS;
            }
            _ => return fail(125, format_args!("{} is not an option\n{USAGE}", option.display())),
        }
    }
    let Some(program) = arguments.next() else {
        return fail(125, format_args!("no command was given\n{USAGE}"));
    };
    let preload = match preload() {
        Ok(preload) => preload,
        Err(error) => return fail(125, error),
    };
    let error = Command::new(&program)
        .args(arguments)
        .env("LD_PRELOAD", preload)
        .envs(STEERING.into_iter().filter(|(name, _)| env::var_os(name).is_none()))
        .envs(traffic.then_some(("LIBUCR_TRAFFIC", "y")))
        .exec();
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    fail(code, format_args!("cannot run {}: {error}", program.display()))
}
