//! Which GID, which partition and which pair of ports. Pure functions of what the ports report.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use super::Transport;
use super::abi::{ibv_ah_attr, ibv_global_route};

/// The membership bit of a P_Key.
const FULL_MEMBER: u16 = 0x8000;
/// Pairs of ports tried for each transport. A pair that leads nowhere costs up to three seconds.
const PAIRS_TRIED: usize = 4;

/// A port, as in `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    pub device: String,
    pub number: u8,
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// Kinds of address, best first. Both ends of a path need the same. Part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GidKind {
    InfiniBand,
    RoceV2Ipv4,
    RoceV2Ipv6,
    RoceV2LinkLocal,
    RoceV1,
    /// A fabric with its own addressing, such as EFA.
    Other,
}

impl GidKind {
    pub const ALL: [Self; 6] = [
        Self::InfiniBand,
        Self::RoceV2Ipv4,
        Self::RoceV2Ipv6,
        Self::RoceV2LinkLocal,
        Self::RoceV1,
        Self::Other,
    ];

    /// The kind of a GID on Ethernet.
    pub fn of_roce(gid: u128, version_2: bool) -> Self {
        let address = Ipv6Addr::from_bits(gid);
        match address.to_ipv4_mapped() {
            _ if !version_2 => Self::RoceV1,
            Some(_) => Self::RoceV2Ipv4,
            None if address.is_unicast_link_local() => Self::RoceV2LinkLocal,
            None => Self::RoceV2Ipv6,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV2Ipv4 | Self::RoceV2Ipv6 | Self::RoceV2LinkLocal => "RoCE v2",
            Self::RoceV1 => "RoCE v1",
            Self::Other => "vendor-specific",
        }
    }
}

/// An entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub kind: GidKind,
    pub index: u8,
    pub value: u128,
}

/// The first entry of each kind, best kind first. A self-assigned IPv4 address comes last.
pub fn best_gids(mut table: Vec<Gid>) -> Vec<Gid> {
    let self_assigned = |gid: &Gid| {
        Ipv6Addr::from_bits(gid.value).to_ipv4_mapped().is_some_and(|ip| ip.is_link_local())
    };
    table.sort_by_key(|gid| (gid.kind, self_assigned(gid), gid.index));
    table.dedup_by_key(|gid| gid.kind);
    table
}

/// An entry of a P_Key table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pkey {
    pub index: u16,
    pub value: u16,
}

impl Pkey {
    pub fn partition(self) -> u16 {
        self.value & !FULL_MEMBER
    }
}

/// One entry for each partition in `table`, or only for `wanted`; a full membership if there is one.
pub fn usable_pkeys(table: impl Iterator<Item = u16>, wanted: Option<u16>) -> Vec<Pkey> {
    let mut pkeys: Vec<Pkey> =
        (0..).zip(table).map(|(index, value)| Pkey { index, value }).collect();
    pkeys.retain(|pkey| pkey.partition() != 0);
    pkeys.retain(|pkey| wanted.is_none_or(|wanted| wanted & !FULL_MEMBER == pkey.partition()));
    pkeys.sort_by_key(|pkey| (pkey.partition(), Reverse(pkey.value)));
    pkeys.dedup_by_key(|pkey| pkey.partition());
    pkeys.sort_by_key(|pkey| pkey.index);
    pkeys
}

/// How a port is addressed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub lid: u16,
    pub gids: Vec<Gid>,
    pub pkeys: Vec<Pkey>,
}

/// What one side tells the other about a usable port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortOffer {
    pub name: PortName,
    /// Indexed by [`Transport`].
    pub transports: [bool; 2],
    pub megabits: u32,
    /// Whether the port is on the NUMA node where the worker runs.
    pub near: bool,
    pub addresses: Addresses,
}

/// One way to reach a peer, worth a trial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub transport: Transport,
    pub local: PortName,
    pub remote: PortName,
    pub kind: GidKind,
    pub partition: u16,
}

/// The paths between two sides, best first: rc before ud, then the faster, the nearer, and the
/// pair whose addresses look most alike.
pub fn rank(local: &[PortOffer], remote: &[PortOffer]) -> Vec<Path> {
    let mut paths = Vec::new();
    for transport in Transport::ALL {
        let offers = |port: &&PortOffer| port.transports[transport as usize];
        let mut pairs = Vec::new();
        for ours in local.iter().filter(offers) {
            for theirs in remote.iter().filter(offers) {
                let Some((kind, likeness, partition)) = common(&ours.addresses, &theirs.addresses)
                else {
                    continue;
                };
                let near = u8::from(ours.near) + u8::from(theirs.near);
                let merit = (ours.megabits.min(theirs.megabits), near, Reverse(kind), likeness);
                let (local, remote) = (ours.name.clone(), theirs.name.clone());
                pairs.push((merit, Path { transport, local, remote, kind, partition }));
            }
        }
        pairs.sort_by_key(|(merit, _)| Reverse(*merit));
        paths.extend(pairs.into_iter().take(PAIRS_TRIED).map(|(_, path)| path));
    }
    paths
}

/// The best kind of GID that both have, the leading bits that those GIDs share, and a partition.
fn common(ours: &Addresses, theirs: &Addresses) -> Option<(GidKind, u32, u16)> {
    let (kind, likeness) = ours.gids.iter().find_map(|gid| {
        let other = theirs.gids.iter().find(|other| other.kind == gid.kind)?;
        let likeness = (gid.value ^ other.value).leading_zeros();
        // Below its subnet prefix, an InfiniBand GID is a serial number and says nothing of place.
        Some((gid.kind, if gid.kind == GidKind::InfiniBand { likeness.min(64) } else { likeness }))
    })?;
    // Two limited members of a partition cannot talk to each other.
    let shared = ours.pkeys.iter().find(|pkey| {
        let admits = |other: &Pkey| (pkey.value | other.value) & FULL_MEMBER != 0;
        theirs.pkeys.iter().any(|other| other.partition() == pkey.partition() && admits(other))
    })?;
    Some((kind, likeness, shared.partition()))
}

/// The way from the port with `source` to the one with `gid` and `lid`. Inside an InfiniBand subnet
/// the LID is enough, unless a port demands a global header.
pub fn route(port_num: u8, source: Gid, gid: u128, lid: u16, needs_header: bool) -> ibv_ah_attr {
    let same_subnet = source.kind == GidKind::InfiniBand && source.value >> 64 == gid >> 64;
    let dgid = [(gid >> 64) as u64, gid as u64].map(u64::to_be);
    let grh =
        ibv_global_route { dgid, sgid_index: source.index, hop_limit: 64, ..Default::default() };
    let is_global = u8::from(needs_header || !same_subnet);
    ibv_ah_attr { grh, dlid: lid, is_global, port_num, ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roce(index: u8, address: &str, version_2: bool) -> Gid {
        let value = address.parse::<Ipv6Addr>().unwrap().to_bits();
        Gid { kind: GidKind::of_roce(value, version_2), index, value }
    }

    fn port(device: &str, gids: &[Gid], pkeys: &[u16]) -> PortOffer {
        let (gids, pkeys) = (best_gids(gids.to_vec()), usable_pkeys(pkeys.iter().copied(), None));
        let name = PortName { device: device.into(), number: 1 };
        let addresses = Addresses { lid: 0, gids, pkeys };
        PortOffer { name, transports: [true; 2], megabits: 100_000, near: true, addresses }
    }

    fn infiniband(device: &str, pkeys: &[u16]) -> PortOffer {
        port(
            device,
            &[Gid { kind: GidKind::InfiniBand, index: 0, value: 0xfe80 << 112 | 7 }],
            pkeys,
        )
    }

    #[test]
    fn a_routable_v2_gid_wins_wherever_it_is_in_the_table() {
        let table = [
            roce(0, "fe80::1", false),
            roce(1, "fe80::1", true),
            roce(3, "::ffff:169.254.0.1", true),
            roce(6, "::ffff:192.0.2.1", false),
            roce(9, "::ffff:192.0.2.1", true),
        ];
        let ours = [port("a", &table, &[0xffff])];
        assert_eq!(ours[0].addresses.gids[0].index, 9);
        let kind_with = |gid| rank(&ours, &[port("b", &[gid], &[0xffff])])[0].kind;
        assert_eq!(kind_with(roce(2, "::ffff:192.0.2.2", true)), GidKind::RoceV2Ipv4);
        assert_eq!(kind_with(roce(0, "fe80::2", true)), GidKind::RoceV2LinkLocal);
        assert_eq!(kind_with(roce(0, "fe80::2", false)), GidKind::RoceV1);
        assert_eq!(rank(&ours, &[infiniband("b", &[0xffff])]), []);
    }

    #[test]
    fn partitions_match_by_value_and_need_one_full_member() {
        let partition = |ours, theirs| {
            rank(&[infiniband("a", ours)], &[infiniband("b", theirs)]).first().map(|p| p.partition)
        };
        assert_eq!(partition(&[0x7fff, 0, 0x0012], &[0x8012, 0x7fff]), Some(0x12));
        assert_eq!(partition(&[0x7fff, 0x0012], &[0x0012, 0x7fff]), None);
        assert_eq!(partition(&[0x8011, 0x8000], &[0x8012, 0x8000]), None);
        let chosen = usable_pkeys([0xffff, 0x0012, 0x8012].into_iter(), Some(0x12));
        assert_eq!(chosen, [Pkey { index: 2, value: 0x8012 }]);
    }

    #[test]
    fn rc_precedes_ud_and_speed_precedes_nearness() {
        let plain = |device| infiniband(device, &[0xffff]);
        let ours = [
            PortOffer { megabits: 25_000, ..plain("slow") },
            PortOffer { near: false, ..plain("far") },
            PortOffer { transports: [false, true], ..plain("datagrams") },
            plain("best"),
        ];
        let paths = rank(&ours, &[plain("peer")]);
        let order: Vec<_> = paths.iter().map(|path| path.local.device.as_str()).collect();
        assert_eq!(order, ["best", "far", "slow", "datagrams", "best", "far", "slow"]);
        assert_eq!(paths.iter().position(|path| path.transport == Transport::Ud), Some(3));
    }

    #[test]
    fn ports_in_one_ip_subnet_are_paired_first() {
        let on = |device, address| port(device, &[roce(1, address, true)], &[0xffff]);
        let ours = [on("a", "::ffff:198.51.100.1"), on("b", "::ffff:192.0.2.1")];
        assert_eq!(rank(&ours, &[on("peer", "::ffff:192.0.2.9")])[0].local.device, "b");
    }

    #[test]
    fn only_infiniband_inside_a_subnet_goes_without_a_global_header() {
        let source = infiniband("a", &[]).addresses.gids[0];
        let local = route(1, source, source.value + 1, 42, false);
        assert_eq!((local.is_global, local.dlid), (0, 42));
        assert_eq!(route(1, source, source.value + 1, 42, true).is_global, 1);
        assert_eq!(route(1, source, source.value + (1 << 64), 42, false).is_global, 1);
        let source = roce(3, "::ffff:192.0.2.1", true);
        let routed = route(1, source, source.value + 1, 0, false);
        assert_eq!((routed.is_global, routed.grh.sgid_index), (1, 3));
    }
}
