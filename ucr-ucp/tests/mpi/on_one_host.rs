//! What MPI programs rely on, under each MPI, on shared memory and on TCP.

use ucr_testkit::Finished;

use crate::job::{MIB, SHARED_MEMORY, assert_carried, assert_passed, checks, excuse};
use crate::rig::{Program, finish};

/// Gives the host 16 more interfaces, each with an IPv4 and an IPv6 address.
const ADD_INTERFACES: &str = "
    for number in $(seq 16); do
        ip link add name near$number up type veth peer name far$number
        ip link set far$number up
        ip address add 192.0.2.$number/32 dev near$number
        ip address add 2001:db8::$number/128 dev near$number nodad
    done
    while ip -brief link | grep -q DOWN; do sleep 0.02; done
";

#[derive(Clone, Copy)]
struct Setup {
    mpi: &'static str,
    tcp: bool,
}

impl Setup {
    fn line(self, ranks: usize, arguments: &str) -> String {
        let setting = if self.tcp { "UCR_TLS=tcp " } else { "" };
        format!("{setting}ucr-run --traffic mpiexec -n {ranks} ./program {arguments}")
    }

    fn lanes(self) -> &'static [&'static str] {
        if self.tcp { &["tcp"] } else { SHARED_MEMORY }
    }

    #[track_caller]
    fn run(self, program: &Program, ranks: usize, arguments: &str, bytes: u64) -> Finished {
        let run = program.run(&self.line(ranks, arguments));
        assert_carried(&run, ranks, self.lanes(), bytes);
        run
    }

    #[track_caller]
    fn check(self, ranks: usize, cases: &str, bytes: u64) {
        assert_passed(&self.run(&checks(self.mpi), ranks, cases, bytes), cases);
    }

    /// An address grows with the interfaces, and must still fit a PMI value and a port name.
    fn join(self) {
        let job = self.line(2, "connect_and_accept spawn");
        let script = format!("{ADD_INTERFACES}exec setpriv --bounding-set -all env {job}");
        let mut run = finish(&mut checks(self.mpi).isolated(&["--map-root-user"], &script));
        assert_carried(&run, 4, self.lanes(), 36 * MIB);
        // The children's line may come before or after their parents'.
        assert!(run.stdout.contains("spawned passed\n"), "{run}");
        run.stdout = run.stdout.replace("spawned passed\n", "");
        assert_passed(&run, "connect_and_accept spawn");
    }

    fn leave_unmatched(self) {
        let cases = "unmatched_short unmatched_long unmatched_receive";
        let mut run = checks(self.mpi).run(&self.line(2, cases));
        // MPICH remarks on the requests that were freed before they ended.
        excuse(&mut run, "MPICH: Builtin communicator");
        assert!(excuse(&mut run, "WARN") <= 2, "UCX too warns, but once a rank is enough");
        assert_passed(&run, cases);
        assert_carried(&run, 2, self.lanes(), 16);
    }

    /// The rig's own time limit would end a hung job by a signal, which gives no exit code.
    fn lose_a_rank(self) {
        let run = checks(self.mpi).run(&self.line(2, "allreduce rank_killed"));
        assert!(run.status.code().is_some_and(|code| code != 0), "{run}");
        assert!(run.stdout.starts_with("allreduce passed\n"), "{run}");
        assert!(!run.stdout.contains("rank_killed passed"), "{run}");
    }

    fn benchmark(self) {
        let program = Program::build(self.mpi, "../tools/comparison/mpi_pt2pt.c", "mpi");
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let first = cpus.next().unwrap();
        let second = cpus.next().unwrap_or(first);
        // Each test moves each size at least twice.
        for test in ["latency", "bw", "put_latency", "get_latency"] {
            let arguments = format!("{test} 0.01 {first} {second} 8 touch 8 65536 {MIB}");
            let run = self.run(&program, 2, &arguments, 2 * MIB);
            assert_eq!(
                run.stdout.lines().filter(|line| line.starts_with(test)).count(),
                3,
                "{run}"
            );
        }
    }
}

macro_rules! setups {
    ($($module:ident: $mpi:literal, $tcp:literal { $($more:tt)* })*) => {$(
        mod $module {
            use super::*;

            const SETUP: Setup = Setup { mpi: $mpi, tcp: $tcp };

            tests! {
                "needs the MPIs of tools/install-peers; .ci/mpi runs it",
                the_benchmark_runs_unmodified: SETUP.benchmark();
                every_size_arrives_whole: SETUP.check(3, "sizes any_source", 40 * MIB);
                any_source_includes_the_rank_itself: SETUP.check(2, "sizes any_source_from_self", MIB);
                a_synchronous_send_waits_for_its_receive: SETUP.check(2, "synchronous", 12 * MIB);
                a_truncated_receive_names_its_source: SETUP.check(2, "truncation", 24 * MIB);
                probes_and_cancels_work: SETUP.check(2, "probe cancel", 12 * MIB);
                a_probe_finds_a_message_behind_a_long_queue: SETUP.check(2, QUEUES, 32 * MIB);
                derived_datatypes_may_be_cut_at_any_byte: SETUP.check(2, "derived odd_layouts records", 20 * MIB);
                short_sends_are_buffered: SETUP.check(2, BUFFERED, 200_000);
                many_short_sends_are_buffered: SETUP.check(2, "both_send_many_first", 38 * MIB);
                a_first_send_ends_while_its_receiver_sleeps: SETUP.check(8, "receiver_sleeps", 8);
                one_sided_calls_work_on_every_window: SETUP.check(2, WINDOWS, 48 * MIB);
                one_sided_calls_end_while_the_target_computes: SETUP.check(2, BUSY_TARGET, 2 * MIB);
                windows_and_buffers_may_be_empty: SETUP.check(2, "empty_windows null_buffers", 100);
                threads_share_a_rank: SETUP.check(2, "threads threads_block threads_probe", 12 * MIB);
                processes_join_on_a_host_with_many_interfaces: SETUP.join();
                finalize_leaves_unmatched_messages_without_errors: SETUP.leave_unmatched();
                a_killed_rank_ends_the_job: SETUP.lose_a_rank();
                $($more)*
            }
        }
    )*};
}

const QUEUES: &str =
    "probe_behind_short_messages probe_behind_many_bytes probe_behind_long_messages";
const BUFFERED: &str = "both_send_first send_to_self_first receive_in_reverse";
const WINDOWS: &str = "created_window allocated_window dynamic_window node_window";
const BUSY_TARGET: &str = "allocated_window_of_busy_target created_window_of_busy_target";

// Each setup adds what UCX does only there. MPICH does not mark a send as blocking, so UCX does not
// buffer 192 KiB for it, and it shares no window between ranks that use UCX.
setups! {
    open_mpi_on_shared_memory: "ompi", false {
        longer_blocking_sends_are_buffered: SETUP.check(2, "both_send_192k_first", MIB);
        all_ranks_of_a_host_share_a_window: SETUP.check(2, "shared_window", 1);
    }
    open_mpi_on_tcp: "ompi", true {
        longer_blocking_sends_are_buffered: SETUP.check(2, "both_send_192k_first", MIB);
    }
    mpich_on_shared_memory: "mpich", false {
        a_probe_sees_past_the_limits_on_messages: SETUP.check(2, "probe_behind_very_many", 3 * MIB);
    }
    mpich_on_tcp: "mpich", true {}
}
