//! Eager messages that span frames: `SendMode::Buffered` and `UCR_RNDV_THRESH=inf`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use ucr::{Data, ErrorKind, Lane, Match, SendMode};
use ucr_testkit::{check, pattern};

use crate::lanes::{message_lane, ranks};
use crate::support::posts::Posts;
use crate::support::{MOMENT, Pair, SMALL, carried, finish, kind};

on_every_lane!(
    both_sides_may_send_before_they_receive,
    a_buffered_active_message_comes_with_its_payload,
);
between_processes!(
    without_a_threshold_a_long_message_needs_no_receive,
    shared_memory_and_the_network_each_have_a_threshold,
    a_long_eager_message_that_is_given_up_arrives_whole_or_not_at_all,
);

const LEN: usize = 256 << 10;

fn both_sides_may_send_before_they_receive(pair: &Pair, lane: Lane) {
    let posts = Posts::new(&pair.worker);
    posts.finish([posts.send(&pair.peer, 1, LEN, SendMode::Buffered)]);
    pair.expect(1, LEN);
    assert_eq!(carried(&pair.peer, message_lane(lane)), 2 * LEN);
}

fn a_buffered_active_message_comes_with_its_payload(pair: &Pair, _: Lane) {
    let (posts, has_come) = (Posts::new(&pair.worker), Rc::new(Cell::new(false)));
    let note = has_come.clone();
    pair.worker.on_active_message(1, move |message| {
        assert_eq!(message.header(), b"odd");
        assert!(message.payload() == Some(&pattern(1, LEN + 1)));
        note.set(true);
    });
    // SAFETY: the ticket keeps the bytes.
    let post = |start: *mut u8, token| unsafe {
        let data = Data::contiguous(start, LEN + 1);
        pair.peer.post_send_active(1, b"odd", data, SendMode::Buffered, token)
    };
    posts.finish(pair.sends().then(|| posts.start(pattern(1, LEN + 1), post)));
    pair.worker.progress_until(None, || has_come.get() || !pair.receives()).unwrap();
}

fn without_a_threshold_a_long_message_needs_no_receive(lane: Lane) {
    // It is more than a new peer's credit.
    const LEN: usize = (1 << 20) + 4097;
    ranks(lane, 2).env("UCR_RNDV_THRESH", "inf").run(|rank| {
        let pair = Pair::join(rank);
        for (is_posted_first, room) in [(false, LEN), (true, LEN), (false, 70_001), (true, 70_001)]
        {
            let early = is_posted_first.then(|| pair.post(Match::any(), room)).flatten();
            pair.sync();
            finish([pair.offer(1, LEN), pair.offer(2, SMALL)].into_iter().flatten());
            pair.sync();
            if let Some(receive) = early.or_else(|| pair.post(Match::any(), room)) {
                let (result, bytes) = receive.wait();
                let expected =
                    if room < LEN { Err(ErrorKind::Truncated { len: LEN }) } else { Ok(1) };
                assert_eq!(result.map(|it| it.tag).map_err(|error| error.kind()), expected);
                check(1, &bytes[..room]);
                pair.expect(2, SMALL);
            }
        }
        assert_eq!(carried(&pair.peer, Lane::Cma), 0);
        pair.sync();
    });
}

fn shared_memory_and_the_network_each_have_a_threshold(lane: Lane) {
    ranks(lane, 2).env("UCR_RNDV_THRESH", "intra:100,inter:300").run(|rank| {
        let pair = Pair::join(rank);
        let (posts, from) =
            (Posts::new(&pair.worker), if message_lane(lane) == Lane::Mm { 100 } else { 300 });
        let send = |len| pair.sends().then(|| posts.send(&pair.peer, 1, len, SendMode::Standard));
        posts.finish(send(from - 1));
        let announced = send(from);
        if let Some(announced) = &announced {
            let is_announced = || pair.worker.awaits_receive(announced.request());
            pair.worker.progress_until(None, is_announced).unwrap();
        }
        pair.sync();
        if pair.receives() {
            [from - 1, from].into_iter().for_each(|len| pair.expect(1, len));
        }
        let stale = announced.as_ref().map(|it| it.request());
        posts.finish(announced);
        assert!(stale.is_none_or(|request| !pair.worker.awaits_receive(request)));
        pair.sync();
    });
}

fn a_long_eager_message_that_is_given_up_arrives_whole_or_not_at_all(lane: Lane) {
    // It is more than the lane holds for a receiver that makes no call.
    let len = if lane == Lane::Tcp { 48 << 20 } else { 6 << 20 };
    let ranks = ranks(lane, 2).env("UCR_RNDV_THRESH", "inf").env("UCR_EAGER_LIMIT", "inf");
    ranks.env("UCR_SERVICE_THREAD", "n").run(|rank| {
        let pair = Pair::join(rank);
        // This gets the credit.
        pair.transfer(1, len);
        for is_posted_first in [false, true] {
            pair.peer.flush().unwrap();
            pair.sync();
            let early = is_posted_first.then(|| pair.post(Match::tag(2), len)).flatten();
            rank.barrier();
            if pair.sends() {
                let (bytes, before) = (pattern(9, len), carried(&pair.peer, message_lane(lane)));
                let result = pair.peer.send_until(2, &bytes, Instant::now() + 10 * MOMENT);
                assert_eq!(kind(result), ErrorKind::TimedOut);
                assert!(carried(&pair.peer, message_lane(lane)) > before, "none of it has left");
            }
            rank.barrier();
            finish(pair.offer(2, SMALL));
            // A receive that had matched the message fails in its place.
            if let Some(early) = early {
                assert_eq!(kind(early.wait().0), ErrorKind::Cancelled);
            }
            if pair.receives() {
                assert_eq!(pair.await_arrival(Match::any()).len, SMALL);
                pair.expect(2, SMALL);
            }
        }
        pair.sync();
    });
}
