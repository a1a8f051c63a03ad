//! C programs on libucp itself, for what no client puts to the test. `.ci/mpi` runs these.

#[allow(dead_code, reason = "the tests of the MPIs use the rest")]
#[path = "../mpi/rig.rs"]
mod rig;

use rig::Program;
use ucr_testkit::Finished;

const MIB: u64 = 1 << 20;

#[track_caller]
fn pass(name: &str, setting: &str, argument: &str) -> Finished {
    let program = Program::build("ompi", &format!("tests/ucp/{name}.c"), "ucp");
    let run = program.run(&format!("{setting}ucr-run --traffic ./program {argument}"));
    assert!(run.status.success() && run.stdout == "passed\n", "{run}");
    run
}

/// Requires that the lane, and no other between processes, has sent at least `bytes`.
#[track_caller]
fn pass_on(lane: &str, name: &str, bytes: u64) -> Finished {
    // The limit lets a flood use up its credit.
    let lanes = if lane == "tcp" { "tcp" } else { "all" };
    let run = pass(name, &format!("UCX_TLS={lanes} UCR_EAGER_LIMIT=16M "), lane);
    // The log has the causes of the failures that the programs provoke.
    let reports = run.stderr.lines().filter(|line| line.starts_with("ucr: process "));
    let reports: Vec<_> = reports.collect();
    let quiet = Finished { stderr: reports.join("\n"), stdout: String::new(), status: run.status };
    let sent = |lanes| rig::sent(&quiet, reports.len(), lanes);
    let (local, network) = (sent(&["mm", "cma"]), sent(&["tcp"]));
    let (chosen, other) = if lane == "tcp" { (network, local) } else { (local, network) };
    assert!(chosen >= bytes && other == 0, "{run}");
    run
}

#[track_caller]
fn logs(run: &Finished, causes: &[&str]) {
    causes.iter().for_each(|cause| assert!(run.stderr.contains(cause), "no {cause:?} in {run}"));
}

macro_rules! tests {
    ($($name:ident: $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs UCX's headers from tools/install-peers; .ci/mpi runs it"]
        fn $name() {
            $body;
        }
    )*};
}

macro_rules! on_each_lane {
    ($($lane:ident)*) => {$(
        mod $lane {
            use super::*;

            const LANE: &str = stringify!($lane);

            tests! {
                endpoints_close_while_the_peer_makes_no_call: pass_on(LANE, "closing", 3000);
                memory_is_reached_while_its_owner_makes_no_call: logs(
                    &pass_on(LANE, "one_sided", 6 * MIB),
                    &["lie outside the memory of the key", "does not allow put", "revoked"],
                );
                active_messages_come_in_every_form: pass_on(LANE, "active", 50 * MIB);
                streams_keep_their_bytes_in_order: pass_on(LANE, "streams", 30 * MIB);
                callbacks_keep_their_order_and_a_flush_tells_the_truth: pass_on(LANE, "endings", 8 * MIB);
                clients_come_and_go_at_a_listener: pass_on(LANE, "listeners", 3 * MIB);
            }
        }
    )*};
}

on_each_lane!(mm tcp);

tests! {
    the_library_keeps_the_contract_of_ucp: logs(
        &pass("contract", "", ""),
        &["ucr does not support memory other than the host's", "a close takes back"],
    );
    threads_share_a_worker: pass("threads", "", "");
}
