//! Waiting under a cgroup's quota of CPU time.

use std::fs;
use std::time::{Duration, Instant};

use ucr::{Context, Job};
use ucr_testkit::{Rank, Ranks, eventually, vm};

use crate::common::Warnings;

/// Moves the ranks below a group that has a fifth of a CPU.
fn join_group(rank: &Rank, name: &str) {
    vm::shell(&format!(
        "cd /tmp/quota; mkdir -p {name}/task; echo 20000 100000 >{name}/cpu.max
         echo {} >{name}/task/cgroup.procs",
        std::process::id()
    ));
    rank.barrier();
}

fn sleeps() -> u64 {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

/// How many warnings of the quota all ranks together have given.
fn count(rank: &Rank, warnings: &Warnings) -> u8 {
    let own = warnings.so_far().iter().filter(|it| it.contains("has a CPU quota of 0.2")).count();
    rank.allgather(&[own as u8]).concat().iter().sum()
}

#[test]
#[ignore = "needs a cgroup, which .ci/hostile makes in a virtual machine"]
fn a_quota_that_runs_out_makes_short_waits_sleep_and_is_mentioned_once() {
    vm::shell(
        "[ -d /tmp/quota ] && exit; mkdir /tmp/quota; mount -t cgroup2 none /tmp/quota
         echo +cpu >/tmp/quota/cgroup.subtree_control; chmod 777 /tmp/quota",
    );
    Ranks::new(2).run(|rank| {
        join_group(rank, "alone");
        let (warnings, context) = (Warnings::collect(), Context::new().unwrap());
        let worker = context.worker().unwrap();
        while count(rank, &warnings) == 0 {
            (0..100_000).for_each(|_| _ = worker.progress().unwrap());
        }
        assert_eq!(count(rank, &warnings), 1);
        if !warnings.so_far().iter().any(|it| it.contains("CPU quota")) {
            // This rank keeps spinning, and so notices too, while the other holds the claim.
            let until = Instant::now() + Duration::from_millis(600);
            while Instant::now() < until {
                worker.progress().unwrap();
            }
            rank.barrier();
            return assert_eq!(count(rank, &warnings), 1);
        }
        rank.barrier();
        // Waits as short as these would now only yield, if ucr had not learnt of the quota.
        fs::write("/tmp/quota/alone/cpu.max", "max").unwrap();
        eventually("most waits sleep", || {
            let before = sleeps();
            for _ in 0..400 {
                _ = worker
                    .progress_until(Some(Instant::now() + Duration::from_micros(900)), || false);
            }
            sleeps() - before >= 200
        });
        assert_eq!(count(rank, &warnings), 1);
    });
    Ranks::new(3).job().run(|rank| {
        join_group(rank, "job");
        let (warnings, _job) = (Warnings::collect(), Job::from_env().unwrap());
        assert_eq!(count(rank, &warnings), 1);
    });
}
