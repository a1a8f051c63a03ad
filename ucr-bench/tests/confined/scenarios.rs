//! The binaries run and report under confinement. `tests/hostile` takes the library through each kind.

use ucr_testkit::{ALL_AT_ONCE, Process, Ranks};

use crate::{BENCH, assert_streams, assert_validated, checked, command};

const INFO: &str = env!("CARGO_BIN_EXE_ucr-info");
const MIB: u64 = 1 << 20;
const LOCAL: &[&str] = &["mm", "cma"];

#[test]
fn the_benchmark_runs_under_all_scenarios_at_once() {
    assert_streams(&Ranks::new(2).confine_all(ALL_AT_ONCE), MIB, LOCAL);
}

#[test]
fn sibling_user_namespaces_stay_on_shared_memory_and_ucr_info_says_why() {
    let ranks = Ranks::new(2).confine_all("userns");
    assert_streams(&ranks, 4 * MIB, &["mm"]);
    let text = ranks.job().spawn(|_| command(INFO, "-e")).finish().remove(0).stdout;
    assert!(text.contains("Refused: cma") && text.contains("user namespace"), "{text}");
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
