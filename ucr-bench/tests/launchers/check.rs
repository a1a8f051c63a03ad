//! `ucr-info --check` under a real launcher.

use std::env;
use std::process::Command;

use serde_json::Value;
use ucr_testkit::{DEADLINE, Process};

#[test]
#[ignore = "needs tools/install-peers"]
fn mpiexec_passes_on_one_report_and_its_verdict() {
    let peers = env::var("UCR_PEERS").unwrap_or(env::var("HOME").unwrap() + "/.cache/ucr");
    for (last_seed, code, status) in [("0", 0, "passed"), ("1", 3, "corrupt")] {
        let rank =
            [env!("CARGO_BIN_EXE_ucr-info"), "--check", "--json", "--size", "128k", "--seed"];
        let mut command = Command::new(format!("{peers}/mpich/bin/mpiexec"));
        command.env("UCR_TLS", "mm").args(["-n", "2"]).args(rank).arg("0");
        command.args([":", "-n", "1"]).args(rank).arg(last_seed);
        let finished = Process::spawn("none", command).wait(DEADLINE);
        assert_eq!(finished.status.code(), Some(code), "{finished}");
        let report = &serde_json::from_str::<Value>(&finished.stdout).unwrap()["check"];
        assert_eq!((&report["launcher"], &report["ranks"]), (&"pmi".into(), &3.into()));
        assert_eq!(report["rows"][1]["status"], status, "{finished}");
    }
}
