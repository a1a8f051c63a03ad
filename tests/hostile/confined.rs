//! With default settings, every confinement keeps the payload on shared memory or cma.

use std::fs;

use ucr::{Cause, Endpoint, Job, Lane, Match};
use ucr_testkit::{ALL_AT_ONCE, Ranks, SCENARIOS, pattern};

use crate::common::cause;
use crate::support::{carried, finish, verify};

const MIB: usize = 1 << 20;
/// Messages of each size that are under way at once.
const IN_FLIGHT: usize = 4;
const LOCAL: &[Lane] = &[Lane::Mm, Lane::Cma];
/// These have tests of their own: they need root, or a directory to meet in.
const SPECIAL: [&str; 3] = ["other-uid", "netns", "no-net"];

fn ordinary_scenarios() -> impl Iterator<Item = &'static str> {
    SCENARIOS.iter().map(|scenario| scenario.0).filter(|name| !SPECIAL.contains(name))
}

/// Joins `ranks` as a job, and streams every power of two up to `largest`, first one way and then
/// both. `lanes` and no other must carry the bytes. Rank 0 then shows its endpoint to `inspect`.
fn stream(ranks: Ranks, largest: usize, lanes: &[Lane], inspect: fn(&Endpoint)) {
    ranks.job().run(|rank| {
        let job = Job::from_env().unwrap();
        let peer = job.endpoint(1 - job.rank()).unwrap();
        for both_ways in [false, true] {
            let (sends, receives) = (both_ways || job.rank() == 0, both_ways || job.rank() == 1);
            for len in (0..=largest.ilog2()).map(|power| 1 << power) {
                let tags = |plays: bool| (0..IN_FLIGHT as u64).filter(move |_| plays);
                let post =
                    |tag| (tag, job.worker().irecv(Match::tag(tag), Vec::with_capacity(len)));
                let posted = Vec::from_iter(tags(receives).map(post));
                finish(Vec::from_iter(tags(sends).map(|tag| peer.isend(tag, pattern(tag, len)))));
                posted.into_iter().for_each(|(tag, receive)| verify(receive, tag, len));
            }
        }
        let used = peer.lanes();
        assert_eq!(used.message, Some(lanes[0]), "{used}");
        let total = |lanes: &[Lane]| lanes.iter().map(|&lane| carried(&peer, lane)).sum::<usize>();
        assert_eq!(
            total(lanes),
            total(&[Lane::Loopback, Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp]),
            "{used}"
        );
        assert!(total(lanes) >= 3 * IN_FLIGHT * (2 * largest - 1), "{used}");
        if job.rank() == 0 {
            inspect(&peer);
        }
        rank.barrier_while(|| _ = job.worker().progress().unwrap());
    });
}

fn assert_local(first: &str, second: &str) {
    stream(Ranks::new(2).confine(0, first).confine(1, second), MIB, LOCAL, |_| {});
}

fn assert_local_on_either_side_and_both(scenario: &str) {
    for (first, second) in [(scenario, scenario), (scenario, "none"), ("none", scenario)] {
        assert_local(first, second);
    }
}

#[test]
fn each_scenario_on_both_sides() {
    ordinary_scenarios().for_each(|scenario| assert_local(scenario, scenario));
}

#[test]
fn each_scenario_on_the_sender_alone() {
    ordinary_scenarios().for_each(|scenario| assert_local(scenario, "none"));
}

#[test]
fn each_scenario_on_the_receiver_alone() {
    ordinary_scenarios().for_each(|scenario| assert_local("none", scenario));
}

#[test]
fn all_scenarios_at_once() {
    assert_local_on_either_side_and_both(ALL_AT_ONCE);
    assert_local_on_either_side_and_both("no-memfd,tiny-shm=64,low-nofile");
}

fn random_combinations(seeds: std::ops::Range<u64>, names: &[&str]) {
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let [first, second] = [(); 2].map(|()| {
            let count = random.usize(2..7);
            random.choose_multiple(names.iter().copied(), count).join(",")
        });
        assert_local(&first, &second);
    }
}

#[test]
fn different_combinations_on_each_side() {
    random_combinations(0..12, &ordinary_scenarios().collect::<Vec<_>>());
}

#[test]
#[ignore = "needs root"]
fn other_users_alone_and_in_combinations() {
    assert_local_on_either_side_and_both("other-uid");
    assert_local_on_either_side_and_both("other-uid,no-memfd");
    assert_local_on_either_side_and_both(&format!("other-uid,{ALL_AT_ONCE}"));
    random_combinations(
        100..140,
        &ordinary_scenarios().chain(["other-uid"; 4]).collect::<Vec<_>>(),
    );
}

#[test]
#[ignore = "needs root and iproute2"]
fn network_namespaces_use_a_shared_directory_or_else_tcp() {
    for scenario in ["none", "container,other-uid,seccomp-kill,low-nofile"] {
        let ranks = Ranks::new(2).hosts(&[0, 1]).confine_all(scenario);
        stream(ranks.clone(), 4 * MIB, &[Lane::Tcp], |_| {});
        stream(ranks.socket_dir(), 4 * MIB, LOCAL, |_| {});
    }
}

#[test]
#[ignore = "needs Yama at scope 1, 2 or 3, which .ci/hostile sets in a virtual machine"]
fn yama_keeps_the_payload_on_shared_memory() {
    assert_ne!(fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap().trim(), "0");
    stream(Ranks::new(2), MIB, &[Lane::Mm], |peer| {
        assert_eq!(cause(peer, Lane::Cma), Cause::PtraceScope);
    });
}
