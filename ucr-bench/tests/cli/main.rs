//! `ucr-bench` and `ucr-info` as their users run them.

mod benchmarks;
mod check;
mod company;
mod info;
mod lifetime;
mod settings;
mod usage;

use std::process::Command;

use serde_json::Value;
use ucr_testkit::{DEADLINE, Finished, Process};

/// A command line as typed: `NAME=value` words, the program, and its arguments.
fn command(line: &str) -> Command {
    let mut words = line.split_whitespace().peekable();
    let variables: Vec<_> = std::iter::from_fn(|| words.next_if(|word| word.contains('=')))
        .filter_map(|word| word.split_once('='))
        .collect();
    let mut command = Command::new(match words.next() {
        Some("ucr-bench") => env!("CARGO_BIN_EXE_ucr-bench"),
        Some("ucr-info") => env!("CARGO_BIN_EXE_ucr-info"),
        other => panic!("no such program: {other:?}"),
    });
    command.env("UCR_NET_DEVICES", "lo").envs(variables).args(words);
    command
}

#[track_caller]
fn expect(code: i32, process: Process) -> Finished {
    let finished = process.wait(DEADLINE);
    assert_eq!(finished.status.code(), Some(code), "{finished}");
    finished
}

#[track_caller]
fn run_in(scenarios: &str, code: i32, line: &str) -> Finished {
    println!("{scenarios}: {line}");
    expect(code, Process::spawn(scenarios, command(line)))
}

#[track_caller]
fn run(code: i32, line: &str) -> Finished {
    run_in("none", code, line)
}

#[track_caller]
fn parse(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|error| panic!("{error}: {finished}"))
}

/// One member of each object in an array.
fn column(array: &Value, key: &str) -> Vec<Value> {
    array.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}
