//! Unmodified MPI programs on ucr. `.ci/mpi` runs these.

mod rig;

use rig::{Program, sent};
use ucr_testkit::Finished;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Setup {
    mpi: &'static str,
    tcp: bool,
}

impl Setup {
    /// Requires that the chosen lanes carried at least `bytes`, and the others nothing.
    #[track_caller]
    fn run(self, program: &Program, ranks: usize, arguments: &str, bytes: u64) -> Finished {
        let setting = if self.tcp { "UCR_TLS=tcp " } else { "" };
        let run = program
            .run(&format!("{setting}ucr-run --traffic mpiexec -n {ranks} ./program {arguments}"));
        let (local, network) = (sent(&run, ranks, &["mm", "cma"]), sent(&run, ranks, &["tcp"]));
        let (chosen, other) = if self.tcp { (network, local) } else { (local, network) };
        assert!(chosen >= bytes && other == 0, "{run}");
        run
    }

    #[track_caller]
    fn check(self, ranks: usize, cases: &str, bytes: u64) {
        let run =
            self.run(&Program::build(self.mpi, "tests/mpi/checks.c", "mpi"), ranks, cases, bytes);
        let expected: String = cases.split(' ').map(|case| format!("{case} passed\n")).collect();
        assert_eq!(run.stdout, expected);
    }

    /// Open MPI serves the windows of one host from its own shared memory.
    fn one_sided(self, bytes: u64) -> u64 {
        if self.mpi == "mpich" { bytes } else { 1 }
    }

    fn benchmark(self) {
        let program = Program::build(self.mpi, "../tools/comparison/mpi_pt2pt.c", "mpi");
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let first = cpus.next().unwrap();
        let second = cpus.next().unwrap_or(first);
        // Each test moves each size at least twice.
        let (two_sided, one_sided) = (2 * MIB, self.one_sided(2 * MIB));
        for (test, bytes) in [
            ("latency", two_sided),
            ("bw", two_sided),
            ("allreduce", two_sided),
            ("put_latency", one_sided),
            ("get_latency", one_sided),
        ] {
            let arguments = format!("{test} 0.01 {first} {second} 8 touch 8 65536 {MIB}");
            let run = self.run(&program, 2, &arguments, bytes);
            assert_eq!(
                run.stdout.lines().filter(|line| line.starts_with(test)).count(),
                3,
                "{run}"
            );
        }
    }
}

macro_rules! tests {
    ($($name:ident: $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs the MPIs of tools/install-peers; .ci/mpi runs it"]
        fn $name() {
            $body
        }
    )*};
}

macro_rules! setups {
    ($($module:ident: $mpi:literal, $tcp:literal { $($more:tt)* })*) => {$(
        mod $module {
            use super::*;

            const SETUP: Setup = Setup { mpi: $mpi, tcp: $tcp };

            tests! {
                the_benchmark_runs_unmodified: SETUP.benchmark();
                every_size_arrives_whole: SETUP.check(3, "sizes any_source", 40 * MIB);
                any_source_includes_the_rank_itself: SETUP.check(2, "sizes any_source_from_self", MIB);
                a_synchronous_send_waits_for_its_receive: SETUP.check(2, "synchronous", 12 * MIB);
                a_truncated_receive_names_its_source: SETUP.check(2, "truncation", 24 * MIB);
                probes_and_cancels_work: SETUP.check(2, "probe cancel", 12 * MIB);
                derived_datatypes_keep_their_gaps: SETUP.check(2, "derived", 8 * MIB);
                puts_and_gets_arrive: SETUP.check(2, "one_sided", SETUP.one_sided(24 * MIB));
                a_first_send_ends_while_its_receiver_sleeps: SETUP.check(8, "receiver_sleeps", 8);
                threads_share_a_rank: SETUP.check(2, "threads", 8 * MIB);
                $($more)*
            }
        }
    )*};
}

// MPICH does not mark a send as blocking, so UCX does not buffer 192 KiB for it either.
setups! {
    open_mpi_on_shared_memory: "ompi", false {
        two_ranks_send_before_they_receive: SETUP.check(2, "both_send_first", 384 << 10);
    }
    open_mpi_on_tcp: "ompi", true {
        two_ranks_send_before_they_receive: SETUP.check(2, "both_send_first", 384 << 10);
    }
    mpich_on_shared_memory: "mpich", false {}
    mpich_on_tcp: "mpich", true {}
}

fn does_not_load_without_ucr_run() {
    for mpi in ["ompi", "mpich"] {
        let run = Program::build(mpi, "tests/mpi/checks.c", "mpi").run("./program");
        assert!(run.status.code() == Some(127) && run.stderr.contains("/libuc"), "{run}");
    }
}

fn runs_inside_the_launcher() {
    for mpi in ["ompi", "mpich"] {
        let program = Program::build(mpi, "tests/mpi/checks.c", "mpi");
        let run = program.run("mpiexec -n 2 ucr-run --traffic ./program sizes");
        assert!(sent(&run, 2, &["mm", "cma"]) >= 24 * MIB, "{run}");
    }
}

/// MPICH cancels the receive in ucr when a message comes by its own path.
fn shares_receives_with_mpich() {
    let program = Program::build("mpich", "tests/mpi/checks.c", "mpi");
    let run = program.run("MPIR_CVAR_NOLOCAL=0 ucr-run mpiexec -n 3 ./program any_source");
    assert!(run.status.success() && run.stdout == "any_source passed\n", "{run}");
}

tests! {
    the_real_ucx_is_hidden: does_not_load_without_ucr_run();
    ucr_run_may_follow_the_launcher: runs_inside_the_launcher();
    any_source_includes_the_shared_memory_of_mpich: shares_receives_with_mpich();
}
