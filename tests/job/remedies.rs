//! What an error advises is done, and works. The real launchers' tests do the same for theirs.

use std::env;
use std::net::TcpListener;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucr::{Config, Context, ErrorKind, Job};
use ucr_testkit::Ranks;

use crate::launches::{pair_with, step};
use crate::{assert_says, count_ranks};

fn join_with(settings: &[(&str, &str)]) -> ucr::Result<Job> {
    let config =
        settings.iter().try_fold(Config::from_env()?, |it, pair| it.set(pair.0, pair.1))?;
    Job::join(&Context::with_config(config)?.worker()?)
}

/// The same address in every rank, at which rank 0 can listen.
fn free_root(rank: &ucr_testkit::Rank) -> String {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    String::from_utf8(rank.allgather(address.as_bytes()).swap_remove(0)).unwrap()
}

#[test]
fn the_settings_that_an_error_names_are_enough_to_join() {
    for (variables, cause) in [
        ("PMI_RANK=@ PMI_SIZE=2", "not PMI_FD"),
        ("PMI_RANK=@ PMI_FD=40", "not PMI_SIZE"),
        ("PMI_SIZE=2 PMI_FD=40", "not PMI_RANK"),
        ("PMI_RANK=@ PMI_SIZE=2 PMI_FD=40", "did not inherit"),
        ("PMI_ID=@ PMI_PORT=127.0.0.1:1", "Connection refused"),
        ("PMI_ID=@ PMI_PORT=nowhere", "not host:port"),
        ("PMIX_RANK=@", "not PMIX_NAMESPACE"),
        ("OMPI_COMM_WORLD_RANK=@ OMPI_COMM_WORLD_SIZE=2", "not PMIX_NAMESPACE"),
        ("RANK=@ WORLD_SIZE=2", "not MASTER_ADDR"),
        ("RANK=@ WORLD_SIZE=two MASTER_ADDR=127.0.0.1", "WORLD_SIZE=\"two\""),
        ("RANK=@ WORLD_SIZE=2 MASTER_ADDR=$(JOB)-0", "not a host name"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=@", "not SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID=@ SLURM_STEP_NUM_TASKS=2", "not SLURM_STEP_NODELIST"),
        ("PALS_RANKID=@ PALS_APINFO=/none PMI_RANK=@", "cannot read PALS_APINFO"),
        ("PALS_RANKID=@ PALS_APINFO=/etc/passwd", "layout"),
        ("KUBERNETES_SERVICE_HOST=unused PET_NNODES=2:4", "PET_NNODES=2:4"),
        ("LOCAL_RANK=@ WORLD_SIZE=2", "WORLD_SIZE=2"),
        ("TF_CONFIG={}", "TF_CONFIG"),
    ] {
        pair_with(Ranks::new(2), variables).run(|rank| {
            let error = Job::from_env().unwrap_err();
            assert_says(&error, cause);
            let text = error.to_string();
            let remedy = text.split(" on every rank").next().unwrap().rsplit(". ").next().unwrap();
            let (own, root) = (rank.index().to_string(), free_root(rank));
            let mut settings = vec![("UCR_RANK", &*own), ("UCR_SIZE", "2"), ("UCR_ROOT", &root)];
            settings.retain(|(name, _)| remedy.contains(name));
            assert_eq!(count_ranks(&join_with(&settings).unwrap()), 2);
            assert_eq!(join_with(&[("UCR_RANK", "0"), ("UCR_SIZE", "1")]).unwrap().size(), 1);
        });
    }
}

/// Unsets the variables of the first or the second launcher that `error` names.
pub fn unset_as_told(error: &ucr::Error, launcher: usize) {
    let text = error.to_string();
    let names = text.split("`unset ").nth(1 + launcher).unwrap().split('`').next().unwrap();
    // SAFETY: the process's other threads do not read the environment.
    names.split(' ').for_each(|name| unsafe { env::remove_var(name) });
}

#[test]
fn unsetting_either_of_two_launchers_leaves_the_others_job() {
    for (single, outer, size) in [
        ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none", 0, 2),
        ("PMI_RANK=0 PMI_SIZE=1 PMI_FD=40", 0, 2),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 PMIX_NAMESPACE=outer", 0, 2),
        ("RANK=0 WORLD_SIZE=1", 1, 1),
    ] {
        let variables = format!("{single} {}", step(13));
        pair_with(Ranks::new(2).confine_all("no-proc"), &variables).run(|_| {
            unset_as_told(&Job::from_env().unwrap_err(), outer);
            assert_eq!(count_ranks(&Job::from_env().unwrap()), size);
        });
    }
}

#[test]
fn a_size_that_contradicts_the_launchers_goes_with_a_rank() {
    pair_with(Ranks::new(2), &step(9)).run(|_| {
        assert_says(&join_with(&[("UCR_SIZE", "1")]).unwrap_err(), "unset it, or set UCR_RANK");
        assert_eq!(join_with(&[("UCR_SIZE", "1"), ("UCR_RANK", "0")]).unwrap().size(), 1);
        assert_eq!(count_ranks(&join_with(&[]).unwrap()), 2);
    });
}

#[test]
fn a_free_port_replaces_one_that_is_taken() {
    Ranks::new(2).job().run(|rank| {
        if rank.index() == 0 {
            let _squatter = TcpListener::bind(env::var("UCR_ROOT").unwrap()).unwrap();
            assert_says(&join_with(&[]).unwrap_err(), "a free port");
        }
        assert_eq!(count_ranks(&join_with(&[("UCR_ROOT", &free_root(rank))]).unwrap()), 2);
    });
}

#[test]
fn a_higher_limit_lets_a_rank_without_descriptors_join() {
    Ranks::new(2).job().run(|rank| {
        let worker = Context::new().unwrap().worker().unwrap();
        let usual = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
        let error = Job::join(&worker).unwrap_err();
        setrlimit(Resource::Nofile, usual).unwrap();
        assert_says(&error, "raise `ulimit -n`");
        rank.barrier();
        assert_eq!(count_ranks(&Job::join(&worker).unwrap()), 2);
    });
}

#[test]
fn a_timeout_names_the_cause_that_the_variables_suggest() {
    let pod = "RANK=@ WORLD_SIZE=4 PET_NODE_RANK=@ PET_NNODES=2 PET_NPROC_PER_NODE=2 \
        MASTER_ADDR=127.0.0.1";
    let terminal = format!("{} SLURM_STEP_NUM_TASKS=3 SLURM_PTY_PORT=1", step(10));
    let pod = format!("{pod} MASTER_PORT={}0", std::process::id());
    for (variables, hint) in [(pod, "torchrun --no-python"), (terminal, "srun --overlap")] {
        pair_with(Ranks::new(2), &variables).env("UCR_JOIN_TIMEOUT", "200ms").run(|_| {
            let error = Job::from_env().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_says(&error, hint);
        });
    }
}

#[test]
fn torchrun_makes_several_ranks_of_each_pod() {
    if env::var_os("LOCAL_RANK").is_some() {
        let job = Job::from_env().unwrap();
        assert_eq!((job.rank().to_string(), count_ranks(&job)), (env::var("RANK").unwrap(), 4));
        return;
    }
    let pod = "RANK=@ WORLD_SIZE=4 PET_NODE_RANK=@ PET_NNODES=2 PET_NPROC_PER_NODE=2 \
        PET_MASTER_ADDR=127.0.0.1 MASTER_ADDR=127.0.0.1";
    pair_with(Ranks::new(2), &format!("{pod} MASTER_PORT={}1", std::process::id())).run(|pod| {
        // What `torchrun --no-python` adds to the variables of a PyTorchJob's pod.
        let workers = [0, 1].map(|local| {
            let mut worker = Command::new(env::current_exe().unwrap());
            worker.args(env::args().skip(1)).env("TORCHELASTIC_RUN_ID", "none");
            worker.env("RANK", (2 * pod.index() + local).to_string()).env("LOCAL_WORLD_SIZE", "2");
            worker.env("LOCAL_RANK", local.to_string()).spawn().unwrap()
        });
        assert_eq!(workers.map(|mut it| it.wait().unwrap().success()), [true; 2]);
    });
}
