//! Unmodified MPI programs on ucr. `.ci/mpi` runs these, and `.ci/verbs` those of `rdma`.

macro_rules! tests {
    ($needs:literal, $($name:ident: $body:expr;)*) => {$(
        #[test]
        #[ignore = $needs]
        fn $name() {
            $body
        }
    )*};
}

mod founding;
mod job;
mod on_one_host;
mod rdma;
mod rig;

use job::{MIB, MPIS, SHARED_MEMORY, checks};
use rig::sent;

fn does_not_load_without_ucr_run() {
    for mpi in MPIS {
        let run = checks(mpi).run("./program");
        assert!(run.status.code() == Some(127) && run.stderr.contains("/libuc"), "{run}");
    }
}

fn runs_inside_the_launcher() {
    for mpi in MPIS {
        let program = checks(mpi);
        let run = program.run("mpiexec -n 2 ucr-run --traffic ./program sizes");
        assert!(sent(&run, 2, SHARED_MEMORY) >= 24 * MIB, "{run}");
    }
}

/// MPICH cancels the receive in ucr when a message comes by its own path.
fn shares_receives_with_mpich() {
    let program = checks("mpich");
    let run = program.run("MPIR_CVAR_NOLOCAL=0 ucr-run mpiexec -n 3 ./program any_source");
    assert!(run.status.success() && run.stdout == "any_source passed\n", "{run}");
}

tests! {
    "needs the MPIs of tools/install-peers; .ci/mpi runs it",
    the_real_ucx_is_hidden: does_not_load_without_ucr_run();
    ucr_run_may_follow_the_launcher: runs_inside_the_launcher();
    any_source_includes_the_shared_memory_of_mpich: shares_receives_with_mpich();
}
