//! Endpoints that connect at their first use, and that are given up one by one.

use ucr::{Lane, Match};
use ucr_testkit::{pattern, usage};

use crate::lanes::{message_lane, ranks};
use crate::support::{LARGE, MOMENT, Member, Pair, SMALL, finish};

between_processes!(a_lazy_endpoint_costs_nothing_until_either_side_uses_it);
on_every_lane!(leaving_flushes_and_spares_the_other_endpoints);

fn a_lazy_endpoint_costs_nothing_until_either_side_uses_it(lane: Lane) {
    for senders in [&[0][..], &[1], &[0, 1]] {
        ranks(lane, 2).run(|rank| {
            let (member, other) = (Member::join(rank), 1 - rank.index());
            let before = usage::descriptors();
            let connect = || member.worker.connect_lazily(&member.addresses[other]).unwrap();
            // One that is given up unused must not be in the way of the next.
            finish([connect().leave()]);
            let peer = connect();
            let receive = member.worker.irecv(Match::tag(1).from(&peer), Vec::with_capacity(SMALL));
            member.linger(MOMENT);
            assert_eq!((usage::descriptors(), peer.lanes().message), (before, None));
            rank.barrier();
            if senders.contains(&rank.index()) {
                peer.send(1, &pattern(1, SMALL)).unwrap();
            }
            if senders.contains(&other) {
                crate::support::verify(receive, 1, SMALL);
            }
            member.exchange(&peer);
            assert_eq!(peer.lanes().message, Some(message_lane(lane)));
            member.sync();
        });
    }
}

fn leaving_flushes_and_spares_the_other_endpoints(pair: &Pair, _: Lane) {
    let other = pair.worker.connect(&pair.addresses[pair.rank.size() - 1 - pair.rank.index()]);
    let other = other.unwrap();
    let send = other.isend(1, pattern(1, LARGE));
    let left = other.leave();
    pair.sync();
    assert!(!left.is_done());
    pair.sync();
    pair.expect(1, LARGE);
    finish([left]);
    assert!(send.is_done());
    pair.exchange(&pair.peer);
}
