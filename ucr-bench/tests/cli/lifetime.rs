//! How a run ends when something ends it.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucr_testkit::{DEADLINE, Process, Ranks, eventually};

use crate::{command, expect, run};

const ENDLESS: &str = "--sizes 4k -i 1000000000000";

fn await_header(process: &Process) {
    eventually("the header appears", || process.stdout().contains("# Size") || process.has_ended());
}

fn proc_file(pid: i32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

/// A running benchmark and its ranks' pids.
fn launch(scenario: &str, test: &str, size: usize) -> (Process, Vec<Pid>) {
    let launcher =
        Process::spawn(scenario, command(&format!("ucr-bench {test} -n {size} {ENDLESS}")));
    await_header(&launcher);
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
    let parent = format!("\nPPid:\t{}\n", launcher.pid());
    let children: Vec<i32> =
        pids.filter(|&pid| proc_file(pid, "status").contains(&parent)).collect();
    let find = |rank| {
        let named = |&&pid: &&i32| proc_file(pid, "comm") == format!("ucr-bench:{rank}\n");
        Pid::from_raw(*children.iter().find(named).expect("a rank is missing")).unwrap()
    };
    let ranks = (0..size).map(find).collect();
    (launcher, ranks)
}

/// Call this before `Process::wait`, which would kill what is left.
fn await_all_gone(launcher: &Process, ranks: &[Pid]) {
    let gone = |pid: &Pid| {
        let status = proc_file(pid.as_raw_pid(), "status");
        status.is_empty() || status.contains("State:\tZ")
    };
    eventually("no process is left", || launcher.has_ended() && ranks.iter().all(gone));
}

fn cpus(pid: Option<Pid>) -> Vec<usize> {
    let allowed = sched_getaffinity(pid).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

#[test]
fn ranks_are_pinned_in_turn_within_the_allowed_cpus() {
    let allowed = cpus(None);
    let last = allowed.len() - 1;
    for (scenario, allowed) in
        [("none", &allowed[..]), (&format!("one-cpu={last}"), &allowed[last..])]
    {
        let (_launcher, ranks) = launch(scenario, "bcast", 3);
        for (&rank, &cpu) in ranks.iter().zip(allowed.iter().cycle()) {
            assert_eq!(cpus(Some(rank)), [cpu]);
        }
    }
}

#[test]
fn the_launcher_names_a_lost_rank_and_ends_the_others() {
    for (test, size, lost) in [("bw", 2, 1), ("latency", 2, 0), ("allreduce", 4, 2)] {
        let (launcher, ranks) = launch("none", test, size);
        kill_process(ranks[lost], Signal::KILL).unwrap();
        await_all_gone(&launcher, &ranks);
        let finished = expect(1, launcher);
        let named = [format!("lost rank {lost}"), format!("rank {lost} is lost")];
        assert!(named.iter().any(|name| finished.stderr.contains(name)), "{finished}");
    }
}

#[test]
fn a_failed_rank_says_why_although_its_partner_notices_first() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut of_rank_zero = CpuSet::new();
    of_rank_zero.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
    let line = "UCR_TLS=sm ucr-bench quiet_latency --quiet-lane tcp";
    let runs = thread::spawn(move || [(); 12].map(|()| run(1, line)));
    // Keeping its CPU busy delays rank 0 between leaving the job and printing.
    sched_setaffinity(None, &of_rank_zero).unwrap();
    while !runs.is_finished() {}
    for finished in runs.join().unwrap() {
        assert!(finished.stderr.contains("cannot add a peer on tcp"), "{finished}");
    }
}

#[test]
fn a_rank_started_by_hand_names_its_lost_partner() {
    for (test, lost) in [
        ("latency", 0),
        ("latency --any-source", 1),
        ("bw", 0),
        ("bw --any-source", 0),
        ("quiet_latency", 0),
        ("bibw", 1),
        ("am_latency", 1),
        ("put_bw", 1),
        ("get_latency", 0),
    ] {
        let line = format!("ucr-bench {test} {ENDLESS}");
        let mut group = Ranks::new(2).job().spawn(|_| command(&line));
        await_header(&group.processes[0]);
        group.processes[lost].signal(libc::SIGKILL);
        let survivor = expect(1, group.processes.remove(1 - lost));
        assert!(survivor.stderr.contains(&format!("rank {lost}")), "{test}: {survivor}");
        assert!(survivor.stderr.contains("lost"), "{test}: {survivor}");
    }
}

#[test]
fn a_killed_launcher_leaves_no_rank_behind() {
    let (launcher, ranks) = launch("none", "latency", 2);
    launcher.signal(libc::SIGKILL);
    await_all_gone(&launcher, &ranks);
}

#[test]
fn ctrl_c_ends_everything_quietly() {
    let (launcher, ranks) = launch("none", "bw", 2);
    kill_process_group(Pid::from_raw(launcher.pid()).unwrap(), Signal::INT).unwrap();
    await_all_gone(&launcher, &ranks);
    let finished = launcher.wait(DEADLINE);
    assert_eq!((finished.status.signal(), &*finished.stderr), (Some(libc::SIGINT), ""));
}

#[test]
fn a_closed_pipe_ends_a_run_quietly() {
    // More rows than a pipe holds, so that the run cannot end before the pipe is closed.
    let line = format!("ucr-bench latency -i 1 -x 0 --sizes {}", ["1"; 10_000].join(","));
    let mut child = command(&line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("1 ")));
    drop(lines);
    let benchmark = child.wait_with_output().unwrap();

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let info = command("ucr-info -e").stdout(writer).output().unwrap();
    for output in [benchmark, info] {
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    for line in ["ucr-info", "ucr-bench latency -m 1"] {
        let full = fs::File::create("/dev/full").unwrap();
        let output = command(line).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write"), "{output:?}");
    }
}
