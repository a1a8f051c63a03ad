//! From the outcomes of all trials to what is wrong with a cluster.

use std::collections::{BTreeMap, BTreeSet};

use ucr::Lane;

use super::inventory::Roster;
use super::outcome::{Outcome, Status};
use super::plan::{End, NETWORK_LANES, Trial, offer};

/// How many names a sentence lists.
const MOST_NAMED: usize = 8;

/// A lane, a host and a device's name.
type Port<'a> = (Lane, usize, &'a str);

pub struct Findings<'a> {
    roster: &'a Roster,
    outcomes: &'a [Outcome],
    /// The devices that were tried, and whether each was unreachable in all its trials.
    isolated: BTreeMap<Port<'a>, bool>,
}

fn ports(trial: &Trial) -> impl Iterator<Item = Port<'_>> {
    trial.ends.iter().filter_map(|end| Some((trial.lane?, end.host, end.device.as_deref()?)))
}

/// The first few of `names`, with the number of the others.
pub fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names = names.into_iter();
    let first = Vec::from_iter(names.by_ref().take(MOST_NAMED)).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl<'a> Findings<'a> {
    pub fn new(roster: &'a Roster, outcomes: &'a [Outcome]) -> Self {
        let mut isolated = BTreeMap::new();
        for outcome in outcomes {
            for port in ports(&outcome.trial) {
                *isolated.entry(port).or_insert(true) &= outcome.status == Status::Unreachable;
            }
        }
        Self { roster, outcomes, isolated }
    }

    /// Whether two devices that both work do not reach each other, as on different rails.
    pub fn is_apart(&self, outcome: &Outcome) -> bool {
        let mut ports = ports(&outcome.trial).peekable();
        outcome.status == Status::Unreachable
            && ports.peek().is_some()
            && ports.all(|port| !self.isolated[&port])
    }

    /// What fails the check.
    pub fn problems(&self) -> Vec<String> {
        let mut sentences = Sentences::default();
        for (&(lane, host, device), _) in self.isolated.iter().filter(|(_, isolated)| **isolated) {
            sentences.add(format!("{device} reaches nobody by {lane} from"), self.host(host));
        }
        for Outcome { trial, status, .. } in self.outcomes {
            let lane = trial.lane.map_or("the default lane", Lane::name);
            let what = match (status, trial.lane) {
                (Status::Corrupt, _) => "delivered wrong data",
                (Status::Failed, _) => "failed",
                (Status::Unreachable, None | Some(Lane::Mm)) => "does not connect",
                _ => continue,
            };
            let through = trial.ends[0].device.as_ref().map(|it| format!(" through {it}"));
            let through = through.unwrap_or_default();
            sentences.add(format!("{lane}{through} {what} for"), self.pair(trial));
        }
        let lost = self.roster.lost.iter();
        let lost = lost.map(|(&rank, why)| format!("{} is lost: {why}", self.roster.name(rank)));
        lost.chain(sentences.finish()).collect()
    }

    /// What the cluster's owner should know, although programs will run.
    pub fn notes(&self) -> Vec<String> {
        let mut sentences = Sentences::default();
        for Outcome { trial, status, .. } in self.outcomes {
            if (*status, trial.lane) == (Status::Unreachable, Some(Lane::Cma)) {
                sentences.add(
                    "large messages are copied twice, without cma, for".into(),
                    self.pair(trial),
                );
            }
        }
        let in_use = BTreeSet::from_iter(
            self.roster.inventories.values().flat_map(|it| &it.usable).map(|it| &*it.lane),
        );
        for (host, ranks) in self.roster.hosts.iter().enumerate() {
            if ranks.len() == 1 {
                sentences.add(
                    "mm and cma need a second rank to be tried beside".into(),
                    self.host(host),
                );
            }
            for lane in NETWORK_LANES.into_iter().filter(|lane| in_use.contains(lane.name())) {
                let devices = offer(self.roster, host, lane);
                if devices.is_empty() {
                    sentences
                        .add(format!("other hosts have {lane}, but not that of"), self.host(host));
                }
                for (End { host, .. }, device) in devices {
                    let is_loopback = device.addresses.iter().any(|it| it.is_loopback());
                    if !is_loopback && !self.isolated.contains_key(&(lane, host, &device.name)) {
                        let what =
                            format!("{} has no partner to try {lane} with, for", device.name);
                        sentences.add(what, self.host(host));
                    }
                }
            }
        }
        sentences.finish().collect()
    }

    fn host(&self, host: usize) -> String {
        self.roster.name(self.roster.hosts[host][0])
    }

    pub fn pair(&self, trial: &Trial) -> String {
        trial.ranks().map(|rank| self.roster.name(rank)).join(" with ")
    }
}

/// Beginnings of sentences, each with those of whom it is true.
#[derive(Default)]
struct Sentences(BTreeMap<String, Vec<String>>);

impl Sentences {
    fn add(&mut self, beginning: String, subject: String) {
        let subjects = self.0.entry(beginning).or_default();
        if subjects.last() != Some(&subject) {
            subjects.push(subject);
        }
    }

    fn finish(self) -> impl Iterator<Item = String> {
        self.0.into_iter().map(|(beginning, subjects)| format!("{beginning} {}", some_of(subjects)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::plan::{plan, tests::cluster};
    use super::*;

    #[test]
    fn separate_rails_are_no_problem_and_a_dead_port_is_blamed_alone() {
        let roster = cluster(5);
        let problems = |dead: Option<Port>| {
            let outcome = |trial: Trial| {
                let cut = trial.ends[0].device != trial.ends[1].device
                    || ports(&trial).any(|port| Some(port) == dead);
                let status = if cut { Status::Unreachable } else { Status::Passed };
                Outcome { trial, status, trouble: None, views: Default::default() }
            };
            let outcomes = Vec::from_iter(plan(&roster).into_iter().flatten().map(outcome));
            Findings::new(&roster, &outcomes).problems()
        };
        assert_eq!(problems(None), [""; 0]);
        let expected = ["b:1 reaches nobody by rc from rank 6 on node3"];
        assert_eq!(problems(Some((Lane::Rc, 3, "b:1"))), expected);
    }
}
