//! `ucr-info --check` between rxe0 and rxe1.

use std::process::Command;

use serde_json::{Value, json};
use ucr_testkit::Ranks;

use crate::guest::{INFO, packets_received};

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_check_tries_both_lanes_on_a_pair_of_ports() {
    let ranks = Ranks::new(2).job().env("UCR_TLS", "ib").env_of(0, "UCR_NET_DEVICES", "rxe0:1,lo");
    let before = packets_received();
    let group = ranks.env_of(1, "UCR_NET_DEVICES", "rxe1:1,lo").spawn(|_| {
        let mut command = Command::new(INFO);
        command.args(["--check", "--json", "--size", "128k", "--timeout", "60"]);
        command
    });
    let report: Value = serde_json::from_str(&group.finish()[0].stdout).unwrap();
    let rows = report["check"]["rows"].as_array().unwrap();
    let summary =
        |row: &Value| json!([row["lane"], row["devices"], row["status"], row["carriers"]]);
    let expected = [
        json!(["default", [null, null], "passed", ["rc"]]),
        json!(["rc", ["rxe0:1", "rxe1:1"], "passed", ["rc"]]),
        json!(["ud", ["rxe0:1", "rxe1:1"], "passed", ["ud"]]),
    ];
    assert_eq!(Vec::from_iter(rows.iter().map(summary)), expected);
    assert!(rows[1]["traffic"]["rc"]["zero_copy"].as_u64() > Some(0));
    assert!(packets_received() - before > 3 * 128);
}
