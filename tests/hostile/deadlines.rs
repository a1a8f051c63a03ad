//! A deadline holds whatever is arriving. The tests count the work that a call has done, not its time.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucr::{ErrorKind, Match};
use ucr_testkit::{check, pattern, usage};

use crate::common::{LOCAL_LANES, using};
use crate::support::{LARGE, Pair, SMALL, finish, kind};

/// Far more than a turn copies.
const HUGE: usize = 128 << 20;

#[test]
fn a_deadline_stops_the_handlers_and_the_callbacks_of_a_flood() {
    const COUNT: u64 = 200;
    const PAUSE: Duration = Duration::from_millis(1);
    using("mm", 2).run(|rank| {
        let pair = Pair::join(rank);
        let (calls, mut byte) = (Rc::new(Cell::new(0)), 0);
        let call = |calls: Rc<Cell<u64>>| {
            move || {
                std::thread::sleep(PAUSE);
                calls.update(|calls| calls + 1);
            }
        };
        if pair.sends() {
            (0..COUNT).for_each(|_| pair.peer.send_active(1, b"", b"").unwrap());
            (0..COUNT).for_each(|_| pair.peer.send(1, b"x").unwrap());
            pair.peer.flush().unwrap();
            return pair.sync();
        }
        let handle = call(calls.clone());
        pair.worker.on_active_message(1, move |_| handle());
        for _ in 0..COUNT {
            let callback = call(calls.clone());
            // SAFETY: the byte outlasts every callback, and only these receives write it.
            unsafe { pair.worker.recv_raw(Match::tag(1), &mut byte, 1, move |_| callback()) };
        }
        while calls.get() < 2 * COUNT {
            let before = calls.get();
            pair.linger(2 * PAUSE);
            assert!(calls.get() - before <= 10, "{} calls", calls.get() - before);
        }
        pair.sync();
    });
}

#[test]
fn a_handler_that_blocks_for_its_payloads_does_not_keep_the_caller() {
    const COUNT: u64 = 40;
    using("mm", 2).run(|rank| {
        let (pair, handled) = (Pair::join(rank), Rc::new(Cell::new(0)));
        let offer = |seed| pair.peer.isend_active(1, b"", pattern(seed, LARGE));
        let sends: Vec<_> = (0..COUNT).filter(|_| pair.sends()).map(offer).collect();
        let (count, mut payload) = (handled.clone(), vec![0; LARGE]);
        pair.worker.on_active_message(1, move |message| {
            message.recv(&mut payload).unwrap();
            check(count.replace(count.get() + 1), &payload);
            std::thread::sleep(Duration::from_millis(1));
        });
        while pair.receives() && handled.get() < COUNT {
            let before = handled.get();
            pair.linger(Duration::ZERO);
            // Each of the few turns of a call handles one.
            assert!(handled.get() - before <= 4, "{} calls", handled.get() - before);
        }
        finish(sends);
        pair.sync();
    });
}

/// Has a receive time out on the huge message with tag 1.
fn give_up(pair: &Pair, buffer: &mut [u8]) {
    let deadline = Instant::now() + Duration::from_micros(200);
    let error = pair.worker.recv_until(Match::tag(1), buffer, deadline).unwrap_err();
    assert!(
        error.kind() == ErrorKind::TimedOut && error.to_string().contains("next receive"),
        "{error}"
    );
}

#[test]
fn a_huge_message_costs_its_late_receive_no_memory_and_keeps_its_place() {
    for (tls, _) in LOCAL_LANES {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            let sends = [pair.offer(1, HUGE), pair.offer(2, SMALL)];
            if pair.receives() {
                let mut buffer = vec![1; HUGE];
                pair.await_arrival(Match::tag(2));
                let before = usage::resident();
                (0..3).for_each(|_| give_up(&pair, &mut buffer));
                let grown = usage::resident().saturating_sub(before);
                assert!(grown < HUGE / 16, "{grown} more bytes are resident");
                buffer.fill(0);
                let deadline = Instant::now() + ucr_testkit::DEADLINE;
                assert_eq!(
                    pair.worker.recv_until(Match::any(), &mut buffer, deadline).unwrap().tag,
                    1
                );
                check(1, &buffer);
                pair.expect(2, SMALL);
            }
            finish(sends.into_iter().flatten());
            pair.sync();
        });
    }
}

#[test]
fn a_cancellation_that_crosses_a_late_receive_still_ends_the_send() {
    for (tls, _) in LOCAL_LANES {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            let send = pair.sends().then(|| pair.peer.isend(1, vec![0_u8; HUGE]));
            pair.transfer(2, SMALL);
            rank.barrier();
            send.iter().for_each(|send| send.cancel());
            rank.barrier();
            match send {
                Some(send) => assert_eq!(kind(send.wait().0), ErrorKind::Cancelled),
                // It matches before it reads the withdrawal, unless its lane is read on the way.
                None => {
                    let late = pair.worker.recv_until(
                        Match::tag(1),
                        &mut vec![0_u8; HUGE],
                        Instant::now(),
                    );
                    assert_eq!(kind(late), ErrorKind::TimedOut);
                }
            }
            pair.sync();
            assert_eq!(pair.worker.probe(Match::any()).unwrap(), None);
        });
    }
}

/// Each copy goes to pages that nothing has touched, so they show what a call has done.
#[track_caller]
fn in_a_step<T>(call: impl FnOnce() -> T) -> T {
    let (result, touched) = usage::first_touched(call);
    assert!(touched < HUGE / 4, "one call has copied {touched} bytes");
    result
}

#[test]
fn a_huge_message_whose_receive_was_dropped_is_handed_on_in_steps() {
    using("sm", 2).run(|rank| {
        let pair = Pair::join(rank);
        let send = pair.offer(1, HUGE);
        if pair.receives() {
            pair.await_arrival(Match::tag(1));
            in_a_step(|| drop(pair.post(Match::tag(1), HUGE)));
            let heir = in_a_step(|| pair.post(Match::tag(1), HUGE).unwrap());
            while !heir.is_done() {
                in_a_step(|| pair.progress());
            }
            crate::support::verify(heir, 1, HUGE);
        }
        finish(send);
        pair.sync();
    });
}
