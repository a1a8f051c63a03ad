//! Finding from the cards that ranks have too little CPU, and which one rank says so.

use std::collections::HashMap;

use super::{Card, Machine, node_map};
use crate::log::log;
use crate::probe::placement::{Cpus, Placement, tightest_quota};
use crate::probe::warning::{self, QUOTA, REMOTE_DEVICE, TOO_FEW_CPUS};

/// Ranks of one host that together have less than one CPU each.
#[derive(Debug, PartialEq, Eq)]
struct Crowd {
    first_rank: usize,
    ranks: usize,
    /// In thousandths.
    cpus: usize,
}

/// The ranks of one host.
type Host = [(usize, Placement)];

/// The first rank and the count of the ranks that have each key.
fn tally<K: Eq + std::hash::Hash>(
    keyed: impl Iterator<Item = (usize, K)>,
) -> HashMap<K, (usize, usize)> {
    let mut counts = HashMap::new();
    keyed.for_each(|(rank, key)| counts.entry(key).or_insert((rank, 0)).1 += 1);
    counts
}

fn worst(crowds: impl Iterator<Item = Crowd>) -> Option<Crowd> {
    let short = crowds.filter(|crowd| crowd.ranks * 1000 > crowd.cpus);
    short.min_by_key(|crowd| (crowd.first_rank, usize::MAX - crowd.ranks, crowd.cpus))
}

/// Ranks that outnumber their CPUs. A card has only a summary of those, so a shortage among odd
/// sets that overlap can be missed, but none is made up.
fn short_of_cpus(host: &Host) -> Option<Crowd> {
    let known = host.iter().map(|(rank, it)| (*rank, it.cpus)).filter(|(_, it)| it.count() > 0);
    let sets = tally(known);
    let crowd = |cpus: usize, has: &dyn Fn(Cpus) -> bool| {
        let members = || sets.iter().filter(|(set, _)| has(**set)).map(|(_, members)| members);
        let first_rank = members().map(|it| it.0).min()?;
        Some(Crowd { first_rank, ranks: members().map(|it| it.1).sum(), cpus: cpus * 1000 })
    };
    let first = sets.keys().map(|set| *set.span().start()).min()?;
    let last = sets.keys().map(|set| *set.span().end()).max()?;
    let at_most = (first..=last).len().min(sets.keys().map(|set| set.count()).sum());
    let within_each = sets.keys().filter_map(|set| crowd(set.count(), &|other| set.covers(other)));
    worst(within_each.chain(crowd(at_most, &|_| true)))
}

/// Ranks that would use up their common quota by spinning, which their CPUs would let them.
fn short_of_quota(host: &Host) -> Option<Crowd> {
    let limited = || host.iter().filter(|(_, it)| it.quota != 0);
    let groups = tally(limited().map(|(rank, it)| (*rank, (it.quota_group, it.quota))));
    worst(groups.into_iter().filter_map(|((group, quota), (first_rank, ranks))| {
        let sets = tally(limited().filter(|it| it.1.quota_group == group).map(|it| (0, it.1.cpus)));
        let (allowed, cpus): (usize, _) =
            (sets.keys().map(|it| it.count()).sum(), quota.get() as usize);
        (allowed == 0 || allowed * 1000 > cpus).then_some(Crowd { first_rank, ranks, cpus })
    }))
}

/// Warns of ranks that have too little CPU, and leaves each later warning to one rank of the job.
///
/// Returns how many ranks on this rank's host take turns on one CPU. All ranks there get the same answer.
pub fn check_crowding(cards: &[Card<'_>], own_rank: usize) -> usize {
    let machines: Vec<Machine> = cards.iter().map(|card| card.machine).collect();
    let (nodes, mut hosts) = (node_map(&machines), Vec::<Vec<_>>::new());
    for (rank, (&node, machine)) in nodes.iter().zip(&machines).enumerate() {
        hosts.resize_with(hosts.len().max(node + 1), Vec::new);
        // Ranks that cannot tell their host are not known to share one.
        hosts[node].extend(machine.is_known().then_some((rank, machine.placement)));
    }
    // The first rank of the first crowd speaks. Only one that might be it searches the whole job.
    let own_host = hosts.iter().find(|host| host.iter().any(|(rank, _)| *rank == own_rank));
    let led = |find: fn(&Host) -> Option<Crowd>| {
        let own = find(own_host?).filter(|crowd| crowd.first_rank == own_rank)?;
        hosts.iter().find_map(|host| find(host)).filter(|first| *first == own)
    };
    if let Some(Crowd { ranks, cpus, .. }) = led(short_of_cpus).filter(|_| TOO_FEW_CPUS.take()) {
        let cpus = if cpus == 1000 { "1 CPU".into() } else { format!("{} CPUs", cpus / 1000) };
        log!(
            warn,
            "{ranks} ranks on the host of rank {own_rank} are confined to {cpus}, so they take turns, \
             and messages wait for the scheduler. Start fewer ranks on each host, or give each its own \
             CPU: check the launcher's binding, taskset and the container's cpuset."
        );
    }
    if let Some(Crowd { ranks, .. }) = led(short_of_quota).filter(|_| QUOTA.take()) {
        let whose =
            if ranks == 1 { "its rank uses".into() } else { format!("its {ranks} ranks use") };
        tightest_quota()
            .inspect(|it| warning::warn_of_quota(it, &format!("which {whose} up by spinning")));
    }
    let placements = || machines.iter().map(|machine| machine.placement);
    if placements().position(|it| it.quota != 0).is_some_and(|first| first != own_rank)
        || hosts.iter().any(|host| short_of_quota(host).is_some())
    {
        QUOTA.take();
    }
    let remotest = placements().enumerate().rev().max_by_key(|(_, it)| it.remoteness);
    // Which of its host's ranks use a remote device shows only later, and the first to do so speaks.
    if remotest.is_some_and(|(rank, it)| it.remoteness > 0 && nodes[rank] != nodes[own_rank]) {
        REMOTE_DEVICE.take();
    }
    short_of_cpus(&hosts[nodes[own_rank]])
        .map_or(1, |it| (it.ranks * 1000).div_ceil(it.cpus.max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(ranks: &[(&[u16], u32, u32)]) -> Vec<(usize, Placement)> {
        let place = |&(cpus, group, quota): &(&[u16], u32, u32)| Placement {
            cpus: Cpus::of(cpus),
            quota_group: group.into(),
            quota: quota.into(),
            remoteness: 0,
        };
        ranks.iter().map(place).enumerate().collect()
    }

    #[test]
    fn ranks_are_short_of_cpus_only_if_some_of_them_outnumber_theirs() {
        let find = |sets: &[&[u16]]| {
            let ranks = Vec::from_iter(sets.iter().map(|set| (*set, 0, 0)));
            short_of_cpus(&host(&ranks)).map(|it| (it.first_rank, it.ranks, it.cpus / 1000))
        };
        assert_eq!(find(&[&[0], &[1], &[64]]), None);
        assert_eq!(find(&[&[0, 64], &[0, 64], &[1], &[2], &[]]), None);
        assert_eq!(find(&[&[0, 1, 9], &[0, 1, 9], &[0, 5, 9], &[0, 5, 9]]), None);
        assert_eq!(find(&[&[9, 10], &[3], &[3]]), Some((1, 2, 1)));
        assert_eq!(find(&[&[9], &[3], &[3]]), Some((0, 3, 2)));
        assert_eq!(find(&[&[0], &[1], &[0, 1], &[7]]), Some((0, 3, 2)));
        assert_eq!(find(&[&[0, 64], &[0, 64], &[0, 64]]), Some((0, 3, 2)));
        assert_eq!(find(&[&[0], &[8], &[0], &[8]]), Some((0, 4, 2)));
    }

    #[test]
    fn a_quota_is_short_only_if_the_ranks_that_share_it_could_use_it_up() {
        let find = |ranks| short_of_quota(&host(ranks)).map(|it| (it.first_rank, it.ranks));
        assert_eq!(find(&[(&[0], 1, 1000), (&[1], 2, 1000), (&[2], 0, 0)]), None);
        assert_eq!(find(&[(&[0], 1, 1000), (&[0], 1, 1000)]), None);
        assert_eq!(find(&[(&[2], 0, 0), (&[0], 1, 1500), (&[1], 1, 1500)]), Some((1, 2)));
    }
}
