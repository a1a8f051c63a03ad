//! `-e`: the ranks connect to each other, and rank 0 sums up the lanes that they got.
//!
//! The job may be broken, so no step needs all ranks, and every wait has a deadline.

mod advice;
mod outliers;
mod profile;
mod summary;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ucr::{Config, Context, Endpoint, Job, Match, Request};

use self::advice::Advice;
use self::profile::Profile;
pub use self::text::describe;
use super::Options;
use crate::exit::{Code, Failure, Result};
use crate::{json, launch};

const FINDINGS: u64 = 1;
const DISMISSAL: u64 = 2;

/// Ranks this far apart or nearer always connect; further ones only at powers of two.
const NEAR: usize = 32;

/// What one rank has found.
#[derive(Serialize, Deserialize)]
struct Findings {
    profile: Profile,
    outcomes: Vec<Outcome>,
}

/// The peers with which a rank fared alike. The details are those of the first.
#[derive(Serialize, Deserialize)]
struct Outcome {
    peers: Vec<usize>,
    lanes: Value,
    refusals: Vec<Value>,
}

/// What has to be equal for pairs to be shown as one group.
fn lanes_key(lanes: &Value) -> Value {
    let routes = super::items(&lanes["routes"]);
    let devices = Vec::from_iter(routes.iter().map(|route| &route["device"]));
    json!([lanes["message"], lanes["bulk"], lanes["same_node"], lanes["error"].is_null(), devices])
}

fn refusal_key(refusal: &Value) -> Value {
    json!([refusal["lane"], refusal["cause"], refusal["remedy"].is_null()])
}

impl Outcome {
    /// Peers below the `own` rank stay apart, since their pairs are usually counted on their side.
    fn key(&self, own: usize) -> (bool, Value, Vec<Value>) {
        let refusals = self.refusals.iter().map(refusal_key).collect();
        (self.peers.first() < Some(&own), lanes_key(&self.lanes), refusals)
    }
}

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (1..=size / 2).filter(|&distance| distance <= NEAR || distance.is_power_of_two())
}

/// The ranks that `rank` tries. Both ranks of a pair try it, since one may be unable to report.
fn peers(rank: usize, size: usize) -> BTreeSet<usize> {
    let around = distances(size).flat_map(|it| [(rank + it) % size, (rank + size - it) % size]);
    around.chain((size == 1).then_some(0)).collect()
}

pub fn run(config: Config, options: &Options) -> Result<()> {
    if let Some(ranks) = launch::local_ranks(&config, options.ranks)? {
        return launch::run(config, Some(ranks), |job| {
            // Ranks that this program has started differ in nothing.
            let own = Profile::of(job.worker().context());
            take_part(job, vec![Some(own); job.size()], options)
        });
    }
    let context = Context::with_config(config)?;
    let (job, notes) = Job::join_with_note(&context.worker()?, &Profile::of(&context).to_note())?;
    let profiles = notes.iter().map(|note| Profile::from_note(note)).collect();
    take_part(&job, profiles, options).map_err(|it| it.within(format_args!("rank {}", job.rank())))
}

fn take_part(job: &Job, mut profiles: Vec<Option<Profile>>, options: &Options) -> Result<()> {
    // Connecting, reporting and dismissing each get this long. By default it outlasts the wait for a
    // peer that has to call back, whose error says more than a missed deadline.
    let step = 2 * Duration::from_secs_f64(options.trials.timeout);
    let connected_by = Instant::now() + step;
    let advice = Advice::new(job, &profiles);
    let own = try_peers(job, &advice, connected_by)?;
    if job.rank() != 0 {
        if let Err(why) = report(job, &own, connected_by + 2 * step) {
            // Failing would have the launcher end rank 0, whose report names this rank.
            let why = advice.error(&why, 0);
            launch::warn(format!("rank {} has lost rank 0: {why}", job.rank()));
        }
        return Ok(());
    }
    let all = collect(job, &advice, own, connected_by + step)?;
    let (mut heard, mut silent) = (BTreeMap::new(), BTreeMap::new());
    for (rank, findings) in all.into_iter().enumerate() {
        match findings {
            Ok(Findings { profile, outcomes }) => {
                profiles[rank] = Some(profile);
                heard.insert(rank, outcomes);
            }
            Err(why) => drop(silent.insert(rank, why)),
        }
    }
    let survey = summary::summarize(job, &profiles, &heard, &silent);
    let has_failed = |group: &Value| !group["error"].is_null();
    let is_broken = !silent.is_empty() || super::items(&survey["groups"]).iter().any(has_failed);
    // The report is out before the ranks end, since a launcher may then end them all.
    let printed = super::print(options, job.worker().context(), Some(survey));
    for &rank in heard.keys().skip(1) {
        // A rank that this does not reach leaves by itself.
        drop(job.endpoint(rank)?.isend(DISMISSAL, ""));
    }
    printed?;
    if is_broken { Err(Failure::new(Code::Failed, "some ranks cannot connect")) } else { Ok(()) }
}

/// The result of a request, and its buffer, or else why there is none by the deadline.
fn finish<T, B>(request: Request<T, B>, deadline: Instant) -> Result<B, String> {
    let (result, buffer) = request.wait_until(deadline).map_err(|_| "no answer in time")?;
    result.map(|_| buffer).map_err(|error| error.to_string())
}

fn try_peers(job: &Job, advice: &Advice, deadline: Instant) -> Result<Findings> {
    let mut attempts = Vec::new();
    for peer in peers(job.rank(), job.size()) {
        let endpoint = job.endpoint(peer)?;
        attempts.push((peer, endpoint.connected(), endpoint));
    }
    let (context, mut outcomes) = (job.worker().context(), Vec::<Outcome>::new());
    for (peer, attempt, endpoint) in attempts {
        let error = finish(attempt, deadline).err().map(|error| advice.error(&error, peer));
        let same_node = job.nodes()[job.rank()] == job.nodes()[peer];
        // Several devices may be refused for one cause, which is still one pair.
        let mut seen = BTreeSet::new();
        let refusals = (endpoint.lanes().refusals.iter())
            .map(|refusal| advice.refusal(refusal, peer))
            .filter(|refusal| seen.insert(refusal_key(refusal).to_string()))
            .collect();
        let outcome =
            Outcome { peers: vec![peer], lanes: lanes(&endpoint, same_node, error), refusals };
        match outcomes.iter_mut().find(|known| known.key(job.rank()) == outcome.key(job.rank())) {
            Some(known) => known.peers.push(peer),
            None => outcomes.push(outcome),
        }
    }
    Ok(Findings { profile: Profile::of(context), outcomes })
}

fn lanes(endpoint: &Endpoint, same_node: bool, error: Option<String>) -> Value {
    let range = |range: &ucr::SizeRange| {
        json!({
            "from": range.sizes.start(),
            "to": Some(range.sizes.end()).filter(|&&end| end != usize::MAX),
            "protocol": range.protocol.to_string(),
            "lanes": json::names(&range.lanes),
        })
    };
    let route = |route: &ucr::Route| json!({ "lane": route.lane.name(), "device": route.device, "peer": route.peer });
    let lanes = endpoint.lanes();
    let mut group = json::lanes(&lanes);
    group["routes"] = lanes.routes.iter().map(route).collect();
    group["same_node"] = same_node.into();
    group["ranges"] = lanes.ranges.iter().map(range).collect();
    group["error"] = json!(error);
    group
}

/// Sends rank 0 the findings, and answers the other ranks until it has all of theirs.
fn report(job: &Job, findings: &Findings, deadline: Instant) -> Result<(), String> {
    let root = job.endpoint(0).map_err(|error| error.to_string())?;
    let dismissal = job.worker().irecv_vec::<u8>(Match::tag(DISMISSAL).from(&root));
    finish(root.isend(FINDINGS, json!(findings).to_string()), deadline)?;
    finish(dismissal, deadline).map(drop)
}

/// Each rank's findings, or why they have not come.
fn collect(
    job: &Job,
    advice: &Advice,
    own: Findings,
    deadline: Instant,
) -> Result<Vec<Result<Findings, String>>> {
    let failed = own.outcomes.iter().filter(|outcome| !outcome.lanes["error"].is_null());
    let unreached = BTreeSet::from_iter(failed.flat_map(|outcome| outcome.peers.clone()));
    let mut receives = Vec::new();
    for rank in 1..job.size() {
        let from_rank = Match::tag(FINDINGS).from(&job.endpoint(rank)?);
        receives.push((rank, job.worker().irecv_vec::<u8>(from_rank)));
    }
    let others = receives.into_iter().map(|(rank, receive)| {
        if unreached.contains(&rank) {
            return Err("rank 0 cannot connect to it".into());
        }
        let bytes = finish(receive, deadline).map_err(|error| advice.error(&error, rank))?;
        let findings: Findings =
            serde_json::from_slice(&bytes).map_err(|error| error.to_string())?;
        let is_sound = |outcome: &Outcome| {
            outcome.peers.iter().all(|&peer| peer < job.size())
                && outcome.refusals.iter().chain([&outcome.lanes]).all(Value::is_object)
        };
        findings.outcomes.iter().all(is_sound).then_some(findings).ok_or("a garbled report".into())
    });
    Ok([Ok(own)].into_iter().chain(others).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_jobs_try_every_pair_and_large_ones_a_few_from_both_sides() {
        for size in 2..=2 * NEAR + 1 {
            assert!(
                (0..size)
                    .all(|it| peers(it, size).len() == size - 1 && !peers(it, size).contains(&it))
            );
        }
        let tried = peers(5, 128_000);
        assert_eq!(tried.len(), 2 * (NEAR + 10));
        assert!(tried.into_iter().all(|peer| peers(peer, 128_000).contains(&5)));
    }
}
