//! Help, mistakes and the log.

use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use ucr_testkit::Ranks;

use crate::{command, expect, run, run_in};

#[test]
fn help_lists_tests_examples_and_exit_codes() {
    let help = run(0, "ucr-bench --help").stdout;
    assert!(
        ["mbw_mr", "alltoall", "Examples", "Exit codes"].iter().all(|word| help.contains(word))
    );
    assert!(run(0, "ucr-info -h").stdout.contains("Exit codes"));
    assert!(run(2, "ucr-bench").stderr.contains("Usage"));
}

#[test]
fn a_mistake_is_named_once_before_anything_runs() {
    for (line, named) in [
        ("ucr-bench latncy", "'latency'"),
        ("ucr-bench bw -m 8:4", "MIN is larger"),
        ("ucr-bench bw -m 4q", "not a size"),
        ("ucr-bench bw -i 0", "--iterations"),
        ("ucr-bench bw -W 0", "--window-size"),
        ("ucr-bench bw -t nan", "seconds"),
        ("ucr-bench barrier -n 100000", "1024"),
        ("ucr-bench latency -n 3", "exactly 2 ranks"),
        ("ucr-bench mbw_mr -n 3", "even number"),
        ("ucr-bench allreduce -m 2", "multiples of 4"),
        ("ucr-bench bw --local-peers 1025", "0..=1024"),
        ("ucr-bench bw --held many", "--held"),
        ("ucr-bench bw --stretch 0", "--stretch"),
        ("ucr-bench barrier --tcp-peers 1", "--tcp-peers 1 does not apply to barrier"),
        ("ucr-bench am_latency --any-source", "--any-source does not apply"),
        ("ucr-bench latency --quiet-lane tcp", "--quiet-lane does not apply"),
        ("ucr-bench quiet_latency --quiet-peers 0", "1..=1024"),
        ("ucr-bench quiet_latency -c", "-c does not apply"),
        ("ucr-bench shared_memory -t 1", "-t does not apply"),
        ("ucr-bench scan --sizes 6", "multiples of 4"),
        ("ucr-bench bcast latency -n 3", "latency needs exactly 2 ranks"),
        ("ucr-bench bcast --num-test-calls 1", "--num-test-calls does not apply"),
        ("ucr-bench bw -z50,101", "not a whole percentile"),
        ("ucr-bench bw --vary TSL=sm,tcp", "did you mean UCR_TLS?"),
        ("ucr-bench bw --vary TLS=sm,tpc", "\"tpc\" is not a lane"),
        ("ucr-bench bw --vary TLS", "a setting and its values"),
        ("ucr-bench bw --vary TLS=sm", "two values or more"),
        ("ucr-bench bw --vary TLS=sm,", "is empty"),
        ("ucr-bench bw --vary TLS=sm,tcp --vary tls=mm,tcp", "UCR_TLS twice"),
        ("ucr-bench bw --vary SIZE=2,4", "how the ranks meet"),
        ("ucr-bench bw --vary CMA_PTRACER=y,n", "a whole process"),
        ("ucr-bench bw --vary IB_SL=0,1,2,3,4 --vary MAX_RAILS=1,2,3,4", "at most 16"),
        ("ucr-bench bw --vary INSPECT=y,n", "a whole process"),
        ("ucr-bench bw --vary MAX_RAILS=8,16", "both come to 8"),
        ("ucr-bench bw --vary RNDV_THRESH=32M,inf", "both come to"),
        ("ucr-bench alltoall shared_memory", "name it first"),
        ("ucr-bench bw --rounds 0", "1..=10000"),
        ("ucr-bench shared_memory --vary TLS=sm,mm", "--vary does not apply"),
        ("ucr-bench bw --svg /nowhere/bw.svg", "cannot write /nowhere/bw.svg"),
        ("ucr-bench bw bibw --svg bw.svg", "draws one test"),
        ("ucr-info -n 2", "required arguments"),
        ("UCR_TLS=mm,tpc ucr-bench bw", "\"tpc\" is not a lane"),
        ("UCR_PEER_TIMEOUT=soon ucr-info", "UCR_PEER_TIMEOUT"),
    ] {
        let finished = run(2, line);
        assert_eq!(finished.stderr.matches(named).count(), 1, "{finished}");
        assert_eq!(finished.stdout, "");
    }
}

#[test]
fn what_cannot_fit_is_refused_once_before_any_row() {
    // Each of these sizes fits once, but not as often as its test and its ranks need it.
    let part = |count: usize| ucr::Headroom::measure().bytes() / count / 4 * 4;
    for arguments in [
        "bw --sizes 1000000000G -b multiple --memory ucr".to_string(),
        "latency -m 1000000G".into(),
        "bw -c -W 1048576 -m 1G".into(),
        "latency -m 8 -z -i 1000000000000000".into(),
        format!("get_bw -W 1000 --sizes 8,{}", part(500)),
        format!("alltoall -n 64 --sizes 8,{}", part(500)),
    ] {
        let finished = run(2, &format!("ucr-bench {arguments}"));
        assert_eq!(finished.stderr.matches("bytes do not fit").count(), 1, "{finished}");
        assert_eq!(finished.stdout, "");
    }
}

#[test]
fn every_rank_refuses_what_one_has_no_address_space_for() {
    let mut group = Ranks::new(2).job().spawn(|rank| {
        let mut command = command("ucr-bench latency --sizes 8,200M");
        let limit = Rlimit { current: Some(300 << 20), maximum: None };
        if rank == 1 {
            // SAFETY: the closure only makes one system call.
            unsafe { command.pre_exec(move || Ok(setrlimit(Resource::As, limit)?)) };
        }
        command
    });
    for rank in group.processes.drain(..) {
        let finished = expect(2, rank);
        assert!(finished.stderr.contains("RLIMIT_AS") && finished.stdout.is_empty(), "{finished}");
    }
}

#[test]
fn local_ranks_without_loopback_are_refused_instead_of_waiting() {
    assert!(run_in("no-net", 1, "ucr-bench latency").stderr.contains("cannot use loopback"));
}

#[test]
fn ranks_with_different_arguments_refuse_instead_of_waiting() {
    let line = |rank| format!("ucr-bench latency -i {}", rank + 1);
    let mut group = Ranks::new(2).job().spawn(|rank| command(&line(rank)));
    for rank in group.processes.drain(..) {
        assert!(expect(2, rank).stderr.contains("runs another test"));
    }
}

#[test]
fn warnings_go_to_standard_error_by_log_level() {
    for program in ["ucr-info -v", "ucr-bench latency -m 1 -i 1"] {
        let warned = run(0, &format!("UCR_TSL=tcp {program}"));
        assert!(warned.stderr.contains("did you mean UCR_TLS?"), "{warned}");
        assert!(!warned.stdout.contains("UCR_TSL"), "{warned}");
        assert_eq!(run(0, &format!("UCR_LOG_LEVEL=Error UCR_TSL=tcp {program}")).stderr, "");
        assert_eq!(run(0, program).stderr, "");
    }
}
