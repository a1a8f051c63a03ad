//! A peer that fails or misbehaves must not harm the worker or its other peers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::verbs::control::Control;

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_flood_of_proposals_hardly_touches_the_device() {
    let [mut leader, mut follower] = [("rxe0", true), ("rxe1", false)].map(|(device, leads)| {
        let mut fabric = Fabric::new(settings(device, only(Transport::Rc)));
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
    assert!((1..=2 * rounds).contains(&answers.iter().filter(accepts).count()));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_broken_datagram_pair_is_replaced_and_its_port_stays_open() {
    static DATAGRAMS: AtomicUsize = AtomicUsize::new(0);
    static DOMAINS: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn create(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        let pair = unsafe { (Library::get().unwrap().ibv_create_qp)(pd, wanted) };
        DATAGRAMS.store(pair.expose_provenance(), Relaxed);
        pair
    }
    unsafe extern "C" fn allocate(device: *mut ibv_context) -> *mut ibv_pd {
        DOMAINS.fetch_add(1, Relaxed);
        // SAFETY: the argument is that of a real call.
        unsafe { (Library::get().unwrap().ibv_alloc_pd)(device) }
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
    receiver.fabric.on_control(receiver.peer, &down.encode());
    sender.send(Header::new(0, 0), &payload(0));
    let deadline = Instant::now() + Duration::from_secs(60);
    while pair.0[1].received == 0 {
        assert!(Instant::now() < deadline);
        pair.step(1);
    }
    assert_eq!(pair.0[1].carriers, [Some(Transport::Ud), None]);
}
