//! Company, the quiet peer, and the shared memory of a job.

use serde_json::{Value, json};

use crate::{column, parse, run};

const ALL: &str = "--local-peers 3 --tcp-peers 2 --posted 50 --held 40 --handlers 5";

fn report(arguments: &str) -> Value {
    parse(&run(0, &format!("ucr-bench {arguments} --format json")))
}

#[test]
fn tests_of_messages_stay_right_in_company() {
    for test in [
        "latency -c --any-source",
        "latency -c -z",
        "am_latency -c",
        "bw --any-source",
        "bw -c --any-source",
        "bibw -c --any-source",
        "mbw_mr -c -n 4 --any-source",
    ] {
        let report = report(&format!("{test} {ALL} --sizes 8,300000 -i 5 -x 1 -W 4 --stretch 2"));
        // One exchange to connect, and at each size one before the warm-up and three stretches.
        let ranks = report["ranks"].as_u64().unwrap();
        let received = json!({"mm": ranks * 3 * 8 * (1 + 2 * 4), "tcp": ranks * 2 * 8});
        let company = json!({
            "local_peers": 3, "tcp_peers": 2, "posted": 50, "held": 40, "handlers": 5,
            "any_source": test.contains("--any-source"), "stretch": 2, "received": received,
        });
        assert_eq!(report["company"], company, "{test}");
        let verdict = if test.contains("-c") { json!(true) } else { Value::Null };
        assert_eq!(column(&report["results"], "validated"), [verdict.clone(), verdict], "{test}");
    }
}

#[test]
fn stretches_add_up_to_the_iterations_and_held_messages_really_arrive() {
    let received = |options: &str| {
        let report = report(&format!("latency --sizes 4096 -i 5 -x 0 {options}"));
        report["traffic"]["mm"]["received"].as_u64().unwrap()
    };
    // The few bytes that keep the ranks in step are fewer than one message's.
    assert_eq!(received("--stretch 2") / 4096, 5);
    assert_eq!(received("--held 1024") / 4096, 5 + 2);
}

#[test]
fn local_peers_exchange_at_least_every_thousand_round_trips() {
    let report = report("latency --sizes 8 -i 2001 -x 0 --local-peers 1");
    assert_eq!(report["company"]["received"]["mm"], 2 * 8 * (1 + 3));
}

#[test]
fn the_table_names_the_company_only_if_there_is_any() {
    let table = |options| run(0, &format!("ucr-bench bw --sizes 8 -i 1 {options}")).stdout;
    let named = "\n# Company: --local-peers 1 --held 2 --any-source --stretch 100\n";
    assert!(table("--any-source --held 2 --local-peers 1").contains(named));
    assert!(!table("--held 0").contains("Company"));
}

#[test]
fn a_peer_that_cannot_have_its_lane_is_a_failure() {
    for (line, named) in [
        ("UCR_TLS=tcp ucr-bench latency --local-peers 1", "cannot add a peer on mm"),
        ("UCR_TLS=sm ucr-bench bw --tcp-peers 1", "cannot add a peer on tcp"),
        ("UCR_TLS=tcp ucr-bench quiet_latency", "cannot add a peer on mm"),
        ("UCR_TLS=sm ucr-bench quiet_latency --quiet-lane tcp", "cannot add a peer on tcp"),
        ("UCR_TLS=tcp ucr-bench shared_memory", "a peer must be on mm, but is on tcp"),
    ] {
        let finished = run(1, line);
        assert!(finished.stderr.contains(named), "{finished}");
        assert!(finished.stdout.lines().all(|line| line.starts_with('#')), "{finished}");
    }
}

#[test]
fn a_quiet_peer_is_timed_on_either_lane() {
    for (lane, window, company) in [("mm", 1, ""), ("mm", 64, ALL), ("tcp", 1, ALL), ("tcp", 3, "")]
    {
        let quiet = format!("--quiet-lane {lane} --quiet-peers 2 --quiet-time 0.002 -W {window}");
        let report = report(&format!("quiet_latency -i 5 -x 1 -f {quiet} {company}"));
        let conditions = json!({"lane": lane, "peers": 2, "seconds": 0.002, "window": window});
        assert_eq!(report["quiet"], conditions);
        // Both ranks exchange to connect, and the receiver does before each sample.
        let exchanged = if company.is_empty() { 0 } else { 3 * 8 * (2 + 6) };
        assert_eq!(report["company"]["received"]["mm"], exchanged);
        let row = &report["results"][0];
        assert_eq!(row["iterations"], 5);
        let [median, tail] = ["p50_us", "p99_us"].map(|key| row[key].as_f64().unwrap());
        assert!(0.0 < median && median <= tail, "{row}");
    }
}

#[test]
fn shared_memory_grows_with_the_ranks() {
    // Other tests change the host's total meanwhile, so only the ranks' own count is judged.
    let mapped = |ranks: usize| {
        let row = report(&format!("shared_memory -c -n {ranks}"))["results"][0].take();
        assert!(row["size"] == 1024 && row["validated"] == true, "{row}");
        assert!(row["host_mib"].is_f64(), "{row}");
        row["mapped_mib"].as_f64().unwrap()
    };
    let (pair, six) = (mapped(2), mapped(6));
    assert!(0.0 < pair && 2.0 * pair < six, "{pair} MiB and {six} MiB");
}
