//! Carrying frames and RDMA, and failing over.

use super::*;

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn frames_of_every_size_arrive_on_each_transport() {
    for transport in Transport::ALL {
        let mut pair = Pair::new(only(transport));
        pair.exchange(120);
        pair.until(|side| side.fabric.flush(0));
        assert!(pair.0.iter().all(|side| side.carriers == [Some(transport)]));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_small_message_costs_one_request_and_few_completions() {
    for transport in Transport::ALL {
        let mut pair = Pair::new(only(transport));
        let before = pair.0[0].fabric.counters();
        for round in 1..=640 {
            pair.0
                .iter_mut()
                .for_each(|side| assert!(side.send(Header::new(1, side.sent), &[0; 8])));
            pair.until(|side| side.received == round);
        }
        let after = pair.0[0].fabric.counters();
        let requests = after.work_requests - before.work_requests;
        let (doorbells, signalled) =
            (after.doorbells - before.doorbells, after.signalled - before.signalled);
        println!(
            "{transport:?}, 640 messages: {requests} requests, {doorbells} doorbells, {signalled} signalled"
        );
        // On ud, a slow machine adds acknowledgements and retransmissions.
        assert!(requests >= 640 && (transport == Transport::Ud || requests <= 645));
        assert!(doorbells <= requests && signalled <= requests / 16 + 5);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_large_frame_takes_one_post() {
    let side = &mut Pair::new(only(Transport::Rc)).0[0];
    let before = side.fabric.counters();
    side.send(Header::new(1, 0), &[0; 64 << 10]);
    let after = side.fabric.counters();
    assert_eq!(
        (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
        (8, 1)
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_flushes_without_the_peers_software() {
    let mut pair = Pair::new(only(Transport::Rc));
    let (side, deadline) = (&mut pair.0[0], Instant::now() + Duration::from_secs(60));
    side.send(Header::new(1, 0), b"x");
    while !side.fabric.flush(0) {
        assert!(Instant::now() < deadline);
        side.fabric.poll();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rdma_is_split_at_the_devices_limit_and_a_dead_key_only_fails_its_transfer() {
    let mut pair = Pair::new(only(Transport::Rc));
    let mut exposed: Vec<u8> = (0..9 << 20).map(|i| (i % 251) as u8).collect();
    let (registration, remote) = pair.expose(&mut exposed).unwrap();
    for len in [1, 20_000, exposed.len()] {
        let mut local = vec![0; len];
        assert!(pair.transfer(Direction::Read, remote, &mut local));
        assert!(local == exposed[..len]);
        local.reverse();
        assert!(pair.transfer(Direction::Write, remote, &mut local));
        assert!(local == exposed[..len]);
    }
    // Another thread ends the registration while the fabrics are in use.
    let dropping = std::thread::spawn(move || drop(registration));
    pair.until(|_| dropping.is_finished());
    assert!(!pair.transfer(Direction::Read, remote, &mut [0; 8]));
    assert!(pair.0[0].state().contains("(vendor error 0x0)"), "{}", pair.0[0].state());
    pair.until(|side| side.carriers == [Some(Transport::Rc), None, Some(Transport::Rc)]);
    pair.exchange(12);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_stream_outlives_a_port_that_flaps_and_a_device_that_is_replaced() {
    for (transport, socket_carries) in
        [(Transport::Rc, true), (Transport::Ud, true), (Transport::Rc, false)]
    {
        let patient = |settings: &mut Settings| settings.peer_timeout = Duration::MAX;
        let mut pair = Pair::with(real(), only(transport), socket_carries, patient);
        for (harm, mend) in [
            ("ip link set veth1 down", "ip link set veth1 up"),
            ("rdma link delete rxe1", "rdma link add rxe1 type rxe netdev veth1"),
        ] {
            // Deleting a Soft-RoCE device blocks until its users have closed it.
            let mut harm = start(harm);
            pair.until(|side| {
                side.send(Header::new(0, side.sent), &payload(side.sent));
                side.carriers.last() == Some(&None)
            });
            if socket_carries {
                pair.exchange_more();
            }
            pair.until(|_| harm.try_wait().unwrap().is_some_and(|status| status.success()));
            run(mend);
            pair.until(|side| side.carriers.last() == Some(&Some(transport)));
            pair.exchange_more();
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn without_any_lane_both_sides_lose_the_peer_and_name_the_port() {
    let mut pair = Pair::with(real(), [true; 2], false, |_| {});
    run("ip link set veth1 down");
    pair.until(|side| side.lost.is_some());
    run("ip link set veth1 up");
    assert!(pair.0.iter().all(|side| side.lost.as_ref().unwrap().cause == Cause::PortDown));
    while survey(settings("rxe1", [true; 2])).iter().all(|report| report.offer.is_none()) {}
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_silently_cut_path_fails_over_and_fails_its_trial() {
    let mut running = Transport::ALL.map(|transport| Pair::new(only(transport)));
    run("tc qdisc replace dev veth0 root netem loss 100%");
    // The device would try for half a minute, so the trial ends by a deadline of its own.
    let slow = |settings: &mut Settings| settings.timeout_exponent = 20;
    for side in &Pair::with(real(), only(Transport::Rc), true, slow).0 {
        assert!(side.carriers == [None] && side.cause(Transport::Rc) == Some(Cause::Failed));
    }
    for pair in &mut running {
        pair.exchange(30);
        assert!(pair.0.iter().all(|side| side.carriers[1].is_none()));
    }
    run("tc qdisc delete dev veth0 root");
    for pair in &mut running {
        pair.until(|side| side.carriers.last() != Some(&None));
        pair.exchange_more();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_peer_that_does_not_run_keeps_its_link() {
    let mut pair = Pair::new(only(Transport::Ud));
    let (side, end) = (&mut pair.0[0], Instant::now() + Duration::from_secs(5));
    side.send(Header::new(0, 0), &payload(0));
    while Instant::now() < end {
        side.fabric.poll();
    }
    pair.exchange(12);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Ud)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn different_mtus_meet_at_the_smaller() {
    run("ip link set veth0 mtu 4200");
    for transport in Transport::ALL {
        let mut pair = Pair::new(only(transport));
        assert!(
            survey(settings("rxe0", [true; 2]))[0]
                .properties
                .contains(&("MTU".into(), "4096".into()))
        );
        pair.exchange(24);
        assert_eq!(pair.0[1].carriers, [Some(transport)]);
    }
    run("ip link set veth0 mtu 1500");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn overrides_choose_the_gid_or_say_what_is_missing() {
    let library = real();
    let mut pair =
        Pair::with(library, [true; 2], true, |s| (s.gid_index, s.pkey) = (Some(1), Some(0x7fff)));
    pair.exchange(6);
    for adjust in [(|s| s.gid_index = Some(9)) as fn(&mut Settings), |s| s.pkey = Some(0x12)] {
        let pair = Pair::with(library, [true; 2], true, adjust);
        assert!(pair.0[0].refused && pair.0[0].cause(Transport::Rc) == Some(Cause::NoPath));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn peers_beyond_the_limit_get_ud() {
    let pair = Pair::with(real(), [true; 2], true, |s| s.rc_max_peers = 0);
    assert_eq!(pair.0[1].carriers, [Some(Transport::Ud)]);
    assert_eq!(pair.0[1].cause(Transport::Rc), Some(Cause::TooManyPeers));
}
