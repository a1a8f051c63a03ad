//! What quiet local peers cost, and that they are still heard.

use std::thread;
use std::time::Instant;

use ucr::{Context, Endpoint, Lane, Match};
use ucr_testkit::{Verdict, deny, pattern, usage};

use crate::common::using;
use crate::support::{MOMENT, Member, Pair, SMALL, carried, verify};

/// More than a worker watches by itself.
const PEERS: u64 = 120;

/// Endpoints to rank 0, each of a new worker.
fn crowd(member: &Member, count: u64) -> Vec<Endpoint> {
    let context = Context::new().unwrap();
    let connect = |_| {
        let peer = context.worker().unwrap().connect(&member.addresses[0]).unwrap();
        peer.connected().wait().0.unwrap();
        peer
    };
    (0..count).map(connect).collect()
}

#[test]
fn parked_peers_are_heard_by_a_busy_worker_and_by_a_sleeping_one() {
    using("mm", 2).run(|rank| {
        let member = Member::join(rank);
        let peers = if rank.index() == 1 { crowd(&member, PEERS) } else { Vec::new() };
        member.sync();
        for is_busy in [true, false] {
            if rank.index() == 1 {
                rank.hear(0);
                for (tag, peer) in (0..).zip(&peers) {
                    // The pause lets the receiver fall asleep.
                    (!is_busy).then(|| thread::sleep(MOMENT / 10));
                    peer.send(tag, &pattern(tag, SMALL)).unwrap();
                    rank.hear(0);
                }
                continue;
            }
            let own = member.connect(0);
            let chatter = || {
                own.send(PEERS, &[0_u8]).unwrap();
                member.worker.recv(Match::tag(PEERS), &mut [0_u8]).unwrap();
            };
            // Idle rings are parked within a few ticks of the clock.
            let end = Instant::now() + 5 * MOMENT;
            while Instant::now() < end {
                chatter();
            }
            rank.tell(1, &[]);
            for tag in 0..PEERS {
                let receive = member.worker.irecv(Match::tag(tag), Vec::with_capacity(SMALL));
                while is_busy && !receive.is_done() {
                    chatter();
                }
                verify(receive, tag, SMALL);
                rank.tell(1, &[]);
            }
        }
        peers.iter().for_each(|peer| assert_eq!(carried(peer, Lane::Mm), 2 * SMALL));
        member.sync();
    });
}

#[test]
fn a_pair_that_has_exchanged_little_holds_little_shared_memory() {
    const COUNT: u64 = 32;
    // This keeps 128 fully connected ranks within 512 MiB.
    const MOST_KIB: u64 = 64;
    using("mm", 2).run(|rank| {
        let member = Member::join(rank);
        let shared = || usage::status("RssShmem").trim_end_matches(" kB").parse::<u64>().unwrap();
        let (before, mut bytes) = (shared(), pattern(1, 1024));
        let peers = if rank.index() == 1 { crowd(&member, COUNT) } else { Vec::new() };
        for peer in &peers {
            peer.send(1, &bytes).unwrap();
            verify(peer.worker().irecv(Match::tag(1), Vec::with_capacity(1024)), 1, 1024);
        }
        for _ in (0..COUNT).filter(|_| rank.index() == 0) {
            let source = member.worker.recv(Match::tag(1), &mut bytes).unwrap().source;
            member.worker.endpoint(source).unwrap().send(1, &bytes).unwrap();
        }
        let each = (shared() - before) / COUNT;
        assert!((1..MOST_KIB).contains(&each), "{each} KiB for a pair");
        member.sync();
    });
}

#[test]
fn going_to_sleep_interrupts_no_other_process() {
    using("sm", 2).run(|rank| {
        let pair = Pair::join(rank);
        deny(&[libc::SYS_membarrier], Verdict::Kill);
        // After the long burst the sender leaves its own barriers out.
        for burst in [1, 1000, 1] {
            (0..burst).for_each(|_| pair.transfer(1, SMALL));
            pair.sends().then(|| thread::sleep(MOMENT));
            pair.transfer(2, SMALL);
        }
        pair.linger(MOMENT);
        while !pair.worker.arm().unwrap() {
            pair.progress();
        }
        pair.sync();
    });
}
