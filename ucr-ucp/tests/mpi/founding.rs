//! Jobs in containers, under confinement and between hosts. No rank has capabilities.

use ucr_testkit::{Finished, SCENARIOS};

use crate::job::{MIB, SHARED_MEMORY, assert_carried, assert_passed, checks, excuse};
use crate::rig::{finish, sent};

/// Each rank sends a MiB in the first, and puts and gets as much in the second.
const CASES: &str = "allreduce put_and_get";
const BYTES: u64 = 4 * MIB;

/// The scenarios in which an MPI fails before it reaches ucr, and why.
const NOT_SURVIVED: [(&str, &str, &str); 7] = [
    ("ompi", "netns", "PMIx reaches the launcher over TCP"),
    ("ompi", "no-net", "PMIx reaches the launcher over TCP"),
    ("ompi", "private-tmp", "the launcher passes the job's data and topology in files in /tmp"),
    ("ompi", "container", "it has a private /tmp"),
    ("ompi", "other-uid", "MPI_Init hangs, since the launcher serves only its own user"),
    ("mpich", "no-shm", "MPI_Init makes a segment in /dev/shm, even if it uses only UCX"),
    ("mpich", "tiny-shm", "that segment does not fit"),
];

/// Runs a script that has the functions of `founding.sh`.
fn run(mpi: &str, script: &str) -> Finished {
    let script = format!("{}\nstage\n{script}", include_str!("founding.sh"));
    finish(&mut checks(mpi).isolated(&["--uts"], &script))
}

fn in_apptainer(mpi: &str) {
    let container = r#"apptainer -s exec --no-home -B "/usr,/mnt/bin,$0" /mnt/image"#;
    let job = format!("ucr-run --traffic mpiexec -n 4 {container} /mnt/bin/program {CASES}");
    let run = run(mpi, &format!("make_image; as_nobody {job}"));
    assert_passed(&run, CASES);
    // Each rank has its own user namespace, which rules out cma.
    assert_carried(&run, 4, &["mm"], 2 * BYTES);
}

fn confined(mpi: &str, scenario: &str) {
    println!("under {scenario}");
    let user = if scenario == "other-uid" { "" } else { "as_nobody" };
    let apart = ["netns", "no-net"].contains(&scenario);
    let setup = if apart { "export UCR_SOCKET_DIR=/tmp" } else { "" };
    let job = format!("ucr-run --traffic mpiexec -n 2 confine {scenario} -- ./program {CASES}");
    let mut run = run(mpi, &format!("{setup}\n{user} {job}"));
    // MPICH remarks on a topology that it cannot read, and does without.
    excuse(&mut run, "hwloc/");
    assert_passed(&run, CASES);
    assert_carried(&run, 2, SHARED_MEMORY, BYTES);
}

fn in_each_scenario(mpi: &str) {
    let survives = |name| !NOT_SURVIVED.iter().any(|it| (it.0, it.1) == (mpi, name));
    for &(name, ..) in SCENARIOS.iter().filter(|it| survives(it.0)) {
        // The launcher and the MPI take most of the default's 16 descriptors.
        confined(mpi, if name == "low-nofile" { "low-nofile=40" } else { name });
    }
}

/// `more` has the scenarios that only this MPI survives.
fn in_all_at_once(mpi: &str, more: &str) {
    let common = "userns,pidns,ipcns,private-shm,no-proc,no-sys,uts,nodump,seccomp-kill,no-memfd";
    confined(mpi, &format!("{common},low-nofile=40,low-memlock,one-cpu,{more}"));
}

fn loses_cma(mpi: &str) {
    let cases = "allreduce cma_revoked sizes";
    // Otherwise ucr may prefer the copy, and never meet the filter.
    let job = format!("UCR_ADAPTIVE=n ucr-run --traffic mpiexec -n 2 ./program {cases}");
    let mut run = checks(mpi).run(&job);
    assert!((1..=2).contains(&excuse(&mut run, "WARN")), "one warning a rank at most: {run}");
    assert_passed(&run, cases);
    assert!(sent(&run, 2, &["cma"]) >= MIB, "{run}");
    assert_carried(&run, 2, SHARED_MEMORY, 36 * MIB);
    assert!(sent(&run, 2, &["mm"]) >= 34 * MIB, "{run}");
}

fn between_hosts(mpi: &str) {
    let spread = if mpi == "ompi" { "--map-by node" } else { "-ppn 1" };
    let job = format!("mpiexec -n 2 -host near,far {spread} confine none -- ./program {CASES}");
    let run = run(mpi, &format!("make_far_host; ucr-run --traffic {job}"));
    assert_passed(&run, CASES);
    assert_carried(&run, 2, &["tcp"], BYTES);
}

macro_rules! under {
    ($($module:ident: $mpi:literal, $more:literal;)*) => {$(
        mod $module {
            use super::*;

            tests! {
                "needs root, confine and tools/install-peers; .ci/mpi runs it",
                ranks_in_rootless_apptainer_containers_share_memory: in_apptainer($mpi);
                ranks_share_memory_in_each_confinement: in_each_scenario($mpi);
                ranks_share_memory_in_all_confinements_at_once: in_all_at_once($mpi, $more);
                a_job_outlives_the_loss_of_cma: loses_cma($mpi);
                ranks_on_two_hosts_use_tcp: between_hosts($mpi);
            }
        }
    )*};
}

under! {
    open_mpi: "ompi", "no-shm";
    mpich: "mpich", "private-tmp";
}
