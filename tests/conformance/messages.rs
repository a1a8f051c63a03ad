//! The ways to send and to receive one message.

use std::io::{IoSlice, IoSliceMut};
use std::time::Instant;

use ucr::{ErrorKind, Lane, Match};
use ucr_testkit::{check, pattern};

use crate::lanes::{assert_carried, message_lane, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, finish, kind, verify};

on_every_lane!(
    every_size_arrives_expected,
    every_size_arrives_unexpected,
    blocking_calls_move_borrowed_slices,
    both_sides_send_at_once,
    numbers_arrive_as_numbers,
    a_receive_allocates_for_an_unknown_length,
    scatter_and_gather_need_not_line_up,
    truncation_gives_the_true_length,
    a_synchronous_send_waits_for_its_receive,
    try_send_sends_all_or_nothing,
    a_receive_that_times_out_loses_no_message,
    a_send_that_times_out_arrives_whole_or_not_at_all,
);

/// Zero, and both sides of each slot size, power of two and protocol threshold.
fn sizes(pair: &Pair) -> Vec<usize> {
    let thresholds = pair.peer.lanes().ranges.into_iter().map(|range| *range.sizes.start());
    let edges = (0..=18).map(|bits| 1 << bits).chain([48, 112, LARGE]).chain(thresholds);
    let mut sizes: Vec<_> = edges.flat_map(|edge| [edge.max(1) - 1, edge, edge + 1]).collect();
    sizes.sort();
    sizes.dedup();
    sizes
}

fn every_size_arrives_expected(pair: &Pair, lane: Lane) {
    let sizes = sizes(pair);
    let post = |&len: &usize| pair.post(Match::tag(len as u64), len);
    let receives: Vec<_> = sizes.iter().filter_map(post).collect();
    pair.sync();
    finish(sizes.iter().filter_map(|&len| pair.offer(len as u64, len)));
    for (receive, len) in receives.into_iter().zip(sizes) {
        verify(receive, len as u64, len);
    }
    assert_carried(pair, lane, 3 * LARGE);
}

fn every_size_arrives_unexpected(pair: &Pair, lane: Lane) {
    let sizes = sizes(pair);
    let sends: Vec<_> = sizes.iter().filter_map(|&len| pair.offer(len as u64, len)).collect();
    if pair.receives() {
        pair.await_arrival(Match::tag(*sizes.last().unwrap() as u64));
        sizes.iter().rev().for_each(|&len| pair.expect(len as u64, len));
    }
    finish(sends);
    assert_carried(pair, lane, 3 * LARGE);
}

fn blocking_calls_move_borrowed_slices(pair: &Pair, lane: Lane) {
    for len in [0, SMALL, LARGE] {
        let receive = pair.post(Match::tag(1), len);
        if pair.sends() {
            pair.peer.send(1, &pattern(1, len)).unwrap();
        }
        receive.into_iter().for_each(|receive| verify(receive, 1, len));

        let send = pair.offer(2, len);
        if pair.receives() {
            let mut buffer = vec![0xAA_u8; len + 9];
            let received = pair.worker.recv(Match::tag(2), &mut buffer).unwrap();
            assert_eq!((received.tag, received.len, received.source), (2, len, pair.peer.id()));
            check(2, &buffer[..len]);
            assert_eq!(buffer[len..], [0xAA; 9]);
        }
        finish(send);
    }
    assert_carried(pair, lane, 2 * LARGE);
}

fn both_sides_send_at_once(pair: &Pair, lane: Lane) {
    let len = |tag| [SMALL, 9000, LARGE / 4][tag as usize % 3];
    let sends: Vec<_> = (0..24).map(|tag| pair.peer.isend(tag, pattern(tag, len(tag)))).collect();
    (0..24).for_each(|tag| pair.expect(tag, len(tag)));
    finish(sends);
    assert_carried(pair, lane, 8 * (LARGE / 4));
}

fn numbers_arrive_as_numbers(pair: &Pair, lane: Lane) {
    let points: Vec<[f64; 3]> = (0..50_000).map(|i| [f64::from(i), 0.5, -1e300]).collect();
    let send = pair.sends().then(|| {
        pair.peer.send(1, &[-1_i32, 2, i32::MAX]).unwrap();
        pair.peer.isend(2, points.clone())
    });
    if pair.receives() {
        let mut integers = [0_i32; 4];
        assert_eq!(pair.worker.recv(Match::tag(1), &mut integers).unwrap().len, 12);
        assert_eq!(integers, [-1, 2, i32::MAX, 0]);
        let buffer = Vec::<[f64; 3]>::with_capacity(60_000);
        let (received, buffer) = pair.worker.irecv(Match::tag(2), buffer).wait();
        assert_eq!(received.unwrap().len, size_of_val(&points[..]));
        assert!(buffer == points);
    }
    finish(send);
    assert_carried(pair, lane, size_of_val(&points[..]));
}

fn a_receive_allocates_for_an_unknown_length(pair: &Pair, lane: Lane) {
    for len in [0, SMALL, LARGE] {
        let early = pair.receives().then(|| pair.worker.irecv_vec(Match::tag(1)));
        pair.sync();
        let sends = [pair.offer(1, len), pair.offer(2, len)];
        if let Some(early) = early {
            verify(early, 1, len);
            pair.await_arrival(Match::tag(2));
            let (received, bytes) = pair.worker.recv_vec::<u8>(Match::tag(2)).unwrap();
            assert_eq!((received.len, bytes.len()), (len, len));
            check(2, &bytes);
        }
        finish(sends.into_iter().flatten());
    }
    assert_carried(pair, lane, 2 * LARGE);
}

fn scatter_and_gather_need_not_line_up(pair: &Pair, lane: Lane) {
    for len in [SMALL, LARGE] {
        let receive = pair.post(Match::tag(1), len);
        if pair.sends() {
            let bytes = pattern(1, len);
            // More pieces than one system call takes.
            let pieces = bytes.chunks(len / 1500 + 7).flat_map(|piece| [piece, &[]]);
            pair.peer.send_vectored(1, &pieces.map(IoSlice::new).collect::<Vec<_>>()).unwrap();
        }
        receive.into_iter().for_each(|receive| verify(receive, 1, len));

        let send = pair.offer(2, len);
        if pair.receives() {
            let mut bytes = vec![0; len + 50];
            let mut pieces: Vec<_> =
                bytes.chunks_mut(len / 1200 + 3).map(IoSliceMut::new).collect();
            assert_eq!(pair.worker.recv_vectored(Match::tag(2), &mut pieces).unwrap().len, len);
            check(2, &bytes[..len]);
            assert_eq!(bytes[len..], [0; 50]);
        }
        finish(send);
    }
    // Pieces travel in frames.
    assert_carried(pair, message_lane(lane), 2 * LARGE);
}

fn truncation_gives_the_true_length(pair: &Pair, lane: Lane) {
    for (len, room) in
        [(1, 0), (SMALL, 7), (9000, 8999), (LARGE, 0), (LARGE, 5), (LARGE, LARGE - 1)]
    {
        for expected in [true, false] {
            let mut buffer = vec![0xAA_u8; room + 64];
            pair.worker.scope(|scope| {
                let mut send = if expected { None } else { pair.offer(1, len) };
                let receive = pair.receives().then(|| {
                    (!expected).then(|| pair.await_arrival(Match::tag(1)));
                    scope.irecv(Match::tag(1), &mut buffer[..room])
                });
                pair.sync();
                send = send.or_else(|| pair.offer(1, len));
                if let Some(receive) = receive {
                    assert_eq!(kind(receive.wait().0), ErrorKind::Truncated { len });
                }
                finish(send);
            });
            if pair.receives() {
                check(1, &buffer[..room]);
                assert_eq!(buffer[room..], [0xAA; 64]);
            }
        }
    }
    pair.transfer(2, LARGE);
    assert_carried(pair, lane, LARGE);
}

fn a_synchronous_send_waits_for_its_receive(pair: &Pair, lane: Lane) {
    for len in [0, SMALL, LARGE] {
        let send = pair.sends().then(|| pair.peer.isend_sync(1, pattern(1, len)));
        pair.receives().then(|| pair.await_arrival(Match::tag(1)));
        pair.sync();
        pair.linger(MOMENT);
        assert!(!send.as_ref().is_some_and(|send| send.is_done()));
        pair.sync();
        pair.receives().then(|| pair.expect(1, len));
        finish(send);

        let receive = pair.post(Match::tag(2), len);
        pair.sends().then(|| pair.peer.send_sync(2, &pattern(2, len)).unwrap());
        receive.into_iter().for_each(|receive| verify(receive, 2, len));
    }
    assert_carried(pair, lane, 2 * LARGE);
}

fn try_send_sends_all_or_nothing(pair: &Pair, lane: Lane) {
    // The receiver makes no call until a send has been refused. A worker need not refuse itself.
    pair.rank.barrier();
    let is_taken = |&tag: &u64| pair.peer.try_send(tag, &pattern(tag, SMALL)).unwrap();
    let fills = pair.sends() && lane != Lane::Loopback;
    let refused = if fills { (0..).find(|tag| !is_taken(tag)).unwrap() } else { 0 };
    let refused =
        u64::from_ne_bytes(pair.rank.allgather(&refused.to_ne_bytes())[0][..].try_into().unwrap());
    let count = refused + scaled(lane, 20_000) as u64;
    if pair.sends() {
        for tag in refused..count {
            while !is_taken(&tag) {
                pair.progress();
                std::thread::yield_now();
            }
        }
    }
    if pair.receives() {
        (0..count).for_each(|tag| verify(pair.worker.irecv_vec(Match::any()), tag, SMALL));
    }
    pair.sync();
    assert!(pair.worker.probe(Match::any()).unwrap().is_none());
}

fn a_receive_that_times_out_loses_no_message(pair: &Pair, lane: Lane) {
    let mut buffer = vec![0_u8; LARGE];
    let deadline = Instant::now() + MOMENT;
    assert_eq!(
        kind(pair.worker.recv_until(Match::any(), &mut buffer, deadline)),
        ErrorKind::TimedOut
    );
    assert!(Instant::now() >= deadline);
    let early =
        pair.post(Match::tag(1), LARGE).map(|receive| receive.wait_until(deadline).unwrap_err());
    pair.sync();
    let sends = [pair.offer(1, LARGE), pair.offer(2, LARGE)];
    if let Some(early) = early {
        verify(early, 1, LARGE);
        // Deadlines that have always just passed catch the message at any stage.
        while let Err(error) = pair.worker.recv_until(Match::tag(2), &mut buffer, Instant::now()) {
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            pair.progress();
        }
        check(2, &buffer);
    }
    finish(sends.into_iter().flatten());
    assert_carried(pair, lane, LARGE);
}

fn a_send_that_times_out_arrives_whole_or_not_at_all(pair: &Pair, lane: Lane) {
    if pair.sends() {
        let mut bytes = pattern(1, LARGE);
        let result = pair.peer.send_until(1, &bytes, Instant::now() + MOMENT);
        // A worker buffers a blocking send to itself, which nobody else could receive.
        let expected = if lane == Lane::Loopback { Ok(()) } else { Err(ErrorKind::TimedOut) };
        assert_eq!(result.map_err(|error| error.kind()), expected);
        bytes.fill(0);
        std::hint::black_box(&bytes);
    }
    pair.sync();
    pair.transfer(2, SMALL);
    if lane == Lane::Loopback {
        pair.expect(1, LARGE);
    } else if pair.receives() && pair.worker.probe(Match::tag(1)).unwrap().is_some() {
        match pair.worker.recv_vec::<u8>(Match::tag(1)) {
            Ok((_, bytes)) => assert!(bytes == pattern(1, LARGE)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
        }
    }
}
