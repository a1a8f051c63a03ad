//! `ucr-bench` and `ucr-info` with each rank in a hostile environment.
//!
//! The ignored tests need root, iproute2 or QEMU. `.ci/hostile` runs them.

mod check;
mod failures;
mod scenarios;

use std::process::Command;

use serde_json::Value;
use ucr_testkit::Ranks;

const BENCH: &str = env!("CARGO_BIN_EXE_ucr-bench");
const WINDOW: u64 = 4;
const ITERATIONS: u64 = 2;

/// A command from words without spaces, after `program`.
fn command(program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split(' '));
    command
}

/// The arguments for a short, checked run of every size up to `largest`.
fn checked(test: &str, largest: u64) -> String {
    format!("{test} -c -m {largest} -W {WINDOW} -i {ITERATIONS} -x 0 --format json")
}

/// Runs `ranks` as a job, and returns what rank 0 printed.
#[track_caller]
fn report_of(ranks: &Ranks, program: &str, arguments: &str) -> Value {
    let finished = ranks.clone().job().spawn(|_| command(program, arguments)).finish();
    serde_json::from_str(&finished[0].stdout).unwrap()
}

/// Asserts that every size was validated, and that the payload went by `lanes` and no other.
#[track_caller]
fn assert_validated(report: &Value, largest: u64, lanes: &[&str]) {
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len() as u32, largest.ilog2() + 1, "{report}");
    assert!(results.iter().all(|row| row["validated"] == true), "{report}");
    assert_eq!(report["lanes"]["message"], lanes[0], "{report}");
    let mut sent = 0;
    for (lane, traffic) in report["traffic"].as_object().unwrap() {
        sent += traffic["sent"].as_u64().unwrap();
        let unused = traffic["sent"] == 0 && traffic["received"] == 0;
        assert!(unused || lanes.contains(&lane.as_str()), "{report}");
    }
    assert!(sent >= (2 * largest - 1) * WINDOW * ITERATIONS, "{report}");
}

/// Runs `bw -c` and `bibw -c` up to `largest`.
#[track_caller]
fn assert_streams(ranks: &Ranks, largest: u64, lanes: &[&str]) {
    for test in ["bw", "bibw"] {
        assert_validated(&report_of(ranks, BENCH, &checked(test, largest)), largest, lanes);
    }
}
