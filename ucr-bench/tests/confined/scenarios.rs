//! With default settings, every confinement keeps the payload on shared memory or cma.

use std::fs;

use ucr_testkit::{Process, Ranks, SCENARIOS};

use crate::{BENCH, assert_streams, assert_validated, checked, command, report_of};

const INFO: &str = env!("CARGO_BIN_EXE_ucr-info");
const MIB: u64 = 1 << 20;
const LOCAL: &[&str] = &["mm", "cma"];
/// These have tests of their own: they need root, or a directory to meet in.
const SPECIAL: [&str; 3] = ["other-uid", "netns", "no-net"];
const EVERYTHING: &str = "container,no-shm,no-proc,no-sys,uts,nodump,seccomp-kill,no-memfd,low-nofile,low-memlock,one-cpu";

fn ordinary_scenarios() -> impl Iterator<Item = &'static str> {
    SCENARIOS.iter().map(|scenario| scenario.0).filter(|name| !SPECIAL.contains(name))
}

fn assert_local(first: &str, second: &str) {
    assert_streams(&Ranks::new(2).confine(0, first).confine(1, second), MIB, LOCAL);
}

fn assert_local_on_either_side_and_both(scenario: &str) {
    for (first, second) in [(scenario, scenario), (scenario, "none"), ("none", scenario)] {
        assert_local(first, second);
    }
}

#[test]
fn each_scenario_on_both_sides() {
    ordinary_scenarios().for_each(|scenario| assert_local(scenario, scenario));
}

#[test]
fn each_scenario_on_the_sender_alone() {
    ordinary_scenarios().for_each(|scenario| assert_local(scenario, "none"));
}

#[test]
fn each_scenario_on_the_receiver_alone() {
    ordinary_scenarios().for_each(|scenario| assert_local("none", scenario));
}

#[test]
fn all_scenarios_at_once() {
    assert_local_on_either_side_and_both(EVERYTHING);
    assert_local_on_either_side_and_both("no-memfd,tiny-shm=64,low-nofile");
}

fn random_combinations(seeds: std::ops::Range<u64>, names: &[&str]) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let [first, second] = [(); 2].map(|()| {
            let count = random.usize(2..7);
            random.choose_multiple(names.iter().copied(), count).join(",")
        });
        assert_local(&first, &second);
    }
}

#[test]
fn different_combinations_on_each_side() {
    random_combinations(0..12, &ordinary_scenarios().collect::<Vec<_>>());
}

#[test]
#[ignore = "needs root"]
fn other_users_alone_and_in_combinations() {
    assert_local_on_either_side_and_both("other-uid");
    assert_local_on_either_side_and_both("other-uid,no-memfd");
    assert_local_on_either_side_and_both(&format!("other-uid,{EVERYTHING}"));
    random_combinations(
        100..140,
        &ordinary_scenarios().chain(["other-uid"; 4]).collect::<Vec<_>>(),
    );
}

#[test]
fn sibling_user_namespaces_stay_on_shared_memory_and_ucr_info_says_why() {
    let ranks = Ranks::new(2).confine_all("userns");
    assert_streams(&ranks, 4 * MIB, &["mm"]);
    let text = ranks.job().spawn(|_| command(INFO, "-e")).finish().remove(0).stdout;
    assert!(text.contains("Refused: cma") && text.contains("user namespace"), "{text}");
}

#[test]
#[ignore = "needs root and iproute2"]
fn network_namespaces_use_a_shared_directory_or_else_tcp() {
    for scenario in ["none", "container,other-uid,seccomp-kill,low-nofile"] {
        let ranks = Ranks::new(2).hosts(&[0, 1]).confine_all(scenario);
        assert_streams(&ranks, 4 * MIB, &["tcp"]);
        assert_streams(&ranks.socket_dir(), 4 * MIB, LOCAL);
    }
}

#[test]
#[ignore = "needs Yama at scope 1, 2 or 3, which .ci/hostile sets in a virtual machine"]
fn yama_keeps_the_payload_on_shared_memory() {
    assert_ne!(fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap().trim(), "0");
    for test in ["bw", "bibw"] {
        let report = report_of(&Ranks::new(2), BENCH, &checked(test, MIB));
        assert_validated(&report, MIB, &["mm"]);
        assert!(report["refusals"].as_array().unwrap().iter().any(|r| r["cause"] == "PtraceScope"));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs qemu-user"]
fn a_cpu_without_avx_runs_the_same_binary() {
    let emulated = |arguments: &str| {
        let mut emulator = command("qemu-x86_64", "-cpu qemu64");
        emulator.arg(BENCH).args(arguments.split(' '));
        emulator
    };
    for memory in ["heap", "ucr"] {
        let arguments = format!("{} --memory {memory}", checked("bibw", 4 * MIB));
        let finished = Ranks::new(2).job().spawn(|_| emulated(&arguments)).finish();
        assert_validated(&serde_json::from_str(&finished[0].stdout).unwrap(), 4 * MIB, LOCAL);
    }
}

#[test]
fn ranks_that_ucr_bench_starts_itself_work_in_a_bare_container() {
    let bench = command(BENCH, &checked("bibw", MIB));
    let finished = Process::spawn("userns,pidns,no-shm,no-sys,seccomp-kill,no-memfd", bench)
        .wait(ucr_testkit::DEADLINE);
    assert!(finished.status.success() && finished.stderr.is_empty(), "{finished}");
    assert_validated(&serde_json::from_str(&finished.stdout).unwrap(), MIB, &["mm"]);
}
