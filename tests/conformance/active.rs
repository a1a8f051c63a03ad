//! Active messages.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use ucr::{ActiveMessage, ErrorKind, Lane, Match, Request, Worker};
use ucr_testkit::{check, pattern};

use crate::lanes::{assert_carried, ranks, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, carried, finish, kind};

on_every_lane!(
    messages_of_every_size_wait_for_their_handler_in_order,
    a_handler_receives_and_replies,
    a_refused_payload_never_moves,
    limits_are_errors,
    a_handler_that_panics_is_called_again,
    a_message_that_no_handler_has_had_can_be_cancelled,
);
between_processes!(
    kept_messages_hold_their_sender_back,
    a_kept_message_of_a_dead_sender_is_an_error
);

/// Keeps the messages of one id.
struct Inbox(Worker, Rc<RefCell<VecDeque<ActiveMessage>>>);

impl Inbox {
    fn new(worker: &Worker, id: u16) -> Self {
        let kept = Rc::<RefCell<VecDeque<_>>>::default();
        let weak = Rc::downgrade(&kept);
        worker.on_active_message(id, move |message| {
            weak.upgrade().inspect(|kept| kept.borrow_mut().push_back(message));
        });
        Self(worker.clone(), kept)
    }

    fn next(&self) -> ActiveMessage {
        self.0.progress_until(None, || !self.1.borrow().is_empty()).unwrap();
        self.1.borrow_mut().pop_front().unwrap()
    }
}

/// Starts an active message with the patterns of `seed`, on the sender.
fn offer(
    pair: &Pair,
    id: u16,
    seed: u64,
    header: usize,
    len: usize,
) -> Option<Request<(), Vec<u8>>> {
    pair.sends().then(|| pair.peer.isend_active(id, &pattern(!seed, header), pattern(seed, len)))
}

fn accept(message: ActiveMessage, seed: u64, header: usize, len: usize) {
    assert_eq!((message.header(), message.len()), (&pattern(!seed, header)[..], len));
    message.payload().inspect(|payload| assert_eq!(*payload, pattern(seed, len)));
    assert!(len > SMALL || message.payload().is_some());
    let (received, bytes) = message.irecv(Vec::with_capacity(len)).wait();
    assert_eq!((received.unwrap().len, bytes.len()), (len, len));
    check(seed, &bytes);
}

fn messages_of_every_size_wait_for_their_handler_in_order(pair: &Pair, lane: Lane) {
    let lens = [LARGE, 0, 1, SMALL, 16 << 10, (16 << 10) - 1024, 70_000];
    let shapes = || (0..).zip(lens.into_iter().flat_map(|len| [(0, len), (13, len), (1024, len)]));
    let other = offer(pair, 0, 99, 1, 1);
    let sends: Vec<_> = shapes()
        .filter_map(|(seed, (header, len))| offer(pair, u16::MAX, seed, header, len))
        .collect();
    pair.transfer(1, SMALL);
    if pair.receives() {
        assert!(pair.worker.probe(Match::any()).unwrap().is_none());
        let inbox = Inbox::new(&pair.worker, u16::MAX);
        shapes().for_each(|(seed, (header, len))| accept(inbox.next(), seed, header, len));
        accept(Inbox::new(&pair.worker, 0).next(), 99, 1, 1);
    }
    finish(sends.into_iter().chain(other));
    assert_carried(pair, lane, 3 * LARGE);
}

fn a_handler_receives_and_replies(pair: &Pair, _: Lane) {
    let replies = Inbox::new(&pair.worker, 2);
    pair.worker.on_active_message(1, |message| {
        let (sender, header) = (message.endpoint(), message.header().to_vec());
        let mut bytes = vec![0_u8; message.len()];
        assert_eq!(message.recv(&mut bytes).unwrap().source, sender.id());
        drop(sender.isend_active(2, &header, bytes));
    });
    let lens = [LARGE, SMALL, LARGE];
    finish(
        (0..).zip(lens).filter_map(|(seed, len)| offer(pair, 1, seed, 8, len)).collect::<Vec<_>>(),
    );
    if pair.sends() {
        (0..).zip(lens).for_each(|(seed, len)| accept(replies.next(), seed, 8, len));
        pair.peer.send_active(1, &pattern(!7, 3), &pattern(7, SMALL)).unwrap();
        accept(replies.next(), 7, 3, SMALL);
    }
    pair.sync();
}

fn a_refused_payload_never_moves(pair: &Pair, lane: Lane) {
    pair.worker.on_active_message(1, |message| assert!(message.payload().is_none()));
    if let Some(send) = offer(pair, 1, 1, 8, LARGE) {
        let (result, bytes) = send.wait();
        assert_eq!((kind(result), bytes.len()), (ErrorKind::Rejected, LARGE));
    }
    pair.transfer(1, SMALL);
    assert!(carried(&pair.peer, lane) < LARGE);
}

fn limits_are_errors(pair: &Pair, _: Lane) {
    assert_eq!(kind(pair.peer.send_active(1, &[0; 1025], b"")), ErrorKind::InvalidInput);
    let inbox = Inbox::new(&pair.worker, 1);
    for len in [SMALL, LARGE] {
        let send = offer(pair, 1, 1, 8, len);
        if pair.receives() {
            let mut start = [0_u8; 100];
            assert_eq!(kind(inbox.next().recv(&mut start)), ErrorKind::Truncated { len });
            check(1, &start);
        }
        finish(send);
    }
}

fn a_handler_that_panics_is_called_again(pair: &Pair, _: Lane) {
    pair.worker.on_active_message(1, |message| panic::resume_unwind(Box::new(message.len())));
    for len in [1, 2] {
        pair.sync();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            if pair.receives() {
                pair.rank.tell(0, &[]);
            }
            if pair.sends() {
                pair.rank.hear(pair.rank.size() - 1);
                finish(offer(pair, 1, 1, 0, len));
            }
            pair.worker.progress_until(None, || !pair.receives()).unwrap();
        }));
        assert_eq!(
            outcome.err().map(|payload| *payload.downcast().unwrap()),
            pair.receives().then_some(len)
        );
    }
    pair.transfer(1, LARGE);
}

fn kept_messages_hold_their_sender_back(lane: Lane) {
    ranks(lane, 2).env("UCR_EAGER_LIMIT", "256k").env("UCR_UNEXPECTED_LIMIT", "64").run(|rank| {
        const LEN: usize = 4096;
        let (pair, count) = (Pair::join(rank), 300 + scaled(lane, 2000) as u64);
        let inbox = Inbox::new(&pair.worker, 1);
        let sends: Vec<_> = (0..count).filter_map(|seed| offer(&pair, 1, seed, 8, LEN)).collect();
        pair.sync();
        pair.linger(5 * MOMENT);
        let kept = inbox.1.borrow().len();
        assert!(kept <= (256 << 10) / LEN + 64, "{kept} messages are kept");
        if pair.receives() {
            (0..count).for_each(|seed| accept(inbox.next(), seed, 8, LEN));
        }
        finish(sends);
        pair.sync();
    });
}

fn a_kept_message_of_a_dead_sender_is_an_error(lane: Lane) {
    ranks(lane, 2).env("UCR_PEER_TIMEOUT", "5s").run(|rank| {
        let pair = Pair::join(rank);
        let inbox = Inbox::new(&pair.worker, 1);
        finish([SMALL, LARGE].map(|len| offer(&pair, 1, 1, 8, len)).into_iter().flatten());
        let (small, large) = (inbox.next(), inbox.next());
        rank.kill(0);
        assert_eq!(
            kind(large.irecv(Vec::<u8>::with_capacity(LARGE)).wait().0),
            ErrorKind::PeerLost
        );
        assert_eq!(kind(small.endpoint().send_active(2, &[], b"reply")), ErrorKind::PeerLost);
        accept(small, 1, 8, SMALL);
    });
}

fn a_message_that_no_handler_has_had_can_be_cancelled(pair: &Pair, _: Lane) {
    let mut sends: Vec<_> = (0..4).filter_map(|seed| offer(pair, 1, seed, 9, LARGE)).collect();
    // The first of the two is withdrawn on its way, and the second while it waits for a handler.
    sends.get(1).inspect(|send| send.cancel());
    pair.transfer(1, SMALL);
    for send in sends.extract_if(1.min(sends.len())..3.min(sends.len()), |_| true) {
        (0..3).for_each(|_| send.cancel());
        assert_eq!(kind(send.wait().0), ErrorKind::Cancelled);
    }
    pair.sync();
    if pair.receives() {
        let inbox = Inbox::new(&pair.worker, 1);
        [0, 3].into_iter().for_each(|seed| accept(inbox.next(), seed, 9, LARGE));
    }
    finish(sends);
}
