//! Peers that die, stop, or leave in a hurry.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ucr::{Context, ErrorKind, Lane, Match};
use ucr_testkit::{Ranks, check, fill, fork, pattern};

use crate::common::{LOCAL_LANES, using};
use crate::support::{LARGE, Member, Pair, SMALL, carried, finish, kind, verify};

/// Rank 0 kills rank 1 with requests of every kind pending, and goes on with rank 2.
fn survive_a_death(ranks: Ranks, lane: Lane, before_death: fn()) {
    ranks.run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 2 {
            let peer = member.connect(0);
            member.hear(0);
            peer.send(50, &pattern(50, SMALL)).unwrap();
            return member.exchange(&peer);
        }
        let peer = member.connect(1 - rank.index());
        member.exchange(&peer);
        if rank.index() == 1 {
            (0..20).for_each(|tag| peer.send(tag, &pattern(tag, SMALL)).unwrap());
            peer.flush().unwrap();
            before_death();
            rank.tell(0, &[]);
            rank.park();
        }
        assert!(carried(&peer, lane) >= 2 * LARGE);
        member.hear(1);
        let anyone = member.worker.irecv_vec(Match::tag(50));
        let receive = member.worker.irecv_vec::<u8>(Match::tag(99).from(&peer));
        let sends = [peer.isend(1, pattern(1, LARGE)), peer.isend_sync(2, pattern(2, SMALL))];
        let flush = peer.iflush();
        rank.kill(1);

        let death = Instant::now();
        assert_eq!(kind(receive.wait().0), ErrorKind::PeerLost);
        for (send, tag) in sends.into_iter().zip(1..) {
            let (result, bytes) = send.wait();
            assert_eq!(kind(result), ErrorKind::PeerLost);
            check(tag, &bytes);
        }
        assert_eq!(kind(flush.wait().0), ErrorKind::PeerLost);
        assert!(death.elapsed() < Duration::from_secs(1));
        let next = || member.worker.irecv_vec(Match::any().from(&peer));
        (0..20).for_each(|tag| verify(next(), tag, SMALL));
        assert_eq!(kind(next().wait().0), ErrorKind::PeerLost);
        assert_eq!(kind(peer.send(1, b"late")), ErrorKind::PeerLost);

        rank.tell(2, &[]);
        verify(anyone, 50, SMALL);
        member.exchange(&member.connect(2));
    });
}

#[test]
fn a_killed_peer_fails_what_is_pending_and_nothing_else() {
    for (tls, lane) in LOCAL_LANES {
        survive_a_death(using(tls, 3), lane, || {});
    }
    survive_a_death(using("sm", 3).confine_all("container,no-proc"), Lane::Mm, || {});
}

#[test]
#[ignore = "needs SO_PEERPIDFD or pidfd_open"]
fn a_death_is_noticed_while_a_forked_child_holds_the_socket() {
    survive_a_death(using("sm", 3), Lane::Cma, || {
        _ = fork(|| {
            loop {
                thread::park()
            }
        })
    });
}

#[test]
fn a_death_is_noticed_by_a_worker_that_only_polls_and_is_kept_busy() {
    for (tls, _) in LOCAL_LANES {
        using(&format!("self,{tls}"), 2).run(|rank| {
            let pair = Pair::join(rank);
            if pair.receives() {
                rank.park();
            }
            let own = pair.connect(0);
            rank.kill(1);
            let death = Instant::now();
            while pair.peer.status().is_ok() {
                assert!(death.elapsed() < Duration::from_secs(1));
                own.send(1, &[0_u8; 0]).unwrap();
                pair.expect(1, 0);
            }
        });
    }
}

/// Kills one side at a random moment of a stream of large messages, each way they can be copied.
#[test]
fn a_death_in_mid_copy_is_an_error_and_never_wrong_bytes() {
    let ways = [("mm", false), ("sm", false), ("tcp", false), ("sm", true)];
    for (seed, (tls, library_memory)) in ways.repeat(4).into_iter().enumerate() {
        using(tls, 3).run(|rank| {
            let (member, victim) = (Member::join(rank), seed / 4 % 2);
            if rank.index() == 2 {
                rank.hear(1);
                thread::sleep(Duration::from_micros(
                    fastrand::Rng::with_seed(seed as u64).u64(..8000),
                ));
                return rank.kill(victim);
            }
            let peer = member.connect(1 - rank.index());
            let mut buf = member.worker.context().alloc(4 * LARGE).unwrap();
            let bytes = if library_memory { &mut buf[..] } else { &mut vec![0; 4 * LARGE][..] };
            let error = (0..).find_map(|tag| {
                if rank.index() == 0 {
                    fill(tag, bytes);
                    return peer.send(tag, bytes).err();
                }
                (tag == 1).then(|| rank.tell(2, &[]));
                member.worker.recv(Match::any().from(&peer), bytes).map(|_| check(tag, bytes)).err()
            });
            assert_eq!(error.unwrap().kind(), ErrorKind::PeerLost);
        });
    }
}

#[test]
fn a_death_during_wire_up_is_an_error_and_leaves_nothing_behind() {
    for (tls, steps, victim) in
        ["sm", "tcp"].into_iter().flat_map(|tls| (0..8).map(move |n| (tls, n / 2, n % 2)))
    {
        let ranks = using(tls, 2).confine_all("no-memfd,private-shm,private-tmp").socket_dir();
        ranks.run(|rank| {
            let member = Member::join(rank);
            let peer =
                (rank.index() == 0).then(|| member.worker.connect(&member.addresses[1]).unwrap());
            for _ in 0..steps {
                rank.barrier();
                member.progress();
            }
            rank.barrier();
            if rank.index() == victim {
                rank.kill(victim);
            }
            rank.await_exit(victim);
            let peer = peer.map_or_else(|| member.worker.connect(&member.addresses[0]), Ok);
            let error = kind(peer.and_then(|peer| peer.send_sync(1, b"hello")));
            assert!(matches!(error, ErrorKind::PeerLost | ErrorKind::Unreachable), "{error:?}");
            assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);

            // The dead rank's socket in the shared directory is in nobody's way.
            let later = Context::new().unwrap().worker().unwrap();
            let connected = later.connect(member.worker.address()).unwrap().connected();
            while !connected.is_done() {
                later.progress().unwrap();
                member.progress();
            }
            finish([connected]);
        });
    }
}

/// Rank 1 stands still for `pause`, with full queues towards it.
fn outlast(ranks: Ranks, pause: Duration, stopped: bool) {
    ranks.deadline(pause + ucr_testkit::DEADLINE).run(|rank| {
        let pair = Pair::join(rank);
        let len = |tag| if tag % 100 == 0 { LARGE } else { 8000 };
        rank.barrier();
        if pair.sends() {
            stopped.then(|| rank.stop(1));
            let sends: Vec<_> = (0..1500).filter_map(|tag| pair.offer(tag, len(tag))).collect();
            pair.linger(pause);
            pair.peer.status().unwrap();
            rank.resume(1);
            rank.tell(1, &[]);
            finish(sends);
        } else {
            rank.hear(0);
            (0..1500).for_each(|tag| pair.expect(tag, len(tag)));
        }
        pair.sync();
    });
}

#[test]
fn a_stopped_peer_is_not_dead_on_shared_memory() {
    outlast(using("sm", 2).env("UCR_PEER_TIMEOUT", "1s"), Duration::from_secs(3), true);
}

#[test]
fn a_stopped_peer_is_not_dead_on_tcp() {
    outlast(using("tcp", 2).env("UCR_PEER_TIMEOUT", "1s"), Duration::from_secs(3), true);
}

#[test]
#[ignore = "takes a minute"]
fn a_peer_that_computes_for_a_minute_is_not_dead() {
    outlast(using("tcp", 2), Duration::from_secs(61), false);
}

#[test]
fn what_a_process_sent_just_before_its_exit_arrives() {
    for ((tls, _), flushes) in
        LOCAL_LANES.into_iter().flat_map(|lane| [(lane, true), (lane, false)])
    {
        using(tls, 2).env("UCR_CLOSE_TIMEOUT", "100s").run(|rank| {
            let member = Member::join(rank);
            if rank.index() == 0 {
                let peer = member.worker.connect(&member.addresses[1]).unwrap();
                (0..2000).for_each(|tag| drop(peer.isend(tag, pattern(tag, SMALL))));
                drop(peer.isend(2000, pattern(2000, LARGE)));
                // Either a flush or the worker's drop must be enough.
                if flushes {
                    peer.flush().unwrap();
                    rank.tell(1, &[]);
                    std::process::exit(0);
                }
            } else {
                // Unread bytes make a closing TCP socket send a reset, which can overtake data.
                let peer = member.worker.connect(&member.addresses[0]).unwrap();
                (0..50).for_each(|_| drop(peer.isend(7, pattern(7, SMALL))));
                member.expect(2000, LARGE);
                // A flush over tcp needs this side's answer, and may ask after the last byte.
                flushes.then(|| member.hear(0));
                rank.await_exit(0);
                (0..2000).for_each(|tag| verify(member.worker.irecv_vec(Match::any()), tag, SMALL));
            }
        });
    }
}

#[test]
fn both_sides_connect_and_close_at_once() {
    for (tls, _) in LOCAL_LANES {
        using(tls, 2).env("UCR_CLOSE_TIMEOUT", "100s").run(|rank| {
            for round in 0..30 {
                let member = Member::join(rank);
                let peer = member.worker.connect(&member.addresses[1 - rank.index()]).unwrap();
                let len = [SMALL, LARGE / 4][round % 2];
                let receive = member.worker.irecv_vec(Match::any().from(&peer));
                let send = peer.isend(1, pattern(1, len));
                peer.close().unwrap();
                finish([send]);
                verify(receive, 1, len);
            }
        });
    }
}

#[test]
fn a_busy_receiver_gets_what_a_sender_that_has_left_gave_to_its_kernel() {
    const MESSAGES: u64 = 30;
    // This peer timeout has the kernel probe a full window every second, and a closed socket
    // that still did so would be given up after three.
    let ranks = using("tcp", 2).env("UCR_PEER_TIMEOUT", "4s").env("UCR_CLOSE_TIMEOUT", "100ms");
    ranks.run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.sends() {
            return finish((0..MESSAGES).filter_map(|tag| pair.offer(tag, 10_000)));
        }
        rank.await_exit(0);
        std::thread::sleep(std::time::Duration::from_secs(5));
        (0..MESSAGES).for_each(|tag| pair.expect(tag, 10_000));
    });
}
