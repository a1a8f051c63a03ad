//! Links and peers that go away in the middle of a run.

use std::time::Duration;

use ucr_testkit::{Group, eventually};

use crate::guest::*;

fn in_full_flow(lanes: &str, arguments: &str) -> Group {
    let (before, group) = (packets_received(), start_bench(lanes, arguments));
    eventually("payload to flow", || packets_received() > before + 1000);
    group
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_link_taken_down_in_the_middle_of_bw_loses_no_byte() {
    for (lane, size) in [("rc", "5000"), ("rc", "300000"), ("ud", "300000")] {
        let iterations = 5_000_000 / size.parse::<u32>().unwrap();
        let arguments = format!("bw -c --sizes {size} -W 4 -x 0 -i {iterations}");
        let group = in_full_flow(&format!("{lane},tcp"), &arguments);
        let _down = Change::link_down();
        let (report, first) = finish_bench(group);
        assert!(traffic(&report, lane, "sent") > 0 && traffic(&report, "tcp", "sent") > 0);
        assert!(traffic(&report, lane, "fallbacks") > 0);
        assert_eq!(report["lanes"]["message"], "tcp");
        assert!(first.stderr.contains("going on over tcp"), "{first}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_killed_peer_is_an_error() {
    for lane in ["rc", "ud"] {
        let mut group = in_full_flow(lane, "bibw -c --sizes 300000 -W 4 -i 1000000");
        group.processes[1].signal(libc::SIGKILL);
        let survivor = group.processes.swap_remove(0).wait(Duration::from_secs(20));
        assert_eq!(survivor.status.code(), Some(1), "{survivor}");
        assert!(survivor.stderr.contains("rank 1"), "{survivor}");
    }
}
