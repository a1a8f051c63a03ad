//! Runs shell scripts on the first node of a real, throwaway Slurm cluster.

use std::path::Path;
use std::process::Command;

use serde_json::{Deserializer, Value};

/// Ranks run without capabilities, because root's would hide refusals.
const PRELUDE: &str = r#"
set -eu
export peers=${UCR_PEERS:-~/.cache/ucr}
export mpirun=$peers/ompi/bin/mpirun mpiexec=$peers/mpich/bin/mpiexec
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 UCR_JOIN_TIMEOUT=1m
# The nodes share it, and their secret stays out of the real one.
export HOME=/run/slurm/home; mkdir $HOME
export powerless='setpriv --bounding-set -all --inh-caps -all'
export checked='-c -i 2 -x 1 --format json'
export allreduce="$powerless $PWD/ucr-bench allreduce $checked"
export survey="$powerless $PWD/ucr-info -e --json"
"#;

macro_rules! in_cluster {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, Slurm and tools/install-peers"]
        fn $name() $body
    )*};
}
pub(crate) use in_cluster;

/// Returns what `script` printed to standard output, in a cluster of eight nodes.
#[track_caller]
pub fn output_of(script: &str) -> String {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/slurm-cluster"))
        .args(["--", "bash", "-c", &format!("{PRELUDE}{script}")])
        .current_dir(Path::new(env!("CARGO_BIN_EXE_ucr-bench")).parent().unwrap())
        .env_remove("UCR_NET_DEVICES")
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    println!("{stdout}{stderr}");
    assert!(output.status.success(), "{}", output.status);
    stdout
}

/// The `N` JSON documents that `script` printed.
#[track_caller]
pub fn reports_of<const N: usize>(script: &str) -> [Value; N] {
    let text = output_of(script);
    let reports: Result<Vec<_>, _> = Deserializer::from_str(&text).into_iter().collect();
    reports.unwrap().try_into().unwrap()
}
