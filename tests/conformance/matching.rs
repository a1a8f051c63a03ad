//! Which receive gets which message.

use ucr::{ErrorKind, Lane, Match};
use ucr_testkit::{check, pattern, usage};

use crate::lanes::{assert_carried, scaled};
use crate::support::{LARGE, Pair, SMALL, finish, kind, verify};

on_every_lane!(
    order_holds_across_sizes,
    all_64_bits_of_tag_and_mask_count,
    the_earliest_posted_receive_wins,
    a_receive_can_name_its_source,
    probing_leaves_a_message_and_claiming_takes_it,
    a_cancelled_or_dropped_receive_takes_no_message,
    a_cancelled_send_arrives_whole_or_not_at_all,
    long_queues_match_in_any_order,
);

fn order_holds_across_sizes(pair: &Pair, lane: Lane) {
    let len = |index: u64| [LARGE / 2, 0, 9000, 8, 70_000, SMALL, 100][index as usize % 7];
    let post = |index| pair.post([Match::tag(7), Match::any()][index as usize % 2], LARGE);
    // Half of the messages find their receive waiting, and half have to wait.
    let mut receives: Vec<_> = (0..14).filter_map(post).collect();
    pair.sync();
    let send = |index| pair.sends().then(|| pair.peer.isend(7, pattern(index, len(index))));
    let mut sends: Vec<_> = (0..28).filter_map(send).collect();
    sends.extend(pair.offer(8, 0));
    pair.receives().then(|| pair.expect(8, 0));
    receives.extend((14..28).filter_map(post));
    for (receive, index) in receives.into_iter().zip(0..) {
        let (received, bytes) = receive.wait();
        assert_eq!(received.unwrap().len, len(index));
        check(index, &bytes);
    }
    finish(sends);
    assert_carried(pair, lane, 4 * (LARGE / 2));
}

fn all_64_bits_of_tag_and_mask_count(pair: &Pair, _: Lane) {
    let tags = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]);
    let sends: Vec<_> = tags.filter_map(|tag| pair.offer(tag, 8)).collect();
    if pair.receives() {
        pair.expect(u64::MAX, 8);
        pair.expect(0, 8);
        for tag in (0..64).rev().map(|bit| 1 << bit) {
            // Bits outside the mask are ignored, in the wanted tag too.
            verify(pair.worker.irecv_vec(Match::masked(u64::MAX, tag)), tag, 8);
        }
    }
    finish(sends);
}

fn the_earliest_posted_receive_wins(pair: &Pair, _: Lane) {
    let (exact, masked, peer) = (Match::tag(0x15), Match::masked(0x10, 0xF0), &pair.peer);
    let wanted = [masked, exact.from(peer), Match::any(), exact, masked.from(peer), exact];
    let bystander = pair.post(Match::masked(0x20, 0xF0), 8);
    let receives: Vec<_> = wanted.into_iter().filter_map(|wanted| pair.post(wanted, 8)).collect();
    pair.sync();
    finish((0..wanted.len()).filter_map(|len| pair.offer(0x15, len)));
    receives.into_iter().enumerate().for_each(|(len, receive)| verify(receive, 0x15, len));
    assert!(!bystander.is_some_and(|receive| receive.is_done()));
}

fn a_receive_can_name_its_source(pair: &Pair, _: Lane) {
    let from_peer = pair.post(Match::any().from(&pair.peer), SMALL);
    let mut from_stranger = None;
    if pair.receives() {
        let other = pair.worker.context().worker().unwrap();
        let stranger = other.connect(pair.worker.address()).unwrap();
        let send = stranger.isend(1, pattern(1, 5));
        while pair.worker.probe(Match::tag(1)).unwrap().is_none() {
            other.progress().unwrap();
        }
        finish([send]);
        from_stranger = Some((pair.await_arrival(Match::tag(1)).source, other));
    }
    pair.sync();
    finish([pair.offer(1, SMALL), pair.offer(1, 6)].into_iter().flatten());
    if let Some((source, _other)) = from_stranger {
        assert_ne!(source, pair.peer.id());
        verify(from_peer.unwrap(), 1, SMALL);
        verify(pair.worker.irecv_vec(Match::tag(1).from(&pair.peer)), 1, 6);
        verify(pair.worker.irecv_vec(Match::tag(1).from(source)), 1, 5);
    }
}

fn probing_leaves_a_message_and_claiming_takes_it(pair: &Pair, lane: Lane) {
    for len in [SMALL, LARGE] {
        assert!(pair.worker.probe(Match::any()).unwrap().is_none());
        assert!(pair.worker.claim(Match::any()).unwrap().is_none());
        pair.sync();
        let sends: Vec<_> = (0..4).filter_map(|tag| pair.offer(tag, len)).collect();
        if pair.receives() {
            pair.await_arrival(Match::tag(3));
            let [first, second, discarded] = [0, 1, 2].map(|tag| {
                let info = pair.worker.probe(Match::any()).unwrap().unwrap();
                assert_eq!((info.tag, info.len, info.source), (tag, len, pair.peer.id()));
                let message = pair.worker.claim(Match::any()).unwrap().unwrap();
                assert_eq!((message.info().tag, message.info().len), (tag, len));
                message
            });
            verify(pair.worker.irecv_vec(Match::any()), 3, len);
            drop(discarded);
            verify(second.irecv(Vec::with_capacity(len)), 1, len);
            let mut bytes = vec![0_u8; len];
            assert_eq!(first.recv(&mut bytes).unwrap().len, len);
            check(0, &bytes);
        }
        for (tag, send) in sends.into_iter().enumerate() {
            // The discarded message must end its send, either way.
            assert!(send.wait().0.is_ok() || tag == 2);
        }
    }
    assert_carried(pair, lane, 3 * LARGE);
}

fn a_cancelled_or_dropped_receive_takes_no_message(pair: &Pair, lane: Lane) {
    for wanted in [Match::tag(1), Match::any(), Match::masked(1, 1).from(&pair.peer)] {
        drop(pair.post(wanted, LARGE));
        if let Some(receive) = pair.post(wanted, LARGE) {
            receive.cancel();
            let (result, buffer) = receive.wait();
            assert_eq!((kind(result), buffer.capacity()), (ErrorKind::Cancelled, LARGE));
        }
    }
    pair.sync();
    pair.transfer(1, LARGE);

    // Cancelling too late loses nothing either.
    let send = pair.offer(2, LARGE);
    if pair.receives() {
        pair.await_arrival(Match::tag(2));
        let receive = pair.worker.irecv_vec(Match::tag(2));
        receive.cancel();
        verify(receive, 2, LARGE);
    }
    finish(send);
    assert_carried(pair, lane, 2 * LARGE);
}

fn a_cancelled_send_arrives_whole_or_not_at_all(pair: &Pair, _: Lane) {
    let send = pair.offer(1, LARGE);
    pair.receives().then(|| pair.await_arrival(Match::tag(1)));
    pair.sync();
    if let Some(send) = send {
        send.cancel();
        let (result, bytes) = send.wait();
        assert_eq!((kind(result), bytes.len()), (ErrorKind::Cancelled, LARGE));
    }
    pair.sync();
    pair.transfer(2, SMALL);
    assert!(pair.worker.probe(Match::tag(1)).unwrap().is_none());
}

/// Matching in reverse would take 5 billion steps in a list: minutes, against a fraction of a second.
fn long_queues_match_in_any_order(pair: &Pair, lane: Lane) {
    let (tags, start) = (0..scaled(lane, 100_000) as u64, usage::cpu_time());
    let posted: Vec<_> = tags.clone().filter_map(|tag| pair.post(Match::tag(tag), 8)).collect();
    pair.sync();
    finish(tags.clone().rev().filter_map(|tag| pair.offer(tag, 8)));
    posted.into_iter().zip(0..).for_each(|(receive, tag)| verify(receive, tag, 8));

    let sends: Vec<_> = tags.clone().filter_map(|tag| pair.offer(tag, 8)).collect();
    if pair.receives() {
        tags.rev().for_each(|tag| pair.expect(tag, 8));
    }
    finish(sends);
    assert!((usage::cpu_time() - start).as_secs() < 10);
}
