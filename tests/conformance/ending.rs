//! Flushing, closing and aborting, and what their `Ok` means.

use ucr::{Context, Endpoint, ErrorKind, Lane, Match};
use ucr_testkit::pattern;

use crate::lanes::{assert_carried, message_lane, ranks, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, finish, kind, verify};

on_every_lane!(
    a_flush_ends_after_all_earlier_sends,
    closing_delivers_what_was_sent,
    both_sides_send_and_close_at_once,
    abort_ends_everything_and_drops_what_is_held,
    a_failed_send_that_nobody_saw_fails_one_flush
);
between_processes!(
    a_peer_that_is_too_slow_has_everything_or_close_fails,
    after_a_flush_the_sender_may_be_killed,
    a_send_to_a_peer_that_has_ended_fails_flush_and_close,
    a_peer_that_took_everything_and_left_fails_nothing,
    a_message_lost_with_its_sender_leaves_an_error_in_its_place,
    a_close_in_the_middle_of_the_handshake_drops_no_message,
);

fn a_flush_ends_after_all_earlier_sends(pair: &Pair, lane: Lane) {
    pair.peer.flush().unwrap();
    let sends: Vec<_> = [(1, LARGE), (2, SMALL)]
        .into_iter()
        .filter_map(|(tag, len)| pair.offer(tag, len))
        .collect();
    let flush = pair.sends().then(|| pair.peer.iflush());
    pair.linger(MOMENT);
    assert!(!flush.as_ref().is_some_and(|flush| flush.is_done()));
    pair.sync();
    if pair.receives() {
        pair.expect(2, SMALL);
        pair.expect(1, LARGE);
    }
    finish(flush);
    assert!(sends.iter().all(|send| send.is_done()));
    finish(sends);
    assert_carried(pair, lane, LARGE);
}

fn closing_delivers_what_was_sent(pair: &Pair, lane: Lane) {
    let count = scaled(lane, 5000) as u64;
    let large = pair.post(Match::tag(count), LARGE);
    let never = pair.post(Match::tag(u64::MAX).from(&pair.peer), 8);
    pair.sync();
    (0..count).for_each(|tag| drop(pair.offer(tag, SMALL)));
    drop(pair.offer(count, LARGE));
    pair.sends().then(|| pair.peer.close().unwrap());
    finish([pair.peer.closed()]);
    assert_eq!(kind(pair.peer.status()), ErrorKind::Closed);
    assert_eq!(kind(pair.peer.send(1, b"late")), ErrorKind::Closed);
    if let (Some(large), Some(never)) = (large, never) {
        verify(large, count, LARGE);
        assert_eq!(kind(never.wait().0), ErrorKind::Closed);
        let next = || pair.worker.irecv_vec(Match::any().from(&pair.peer));
        (0..count).for_each(|tag| verify(next(), tag, SMALL));
        assert_eq!(kind(next().wait().0), ErrorKind::Closed);
    }
}

fn both_sides_send_and_close_at_once(pair: &Pair, _: Lane) {
    pair.peer.send(1, &pattern(1, SMALL)).unwrap();
    pair.rank.barrier();
    pair.peer.close().unwrap();
    pair.peer.flush().unwrap();
    pair.expect(1, SMALL);
}

fn abort_ends_everything_and_drops_what_is_held(pair: &Pair, _: Lane) {
    let unreceived = pair.peer.isend(1, pattern(1, LARGE));
    pair.peer.send_active(1, b"", b"no handler").unwrap();
    pair.peer.send(2, &pattern(2, SMALL)).unwrap();
    pair.await_arrival(Match::tag(2));
    let unmatched = pair.worker.irecv_vec::<u8>(Match::tag(3).from(&pair.peer));
    pair.sync();
    let mut expected = ErrorKind::PeerLost;
    if pair.sends() {
        pair.peer.abort().unwrap();
        assert!(unreceived.is_done() && unmatched.is_done());
        pair.worker.on_active_message(1, |_| panic!("a message was kept for its handler"));
        assert_eq!(pair.worker.probe(Match::any()).unwrap(), None);
        pair.peer.abort().unwrap();
        expected = ErrorKind::Closed;
    }
    pair.rank.barrier();
    assert_eq!((kind(unreceived.wait().0), kind(unmatched.wait().0)), (expected, expected));
    assert_eq!((kind(pair.peer.closed().wait().0), kind(pair.peer.close())), (expected, expected));
}

fn a_failed_send_that_nobody_saw_fails_one_flush(pair: &Pair, _: Lane) {
    pair.worker.on_active_message(1, drop);
    let refused = || pair.peer.isend_active(1, b"", pattern(1, LARGE));
    assert_eq!(kind(refused().wait().0), ErrorKind::Rejected);
    pair.peer.flush().unwrap();
    drop(refused());
    // A flush that is dropped has told nobody.
    let dropped = pair.peer.iflush();
    pair.worker.progress_until(None, || dropped.is_done()).unwrap();
    drop(dropped);
    assert_eq!(kind(pair.peer.flush()), ErrorKind::Rejected);
    pair.peer.flush().unwrap();
    drop(pair.peer.isend_active(1, &[0; 2000], "a header that is too long"));
    pair.sync();
    assert_eq!(kind(pair.peer.close()), ErrorKind::InvalidInput);
}

/// Receives the messages of `peer` until it has ended, and counts them.
fn count_rest(pair: &Pair) -> usize {
    std::iter::from_fn(|| pair.worker.recv_vec::<u8>(Match::tag(1).from(&pair.peer)).ok()).count()
}

fn a_peer_that_is_too_slow_has_everything_or_close_fails(lane: Lane) {
    const MESSAGES: usize = 30;
    ranks(lane, 2).env("UCR_CLOSE_TIMEOUT", "200ms").env("UCR_SERVICE_THREAD", "n").run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.sends() {
            (0..MESSAGES).for_each(|_| drop(pair.offer(1, 10_000)));
            let closed = pair.peer.close();
            // Shared memory is the peer's own, whereas over a network only its word counts.
            assert_eq!(closed.is_ok(), message_lane(lane) == Lane::Mm, "{closed:?}");
            rank.tell(1, &[closed.is_ok().into()]);
            return rank.kill(0);
        }
        let closed = rank.hear(0) == [1];
        rank.await_exit(0);
        // Writing to a closed socket makes its kernel drop what it still holds.
        _ = pair.peer.send(9, b"status");
        assert!(count_rest(&pair) == MESSAGES || !closed);
    });
}

fn after_a_flush_the_sender_may_be_killed(lane: Lane) {
    let messages = scaled(lane, 1000);
    ranks(lane, 2).run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            (0..messages).for_each(|_| drop(pair.offer(1, 10_000)));
            pair.peer.flush().unwrap();
            return rank.kill(0);
        }
        std::thread::sleep(MOMENT);
        while pair.peer.send(9, b"status").is_ok() {
            pair.linger(MOMENT / 30);
        }
        assert_eq!(count_rest(&pair), messages);
    });
}

fn a_send_to_a_peer_that_has_ended_fails_flush_and_close(lane: Lane) {
    let calls: [fn(&Endpoint) -> ucr::Result<()>; 2] = [Endpoint::flush, Endpoint::close];
    for (ending, call) in
        ["killed", "returns", "closes"].into_iter().flat_map(|it| calls.map(|call| (it, call)))
    {
        ranks(lane, 2).env("UCR_CLOSE_TIMEOUT", "100ms").env("UCR_SERVICE_THREAD", "n").run(
            |rank| {
                let pair = Pair::join(rank);
                rank.barrier();
                if pair.receives() {
                    return match ending {
                        "killed" => rank.kill(1),
                        "closes" => pair.peer.close().unwrap(),
                        _ => {}
                    };
                }
                rank.await_exit(1);
                // Whether the send notices is left open, but a send that succeeds has promised nothing.
                let _unseen = pair.peer.isend(1, "result");
                assert!(call(&pair.peer).is_err(), "the peer {ending}");
                assert!(pair.peer.close().is_err(), "the peer {ending}");
            },
        );
    }
}

fn a_peer_that_took_everything_and_left_fails_nothing(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let pair = Pair::join(rank);
        pair.transfer(1, LARGE);
        pair.transfer(2, SMALL);
        if pair.sends() {
            finish([pair.peer.closed()]);
            pair.peer.flush().unwrap();
            pair.peer.close().unwrap();
        }
    });
}

fn a_message_lost_with_its_sender_leaves_an_error_in_its_place(lane: Lane) {
    for killed in [true, false] {
        ranks(lane, 2).env("UCR_CLOSE_TIMEOUT", "100ms").run(|rank| {
            let pair = Pair::join(rank);
            if pair.sends() {
                [SMALL, LARGE, SMALL + 1].into_iter().for_each(|len| drop(pair.offer(1, len)));
                pair.peer.send(2, b"last").unwrap();
                pair.hear(1);
                if killed {
                    rank.kill(0);
                }
                return;
            }
            pair.await_arrival(Match::tag(2));
            rank.tell(0, &[]);
            assert_eq!(kind(pair.peer.closed().wait().0), ErrorKind::PeerLost);
            pair.expect(1, SMALL);
            // A receive that is dropped passes the error on, as it would the message.
            drop(pair.post(Match::tag(1), LARGE));
            let error = pair.worker.recv_vec::<u8>(Match::tag(1)).unwrap_err();
            assert!(
                error.to_string().contains(&format!("{LARGE} bytes with tag 1 is lost")),
                "{error}"
            );
            pair.expect(1, SMALL + 1);
        });
    }
}

fn a_close_in_the_middle_of_the_handshake_drops_no_message(lane: Lane) {
    ranks(lane, 1).env("UCR_CLOSE_TIMEOUT", "60s").run(|_| {
        let (context, mut half_open) = (Context::new().unwrap(), 0);
        // Which side opens first follows from their random ids.
        while half_open < 3 {
            let [early, late] = [(); 2].map(|()| context.worker().unwrap());
            let (to_late, to_early) =
                (early.connect(late.address()).unwrap(), late.connect(early.address()).unwrap());
            let (early_open, late_open) = (to_late.connected(), to_early.connected());
            while early.progress().is_ok() && !early_open.is_done() {
                late.progress().unwrap();
            }
            half_open += usize::from(!late_open.is_done());
            let send = to_late.isend(1, "hello");
            let (theirs, ours) = (to_early.iclose(), to_late.iclose());
            while !(ours.is_done() && theirs.is_done()) {
                late.progress().and(early.progress()).unwrap();
            }
            finish([send]);
            finish([ours, theirs]);
            assert_eq!(late.probe(Match::any()).unwrap().map(|it| it.len), Some(5));
        }
    });
}
