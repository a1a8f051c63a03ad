//! Messages that go by way of a `Pack`, or lie in many runs.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use ucr::{Data, ErrorKind, Lane, Match, SendMode};
use ucr_testkit::pattern;

use crate::lanes::{assert_carried, carried_for};
use crate::support::packs::Packed;
use crate::support::posts::Posts;
use crate::support::{LARGE, Pair, SMALL, kind, verify};

on_every_lane!(
    packed_messages_of_every_size_arrive,
    a_truncated_message_is_unpacked_as_far_as_it_fits,
    a_panic_in_a_pack_fails_only_its_message,
    a_pack_cannot_call_its_worker,
    a_pack_cannot_take_a_buffer_from_a_request_in_flight,
    long_runs_go_by_the_bulk_lane,
);

const SIZES: [usize; 6] = [0, 1, 4097, (64 << 10) - 1, (64 << 10) + 1, LARGE];
const MODES: [SendMode; 2] = [SendMode::Standard, SendMode::Buffered];

fn packed_messages_of_every_size_arrive(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for (tag, (len, mode)) in (1..).zip(SIZES.iter().flat_map(|&len| MODES.map(|it| (len, it)))) {
        for is_posted_first in [true, false] {
            let target = Packed::of(Vec::new());
            let post = || posts.recv_packed(Match::tag(tag), len + 7, target.clone());
            let early = (pair.receives() && is_posted_first).then(post);
            pair.sync();
            let source = Packed::of(pattern(tag, len));
            let send =
                pair.sends().then(|| posts.send_packed(&pair.peer, (tag, len, mode), source));
            if pair.receives() {
                posts.finish([early.unwrap_or_else(|| {
                    pair.await_arrival(Match::tag(tag));
                    post()
                })]);
                assert!(target.into_bytes() == pattern(tag, len), "{len} bytes, {mode:?}");
            }
            posts.finish(send);
        }
    }
}

fn a_truncated_message_is_unpacked_as_far_as_it_fits(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for (len, room) in [(SMALL, 13), (300_001, 0), (300_001, 70_001)] {
        for mode in MODES {
            let last = Rc::new(RefCell::new(0));
            let note = last.clone();
            let target = Packed::of(Vec::new()).with_hook(move |end| *note.borrow_mut() = end);
            let receive =
                pair.receives().then(|| posts.recv_packed(Match::tag(1), room, target.clone()));
            pair.sync();
            let send = pair.sends().then(|| posts.send(&pair.peer, 1, len, mode));
            if let Some(receive) = receive {
                assert_eq!(kind(posts.wait(receive).result), ErrorKind::Truncated { len });
                assert_eq!(last.take(), room, "{len} bytes, {mode:?}");
                assert!(target.into_bytes() == pattern(1, room));
            }
            posts.finish(send);
        }
    }
}

fn a_panic_in_a_pack_fails_only_its_message(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for (len, mode) in [(SMALL, MODES[0]), (300_001, MODES[0]), (300_001, MODES[1])] {
        println!("{len} bytes, {mode:?}");
        let fragile = |bytes| Packed::of(bytes).with_hook(move |end| assert!(end < len));
        let send = pair
            .sends()
            .then(|| posts.send_packed(&pair.peer, (1, len, mode), fragile(pattern(1, len))));
        if pair.receives() {
            assert_eq!(
                kind(posts.wait(posts.recv(Match::tag(1), len)).result),
                ErrorKind::Cancelled
            );
        }
        if let Some(send) = send {
            assert_eq!(kind(posts.wait(send).result), ErrorKind::Cancelled);
        }

        let send = pair.sends().then(|| posts.send(&pair.peer, 1, len, mode));
        if pair.receives() {
            let receive = posts.recv_packed(Match::tag(1), len, fragile(Vec::new()));
            assert_eq!(kind(posts.wait(receive).result), ErrorKind::Cancelled);
        }
        posts.finish(send);
        pair.transfer(1, SMALL);
    }
    pair.peer.flush().unwrap();
}

/// Moves a message, and runs `hook` within the sender's `Pack`.
fn transfer_with_hook(pair: &Pair, hook: impl Fn(usize) + 'static) {
    let (posts, source) = (Posts::new(&pair.worker), Packed::of(pattern(1, SMALL)).with_hook(hook));
    let send = pair.sends().then(|| posts.send_packed(&pair.peer, (1, SMALL, MODES[0]), source));
    if pair.receives() {
        pair.expect(1, SMALL);
    }
    posts.finish(send);
}

fn a_pack_cannot_call_its_worker(pair: &Pair, _: Lane) {
    let (peer, clones) = (pair.peer.clone(), Rc::new(RefCell::new(Vec::new())));
    let kept = clones.clone();
    transfer_with_hook(pair, move |_| {
        assert_eq!(kind(peer.worker().progress()), ErrorKind::InvalidInput);
        assert_eq!(kind(peer.send(2, &[0_u8])), ErrorKind::InvalidInput);
        assert_eq!(kind(peer.worker().recv(Match::any(), &mut [0_u8])), ErrorKind::InvalidInput);
        assert_eq!(kind(peer.abort()), ErrorKind::InvalidInput);
        // Handles that the worker had not counted would upset its count when they are dropped.
        let clone = || catch_unwind(AssertUnwindSafe(|| peer.clone())).ok();
        kept.borrow_mut().extend([clone(), clone(), clone()]);
    });
    drop(clones);
    pair.exchange(&pair.peer);
}

fn a_pack_cannot_take_a_buffer_from_a_request_in_flight(pair: &Pair, _: Lane) {
    let post = || pair.sends().then(|| pair.worker.irecv(Match::tag(2), vec![0_u8; SMALL]));
    let (waited, dropped) = (RefCell::new(post()), RefCell::new(post()));
    transfer_with_hook(pair, move |_| {
        drop(dropped.take());
        let wait = AssertUnwindSafe(|| waited.take().map(|request| request.wait().1));
        assert!(!matches!(catch_unwind(wait), Ok(Some(_))), "the worker may still write that");
    });
    pair.sync();
    if pair.receives() {
        (0..3).for_each(|_| pair.peer.send(2, &pattern(2, SMALL)).unwrap());
    }
    if let Some(receive) = post() {
        verify(receive, 2, SMALL);
    }
}

/// `len` bytes as runs of `run` bytes, in the reverse of their order in memory.
fn backwards(start: *mut u8, len: usize, run: usize) -> Data {
    let offsets = (0..len).step_by(run).rev();
    Data::scattered(offsets.map(|at| (start.wrapping_add(at).cast_const(), run.min(len - at))))
}

fn long_runs_go_by_the_bulk_lane(pair: &Pair, lane: Lane) {
    let posts = Posts::new(&pair.worker);
    let mut cases =
        vec![(LARGE, 300_001, LARGE), (LARGE, LARGE, 200_003), (LARGE, 99_991, 131_073)];
    if !matches!(lane, Lane::Rc | Lane::Ud) {
        // More runs than one system call takes, on either side and on both.
        cases.extend([
            (12 << 20, 4099, 12 << 20),
            (12 << 20, 12 << 20, 4201),
            (12 << 20, 4099, 4201),
        ]);
    }
    for (len, sent_run, received_run) in cases {
        println!("{len} bytes in runs of {sent_run}, then {received_run}");
        let before = (carried_for(pair, lane), pair.peer.lanes().traffic(lane).zero_copy);
        pair.sync();
        // SAFETY: the ticket keeps the bytes.
        let post = |start, token| unsafe {
            pair.peer.post_send(1, backwards(start, len, sent_run), SendMode::Standard, token)
        };
        let send = pair.sends().then(|| posts.start(pattern(1, len), post));
        if pair.receives() {
            // SAFETY: the ticket keeps the bytes.
            let post = |start, token| unsafe {
                pair.worker.post_recv(Match::tag(1), backwards(start, len, received_run), token)
            };
            let ended = posts.wait(posts.start(vec![0; len], post));
            ended.result.unwrap();
            let message = |bytes: &[u8], run| bytes.chunks(run).rev().collect::<Vec<_>>().concat();
            assert!(message(&ended.bytes, received_run) == message(&pattern(1, len), sent_run));
        }
        posts.finish(send);
        assert_carried(pair, lane, before.0 + len);
        if lane == Lane::Rc {
            assert!(pair.peer.lanes().traffic(lane).zero_copy >= before.1 + len as u64);
        }
    }
}
