//! Running short of descriptors and ports.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::{iter, thread};

use ucr::{Cause, ErrorKind, Lane, Match, Request, Worker};
use ucr_testkit::{Ranks, fork};

use crate::common::{Warnings, cause, using};
use crate::support::{Member, finish, kind};

/// Uses up all descriptors but `spare`.
pub fn hoard(spare: usize) -> Vec<File> {
    let mut files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

#[track_caller]
fn assert_is_short_of(result: ucr::Result<impl std::fmt::Debug>, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Resource, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn a_local_peer_needs_one_descriptor() {
    const SENDERS: usize = 104;
    Ranks::new(2).confine(0, "low-nofile=128").run(|rank| {
        let (warnings, member) = (Warnings::collect(), Member::join(rank));
        if rank.index() == 0 {
            for _ in 0..SENDERS {
                let source = member.worker.recv_vec::<u8>(Match::any()).unwrap().0.source;
                assert_eq!(member.worker.endpoint(source).unwrap().lanes().message, Some(Lane::Mm));
            }
            File::open("/dev/null").unwrap();
            warnings.assert_none();
            return rank.barrier();
        }
        let workers = [(); SENDERS].map(|()| member.worker.context().worker().unwrap());
        let send = |worker: &Worker| worker.connect(&member.addresses[0]).unwrap().isend(1, "hi");
        let sends = workers.each_ref().map(send);
        while !sends.iter().all(Request::is_done) {
            workers.iter().for_each(|worker| _ = worker.progress().unwrap());
        }
        finish(sends);
        rank.barrier();
    });
}

#[test]
fn a_death_is_noticed_without_a_pidfd_while_a_forked_child_holds_the_socket() {
    using("mm", 2).confine(0, "low-nofile=64").env("UCR_PEER_TIMEOUT", "200ms").run(|rank| {
        let member = Member::join(rank);
        // No pidfd is kept when so few descriptors are left.
        let _hoard = (rank.index() == 0).then(|| hoard(4));
        let peer = member.connect(1 - rank.index());
        member.sync();
        if rank.index() == 1 {
            fork(|| {
                loop {
                    thread::park()
                }
            });
            rank.kill(1);
        }
        assert_eq!(kind(peer.closed().wait().0), ErrorKind::PeerLost);
    });
}

#[test]
fn both_sides_learn_that_the_dialled_one_has_no_descriptor() {
    for tls in ["mm,tcp", "tcp"] {
        using(tls, 2).confine(0, "low-nofile=48").run(|rank| {
            let (warnings, member) = (Warnings::collect(), Member::join(rank));
            if rank.index() == 0 {
                let listener = member.worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
                let hoard = hoard(0);
                rank.tell(1, listener.local_addr().to_string().as_bytes());
                member.sync();
                drop(hoard);
                let [warning] = &warnings.so_far()[..] else { panic!("{:?}", warnings.so_far()) };
                assert!(warning.contains("RLIMIT_NOFILE is 48"), "{warning}");
                rank.barrier();
            } else {
                let listener = String::from_utf8(rank.hear(0)).unwrap().parse().unwrap();
                let (worker, words) = (&member.worker, ["the peer", "RLIMIT_NOFILE is 48"]);
                for peer in [worker.connect(&member.addresses[0]), worker.dial(listener)] {
                    assert_is_short_of(peer.unwrap().send(1, b"hello"), &words);
                }
                member.sync();
                rank.barrier();
            }
            member.exchange(&member.connect(1 - rank.index()));
            member.sync();
        });
    }
}

#[test]
fn a_dialer_without_a_descriptor_names_its_own_limit() {
    using("mm,tcp", 1).confine(0, "netns,low-nofile=48").run(|rank| {
        let member = Member::join(rank);
        let (other, _hoard) = (member.worker.context().worker().unwrap(), hoard(0));
        let peer = member.worker.connect(other.address()).unwrap();
        assert_is_short_of(peer.connected().wait().0, &["RLIMIT_NOFILE is 48"]);
    });
}

#[test]
fn a_pair_that_has_no_descriptor_for_its_segment_says_so() {
    for (tls, short) in [("mm,tcp", 0), ("mm,tcp", 1), ("mm", 0), ("mm", 1)] {
        using(tls, 2).confine(short, "low-nofile=48").run(|rank| {
            let member = Member::join(rank);
            let _hoard = (rank.index() == short).then(|| hoard(1));
            rank.barrier();
            if rank.index() == 0 {
                let peer = member.worker.connect(&member.addresses[1]).unwrap();
                let result = peer.connected().wait().0;
                if tls == "mm" {
                    assert_is_short_of(result, &["ulimit -n"]);
                } else {
                    result.unwrap();
                    assert_eq!(cause(&peer, Lane::Mm), Cause::NoSharedMemory);
                    assert!(peer.lanes().to_string().contains("ulimit -n"), "{}", peer.lanes());
                }
            }
            member.sync();
        });
    }
}

#[test]
fn a_full_port_range_is_a_shortage() {
    using("tcp", 1).confine(0, "netns").env("UCR_TCP_PORT_RANGE", "7000").run(|rank| {
        let member = Member::join(rank);
        assert_is_short_of(member.worker.context().worker(), &["UCR_TCP_PORT_RANGE=7000-7000"]);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn running_out_of_local_ports_is_a_shortage() {
    let few = "echo 40000 40003 >/proc/sys/net/ipv4/ip_local_port_range
        echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6";
    using("tcp", 1).hosts(&[0]).prepare(0, few).run(|rank| {
        let (member, words) = (Member::join(rank), ["ip_local_port_range"]);
        let server = TcpListener::bind("127.0.0.1:7000").unwrap();
        let dial = |to: SocketAddr| member.worker.dial(to).unwrap();
        let _dials = [(); 4].map(|()| dial(server.local_addr().unwrap()));
        assert_is_short_of(dial(server.local_addr().unwrap()).connected().wait().0, &words);
        assert_is_short_of(member.worker.context().worker(), &words);
        assert_is_short_of(member.worker.listen(([127, 0, 0, 1], 0).into()), &words);
        // The kernel gives the same error for an address that this host lacks.
        let without_address = dial("[::1]:7000".parse().unwrap());
        assert_eq!(kind(without_address.connected().wait().0), ErrorKind::Unreachable);
    });
}

#[test]
fn no_descriptor_takes_the_place_of_a_standard_stream() {
    for tls in ["mm", "tcp"] {
        using(tls, 2).run(|rank| {
            // SAFETY: nothing in this process reads its standard input.
            unsafe { libc::close(0) };
            let member = Member::join(rank);
            let listener = member.worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
            let _client = member.worker.dial(listener.local_addr()).unwrap();
            let (_incoming, _waker) = (listener.accept().unwrap(), member.worker.waker().unwrap());
            member.exchange(&member.connect(1 - rank.index()));
            member.worker.arm().unwrap();
            assert_eq!(fs::read_link("/proc/self/fd/0").ok(), None);
            member.sync();
        });
    }
}

#[test]
fn ranks_that_all_dial_at_once_outlast_their_passing_shortage() {
    const RANKS: usize = 24;
    let confined = |ranks: Ranks, rank| ranks.confine(rank, "low-nofile=44");
    (0..RANKS).fold(using("mm", RANKS), confined).run(|rank| {
        let member = Member::join(rank);
        let connect = |address| member.worker.connect(address).unwrap();
        let peers: Vec<_> = member.addresses.iter().map(connect).collect();
        finish(peers.iter().map(|peer| peer.connected()).collect::<Vec<_>>());
        member.sync();
    });
}
