//! The service thread as a part of its process: signals, CPU time, descriptors, `fork` and seccomp.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use ucr::{Access, Context, ErrorKind, Key, Lane, Match, SendMode};
use ucr_testkit::{Ranks, Verdict, check, deny, eventually, fork, pattern, reap, usage};

use crate::common::{LOCAL_LANES, using};
use crate::support::packs::Packed;
use crate::support::posts::Posts;
use crate::support::{LARGE, MOMENT, Pair, SMALL, carried, kind};

fn served(tls: &str, size: usize) -> Ranks {
    using(tls, size).env("UCR_SERVICE_THREAD", "y")
}

fn service_threads() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let name = |task: &PathBuf| fs::read_to_string(task.join("comm")).unwrap_or_default();
    tasks.filter(|task| name(task).trim() == "ucr-service").collect()
}

/// A field of the service thread's `status`.
fn status(field: &str) -> String {
    eventually("the thread has its name", || service_threads().len() == 1);
    let text = fs::read_to_string(service_threads()[0].join("status")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
}

/// Waits for a spell in which the service thread neither wakes nor runs. One that polls has none.
fn await_rest() {
    eventually("the service thread rests", || {
        let (switches, time) = (status("voluntary_ctxt_switches:"), usage::cpu_time());
        thread::sleep(Duration::from_millis(200));
        status("voluntary_ctxt_switches:") == switches
            && usage::cpu_time() - time < Duration::from_millis(5)
    });
}

#[test]
fn the_service_thread_takes_no_signal_and_ends_with_its_context() {
    served("sm", 1).run(|_| {
        let (own_mask, context) = (usage::status("SigBlk"), Context::new().unwrap());
        let blocked = u64::from_str_radix(&status("SigBlk:"), 16).unwrap();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGALRM, libc::SIGUSR1] {
            assert_eq!(blocked >> (signal - 1) & 1, 1, "signal {signal}");
        }
        assert_eq!(usage::status("SigBlk"), own_mask);
        let worker = context.worker().unwrap();
        drop(context);
        assert_eq!(service_threads().len(), 1);
        drop(worker);
        eventually("the thread has ended", || service_threads().is_empty());
    });
}

#[test]
fn a_worker_that_was_being_served_leaves_no_descriptor() {
    served("sm", 1).run(|_| {
        let context = Context::new().unwrap();
        let before = usage::descriptors();
        let worker = context.worker().unwrap();
        await_rest();
        drop(worker);
        eventually("its descriptors are closed", || usage::descriptors() == before);
    });
}

#[test]
fn the_service_thread_rests_while_it_has_nothing_to_do() {
    for (tls, _) in LOCAL_LANES {
        served(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            pair.exchange(&pair.peer);
            await_rest();

            // The peer waits for bytes that only the sender's own thread may pack.
            let (posts, source) = (Posts::new(&pair.worker), Packed::of(pattern(1, LARGE)));
            let message = (1, LARGE, SendMode::Standard);
            let send = pair.sends().then(|| posts.send_packed(&pair.peer, message, source));
            rank.barrier();
            if pair.receives() {
                pair.expect(1, LARGE);
            }
            await_rest();
            posts.finish(send);

            pair.sync();
            await_rest();
            while !pair.worker.arm().unwrap() {
                pair.progress();
            }
            await_rest();

            // Nobody answers the descriptor, which so stays readable.
            pair.worker.waker().unwrap().wake();
            await_rest();
            rank.barrier();
        });
    }
}

/// Rank 0 puts into a window of rank 1, which makes no call meanwhile.
fn put_unattended(pair: &Pair, lane: Lane) {
    if pair.sends() {
        let remote = pair.peer.open(&Key::from_bytes(&pair.rank.hear(1)).unwrap()).unwrap();
        remote.put(0, &pattern(1, LARGE)).unwrap();
        assert!(carried(&pair.peer, lane) >= LARGE);
        return pair.rank.tell(1, &[]);
    }
    let window = pair.worker.expose(vec![0_u8; LARGE], Access::all()).unwrap();
    pair.rank.tell(0, &window.key().to_bytes());
    pair.rank.hear(0);
    check(1, &window.revoke());
}

#[test]
fn a_forked_child_can_drop_all_that_is_served() {
    served("mm", 2).run(|rank| {
        let pair = Pair::join(rank);
        let region = pair.worker.context().region(SMALL, Access::all()).unwrap();
        let receive = pair.worker.irecv(Match::tag(1), vec![0_u8; SMALL]);
        thread::sleep(MOMENT);
        let mut all = Some((pair, region, receive));
        let child = fork(|| {
            let (pair, ..) = &all.take().unwrap();
            assert_eq!(kind(pair.worker.progress()), ErrorKind::Forked);
        });
        assert_eq!(reap(child), 0);
        put_unattended(&all.unwrap().0, Lane::Mm);
    });
}

#[test]
fn service_goes_on_without_membarrier() {
    let refusal = Verdict::Errno(libc::EPERM);
    for (verdict, is_early) in [(Verdict::Kill, true), (refusal, true), (refusal, false)] {
        served("mm", 2).run(|rank| {
            is_early.then(|| deny(&[libc::SYS_membarrier], verdict));
            let pair = Pair::join(rank);
            deny(&[libc::SYS_membarrier], verdict);
            put_unattended(&pair, Lane::Mm);
            pair.exchange(&pair.peer);
            put_unattended(&pair, Lane::Mm);
            pair.sync();
        });
    }
}
