//! `UCR_SERVICE_THREAD`. Rank 1 has the thread, and "computes" by blocking on the kit's channel.

use std::cell::Cell;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use ucr::{Access, Atomic, Key, Lane, Match, SendMode, Worker};
use ucr_testkit::{Rank, Ranks, check, eventually, pattern};

use crate::lanes::{message_lane, ranks, scaled};
use crate::support::packs::Packed;
use crate::support::posts::Posts;
use crate::support::{LARGE, MOMENT, Member, Pair, SMALL, carried, finish, verify};

between_processes!(
    a_worker_that_was_never_called_is_served,
    a_worker_that_has_slept_is_served,
    a_worker_that_has_left_its_event_loop_is_served,
    a_worker_whose_event_loop_is_busy_elsewhere_is_served,
    an_event_loop_hears_of_what_was_served,
    a_wait_ends_for_what_was_served,
    the_application_s_code_runs_only_on_its_own_thread,
    the_owner_may_come_and_go_while_it_is_served,
);

fn served(lane: Lane) -> Ranks {
    ranks(lane, 2).env_of(1, "UCR_SERVICE_THREAD", "y")
}

fn is_readable(worker: &Worker, within: Option<Duration>) -> bool {
    let within = within.map(|time| time.try_into().unwrap());
    poll(&mut [PollFd::new(worker, PollFlags::IN)], within.as_ref()).unwrap() == 1
}

fn arm(worker: &Worker) {
    while worker.progress().unwrap() || !worker.arm().unwrap() {}
}

/// Rank 0 connects, sends, opens, puts, flushes and closes, after rank 1's last call in `before`.
fn is_served_after(lane: Lane, before: fn(&Worker)) {
    served(lane).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let key = Key::from_bytes(&rank.hear(1)).unwrap();
            let peer = member.worker.connect(&member.addresses[1]).unwrap();
            peer.send(1, &pattern(1, SMALL)).unwrap();
            let remote = peer.open(&key).unwrap();
            remote.put(0, &pattern(2, LARGE)).unwrap();
            peer.flush().unwrap();
            assert!(carried(&peer, message_lane(lane)) >= SMALL + LARGE, "{}", peer.lanes());
            peer.close().unwrap();
            return rank.tell(1, &[]);
        }
        let window = member.worker.expose(vec![0_u8; LARGE], Access::all()).unwrap();
        before(&member.worker);
        rank.tell(0, &window.key().to_bytes());
        rank.hear(0);
        check(2, &window.revoke());
        member.expect(1, SMALL);
    });
}

fn a_worker_that_was_never_called_is_served(lane: Lane) {
    is_served_after(lane, |_| ());
}

fn a_worker_that_has_slept_is_served(lane: Lane) {
    is_served_after(lane, |worker| {
        worker.progress_until(Some(std::time::Instant::now() + MOMENT), || false).unwrap_err();
    });
}

fn a_worker_that_has_left_its_event_loop_is_served(lane: Lane) {
    is_served_after(lane, |worker| {
        let waker = worker.waker().unwrap();
        arm(worker);
        thread::sleep(MOMENT);
        waker.wake();
        is_readable(worker, None);
        worker.progress().unwrap();
    });
}

fn a_worker_whose_event_loop_is_busy_elsewhere_is_served(lane: Lane) {
    is_served_after(lane, arm);
}

/// Has rank 0 send, and returns once rank 1's worker has matched the message, without a call there.
fn send_meanwhile(pair: &Pair, tag: u64, len: usize) {
    pair.rank.barrier();
    if pair.sends() {
        pair.peer.send_sync(tag, &pattern(tag, len)).unwrap();
        pair.peer.flush().unwrap();
    }
    pair.rank.barrier();
}

fn an_event_loop_hears_of_what_was_served(lane: Lane) {
    served(lane).run(|rank| {
        let pair = Pair::join(rank);
        // A call after `arm` is what another task of the loop makes.
        for calls_after_arming in [false, true] {
            let receive = pair.post(Match::tag(1), SMALL);
            if pair.receives() {
                arm(&pair.worker);
                calls_after_arming.then(|| pair.progress());
            }
            send_meanwhile(&pair, 1, SMALL);
            if let Some(receive) = receive {
                thread::sleep(MOMENT);
                // A wait would end anyway, with the timer that a worker with peers has.
                assert!(is_readable(&pair.worker, Some(Duration::ZERO)));
                verify(receive, 1, SMALL);
            }
        }
        pair.sync();
    });
}

fn a_wait_ends_for_what_was_served(lane: Lane) {
    served(lane).run(|rank| {
        let pair = Pair::join(rank);
        for len in [SMALL, LARGE] {
            let receive = pair.post(Match::tag(1), len);
            send_meanwhile(&pair, 1, len);
            if let Some(receive) = receive {
                eventually("the receive has been served", || receive.is_done());
                // An event loop must not go to sleep on it either.
                assert!(!pair.worker.arm().unwrap());
                verify(receive, 1, len);
            }
        }
        pair.sync();
    });
}

fn the_application_s_code_runs_only_on_its_own_thread(lane: Lane) {
    fn peer_of_the_served(rank: &Rank, pair: &Pair) {
        rank.barrier();
        let receive = pair.worker.irecv(Match::tag(3), Vec::with_capacity(LARGE));
        pair.peer.send_active(1, &[], &[0_u8]).unwrap();
        pair.peer.send_sync(1, &[0_u8]).unwrap();
        pair.peer.send_sync(2, &pattern(2, LARGE)).unwrap();
        pair.peer.flush().unwrap();
        rank.barrier();
        verify(receive, 3, LARGE);
    }

    served(lane).run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            peer_of_the_served(rank, &pair);
            return pair.sync();
        }
        let (posts, calls) = (Posts::new(&pair.worker), Rc::new(Cell::new(0)));
        let counter = || {
            let calls = calls.clone();
            move || calls.set(calls.get() + 1)
        };
        let (handler, callback, packing) = (counter(), counter(), counter());
        pair.worker.on_active_message(1, move |_| handler());
        let room = Box::into_raw(Box::new(0_u8));
        // SAFETY: the byte is leaked.
        unsafe { pair.worker.recv_raw(Match::tag(1), room, 1, move |_| callback()) };
        let target = Packed::of(Vec::new());
        let receive = posts.recv_packed(Match::tag(2), LARGE, target.clone());
        let source = Packed::of(pattern(3, LARGE)).with_hook(move |_| packing());
        let send = posts.send_packed(&pair.peer, (3, LARGE, SendMode::Standard), source);
        rank.barrier();
        rank.barrier();
        assert_eq!(calls.get(), 0);
        posts.finish([receive, send]);
        pair.worker.progress_until(None, || calls.get() > 2).unwrap();
        check(2, &target.into_bytes()[..LARGE]);
        pair.sync();
    });
}

fn the_owner_may_come_and_go_while_it_is_served(lane: Lane) {
    served(lane).env("UCR_EAGER_LIMIT", "inf").run(|rank| {
        let pair = Pair::join(rank);
        let rounds = scaled(lane, 150) as u64;
        if pair.sends() {
            let remote = pair.peer.open(&Key::from_bytes(&rank.hear(1)).unwrap()).unwrap();
            let mut count = 0_u64;
            while rank.try_hear(1).is_none() {
                finish([remote.iatomic(0, Atomic::Add(1_u64))]);
                pair.peer.send(1, &[count]).unwrap();
                count += 1;
            }
            pair.peer.flush().unwrap();
            rank.tell(1, &count.to_le_bytes());
            return pair.sync();
        }
        let window = pair.worker.expose(vec![0_u64; 1], Access::all()).unwrap();
        rank.tell(0, &window.key().to_bytes());
        let (mut own, mut next, mut rng) = (0, 0, fastrand::Rng::with_seed(1));
        let mut receive = || {
            let mut number = [0_u64];
            pair.worker.recv(Match::tag(1), &mut number).unwrap();
            assert_eq!(number, [next]);
            next += 1;
            next
        };
        let mut received = 0;
        for round in 0..rounds {
            // These calls enter the worker without taking a turn, so the service goes on among them.
            for _ in 0..rng.u32(..2000) {
                window.atomic(0, Atomic::Add(1_u64)).unwrap();
                own += 1;
                pair.worker.peek(Match::tag(1)).unwrap();
            }
            thread::sleep(Duration::from_micros(rng.u64(..4000)));
            if round % 10 == 0 {
                received = receive();
            }
        }
        rank.tell(0, &[]);
        let count = u64::from_le_bytes(pair.hear(0).try_into().unwrap());
        (received..count).for_each(|_| _ = receive());
        assert_eq!(window.revoke(), [own + count]);
        pair.sync();
    });
}
