//! How a job ends when one of its ranks does. The ranks are this test program, run again.
//!
//! They need the real launchers, so `.ci/launchers` runs these tests.

use std::path::Path;
use std::{env, fs, process, thread};

use ucr::{Job, Match};
use ucr_testkit::slurm::output_of;
use ucr_testkit::{Verdict, deny, in_cluster};

const FATE: &str = "UCR_TEST_FATE";
const LAUNCHES: &[&str] = &[
    "$mpiexec -n 4",
    "salloc -Q -N4 $mpiexec -n 4 -ppn 1",
    "$mpirun --oversubscribe -n 4",
    "srun --mpi=pmi2 -N2 -n4",
    "srun --mpi=pmi2 -N4 -n4",
    "srun --mpi=pmix -N2 -n4",
    "srun --mpi=pmix -N4 -n4",
];
/// What `timeout` returns for a job that hangs.
const HUNG: i32 = 124;

/// In a rank, meets the fate and never returns.
fn act_as_rank() {
    let Ok(fate) = env::var(FATE) else { return };
    if fate == "error-on-old-kernel" {
        deny(&[libc::SYS_pidfd_open], Verdict::Errno(libc::ENOSYS));
    }
    if fate == "succeed-after-thread" {
        let rank = thread::spawn(|| Job::from_env().unwrap().rank()).join().unwrap();
        leave_in_turn(rank, ());
    }
    let job = Job::from_env().unwrap();
    job.barrier().unwrap();
    if fate == "join-again" {
        assert!(Job::from_env().unwrap_err().to_string().contains("Job::with_exchange"));
        let exchange = |mine: &[u8], all: &mut [u8]| job.allgather(mine, all);
        Job::with_exchange(job.worker(), job.rank(), job.size(), exchange)
            .unwrap()
            .barrier()
            .unwrap();
        println!("joined again");
        process::exit(0);
    }
    if fate == "succeed" {
        leave_in_turn(job.rank(), job);
    }
    if job.rank() != 1 {
        job.worker().recv_vec::<u8>(Match::tag(1)).unwrap();
    }
    fs::write(env::home_dir().unwrap().join("fate"), "the fate was met").unwrap();
    eprintln!("last words");
    match &*fate {
        "error" | "error-on-old-kernel" => {
            drop(job);
            process::exit(3)
        }
        "exit" => process::exit(3),
        "abort" => job.abort(3),
        "abort-zero" => job.abort(0),
        "kill" => process::abort(),
        _ => panic!("as asked"),
    }
}

/// Each rank outlives the one before, for long enough that a launcher could have ended it.
fn leave_in_turn(rank: usize, job: impl Sized) -> ! {
    thread::sleep(rank as u32 * std::time::Duration::from_millis(300));
    println!("rank {rank} is done");
    if rank.is_multiple_of(2) {
        drop(job);
    }
    process::exit(0)
}

/// The status and the output of each launch under each fate.
fn outcomes(launches: &[&str], fates: &[&str]) -> Vec<(i32, String)> {
    act_as_rank();
    let program = env::current_exe().unwrap();
    let program = Path::new("deps").join(program.file_name().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    let rank =
        format!("$powerless $PWD/{} {test} --exact --ignored --nocapture", program.display());
    let runs = launches.iter().flat_map(|launch| fates.iter().map(move |fate| (launch, fate)));
    let script: String = runs
        .clone()
        .map(|(launch, fate)| {
            format!(
                "echo '{fate} under {launch}'; status=0
                {FATE}={fate} timeout 30 {launch} {rank} </dev/null 2>&1 || status=$?
                cat $HOME/fate || true; rm -f $HOME/fate
                printf '\\36%s\\35' $status\n"
            )
        })
        .collect();
    let output = output_of(&format!("ulimit -c 0\n{script}"));
    let parse = |run: &str| {
        let (text, status) = run.rsplit_once('\x1e').unwrap();
        (status.parse().unwrap(), text.to_owned())
    };
    let outcomes = Vec::from_iter(output.split_terminator('\x1d').map(parse));
    assert_eq!(outcomes.len(), runs.count());
    outcomes
}

#[track_caller]
fn assert_all_failed(outcomes: &[(i32, String)]) {
    for (status, output) in outcomes {
        assert!(![0, HUNG].contains(status) && output.contains("was met"), "{status}: {output}");
        // Slurm may drop output that it has read when it kills a step.
        assert!(output.contains("last words") || output.contains("under srun"), "{output}");
    }
}

in_cluster! {
    fn a_rank_that_fails_ends_the_job() {
        assert_all_failed(&outcomes(LAUNCHES, &["error", "exit", "panic", "kill"]));
    }

    fn a_failure_ends_the_job_where_the_kernel_keeps_no_status() {
        assert_all_failed(&outcomes(LAUNCHES, &["error-on-old-kernel"]));
    }

    fn abort_ends_the_job() {
        let launches = [LAUNCHES, &["srun --mpi=none -N2 -n4"]].concat();
        assert_all_failed(&outcomes(&launches, &["abort", "abort-zero"]));
    }

    fn a_job_ends_likewise_through_a_pmi_port_and_an_embedded_pmix() {
        let launches = ["$mpiexec -pmi-port -n 4", "$mpirun4 --mca plm isolated --oversubscribe -n 4"];
        for outcomes in outcomes(&launches, &["error", "abort", "succeed"]).chunks(3) {
            assert_all_failed(&outcomes[..2]);
            assert_eq!(Vec::from_iter(outcomes.iter().map(|it| it.0)), [3, 3, 0]);
        }
    }

    fn the_first_jobs_allgather_makes_the_second_that_the_launcher_refuses() {
        for (status, output) in outcomes(&["$mpiexec -n 4", "$mpirun --oversubscribe -n 4"], &["join-again"]) {
            assert_eq!((status, output.matches("joined again").count()), (0, 4), "{output}");
        }
    }

    fn mpi_launchers_return_the_failed_ranks_code() {
        let launches = ["$mpiexec -n 4", "$mpirun --oversubscribe -n 4"];
        for (status, output) in outcomes(&launches, &["error", "abort"]) {
            assert_eq!(status, 3, "{output}");
        }
    }

    fn abort_ends_the_job_from_inside_a_wrapper_that_hides_the_code() {
        let wrappers = [
            r#"$mpirun --oversubscribe -n 4 sh -c "\"\$@\"; sleep 60" sh"#,
            r#"$mpiexec -n 4 sh -c "\"\$@\"; sleep 60" sh"#,
        ];
        assert_all_failed(&outcomes(&wrappers, &["abort"]));
    }

    fn ranks_that_succeed_in_turn_do_not_end_the_job() {
        let contained = "$mpiexec -n 4 unshare --pid --fork --mount-proc";
        for (status, output) in outcomes(&[LAUNCHES, &[contained]].concat(), &["succeed", "succeed-after-thread"]) {
            assert_eq!((status, output.matches(" is done").count()), (0, 4), "{output}");
        }
    }
}
