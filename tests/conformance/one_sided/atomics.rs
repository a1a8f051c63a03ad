//! Atomic operations, alone and against each other.

use std::collections::BTreeSet;

use ucr::{Access, Atomic, Lane, RemoteWindow};
use ucr_testkit::pattern;

use super::{MEMORIES, OWNED, create, hear_key, on_each_memory};
use crate::lanes::{ranks, scaled};
use crate::support::{Member, Pair};

on_every_lane!(each_atomic_returns_the_old_value_and_keeps_to_its_word);
between_processes!(atomics_from_different_lanes_and_the_owner_lose_no_update);

fn each_atomic_returns_the_old_value_and_keeps_to_its_word(pair: &Pair, _: Lane) {
    macro_rules! exercise {
        ($remote:expr, $offset:expr, $word:ty) => {
            let top = <$word>::MAX;
            $remote.atomic($offset, Atomic::Swap(top - 1)).unwrap();
            let steps = [
                (Atomic::Add(14), top - 1),
                (Atomic::And(0b0110), 0b1100),
                (Atomic::Or(0b0101), 0b0100),
                (Atomic::Xor(top), 0b0101),
                (Atomic::CompareSwap { expected: 0b0101, new: 1 }, !0b0101),
                (Atomic::CompareSwap { expected: !0b0101, new: 2 }, !0b0101),
                (Atomic::Swap(top), 2),
            ];
            for (atomic, old) in steps {
                assert_eq!($remote.atomic($offset, atomic).unwrap(), old);
            }
        };
    }
    let reach = |remote: &RemoteWindow, _| {
        exercise!(remote, 4, u32);
        exercise!(remote, 16, u64);
    };
    let mut expected = pattern(OWNED, 32);
    expected[4..8].fill(0xFF);
    expected[16..24].fill(0xFF);
    on_each_memory(pair, 32, Access::ATOMIC, reach, |bytes| assert_eq!(bytes, expected));
}

/// Rank 0 owns a counter. It and ranks on the lane, on shared memory and on tcp all draw tickets.
fn atomics_from_different_lanes_and_the_owner_lose_no_update(lane: Lane) {
    let tls = format!("mm,tcp,{lane}");
    let ranks = ranks(lane, 4)
        .env_of(0, "UCR_TLS", &tls)
        .env_of(2, "UCR_TLS", "mm")
        .env_of(3, "UCR_TLS", "tcp");
    ranks.run(|rank| {
        let (member, draws) = (Member::join(rank), scaled(lane, 2000));
        for memory in &MEMORIES[..2] {
            if rank.index() > 0 {
                let owner = member.connect(0);
                let expected =
                    [crate::lanes::message_lane(lane), Lane::Mm, Lane::Tcp][rank.index() - 1];
                assert_eq!(owner.lanes().message, Some(expected));
                let counter = owner.open(&hear_key(&member, 0)).unwrap();
                member.sync();
                let tickets: Vec<_> =
                    (0..draws).map(|_| counter.iatomic(0, Atomic::Add(1_u64))).collect();
                let tickets =
                    tickets.into_iter().flat_map(|ticket| ticket.wait().0.unwrap().to_ne_bytes());
                rank.tell(0, &tickets.collect::<Vec<_>>());
                continue;
            }
            let counter = create(&member.worker, *memory, 8, Access::ATOMIC);
            counter.apply(0, Atomic::Swap(0));
            (1..4).for_each(|peer| rank.tell(peer, &counter.key().to_bytes()));
            member.sync();
            let (mut own, mut theirs) = (Vec::new(), Vec::new());
            for peer in 1..4 {
                theirs.extend(rank.hear_while(peer, || {
                    own.push(counter.apply(0, Atomic::Add(1)));
                    member.progress();
                }));
            }
            let total = own.len() + 3 * draws;
            let theirs = theirs.as_chunks().0.iter().map(|&ticket| u64::from_ne_bytes(ticket));
            let tickets: BTreeSet<_> = theirs.chain(own).collect();
            assert!(tickets.into_iter().eq(0..total as u64), "a ticket was drawn twice");
        }
        member.sync();
    });
}
