//! What became of one trial, judged from the views of both sides.

use serde::Serialize;
use ucr::Lane;

use super::exercise::LATE;
use super::inventory::Roster;
use super::messages::{Figures, View};
use super::plan::Trial;

const CHECK_THE_NETWORK: &str = "Check the cables, routes and firewalls between them, or leave \
                                 the device out with UCR_NET_DEVICES.";
const CHECK_THE_PATH: &str = "Compare the MTUs along the path and look at the devices' error \
                              counters. For a link that is only slow, raise --timeout.";
const REPORT_IT: &str = "Do not use this path, and send this report to ucr's maintainers.";
const LOOK_AT_THE_HOST: &str = "Look at that rank's standard error, and at its host's kernel log.";

/// How far a trial has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Opening,
    Connecting,
    /// It waits for its hosts to be quiet.
    Connected,
    Measuring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    /// The two ends have no connection on this lane.
    Unreachable,
    /// It could not start, or it connected and then did not work.
    Failed,
    Corrupt,
    /// One of its ranks was lost.
    Lost,
}

#[derive(Debug)]
pub struct Outcome {
    pub trial: Trial,
    pub status: Status,
    /// What went wrong or was slower than it need be, and the remedy.
    pub trouble: Option<[String; 2]>,
    pub views: [View; 2],
}

impl Outcome {
    /// Whether both sides have connected by the lane and the devices that are under test.
    pub fn is_on_course(trial: &Trial, views: &[Option<View>; 2]) -> bool {
        let [Some(one), Some(other)] = views else { return false };
        one.error.is_none() && other.error.is_none() && detour(trial, [one, other]).is_none()
    }

    pub fn judge(trial: Trial, stage: Stage, views: [Option<View>; 2], roster: &Roster) -> Self {
        let answered = views.iter().all(Option::is_some);
        let views = views.map(Option::unwrap_or_default);
        let ranks = trial.ranks();
        let said = |by: &dyn Fn(&View) -> Option<String>| {
            let mut sides = ranks.into_iter().zip(&views);
            sides.find_map(|(rank, view)| Some(format!("at {}: {}", roster.name(rank), by(view)?)))
        };
        // By default the refusal of a lane is no trouble, and an error lists every way.
        let refusal = views.iter().zip(ranks).find_map(|(view, rank)| {
            let found =
                view.refusals.iter().find(|it| Some(&*it.lane) == trial.lane.map(Lane::name))?;
            Some([format!("at {}: {}", roster.name(rank), found.reason), found.remedy.clone()])
        });
        let lost = ranks.iter().find(|rank| roster.lost.contains_key(rank)).filter(|_| !answered);
        // A side that fails leaves the other waiting.
        let fault = said(&|view| view.error.clone().filter(|error| !error.ends_with(LATE)))
            .or_else(|| said(&|view| view.error.clone()))
            .or_else(|| detour(&trial, views.each_ref()))
            .or_else(|| foreign_carrier(&trial, &views));
        let with = |cause, remedy: &str| Some([cause, remedy.into()]);
        let (status, trouble) = match (said(&|view| view.mismatch.clone()), lost, fault) {
            (Some(mismatch), ..) => (Status::Corrupt, with(mismatch, REPORT_IT)),
            (_, Some(&rank), _) => {
                (Status::Lost, with(format!("{} is lost", roster.name(rank)), LOOK_AT_THE_HOST))
            }
            (.., None) => (Status::Passed, refusal),
            (.., Some(fault)) => match stage {
                Stage::Opening => (Status::Failed, with(fault, LOOK_AT_THE_HOST)),
                Stage::Connecting => {
                    (Status::Unreachable, refusal.or(with(fault, CHECK_THE_NETWORK)))
                }
                Stage::Connected | Stage::Measuring => match refusal {
                    Some([reason, remedy]) => {
                        (Status::Failed, with(format!("{fault}; {reason}"), &remedy))
                    }
                    None => (Status::Failed, with(fault, CHECK_THE_PATH)),
                },
            },
        };
        Self { trial, status, trouble, views }
    }

    pub fn figures(&self) -> Option<Figures> {
        self.views[0].figures.filter(|_| self.status == Status::Passed)
    }
}

/// How the connection differs from the one that is under test.
fn detour(trial: &Trial, views: [&View; 2]) -> Option<String> {
    let lane = trial.lane?;
    if lane == Lane::Cma {
        // One side that may copy is enough.
        let has_cma = views.iter().any(|view| view.bulk.iter().any(|it| it == lane.name()));
        return (!has_cma).then(|| "neither side may use cma".into());
    }
    trial.ends.iter().zip(views).find_map(|(end, view)| {
        if view.message.as_deref() != Some(lane.name()) {
            return Some(format!(
                "the messages go by {}",
                view.message.as_deref().unwrap_or("no lane")
            ));
        }
        // Within a host, the kernel takes every interface's traffic through loopback.
        let wanted = end.device.as_ref().filter(|_| !(lane == Lane::Tcp && trial.is_local()))?;
        let other = view.routes.iter().find(|route| route.device != *wanted)?;
        Some(format!("rank {} is routed through {}, not {wanted}", end.rank, other.device))
    })
}

/// How the lanes that carried the bytes differ from the one that is under test.
fn foreign_carrier(trial: &Trial, views: &[View; 2]) -> Option<String> {
    let lane = trial.lane?;
    let carriers = || views.iter().flat_map(View::carriers);
    let belongs = |it: &str| it == lane.name() || (lane == Lane::Cma && it == Lane::Mm.name());
    match carriers().find(|it| !belongs(it)) {
        Some(other) => Some(format!("{other} carried bytes that were meant for {lane}")),
        None => carriers().all(|it| it != lane.name()).then(|| format!("{lane} carried no bytes")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::messages::Route;
    use super::super::plan::{plan, tests::cluster};
    use super::*;

    #[test]
    fn a_trial_passes_only_if_its_own_lane_and_device_carried_the_bytes() {
        let roster = cluster(2);
        let trial =
            plan(&roster).into_iter().flatten().find(|it| it.lane == Some(Lane::Rc)).unwrap();
        let judge = |carriers: &[&str], device: &str| {
            let carried = |lane: &&str| (lane.to_string(), [("sent".into(), 1)].into());
            let view = View {
                message: Some("rc".into()),
                routes: vec![Route {
                    lane: "rc".into(),
                    device: device.into(),
                    peer: "a:1".into(),
                }],
                traffic: carriers.iter().map(carried).collect(),
                ..View::default()
            };
            let views = [Some(view.clone()), Some(view)];
            Outcome::judge(trial.clone(), Stage::Measuring, views, &roster).status
        };
        assert_eq!(judge(&["rc"], "a:1"), Status::Passed);
        for (carriers, device) in [(&["rc", "tcp"][..], "a:1"), (&[], "a:1"), (&["rc"], "b:1")] {
            assert_eq!(judge(carriers, device), Status::Failed);
        }
    }
}
