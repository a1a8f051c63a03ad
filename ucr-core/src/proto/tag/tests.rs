//! Both queues of matching against the plainest way to do the same.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::filter::Match;
use super::held::Held;
use super::posted::Posted;
use super::trie::VISITS;
use crate::proto::id::{OpId, PeerId};
use crate::proto::trim::Trim;

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn both_queues_agree_with_a_linear_search(
        steps in prop::collection::vec((0..9, 0..32u64, 0..32u64, 0..3u64), 1..1500),
    ) {
        let (mut posted, mut unexpected) = (Posted::default(), Held::default());
        let (mut receives, mut messages) = (Vec::<(Match, u64, OpId)>::new(), Vec::new());
        let mut taken = Vec::new();
        for (id, (action, tag, mask, source)) in (0..).zip(steps) {
            let filter = Match::masked(tag, mask).from(if source == 2 { PeerId::ANY } else { PeerId(source) });
            let source = PeerId(source % 2);
            match action {
                7 => {
                    let naming = receives.iter().filter(|receive| receive.0.source == filter.source);
                    let naming: Vec<_> = naming.map(|receive| receive.2).collect();
                    prop_assert_eq!(posted.naming(filter.source).collect::<Vec<_>>(), naming);
                    posted.trim(tag as usize);
                }
                8 if !messages.is_empty() && mask < 8 => {
                    let (tag, source, age) = messages.remove(tag as usize % messages.len());
                    prop_assert_eq!(unexpected.take_aged(age, tag, source), Some(age));
                    prop_assert!(!unexpected.has_aged(age, tag, source));
                }
                0 | 8 => receives.push((filter, posted.push(filter, OpId(id)), OpId(id))),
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

/// The nodes that it takes on average to match each of `count` tags, newest first, with its own mask.
fn visits_per_match(count: u64, receives_wait: bool) -> u64 {
    let mut rng = fastrand::Rng::with_seed(count);
    let mut filter = |tag| Match::masked(tag, rng.u64(..) | u64::from(u32::MAX));
    let (mut posted, mut held, source) = (Posted::default(), Held::default(), PeerId(0));
    for tag in 0..count {
        match receives_wait {
            true => _ = posted.push(filter(tag), OpId(tag)),
            false => held.push(tag, tag, source, OpId(tag)),
        }
    }
    VISITS.set(0);
    for tag in (0..count).rev() {
        let found = if receives_wait { posted.take(tag, source) } else { held.take(filter(tag)) };
        assert_eq!(found, Some(OpId(tag)));
    }
    VISITS.get() / count
}

#[test]
fn a_match_costs_about_the_same_however_many_masks_there_are() {
    for receives_wait in [false, true] {
        let [few, many] = [1000, 10_000].map(|count| visits_per_match(count, receives_wait));
        assert!(few > 0 && many < 2 * few, "{few} nodes for each match, and then {many}");
    }
}
