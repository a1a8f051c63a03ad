//! Where a worker listens, and what its address says, as the host's interfaces change.

use std::net::TcpStream;
use std::{fs, io};

use ucr::{Address, Config, Context, ErrorKind, Lane, Match, SharedWorker, Worker};
use ucr_testkit::{Ranks, check, pattern};

use super::{assert_carried_by, cable, meet, two_hosts};
use crate::common::{Warnings, own_listeners, using};
use crate::support::{LARGE, Member, SMALL, carried};

const MOVE: &str = "ip address flush dev eth0; ip address add 192.0.2.9/24 dev eth0";

#[test]
#[ignore = "needs root and iproute2"]
fn the_address_follows_the_hosts() {
    for (devices, before) in [("all", ""), ("eth0", ""), ("eth0", "ip address flush dev eth0")] {
        two_hosts().prepare(1, before).env("UCR_NET_DEVICES", devices).run(|rank| {
            let mut member = Member::join(rank);
            let (first, id) = (member.worker.address(), rank.index());
            (id == 1).then(|| rank.shell(1, MOVE));
            while id == 1 && member.worker.address() == first {}
            assert_eq!(first, &member.addresses[id]);
            let all = rank.allgather(&member.worker.address().to_bytes());
            member.addresses[1] = Address::from_bytes(&all[1]).unwrap();
            let peer = meet(&member, &[0]);
            assert_eq!(peer.lanes().routes[0].peer, ["192.0.2.9", "192.0.2.1"][id]);
            assert_carried_by(&member, &peer, "eth0");
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_later_address_is_tried_for_a_peer_that_has_an_earlier_one() {
    for connect in [Worker::connect_lazily, Worker::connect] {
        two_hosts().env("UCR_CONNECT_TIMEOUT", "5s").run(|rank| {
            let member = Member::join(rank);
            if rank.index() == 1 {
                rank.shell(1, MOVE);
                while !format!("{:?}", member.worker.address()).contains("192.0.2.9") {}
                rank.tell(0, &member.worker.address().to_bytes());
                return member.sync();
            }
            let later = Address::from_bytes(&rank.hear(1)).unwrap();
            let _first = connect(&member.worker, &member.addresses[1]).unwrap();
            member.worker.connect(&later).unwrap().connected().wait().0.unwrap();
            member.sync();
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_shared_workers_address_follows_the_hosts() {
    two_hosts().env("UCR_NET_DEVICES", "eth0").run(|rank| {
        let worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
        if rank.index() == 1 {
            let first = worker.address();
            rank.shell(1, MOVE);
            while worker.address() == first {}
            rank.tell(0, &worker.address().to_bytes());
            check(1, &worker.recv_vec::<u8>(Match::any()).wait().unwrap().1);
        } else {
            let peer = worker.connect(&Address::from_bytes(&rank.hear(1)).unwrap()).wait().unwrap();
            peer.send(1, pattern(1, LARGE)).wait().0.unwrap();
        }
        rank.barrier();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_port_is_closed_on_interfaces_that_are_left_out() {
    for devices in ["eth1", "^eth0"] {
        let ranks = cable(two_hosts(), "eth1", |n| format!("198.51.100.{n}/24"));
        ranks.env("UCR_NET_DEVICES", devices).env("UCR_TCP_PORT_RANGE", "7000").run(|rank| {
            let (member, other) = (Member::join(rank), 2 - rank.index());
            for left_out in [format!("192.0.2.{other}:7000"), format!("[2001:db8::{other}]:7000")] {
                let error = TcpStream::connect(left_out).unwrap_err();
                assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
            }
            assert_carried_by(&member, &meet(&member, &[0]), "eth1");
        });
    }
}

#[test]
fn a_name_that_matches_nothing_is_reported_once_and_opens_no_port() {
    Ranks::new(1).confine(0, "netns").env("UCR_TLS", "^sm").run(|_| {
        let warnings = Warnings::collect();
        let with = |devices| Config::from_env().unwrap().set("NET_DEVICES", devices).unwrap();
        let context = Context::with_config(with("eth9, absent_0:1")).unwrap();
        let workers = [(); 2].map(|()| context.worker().unwrap());
        let expected = "UCR_NET_DEVICES: this host has no eth9, absent_0:1; it has lo";
        assert!(matches!(&warnings.so_far()[..], [only] if only.starts_with(expected)));
        assert_eq!(own_listeners().len(), 0);
        let error = workers[0].connect(workers[1].address()).and_then(|it| it.connected().wait().0);
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("UCR_NET_DEVICES allows no interface"), "{error}");

        for (devices, warns) in [("LO", false), ("^lo", false), ("^l0", true), ("lo,eth9", true)] {
            assert_eq!(with(devices).take_device_warning().is_some(), warns, "{devices}");
        }
    });
}

#[test]
fn a_forwarded_port_needs_a_port_range_that_fits() {
    for (range, remedy) in [("0", "set UCR_TCP_PORT_RANGE"), ("1-999", "does not fit")] {
        let config = Config::default().set("TCP_ADVERTISE", "192.0.2.7:65000").unwrap();
        let error = Context::with_config(config.set("TCP_PORT_RANGE", range).unwrap()).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(remedy), "{error}");
    }
}

#[test]
fn a_socket_directory_may_be_longer_than_a_sockets_address() {
    using("mm", 2).confine_all("netns").run(|rank| {
        let directory = rank.directory().join("d".repeat(200));
        fs::create_dir_all(&directory).unwrap();
        let config = Config::from_env().unwrap().set("SOCKET_DIR", directory.to_str().unwrap());
        let member = Member::with(rank, Context::with_config(config.unwrap()).unwrap());
        let peer = member.connect(1 - rank.index());
        member.exchange(&peer);
        assert_eq!((carried(&peer, Lane::Mm), peer.lanes().routes), (2 * (SMALL + LARGE), vec![]));
        member.sync();
        drop((peer, member));
        rank.barrier();
        assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
    });
}
