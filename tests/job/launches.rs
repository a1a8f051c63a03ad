//! A job is the ranks of one launch: no more, and no fewer.

use std::process::Command;

use ucr::{Job, Launcher};
use ucr_testkit::Ranks;

use crate::{assert_says, count_ranks};

/// Sets variables written as `NAME=value`, in which `@` stands for the rank.
pub fn with(ranks: Ranks, index: usize, rank: usize, variables: &str) -> Ranks {
    let variables = variables.replace('@', &rank.to_string());
    let pairs = variables.split_whitespace().map(|word| word.split_once('=').unwrap());
    pairs.fold(ranks, |ranks, (name, value)| ranks.env_of(index, name, value))
}

pub fn pair_with(ranks: Ranks, variables: &str) -> Ranks {
    (0..2).fold(ranks.env("HOME", ""), |ranks, index| with(ranks, index, index, variables))
}

/// Keeps the port and drops the rest of [`Ranks::job`].
fn pair_with_only_a_root() -> Ranks {
    Ranks::new(2).job().env("UCR_RANK", "").env("UCR_SIZE", "").env("UCR_TOKEN", "")
}

/// `test` keeps apart the tests of one process.
fn torch(test: u32) -> String {
    format!("RANK=@ WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}{test}", std::process::id())
}

pub fn step(job: u32) -> String {
    format!(
        "SLURM_JOB_ID={}{job} SLURM_STEP_ID=0 SLURM_PROCID=@ SLURM_LOCALID=@ SLURM_NODEID=0 \
         SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=n1",
        std::process::id()
    )
}

/// Processes 0 and 1 are the first job, and 2 and 3 the second.
fn two_jobs(ranks: Ranks, variables: [String; 2]) -> Ranks {
    (0..4).fold(ranks.env("HOME", ""), |all, index| {
        with(all, index, index % 2, &variables[index / 2])
    })
}

#[test]
fn two_jobs_that_nothing_tells_apart_both_fail() {
    for (ranks, variables) in
        [(Ranks::new(4), torch(1)), (Ranks::new(4).job(), "UCR_RANK=@ UCR_SIZE=2".to_owned())]
    {
        two_jobs(ranks, [variables.clone(), variables]).run(|rank| {
            let worker = ucr::Context::new().unwrap().worker().unwrap();
            rank.barrier();
            assert_says(&Job::join(&worker).unwrap_err(), "two processes joined as rank");
        });
    }
}

#[test]
fn a_second_rank_zero_does_not_move_to_another_port() {
    let ranks = (0..2).fold(Ranks::new(2), |ranks, index| with(ranks, index, 0, &torch(2)));
    ranks.env("HOME", "").run(|rank| {
        rank.barrier();
        assert_says(&Job::from_env().unwrap_err(), "two processes joined as rank 0");
    });
}

#[test]
fn two_launches_on_one_port_stay_apart_whoever_comes_first() {
    let around = |inner: String, outer: [String; 2]| outer.map(|it| format!("{inner} {it}"));
    let restarts = [0, 1].map(|count| format!("TORCHELASTIC_RESTART_COUNT={count}"));
    let flux = [1, 2].map(|id| format!("FLUX_TASK_RANK=@ FLUX_JOB_SIZE=2 FLUX_JOB_ID={id}"));
    for variables in [
        around(torch(3), [step(1), step(2)]),
        around(torch(3), flux),
        around(torch(3) + " TORCHELASTIC_RUN_ID=none LOCAL_WORLD_SIZE=2", restarts),
        around(step(3), [0, 1].map(|count| format!("SLURM_RESTART_COUNT={count}"))),
    ] {
        two_jobs(Ranks::new(4), variables).run(|rank| {
            // The first job forms while a rank of the second is already calling.
            if rank.index() == 2 {
                rank.await_exit(0);
            }
            let (own, mut all) = (rank.index() / 2, [0; 2]);
            Job::from_env().unwrap().allgather(&[own], &mut all).unwrap();
            assert_eq!(all, [own; 2]);
        });
    }
}

#[test]
fn components_of_a_heterogeneous_step_may_each_have_a_first_task_on_one_node() {
    let variables = format!("{} SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0", step(11));
    let ranks = (0..4).fold(Ranks::new(4), |ranks, index| with(ranks, index, index, &variables));
    ranks.env("HOME", "").env_of(3, "SLURM_LOCALID", "1").run(|rank| {
        let worker = ucr::Context::new().unwrap().worker().unwrap();
        rank.barrier();
        let job = Job::join(&worker).unwrap();
        assert_eq!((job.rank(), count_ranks(&job)), (rank.index(), 4));
    });
}

#[test]
fn a_first_task_that_a_crowded_server_sends_away_does_not_start_a_second_meeting() {
    const SIZE: usize = 12;
    let variables = format!("{} SLURM_STEP_NUM_TASKS={SIZE}", step(12));
    let ranks = (0..SIZE).fold(Ranks::new(SIZE), |all, index| with(all, index, index, &variables));
    let ranks = ranks.env("HOME", "").env_of(1, "SLURM_LOCALID", "0").confine(0, "low-nofile");
    ranks.env("UCR_JOIN_TIMEOUT", "30s").run(|rank| {
        // The crowd comes when the second first task has long given up waiting for the port.
        let pause = [0, 300].get(rank.index()).unwrap_or(&1500);
        rank.barrier();
        std::thread::sleep(std::time::Duration::from_millis(*pause));
        assert_eq!(Job::from_env().unwrap().size(), SIZE);
    });
}

#[test]
fn a_root_turns_away_the_ranks_of_another_launch() {
    let ranks = with(with(pair_with_only_a_root(), 0, 0, &step(4)), 1, 1, &step(5));
    ranks.env("HOME", "").env("UCR_JOIN_TIMEOUT", "3s").run(|rank| {
        rank.barrier();
        let expected = ["rank 1 did not", "another launch"][rank.index()];
        assert_says(&Job::from_env().unwrap_err(), expected);
    });
}

#[test]
fn a_launcher_without_a_channel_is_an_error_whose_remedy_works() {
    for (variables, size) in [
        ("FLUX_TASK_RANK=@ FLUX_JOB_SIZE=2", ""),
        ("JSM_NAMESPACE_RANK=@ JSM_NAMESPACE_SIZE=2", ""),
        ("MV2_COMM_WORLD_RANK=@ MV2_COMM_WORLD_SIZE=2", ""),
        ("HOROVOD_RANK=@ HOROVOD_SIZE=2", ""),
        ("PROCESS_ID=@ NUM_PROCESSES=2", ""),
        ("FLUX_TASK_RANK=@ FLUX_JOB_SIZE=2 RANK=0 WORLD_SIZE=1", ""),
        ("PALS_RANKID=@ PMI_RANK=@", "2"),
        ("ALPS_APP_PE=@", "2"),
        ("JOB_COMPLETION_INDEX=@", "2"),
    ] {
        pair_with(Ranks::new(2), variables).run(|_| {
            let error = Job::from_env().unwrap_err();
            assert_says(&error, variables.split('@').next().unwrap());
            assert_says(&error, if size.is_empty() { "Set UCR_ROOT" } else { "Set UCR_SIZE" });
        });
        pair_with(pair_with_only_a_root(), variables).env("UCR_SIZE", size).run(|rank| {
            let job = Job::from_env().unwrap();
            assert_eq!((job.rank(), count_ranks(&job)), (rank.index(), 2));
        });
    }
}

#[test]
fn a_launcher_that_gives_only_half_a_seat_is_an_error() {
    for variables in
        ["PBS_VNODENUM=1", "LSF_PM_TASKID=2", "LOCAL_RANK=1 WORLD_SIZE=2", "TF_CONFIG={}"]
    {
        with(Ranks::new(1), 0, 0, variables).run(|_| {
            assert_says(&Job::from_env().unwrap_err(), variables.rsplit(' ').next().unwrap());
        });
    }
}

#[test]
fn a_single_process_under_a_scheduler_is_a_job_of_one() {
    for variables in [
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_ARRAY_TASK_ID=3 WORLD_SIZE=4",
        "PBS_JOBID=7 PBS_NODENUM=0 PBS_VNODENUM=0 PBS_TASKNUM=1 PBS_ARRAY_INDEX=3",
        "LSB_JOBID=7 LSB_JOBINDEX=3 LSB_DJOB_NUMPROC=4 MP_PROCS=4",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1",
        "JOB_COMPLETION_INDEX=0 PET_NODE_RANK=0 PET_NNODES=1 PET_MASTER_ADDR=first",
        "PALS_RANKID=1 UCR_RANK=0 UCR_SIZE=1",
    ] {
        with(Ranks::new(1), 0, 0, variables)
            .run(|_| assert_eq!(Job::from_env().unwrap().size(), 1));
    }
}

#[test]
fn an_outer_launch_of_one_does_not_split_the_job() {
    for outer in [
        "RANK=0 WORLD_SIZE=1",
        "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none",
        "PMI_RANK=0 PMI_SIZE=1 PMI_FD=40",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 PMIX_NAMESPACE=outer",
        "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.9",
    ] {
        pair_with(Ranks::new(2), &format!("{outer} {}", step(6))).run(|_| {
            let job = Job::from_env().unwrap();
            assert_eq!((job.launcher(), count_ranks(&job)), (Launcher::Slurm, 2));
        });
    }
}

/// Runs `body` in a child of a process that has the variables `outer`, after `change`.
pub fn below(outer: &str, change: fn(&mut Command) -> &mut Command, body: fn()) {
    const IS_CHILD: &str = "UCR_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        return body();
    }
    with(Ranks::new(1), 0, 1, outer).run(|_| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let child = change(child.args(std::env::args().skip(1)).env(IS_CHILD, "y"));
        assert!(child.status().unwrap().success());
    });
}

#[test]
fn an_inner_launch_of_one_is_a_job_of_one() {
    below(
        &step(7),
        |child| child.env("RANK", "0").env("WORLD_SIZE", "1").env("TORCHELASTIC_RUN_ID", "none"),
        || assert_eq!(Job::from_env().unwrap().size(), 1),
    );
}

#[test]
fn variables_that_were_dropped_on_the_way_are_missed() {
    below(
        "PMI_RANK=@ PMI_SIZE=2",
        |child| child.env_remove("PMI_RANK").env_remove("PMI_SIZE"),
        || assert_says(&Job::from_env().unwrap_err(), "PMI_RANK=1 PMI_SIZE=2"),
    );
}

#[test]
fn launchers_that_cannot_be_told_apart_are_an_error() {
    let variables = format!("RANK=0 WORLD_SIZE=1 {}", step(8));
    pair_with(Ranks::new(2).confine_all("no-proc"), &variables).run(|_| {
        assert_says(&Job::from_env().unwrap_err(), "cannot tell whether");
    });
}
