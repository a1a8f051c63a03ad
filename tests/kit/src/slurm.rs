//! Runs shell scripts on the first node of a real, throwaway Slurm cluster.

use std::process::Command;

/// Ranks run without capabilities, because root's would hide refusals.
const PRELUDE: &str = r#"
set -eu
export peers=${UCR_PEERS:-~/.cache/ucr}
export mpirun=$peers/ompi/bin/mpirun mpirun4=$peers/ompi4/bin/mpirun mpiexec=$peers/mpich/bin/mpiexec
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 UCR_JOIN_TIMEOUT=1m
# The nodes share it, and their secret stays out of the real one.
export HOME=/run/slurm/home; mkdir $HOME
export powerless='setpriv --bounding-set -all --inh-caps -all'
"#;

/// Makes tests of the functions, which are ignored because they need the cluster.
#[macro_export]
macro_rules! in_cluster {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, Slurm and tools/install-peers"]
        fn $name() $body
    )*};
}

/// Returns what `script` printed to standard output, in a cluster of eight nodes.
///
/// It starts in the directory of the build's binaries, which holds the calling test in `deps`.
/// `$mpirun`, `$mpirun4` (Open MPI 4) and `$mpiexec` are the launchers, and `$powerless` runs a
/// program without capabilities.
#[track_caller]
pub fn output_of(script: &str) -> String {
    let test = std::env::current_exe().unwrap();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/slurm-cluster"))
        .args(["--", "bash", "-c", &format!("{PRELUDE}{script}")])
        .current_dir(test.ancestors().nth(2).unwrap())
        .env_remove("UCR_NET_DEVICES")
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    println!("{stdout}{stderr}");
    assert!(output.status.success(), "{}", output.status);
    stdout
}
