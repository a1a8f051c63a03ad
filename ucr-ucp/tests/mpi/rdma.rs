//! Jobs on Soft-RoCE. The programs are compiled outside `tools/rdma-vm`, where that is fast.

use std::path::Path;
use std::process::Command;

use crate::job::{MIB, assert_carried, assert_passed, checks, excuse};
use crate::rig::{HIDE_UCX, finish};

const CASES: &str = "allreduce put_and_get";

/// Every process would load every provider, which is slow under emulation.
const KEEP_ONE_PROVIDER: &str = "
    mkdir /run/providers
    cp /etc/libibverbs.d/rxe.driver /run/providers
    mount --bind /run/providers /etc/libibverbs.d
";

fn runs_on(mpi: &str, lane: &str) {
    let program = checks(mpi);
    let path = program.directory.join("program");
    let rank = |device| format!(r#"-n 1 env UCR_NET_DEVICES={device}:1,lo "$1" {CASES}"#);
    let job = format!("ucr-run --traffic mpiexec {} : {}", rank("rxe0"), rank("rxe1"));
    let powerless = "setpriv --bounding-set -all --no-new-privs";
    let script = format!("{KEEP_ONE_PROVIDER}{HIDE_UCX}UCR_TLS={lane},self {powerless} {job}");

    let mut vm = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/rdma-vm"));
    // The guest's /tmp is empty but for the current directory, so that must hold the whole build.
    vm.current_dir(Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    vm.args(["--devices", "2", "--", "env", "-i"]);
    vm.args(program.variables().map(|(name, value)| format!("{name}={value}")));
    let mut run = finish(vm.args(["sh", "-ec", &script]).args([&program.prefix, &path]));
    excuse(&mut run, "rdma-vm: fetching");
    assert_passed(&run, CASES);
    assert_carried(&run, 2, &[lane], 4 * MIB);
}

tests! {
    "needs tools/rdma-vm and tools/install-peers; .ci/verbs runs it",
    open_mpi_runs_on_rc: runs_on("ompi", "rc");
    mpich_runs_on_ud: runs_on("mpich", "ud");
}

mod long {
    tests! {
        "needs tools/rdma-vm and tools/install-peers; .ci/verbs --long runs it",
        open_mpi_runs_on_ud: super::runs_on("ompi", "ud");
        mpich_runs_on_rc: super::runs_on("mpich", "rc");
    }
}
