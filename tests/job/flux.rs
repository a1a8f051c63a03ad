//! Flux, which no package provides here. A thread plays its PMI server, with the replies that
//! flux-core's gives.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::{fs, thread};

use ucr::{ErrorKind, Job, Launcher};
use ucr_testkit::{Rank, Ranks};

use crate::launches::{below, with};
use crate::{assert_says, count_ranks};

const TASK: &str =
    "FLUX_JOB_ID=f1 FLUX_TASK_RANK=@ FLUX_JOB_SIZE=2 PMI_RANK=@ PMI_SIZE=2 PMI_FD=40";

/// Joins while this thread serves the rank. The barrier ends with `code`, or never.
fn join(rank: &Rank, code: Option<i32>, then: fn(ucr::Result<Job>)) {
    let (client, server) = UnixStream::pair().unwrap();
    // SAFETY: nothing owns descriptor 40.
    unsafe { libc::dup2(client.as_raw_fd(), 40) };
    let hang_up = server.try_clone().unwrap();
    let joiner = thread::spawn(move || {
        let outcome = Job::from_env();
        hang_up.shutdown(std::net::Shutdown::Both).unwrap();
        then(outcome);
    });
    for request in BufReader::new(&server).lines().map(Result::unwrap) {
        let field = |key| request.split(' ').find_map(|word| word.strip_prefix(key)).unwrap();
        let entry = || rank.directory().join(field("key="));
        let reply = match field("cmd=") {
            "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".to_owned(),
            "get_my_kvsname" => "my_kvsname rc=0 kvsname=f1".to_owned(),
            "put" => {
                fs::write(entry(), field("value=")).map(|()| "put_result rc=0".into()).unwrap()
            }
            "get" => format!("get_result rc=0 value={}", fs::read_to_string(entry()).unwrap()),
            "publish_name" => "publish_result rc=-1 msg=command not implemented".to_owned(),
            "lookup_name" => "lookup_result rc=-1 msg=command not implemented".to_owned(),
            "barrier_in" => {
                let Some(code) = code else { continue };
                rank.barrier();
                format!("barrier_out rc={code}")
            }
            other => panic!("unexpected request {other}"),
        };
        writeln!(&server, "cmd={reply}").unwrap();
    }
    joiner.join().unwrap();
}

fn tasks() -> Ranks {
    (0..2).fold(Ranks::new(2), |ranks, index| with(ranks, index, index, TASK))
}

#[test]
fn its_tasks_make_a_job() {
    tasks().run(|rank| {
        join(rank, Some(0), |job| {
            let job = job.unwrap();
            assert_eq!((job.launcher(), count_ranks(&job)), (Launcher::Pmi, 2));
        });
    });
}

#[test]
fn a_barrier_that_fails_is_an_error() {
    tasks().run(|rank| {
        join(rank, Some(-1), |job| {
            assert_says(&job.unwrap_err(), "failed with `cmd=barrier_out rc=-1`")
        });
    });
}

#[test]
fn without_a_name_service_a_timeout_blames_no_rank() {
    tasks().env("UCR_JOIN_TIMEOUT", "500ms").run(|rank| {
        join(rank, None, |job| {
            let error = job.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_says(&error, "does not say which");
        });
    });
}

#[test]
fn a_batch_script_is_a_job_of_one_although_its_broker_is_a_task() {
    below(
        TASK,
        |child| {
            fs::write("/proc/self/comm", "flux-broker-0").unwrap();
            TASK.split(' ').fold(child, |child, it| child.env_remove(it.split('=').next().unwrap()))
        },
        || assert_eq!(Job::from_env().unwrap().size(), 1),
    );
}
