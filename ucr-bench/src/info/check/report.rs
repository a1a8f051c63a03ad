//! The report as JSON, with the ranks and the trials that are alike folded together.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use ucr::{Lane, Launcher};

use super::findings::Findings;
use super::inventory::{Inventory, Roster};
use super::messages::{Figures, Limits};
use super::outcome::Outcome;
use crate::info::items;

pub fn report(launcher: Launcher, limits: Limits, roster: &Roster, outcomes: &[Outcome]) -> Value {
    let findings = Findings::new(roster, outcomes);
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for outcome in outcomes {
        let (trial, apart) = (&outcome.trial, findings.is_apart(outcome));
        let devices = trial.ends.each_ref().map(|end| &end.device);
        let remedy = outcome.trouble.as_ref().map(|[_, remedy]| remedy);
        let kind = (!trial.is_local(), trial.lane, apart, devices, outcome.status);
        rows.entry((kind, carriers(outcome), remedy)).or_default().push(outcome);
    }
    let (ranks, problems) =
        (roster.inventories.keys().chain(roster.lost.keys()), findings.problems());
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "launcher": launcher.to_string(),
        "ranks": BTreeSet::from_iter(ranks).len(),
        "hosts": roster.hosts.len(),
        "size": limits.size,
        "groups": groups(roster),
        "rows": Value::from_iter(rows.into_values().map(|alike| row(&alike, &findings))),
        "notes": findings.notes(),
        "problems": problems,
        "passed": problems.is_empty(),
    })
}

fn carriers(outcome: &Outcome) -> BTreeSet<&str> {
    outcome.views.iter().flat_map(|view| view.carriers()).collect()
}

/// The ranks that are alike, each group with the details of its first.
fn groups(roster: &Roster) -> Vec<Value> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (&rank, inventory) in &roster.inventories {
        alike.entry(likeness(inventory)).or_default().push(rank);
    }
    let mut groups = Vec::from_iter(alike.into_values());
    groups.sort();
    let group = |ranks: Vec<usize>| {
        let first = &roster.inventories[&ranks[0]];
        let names = ranks.iter().map(|rank| &roster.inventories[rank].host_name);
        json!({
            "ranks": ranks,
            "host_names": BTreeSet::from_iter(names),
            "system": first.system,
            "settings": first.settings,
            "devices": first.devices,
        })
    };
    groups.into_iter().map(group).collect()
}

/// An inventory without the addresses, in which all hosts differ.
fn likeness(inventory: &Inventory) -> String {
    let without_addresses = |device: &Value| {
        let mut device = device.clone();
        for (name, value) in device["properties"].as_object_mut().into_iter().flatten() {
            let parts = value.as_str().unwrap_or_default().split(", ");
            *value = match &**name {
                "address" | "GIDs" => parts.count().into(),
                _ => parts.filter(|part| !part.starts_with("LID ")).collect(),
            };
        }
        device.to_string()
    };
    let devices = BTreeSet::from_iter(items(&inventory.devices).iter().map(without_addresses));
    json!([inventory.system, inventory.settings, devices]).to_string()
}

/// The medians of trials that are alike, the worst of them, and the details of one.
fn row(alike: &[&Outcome], findings: &Findings) -> Value {
    let Outcome { trial, status, trouble, views } = alike[0];
    let ranked = |figure: fn(Figures) -> Option<f64>| {
        let measured = alike.iter().filter_map(|it| Some((figure(it.figures()?)?, &it.trial)));
        let mut measured = Vec::from_iter(measured);
        measured.sort_by(|one, other| one.0.total_cmp(&other.0));
        measured
    };
    let median = |ranked: &[(f64, _)]| ranked.get(ranked.len() / 2).map(|&(figure, _)| figure);
    let worst = |it: &(f64, _)| json!({ "figure": it.0, "pair": findings.pair(it.1) });
    let (latencies, rates) =
        (ranked(|it| Some(it.latency_us)), ranked(|it| Some(it.bandwidth_mb_s)));
    json!({
        "lane": trial.lane.map_or("default", Lane::name),
        "same_host": trial.is_local(),
        "devices": trial.ends.each_ref().map(|end| &end.device),
        "status": if findings.is_apart(alike[0]) { json!("apart") } else { json!(status) },
        "pairs": Value::from_iter(alike.iter().map(|it| json!(it.trial.ranks()))),
        "carriers": carriers(alike[0]),
        "latency_us": median(&latencies),
        "p99_us": median(&ranked(|it| Some(it.p99_us))),
        "bandwidth_mb_s": median(&rates),
        "buf_bandwidth_mb_s": median(&ranked(|it| it.buf_bandwidth_mb_s)),
        "worst_latency": latencies.last().map(worst),
        "worst_bandwidth": rates.first().map(worst),
        "routes": views[0].routes,
        "traffic": views[0].traffic,
        "cause": trouble.as_ref().map(|[cause, _]| cause),
        "remedy": trouble.as_ref().map(|[_, remedy]| remedy),
    })
}
