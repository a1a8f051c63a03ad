//! Of several networks, the fastest carries the messages.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use ucr_testkit::{Ranks, pattern};

use super::{assert_carried_by, cable, dead_end, device, meet, on_both, sent_on, two_hosts};
use crate::support::{Member, SMALL, finish};

fn throttle(device: &str, bucket: &str) -> String {
    format!("tc qdisc add dev {device} root tbf rate 20mbit burst {bucket} latency 50ms")
}

fn two_networks() -> Ranks {
    cable(two_hosts(), "eth1", |n| format!("198.51.100.{n}/24"))
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_slow_network_is_passed_over_whichever_end_is_slow_and_whoever_dials() {
    for (slow, fast, bucket, slow_hosts, dialers) in [
        ("eth0", "eth1", "32k", &[0, 1][..], &[0, 1][..]),
        ("eth0", "eth1", "1m", &[0], &[0]),
        ("eth0", "eth1", "32k", &[1], &[0]),
        ("eth1", "eth0", "32k", &[0, 1], &[1]),
    ] {
        let slow_down = |ranks: Ranks, &host| ranks.prepare(host, &throttle(slow, bucket));
        slow_hosts.iter().fold(two_networks(), slow_down).run(|rank| {
            let member = Member::join(rank);
            assert_carried_by(&member, &meet(&member, dialers), fast);
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_fast_routed_network_beats_a_slow_direct_one() {
    let ranks = cable(two_hosts(), "eth1", |n| format!("10.{n}.0.1/24"));
    let route = |n| format!("ip route add default via 10.{}.0.1 dev eth1 onlink", 3 - n);
    on_both(ranks, |n| format!("{}; {}", route(n), throttle("eth0", "32k"))).run(|rank| {
        let member = Member::join(rank);
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_network_that_loses_long_packets_is_passed_over() {
    let ranks = on_both(two_networks(), |_| {
        "ip link set eth0 mtu 9000; tc qdisc add dev eth0 root tbf rate 10gbit burst 1600 limit 1m"
            .into()
    });
    ranks.run(|rank| {
        let member = Member::join(rank);
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_peer_that_turns_busy_after_its_first_answer_gets_the_fast_network() {
    on_both(two_networks(), |_| throttle("eth0", "32k")).run(|rank| {
        let member = Member::join(rank);
        let peer =
            (rank.index() == 0).then(|| member.worker.connect(&member.addresses[1]).unwrap());
        rank.barrier();
        if rank.index() == 1 {
            // This answers on the slow network, and on no other, since the dialer stands still.
            member.linger(Duration::from_millis(50));
        }
        rank.barrier();
        if rank.index() == 1 {
            thread::sleep(Duration::from_millis(600));
        }
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
        drop(peer);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_peer_that_turns_busy_after_its_first_probe_gets_the_fast_network() {
    let script = |_| throttle("eth0", "32k") + "; echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6";
    let hold_back = "nft 'add table f; add chain f in { type filter hook input priority 0; }'
        nft 'add rule f in iif eth1 tcp flags & psh == psh drop'";
    on_both(two_networks(), script).prepare(1, hold_back).run(|rank| {
        let member = Member::join(rank);
        let _peer =
            (rank.index() == 0).then(|| member.worker.connect(&member.addresses[1]).unwrap());
        // The slow network carries the greeting, its answer, the probe and its answer.
        for turn in [0, 1, 0, 1] {
            (rank.index() == turn).then(|| member.linger(Duration::from_millis(20)));
            rank.barrier();
        }
        if rank.index() == 1 {
            rank.shell(1, "nft flush ruleset");
            thread::sleep(Duration::from_millis(300));
            let lacks_greeting = "ss -Htn src 198.51.100.2 | grep -q '^ESTAB *0 '";
            rank.shell(1, &format!("while {lacks_greeting}; do sleep 0.02; done"));
        }
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_stranger_that_takes_a_call_and_says_nothing_does_not_hold_up_the_race() {
    let ranks =
        on_both(two_networks(), |_| throttle("eth0", "32k")).env("UCR_TCP_PORT_RANGE", "7000");
    ranks.env_of(1, "UCR_TCP_ADVERTISE", "192.0.2.2:9000").run(|rank| {
        let stranger = TcpListener::bind("0.0.0.0:9000").unwrap();
        let member = Member::join(rank);
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
        stranger.set_nonblocking(true).unwrap();
        assert!(rank.index() == 0 || stranger.accept().is_ok(), "the stranger was not called");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn many_peers_on_the_same_networks_share_one_race() {
    const WORKERS: usize = 6;
    // Both hosts have an address on a third network too, which swallows packets.
    let ranks = on_both(two_networks(), |n| {
        let swallow =
            format!("ip neighbour add 203.0.113.{} lladdr 02:00:00:00:00:09 dev a0", 3 - n);
        format!(
            "{}{swallow}\n{}",
            dead_end("a0", &format!("203.0.113.{n}/24")),
            throttle("eth0", "32k")
        )
    });
    ranks.run(|rank| {
        let member = Member::join(rank);
        // The first race is with a worker that turns busy after its first answer.
        let stalled = Member::with(rank, member.worker.context().clone());
        let _peer = (rank.index() == 0).then(|| stalled.worker.connect(&stalled.addresses[1]));
        for turn in [0, 1, 0] {
            (rank.index() == turn).then(|| stalled.linger(Duration::from_millis(10)));
            rank.barrier();
        }
        if rank.index() == 1 {
            (0..=WORKERS).for_each(|_| member.expect(1, SMALL));
            return member.sync();
        }
        let workers = [(); WORKERS + 1].map(|()| member.worker.context().worker().unwrap());
        for (batch, most_bytes) in
            [(&workers[..WORKERS], 20 << 20), (&workers[WORKERS..], 100 << 10)]
        {
            let before = sent_on("eth1");
            let peers =
                Vec::from_iter(batch.iter().map(|it| it.connect(&member.addresses[1]).unwrap()));
            let sends = Vec::from_iter(peers.iter().map(|it| it.isend_sync(1, pattern(1, SMALL))));
            while !sends.iter().all(|send| send.is_done()) {
                batch.iter().for_each(|worker| _ = worker.progress().unwrap());
            }
            finish(sends);
            assert_eq!(Vec::from_iter(peers.iter().map(device)), vec!["eth1"; batch.len()]);
            assert!(sent_on("eth1") - before < most_bytes, "{}", sent_on("eth1") - before);
        }
        member.sync();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn one_network_is_not_measured_however_many_addresses_it_has() {
    for more in ["", "ip address add 198.51.100.$n/24 dev eth0 label eth0:1"] {
        on_both(two_hosts(), |n| {
            format!("n={n}; ip address add fe80::$n/64 dev eth0 nodad; {more}")
        })
        .run(|rank| {
            let member = Member::join(rank);
            let peer = meet(&member, &[0]);
            assert_eq!(device(&peer), "eth0");
            assert!(sent_on("eth0") < 20 << 10, "{}", sent_on("eth0"));
            member.sync();
        });
    }
}
