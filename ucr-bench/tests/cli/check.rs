//! `ucr-info --check` on one host.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use ucr_testkit::{Process, Ranks, eventually};

use crate::{column, command, expect, parse, run};

const CHECK: &str = "ucr-info --check --size 128k";

/// Runs a job in which rank 0 ends with `code` and the others print nothing, and gives its output.
fn output_of(
    ranks: Ranks,
    code: i32,
    arguments: impl Fn(usize) -> String,
) -> ucr_testkit::Finished {
    let mut group = ranks.job().spawn(|rank| command(&format!("{CHECK} {}", arguments(rank))));
    let first = expect(code, group.processes.remove(0));
    group.processes.drain(..).for_each(|other| assert_eq!(expect(0, other).stdout, ""));
    first
}

#[test]
fn alone_it_measures_every_local_lane_between_two_processes() {
    let report = &parse(&run(0, &format!("{CHECK} --json")))["check"];
    let rows = &report["rows"];
    assert_eq!(column(rows, "lane"), ["default", "mm", "cma", "tcp"], "{report}");
    assert_eq!(column(rows, "status"), ["passed"; 4], "{report}");
    assert_eq!(
        column(rows, "carriers")[1..],
        [json!(["mm"]), json!(["cma", "mm"]), json!(["tcp"])]
    );
    assert_eq!(rows[3]["devices"], json!(["lo", "lo"]));
    for figure in ["latency_us", "p99_us", "bandwidth_mb_s"] {
        assert!(column(rows, figure).iter().all(|it| it.as_f64() > Some(0.0)), "{report}");
    }
    assert_eq!(column(&report["groups"], "ranks"), [json!([0, 1])]);
    assert_eq!([&report["problems"], &report["passed"]], [&json!([]), &json!(true)]);
}

#[test]
fn the_report_has_the_settings_and_a_refusals_remedy_but_no_token() {
    let ranks = Ranks::new(3).confine_all("userns").env("UCR_TOKEN", "sesame");
    let ranks = ranks.env("UCR_TLS", "sm").env_of(1, "UCR_ADAPTIVE", "n");
    let text = output_of(ranks, 0, |_| String::new()).stdout;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    for part in [
        env!("CARGO_PKG_VERSION"),
        kernel.trim(),
        "Launcher: manual",
        "Ranks 0, 2 on ",
        "Ranks 1 on ",
        "UCR_ADAPTIVE=n",
        "unusable: UCR_TLS leaves it out",
        "the peer is in another user namespace",
        "remedy: Start both ranks in one container",
        "Note: large messages are copied twice",
        "Result: passed",
    ] {
        assert!(text.contains(part), "{part} is missing from {text}");
    }
    assert!(!text.contains("sesame") && !text.contains("UCR_TOKEN"), "{text}");
}

#[test]
fn wrong_data_is_found_on_every_lane() {
    let first = output_of(Ranks::new(2), 3, |rank| format!("--json --seed {rank}"));
    let report = &parse(&first)["check"];
    assert_eq!(column(&report["rows"], "status"), ["corrupt"; 4], "{report}");
    assert!(report["rows"][0]["cause"].as_str().unwrap().contains("byte 0 of 1 is wrong"));
    assert_eq!(column(&report["rows"], "latency_us"), [const { Value::Null }; 4]);
}

#[test]
fn ranks_that_share_no_lane_fail_the_check() {
    let ranks = Ranks::new(2).env_of(0, "UCR_TLS", "mm").env_of(1, "UCR_TLS", "tcp");
    let report = &parse(&output_of(ranks, 1, |_| "--json".into()))["check"];
    assert_eq!(column(&report["rows"], "status"), ["unreachable"], "{report}");
    assert!(report["problems"][0].as_str().unwrap().contains("does not connect"), "{report}");
}

/// Sends `signal` to rank 1 during a trial.
fn goes_on_without_a_rank(signal: Signal, timeout: &str) {
    let line = format!("ucr-info --check --json --size 16M --timeout {timeout}");
    let launcher = Process::spawn("none", command(&line));
    let names = |pid: &str| {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        String::from_iter(tasks.flat_map(|task| fs::read_to_string(task.path().join("comm"))))
    };
    let mut victim = None;
    eventually("rank 1 is in a trial", || {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.pid()));
        let in_trial =
            |pid: &&str| ["ucr-info:1\n", "trial\n"].iter().all(|it| names(pid).contains(it));
        victim = children.unwrap().split_whitespace().find(in_trial).and_then(|it| it.parse().ok());
        victim.is_some() || launcher.has_ended()
    });
    kill_process(Pid::from_raw(victim.unwrap()).unwrap(), signal).unwrap();
    let report = &parse(&expect(1, launcher))["check"];
    assert_eq!(column(&report["rows"], "lane"), ["default", "mm", "cma", "tcp"], "{report}");
    assert_eq!(report["rows"][3]["status"], "lost", "{report}");
    assert!(report["problems"][0].as_str().unwrap().starts_with("rank 1 on "), "{report}");
}

#[test]
fn a_killed_rank_costs_its_rows_and_not_the_report() {
    goes_on_without_a_rank(Signal::KILL, "1000");
}

#[test]
fn so_does_a_stopped_rank() {
    goes_on_without_a_rank(Signal::STOP, "1");
}

#[test]
fn bad_arguments_are_refused() {
    for arguments in [
        "--check --size 1k",
        "--check --timeout 0",
        "--check -n 1",
        "--check -e",
        "--check -d",
        "--seed 1",
    ] {
        assert_eq!(run(2, &format!("ucr-info {arguments}")).stdout, "");
    }
}
