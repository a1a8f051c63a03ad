//! The lanes between rank 0 and the other ranks, and what they carried.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use ucr::{Endpoint, Job, Lane, Lanes, Traffic};

use super::catalog::{Family, Test};
use crate::json;

const LANES: [Lane; 6] = [Lane::Loopback, Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp];

type Counter = fn(Traffic) -> u64;

const COUNTERS: [(&str, Counter); 7] = [
    ("sent", |traffic| traffic.sent),
    ("received", |traffic| traffic.received),
    ("zero_copy", |traffic| traffic.zero_copy),
    ("fallbacks", |traffic| traffic.fallbacks),
    ("registrations", |traffic| traffic.registrations),
    ("registration_hits", |traffic| traffic.registration_hits),
    ("copied", |traffic| traffic.copied),
];

pub struct Routes {
    /// To every other rank, the partner first; in a job of one, to itself.
    endpoints: Vec<Endpoint>,
    /// The counters as earlier tests left them.
    earlier: Vec<Lanes>,
    /// What [`describe`](Self::describe) said before the test.
    pub at_start: String,
}

impl Routes {
    /// Connects rank 0 to the other ranks, which get `None` and must go on to progress. `earlier`
    /// are the routes of the job's previous test, whose traffic does not count again.
    pub fn at_rank_zero(
        job: &Job,
        test: Test,
        earlier: Option<&Self>,
    ) -> ucr::Result<Option<Self>> {
        if job.rank() != 0 {
            return Ok(None);
        }
        let partner = if test.family() == Family::Collective { 1 } else { job.size() / 2 };
        let ranks = [partner % job.size()].into_iter();
        let ranks = ranks.chain((1..job.size()).filter(|&rank| rank != partner));
        let endpoints = ranks.map(|rank| job.endpoint(rank)).collect::<ucr::Result<Vec<_>>>()?;
        endpoints.iter().try_for_each(|endpoint| endpoint.connected().wait().0)?;
        let earlier = earlier.map(Self::lanes).unwrap_or_default();
        let routes = Self { endpoints, earlier, at_start: String::new() };
        Ok(Some(Self { at_start: routes.describe(), ..routes }))
    }

    fn lanes(&self) -> Vec<Lanes> {
        self.endpoints.iter().map(Endpoint::lanes).collect()
    }

    /// Each different choice of lanes once.
    fn describe(&self) -> String {
        let mut groups = BTreeMap::<_, usize>::new();
        for lanes in self.lanes() {
            *groups.entry(json::describe_lanes(&json::lanes(&lanes))).or_default() += 1;
        }
        let peers = self.endpoints.len();
        let describe = |(lanes, count)| match peers {
            1 => lanes,
            _ => format!("{lanes} ({count} of {peers} peers)"),
        };
        groups.into_iter().map(describe).collect::<Vec<_>>().join(" | ")
    }

    /// The lanes, if they are no longer those of the start.
    pub fn changed(&self) -> Option<String> {
        Some(self.describe()).filter(|lanes| *lanes != self.at_start)
    }

    pub fn to_partner(&self) -> Value {
        json::lanes(&self.endpoints[0].lanes())
    }

    pub fn refusals(&self) -> Value {
        let lanes = self.lanes();
        let refusals: BTreeMap<_, _> = (lanes.iter().flat_map(|lanes| &lanes.refusals))
            .map(|refusal| ((refusal.lane, refusal.cause), json::refusal(refusal)))
            .collect();
        refusals.into_values().collect()
    }

    pub fn traffic(&self) -> Value {
        let now = self.lanes();
        let of_lane = |lane: Lane| {
            let counted = COUNTERS.map(|(name, counter)| {
                let sum =
                    |all: &[Lanes]| all.iter().map(|it| counter(it.traffic(lane))).sum::<u64>();
                (name, sum(&now).saturating_sub(sum(&self.earlier)))
            });
            (lane.name().to_owned(), Value::from_iter(counted))
        };
        Map::from_iter(LANES.map(of_lane)).into()
    }
}
