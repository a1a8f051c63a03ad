//! `UCR_HELD_LIMIT`. Rank 0 has it. A send that ends before its receive is one that rank 0 holds.

use ucr::{Context, Lane, Match, SendMode};
use ucr_testkit::{Ranks, pattern};

use crate::lanes::ranks;
use crate::support::posts::Posts;
use crate::support::{Member, SMALL, finish};

between_processes!(
    all_senders_together_are_held_to_the_limit_and_none_starves,
    senders_that_have_left_count_against_the_limit,
    idle_credit_is_recalled_for_a_sender_that_needs_it,
);

const LIMIT: usize = 1 << 20;
/// One sender's messages come to more than half of the limit, and to fewer than it may announce.
const COUNT: usize = 12;
const LEN: usize = 60 << 10;

fn limited(lane: Lane, size: usize) -> Ranks {
    ranks(lane, size).env_of(0, "UCR_HELD_LIMIT", "1M").env("UCR_RNDV_THRESH", "64k")
}

fn all_senders_together_are_held_to_the_limit_and_none_starves(lane: Lane) {
    limited(lane, 4).run(|rank| {
        let (member, tag) = (Member::join(rank), rank.index() as u64);
        if rank.index() > 0 {
            let peer = member.connect(0);
            let sends: Vec<_> = (0..COUNT).map(|_| peer.isend(tag, pattern(tag, LEN))).collect();
            peer.send_sync(0, &pattern(0, SMALL)).unwrap();
            rank.tell(0, &[sends.iter().filter(|send| send.is_done()).count() as u8]);
            finish(sends);
            return member.sync();
        }
        // Each sender's last message gets through, however little is left of the budget.
        (1..4).for_each(|_| member.expect(0, SMALL));
        let held = (1..4).map(|sender| member.hear(sender)[0] as usize * LEN).sum();
        assert!((LIMIT / 4..=LIMIT).contains(&held), "{held} bytes are held");
        (1..4).for_each(|tag| (0..COUNT).for_each(|_| member.expect(tag, LEN)));
        member.sync();
    });
}

fn senders_that_have_left_count_against_the_limit(lane: Lane) {
    limited(lane, 2).run(|rank| {
        let member = Member::join(rank);
        // Returns how many messages it has left behind.
        let visit = || {
            let worker = Context::new().unwrap().worker().unwrap();
            let peer = worker.connect(&member.addresses[0]).unwrap();
            let sends: Vec<_> = (0..COUNT).map(|_| peer.isend(1, pattern(1, LEN))).collect();
            peer.send_sync(0, &pattern(0, SMALL)).unwrap();
            sends.iter().for_each(|send| send.cancel());
            let held = sends.into_iter().filter_map(|send| send.wait().0.ok()).count();
            peer.close().unwrap();
            held
        };
        // The second round shows that the budget is whole again once the messages have been received.
        for _ in 0..2 {
            if rank.index() == 1 {
                rank.tell(0, &[(0..4).map(|_| visit()).sum::<usize>() as u8]);
            } else {
                (0..4).for_each(|_| member.expect(0, SMALL));
                let held = member.hear(1)[0] as usize;
                assert!((LIMIT / 2..=LIMIT).contains(&(held * LEN)), "{held} messages are held");
                (0..held).for_each(|_| member.expect(1, LEN));
                assert_eq!(member.worker.probe(Match::any()).unwrap(), None);
            }
            member.sync();
        }
    });
}

fn idle_credit_is_recalled_for_a_sender_that_needs_it(lane: Lane) {
    const LEN: usize = LIMIT * 5 / 8;
    limited(lane, 3).run(|rank| {
        let member = Member::join(rank);
        let (posts, peer) =
            (Posts::new(&member.worker), (rank.index() > 0).then(|| member.connect(0)));
        for sender in [1, 2, 1] {
            // A message that finds the budget short waits for its receive, and sets the recall off.
            let is_held = |_| {
                let mut is_held = false;
                if let Some(peer) = peer.as_ref().filter(|_| rank.index() == sender) {
                    let send = posts.send(peer, 1, LEN, SendMode::Buffered);
                    peer.send_sync(0, &pattern(0, SMALL)).unwrap();
                    is_held = posts.has_ended(&send);
                    rank.tell(0, &[]);
                    posts.finish([send]);
                } else if rank.index() == 0 {
                    member.expect(0, SMALL);
                    member.hear(sender);
                    member.expect(1, LEN);
                }
                member.sync();
                rank.allgather(&[is_held.into()])[sender] == [1]
            };
            // Recalls come a tick of the clock apart, which is many of these rounds.
            assert!((0..2000).any(is_held), "rank {sender} never gets the credit");
        }
        member.sync();
    });
}

#[test]
fn a_sender_in_use_gains_credit_although_idle_peers_have_most() {
    const IDLE_PEERS: usize = 64;
    const ROUNDS: usize = 500;
    const BURST: usize = 50;
    limited(Lane::Mm, 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            for _ in 0..IDLE_PEERS + ROUNDS {
                let source = member.worker.recv(Match::tag(0), &mut [0_u64]).unwrap().source;
                member.worker.endpoint(source).unwrap().send(0, &[0_u64]).unwrap();
            }
            // It makes no progress meanwhile, so the burst has to do with the credit there is.
            rank.hear(1);
            (0..BURST).for_each(|_| member.expect(1, 8));
            return member.sync();
        }
        let context = Context::new().unwrap();
        // One message at a time never uses a share up, so no sender asks for more.
        let visit = |rounds| {
            let peer = context.worker().unwrap().connect(&member.addresses[0]).unwrap();
            for _ in 0..rounds {
                peer.send(0, &[0_u64]).unwrap();
                peer.worker().recv(Match::tag(0), &mut [0_u64]).unwrap();
            }
            peer
        };
        let _idle = Vec::from_iter((0..IDLE_PEERS).map(|_| visit(1)));
        let busy = visit(ROUNDS);
        let sent = (0..BURST).filter(|_| busy.try_send(1, &pattern(1, 8)).unwrap()).count();
        assert_eq!(sent, BURST);
        rank.tell(0, &[]);
        member.sync();
    });
}
