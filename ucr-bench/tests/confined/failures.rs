//! A benchmark whose peer is lost ends, and names the rank.

use ucr_testkit::{DEADLINE, Group, Process, Ranks, eventually};

use crate::{BENCH, command};

/// Starts a run that would last for days, and waits until its ranks are connected.
fn endless(ranks: Ranks, test: &str, size: &str) -> Group {
    let arguments = format!("{test} -c -W 4 --sizes {size} -i 1000000000");
    let group = ranks.job().spawn(|_| command(BENCH, &arguments));
    let root = &group.processes[0];
    eventually("the header is printed", || root.stdout().contains("# Size") || root.has_ended());
    group
}

#[track_caller]
fn assert_names(survivor: Process, lost: usize) {
    let finished = survivor.wait(DEADLINE);
    assert_eq!(finished.status.code(), Some(1), "{finished}");
    assert!(finished.stderr.contains(&format!("rank {lost}")), "{finished}");
}

#[test]
fn a_killed_rank_is_named_on_every_local_lane() {
    for (tls, scenario) in [("mm", "none"), ("sm", "none"), ("tcp", "none"), ("all", "container")] {
        for (test, size, victim) in
            [("bw", "1M", 0), ("bw", "1M", 1), ("bibw", "8", 1), ("latency", "8", 0)]
        {
            let mut group =
                endless(Ranks::new(2).env("UCR_TLS", tls).confine_all(scenario), test, size);
            group.processes[victim].signal(libc::SIGKILL);
            assert_names(group.processes.remove(1 - victim), victim);
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn both_ends_of_a_cut_link_name_the_other() {
    let mut group = endless(Ranks::new(2).hosts(&[0, 1]).env("UCR_PEER_TIMEOUT", "2s"), "bw", "1M");
    group.shell(0, "tc qdisc add dev eth0 root pfifo limit 0");
    group
        .processes
        .drain(..)
        .enumerate()
        .for_each(|(rank, process)| assert_names(process, 1 - rank));
}
