//! Checked benchmarks between rxe0 and rxe1, with the devices' word for where the bytes went.

use crate::guest::*;

/// Sizes around each limit: inline data, a datagram, an rc packet, and the eager size.
const SIZES: &str = "--sizes 0,1,200,1000,9000,70000,300001";

fn checked(lane: &str, test: &str, options: &str) -> serde_json::Value {
    let before = (packets_received(), socket_bytes());
    let (report, _) = finish_bench(start_bench(lane, &format!("{test} -c -x 1 {options}")));
    assert_eq!(report["lanes"]["message"], lane);
    let moved = traffic(&report, lane, if test.starts_with("get") { "received" } else { "sent" });
    let (packets, on_socket) = (packets_received() - before.0, socket_bytes() - before.1);
    println!("{test} on {lane}: {moved} bytes, {packets} packets, {on_socket} bytes on sockets");
    assert!(moved > 500_000 && on_socket < 100_000);
    assert!(test.starts_with("get") || packets * 1024 >= moved);
    assert_eq!(traffic(&report, "tcp", "sent") + traffic(&report, "tcp", "received"), 0);
    report
}

fn point_to_point(lane: &str) {
    for test in ["latency", "bw", "bibw"] {
        let report = checked(lane, test, &format!("{SIZES} -i 2 -W 3"));
        assert_eq!(traffic(&report, lane, "zero_copy") > 0, lane == "rc");
    }
}

fn with_loss() -> Change {
    Change::new(
        "for n in 0 1; do tc qdisc add dev veth$n root netem loss 5%; done",
        "for n in 0 1; do tc qdisc delete dev veth$n root; done",
    )
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_carries_every_byte() {
    point_to_point("rc");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn ud_carries_every_byte() {
    point_to_point("ud");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_carries_every_byte_under_loss() {
    let _loss = with_loss();
    point_to_point("rc");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn ud_carries_every_byte_under_loss() {
    let _loss = with_loss();
    point_to_point("ud");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn variants_take_turns_on_ud_under_loss() {
    let _loss = with_loss();
    let arguments = "latency -m 8:8 -i 1 -x 0 --vary ADAPTIVE=y,n --rounds 30";
    let first = start_bench("ud", arguments).finish().swap_remove(0);
    let report: serde_json::Value = serde_json::from_str(&first.stdout).unwrap();
    for variant in [&report["variants"][0], &report["variants"][1]] {
        assert_eq!(variant["lanes"]["message"], "ud", "{first}");
        assert_eq!(variant["results"][0]["rounds"].as_array().map(Vec::len), Some(30));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn put_and_get_are_rdma_on_rc() {
    for (test, window) in [("put_bw", "allocate"), ("get_bw", "create")] {
        let report = checked("rc", test, &format!("--sizes 1,9000,300001 -i 2 -W 3 -w {window}"));
        assert!(traffic(&report, "rc", "zero_copy") > 2_000_000);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn lanes_rank_as_mm_rc_ud_tcp() {
    for (lanes, best) in [("all", "mm"), ("^sm", "rc"), ("ud,tcp", "ud")] {
        let (report, _) = finish_bench(start_bench(lanes, "latency -c -m 8:8 -i 2 -x 0"));
        assert_eq!(report["lanes"]["message"], best);
    }
}
