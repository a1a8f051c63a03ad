//! Receives that start when their message is already in shared memory, and so take a short cut.

mod support;

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use support::threadless::{alternate, pair, worker};
use ucr::{Endpoint, Match, Received, Request};
use ucr_testkit::{check, pattern};

#[test]
fn matching_does_not_depend_on_whether_message_or_receive_came_first() {
    const MESSAGES: usize = 600;
    let (sender, receiver) = pair();
    let (worker, mut at_once) = (receiver.worker(), 0);
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut draw = |_| (u64::from(random.u8(..) < 3), [0, 8, 49, 200, 3000][random.usize(..5)]);
        let messages: Vec<(u64, usize)> = (0..MESSAGES).map(&mut draw).collect();
        let mut wanted: Vec<u64> = messages.iter().map(|message| message.0).collect();
        wanted.rotate_left(seed as usize % 3);

        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        while sends.len() + receives.len() < 2 * MESSAGES {
            for index in (sends.len()..MESSAGES).take(random.usize(..40)) {
                let (tag, len) = messages[index];
                sends.push(sender.isend(tag, pattern(index as u64, len)));
            }
            for &tag in wanted.iter().skip(receives.len()).take(random.usize(..40)) {
                receives.push(worker.irecv(Match::tag(tag), Vec::<u8>::with_capacity(3000)));
                at_once += usize::from(receives.last().unwrap().is_done());
            }
            sender.worker().progress().unwrap();
        }
        alternate([sender.worker(), worker], || receives.iter().all(|receive| receive.is_done()));

        let mut left: Vec<_> = messages.into_iter().zip(0..).collect();
        for (receive, tag) in receives.into_iter().zip(wanted) {
            let ((_, len), index) = left.remove(left.iter().position(|m| m.0.0 == tag).unwrap());
            let (received, bytes) = receive.wait();
            assert_eq!((received.unwrap().tag, bytes.len()), (tag, len), "seed {seed}");
            check(index, &bytes);
        }
    }
    assert!(at_once > MESSAGES, "the short cut was hardly taken");
}

#[test]
fn a_worker_whose_receives_never_wait_still_accepts_a_new_peer() {
    let (sender, receiver) = pair();
    let newcomer = worker().connect(receiver.worker().address()).unwrap();
    let connected = newcomer.connected();
    alternate([sender.worker(), newcomer.worker()], || {
        sender.send(1, b"again").unwrap();
        receiver.worker().irecv(Match::tag(1).from(&receiver), vec![0_u8; 5]).wait().0.unwrap();
        connected.is_done()
    });
    connected.wait().0.unwrap();
}

struct Chain {
    ends: (Endpoint, Endpoint),
    left: Cell<usize>,
    depth: Cell<usize>,
}

/// Sends an empty message, and receives it with a callback that does so again.
fn extend(chain: Rc<Chain>) {
    chain.ends.0.send::<u8>(1, &[]).unwrap();
    let worker = chain.ends.1.worker().clone();
    let next = move |result: ucr::Result<_>| {
        result.unwrap();
        assert!(chain.depth.replace(chain.depth.get() + 1) < 2, "callbacks nest");
        if chain.left.replace(chain.left.get() - 1) > 1 {
            extend(chain.clone());
        }
        chain.depth.set(chain.depth.get() - 1);
    };
    // SAFETY: there are no bytes.
    unsafe { worker.recv_raw(Match::tag(1), std::ptr::null_mut(), 0, next) };
}

#[test]
fn callbacks_that_each_start_the_next_receive_do_not_fill_the_stack() {
    let chain = Rc::new(Chain { ends: pair(), left: 1000.into(), depth: 0.into() });
    extend(chain.clone());
    alternate([chain.ends.0.worker(), chain.ends.1.worker()], || chain.left.get() == 0);
}

/// Keeps `DEPTH` receives going against a ring that is never empty, until a handler has run.
fn outrun<B>(ends: &(Endpoint, Endpoint), mut post: impl FnMut(Match) -> Request<Received, B>) {
    const DEPTH: usize = 16;
    let ((sender, receiver), handled) = (ends, Rc::new(Cell::new(false)));
    let other = worker().connect(receiver.worker().address()).unwrap();
    let (connected, seen) = (other.connected(), handled.clone());
    alternate([other.worker(), receiver.worker()], || connected.is_done());
    receiver.worker().on_active_message(1, move |_| seen.set(true));
    (0..2 * DEPTH).for_each(|_| sender.send::<u8>(1, &[]).unwrap());
    let wanted = Match::tag(1).from(receiver);
    let mut window: VecDeque<_> = (0..DEPTH).map(|_| post(wanted)).collect();
    other.send_active::<u8>(1, &[], &[]).unwrap();
    for _ in 0..1000 {
        sender.send::<u8>(1, &[]).unwrap();
        window.push_back(post(wanted));
        window.pop_front().unwrap().wait().0.unwrap();
    }
    assert!(handled.get());
}

#[test]
fn a_window_of_receives_that_never_wait_does_not_starve_a_handler() {
    let ends = pair();
    outrun(&ends, |wanted| ends.1.worker().irecv(wanted, Vec::<u8>::new()));
    let ends = pair();
    ends.1.worker().scope(|scope| outrun(&ends, |wanted| scope.irecv::<u8>(wanted, &mut [])));
}
