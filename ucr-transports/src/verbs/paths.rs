//! In which order to try the pairs of two sides' ports. A pure function of their offers.

use std::cmp::Reverse;

use super::Transport;
use super::address::{Addresses, Gid, GidKind, PortName, flid};

/// The largest MTU of any port.
pub const LARGEST_MTU: u32 = 4096;
/// The fewest and the most paths that are tried for each transport, where there are that many.
const PATHS_TRIED: (usize, usize) = (6, 16);
/// The most ports and GIDs of one side that are looked at, which bounds what a peer's offer can cost.
const MOST_PORTS: usize = 32;
const MOST_GIDS: usize = 10;

/// What one side tells the other about a usable port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortOffer {
    pub name: PortName,
    /// Indexed by [`Transport`].
    pub transports: [bool; 2],
    pub megabits: u32,
    /// The cables that the port has, which is more than one for a bond.
    pub cables: u8,
    /// From the worker's NUMA node to the port's, as the firmware rates it. The same node has 10.
    pub distance: u8,
    /// Its place among equal ports. The workers of a host each put another one first.
    pub place: u8,
    pub addresses: Addresses,
}

/// One side of a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub port: PortName,
    pub gid: u128,
    pub cables: u8,
}

/// One way to reach a peer, worth a trial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub transport: Transport,
    pub local: Stop,
    pub remote: Stop,
    pub kind: GidKind,
    pub partition: u16,
    pub megabits: u32,
    /// No larger MTU is used, whatever the ports can do.
    pub mtu: u32,
}

impl Path {
    /// The same path, as the peer sees it.
    pub fn reversed(self) -> Self {
        Self { local: self.remote, remote: self.local, ..self }
    }

    /// Whether it is worth leaving a working path for this one.
    pub fn beats(&self, other: &Self) -> bool {
        (Reverse(self.transport), self.megabits) > (Reverse(other.transport), other.megabits)
    }
}

/// A GID of the port with this index among its side's.
#[derive(Clone, Copy)]
struct End<'a> {
    index: usize,
    port: &'a PortOffer,
    gid: Gid,
}

impl End<'_> {
    fn all(ports: &[PortOffer], transport: Transport) -> Vec<End<'_>> {
        let ports = ports.iter().filter(|port| port.transports[transport as usize]);
        let ends = ports.take(MOST_PORTS).enumerate().flat_map(|(index, port)| {
            port.addresses.gids.iter().take(MOST_GIDS).map(move |&gid| End { index, port, gid })
        });
        ends.collect()
    }

    /// How alike it is to the most alike of the other side's GIDs.
    fn best_likeness(self, others: &[End]) -> Option<u32> {
        let same_kind = others.iter().filter(|other| other.gid.kind == self.gid.kind);
        same_kind.map(|other| self.gid.likeness(other.gid)).max()
    }

    fn stop(self) -> Stop {
        Stop { port: self.port.name.clone(), gid: self.gid.value, cables: self.port.cables }
    }
}

/// How likely two ends are to be on one rail, which may be the only way between them. Less is likelier.
fn doubt(ours: End, theirs: End, are_most_alike: bool) -> u8 {
    let (one, other, are_namesakes) = (ours.gid, theirs.gid, ours.port.name == theirs.port.name);
    match (one.kind, one.is_neighbour(other)) {
        // Separate InfiniBand fabrics often have the same prefix, but like hosts are cabled alike.
        (GidKind::InfiniBand, true) => u8::from(!are_namesakes),
        (_, true) => 0,
        (GidKind::InfiniBand, false) if flid(one.value).and(flid(other.value)).is_none() => 4,
        (kind, false) if kind.is_routable_ip() => 3 - u8::from(are_most_alike),
        (_, false) => 3 - u8::from(are_namesakes),
    }
}

/// The paths between two sides, in the order of their trials: all of rc before ud, and every local
/// port before any twice. Within that, the faster pair comes first, then the better kind of GID, the
/// pair on one rail, and the nearer.
pub fn rank(local: &[PortOffer], remote: &[PortOffer]) -> Vec<Path> {
    Transport::ALL.into_iter().flat_map(|transport| rank_for(transport, local, remote)).collect()
}

fn rank_for(transport: Transport, local: &[PortOffer], remote: &[PortOffer]) -> Vec<Path> {
    let sides = [local, remote].map(|ports| End::all(ports, transport));
    let their_best: Vec<_> = sides[1].iter().map(|end| end.best_likeness(&sides[0])).collect();
    let mut pairs = Vec::new();
    for &ours in &sides[0] {
        let our_best = ours.best_likeness(&sides[1]);
        for (&theirs, &their_best) in sides[1].iter().zip(&their_best) {
            let likeness = Some(ours.gid.likeness(theirs.gid));
            let partition = || ours.port.addresses.common_partition(&theirs.port.addresses);
            if let Some(partition) = (ours.gid.kind == theirs.gid.kind).then(partition).flatten() {
                let doubt = doubt(ours, theirs, likeness == our_best && likeness == their_best);
                pairs.push((ours, theirs, doubt, partition));
            }
        }
    }
    let count = (2 * local.len().max(remote.len())).clamp(PATHS_TRIED.0, PATHS_TRIED.1);
    let mut uses = [[0_u8; MOST_PORTS]; 2];
    let next = || {
        let cost = |&(ours, theirs, doubt, _): &(End, End, u8, u16)| {
            let sum =
                |of: fn(&PortOffer) -> u8| u16::from(of(ours.port)) + u16::from(of(theirs.port));
            let quality =
                (Reverse(ours.port.megabits.min(theirs.port.megabits)), ours.gid.kind, doubt);
            let choice = (uses[1][theirs.index], sum(|it| it.distance), sum(|it| it.place));
            // Where a rail ties the two ports together, only one side can have its first place.
            (uses[0][ours.index], quality, choice, ours.port.place)
        };
        let (best, _) = pairs.iter().enumerate().min_by_key(|(_, pair)| cost(pair))?;
        let (ours, theirs, _, partition) = pairs.remove(best);
        uses[0][ours.index] += 1;
        uses[1][theirs.index] += 1;
        let (local, remote, kind) = (ours.stop(), theirs.stop(), ours.gid.kind);
        let megabits = ours.port.megabits.min(theirs.port.megabits);
        Some(Path { transport, local, remote, kind, partition, megabits, mtu: LARGEST_MTU })
    };
    std::iter::from_fn(next).take(count).collect()
}
