//! Runs one command in a hostile environment: `mpirun -np 2 confine userns -- ./a.out`.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use ucr_testkit::{Confinement, SCENARIOS};

const USAGE: &str = "usage: confine SCENARIO[=VALUE][,SCENARIO...] -- COMMAND [ARG...]
       confine --list

Descriptors, the environment and the exit status pass through; capabilities never do.
Status 125: the scenario could not be set up. 126, 127: the command could not be executed, found.";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    match &arguments[..] {
        [flag] if flag == "--help" || flag == "-h" => println!("{USAGE}"),
        [flag] if flag == "--list" => {
            for (name, default, meaning) in SCENARIOS {
                let default = default.map(|value| format!(" [{value}]")).unwrap_or_default();
                println!("{name:15} {meaning}{default}");
            }
        }
        [scenarios, dashes, program, rest @ ..] if dashes == "--" => {
            let confinement = match scenarios.to_string_lossy().parse::<Confinement>() {
                Ok(confinement) => confinement,
                Err(error) => return fail(&format!("{error}; see confine --list")),
            };
            let mut command = Command::new(program);
            confinement.apply(command.args(rest));
            return fail(&command.exec().to_string());
        }
        _ => return fail(USAGE),
    }
    ExitCode::SUCCESS
}

fn fail(message: &str) -> ExitCode {
    eprintln!("confine: {message}");
    ExitCode::from(125)
}
