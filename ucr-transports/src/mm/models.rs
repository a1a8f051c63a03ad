//! loom checks every interleaving of the ring, the wake-up protocol, the claims and the status.

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::Arc;
use loom::thread;

use super::baton::{Baton, Line};
use super::bell::{self, Bell};
use super::claim::Claim;
use super::ring::{Consumer, Producer, Ring, SLOTS};
use super::status::Status;
use super::sync::AtomicU64;
use crate::frame::Header;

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
            let mut producer = Producer::default();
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
fn the_baton_keeps_its_place_among_the_slots_and_comes_back() {
    // SAFETY: the line's body is writable.
    let fill = |value: u8| move |body: *mut u8| unsafe { body.write(value) };
    loom::model(move || {
        let shared = Arc::new((Ring::default(), Line::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let mut producer = Producer::default();
            push(&mut producer, &theirs.0, 0);
            Baton::new(true).pass(&theirs.1, producer.position, Header::new(1, 1), 1, fill(1));
            push(&mut producer, &theirs.0, 2);
        });
        let (mut consumer, mut baton, mut next) = (Consumer::default(), Baton::new(false), 0);
        while next < 3 {
            let slot = consumer.peek(&shared.0).unwrap();
            let passed = baton.peek(&shared.1, consumer.position).unwrap();
            let Some((header, ..)) = passed.or(slot) else {
                thread::yield_now();
                continue;
            };
            assert_eq!(header.word, next);
            next += 1;
            if passed.is_some() {
                baton.take();
                baton.pass(&shared.1, 0, Header::new(1, 9), 1, fill(9));
            } else {
                consumer.advance();
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_sleeping_receiver_sees_the_frame_or_is_kicked() {
    loom::model(|| {
        let shared = Arc::new((Ring::default(), Bell::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            push(&mut Producer::default(), &theirs.0, 1);
            theirs.1.wants_kick(bell::FRAME, false)
        });
        shared.1.arm(bell::FRAME);
        let seen = Consumer::default().peek(&shared.0).unwrap().is_some();
        assert!(sender.join().unwrap() || seen);
    });
}

#[test]
fn a_sleeping_sender_sees_the_room_or_is_kicked() {
    loom::model(|| {
        let shared = Arc::new((Ring::default(), Bell::default()));
        let mut producer = Producer::default();
        (0..SLOTS).for_each(|_| push(&mut producer, &shared.0, 1));
        let theirs = shared.clone();
        let receiver = thread::spawn(move || {
            let mut consumer = Consumer::default();
            consumer.advance();
            consumer.publish(&theirs.0);
            theirs.1.wants_kick(bell::ROOM, false)
        });
        shared.1.arm(bell::FRAME | bell::ROOM);
        let seen = producer.has_room(&shared.0);
        assert!(receiver.join().unwrap() || seen);
    });
}

#[test]
fn every_chunk_is_claimed_once() {
    loom::model(|| {
        let claim = Arc::new(Claim::default());
        claim.open(7, 3);
        let theirs = claim.clone();
        let sender = thread::spawn(move || {
            assert!(!theirs.take_back(6));
            (0..).take_while(|_| theirs.take_back(7)).count()
        });
        let pulled = (0..).take_while(|_| claim.take_front(7)).count();
        assert_eq!(usize::from(claim.close()), pulled);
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
            push(&mut Producer::default(), &theirs.0, 1);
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
