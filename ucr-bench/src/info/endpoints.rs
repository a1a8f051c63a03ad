//! `-e`: the ranks connect to each other, and rank 0 sums up the lanes that they got.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use ucr::{Endpoint, Job, Match};

use super::{describe_refusal, items, line};
use crate::exit::{Code, Failure, Result};
use crate::json::{self, plain};

const FINDINGS: u64 = 1;

/// Ranks this far apart or nearer always connect; further ones only at powers of two.
const NEAR: usize = 32;

/// Pairs of ranks that have something in common, in order of first appearance.
#[derive(Default)]
struct Groups(Vec<(Value, Value)>);

impl Groups {
    /// `group` counts its `pairs`, and stands for later ones with the same key.
    fn add(&mut self, key: Value, group: Value) {
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some((_, first)) => first["pairs"] = (count(first) + count(&group)).into(),
            None => self.0.push((key, group)),
        }
    }

    fn values(self) -> Value {
        self.0.into_iter().map(|(_, group)| group).collect()
    }
}

fn count(group: &Value) -> u64 {
    group["pairs"].as_u64().unwrap_or(0)
}

#[derive(Default)]
struct Findings {
    lanes: Groups,
    refusals: Groups,
}

impl Findings {
    fn add_lanes(&mut self, group: Value) {
        let devices = Vec::from_iter(items(&group["routes"]).iter().map(|route| &route["device"]));
        let key = json!([group["message"], group["bulk"], group["same_node"], devices]);
        self.lanes.add(key, group);
    }

    fn add_refusal(&mut self, group: Value) {
        self.refusals.add(json!([group["lane"], group["cause"]]), group);
    }

    /// Adds the pair of this rank and `peer`.
    fn add_pair(&mut self, job: &Job, peer: usize, endpoint: &Endpoint) {
        let (lanes, example) = (endpoint.lanes(), json!([job.rank(), peer]));
        let range = |range: &ucr::SizeRange| {
            json!({
                "from": range.sizes.start(),
                "to": Some(range.sizes.end()).filter(|&&end| end != usize::MAX),
                "protocol": range.protocol.to_string(),
                "lanes": json::names(&range.lanes),
            })
        };
        let route = |route: &ucr::Route| json!({ "lane": route.lane.name(), "device": route.device, "peer": route.peer });
        let mut group = json::lanes(&lanes);
        group["routes"] = lanes.routes.iter().map(route).collect();
        group["same_node"] = (job.nodes()[job.rank()] == job.nodes()[peer]).into();
        group["pairs"] = 1.into();
        group["example"] = example.clone();
        group["ranges"] = lanes.ranges.iter().map(range).collect();
        group["error"] = json!(endpoint.status().err().map(|error| error.to_string()));
        self.add_lanes(group);
        // Several devices may be refused for one cause, which is still one pair.
        let mut seen = BTreeSet::new();
        for refusal in lanes.refusals.iter().filter(|r| seen.insert((r.lane, r.cause))) {
            let mut group = json::refusal(refusal);
            group["pairs"] = 1.into();
            group["example"] = example.clone();
            self.add_refusal(group);
        }
    }
}

/// The ranks that `rank` reports on. Each pair that is tried belongs to one of its ranks.
fn peers(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let distances =
        (1..=size / 2).filter(|&distance| distance <= NEAR || distance.is_power_of_two());
    let once = distances.filter(move |&distance| distance * 2 != size || rank < distance);
    let itself = (size == 1).then_some(0);
    once.map(move |distance| (rank + distance) % size).chain(itself)
}

/// The report, on rank 0. All ranks call this.
pub fn survey(job: &Job) -> Result<Option<Value>> {
    let connect = |peer| Ok((peer, job.endpoint(peer)?));
    let endpoints = peers(job.rank(), job.size()).map(connect).collect::<Result<Vec<_>>>()?;
    let mut findings = Findings::default();
    for (peer, endpoint) in &endpoints {
        // A failure is a finding, which the endpoint's status keeps.
        let _ = endpoint.connected().wait();
        findings.add_pair(job, *peer, endpoint);
    }
    if job.rank() != 0 {
        let own = json!([findings.lanes.values(), findings.refusals.values()]);
        job.endpoint(0)?.send(FINDINGS, own.to_string().as_bytes())?;
        return Ok(None);
    }
    for rank in 1..job.size() {
        let unheard = |error: &dyn std::fmt::Display| {
            Failure::new(Code::Failed, format!("no report from rank {rank}: {error}"))
        };
        let from_rank = Match::tag(FINDINGS).from(&job.endpoint(rank)?);
        let (_, bytes) = job.worker().recv_vec(from_rank).map_err(|error| unheard(&error))?;
        let [lanes, refusals]: [Vec<Value>; 2] =
            serde_json::from_slice(&bytes).map_err(|error| unheard(&error))?;
        lanes.into_iter().for_each(|group| findings.add_lanes(group));
        refusals.into_iter().for_each(|group| findings.add_refusal(group));
    }
    Ok(Some(json!({
        "launcher": job.launcher().to_string(),
        "ranks": job.size(),
        "nodes": BTreeSet::from_iter(job.nodes()).len(),
        "groups": findings.lanes.values(),
        "refusals": findings.refusals.values(),
    })))
}

pub fn all_connected(survey: &Value) -> bool {
    items(&survey["groups"]).iter().all(|group| group["error"].is_null())
}

pub fn describe(survey: &Value) -> String {
    let pairs = |group: &Value| {
        let [first, second] = [0, 1].map(|index| &group["example"][index]);
        match count(group) {
            1 => format!("ranks {first} and {second}"),
            count => format!("{count} pairs, such as ranks {first} and {second}"),
        }
    };
    let mut text = String::from("#\n");
    for (label, key) in [("Launcher", "launcher"), ("Ranks", "ranks"), ("Nodes", "nodes")] {
        text += &line(label, &survey[key]);
    }
    for group in items(&survey["groups"]) {
        let place = if group["same_node"] == true { "within a node" } else { "between nodes" };
        text += "#\n";
        text += &line("Lanes", &json::describe_lanes(group).into());
        text += &line(place, &pairs(group).into());
        for route in items(&group["routes"]) {
            let [lane, device, peer] = ["lane", "device", "peer"].map(|key| plain(&route[key], ""));
            text += &line("route", &format!("{lane} through {device} to {peer}").into());
        }
        for range in items(&group["ranges"]) {
            let sizes = format!("{}..{}", range["from"], plain(&range["to"], "inf"));
            let [protocol, lanes] = ["protocol", "lanes"].map(|key| plain(&range[key], "none"));
            text += &line(&sizes, &format!("{protocol} by {lanes}").into());
        }
        if !group["error"].is_null() {
            text += &line("error", &group["error"]);
        }
    }
    for refusal in items(&survey["refusals"]) {
        let lane = plain(&refusal["lane"], "");
        text += "#\n";
        text += &line("Refused", &format!("{lane}, for {}", pairs(refusal)).into());
        text += &describe_refusal(refusal);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_jobs_try_every_pair_once_and_large_ones_a_few_per_rank() {
        for size in 2..=2 * NEAR + 1 {
            let of = |rank| peers(rank, size).map(move |peer| (rank.min(peer), rank.max(peer)));
            let pairs: Vec<_> = (0..size).flat_map(of).collect();
            assert_eq!([pairs.len(), BTreeSet::from_iter(pairs).len()], [size * (size - 1) / 2; 2]);
        }
        assert_eq!(peers(5, 128_000).count(), NEAR + 10);
    }
}
