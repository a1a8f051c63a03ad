//! `ucr-info --check` between two hosts with several networks.

use serde_json::{Value, json};
use ucr_testkit::{DEADLINE, Ranks};

use crate::command;

/// Two hosts with a second network `eth1`, a bridge with one address on both, as Docker's has, and
/// an interface that nobody has configured.
fn two_networks() -> Ranks {
    let ranks = Ranks::new(2).hosts(&[0, 1]).job();
    let ranks =
        ranks.prepare(0, "ip link add name eth1 type veth peer name eth1 netns $OTHER_HOST");
    let ranks = (0..2).fold(ranks, |ranks, host| {
        let script = format!(
            "ip address add 198.51.100.{0}/24 dev eth1
             ip link set eth1 addrgenmode none up
             ip link add name docker0 type bridge
             ip address add 172.17.0.1/16 dev docker0
             ip link set docker0 addrgenmode none up
             ip link add name unused type bridge
             ip address add fe80::{0}/64 dev unused nodad
             ip link set unused up",
            host + 1
        );
        ranks.prepare(host, &script)
    });
    let await_carrier = "until ip link show eth1 | grep -q 'state UP'; do sleep 0.02; done";
    ranks.prepare(0, await_carrier).prepare(1, await_carrier)
}

/// The report, and each row's devices and status.
fn check(ranks: Ranks, code: i32) -> (Value, Vec<String>) {
    let arguments = "--check --json --size 128k --timeout 2";
    let mut group = ranks.spawn(|_| command(env!("CARGO_BIN_EXE_ucr-info"), arguments));
    let finished = group.processes.remove(0).wait(DEADLINE);
    assert_eq!(finished.status.code(), Some(code), "{finished}");
    let report = serde_json::from_str::<Value>(&finished.stdout).unwrap()["check"].take();
    println!("{report:#}");
    let summary = |row: &Value| {
        let words = [&row["devices"][0], &row["devices"][1], &row["status"]];
        Vec::from_iter(words.into_iter().filter_map(Value::as_str)).join(" ")
    };
    let rows = report["rows"].as_array().unwrap().iter().map(summary).collect();
    (report, rows)
}

#[test]
#[ignore = "needs root and iproute2"]
fn networks_that_do_not_reach_each_other_pass() {
    let (report, rows) = check(two_networks(), 0);
    let expected =
        ["passed", "eth0 eth0 passed", "eth1 eth1 passed", "eth0 eth1 apart", "eth1 eth0 apart"];
    assert_eq!(rows, expected);
    assert_eq!([&report["hosts"], &report["groups"][0]["ranks"]], [&json!(2), &json!([0, 1])]);
    assert_eq!(report["rows"][2]["routes"][0]["device"], "eth1");
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_dead_network_fails_the_check_and_the_other_is_measured() {
    let ranks = two_networks().prepare(0, "tc qdisc add dev eth1 root pfifo limit 0");
    let (report, rows) = check(ranks, 1);
    assert_eq!(rows[..2], ["passed", "eth0 eth0 passed"]);
    assert_eq!(rows[4], "eth1 eth1 unreachable");
    let cause = report["rows"][4]["cause"].as_str().unwrap();
    assert!(cause.contains("198.51.100.") && !cause.contains("UCR_TLS"));
    assert!(report["rows"][4]["remedy"].is_string());
    let [problem] = &report["problems"].as_array().unwrap()[..] else { panic!("not one problem") };
    assert!(problem.as_str().unwrap().starts_with("eth1 reaches nobody by tcp"));
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_network_that_drops_large_packets_connects_and_fails() {
    let ranks =
        two_networks().prepare(0, "tc qdisc add dev eth1 root tbf rate 1gbit burst 1000 limit 1m");
    let (report, rows) = check(ranks, 1);
    let at = rows.iter().position(|row| row == "eth1 eth1 failed").unwrap();
    assert!(report["rows"][at]["cause"].as_str().unwrap().contains("a message of "));
    assert!(report["rows"][at]["remedy"].as_str().unwrap().contains("MTU"));
    assert!(report["problems"][0].as_str().unwrap().starts_with("tcp through eth1 failed"));
}
