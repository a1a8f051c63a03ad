//! Which trials a job gets. A host has at most two partners for each lane, whatever the job's size.

use std::collections::{BTreeMap, VecDeque};

use ucr::Lane;

use super::inventory::{Roster, Usable};
use super::messages::{Limits, Setup};

/// The lanes that can join two processes, best first.
pub const LANES: [Lane; 5] = [Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp];
pub const NETWORK_LANES: [Lane; 3] = [Lane::Rc, Lane::Ud, Lane::Tcp];

/// One end of a trial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct End {
    pub host: usize,
    pub rank: usize,
    /// `None` within memory, and where the library chooses.
    pub device: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    /// `None` for what a program gets by default.
    pub lane: Option<Lane>,
    /// The first leads.
    pub ends: [End; 2],
}

impl Trial {
    pub fn hosts(&self) -> [usize; 2] {
        self.ends.each_ref().map(|end| end.host)
    }

    pub fn ranks(&self) -> [usize; 2] {
        self.ends.each_ref().map(|end| end.rank)
    }

    pub fn is_local(&self) -> bool {
        self.ends[0].host == self.ends[1].host
    }

    pub fn setup(&self, side: usize, roster: &Roster, limits: Limits) -> Setup {
        let End { rank, device, .. } = &self.ends[side];
        let mut settings = match self.lane {
            None => vec![],
            // These settings leave the library no choice but cma for a large message.
            Some(Lane::Cma) => vec![("TLS", "sm"), ("ADAPTIVE", "n"), ("RNDV_THRESH", "auto")],
            Some(lane) => vec![("TLS", lane.name())],
        };
        let mut devices = Vec::from_iter(device.clone());
        if matches!(self.lane, Some(Lane::Rc | Lane::Ud)) {
            devices.extend_from_slice(&roster.inventories[rank].interfaces);
        }
        let devices = devices.join(",");
        settings.extend(device.is_some().then_some(("NET_DEVICES", &*devices)));
        Setup {
            settings: settings
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            rank: *rank,
            partner: self.ends[1 - side].rank,
            leads: side == 0,
            // Within a host a `Buf` goes through the shared heap, which is not cma.
            with_buf: self.lane != Some(Lane::Cma),
            limits,
        }
    }
}

/// The trials, in one queue for each pair of hosts. Early queues have no host in common.
pub fn plan(roster: &Roster) -> Vec<VecDeque<Trial>> {
    let mut trials = Vec::new();
    let all = Vec::from_iter(0..roster.hosts.len());
    let whole = |host, rank| End { host, rank, device: None };
    for (host, ranks) in roster.hosts.iter().enumerate() {
        let &[first, .., last] = &ranks[..] else { continue };
        let both_have =
            |lane| [first, last].iter().all(|it| roster.inventories[it].usable(lane).count() > 0);
        let memory = [Lane::Mm, Lane::Cma].into_iter().take_while(|&lane| both_have(lane));
        let ends = [whole(host, first), whole(host, last)];
        let lanes = [None].into_iter().chain(memory.map(Some));
        trials.extend(lanes.map(|lane| Trial { lane, ends: ends.clone() }));
    }
    for hosts in ring(&all) {
        let last_rank = |host: usize| roster.hosts[host][roster.hosts[host].len() - 1];
        trials.push(Trial { lane: None, ends: hosts.map(|host| whole(host, last_rank(host))) });
    }
    for lane in NETWORK_LANES {
        let offers = Vec::from_iter(all.iter().map(|&host| offer(roster, host, lane)));
        let having = Vec::from_iter(all.iter().copied().filter(|&host| !offers[host].is_empty()));
        for [one, other] in ring(&having) {
            let [own, theirs] = [(one, other), (other, one)].map(|(host, partner)| {
                let reaching = offers[host].iter().filter(|it| !is_private(it.1, &offers[partner]));
                Vec::from_iter(reaching.map(|(end, _)| end.clone()))
            });
            trials.extend(pairs(lane, &own, &theirs));
        }
        if let [host] = having[..] {
            trials.extend(within(roster, host, lane));
        }
    }
    queues(trials)
}

/// Pairs each host with the next. The pairs that start at even places come first.
fn ring(hosts: &[usize]) -> Vec<[usize; 2]> {
    let count = if hosts.len() > 2 { hosts.len() } else { hosts.len() / 2 };
    let places = (0..count).step_by(2).chain((1..count).step_by(2));
    places.map(|place| [hosts[place], hosts[(place + 1) % hosts.len()]]).collect()
}

/// A host's devices, each with the last rank that may use it, since rank 0 has other work.
pub fn offer(roster: &Roster, host: usize, lane: Lane) -> Vec<(End, &Usable)> {
    let mut by_name = BTreeMap::new();
    for &rank in &roster.hosts[host] {
        for device in roster.inventories[&rank].usable(lane) {
            let end = End { host, rank, device: Some(device.name.clone()) };
            by_name.insert(&device.name, (end, device));
        }
    }
    by_name.into_values().collect()
}

/// Whether the other host has all the addresses of an interface itself, as with loopback or
/// Docker's bridge, so that it cannot reach them.
fn is_private(device: &Usable, others: &[(End, &Usable)]) -> bool {
    let is_theirs = |address| others.iter().any(|(_, other)| other.addresses.contains(address));
    let unreachable = device.addresses.iter().all(|it| it.is_loopback() || is_theirs(it));
    unreachable && !device.addresses.is_empty()
}

fn pairs(lane: Lane, own: &[End], theirs: &[End]) -> Vec<Trial> {
    let trial =
        |one: &End, other: &End| Trial { lane: Some(lane), ends: [one.clone(), other.clone()] };
    own.iter().flat_map(|one| theirs.iter().map(move |other| trial(one, other))).collect()
}

/// The trials of a network lane that no other host has.
fn within(roster: &Roster, host: usize, lane: Lane) -> Vec<Trial> {
    let &[first, .., last] = &roster.hosts[host][..] else { return Vec::new() };
    let [own, theirs] = [first, last].map(|rank| {
        let end = |device: &Usable| End { host, rank, device: Some(device.name.clone()) };
        Vec::from_iter(roster.inventories[&rank].usable(lane).map(end))
    });
    let mut trials = pairs(lane, &own, &theirs);
    // The kernel takes all of these through loopback, so pairs of interfaces would show nothing more.
    trials.retain(|Trial { ends, .. }| lane != Lane::Tcp || ends[0].device == ends[1].device);
    trials
}

fn queues(trials: Vec<Trial>) -> Vec<VecDeque<Trial>> {
    let (mut queues, mut places) = (Vec::<VecDeque<_>>::new(), BTreeMap::new());
    for trial in trials {
        let place = *places.entry(trial.hosts()).or_insert(queues.len());
        queues.resize_with(places.len(), VecDeque::new);
        queues[place].push_back(trial);
    }
    queues
}

#[cfg(test)]
pub mod tests {
    use super::super::inventory::Inventory;
    use super::*;

    /// Hosts of two ranks, with two rails, a network, Docker's bridge and loopback.
    pub fn cluster(hosts: usize) -> Roster {
        let inventory = |host: usize| {
            let device = |lane: &str, name: &str, address: &str| Usable {
                lane: lane.into(),
                name: name.into(),
                addresses: address.parse().into_iter().collect(),
            };
            let usable = vec![
                device("mm", "memory", ""),
                device("cma", "memory", ""),
                device("rc", "a:1", ""),
                device("rc", "b:1", ""),
                device("tcp", "eth0", &format!("2001:db8::{host}")),
                device("tcp", "docker0", "172.17.0.1"),
                device("tcp", "lo", "127.0.0.1"),
            ];
            Inventory { host_name: format!("node{host}"), usable, ..Inventory::default() }
        };
        let inventories = (0..2 * hosts).map(|rank| (rank, inventory(rank / 2))).collect();
        let mut roster = Roster { inventories, ..Roster::default() };
        roster.find_hosts(&Vec::from_iter((0..2 * hosts).map(|rank| rank / 2)));
        roster
    }

    #[test]
    fn each_host_has_the_same_trials_however_large_the_job() {
        for hosts in [3, 4, 501] {
            let mut counts = vec![0; hosts];
            for trial in plan(&cluster(hosts)).iter().flatten() {
                let devices = trial.ends.each_ref().map(|end| end.device.as_deref());
                assert!(trial.lane != Some(Lane::Tcp) || devices == [Some("eth0"); 2], "{trial:?}");
                trial.hosts().iter().skip(trial.is_local().into()).for_each(|&it| counts[it] += 1);
            }
            // Three within the host, and with each of two partners the default, four of rc and tcp.
            assert_eq!(counts, vec![3 + 2 * 6; hosts]);
        }
    }

    #[test]
    fn a_host_without_a_lane_leaves_its_neighbours_their_partners() {
        let mut roster = cluster(4);
        for rank in [2, 3, 6, 7] {
            roster.inventories.get_mut(&rank).unwrap().usable.retain(|it| it.lane != "rc");
        }
        let on_rc = plan(&roster).into_iter().flatten().filter(|it| it.lane == Some(Lane::Rc));
        assert_eq!(Vec::from_iter(on_rc.map(|trial| trial.hosts())), [[0, 2]; 4]);
    }
}
