//! Which of several networks to a peer is the fastest, and the memory of earlier answers. No I/O.
//!
//! Stated speeds are missing or wrong on virtual and shaped links, and say nothing of the switches
//! in between. So the ways race. A short race cannot tell apart links that outrun a CPU, and among
//! those the stated speeds decide.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use ucr_transports::sys::interfaces::subnet;

use super::gauge::End;
use super::ways::Outlook;
use super::{View, Way};

const MOST_ENTRANTS: usize = 8;
/// How long a result holds.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// A network that did not answer is taken to be dead for all its hosts after this many of them.
const WITNESSES: usize = 3;
/// How long a race has its networks to itself. After that its peer is taken to be busy.
const LEASE_TIME: Duration = Duration::from_millis(600);
/// How long other dials wait for a result, which may take several races. Then they all race at once.
pub const LONGEST_WAIT: Duration = LEASE_TIME.saturating_mul(WITNESSES as u32 + 1);

/// What the ways to different hosts have in common if they pass through the same network: the
/// device, the target's subnet, and which of the host's ways with those two it is.
type Network = (u32, IpAddr, usize);

/// The ways to one peer that are worth comparing.
pub struct Contest {
    pub ways: Vec<Way>,
    networks: Vec<Network>,
    pub stage: Stage,
    /// Lets other dials see that this one is measuring their networks.
    lease: Option<Arc<()>>,
}

/// The times are those of the worker's stopwatch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// No way has answered yet, so the peer may be busy for any time.
    Unanswered,
    /// Another dial is measuring the same networks.
    Queued {
        until: Duration,
    },
    /// The other ways get a moment to answer. If the ranking `is_known`, only the better ones.
    Gathering {
        until: Duration,
        is_known: bool,
        has_asked_again: bool,
    },
    Racing {
        spent: Duration,
        echoed_at: Duration,
        is_complete: bool,
    },
}

/// What a race has shown of one way.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    pub way: Way,
    pub bytes: usize,
    pub ends: [End; 2],
}

impl Score {
    fn mbps(&self) -> Option<u32> {
        Some(self.ends[0].mbps?.min(self.ends[1].mbps?))
    }
}

/// The results of a context's races.
#[derive(Default)]
pub struct Results(Mutex<HashMap<Vec<Network>, Record>>);

#[derive(Default)]
struct Record {
    /// Positions among the networks, best first.
    ranking: Vec<usize>,
    expires: Duration,
    /// The hosts to which not every way has answered. Empty if all have, to any host.
    witnesses: Vec<IpAddr>,
    lease: (Weak<()>, Duration),
}

/// What is known about a contest's networks.
pub enum Known {
    /// The contest's ways are now in their order of merit.
    Ranking,
    BeingMeasured,
    /// It falls to this contest to measure them.
    Nothing,
}

impl Contest {
    /// `None` unless the `ways` offer a choice.
    pub fn among(ways: &[Way], view: &View) -> Option<Self> {
        let mut entrants = Vec::<Way>::new();
        for way in ways.iter().filter(|it| !matches!(it.outlook, Outlook::Home | Outlook::Unlikely))
        {
            // A link-local address matters only on a device that has no other way.
            let is_better = |it: &Way| it.index == way.index && it.outlook != Outlook::LinkLocal;
            if way.outlook != Outlook::LinkLocal || !entrants.iter().any(is_better) {
                entrants.push(*way);
            }
        }
        entrants.truncate(MOST_ENTRANTS);
        // One device's IPv4 and IPv6 addresses are the same network.
        let (first, rest) = entrants.split_first()?;
        rest.iter().find(|it| it.index != first.index || it.to.is_ipv4() == first.to.is_ipv4())?;
        let mut networks = Vec::<Network>::new();
        for way in &entrants {
            let ip = way.to.ip();
            let own = view.all.iter().find(|it| it.index == way.index && it.contains(ip));
            let subnet = subnet(ip, own.map_or(if ip.is_ipv4() { 24 } else { 64 }, |it| it.prefix));
            let earlier = networks.iter().filter(|it| (it.0, it.1) == (way.index, subnet));
            networks.push((way.index, subnet, earlier.count()));
        }
        Some(Self { ways: entrants, networks, stage: Stage::Unanswered, lease: None })
    }

    /// The way's place in the order of [`Self::ways`]. Other ways come last.
    pub fn place_of(&self, way: Way) -> usize {
        self.ways.iter().position(|&it| it == way).unwrap_or(usize::MAX)
    }

    /// The ways in their order of merit, if that is known. `now` is the system's time, as below.
    pub fn ranking(&self, results: &Results, now: Duration) -> Option<Vec<Way>> {
        let (records, host) = (results.0.lock(), self.ways[0].to.ip());
        let Record { ranking, expires, witnesses, .. } = records.get(&self.networks)?;
        let is_sure = !(1..WITNESSES).contains(&witnesses.len()) || witnesses.contains(&host);
        (is_sure && now < *expires).then(|| ranking.iter().map(|&at| self.ways[at]).collect())
    }

    /// Looks the networks up. A contest that `may_wait` leaves them to one that is under way.
    pub fn consult(&mut self, results: &Results, now: Duration, may_wait: bool) -> Known {
        if let Some(ways) = self.ranking(results, now) {
            self.ways = ways;
            return Known::Ranking;
        }
        let mut records = results.0.lock();
        records.retain(|_, it| now < it.expires || it.lease.0.strong_count() > 0);
        let (holder, until) = &mut records.entry(self.networks.clone()).or_default().lease;
        if may_wait && holder.strong_count() > 0 && now < *until {
            return Known::BeingMeasured;
        }
        (*holder, *until) = (Arc::downgrade(self.lease.insert(Arc::new(()))), now + LEASE_TIME);
        Known::Nothing
    }

    /// Keeps the `ranked` ways for later dials. The result `is_complete` if every way has answered.
    pub fn remember(&self, results: &Results, now: Duration, ranked: &[Way], is_complete: bool) {
        let mut ranking = Vec::from_iter(0..self.ways.len());
        ranking.sort_by_key(|&at| {
            ranked.iter().position(|&it| it == self.ways[at]).unwrap_or(usize::MAX)
        });
        let mut records = results.0.lock();
        let record = records.entry(self.networks.clone()).or_default();
        if is_complete {
            record.witnesses.clear();
        } else if now < record.expires && record.witnesses.is_empty() {
            return;
        } else {
            record.witnesses.push(self.ways[0].to.ip());
        }
        (record.ranking, record.expires) = (ranking, now + REMEMBERED_FOR);
    }
}

/// Puts the scores in their order of merit. Equals keep their order.
pub fn rank(mut rest: Vec<Score>) -> Vec<Score> {
    std::iter::from_fn(|| Some(rest.remove(best(&rest)?))).collect()
}

fn best(scores: &[Score]) -> Option<usize> {
    let mut left = Vec::from_iter(scores.iter().enumerate());
    let keep_within = |left: &mut Vec<(usize, &Score)>, quarters: usize| {
        let most = left.iter().map(|(_, it)| it.bytes).max().unwrap_or(0);
        left.retain(|(_, it)| 4 * it.bytes >= quarters * most);
    };
    keep_within(&mut left, 2);
    if left.iter().all(|(_, it)| it.mbps().is_some()) {
        let most = left.iter().map(|(_, it)| it.mbps()).max()?;
        left.retain(|(_, it)| it.mbps() == most);
    }
    keep_within(&mut left, 3);
    let mtu = |it: &Score| it.ends[0].mtu.min(it.ends[1].mtu);
    left.iter().min_by_key(|(_, it)| (it.way.outlook, Reverse(mtu(it)))).map(|&(at, _)| at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn way(host: u8, index: u32, outlook: Outlook) -> Way {
        Way { index, ..Way::unbound(([10, 0, index as u8, host], 1).into(), outlook) }
    }

    #[test]
    fn a_clear_race_decides_and_else_what_the_devices_state() {
        let score = |bytes, mbps: [Option<u32>; 2], mtu, outlook| Score {
            way: way(1, 1, outlook),
            bytes,
            ends: mbps.map(|mbps| End { index: 1, mbps, mtu }),
        };
        let direct = |bytes, mbps| score(bytes, [mbps; 2], 1500, Outlook::Direct);
        for (worse, better) in [
            (direct(10, Some(100_000)), direct(100, Some(1000))),
            (direct(100, Some(25_000)), direct(70, Some(100_000))),
            (direct(60, Some(10_000)), direct(100, Some(10_000))),
            (direct(60, Some(10_000)), direct(100, None)),
            (
                score(100, [Some(100_000), Some(10_000)], 1500, Outlook::Direct),
                direct(100, Some(25_000)),
            ),
            (score(100, [None; 2], 9000, Outlook::Routed), direct(90, None)),
            (direct(100, None), score(90, [None; 2], 9000, Outlook::Direct)),
        ] {
            assert_eq!(
                [best(&[worse, better]), best(&[better, worse])],
                [Some(1), Some(0)],
                "{better:?}"
            );
        }
    }

    #[test]
    fn a_network_that_is_dead_for_one_host_is_tried_for_the_next() {
        let contest = |host| Contest {
            ways: [1, 2].map(|index| way(host, index, Outlook::Direct)).into(),
            networks: [1, 2].map(|index| (index, [10, 0, index as u8, 0].into(), 0)).into(),
            stage: Stage::Unanswered,
            lease: None,
        };
        let (results, now) = (Results::default(), Duration::ZERO);
        let best = |host, now| Some(contest(host).ranking(&results, now)?[0].index);
        let record = |host, index, is_complete| {
            contest(host).remember(
                &results,
                now,
                &[way(host, index, Outlook::Direct)],
                is_complete,
            );
        };
        record(1, 1, false);
        assert_eq!([best(1, now), best(2, now)], [Some(1), None]);
        record(2, 2, true);
        record(3, 1, false);
        assert_eq!([best(4, now), best(4, REMEMBERED_FOR)], [Some(2), None]);
    }
}
