//! Rank 0's sum of all findings.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use ucr::Job;

use super::profile::Profile;
use super::{Outcome, lanes_key, outliers, refusal_key};

/// Pairs of ranks that have something in common, in order of first appearance.
#[derive(Default)]
struct Groups(Vec<(Value, Value, usize)>);

impl Groups {
    fn add(&mut self, key: Value, details: &Value, example: [usize; 2], pairs: usize) {
        match self.0.iter_mut().find(|(known, ..)| *known == key) {
            Some((.., count)) => *count += pairs,
            None if pairs == 0 => {}
            None => {
                let mut group = details.clone();
                group["example"] = json!(example);
                self.0.push((key, group, pairs));
            }
        }
    }

    fn values(self) -> Value {
        let counted = |(_, mut group, pairs): (Value, Value, usize)| {
            group["pairs"] = pairs.into();
            group
        };
        self.0.into_iter().map(counted).collect()
    }
}

/// The ranks that have each value of a setting, commonest value first. `None` is the default.
pub type Values<'a> = Vec<(Option<&'a str>, Vec<usize>)>;

/// The settings in which ranks differ.
fn differences(profiles: &[Option<Profile>]) -> BTreeMap<&str, Values<'_>> {
    let known = || profiles.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)));
    let names = BTreeSet::from_iter(known().flat_map(|(_, profile)| profile.settings.keys()));
    let values = names.into_iter().map(|name| {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for (rank, profile) in known() {
            holders.entry(profile.settings.get(name).map(String::as_str)).or_default().push(rank);
        }
        let mut values = Vec::from_iter(holders);
        values.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
        (name.as_str(), values)
    });
    values.filter(|(_, values)| values.len() > 1).collect()
}

pub fn summarize(
    job: &Job,
    profiles: &[Option<Profile>],
    heard: &BTreeMap<usize, Vec<Outcome>>,
    silent: &BTreeMap<usize, String>,
) -> Value {
    let (mut lanes, mut refusals) = (Groups::default(), Groups::default());
    for (&rank, outcome) in
        heard.iter().flat_map(|(rank, all)| all.iter().map(move |it| (rank, it)))
    {
        // The lower rank of a pair speaks for it, if it has been heard.
        let pairs =
            outcome.peers.iter().filter(|&&peer| rank <= peer || silent.contains_key(&peer));
        let (example, pairs) =
            ([rank, outcome.peers.first().copied().unwrap_or(rank)], pairs.count());
        lanes.add(lanes_key(&outcome.lanes), &outcome.lanes, example, pairs);
        outcome.refusals.iter().for_each(|it| refusals.add(refusal_key(it), it, example, pairs));
    }
    let (differences, defaults) =
        (differences(profiles), job.worker().context().config().settings());
    let settings = differences.iter().map(|(name, values)| {
        let default = defaults.iter().find(|it| it.name == *name).map(|it| it.default);
        let values = values.iter().map(|(value, ranks)| {
            json!({ "value": value.or(default), "default": value.is_none(), "ranks": ranks })
        });
        json!({ "name": name, "values": Vec::from_iter(values) })
    });
    let host = |rank: usize| profiles[rank].as_ref().and_then(|profile| profile.host.as_ref());
    let outliers = (outliers::find(job.size(), heard, &differences).into_iter())
        .map(|(rank, reasons)| json!({ "rank": rank, "host": host(rank), "reasons": reasons }));
    let silent =
        silent.iter().map(|(&rank, why)| json!({ "rank": rank, "host": host(rank), "error": why }));
    json!({
        "launcher": job.launcher().to_string(),
        "ranks": job.size(),
        "nodes": BTreeSet::from_iter(job.nodes()).len(),
        "groups": lanes.values(),
        "refusals": refusals.values(),
        "settings": Vec::from_iter(settings),
        "silent": Vec::from_iter(silent),
        "outliers": Vec::from_iter(outliers),
    })
}
