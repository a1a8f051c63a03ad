//! What is found, and what makes way.

use super::super::maps::Maps;
use super::super::table::MOST_ENTRIES;
use super::*;

#[test]
fn an_entry_serves_only_its_key_and_its_bytes() {
    alone(|cache| {
        let start = map(4).start;
        let bytes = |range: Range<usize>| start + range.start..start + range.end;
        let inner = insert(&cache, &bytes(300..400));
        insert(&cache, &bytes(100..5000));
        insert(&cache, &bytes(4000..9000));
        assert!(!is_held(&inner), "an entry that another covers is of no use");
        for (range, found) in [
            (100..5000, true),
            (350..4500, true),
            (4500..9000, true),
            (99..200, false),
            (3999..5001, false),
            (8000..9001, false),
        ] {
            assert_eq!(hits(&cache, &bytes(range.clone())), found, "{range:?}");
        }
        for key in [KEY - 1, KEY + 1] {
            assert!(cache.get(key, bytes(4500..4600), |_| true).is_none());
        }
    });
}

#[test]
fn the_caller_can_drop_entries() {
    alone(|cache| {
        let memory = map(1);
        let pins = [1, 2, 3].map(|key| try_insert(&cache, key, &memory).unwrap());
        let held = || pins.each_ref().map(is_held);
        assert!(cache.get(1, memory.clone(), |_| false).is_none());
        assert_eq!(held(), [false, true, true]);
        cache.retain(|key, _| key != 2);
        assert_eq!(held(), [false, false, true]);
        assert!(cache.retain(|_, _| false));
        assert_eq!(held(), [false; 3]);
        assert_eq!(cache.insert_with(KEY, memory, |_| Err("no")), Some(Err("no")));
        assert!(!cache.retain(|_, _| false));
    });
}

#[test]
fn the_least_recently_used_makes_way_before_more_is_pinned() {
    alone(|_| {
        let (cache, memory) = (Cache::start(3 * UNIT).unwrap(), map(4));
        let pins = [0, 1, 2].map(|unit| insert(&cache, &units(&memory, unit..unit + 1)));
        assert!(hits(&cache, &units(&memory, 0..1)));
        let held =
            cache.insert_with(KEY, units(&memory, 3..4), |_| Err(pins.each_ref().map(is_held)));
        assert_eq!(held, Some(Err([true, false, true])));
        // These bytes would fit, but their pages do not.
        assert!(try_insert(&cache, KEY, &(memory.start + 1..memory.end - UNIT + 1)).is_none());
    });
}

#[test]
fn entries_are_bounded_and_split_no_mapping() {
    alone(|cache| {
        let memory = map(MOST_ENTRIES + 10);
        let starts = memory.clone().step_by(UNIT);
        let pins: Vec<_> = starts.map(|start| insert(&cache, &(start..start + 1))).collect();
        assert!(!pins[..10].iter().any(is_held) && pins[10..].iter().all(is_held));
        assert_eq!(Maps::open().unwrap().covering(&memory).unwrap().len(), 1);
    });
}
