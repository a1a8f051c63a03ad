//! Naming the ranks that differ from the others, in their lanes or in their settings.

use std::collections::BTreeMap;

use serde_json::Value;
use ucr::Lane;

use super::Outcome;
use super::summary::Values;
use crate::info::items;

/// How well a pair has fared. Less is better, and a failure is worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    /// The lane of its messages, and whether it has no other for large payloads.
    Connected(Lane, bool),
    Failed,
}

impl Grade {
    fn of(lanes: &Value) -> Self {
        match lanes["message"].as_str().and_then(|name| name.parse().ok()) {
            Some(lane) if lanes["error"].is_null() => {
                Self::Connected(lane, items(&lanes["bulk"]).len() < 2)
            }
            _ => Self::Failed,
        }
    }

    fn describe(self) -> String {
        match self {
            Self::Connected(Lane::Mm, false) => "mm and cma".into(),
            Self::Connected(lane, _) => lane.to_string(),
            Self::Failed => "no connection".into(),
        }
    }
}

/// Each such rank, with what sets it apart.
pub fn find(
    size: usize,
    heard: &BTreeMap<usize, Vec<Outcome>>,
    differences: &BTreeMap<&str, Values<'_>>,
) -> BTreeMap<usize, Vec<String>> {
    let mut found = BTreeMap::from_iter(by_lanes(size, heard).map(|(rank, why)| (rank, vec![why])));
    for (name, values) in differences {
        // Without a value that most ranks have, none is the exception.
        let Some(((usual, most), rest)) = values.split_first() else { continue };
        if most.len() <= rest.iter().map(|(_, ranks)| ranks.len()).sum() {
            continue;
        }
        for (value, ranks) in rest {
            let own =
                value.map_or(format!("the default {name}"), |value| format!("{name}={value}"));
            let why = format!("it has {own}, and most ranks {}", usual.unwrap_or("the default"));
            ranks.iter().for_each(|&rank| found.entry(rank).or_default().push(why.clone()));
        }
    }
    found
}

/// The ranks that fare worse with every peer, within their node or beyond it, than other ranks do.
fn by_lanes(
    size: usize,
    heard: &BTreeMap<usize, Vec<Outcome>>,
) -> impl Iterator<Item = (usize, String)> {
    // By rank: its best pair between nodes, and its best within its own.
    let mut bests = vec![[None::<Grade>, None]; size];
    for (&rank, outcomes) in heard {
        for Outcome { peers, lanes, .. } in outcomes {
            let (place, grade) = (usize::from(lanes["same_node"] == true), Grade::of(lanes));
            for &member in peers.iter().chain([&rank]) {
                let best = &mut bests[member][place];
                *best = best.take().into_iter().chain([grade]).min();
            }
        }
    }
    let usual = [0, 1].map(|place| bests.iter().filter_map(|best| best[place]).min());
    let any_connects = usual.iter().flatten().any(|grade| *grade != Grade::Failed);
    bests.into_iter().enumerate().filter_map(move |(rank, best)| {
        let own = || best.iter().flatten();
        if own().next().is_some() && own().all(|grade| *grade == Grade::Failed) {
            // If rank 0 reaches nobody, it has heard nothing of how the others fare.
            let stands_out = any_connects || rank == 0 && size > 2;
            return stands_out.then(|| (rank, "it connects to no other rank".into()));
        }
        let worse = |place: usize| best[place].zip(usual[place]).filter(|it| it.0 > it.1);
        let (place, (own, usual)) =
            [0, 1].into_iter().find_map(|place| Some((place, worse(place)?)))?;
        let place = ["between nodes", "within its node"][place];
        Some((
            rank,
            format!("{place} it gets {}, and other ranks {}", own.describe(), usual.describe()),
        ))
    })
}
