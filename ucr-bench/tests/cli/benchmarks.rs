//! The tests, their flags and their output.

mod comparing;
mod records;

use serde_json::Value;
use ucr_testkit::{Ranks, SCENARIOS};

use crate::{column, command, expect, parse, run, run_in};

const PAIRED: [&str; 10] = [
    "latency",
    "bw",
    "bibw",
    "mbw_mr",
    "put_latency",
    "put_bw",
    "get_latency",
    "get_bw",
    "fop_latency",
    "am_latency",
];
const COLLECTIVE: [&str; 18] = [
    "barrier",
    "bcast",
    "reduce",
    "allreduce",
    "reduce_scatter",
    "scan",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "alltoall",
    "alltoallv",
    "ibarrier",
    "ibcast",
    "iallreduce",
    "ialltoall",
];
const BRIEF: &str = "--sizes 0,4,1028,300004 -i 3 -x 1 -W 4 --format json";

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn every_test_gives_figures_in_every_mode() {
    let modes = ["", "-b multiple --touch -z -f", "-c", "-c --memory ucr -w create"];
    for (test, mode) in PAIRED.iter().chain(&COLLECTIVE).flat_map(|t| modes.map(|m| (t, m))) {
        let ranks = if COLLECTIVE.contains(test) { "-n 3" } else { "" };
        let finished = run(0, &format!("ucr-bench {test} {BRIEF} {mode} {ranks}"));
        let report = parse(&finished);
        assert_eq!(report["test"], *test);
        let sizes = match *test {
            "barrier" | "ibarrier" => &[0][..],
            "fop_latency" => &[8],
            _ => &[0, 4, 1028, 300_004],
        };
        assert_eq!(column(&report["results"], "size"), sizes);
        for row in report["results"].as_array().unwrap() {
            let figure = match test {
                _ if test.contains("bw") => "messages_per_s",
                _ if test.starts_with('i') => "overall_us",
                _ => "latency_us",
            };
            assert!(row[figure].as_f64().unwrap() > 0.0, "{finished}");
            assert_eq!(row["validated"] == true, mode.starts_with("-c"), "{finished}");
        }
    }
}

#[test]
fn the_check_of_every_test_fails_on_wrong_data() {
    for test in PAIRED.iter().chain(&COLLECTIVE).chain(&["shared_memory"]) {
        let iterations = if *test == "shared_memory" { "" } else { "-i 3" };
        let line = |seed| format!("ucr-bench {test} -c --seed {seed} -m 4:64 {iterations} -W 4");
        let mut group = Ranks::new(2).job().spawn(|rank| command(&line(rank)));
        let ranks: Vec<_> = group.processes.drain(..).map(|rank| expect(3, rank)).collect();
        let rows: Vec<_> = ranks[0].stdout.lines().filter(|line| !line.starts_with('#')).collect();
        assert!(rows.len() == 1 && rows[0].ends_with(" Fail"), "{}", ranks[0]);
        assert!(ranks[0].stderr.contains("wrong data at rank"), "{}", ranks[0]);
        assert_eq!(ranks[1].stdout, "");
    }
}

#[test]
fn the_table_has_the_columns_of_osu() {
    let table = run(0, "ucr-bench latency -m 2:5 -i 5 -c").stdout;
    let lines: Vec<_> = table.lines().skip_while(|line| !line.starts_with("# Lanes")).collect();
    assert!(lines[0].starts_with("# Lanes: message mm; bulk "), "{table}");
    assert_eq!(lines[1], "# Size         Avg Latency(us)          Validation");
    assert_eq!(lines.len(), 4, "{table}");
    for (line, size) in lines[2..].iter().zip(["2         ", "4         "]) {
        let (latency, verdict) = line.strip_prefix(size).unwrap().split_at(20);
        assert_eq!(latency, format!("{:20.3}", latency.trim().parse::<f64>().unwrap()));
        assert_eq!(verdict, format!("{:>20}", "Pass"));
    }
    let table = run(0, "ucr-bench mbw_mr -n 4 -m 1 -i 2").stdout;
    assert!(table.contains("# Size        Bandwidth (MB/s)          Messages/s\n1 "), "{table}");
}

#[test]
fn csv_and_json_name_the_same_figures() {
    let line = "ucr-bench allreduce -m 16 -i 7 -f -z -c --format";
    let (csv, json) = (run(0, &format!("{line} CSV")).stdout, run(0, &format!("{line} json")));
    assert!(csv.contains(r#","ucr-bench allreduce "#), "{csv}");
    // The command is the one cell that is quoted, for the commas of its percentiles.
    let csv = csv.replace("50,90,99", "");
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["size", "4", "8", "16"]);
    assert!(rows.iter().all(|row| row.len() == 14), "{csv}");
    let row = &parse(&json)["results"][0];
    assert_eq!(keys(row), rows[0][..9]);
    assert_eq!(rows[0][9..], ["test", "ranks", "version", "command", "settings"]);
    assert_eq!(row["iterations"], 7);
    for ordered in
        [["min_latency_us", "latency_us", "max_latency_us"], ["p50_us", "p90_us", "p99_us"]]
    {
        assert!(ordered.map(|key| row[key].as_f64().unwrap()).is_sorted(), "{row}");
    }
}

#[test]
fn json_keeps_the_members_that_stored_results_have() {
    let report = parse(&run(0, "ucr-bench bw --sizes 8 -i 2 -f -z -c --format json"));
    let members = ["test", "launcher", "ranks", "lanes", "results", "traffic", "refusals"];
    assert_eq!(keys(&report)[..7], members);
    let figures =
        "size bandwidth_mb_s messages_per_s iterations p50_mb_s p90_mb_s p99_mb_s validated";
    assert_eq!(keys(&report["results"][0]).join(" "), figures);
}

#[test]
fn a_higher_percentile_of_a_bandwidth_is_a_higher_bandwidth() {
    for test in ["bw", "bibw", "mbw_mr", "put_bw", "get_bw"] {
        let report = parse(&run(0, &format!("ucr-bench {test} --sizes 8 -z1,100 --format json")));
        let figure = |key: &str| report["results"][0][key].as_f64().unwrap();
        assert!(["p1_mb_s", "bandwidth_mb_s", "p100_mb_s"].map(figure).is_sorted(), "{report}");
    }
}

#[test]
fn the_table_says_that_puts_and_gets_default_to_multiple_buffers() {
    for (arguments, buffers) in
        [("put_bw", "multiple"), ("get_bw", "multiple"), ("put_bw -b single", "single")]
    {
        let table = run(0, &format!("ucr-bench {arguments} --sizes 8 -i 1")).stdout;
        assert!(table.contains(&format!("; buffers: {buffers}\n")), "{table}");
    }
}

#[test]
fn the_pairs_of_mbw_mr_meet_before_each_window() {
    // The messages are empty, so only barriers add to what rank 0 sends.
    let sent = |test, windows| {
        let line = format!("UCR_TLS=tcp ucr-bench {test} --sizes 0 -i {windows} --format json");
        parse(&run(0, &line))["traffic"]["tcp"]["sent"].as_u64().unwrap()
    };
    assert!(sent("mbw_mr", 101) >= sent("mbw_mr", 1) + 100);
    assert!(sent("bw", 101) < sent("bw", 1) + 100);
}

#[test]
fn a_nonblocking_collective_has_the_columns_of_osu() {
    let table = run(0, "ucr-bench ibcast --sizes 8 -i 2 -c -z99").stdout;
    let headings = [
        "Overall(us)",
        "Compute(us)",
        "Pure Comm.(us)",
        "Overlap(%)",
        "Validation",
        "P99 Tail Lat(us)",
    ];
    let line = String::from_iter(headings.map(|heading| format!("{heading:>20}")));
    assert!(table.contains(&format!("# Size    {line}\n8 ")), "{table}");
}

#[test]
fn the_phases_of_a_nonblocking_collective_add_up_to_its_overall_time() {
    for calls in [0, 3] {
        let line = format!("ucr-bench iallreduce --sizes 64k -t 0.01 -f --num-test-calls {calls}");
        let report = parse(&run(0, &format!("{line} --format json")));
        let figure = |key: &str| report["results"][0][key].as_f64().unwrap();
        let phases: f64 = ["init_us", "compute_us", "test_us", "wait_us"].map(figure).iter().sum();
        assert!((phases / figure("overall_us") - 1.0).abs() < 1e-6, "{report}");
        assert!(figure("compute_us") >= figure("pure_comm_us") * 0.999, "{report}");
        assert_eq!(figure("test_us") > 0.0, calls > 0, "{report}");
    }
}

#[test]
fn each_of_several_tests_reports_only_its_own_traffic() {
    let line = "UCR_TLS=tcp ucr-bench scatter,gather bcast --sizes 1M -i 1 -x 1 --format json";
    let megabytes = |line: &str| {
        let report: Value = serde_json::from_str(line).unwrap();
        ["sent", "received"].map(|way| report["traffic"]["tcp"][way].as_u64().unwrap() >> 20)
    };
    assert_eq!(
        Vec::from_iter(run(0, line).stdout.lines().map(megabytes)),
        [[2, 0], [0, 2], [2, 0]]
    );
}

#[test]
fn traffic_shows_which_lane_carried_the_payload() {
    let payload = 5 * 4 * (1 << 20);
    for (lanes, carrier, idle) in [("tcp", "tcp", "mm"), ("^cma", "mm", "tcp")] {
        let line = format!("UCR_TLS={lanes} ucr-bench bw -m 1M:1MB -i 3 -x 2 -W 4 --format json");
        let report = parse(&run(0, &line));
        assert_eq!(report["lanes"], serde_json::json!({"message": carrier, "bulk": [carrier]}));
        let sent = report["traffic"][carrier]["sent"].as_u64().unwrap();
        assert!((payload..payload + 4096).contains(&sent), "{report}");
        assert_eq!([&report["traffic"][idle]["sent"], &report["traffic"]["cma"]["sent"]], [0, 0]);
        assert!(column(&report["refusals"], "cause").contains(&"Disabled".into()), "{report}");
    }
}

#[test]
fn a_time_budget_chooses_the_iterations() {
    let report = parse(&run(0, "ucr-bench latency --sizes 8 -t 0.01 -f --format json"));
    let iterations = report["results"][0]["iterations"].as_u64().unwrap();
    assert!(iterations > 0 && iterations != 10_000, "{report}");
}

#[test]
fn a_collective_runs_on_one_rank() {
    let report = parse(&run(0, &format!("ucr-bench alltoall -n 1 -c {BRIEF}")));
    assert_eq!(report["lanes"]["message"], "self");
    assert_eq!(column(&report["results"], "validated"), [true; 4]);
}

fn works_in(scenario: &str) {
    let report = parse(&run_in(scenario, 0, &format!("ucr-bench bibw -c {BRIEF}")));
    assert_eq!(report["lanes"]["message"], "mm", "{report}");
    assert_eq!(column(&report["results"], "validated"), [true; 4]);
    let sections = parse(&run_in(scenario, 0, "ucr-info -vscde --json"));
    assert_eq!(keys(&sections), ["version", "system", "settings", "devices", "endpoints"]);
}

#[test]
fn the_local_launcher_works_in_every_confinement() {
    let scenarios = SCENARIOS.iter().map(|scenario| scenario.0);
    scenarios.filter(|name| !["other-uid", "no-net"].contains(name)).for_each(works_in);
}

#[test]
#[ignore = "needs root"]
fn the_local_launcher_works_as_another_user() {
    works_in("other-uid");
}
