//! Missing files, missing system calls, few descriptors and few CPUs.

use std::time::{Duration, Instant};

use libc::{ENOSYS, EPERM};
use ucr::{Context, ErrorKind, Lane, Match};
use ucr_testkit::{CMA_CALLS, Ranks, Verdict, deny, deny_when, fill, fork, reap, usage};

use crate::common::{LOCAL_LANES, Warnings, preferring_cma, using};
use crate::descriptors::hoard;
use crate::support::{LARGE, Member, Pair, SMALL, carried, finish, kind};

#[test]
fn a_bare_system_works_quietly() {
    for scenario in [
        "private-shm",
        "tiny-shm=4",
        "no-shm",
        "no-proc,no-sys",
        "no-memfd",
        "no-memfd,tiny-shm=4",
        "no-memfd,no-shm,no-proc,no-sys,container,low-nofile,low-memlock=0,seccomp-kill",
    ] {
        Ranks::new(2).confine_all(scenario).run(|rank| {
            let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
            pair.exchange(&pair.peer);
            assert_eq!(
                carried(&pair.peer, Lane::Mm) + carried(&pair.peer, Lane::Cma),
                2 * (SMALL + LARGE)
            );
            warnings.assert_none();
            pair.sync();
        });
    }
}

#[test]
fn separate_networks_or_none_share_memory_through_a_directory() {
    for scenario in ["netns,container", "no-net"] {
        Ranks::new(2).confine_all(scenario).socket_dir().run(|rank| {
            let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
            pair.exchange(&pair.peer);
            assert_eq!(pair.peer.lanes().message, Some(Lane::Mm));
            warnings.assert_none();
            pair.sync();
            drop(pair);
            rank.barrier();
            assert_eq!(rank.directory().read_dir().unwrap().count(), 0);
        });
    }
}

#[test]
fn when_nothing_reaches_the_peer_the_error_lists_each_lane() {
    Ranks::new(2).confine_all("netns").run(|rank| {
        let member = Member::join(rank);
        let peer = member.worker.connect(&member.addresses[1 - rank.index()]);
        let error = peer.and_then(|peer| peer.send_sync(1, b"hello")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        for word in ["mm:", "tcp:", "UCR_SOCKET_DIR"] {
            assert!(error.to_string().contains(word), "{error}");
        }
        member.sync();
    });
}

/// The first advice that Linux 4.4 lacks; all that are newer have higher numbers.
const MADV_WIPEONFORK: u32 = 18;
const SO_PEERPIDFD: u32 = 77;

#[test]
fn a_missing_system_call_costs_only_a_feature() {
    fn without_membarrier(verdict: Verdict) {
        deny(&[libc::SYS_membarrier], verdict);
    }
    fn without_pidfds(verdict: Verdict) {
        deny(&[libc::SYS_pidfd_open], verdict);
        deny_when(libc::SYS_getsockopt, 2, SO_PEERPIDFD, Verdict::Errno(libc::ENOPROTOOPT));
    }
    fn without_new_advice() {
        deny_when(libc::SYS_madvise, 2, MADV_WIPEONFORK, Verdict::Errno(libc::EINVAL));
    }
    let removals: [fn(); 9] = [
        || without_membarrier(Verdict::Errno(ENOSYS)),
        || without_membarrier(Verdict::Kill),
        || without_pidfds(Verdict::Errno(ENOSYS)),
        || without_pidfds(Verdict::Kill),
        || deny(&[libc::SYS_memfd_create], Verdict::Errno(EPERM)),
        || deny(CMA_CALLS, Verdict::Errno(ENOSYS)),
        || deny(&[libc::SYS_epoll_pwait2], Verdict::Errno(ENOSYS)),
        without_new_advice,
        || {
            without_membarrier(Verdict::Errno(ENOSYS));
            without_pidfds(Verdict::Errno(ENOSYS));
            without_new_advice();
            deny(&[libc::SYS_memfd_create, libc::SYS_epoll_pwait2], Verdict::Errno(ENOSYS));
            deny(CMA_CALLS, Verdict::Errno(ENOSYS));
        },
    ];
    for (remove, affected) in removals.into_iter().flat_map(|remove| [(remove, 1), (remove, 2)]) {
        preferring_cma(2).run(|rank| {
            (rank.index() < affected).then(remove);
            let pair = Pair::join(rank);
            assert_eq!(pair.peer.lanes().message, Some(Lane::Mm));
            pair.exchange(&pair.peer);
            let mut buf = pair.worker.context().alloc(LARGE).unwrap();
            fill(1, &mut buf);
            let send = pair.peer.isend(1, buf);
            pair.expect(1, LARGE);
            finish([send]);
            wake_one_another(&pair, 6, 4000);
            assert_eq!(
                reap(fork(|| assert_eq!(kind(pair.worker.progress()), ErrorKind::Forked))),
                0
            );
            pair.sync();
            if rank.index() == 1 {
                rank.kill(1);
            }
            assert_eq!(kind(pair.peer.closed().wait().0), ErrorKind::PeerLost);
        });
    }
}

#[test]
fn probing_without_proc_survives_a_filter_that_kills_for_pidfds() {
    Ranks::new(1).confine_all("no-proc").run(|_| {
        deny(&[libc::SYS_pidfd_open], Verdict::Kill);
        assert_eq!(ucr::Context::new().unwrap().facts().pid_namespace, None);
    });
}

#[test]
fn wake_ups_go_on_when_membarrier_is_lost_mid_run() {
    Ranks::new(2).run(|rank| {
        let pair = Pair::join(rank);
        deny(&[libc::SYS_membarrier], Verdict::Errno(EPERM));
        wake_one_another(&pair, WAKE_ROUNDS, AROUND_SLEEP_US);
        pair.sync();
    });
}

/// A worker's timer makes up for a lost wake-up within a second, which is too late for this many.
const WAKE_ROUNDS: u64 = 1000;
/// A wait sleeps only after a millisecond.
const AROUND_SLEEP_US: u64 = 2500;

/// Plays ping-pong with random pauses, which catch the other side at each step of falling asleep.
fn wake_one_another(pair: &Pair, rounds: u64, longest_pause_us: u64) {
    let mut random = fastrand::Rng::with_seed(pair.rank.index() as u64);
    for round in 0..rounds {
        if round % 2 == pair.rank.index() as u64 {
            let until = Instant::now() + Duration::from_micros(random.u64(..longest_pause_us));
            while Instant::now() < until {}
            pair.peer.send(round, &[0_u8; 0]).unwrap();
        } else {
            pair.expect(round, 0);
        }
    }
}

#[test]
fn a_message_wakes_a_worker_that_is_falling_asleep() {
    for tls in ["mm", "tcp"] {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            wake_one_another(&pair, WAKE_ROUNDS, AROUND_SLEEP_US);
            pair.sync();
        });
    }
}

#[test]
fn an_idle_worker_uses_under_a_hundredth_of_a_core() {
    const IDLE: Duration = Duration::from_secs(1);
    let ranks = Ranks::new(3).env_of(2, "UCR_TLS", "tcp");
    ranks.run(|rank| {
        let member = Member::join(rank);
        let others = (0..3).filter(|&other| other != rank.index());
        let peers: Vec<_> = others.map(|other| member.connect(other)).collect();
        peers.iter().for_each(|peer| member.exchange(peer));
        member.sync();
        let before = usage::cpu_time();
        let result = member.worker.recv_until(Match::any(), &mut [0_u8], Instant::now() + IDLE);
        assert_eq!(kind(result), ErrorKind::TimedOut);
        let used = usage::cpu_time() - before;
        assert!(used < IDLE / 100, "{used:?}");
        member.sync();
    });
}

/// Counts CPU time, which other load does not inflate. Spinning through a time slice costs milliseconds.
#[test]
fn two_ranks_on_one_cpu_do_not_spin_through_their_time_slices() {
    const ROUNDS: u32 = 1000;
    for (tls, _) in LOCAL_LANES {
        using(tls, 2).confine_all("one-cpu").run(|rank| {
            let (pair, before) = (Pair::join(rank), usage::cpu_time());
            wake_one_another(&pair, ROUNDS.into(), 1);
            let each = (usage::cpu_time() - before) / ROUNDS;
            assert!(each < Duration::from_micros(100), "{each:?}");
            pair.sync();
        });
    }
}

fn assert_names_the_limit(error: &ucr::Error) {
    let text = error.to_string();
    assert!(text.contains("ulimit -n") || text.contains("RLIMIT_NOFILE"), "{text}");
}

#[test]
fn running_out_of_descriptors_at_the_start_names_the_limit() {
    Ranks::new(1).confine(0, "low-nofile=32").run(|_| {
        let attempt = |spare| {
            let _hoard = hoard(spare);
            Context::new().and_then(|context| context.worker()).map(drop)
        };
        attempt(0).unwrap_err();
        (0..8)
            .filter_map(|spare| attempt(spare).err())
            .for_each(|error| assert_names_the_limit(&error));
        attempt(8).unwrap();
    });
}

#[test]
fn running_out_of_descriptors_at_wire_up_works_or_names_the_limit_and_never_spins() {
    for (tls, spare, short) in
        ["sm", "tcp"].into_iter().flat_map(|tls| (0..6).map(move |n| (tls, n / 2, n % 2)))
    {
        using(tls, 2).confine(short, "low-nofile=32").run(|rank| {
            let member = Member::join(rank);
            let hoard = (rank.index() == short).then(|| hoard(spare));
            rank.barrier();
            let dial = || member.worker.connect(&member.addresses[1])?.connected().wait().0;
            if rank.index() == 0 {
                if let Err(error) = dial() {
                    assert_names_the_limit(&error);
                }
            } else {
                let before = usage::cpu_time();
                member.linger(Duration::from_millis(150));
                assert!(usage::cpu_time() - before < Duration::from_millis(30));
            }
            drop(hoard);
            member.sync();
            member.exchange(&member.connect(1 - rank.index()));
            member.sync();
        });
    }
}
