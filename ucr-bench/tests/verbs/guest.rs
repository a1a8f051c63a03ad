//! Runs the two binaries in the virtual machine.

use std::process::Command;

use serde_json::Value;
pub use ucr_testkit::vm::{Change, packets_received, shell, socket_bytes};
use ucr_testkit::{Finished, Group, Ranks};

pub const BENCH: &str = env!("CARGO_BIN_EXE_ucr-bench");
pub const INFO: &str = env!("CARGO_BIN_EXE_ucr-info");

/// Starts `ucr-bench` as two ranks, the first on rxe0 and the second on rxe1.
pub fn start_bench(lanes: &str, arguments: &str) -> Group {
    let ranks = Ranks::new(2).job().env("UCR_TLS", lanes);
    // With the default, each packet that is lost at the end of a message would cost a second.
    let ranks = ranks.env("UCR_IB_TIMEOUT", "14");
    let ranks = ranks.env_of(0, "UCR_NET_DEVICES", "rxe0:1,lo");
    ranks.env_of(1, "UCR_NET_DEVICES", "rxe1:1,lo").spawn(|_| {
        let mut command = Command::new(BENCH);
        command.args(arguments.split(' ')).args(["--format", "json"]);
        command
    })
}

/// The report of a benchmark in which every byte was checked and right.
pub fn validated(json: &str) -> Value {
    let report: Value = serde_json::from_str(json).unwrap();
    let results = report["results"].as_array().unwrap();
    assert!(!results.is_empty() && results.iter().all(|row| row["validated"] == true), "{json}");
    report
}

/// Waits for [`start_bench`], and gives the report and how rank 0 ended.
pub fn finish_bench(group: Group) -> (Value, Finished) {
    let first = group.finish().swap_remove(0);
    (validated(&first.stdout), first)
}

/// One of rank 0's counters for a lane.
pub fn traffic(report: &Value, lane: &str, counter: &str) -> u64 {
    report["traffic"][lane][counter].as_u64().unwrap()
}
