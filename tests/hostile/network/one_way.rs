//! Peers of which only one can call the other. Host 1 is the hidden one.

use std::time::Duration;

use ucr::{Context, ErrorKind, Job, Lane, Match};
use ucr_testkit::{Ranks, check, pattern};

use super::{assert_carried_by, behind, firewall, meet, on_both, two_hosts};
use crate::common::own_tcp_connections;
use crate::support::{LARGE, Member, carried};

/// Host 1 has only a private address, and its packets get another on their way out.
fn behind_nat() -> Ranks {
    let inside = "ip address flush dev eth0; ip link set eth0 address 02:00:00:00:00:02
        ip address add 10.9.0.2/32 dev eth0; ip route add 192.0.2.1 dev eth0
        ip neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev eth0
        nft 'add table n; add chain n out { type nat hook postrouting priority 100; }'
        nft add rule n out oif eth0 snat to 192.0.2.77";
    let outside = "ip link set eth0 address 02:00:00:00:00:01
        ip neighbour add 192.0.2.77 lladdr 02:00:00:00:00:02 dev eth0";
    two_hosts().prepare(1, inside).prepare(0, outside)
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_call_that_cannot_pass_waits_for_the_peers() {
    let walls = ["reject with tcp reset", "reject with icmpx admin-prohibited", "drop"];
    for ranks in walls.map(|it| behind(two_hosts(), it)).into_iter().chain([behind_nat()]) {
        ranks.env("UCR_CALLBACK_TIMEOUT", "inf").run(|rank| {
            let member = Member::join(rank);
            let first =
                (rank.index() == 0).then(|| member.worker.connect(&member.addresses[1]).unwrap());
            first.iter().for_each(|_| member.linger(Duration::from_millis(300)));
            member.sync();
            let peer = first.unwrap_or_else(|| member.connect(0));
            assert_carried_by(&member, &peer, "eth0");
        });
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_rank_that_only_receives_from_any_rank_is_reached() {
    for ranks in [behind(two_hosts(), "drop"), behind_nat().confine_all("no-proc")] {
        ranks.job().run(|rank| {
            let job = Job::from_env().unwrap();
            let peer = if job.rank() == 0 {
                job.endpoint(1).inspect(|peer| peer.send_sync(1, &pattern(1, LARGE)).unwrap())
            } else {
                let (received, bytes) = job.worker().recv_vec::<u8>(Match::any()).unwrap();
                check(1, &bytes);
                assert_eq!(job.rank_of(received.source), Some(0));
                job.endpoint(0)
            };
            assert_eq!(carried(&peer.unwrap(), Lane::Tcp), LARGE);
            rank.barrier_while(|| _ = job.worker().progress());
        });
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn many_lazy_peers_are_called_only_once_one_has_called_in_vain() {
    const PEERS: usize = 40;
    let ranks = behind(two_hosts(), "reject with tcp reset").env("UCR_CALLBACK_TIMEOUT", "inf");
    // A short timeout makes the workers look around more often.
    ranks.env("UCR_PEER_TIMEOUT", "400ms").run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 1 {
            let lazy =
                |_| member.worker.connect_lazily(&ucr::Address::from_bytes(&rank.hear(0)).unwrap());
            let peers = [(); PEERS].map(lazy).map(Result::unwrap);
            member.linger(Duration::from_millis(500));
            assert_eq!(own_tcp_connections().len(), 0);
            peers[0].connected().wait().0.unwrap();
            (0..PEERS).for_each(|_| member.expect(1, 100));
            return member.sync();
        }
        let workers = [(); PEERS].map(|()| member.worker.context().worker().unwrap());
        workers.iter().for_each(|worker| rank.tell(1, &worker.address().to_bytes()));
        let send = |it: &ucr::Worker| {
            it.connect(&member.addresses[1]).unwrap().isend_sync(1, pattern(1, 100))
        };
        let sends = workers.each_ref().map(send);
        while !sends.iter().all(|send| send.is_done()) {
            workers.iter().for_each(|worker| _ = worker.progress().unwrap());
        }
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
        member.sync();
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn with_no_way_in_either_direction_the_error_names_each_and_opening_the_port_helps() {
    let ranks = on_both(two_hosts(), |_| firewall("tcp dport 7001", "reject with tcp reset"));
    ranks.env("UCR_CALLBACK_TIMEOUT", "200 MS").env("UCR_TCP_PORT_RANGE", "7000-7001").run(
        |rank| {
            let member = Member::join(rank);
            let other = 1 - rank.index();
            let peer = member.worker.connect(&member.addresses[other]).unwrap();
            let error = peer.send_sync(1, b"hello").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            let refused = format!("192.0.2.{}:7000: Connection refused", other + 1);
            for part in [&*refused, "UCR_CALLBACK_TIMEOUT (200ms)", "UCR_TCP_PORT_RANGE"] {
                assert!(error.to_string().contains(part), "{error}");
            }
            let at_open_port = Member::join(rank);
            assert_carried_by(&at_open_port, &meet(&at_open_port, &[0]), "eth0");
        },
    );
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_advertised_address_leads_through_forwarded_ports() {
    for (advertised, outer_port) in
        [("192.0.2.77", 7001), (" 192.0.2.77:8000, [2001:DB8::77] ", 8001)]
    {
        let forward = format!(
            "nft 'add chain n in {{ type nat hook prerouting priority -100; }}'
             nft add rule n in ip daddr 192.0.2.77 tcp dport {outer_port} dnat to 10.9.0.2:7001"
        );
        let ranks = behind_nat().prepare(1, &forward).env("UCR_TCP_PORT_RANGE", "7000-7009");
        ranks.env_of(1, "UCR_TCP_ADVERTISE", advertised).run(|rank| {
            let _on_the_first_port = Context::new().unwrap().worker().unwrap();
            let member = Member::join(rank);
            assert_carried_by(&member, &meet(&member, &[0]), "eth0");
        });
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_wait_for_a_call_may_outlast_the_connect_timeout() {
    let ranks = behind(two_hosts(), "reject with tcp reset").env("UCR_CALLBACK_TIMEOUT", "inf");
    ranks.env("UCR_CONNECT_TIMEOUT", "100ms").run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 1 {
            return member.sync();
        }
        let connected = member.worker.connect(&member.addresses[1]).unwrap().connected();
        member.linger(Duration::from_millis(300));
        assert!(!connected.is_done());
        member.sync();
    });
}
