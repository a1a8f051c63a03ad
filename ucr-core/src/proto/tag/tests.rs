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

/// Makes a filter for a tag, with a random number.
type Masking = fn(u64, u64) -> Match;

/// The nodes that it takes on average to match each of `count` tags, newest first.
fn visits_per_match(count: u64, masking: Masking, receives_wait: bool) -> u64 {
    let mut rng = fastrand::Rng::with_seed(count);
    let mut filter = |tag| masking(tag, rng.u64(..));
    let (mut posted, mut held, source) = (Posted::default(), Held::default(), PeerId(0));
    // One half of a tag tells it from the others, and the other half is noise.
    let tag = |id: u64| id << 32 | id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    for id in 0..count {
        match receives_wait {
            true => _ = posted.push(filter(tag(id)), OpId(id)),
            false => held.push(id, tag(id), source, OpId(id)),
        }
    }
    VISITS.set(0);
    for id in (0..count).rev() {
        let found = match receives_wait {
            true => posted.take(tag(id), source),
            false => held.take(filter(tag(id))),
        };
        assert_eq!(found, Some(OpId(id)));
    }
    VISITS.get() / count
}

#[test]
fn a_match_looks_at_few_entries_however_many_masks_there_are() {
    let maskings: [Masking; 3] = [
        |tag, random| Match::masked(tag, random | u64::MAX << 32),
        |tag, random| Match::masked(tag, u64::MAX << (random % 32)),
        |tag, random| Match::masked(tag, (random | 0xffff) << 32),
    ];
    for (masking, receives_wait) in maskings.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let visits = visits_per_match(20_000, masking, receives_wait);
        assert!((1..150).contains(&visits), "{visits} nodes for each match");
    }
}
