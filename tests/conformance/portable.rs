//! One worker on several threads, by way of `Portable`.

use std::sync::Mutex;
use std::thread;

use ucr::{Lane, Match, Portable};
use ucr_testkit::pattern;

use crate::lanes::{message_lane, ranks, scaled};
use crate::support::{LARGE, Member, Pair, SMALL, carried, finish, verify};

between_processes!(
    operations_stay_in_flight_when_a_worker_moves,
    threads_share_a_worker_in_a_mutex
);

fn operations_stay_in_flight_when_a_worker_moves(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let Pair { member: Member { worker, .. }, peer } = Pair::join(rank);
        // SAFETY: these are all of the worker's handles, and the requests go into the vector.
        let mut all = unsafe { Portable::new((worker, peer, Vec::new())) };
        for tag in 0..4 {
            let turn = move || {
                let (worker, peer, started) = &mut *all;
                for (send, receive) in std::mem::take(started) {
                    verify(receive, tag - 1, LARGE);
                    finish([send]);
                }
                if tag < 3 {
                    let receive = worker.irecv(Match::tag(tag), Vec::with_capacity(LARGE));
                    started.push((peer.isend(tag, pattern(tag, LARGE)), receive));
                }
                all
            };
            all = thread::spawn(turn).join().unwrap();
        }
        rank.barrier_while(|| _ = all.0.progress().unwrap());
    });
}

fn threads_share_a_worker_in_a_mutex(lane: Lane) {
    const THREADS: u64 = 3;
    for has_service in ["n", "y"] {
        ranks(lane, 2).env("UCR_SERVICE_THREAD", has_service).run(|rank| {
            let Pair { member: Member { worker, .. }, peer } = Pair::join(rank);
            // SAFETY: these are all of the worker's handles, and no other outlives a hold of the mutex.
            let shared = Mutex::new(unsafe { Portable::new((worker, peer)) });
            let rounds = scaled(lane, 200) as u64;
            let has_received = |tag| {
                let both = shared.lock().unwrap();
                let Some(message) = both.0.claim(Match::tag(tag)).unwrap() else { return false };
                verify(message.irecv(Vec::with_capacity(SMALL)), tag, SMALL);
                true
            };
            let converse = |first: u64| {
                for tag in first..first + rounds {
                    shared.lock().unwrap().1.send(tag, &pattern(tag, SMALL)).unwrap();
                    while !has_received(tag) {
                        thread::yield_now();
                    }
                }
            };
            thread::scope(|scope| {
                (0..THREADS).for_each(|index| _ = scope.spawn(move || converse(index * rounds)));
            });
            let (worker, peer) = shared.into_inner().unwrap().into_inner();
            assert_eq!(carried(&peer, message_lane(lane)), (2 * THREADS * rounds) as usize * SMALL);
            rank.barrier_while(|| _ = worker.progress().unwrap());
        });
    }
}
