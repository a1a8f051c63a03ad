//! Shared handles, whatever their progress thread is doing.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{panic, thread};

use ucr::{Access, Context, ErrorKind, Match, SharedEndpoint, SharedWorker};
use ucr_testkit::{Ranks, eventually, usage};

use crate::common::Warnings;
use crate::support::{MOMENT, kind};

/// Runs `test` with a progress thread that is connected to itself.
fn alone(close_timeout: &str, test: fn(SharedWorker, SharedEndpoint)) {
    Ranks::new(1).env("UCR_CLOSE_TIMEOUT", close_timeout).run(|_| {
        let worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
        let peer = worker.connect(worker.address()).wait().unwrap();
        test(worker, peer);
    });
}

/// Holds the progress thread up until the result is dropped.
fn hold_up(worker: &SharedWorker) -> mpsc::Sender<()> {
    let ((release, released), (entered, inside)) = (mpsc::channel(), mpsc::channel());
    drop(worker.with(move |_| Ok(entered.send(()).map(|()| released.recv()))));
    inside.recv().unwrap();
    release
}

fn queue_a_pause(worker: &SharedWorker) {
    drop(worker.with(|_| {
        thread::sleep(MOMENT);
        Ok(())
    }));
}

#[test]
fn no_drop_waits_for_a_thread_that_is_held_up_and_receives_give_back_in_order() {
    alone("inf", |worker, peer| {
        let window = worker.window(64, Access::all()).wait().unwrap();
        let remote = peer.open(&window.key()).wait().unwrap();
        let listener = worker.listen(([127, 0, 0, 1], 0).into()).wait().unwrap();
        let (arrivals, inbox) = mpsc::channel();
        worker.on_active_message(1, move |message| drop(arrivals.send(message)));
        drop(peer.send_active(1, &[], ""));
        let message = inbox.recv().unwrap();
        let matched: Vec<_> = (0..3).map(|_| worker.recv_vec::<u8>(Match::tag(1))).collect();
        (0..4_u8).for_each(|number| peer.send(1, vec![number]).wait().0.unwrap());
        let posted = (worker.recv(Match::tag(2), vec![0_u8]), listener.accept());

        let held = hold_up(&worker);
        let queued = (worker.recv_vec::<u8>(Match::tag(1)), peer.flush(), worker.clone());
        drop((queued, posted, message, remote, window, listener));
        drop(ucr::ByteStream::new(peer));
        thread::spawn(|| matched.into_iter().rev().for_each(drop)).join().unwrap();
        let later: Vec<_> = (0..4).map(|_| worker.recv_vec::<u8>(Match::tag(1))).collect();
        drop(held);
        let numbers = later.into_iter().flat_map(|receive| receive.wait().unwrap().1);
        assert_eq!(Vec::from_iter(numbers), [0, 1, 2, 3]);
    });
}

#[test]
fn the_last_drops_give_up_on_a_thread_that_waits_for_them_and_it_ends_later() {
    alone("0s", |worker, peer| {
        let (warnings, threads) = (Warnings::collect(), usage::status("Threads"));
        let held = hold_up(&worker);
        drop((worker, peer));
        assert!(warnings.so_far().iter().any(|it| it.contains("held the progress thread up")));
        drop(held);
        eventually("the thread is gone", || usage::status("Threads") != threads);
    });
}

#[test]
fn an_exit_loses_nothing_that_queued_closures_send() {
    const CLOSURES: u64 = 100;
    Ranks::new(2).env("UCR_CLOSE_TIMEOUT", "100s").run(|rank| {
        let worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
        let theirs = &rank.allgather(&worker.address().to_bytes())[1 - rank.index()];
        let peer = worker.connect(&ucr::Address::from_bytes(theirs).unwrap()).wait().unwrap();
        peer.connected().wait().unwrap();
        if rank.index() == 1 {
            let next = || worker.recv_vec::<u8>(Match::any().from(peer.id())).wait().unwrap();
            return (0..CLOSURES).for_each(|tag| assert_eq!(next().0.tag, tag));
        }
        queue_a_pause(&worker);
        for (tag, peer) in (0..CLOSURES).zip(std::iter::repeat(peer)) {
            drop(worker.with(move |_| peer.send(tag, "").wait().0));
        }
    });
}

#[test]
fn queued_closures_that_wait_do_not_grow_the_stack() {
    const CLOSURES: u64 = 20_000;
    type Wait = fn(&SharedWorker, &SharedEndpoint, u64) -> ucr::Result<()>;
    alone("5s", |worker, peer| {
        let waits: [Wait; 3] = [
            |_, peer, _| peer.flush().wait(),
            |worker, _, _| worker.with(|_| Ok(())).wait(),
            // These depend on sends that are queued behind all the closures.
            |worker, _, tag| worker.recv_vec::<u8>(Match::tag(tag)).wait().map(drop),
        ];
        for (round, wait) in (0..).zip(waits) {
            let (held, (started, starts)) = (hold_up(&worker), mpsc::channel());
            let tags = round * CLOSURES..(round + 1) * CLOSURES;
            let queue = |tag: u64| {
                let (own, peer, started) = (worker.clone(), peer.clone(), started.clone());
                worker.with(move |_| {
                    started.send((tag, (&raw const tag).addr())).unwrap();
                    wait(&own, &peer, tag)
                })
            };
            let closures: Vec<_> = tags.clone().map(queue).collect();
            tags.clone().filter(|_| round == 2).for_each(|tag| drop(peer.send(tag, "")));
            drop(held);
            closures.into_iter().for_each(|closure| closure.wait().unwrap());
            let (order, depths): (Vec<_>, BTreeSet<_>) = starts.try_iter().unzip();
            assert!(order.into_iter().eq(tags));
            assert!(depths.last().unwrap() - depths.first().unwrap() < 640 << 10);
        }
    });
}

#[test]
fn a_hundred_closures_can_wait_for_a_later_one_which_keeps_its_place() {
    alone("5s", |worker, peer| {
        let wait =
            |own: SharedWorker| worker.with(move |_| own.recv_vec::<u8>(Match::tag(1)).wait());
        let waiting: Vec<_> = (0..100).map(|_| wait(worker.clone())).collect();
        let sending = peer
            .with(|peer| [1; 100].into_iter().chain([2]).try_for_each(|tag| peer.send(tag, b"a")));
        peer.send(2, "b").wait().0.unwrap();
        sending.wait().unwrap();
        waiting.into_iter().for_each(|closure| drop(closure.wait().unwrap()));
        assert_eq!(worker.recv_vec::<u8>(Match::tag(2)).wait().unwrap().1, b"a");
    });
}

#[test]
fn a_window_outlives_a_closure_that_was_set_aside() {
    alone("5s", |worker, peer| {
        let expose = || worker.expose(vec![7_u8], Access::READ).wait().unwrap();
        let (dropped, revoked) = (expose(), expose());
        for _ in 0..5000 {
            let go_on = worker.recv_vec::<u8>(Match::any());
            drop(worker.with(|_| go_on.wait()));
        }
        let uses = [&dropped, &revoked].map(|window| window.with(|it| Ok(it.len())));
        drop(dropped);
        let revoking = revoked.revoke();
        (0..5000).for_each(|_| drop(peer.send(1, "")));
        assert_eq!(uses.map(|it| it.wait().unwrap()), [1, 1]);
        assert_eq!(revoking.wait().unwrap(), [7]);
    });
}

#[test]
fn waiting_for_a_closure_further_down_the_stack_is_an_error() {
    alone("5s", |worker, peer| {
        let go_on = worker.recv_vec::<u8>(Match::any());
        let first = worker.with(|_| go_on.wait());
        assert_eq!(kind(worker.with(|_| first.wait()).wait()), ErrorKind::InvalidInput);
        peer.send(1, "").wait().0.unwrap();
    });
}

#[test]
fn a_deadline_on_the_thread_does_not_wait_for_the_queue() {
    alone("5s", |worker, _| {
        let (held, is_back) = (hold_up(&worker), Arc::new(AtomicBool::new(false)));
        let (never, back) = (worker.recv_vec::<u8>(Match::any()), is_back.clone());
        drop(worker.with(move |_| {
            assert!(never.wait_until(Instant::now() + MOMENT).is_err());
            back.store(true, Relaxed);
            Ok(())
        }));
        // The deadline has passed when this returns, so the next closure finds the wait ended.
        queue_a_pause(&worker);
        let next = worker.with(move |_| Ok(is_back.load(Relaxed)));
        drop(held);
        assert!(next.wait().unwrap());
    });
}

#[test]
fn each_panic_costs_one_message_or_closure() {
    struct PanicsAgain;
    impl Drop for PanicsAgain {
        fn drop(&mut self) {
            panic::resume_unwind(Box::new(()));
        }
    }
    alone("5s", |worker, peer| {
        let (held, (arrivals, inbox)) = (hold_up(&worker), mpsc::channel());
        worker.on_active_message(1, move |message| {
            arrivals.send(message.header()[0]).unwrap();
            if message.header()[0] % 3 == 0 {
                panic::resume_unwind(Box::new(PanicsAgain));
            }
        });
        let closure = worker.with::<()>(|_| panic::resume_unwind(Box::new(PanicsAgain)));
        (0..200).for_each(|number| drop(peer.send_active(1, &[number], "")));
        drop(held);
        assert_eq!(kind(closure.wait()), ErrorKind::Cancelled);
        assert!(inbox.iter().take(200).eq(0..200));
    });
}
