//! The calls that idle workers make unasked.

use std::time::{Duration, Instant};

use ucr::{Address, ErrorKind, Job, Match};
use ucr_testkit::{Ranks, usage};

use super::{behind, two_hosts};
use crate::common::own_tcp_connections;
use crate::support::{Member, kind};

/// Long enough for a worker of [`eager`] ranks to find itself idle.
const IDLE: Duration = Duration::from_millis(400);

/// A short timeout makes the workers look around more often.
fn eager(ranks: Ranks) -> Ranks {
    ranks.env("UCR_PEER_TIMEOUT", "400ms")
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_rank_that_has_left_keeps_its_number_while_the_worker_idles() {
    eager(two_hosts()).job().run(|rank| {
        let job = Job::from_env().unwrap();
        if job.rank() == 1 {
            return job.endpoint(0).unwrap().send_sync(1, b"result").unwrap();
        }
        let (received, _) = job.worker().recv_vec::<u8>(Match::any()).unwrap();
        rank.await_exit(1);
        _ = job.worker().progress_until(Some(Instant::now() + IDLE), || false);
        assert_eq!(job.rank_of(received.source), Some(1));
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_offer_waits_for_a_peer_that_computes() {
    let ranks = eager(behind(two_hosts(), "reject with tcp reset"));
    ranks.env_of(1, "UCR_CONNECT_TIMEOUT", "100ms").run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 1 {
            let _peer = member.worker.connect_lazily(&member.addresses[0]).unwrap();
            member.linger(IDLE);
            rank.barrier();
            return member.sync();
        }
        rank.barrier();
        member.worker.connect(&member.addresses[1]).unwrap().connected().wait().0.unwrap();
        member.sync();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn calls_to_busy_peers_leave_descriptors_to_the_application() {
    const LIMIT: usize = 48;
    for (ranks, count, is_lazy) in [(eager(two_hosts()), 30, true), (two_hosts(), 20, false)] {
        ranks.confine(0, &format!("low-nofile={LIMIT}")).run(|rank| {
            let member = Member::join(rank);
            if rank.index() == 1 {
                let busy = Vec::from_iter((0..count).map(|_| member.worker.context().worker()));
                busy.iter().flatten().for_each(|it| rank.tell(0, &it.address().to_bytes()));
                return rank.barrier();
            }
            let before = usage::descriptors();
            let connect = |_| match Address::from_bytes(&rank.hear(1)).unwrap() {
                address if is_lazy => member.worker.connect_lazily(&address).unwrap(),
                address => member.worker.connect(&address).unwrap(),
            };
            let _peers = Vec::from_iter((0..count).map(connect));
            member.linger(IDLE + IDLE / 2);
            assert!(usage::descriptors() <= before + LIMIT / 2);
            rank.barrier();
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_peer_whose_endpoint_is_dropped_during_an_offer_is_forgotten() {
    eager(two_hosts()).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 1 {
            return rank.barrier();
        }
        let peer = member.worker.connect_lazily(&member.addresses[1]).unwrap();
        while own_tcp_connections().is_empty() {
            member.progress();
        }
        let id = peer.id();
        drop(peer);
        rank.barrier();
        rank.await_exit(1);
        member.linger(IDLE / 2);
        assert_eq!(kind(member.worker.endpoint(id)), ErrorKind::Closed);
    });
}
