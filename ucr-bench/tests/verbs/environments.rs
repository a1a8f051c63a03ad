//! Hosts on which verbs are broken in one way each: the job completes, and the cause is named.

use serde_json::Value;

use crate::guest::*;

const BW: &str = "bw -c --sizes 8,9000,300000 -W 2 -i 2 -x 0 --format json";
const LIBRARY: &str = "$(realpath /usr/lib/*-linux-gnu/libibverbs.so.1)";

/// Runs a program after `setup`, which has its own mounts, and without capabilities.
fn after(setup: &str, devices: &str, program: &str) -> String {
    let confined = "setpriv --inh-caps=-all --bounding-set=-all";
    let settings = format!("UCR_TLS=^sm UCR_NET_DEVICES={devices},lo");
    shell(&format!("unshare -m sh -ec '{setup}; {settings} {confined} {program}'"))
}

fn has_refusal(refusals: &[&Value], cause: &str, words: &str) -> bool {
    refusals.iter().any(|refusal| {
        let says = |member: &str, words| refusal[member].as_str().unwrap().contains(words);
        refusal["lane"] == "rc"
            && refusal["cause"] == cause
            && says("reason", words)
            && says("remedy", " ")
    })
}

fn falls_back(setup: &str, devices: &str, cause: &str, words: &str) {
    let info = after(setup, devices, &format!("{INFO} -d --json"));
    let listed: Value = serde_json::from_str(&info).unwrap();
    let refusals: Vec<_> =
        listed["devices"].as_array().unwrap().iter().map(|d| &d["refusal"]).collect();
    assert!(has_refusal(&refusals, cause, words), "{info}");

    let report = validated(&after(setup, devices, &format!("{BENCH} {BW}")));
    assert_eq!(report["lanes"]["message"], "tcp");
    let refusals: Vec<_> = report["refusals"].as_array().unwrap().iter().collect();
    assert!(has_refusal(&refusals, cause, words), "{report}");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_masked_library_is_named() {
    falls_back(&format!("mount --bind /dev/null {LIBRARY}"), "rxe0:1", "NoLibrary", "libibverbs");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_masked_provider_is_named() {
    falls_back("mount -t tmpfs none /etc/libibverbs.d", "rxe0:1", "NoProvider", "no provider");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_hidden_node_is_named() {
    let hide = "mount -t tmpfs none /dev/infiniband";
    falls_back(hide, "rxe0:1", "NoDeviceNode", "/dev/infiniband/uverbs0");
}

const FORBID_RXE0: &str = "cp -a /dev/infiniband/uverbs0 /tmp/node$$; chmod 0 /tmp/node$$; \
    mount --bind /tmp/node$$ /dev/infiniband/uverbs0";

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_forbidden_node_is_named_and_the_other_device_is_used() {
    falls_back(FORBID_RXE0, "rxe0:1", "PermissionDenied", "/dev/infiniband/uverbs0");
    let report = validated(&after(FORBID_RXE0, "rxe0:1,rxe1:1", &format!("{BENCH} {BW}")));
    assert_eq!(report["lanes"]["message"], "rc");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_port_that_is_down_is_named() {
    let _down = Change::link_down();
    falls_back("true", "rxe1:1", "PortDown", "down");
}

#[test]
#[ignore = "needs soft-iWARP: run .ci/verbs"]
fn iwarp_is_named_as_unsupported() {
    falls_back("true", "siw0:1", "Unsupported", "iWARP");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn too_little_locked_memory_for_any_queue_is_named() {
    falls_back("ulimit -l 4", "rxe0:1", "MemlockLimit", "4 KiB");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn with_64_kib_of_locked_memory_both_lanes_work_by_copying() {
    for lane in ["rc", "ud"] {
        let program = format!("env UCR_TLS={lane} {BENCH} {BW}");
        let report = validated(&after("ulimit -l 64", "rxe0:1", &program));
        assert_eq!(report["lanes"]["message"], lane);
        assert_eq!(traffic(&report, lane, "zero_copy"), 0);
        let refusals: Vec<_> = report["refusals"].as_array().unwrap().iter().collect();
        assert!(lane == "ud" || has_refusal(&refusals, "MemlockLimit", "64 KiB"), "{report}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn fork_init_is_called_only_when_asked() {
    // A uprobe counts the calls in every process.
    let _probe = Change::new(
        &format!(
            "mount -t tracefs none /sys/kernel/tracing; cd /sys/kernel/tracing
            offset=$(nm -D {LIBRARY} | awk '/ T ibv_fork_init/ {{ print $1 }}')
            echo p:fork_init {LIBRARY}:0x$offset >uprobe_events
            echo 1 >events/uprobes/enable"
        ),
        "echo 0 >/sys/kernel/tracing/events/uprobes/enable",
    );
    let calls = || shell("awk '{ print $3 }' /sys/kernel/tracing/uprobe_profile");
    after("true", "rxe0:1", &format!("{INFO} -d -s"));
    assert_eq!(
        validated(&after("true", "rxe0:1", &format!("{BENCH} {BW}")))["lanes"]["message"],
        "rc"
    );
    assert_eq!(calls().trim(), "0");
    after("true", "rxe0:1", &format!("env UCR_IB_FORK_INIT=y {INFO} -s"));
    assert_eq!(calls().trim(), "1");
}
