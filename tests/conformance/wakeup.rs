//! Requests as futures, and the descriptor that an event loop waits on.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use ucr::{Lane, Match, Worker};
use ucr_testkit::{check, pattern};

use crate::lanes::{assert_carried, ranks, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, finish};

on_every_lane!(
    a_request_wakes_its_latest_waker,
    an_event_loop_needs_only_the_descriptor,
    a_future_may_be_dropped_after_any_number_of_polls,
);

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Flag {
    fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }
}

fn readable(worker: &Worker, within: Option<Duration>) -> bool {
    let within = within.map(|time| time.try_into().unwrap());
    poll(&mut [PollFd::new(worker, PollFlags::IN)], within.as_ref()).unwrap() == 1
}

/// A whole event loop. It has no timeout, so after a lost wake-up it waits for the worker's timer.
fn run<F: Future>(worker: &Worker, future: F) -> F::Output {
    let (mut future, woken) = (pin!(future), Arc::new(Flag(true.into())));
    loop {
        if woken.0.swap(false, SeqCst)
            && let Poll::Ready(output) = woken.poll(future.as_mut())
        {
            return output;
        }
        if !worker.progress().unwrap() && worker.arm().unwrap() && !woken.0.load(SeqCst) {
            readable(worker, None);
        }
    }
}

fn a_request_wakes_its_latest_waker(pair: &Pair, _: Lane) {
    let (earlier, latest) = (Arc::<Flag>::default(), Arc::<Flag>::default());
    let mut receive = pair.post(Match::tag(1), LARGE);
    if let Some(receive) = &mut receive {
        assert!(
            earlier.poll(Pin::new(receive)).is_pending()
                && latest.poll(Pin::new(receive)).is_pending()
        );
    }
    pair.sync();
    let send = pair.offer(1, LARGE);
    if let Some(receive) = &mut receive {
        pair.worker.progress_until(None, || latest.0.load(SeqCst)).unwrap();
        let Poll::Ready((Ok(_), bytes)) = latest.poll(Pin::new(receive)) else {
            panic!("woken in vain")
        };
        check(1, &bytes);
        assert!(!earlier.0.load(SeqCst));
    }
    finish(send);
}

fn an_event_loop_needs_only_the_descriptor(pair: &Pair, lane: Lane) {
    // The timer comes once a second, too seldom to get this many rounds done before the deadline.
    // Bursts that fill the lane make the sender sleep too.
    let rounds = [(SMALL, 1)]
        .repeat(scaled(lane, 500))
        .into_iter()
        .chain([(LARGE, 2), (4096, scaled(lane, 2000))]);
    run(&pair.worker, async {
        for (len, burst) in rounds {
            let sends: Vec<_> = (0..burst).map(|_| pair.peer.isend(1, pattern(1, len))).collect();
            for _ in 0..burst {
                let (received, bytes) = pair.worker.irecv_vec(Match::tag(1)).await;
                assert_eq!(received.unwrap().len, len);
                check(1, &bytes);
            }
            for send in sends {
                send.await.0.unwrap();
            }
        }
        pair.peer.iflush().await.0.unwrap();
    });
    assert_carried(pair, lane, 2 * LARGE);
    pair.sync();
    // With nothing to do, the descriptor must fall quiet, or the loop would spin.
    while pair.worker.progress().unwrap()
        || !pair.worker.arm().unwrap()
        || readable(&pair.worker, Some(MOMENT))
    {}
}

fn a_future_may_be_dropped_after_any_number_of_polls(pair: &Pair, _: Lane) {
    for polls in 0..12 {
        let has_received = Cell::new(false);
        let mut exchange = Box::pin(async {
            let send = pair.peer.isend(polls, pattern(polls, LARGE));
            let receive = pair.worker.irecv(Match::tag(polls), Vec::<u8>::with_capacity(LARGE));
            assert!(receive.await.1 == pattern(polls, LARGE));
            has_received.set(true);
            send.await.0.unwrap();
        });
        for _ in 0..polls {
            if Arc::<Flag>::default().poll(exchange.as_mut()).is_ready() {
                break;
            }
            pair.progress();
        }
        drop(exchange);
        // Had a buffer been freed, these would reuse it.
        let scribbles = [(); 2].map(|()| pattern(99, LARGE));
        pair.peer.send(100, b"after").unwrap();
        assert_eq!(pair.worker.recv_vec::<u8>(Match::tag(100)).unwrap().1, b"after");
        // The first poll starts the send, whose message only a finished receive may keep.
        if polls > 0 && !has_received.get() {
            pair.expect(polls, LARGE);
        }
        pair.peer.flush().unwrap();
        scribbles.iter().for_each(|bytes| check(99, bytes));
    }
}

#[test]
fn another_thread_wakes_a_sleeping_worker() {
    ranks(Lane::Mm, 1).run(|_| {
        // A worker that has peers also wakes by itself, once a second.
        let worker = ucr::Context::new().unwrap().worker().unwrap();
        let later = |waker: Waker, flag: Arc<Flag>| {
            thread::spawn(move || {
                thread::sleep(MOMENT);
                flag.wake();
                waker.wake();
            })
        };
        let [first, second, third] = [(); 3].map(|()| Arc::<Flag>::default());
        later(worker.waker().unwrap(), first.clone());
        worker.progress_until(None, || first.0.load(SeqCst)).unwrap();

        later(worker.waker().unwrap(), second.clone());
        while !second.0.load(SeqCst) {
            if !worker.progress().unwrap() && worker.arm().unwrap() && !second.0.load(SeqCst) {
                readable(&worker, None);
            }
        }

        let mut thread = None;
        let woken = std::future::poll_fn(|cx| {
            thread.get_or_insert_with(|| later(cx.waker().clone(), third.clone()));
            if third.0.load(SeqCst) { Poll::Ready(7) } else { Poll::Pending }
        });
        assert_eq!(worker.block_on(woken).unwrap(), 7);
    });
}

#[test]
fn a_busy_socket_that_has_left_the_poller_is_back_when_the_worker_is_armed() {
    ranks(Lane::Tcp, 2).run(|rank| {
        let pair = Pair::join(rank);
        let (worker, peer) = (&pair.worker, &pair.peer);
        let listing = format!("/proc/self/fdinfo/{}", worker.as_raw_fd());
        let polled = || std::fs::read_to_string(&listing).unwrap().matches("tfd:").count();
        let settle = || while worker.progress().unwrap() || !worker.arm().unwrap() {};
        settle();
        let all = polled();
        for round in 0..1000_u32 {
            peer.send(1, &[round]).unwrap();
            let answer = worker.irecv(Match::tag(1), Vec::<u32>::with_capacity(1));
            while !answer.is_done() {
                worker.progress().unwrap();
            }
            assert_eq!(answer.wait().1, [round]);
        }
        assert_eq!(polled(), all - 1);
        settle();
        assert_eq!(polled(), all);
        rank.barrier();
    });
}
