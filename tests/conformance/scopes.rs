//! What the end of a scope does with the operations that are left.

use std::panic::{self, AssertUnwindSafe};

use ucr::{Access, ErrorKind, Key, Lane, Match};
use ucr_testkit::{check, pattern};

use crate::lanes::{assert_carried, ranks};
use crate::support::{LARGE, MOMENT, Member, Pair, SMALL, finish, kind, verify};

on_every_lane!(
    scopes_that_all_leave_their_sends_do_not_wait_for_one_another,
    a_cancelled_scope_waits_for_nobody_and_leaves_no_trace,
);
between_processes!(
    a_scope_that_unwinds_leaves_an_error_in_the_place_of_its_message,
    a_scope_finishes_its_sends_and_puts_for_a_late_peer,
    a_send_that_was_queued_when_its_scope_unwound_leaves_an_error_too,
);

fn a_scope_finishes_its_sends_and_puts_for_a_late_peer(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let pair = Pair::join(rank);
        let messages = [pattern(1, SMALL), pattern(1, LARGE), pattern(1, SMALL + 1)];
        if pair.receives() {
            let window = pair.worker.expose(vec![0_u8; LARGE], Access::all()).unwrap();
            rank.tell(0, &window.key().to_bytes());
            pair.await_arrival(Match::tag(1));
            pair.linger(MOMENT);
            assert_eq!(rank.try_hear(0), None, "the scope has not waited");
            messages
                .iter()
                .for_each(|it| verify(pair.worker.irecv_vec(Match::tag(1)), 1, it.len()));
            pair.hear(0);
            check(1, &window.revoke());
            return rank.tell(0, &[]);
        }
        let remote = pair.peer.open(&Key::from_bytes(&pair.hear(1)).unwrap()).unwrap();
        pair.worker.scope(|scope| {
            messages.iter().for_each(|message| drop(scope.isend(&pair.peer, 1, message)));
            // The fence keeps the second put from starting before the scope's end.
            drop(scope.iput(&remote, 0, &messages[0]));
            remote.fence();
            std::mem::forget(scope.iput(&remote, 0, &messages[1]));
        });
        rank.tell(1, &[]);
        // The forgotten request holds the worker, so no drop will wait for the messages to arrive.
        pair.hear(1);
        assert_carried(&pair, lane, LARGE);
    });
}

fn scopes_that_all_leave_their_sends_do_not_wait_for_one_another(pair: &Pair, _: Lane) {
    let (source, mut target) = (pattern(1, LARGE), vec![0_u8; LARGE]);
    pair.worker.scope(|scope| {
        drop(scope.irecv(Match::tag(1), &mut target));
        let _sends = [(); 2].map(|()| scope.isend(&pair.peer, 1, &source));
    });
    drop(source);
    (0..2).for_each(|_| pair.expect(1, LARGE));
    assert_eq!(pair.worker.probe(Match::any()).unwrap(), None);
}

fn a_scope_that_unwinds_leaves_an_error_in_the_place_of_its_message(lane: Lane) {
    ranks(lane, 2).run(|rank| unwind_and_receive(&Pair::join(rank)));
}

fn unwind_and_receive(pair: &Pair) {
    let (mut source, mut target) = (pattern(1, LARGE), vec![0_u8; LARGE]);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        pair.worker.scope(|scope| {
            std::mem::forget(scope.irecv(Match::tag(2), &mut target));
            std::mem::forget(scope.isend(&pair.peer, 1, &source));
            panic::resume_unwind(Box::new(()));
        })
    }));
    assert!(outcome.is_err());
    source.fill(0xEE);
    pair.peer.send(1, &pattern(1, SMALL)).unwrap();
    pair.sync();
    let mut buffer = vec![0_u8; LARGE];
    assert_eq!(kind(pair.worker.recv(Match::tag(1), &mut buffer)), ErrorKind::Cancelled);
    assert!(!buffer.contains(&0xEE), "it holds what the sender wrote afterwards");
    pair.expect(1, SMALL);
    assert_eq!(kind(pair.peer.flush()), ErrorKind::Cancelled);
    pair.sync();
    let send = pair.peer.isend(2, pattern(2, LARGE));
    pair.expect(2, LARGE);
    finish([send]);
    assert!(target.iter().all(|&byte| byte == 0));
    pair.sync();
}

fn a_send_that_was_queued_when_its_scope_unwound_leaves_an_error_too(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let peer = member.worker.connect(&member.addresses[1]).unwrap();
            let unwind = || {
                member.worker.scope(|scope| {
                    let _unconnected = scope.isend(&peer, 1, b"first");
                    panic::resume_unwind(Box::new(()));
                })
            };
            assert!(panic::catch_unwind(AssertUnwindSafe(unwind)).is_err());
            peer.send(1, b"second").unwrap();
        } else {
            assert_eq!(kind(member.worker.recv_vec::<u8>(Match::any())), ErrorKind::Cancelled);
            assert_eq!(member.worker.recv_vec::<u8>(Match::any()).unwrap().1, b"second");
        }
        member.sync();
    });
}

fn a_cancelled_scope_waits_for_nobody_and_leaves_no_trace(pair: &Pair, _: Lane) {
    let source = pattern(1, LARGE);
    if pair.sends() {
        pair.worker.scope(|scope| scope.isend(&pair.peer, 1, &source).cancel());
        pair.worker.scope(|scope| {
            let send = scope.isend(&pair.peer, 1, &source);
            scope.cancel();
            assert_eq!(kind(send.wait().0), ErrorKind::Cancelled);
        });
    }
    pair.rank.barrier();
    pair.transfer(2, SMALL);
    assert_eq!(pair.worker.probe(Match::any()).unwrap(), None);
    pair.peer.flush().unwrap();
}

#[test]
fn a_scope_with_more_sends_than_credit_ends() {
    ranks(Lane::Loopback, 1).env("UCR_UNEXPECTED_LIMIT", "64").run(|rank| {
        let (pair, source) = (Pair::join(rank), pattern(1, 70_000));
        // The second round reuses the first one's entries, in another order.
        for _ in 0..2 {
            pair.worker
                .scope(|scope| (0..100).for_each(|_| drop(scope.isend(&pair.peer, 1, &source))));
            (0..100).for_each(|_| pair.expect(1, source.len()));
        }
    });
}
