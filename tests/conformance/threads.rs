//! A worker per thread, and the progress thread with its shared handles.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ucr::{
    Access, Address, Atomic, Block, Context, ErrorKind, Key, Lane, Match, SharedEndpoint,
    SharedWorker,
};
use ucr_testkit::{Rank, check, pattern};

use crate::lanes::{message_lane, ranks, scaled};
use crate::support::{LARGE, MOMENT, Member, SMALL, kind};

on_every_lane!(
    shared => threads_share_an_endpoint_and_each_keeps_its_order,
    a_dropped_receive_swallows_no_later_message,
    a_window_is_served_while_its_owner_sleeps,
    active_messages_leave_the_thread_and_a_panic_does_not_end_it,
);
between_processes!(each_thread_has_its_own_worker, a_dead_peer_gives_the_buffers_back,);

/// A progress thread, connected to the other rank's, or to itself on a lone rank.
pub struct Side<'r> {
    pub rank: &'r Rank,
    pub worker: SharedWorker,
    pub peer: SharedEndpoint,
}

impl<'r> Side<'r> {
    pub fn join(rank: &'r Rank) -> Self {
        let worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
        let address = Address::from_bytes(&swap(rank, &worker.address().to_bytes())).unwrap();
        let peer = worker.connect(&address).wait().unwrap();
        peer.connected().wait().unwrap();
        Self { rank, worker, peer }
    }

    /// Runs `test` on both sides of `lane`.
    pub fn run(lane: Lane, test: fn(&Side, Lane)) {
        ranks(lane, if lane == Lane::Loopback { 1 } else { 2 }).run(|rank| {
            let side = Side::join(rank);
            let lanes = side.peer.with(|peer| Ok(peer.lanes())).wait().unwrap();
            assert_eq!(lanes.message, Some(message_lane(lane)));
            rank.barrier();
            test(&side, lane);
            rank.barrier();
        });
    }
}

/// Gives `bytes` to the other side, and returns the other side's.
fn swap(rank: &Rank, bytes: &[u8]) -> Vec<u8> {
    rank.allgather(bytes).swap_remove(rank.size() - 1 - rank.index())
}

fn threads_share_an_endpoint_and_each_keeps_its_order(side: &Side, lane: Lane) {
    let len = |seed| if seed % 100 == 0 { LARGE } else { SMALL };
    let seeds = 0..scaled(lane, 300) as u64;
    thread::scope(|scope| {
        for tag in 0..4 {
            let (worker, peer, seeds) = (&side.worker, &side.peer, seeds.clone());
            scope.spawn(move || {
                let sends: Vec<_> =
                    seeds.clone().map(|seed| peer.send(tag, pattern(seed, len(seed)))).collect();
                let post = |seed| worker.recv(Match::tag(tag), Vec::with_capacity(len(seed)));
                let receives: Vec<_> = seeds.clone().map(post).collect();
                // Waiting backwards shows that the calls fixed the order, and not the polling.
                for (seed, (send, receive)) in sends.into_iter().zip(receives).enumerate().rev() {
                    let ((received, bytes), (sent, source)) = (receive.wait(), send.wait());
                    assert_eq!(received.unwrap().source, peer.id());
                    assert!(sent.is_ok() && bytes == source);
                    check(seed as u64, &bytes);
                }
            });
        }
    });
}

fn a_dropped_receive_swallows_no_later_message(side: &Side, lane: Lane) {
    let patient =
        side.worker.recv_vec::<u8>(Match::tag(2)).wait_until(Instant::now() + MOMENT).unwrap_err();
    // This holds the thread up inside `progress`, where it goes on to match what has arrived.
    let (entered, inside) = mpsc::channel();
    side.worker.on_active_message(1, move |_| {
        entered.send(()).unwrap();
        thread::sleep(Duration::from_millis(2));
    });
    for round in 0..scaled(lane, 100) as u64 {
        let dropped = (
            side.worker.recv_vec::<u64>(Match::tag(1)),
            side.worker.recv(Match::tag(1), vec![0_u64]),
        );
        side.rank.barrier();
        drop(side.peer.send_active(1, &[], ""));
        inside.recv().unwrap();
        drop(dropped);
        side.rank.barrier();
        drop(side.peer.send(1, vec![round]));
        assert_eq!(side.worker.recv_vec::<u64>(Match::tag(1)).wait().unwrap().1, [round]);
    }
    side.rank.barrier();
    side.peer.send_sync(2, "late").wait().0.unwrap();
    assert_eq!(patient.wait().unwrap().1, b"late");
}

fn a_window_is_served_while_its_owner_sleeps(side: &Side, _: Lane) {
    let window = side.worker.expose(pattern(1, LARGE), Access::all()).wait().unwrap();
    let key = Key::from_bytes(&swap(side.rank, &window.key().to_bytes())).unwrap();
    let remote = side.peer.open(&key).wait().unwrap();
    assert_eq!((remote.len(), remote.access()), (LARGE, Access::all()));
    let whole = [Block { local: 0, remote: 0, len: LARGE }];
    let get = remote.get_batch(&whole, vec![0_u8; LARGE]);
    remote.fence();
    drop(remote.put(0, vec![41_u64]));
    remote.fence();
    assert_eq!(remote.atomic(0, Atomic::Add(1_u64)).wait().unwrap(), 41);
    assert_eq!(remote.get(0, vec![0_u64]).wait().1, [42]);
    check(1, &get.wait().1);
    drop(remote.put_batch(&whole, pattern(2, LARGE)));
    drop(remote.notify(1, "done"));

    side.worker.recv_vec::<u8>(Match::tag(1)).wait().unwrap();
    assert_eq!(window.with(|window| Ok(window.len())).wait().unwrap(), LARGE);
    check(2, &window.revoke().wait().unwrap());
    remote.flush().wait().unwrap();
    side.rank.barrier();
    let (result, data) = remote.put(0, "stale").wait();
    assert_eq!((kind(result), data), (ErrorKind::Access, "stale"));
}

fn active_messages_leave_the_thread_and_a_panic_does_not_end_it(side: &Side, _: Lane) {
    let (arrivals, inbox) = mpsc::channel();
    side.worker.on_active_message(1, move |message| {
        assert_ne!(message.header(), b"panic");
        arrivals.send(message).unwrap();
    });
    assert_eq!(
        kind(side.worker.with::<()>(|_| panic!("in a closure")).wait()),
        ErrorKind::Cancelled
    );
    assert_eq!(
        kind(side.peer.send_active(1, b"panic", pattern(0, LARGE)).wait().0),
        ErrorKind::Rejected
    );

    let sends = [SMALL, LARGE].map(|len| side.peer.send_active(1, b"keep", pattern(1, len)));
    let [small, large] = [(); 2].map(|()| inbox.recv().unwrap());
    assert_eq!((small.payload(), large.payload()), (Some(&pattern(1, SMALL)[..]), None));
    assert_eq!((large.header(), large.endpoint().id()), (&b"keep"[..], side.peer.id()));
    assert!(large.recv(Vec::<u8>::with_capacity(LARGE)).wait().1 == pattern(1, LARGE));
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
}

fn each_thread_has_its_own_worker(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        let context = member.worker.context();
        thread::scope(|scope| {
            let (made, addresses) = mpsc::channel();
            let start = |seed| {
                let (made, (introduce, introduced)) = (made.clone(), mpsc::channel());
                let thread = scope.spawn(move || {
                    let worker = context.worker().unwrap();
                    made.send(worker.address().to_bytes()).unwrap();
                    let peer = worker.connect(&introduced.recv().unwrap()).unwrap();
                    let send = peer.isend(seed, pattern(seed, LARGE));
                    crate::support::verify(worker.irecv_vec(Match::any()), seed, LARGE);
                    send.wait().0.unwrap();
                    assert_eq!(peer.lanes().message, Some(message_lane(lane)));
                });
                introduce
                    .send(Address::from_bytes(&swap(rank, &addresses.recv().unwrap())).unwrap())
                    .unwrap();
                thread
            };
            [1, 2, 3].map(start).into_iter().for_each(|thread| thread.join().unwrap());
        });
    });
}

fn a_dead_peer_gives_the_buffers_back(lane: Lane) {
    ranks(lane, 2).env("UCR_PEER_TIMEOUT", "5s").run(|rank| {
        let Side { worker, peer, .. } = Side::join(rank);
        if rank.index() == 1 {
            rank.park();
        }
        let (send, receive) = (
            peer.send(1, pattern(1, LARGE)),
            worker.recv(Match::any().from(peer.id()), vec![7_u8]),
        );
        rank.kill(1);
        let ((sent, source), (received, target)) = (send.wait(), receive.wait());
        assert_eq!(
            [kind(sent), kind(received), kind(peer.closed().wait())],
            [ErrorKind::PeerLost; 3]
        );
        assert!(source == pattern(1, LARGE) && target.capacity() == 1);
    });
}

#[test]
fn a_shared_listener_accepts_and_rejects_and_a_dropped_accept_takes_nobody() {
    Side::run(Lane::Mm, |side, _| {
        let listener = side.worker.listen("127.0.0.1:0".parse().unwrap()).wait().unwrap();
        drop(listener.accept());
        let address =
            String::from_utf8(swap(side.rank, listener.local_addr().to_string().as_bytes()));
        let dial = || side.worker.dial(address.as_ref().unwrap().parse().unwrap()).wait().unwrap();
        let rejected = dial();
        listener.accept().wait().unwrap().reject();
        assert_eq!(kind(rejected.connected().wait()), ErrorKind::Rejected);

        let (server, incoming) = (dial(), listener.accept().wait().unwrap());
        assert!(incoming.client_addr().ip().is_loopback());
        let client = incoming.accept().wait().unwrap();
        server.send(1, "hello").wait().0.unwrap();
        assert_eq!(
            side.worker.recv_vec::<u8>(Match::any().from(client.id())).wait().unwrap().1,
            b"hello"
        );
        side.rank.barrier();
        drop(server);
        client.closed().wait().unwrap();
    });
}
