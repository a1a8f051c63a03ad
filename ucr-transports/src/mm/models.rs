//! loom checks every interleaving of the ring, the wake-up protocol, the claims and the status.

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::Arc;
use loom::thread;

use super::claim::{Claim, Offer};
use super::doorbell::{self, Doorbell, Ringer};
use super::reply::{Line, Turn};
use super::ring::{Consumer, Producer, Ring, SLOTS};
use super::status::Status;
use super::sync::AtomicU64;
use crate::frame::Header;
use crate::lane::Armed;

fn push(producer: &mut Producer, ring: &Ring, value: u8) {
    // SAFETY: a slot's body is writable.
    producer.push(ring, Header::new(1, value.into()), 1, |body| unsafe { body.write(value) });
}

#[test]
fn frames_arrive_whole_and_in_order_across_a_wrap() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let shared = ring.clone();
        let sender = thread::spawn(move || {
            let mut producer = Producer::new(u64::MAX);
            for value in 0..=SLOTS as u8 {
                while !producer.has_room(&shared) {
                    thread::yield_now();
                }
                push(&mut producer, &shared, value);
            }
        });
        let mut consumer = Consumer::default();
        for value in 0..=SLOTS as u8 {
            let (header, _, body) = loop {
                match consumer.peek(&ring).unwrap() {
                    Some(slot) => break slot,
                    None => thread::yield_now(),
                }
            };
            // SAFETY: the slot is not yet published as consumed.
            assert_eq!((header.word, unsafe { body.read() }), (value.into(), value));
            consumer.advance();
            consumer.publish(&ring);
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_reply_keeps_its_place_among_the_slots_and_the_turn_comes_back() {
    // SAFETY: the line's body is writable.
    let fill = |value: u8| move |body: *mut u8| unsafe { body.write(value) };
    loom::model(move || {
        let shared = Arc::new((Ring::default(), Line::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let mut producer = Producer::new(u64::MAX);
            push(&mut producer, &theirs.0, 0);
            Turn::new(true).write(&theirs.1, producer.position, Header::new(1, 1), 1, fill(1));
            push(&mut producer, &theirs.0, 2);
        });
        let (mut consumer, mut turn, mut next) = (Consumer::default(), Turn::new(false), 0);
        while next < 3 {
            let slot = consumer.peek(&shared.0).unwrap();
            let passed = turn.peek(&shared.1, consumer.position).unwrap();
            let Some((header, ..)) = passed.or(slot) else {
                thread::yield_now();
                continue;
            };
            assert_eq!(header.word, next);
            next += 1;
            if passed.is_some() {
                turn.take();
                turn.write(&shared.1, 0, Header::new(1, 9), 1, fill(9));
            } else {
                consumer.advance();
            }
        }
        sender.join().unwrap();
    });
}

/// A ringer after this many changes. It leaves its barriers out from the second on.
fn ringer_after(changes: usize, doorbell: &Doorbell) -> Ringer {
    let mut ringer = Ringer::default();
    (0..changes).for_each(|_| assert!(!ringer.must_wake(doorbell, doorbell::FRAME)));
    ringer
}

/// A sleeper, or a worker that parks a ring, arms the doorbell and runs `look` while the peer runs
/// `change`. That holds for a peer that is calm, becomes busy just now, is busy, or calms down.
fn assert_no_wake_up_is_lost<S: 'static>(
    reason: u64,
    make: fn() -> S,
    change: fn(&S),
    look: fn(&S) -> bool,
) {
    for (earlier, concurrent, calms_down) in
        [(0, 0, false), (0, 2, false), (2, 0, false), (2, 0, true)]
    {
        loom::model(move || {
            let shared = Arc::new((make(), Doorbell::default()));
            let (theirs, mut ringer) = (shared.clone(), ringer_after(earlier, &shared.1));
            let peer = thread::spawn(move || {
                let woken_early = (0..concurrent).any(|_| ringer.must_wake(&theirs.1, reason));
                change(&theirs.0);
                let wakes = ringer.must_wake(&theirs.1, reason);
                if calms_down {
                    ringer.calm_down(&theirs.1);
                }
                wakes || woken_early
            });
            let armed = shared.1.arm(doorbell::FRAME | reason);
            let is_seen = look(&shared.0);
            let is_woken = peer.join().unwrap();
            assert!(is_seen || is_woken || armed == Armed::Almost);
            assert!(armed == Armed::Surely || earlier + concurrent >= 2);
        });
    }
}

#[test]
fn a_sleeping_receiver_sees_the_frame_or_is_woken_or_looks_again() {
    assert_no_wake_up_is_lost(
        doorbell::FRAME,
        Ring::default,
        |ring| {
            let mut producer = Producer::new(u64::MAX);
            push(&mut producer, ring, 1);
        },
        |ring| Consumer::default().peek(ring).unwrap().is_some(),
    );
}

#[test]
fn a_sleeping_receiver_sees_the_reply_or_is_woken_or_looks_again() {
    assert_no_wake_up_is_lost(
        doorbell::FRAME,
        Line::default,
        |line| Turn::new(true).write(line, 0, Header::new(1, 1), 0, |_| {}),
        |line| Turn::new(false).is_offered(line),
    );
}

#[test]
fn a_sleeping_sender_sees_the_room_or_is_woken_or_looks_again() {
    assert_no_wake_up_is_lost(
        doorbell::ROOM,
        Ring::default,
        |ring| Consumer { position: 1 }.publish(ring),
        |ring| {
            let mut producer = Producer::new(u64::MAX);
            producer.position = SLOTS;
            producer.has_room(ring)
        },
    );
}

#[test]
fn every_chunk_is_claimed_once() {
    loom::model(|| {
        let claim = Arc::new(Claim::default());
        let offer = |ticket| Offer { ticket, chunks: 0..3 };
        claim.close(&offer(1));
        let theirs = claim.clone();
        let sender = thread::spawn(move || {
            assert!(theirs.take_back(&offer(1)).is_none());
            (0..).take_while(|_| theirs.take_back(&offer(2)).is_some()).count()
        });
        let pulled = (0..).take_while(|_| claim.take_front(&offer(2))).count();
        assert_eq!(usize::from(claim.close(&offer(2))), pulled);
        assert_eq!(pulled + sender.join().unwrap(), 3);
    });
}

#[test]
fn a_frame_that_a_flush_vouches_for_is_seen_by_a_reader_that_stops() {
    loom::model(|| {
        let shared = Arc::new((Ring::default(), Status::default()));
        shared.1.set_reading(true);
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            push(&mut Producer::new(u64::MAX), &theirs.0, 1);
            theirs.1.is_reading()
        });
        shared.1.set_reading(false);
        let seen = Consumer::default().peek(&shared.0).unwrap().is_some();
        assert!(!sender.join().unwrap() || seen);
    });
}

#[test]
fn a_put_that_succeeds_is_in_the_window_that_has_moved() {
    for owner_waits in [true, false] {
        loom::model(move || {
            let shared = Arc::new((Status::default(), Status::default(), AtomicU64::new(0)));
            let theirs = shared.clone();
            let origin = thread::spawn(move || {
                let (owner, origin, word) = &*theirs;
                origin.begin_access(owner, 0, false).then(|| {
                    word.store(1, Relaxed);
                    origin.end_access(owner, 0, false)
                })
            });
            let (owner, other, word) = &*shared;
            owner.step_move();
            while owner_waits && other.is_accessing() {
                thread::yield_now();
            }
            owner.step_move();
            let copied = word.load(Relaxed);
            match origin.join().unwrap() {
                None => assert_eq!(copied, 0),
                Some(true) => assert_eq!(copied, 1),
                Some(false) => assert!(!owner_waits),
            }
        });
    }
}
