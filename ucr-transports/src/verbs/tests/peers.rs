//! A peer that fails or misbehaves must not harm the worker or its other peers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::verbs::control::{Control, End};

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_flood_of_proposals_hardly_touches_the_device() {
    let [mut leader, mut follower] = [("rxe0", true), ("rxe1", false)].map(|(device, leads)| {
        let mut fabric = Fabric::new(adapters(real(), settings(device, only(Transport::Rc))));
        fabric.attach(Role { leads, trusts: false, socket_carries: true });
        fabric
    });
    follower.on_control(0, &leader.next_control(0).unwrap());
    leader.on_control(0, &follower.next_control(0).unwrap());
    let proposal = leader.next_control(0).unwrap();
    let start = Instant::now();
    (0..100).for_each(|_| follower.on_control(0, &proposal));
    let rounds = 1 + start.elapsed().as_millis() as usize / 250;
    let answers: Vec<_> = std::iter::from_fn(|| follower.next_control(0)).collect();
    let accepts = |answer: &&Vec<u8>| matches!(Control::decode(answer), Some(Control::Accept(..)));
    assert_eq!(answers.len(), 100);
    assert!((1..=5 * rounds).contains(&answers.iter().filter(accepts).count()));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_broken_datagram_pair_is_replaced_and_its_port_stays_open() {
    static DATAGRAMS: AtomicUsize = AtomicUsize::new(0);
    static DOMAINS: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn create(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        let pair = unsafe { (real().ibv_create_qp)(pd, wanted) };
        DATAGRAMS.store(pair.expose_provenance(), Relaxed);
        pair
    }
    unsafe extern "C" fn allocate(device: *mut ibv_context) -> *mut ibv_pd {
        DOMAINS.fetch_add(1, Relaxed);
        // SAFETY: the argument is that of a real call.
        unsafe { (real().ibv_alloc_pd)(device) }
    }
    let library = altered(|l| (l.ibv_create_qp, l.ibv_alloc_pd) = (create, allocate));
    let mut pair = Pair::with(library, only(Transport::Ud), true, |_| {});
    let (domains, last) = (DOMAINS.load(Relaxed), DATAGRAMS.load(Relaxed));
    let mut error = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
    // SAFETY: the pair that was made last is the follower's, which is in use.
    unsafe {
        (library.ibv_modify_qp)(
            std::ptr::with_exposed_provenance_mut(last),
            &mut error,
            IBV_QP_STATE,
        )
    };
    pair.exchange(12);
    pair.until(|side| {
        side.carriers.len() >= 3 && side.carriers.last() == Some(&Some(Transport::Ud))
    });
    pair.exchange_more();
    assert_eq!(DOMAINS.load(Relaxed), domains);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_packet_that_is_read_after_its_link_was_replaced_still_counts() {
    let mut pair = Pair::new(only(Transport::Ud));
    let [sender, receiver] = &mut pair.0;
    let down = Control::Down(1, Transport::Ud, Fault::new(Cause::Failed, "closed by the test"));
    receiver.fabric.on_control(0, &down.encode());
    sender.send(Header::new(0, 0), &payload(0));
    let deadline = Instant::now() + Duration::from_secs(60);
    while pair.0[1].received == 0 {
        assert!(Instant::now() < deadline);
        pair.step(1);
    }
    assert_eq!(pair.0[1].carriers, [Some(Transport::Ud), None]);
}

fn on(transport: Transport, sessions: usize) -> Pair {
    Pair::of(
        ["rxe0", "rxe1"].map(|it| adapters(real(), settings(it, only(transport)))),
        sessions,
        false,
    )
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_busy_peer_gets_a_wide_window_whether_it_is_the_first_or_the_twentieth() {
    for transport in Transport::ALL {
        let mut pair = on(transport, 20);
        for peer in [0, 19] {
            wait_for(|| {
                // The receiver stands still meanwhile, so nothing is acknowledged.
                let burst = pair.0[0].use_credits(peer);
                let sent = pair.0[0].peers[peer].sent;
                pair.until(|side| {
                    side.peers[peer].received + side.peers[peer].sent == sent
                        && side.fabric.flush(peer)
                });
                burst > 100
            });
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn thirty_two_senders_do_not_overrun_a_receiver_that_stands_still() {
    for transport in Transport::ALL {
        let mut pair = on(transport, 32);
        let sender = &mut pair.0[0];
        let before = sender.fabric.counters().work_requests;
        let packets: u64 = (0..32).map(|peer| sender.use_credits(peer)).sum();
        assert!(packets >= 32 * 16);
        let requests = sender.fabric.counters().work_requests - before;
        println!("{transport:?}: {packets} packets took {requests} work requests");
        if transport == Transport::Rc {
            // RDMA waits behind a packet that finds no receive.
            let mut window = [7; 8];
            let (_registration, remote) = pair.expose(&mut window).unwrap();
            let mut local = [0; 8];
            // SAFETY: the transfer ends before `local`, or else the test.
            unsafe { pair.begin_transfer(Direction::Read, remote, &mut local) };
            wait_for(|| {
                pair.0[0].fabric.poll();
                pair.take_events(0, false);
                pair.0[0].transferred == [(7, true)]
            });
        }
        // The senders no longer run, so they repeat nothing that was dropped.
        wait_for(|| {
            pair.0[1].fabric.poll();
            pair.take_events(1, false);
            pair.0[1].peers.iter().map(|peer| peer.received).sum::<u64>() >= packets
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_peer_that_claims_rdma_on_ud_gets_none() {
    let mut pair = Pair::new(only(Transport::Ud));
    let link = pair.0[0].fabric.session(0).0.active().unwrap();
    link.remote = link.remote.map(|end| End { reads: 1, domain: 1, ..end });
    assert!(!pair.transfer(
        Direction::Read,
        RemoteMemory::from_words([8, 1 << 32]).unwrap(),
        &mut [0; 8]
    ));
    pair.exchange_on(Transport::Ud);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_workers_of_a_context_share_one_survey_and_one_domain_and_all_hear_its_events() {
    static DOMAINS: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn allocate(device: *mut ibv_context) -> *mut ibv_pd {
        DOMAINS.fetch_add(1, Relaxed);
        // SAFETY: the argument is that of a real call.
        unsafe { (real().ibv_alloc_pd)(device) }
    }
    let library = altered(|library| library.ibv_alloc_pd = allocate);
    let contexts = ["rxe0", "rxe1"].map(|device| adapters(library, settings(device, [true; 2])));
    let mut first = Pair::of(contexts.clone(), 1, true);
    let domains = DOMAINS.load(Relaxed);
    let mut second = Pair::of(contexts, 1, true);
    second.exchange_on(Transport::Rc);
    assert_eq!(DOMAINS.load(Relaxed), domains);

    // Nothing but an event tells an idle link that its address has gone.
    let _gone = Changed::new(
        &["ip address delete 192.0.2.1/24 dev veth0"],
        &["ip address add 192.0.2.1/24 dev veth0"],
    );
    for pair in [&mut first, &mut second] {
        pair.until(|side| side.carriers.contains(&None));
    }
}
