//! Help, mistakes and the log.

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
fn buffers_that_cannot_be_had_are_an_error() {
    for memory in ["heap", "ucr"] {
        let line = format!("ucr-bench bw --sizes 1000000000G -b multiple --memory {memory}");
        assert!(run(1, &line).stderr.contains("bytes"));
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
