//! Both queues of matching against the plainest way to do the same.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::filter::Match;
use super::held::Held;
use super::posted::Posted;
use crate::proto::id::{OpId, PeerId};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn both_queues_agree_with_a_linear_search(
        steps in prop::collection::vec((0..7, 0..8u64, 0..8u64, 0..3u64), 1..600),
    ) {
        let (mut posted, mut unexpected) = (Posted::default(), Held::default());
        let (mut receives, mut messages) = (Vec::<(Match, u64, OpId)>::new(), Vec::new());
        let mut taken = Vec::new();
        for (id, (action, tag, mask, source)) in (0..).zip(steps) {
            let filter = Match::masked(tag, mask).from(if source == 2 { PeerId::ANY } else { PeerId(source) });
            let source = PeerId(source % 2);
            match action {
                0 => receives.push((filter, posted.push(filter, OpId(id)), OpId(id))),
                1 => {
                    let oldest = receives.iter().position(|receive| receive.0.accepts(tag, source));
                    prop_assert_eq!(posted.take(tag, source), oldest.map(|at| receives.remove(at).2));
                }
                2 if !receives.is_empty() => {
                    let (_, serial, op) = receives.remove(tag as usize % receives.len());
                    posted.remove(serial, op);
                }
                3 | 4 => {
                    unexpected.push(id, tag, source, id);
                    messages.push((tag, source, id));
                }
                5 if !taken.is_empty() => {
                    let (tag, source, id) = taken.swap_remove(0);
                    unexpected.push(id, tag, source, id);
                    messages.push((tag, source, id));
                    messages.sort_by_key(|message| message.2);
                }
                _ => {
                    let oldest = messages.iter().position(|message| filter.accepts(message.0, message.1));
                    let oldest = oldest.map(|at| messages.remove(at));
                    prop_assert_eq!(unexpected.take(filter), oldest.map(|message| message.2));
                    taken.extend(oldest);
                }
            }
        }
    }
}
