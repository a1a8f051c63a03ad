//! Messages that are posted on raw memory, and end as completions.

use std::cell::RefCell;
use std::rc::Rc;

use ucr::{Data, ErrorKind, Lane, Match, SendMode};
use ucr_testkit::{check, pattern};

use crate::lanes::{assert_carried, ranks};
use crate::support::posts::Posts;
use crate::support::{LARGE, MOMENT, Pair, SMALL, finish, kind};

on_every_lane!(
    posted_messages_arrive_in_every_mode,
    a_truncated_receive_tells_its_tag_and_source,
    a_taken_or_an_active_message_can_be_posted,
    a_cancelled_operation_has_one_completion,
    a_request_can_end_as_a_completion,
    a_held_message_is_received_within_the_call,
    a_loop_of_the_callers_own_keeps_a_rally_going,
    an_active_message_is_tried_and_leaves_whole_or_not_at_all,
);
between_processes!(peeking_and_taking_make_no_progress);

fn posted_messages_arrive_in_every_mode(pair: &Pair, lane: Lane) {
    let posts = Posts::new(&pair.worker);
    for mode in [SendMode::Standard, SendMode::Buffered, SendMode::Synchronous] {
        for (tag, len) in (1..).zip([0, SMALL, LARGE]) {
            let send = pair.sends().then(|| posts.send(&pair.peer, tag, len, mode));
            if pair.receives() {
                pair.await_arrival(Match::any());
            }
            pair.sync();
            if let Some(send) = send.as_ref().filter(|_| mode == SendMode::Synchronous) {
                assert!(!posts.has_ended(send));
            }
            pair.sync();
            if pair.receives() {
                posts.verify(posts.recv(Match::any(), len + 1), tag, len);
            }
            posts.finish(send);
        }
    }
    assert_carried(pair, lane, 2 * LARGE);
}

fn a_held_message_is_received_within_the_call(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    finish([1, 2].into_iter().filter_map(|tag| pair.offer(tag, SMALL)));
    if pair.receives() {
        pair.await_arrival(Match::tag(2));
        for (filter, tag) in [(Match::tag(2), 2), (Match::any(), 1)] {
            let receive = posts.recv(filter, SMALL);
            assert!(!pair.worker.has_completions() && posts.has_ended(&receive));
            posts.verify(receive, tag, SMALL);
        }
    }
}

fn a_loop_of_the_callers_own_keeps_a_rally_going(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for tag in 0..100 {
        if pair.sends() {
            pair.peer.send(tag, &pattern(tag, 8)).unwrap();
        }
        let receive = posts.recv(Match::any(), 8);
        if !posts.has_ended(&receive) {
            while !pair.worker.has_completions() {
                pair.worker.progress_expectantly().unwrap();
                std::thread::yield_now();
            }
        }
        posts.verify(receive, tag, 8);
        if !pair.sends() {
            pair.peer.send(tag, &pattern(tag, 8)).unwrap();
        }
    }
    pair.sync();
}

fn an_active_message_is_tried_and_leaves_whole_or_not_at_all(pair: &Pair, _: Lane) {
    let arrived = Rc::new(RefCell::new(Vec::new()));
    let note = arrived.clone();
    pair.worker.on_active_message(3, move |message| {
        note.borrow_mut().push((message.header().to_vec(), message.payload().map(<[u8]>::to_vec)));
    });
    if pair.sends() {
        assert!(!pair.peer.try_send_active(3, b"long", &pattern(1, LARGE)).unwrap());
        while !pair.peer.try_send_active(3, b"short", &pattern(2, SMALL)).unwrap() {
            pair.progress();
        }
    }
    if pair.receives() {
        pair.worker.progress_until(None, || !arrived.borrow().is_empty()).unwrap();
        assert_eq!(*arrived.borrow(), [(b"short".to_vec(), Some(pattern(2, SMALL)))]);
    }
    pair.sync();
}

fn a_truncated_receive_tells_its_tag_and_source(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for (tag, len) in [(5, SMALL), (6, LARGE)] {
        let receive = pair.receives().then(|| posts.recv(Match::any(), len / 2));
        let send = pair.offer(tag, len);
        if let Some(ended) = receive.map(|receive| posts.wait(receive)) {
            assert_eq!(kind(ended.result), ErrorKind::Truncated { len });
            assert_eq!((ended.received.tag, ended.received.source), (tag, pair.peer.id()));
            check(tag, &ended.bytes);
        }
        finish(send);
    }
}

fn a_taken_or_an_active_message_can_be_posted(pair: &Pair, _: Lane) {
    let (posts, active) = (Posts::new(&pair.worker), Rc::new(RefCell::new(None)));
    let slot = active.clone();
    pair.worker.on_active_message(3, move |message| *slot.borrow_mut() = Some(message));
    for len in [SMALL, LARGE] {
        let (data, mode) = (|start: *mut u8| Data::contiguous(start, len), SendMode::Standard);
        // SAFETY: the ticket keeps the bytes.
        let post = |start, token| unsafe {
            pair.peer.post_send_active(3, b"header", data(start), mode, token)
        };
        let sends = pair
            .sends()
            .then(|| [posts.send(&pair.peer, 1, len, mode), posts.start(pattern(2, len), post)]);
        if pair.receives() {
            pair.worker.progress_until(None, || active.borrow().is_some()).unwrap();
            let taken = pair.worker.take(Match::tag(1)).unwrap().unwrap();
            // SAFETY: the ticket keeps the bytes.
            let post = |start, token| unsafe { taken.post_recv(data(start), token) };
            posts.verify(posts.start(vec![0; len], post), 1, len);

            let message = active.take().unwrap();
            assert_eq!(message.header(), b"header");
            // SAFETY: the ticket keeps the bytes.
            let post = |start, token| unsafe { message.post_recv(data(start), token) };
            let ended = posts.wait(posts.start(vec![0; len], post));
            ended.result.unwrap();
            check(2, &ended.bytes);
        }
        posts.finish(sends.into_iter().flatten());
        pair.sync();
    }
}

fn peeking_and_taking_make_no_progress(lane: Lane) {
    ranks(lane, 2).env("UCR_SERVICE_THREAD", "n").run(|rank| {
        let pair = Pair::join(rank);
        pair.rank.barrier();
        if pair.sends() {
            pair.peer.send(1, &pattern(1, SMALL)).unwrap();
        }
        pair.rank.barrier();
        if pair.receives() {
            std::thread::sleep(MOMENT);
            assert_eq!(pair.worker.peek(Match::any()).unwrap(), None);
            assert!(pair.worker.take(Match::any()).unwrap().is_none());
            let arrived = pair.await_arrival(Match::any());
            assert_eq!(pair.worker.peek(Match::any()).unwrap(), Some(arrived));
            let message = pair.worker.take(Match::any()).unwrap().unwrap();
            assert_eq!(pair.worker.peek(Match::any()).unwrap(), None);
            check(1, &message.irecv(Vec::<u8>::with_capacity(SMALL)).wait().1[..SMALL]);
        }
        pair.sync();
    });
}

fn a_cancelled_operation_has_one_completion(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    let receive = posts.recv(Match::tag(9), 8);
    let stale = receive.request();
    pair.worker.cancel_raw(stale);
    assert_eq!(kind(posts.wait(receive).result), ErrorKind::Cancelled);

    // This receive reuses the entry, which the old name must not reach.
    let receive = pair.receives().then(|| posts.recv(Match::tag(1), SMALL));
    pair.worker.abort_raw(stale);
    pair.sync();
    if pair.sends() {
        let send = posts.send(&pair.peer, 2, LARGE, SendMode::Standard);
        pair.worker.cancel_raw(send.request());
        assert_eq!(kind(posts.wait(send).result), ErrorKind::Cancelled);
    }
    pair.sync();
    if pair.sends() {
        // The receiver makes no call until this has ended.
        let send = posts.send(&pair.peer, 3, LARGE, SendMode::Standard);
        pair.worker.abort_raw(send.request());
        assert!(posts.has_ended(&send));
        assert_eq!(kind(posts.wait(send).result), ErrorKind::Cancelled);
    }
    pair.rank.barrier();
    finish(pair.offer(1, SMALL));
    if let Some(receive) = receive {
        posts.verify(receive, 1, SMALL);
        assert_eq!(pair.worker.peek(Match::any()).unwrap(), None);
    }
}

fn a_request_can_end_as_a_completion(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    let send = pair.offer(1, LARGE);
    let post_flush = || posts.start(Vec::new(), |_, token| pair.peer.iflush().post(token));
    let flush = pair.sends().then(post_flush);
    pair.sync();
    assert!(flush.iter().all(|flush| !posts.has_ended(flush)));
    pair.sync();
    if pair.receives() {
        pair.expect(1, LARGE);
    }
    posts.finish(flush);
    assert!(send.iter().all(|send| send.is_done()));
    posts.finish([posts.start(Vec::new(), |_, token| pair.peer.connected().post(token))]);
}
