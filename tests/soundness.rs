//! Corners of safe code that could lose, reorder or strand a message, or free memory too early.

mod support;

use std::cell::Cell;
use std::io::IoSlice;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use support::threadless::{alternate, pair, worker};
use tracing::{Event, Metadata, span};
use ucr::{Access, ErrorKind, Match, Worker};
use ucr_testkit::{Ranks, check, pattern};

const LARGE: usize = 1 << 20;

fn is_readable(worker: &Worker) -> bool {
    poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

fn arm(worker: &Worker) {
    while !worker.arm().unwrap() {
        worker.progress().unwrap();
    }
}

struct Panicking;

static PANICS: AtomicUsize = AtomicUsize::new(0);

impl tracing::Subscriber for Panicking {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, _: &Event<'_>) {
        PANICS.fetch_add(1, Relaxed);
        panic!("the log is broken");
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_panicking_subscriber_does_not_unwind_through_the_engine() {
    // In a process of its own, since an event that another test's thread meets first stays off.
    Ranks::new(1).run(|_| {
        tracing::subscriber::set_global_default(Panicking).unwrap();
        let (to_receiver, to_sender) = pair();
        let before = PANICS.load(Relaxed);
        let closed = to_receiver.iclose();
        alternate([to_receiver.worker(), to_sender.worker()], || closed.is_done());
        closed.wait().0.unwrap();
        assert!(PANICS.load(Relaxed) > before, "the close has logged nothing");
    });
}

#[test]
fn a_message_that_outlasts_its_receive_keeps_its_place() {
    let (to_receiver, to_sender) = pair();
    let (sender, receiver) = (to_receiver.worker(), to_sender.worker());
    to_receiver.send(1, &pattern(1, 8)).unwrap();
    let sends = [2, 3].map(|tag| to_receiver.isend(tag, pattern(tag, LARGE)));
    for tag in [2, 3] {
        let late = receiver.recv_until(
            Match::tag(tag),
            &mut vec![0_u8; LARGE],
            Instant::now() + Duration::from_millis(20),
        );
        assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
    }
    for tag in [1, 2, 3] {
        let receive = receiver.irecv_vec::<u8>(Match::any());
        alternate([sender, receiver], || receive.is_done());
        let (received, bytes) = receive.wait();
        assert_eq!(received.unwrap().tag, tag);
        check(tag, &bytes);
    }
    assert!(sends.into_iter().all(|send| send.wait().0.is_ok()));
}

#[test]
fn a_call_that_polls_leaves_an_armed_descriptor_readable() {
    let (to_owner, to_origin) = pair();
    let (origin, owner) = (to_owner.worker(), to_origin.worker());
    let window = owner.window(LARGE, Access::all()).unwrap();
    let opened = to_owner.iopen(&window.key());
    alternate([origin, owner], || opened.is_done());
    let (remote, data) = (opened.wait().0.unwrap(), vec![1_u8; LARGE]);
    let calls: [&dyn Fn(); 2] =
        [&|| remote.put(0, &data).unwrap(), &|| _ = origin.progress().unwrap()];
    for call in calls.repeat(3) {
        arm(origin);
        to_origin.send(1, b"wake").unwrap();
        call();
        // A wait would end anyway, with the timer that a worker with peers has.
        std::thread::sleep(support::MOMENT);
        assert!(is_readable(origin));
    }
}

#[test]
fn room_in_the_ring_wakes_whoever_was_refused() {
    let (to_receiver, to_sender) = pair();
    while to_receiver.try_send(1, &[0_u8; 64]).unwrap() {}
    arm(to_receiver.worker());
    // Whatever is left of the wire-up would make it readable too.
    while is_readable(to_receiver.worker()) {
        to_receiver.worker().progress().unwrap();
        arm(to_receiver.worker());
    }
    while to_sender.worker().progress().unwrap() {}
    assert!(is_readable(to_receiver.worker()));
}

#[test]
fn a_scope_that_drains_with_handlers_pending_sleeps() {
    let receiver = worker();
    let address = receiver.address().clone();
    let (handled, (drains, draining)) = (Rc::new(Cell::new(false)), mpsc::channel());
    let note = handled.clone();
    receiver.on_active_message(1, move |_| note.set(true));
    let sender = std::thread::spawn(move || {
        let peer = worker().connect(&address).unwrap();
        peer.connected().wait().0.unwrap();
        let send = peer.isend(1, pattern(1, LARGE));
        draining.recv().unwrap();
        peer.send_active(1, &[], b"pending").unwrap();
        std::thread::sleep(Duration::from_millis(500));
        send.wait().0.unwrap();
    });
    receiver.progress_until(None, || receiver.probe(Match::any()).unwrap().is_some()).unwrap();
    let cpu = || {
        Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime))
            .unwrap()
    };
    let (before, mut bytes) = (cpu(), vec![0_u8; LARGE]);
    receiver.scope(|scope| {
        std::mem::forget(scope.irecv(Match::any(), &mut bytes));
        drains.send(()).unwrap();
    });
    assert!(cpu() - before < Duration::from_millis(100));
    check(1, &bytes);
    assert!(!handled.get());
    receiver.progress().unwrap();
    assert!(handled.get(), "no handler was pending");
    sender.join().unwrap();
}

#[test]
fn a_gathered_send_on_a_closed_endpoint_to_self_fails() {
    let worker = worker();
    let itself = worker.connect(worker.address()).unwrap();
    itself.close().unwrap();
    let sent = itself.send_vectored(1, &[IoSlice::new(b"one"), IoSlice::new(b"two")]);
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn messages_behind_a_handler_that_panics_are_still_handled() {
    let worker = worker();
    let handled = Rc::new(Cell::new(0));
    let count = handled.clone();
    worker.on_active_message(1, move |message| {
        if count.replace(count.get() + 1) == 0 {
            message.endpoint().send_active(1, &[], b"second").unwrap();
            while message.endpoint().worker().progress().unwrap() {}
            panic!("the first message is bad");
        }
    });
    worker.connect(worker.address()).unwrap().send_active(1, &[], b"first").unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| worker.progress())).is_err());
    worker.progress().unwrap();
    assert_eq!(handled.get(), 2);
}

#[test]
fn a_request_whose_wait_ends_in_a_panic_keeps_its_buffer_until_its_own_end() {
    let (to_receiver, to_sender) = pair();
    let (sender, receiver) = (to_receiver.worker(), to_sender.worker());
    let data = Arc::<[u8]>::from(pattern(1, LARGE));
    let send = to_receiver.isend(1, data.clone());
    sender.on_active_message(1, |_| panic!("the handler is bad"));
    to_sender.send_active(1, &[], b"").unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| send.wait())).is_err());
    assert_eq!(Arc::strong_count(&data), 2);
    let receive = receiver.irecv(Match::tag(1), Vec::<u8>::with_capacity(LARGE));
    alternate([sender, receiver], || receive.is_done() && Arc::strong_count(&data) == 1);
    assert!(receive.wait().1 == *data);
}

#[test]
fn a_vector_that_waits_for_a_short_message_counts_only_whole_items() {
    let (to_receiver, to_sender) = pair();
    let receiver = to_sender.worker();
    for is_awaited in [false, true] {
        let exchange = |len| {
            let receive = receiver.irecv(Match::tag(1), Vec::<u32>::with_capacity(4));
            to_receiver.send(1, &vec![0xff_u8; len]).unwrap();
            let (result, items) = match is_awaited {
                true => {
                    // A task that had to wait would take the way of any other operation.
                    alternate([to_receiver.worker(), receiver], || receive.is_done());
                    receiver.block_on(receive).unwrap()
                }
                false => receive.wait(),
            };
            (result.map(|received| received.len).map_err(|error| error.kind()), items)
        };
        assert_eq!(exchange(8), (Ok(8), vec![u32::MAX; 2]));
        assert_eq!(exchange(6), (Err(ErrorKind::InvalidInput), vec![u32::MAX]));
    }
}

#[test]
fn a_vector_without_a_length_is_not_taken_for_room_to_get_into() {
    let worker = worker();
    let window = worker.window(8, Access::READ).unwrap();
    let remote = worker.connect(worker.address()).unwrap().open(&window.key()).unwrap();
    let (got, empty) = remote.iget(0, Vec::<u8>::with_capacity(8)).wait();
    assert_eq!(got.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(worker.expose(empty, Access::READ).unwrap_err().kind(), ErrorKind::InvalidInput);
}
