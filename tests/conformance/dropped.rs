//! A receive or an accept that is dropped before the program has seen it done gives back what it had.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use ucr::{ErrorKind, Lane, Match};
use ucr_testkit::{check, pattern};

use crate::lanes::{ranks, scaled};
use crate::support::{LARGE, MOMENT, Member, Pair, SMALL, finish, kind, verify};
use crate::threads::Side;

on_every_lane!(
    messages_come_back_once_and_in_order_however_far_their_receives_had_got,
    a_message_goes_to_a_receive_that_was_already_waiting,
    a_receive_that_was_seen_done_keeps_its_message,
    a_buffer_that_was_too_short_cuts_no_small_message_and_hides_no_cut,
    a_blocking_receive_that_a_panic_ends_gives_its_message_back,
);
on_every_lane!(shared => shared_receives_that_are_dropped_at_any_moment_lose_nothing, shared_receives_that_have_failed_give_back_what_they_got);
between_processes!(a_message_comes_back_after_its_sender_has_gone);

fn messages_come_back_once_and_in_order_however_far_their_receives_had_got(pair: &Pair, _: Lane) {
    let lens = [SMALL, 8, LARGE, 0, SMALL + 1];
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..12 {
        let sends: Vec<_> = lens.iter().filter_map(|&len| pair.offer(round, len)).collect();
        if round % 2 == 0 {
            // Without progress, small messages are in the lane, and match at once.
            pair.rank.barrier();
        }
        let (wanted, mut buffers) = (Match::tag(round), lens.map(|len| vec![0_u8; len]));
        let turns = [0, 1, 3, 1000][round as usize % 4];
        let mut drop_in_any_order = |mut receives: Vec<Box<dyn std::fmt::Debug + '_>>| {
            (0..turns).for_each(|_| pair.progress());
            random.shuffle(&mut receives);
        };
        match round % 3 {
            _ if !pair.receives() => {}
            0 => drop_in_any_order(
                buffers.map(|it| Box::new(pair.worker.irecv(wanted, it)) as _).into(),
            ),
            1 => drop_in_any_order(
                lens.map(|_| Box::new(pair.worker.irecv_vec::<u8>(wanted)) as _).into(),
            ),
            _ => pair.worker.scope(|scope| {
                drop_in_any_order(
                    buffers.iter_mut().map(|it| Box::new(scope.irecv(wanted, it)) as _).collect(),
                );
            }),
        }
        if pair.receives() {
            lens.iter().for_each(|&len| verify(pair.worker.irecv_vec(wanted), round, len));
            assert_eq!(pair.worker.probe(wanted).unwrap(), None);
        }
        finish(sends);
        pair.sync();
    }
}

fn a_message_goes_to_a_receive_that_was_already_waiting(pair: &Pair, _: Lane) {
    for len in [SMALL, LARGE] {
        let [first, second] = [(); 2].map(|()| pair.post(Match::tag(1), len));
        let send = pair.offer(1, len);
        pair.transfer(2, SMALL);
        drop(first);
        second.into_iter().for_each(|second| verify(second, 1, len));
        finish(send);
        pair.sync();
    }
}

fn a_receive_that_was_seen_done_keeps_its_message(pair: &Pair, _: Lane) {
    let sends: Vec<_> = [SMALL, LARGE].into_iter().filter_map(|len| pair.offer(1, len)).collect();
    pair.rank.barrier();
    for len in [SMALL, LARGE].into_iter().filter(|_| pair.receives()) {
        let mut buffer = vec![0_u8; len];
        pair.worker.scope(|scope| {
            let receive = scope.irecv(Match::tag(1), &mut buffer);
            pair.worker.progress_until(None, || receive.is_done()).unwrap();
        });
        check(1, &buffer);
    }
    finish(sends);
    assert_eq!(pair.worker.probe(Match::any()).unwrap(), None);
}

fn a_buffer_that_was_too_short_cuts_no_small_message_and_hides_no_cut(pair: &Pair, _: Lane) {
    let sends: Vec<_> =
        [(1, SMALL), (2, LARGE)].into_iter().filter_map(|it| pair.offer(it.0, it.1)).collect();
    if pair.receives() {
        pair.await_arrival(Match::tag(2));
        for tag in [1, 2, 1, 2] {
            drop(pair.post(Match::tag(tag), 10));
        }
        pair.expect(1, SMALL);
        let (result, bytes) =
            pair.worker.irecv(Match::tag(2), Vec::<u8>::with_capacity(LARGE)).wait();
        assert_eq!((kind(result), bytes), (ErrorKind::Truncated { len: LARGE }, pattern(2, 10)));
    }
    finish(sends);
}

fn a_blocking_receive_that_a_panic_ends_gives_its_message_back(pair: &Pair, _: Lane) {
    pair.worker.on_active_message(1, |_| panic::resume_unwind(Box::new(())));
    let send = pair.offer(1, LARGE);
    let poison = pair.sends().then(|| pair.peer.isend_active(1, b"", "panic"));
    pair.rank.barrier();
    if pair.receives() {
        let mut buffer = vec![0_u8; LARGE];
        let receive = AssertUnwindSafe(|| pair.worker.recv(Match::tag(1), &mut buffer));
        assert!(panic::catch_unwind(receive).is_err());
        pair.expect(1, LARGE);
    }
    finish(send);
    finish(poison);
}

fn shared_receives_that_are_dropped_at_any_moment_lose_nothing(side: &Side, lane: Lane) {
    let len = |seed| if seed % 10 == 5 { LARGE } else { SMALL };
    let mut random = fastrand::Rng::with_seed(2);
    let seeds = 0..scaled(lane, 300) as u64;
    let sends: Vec<_> =
        seeds.clone().map(|seed| side.peer.send(1, pattern(seed, len(seed)))).collect();
    for seed in seeds {
        let mut pause = || std::thread::sleep(Duration::from_micros(random.u64(..300)));
        let owned = side.worker.recv(Match::tag(1), vec![0_u8; LARGE]);
        pause();
        drop(owned);
        let allocating = side.worker.recv_vec::<u8>(Match::tag(1));
        pause();
        drop(allocating);
        let bytes = side.worker.recv_vec::<u8>(Match::tag(1)).wait().unwrap().1;
        assert_eq!(bytes, pattern(seed, len(seed)), "message {seed}");
    }
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
    assert_eq!(side.worker.with(|worker| worker.probe(Match::any())).wait().unwrap(), None);
}

fn shared_receives_that_have_failed_give_back_what_they_got(side: &Side, _: Lane) {
    let worker = &side.worker;
    let drop_once_done = |request: Box<dyn std::fmt::Debug>| {
        side.peer.flush().wait().unwrap();
        side.rank.barrier();
        std::thread::sleep(MOMENT);
        drop(request);
    };
    let _sends = [(1, 6), (2, LARGE)].map(|(tag, len)| side.peer.send(tag, pattern(tag, len)));
    drop_once_done(Box::new(worker.recv(Match::tag(2), vec![0_u8; 16])));
    drop_once_done(Box::new(worker.recv_vec::<u8>(Match::tag(2))));
    let (result, bytes) = worker.recv(Match::tag(2), Vec::<u8>::with_capacity(2 * LARGE)).wait();
    assert_eq!((kind(result), bytes), (ErrorKind::Truncated { len: LARGE }, pattern(2, 16)));
    // Six bytes are no whole number of these items.
    drop_once_done(Box::new(worker.recv(Match::tag(1), vec![0_u32; 2])));
    drop_once_done(Box::new(worker.recv_vec::<u32>(Match::tag(1))));
    assert_eq!(worker.recv_vec::<u8>(Match::tag(1)).wait().unwrap().1, pattern(1, 6));
}

fn a_message_comes_back_after_its_sender_has_gone(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let peer = member.connect(1);
            peer.send(1, &pattern(1, SMALL)).unwrap();
            peer.close().unwrap();
            return rank.tell(1, &[]);
        }
        // No handle refers to the sender, so the worker forgets it.
        let receive = member.worker.irecv(Match::any(), vec![0_u8; SMALL]);
        member.hear(0);
        rank.await_exit(0);
        member.linger(MOMENT);
        drop(receive);
        member.expect(1, SMALL);
    });
}

#[test]
fn a_client_goes_to_the_next_accept() {
    ranks(Lane::Tcp, 1).run(|rank| {
        let member = Member::join(rank);
        let listener = member.worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (dropped, server) =
            (listener.iaccept(), member.worker.dial(listener.local_addr()).unwrap());
        while !format!("{dropped:?}").contains("done: true") {
            member.progress();
        }
        drop(dropped);
        let _client = listener.accept().unwrap().accept().unwrap();
        finish([server.connected()]);

        let shared = ucr::SharedWorker::spawn(member.worker.context()).unwrap();
        let listener = shared.listen(([127, 0, 0, 1], 0).into()).wait().unwrap();
        let (dropped, server) =
            (listener.accept(), member.worker.dial(listener.local_addr()).unwrap());
        member.linger(MOMENT);
        drop(dropped);
        let _client = listener.accept().wait().unwrap().accept().wait().unwrap();
        finish([server.connected()]);
    });
}
