//! The warnings about what silently ruins speed.

use std::process::Command;

use ucr_testkit::Ranks;

use crate::command;

/// The ranks that warn of too few CPUs when each is pinned as given, once for each warning.
fn warners(pins: &[usize]) -> Vec<usize> {
    let pin = |ranks: Ranks, (rank, cpu)| ranks.confine(rank, &format!("one-cpu={cpu}"));
    let ranks = pins.iter().enumerate().fold(Ranks::new(pins.len()).job(), pin);
    let finished = ranks.spawn(|_| command("ucr-info -e")).finish();
    let counts = finished.iter().map(|rank| rank.stderr.matches("are confined to").count());
    counts.enumerate().flat_map(|(rank, count)| vec![rank; count]).collect()
}

#[test]
fn one_rank_warns_of_ranks_that_share_a_cpu() {
    assert_eq!(warners(&[0, 0, 0]), [0]);
    assert_eq!(warners(&[0]).len(), 0);
}

#[test]
#[ignore = "needs two CPUs"]
fn no_rank_warns_of_ranks_that_have_their_own_cpus() {
    assert_eq!(warners(&[0, 1]).len(), 0);
    assert_eq!(warners(&[0, 1, 1]).len(), 1);
}

#[test]
#[ignore = "needs root, to mount a made-up sysfs"]
fn one_rank_warns_of_a_device_on_another_numa_node_if_it_is_used() {
    let script = r#"mount -t tmpfs none /sys; cd /sys
        mkdir -p class/net/lo/device devices/system/node/node1
        echo 1 >class/net/lo/device/numa_node; echo "$1" >devices/system/node/node1/cpulist
        exec "$0" -e -n 4"#;
    for (tls, cpus, warnings) in [("tcp", "2000-2003", 1), ("tcp", "0-1023", 0), ("mm", "2000", 0)]
    {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-ec", script, env!("CARGO_BIN_EXE_ucr-info"), cpus]);
        let output = unshare.env("UCR_TLS", tls).env("UCR_NET_DEVICES", "lo").output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{stderr}");
        for words in ["lo is on NUMA node 1", "Run it on CPUs 2000-2003"] {
            assert_eq!(stderr.matches(words).count(), warnings, "{stderr}");
        }
    }
}
