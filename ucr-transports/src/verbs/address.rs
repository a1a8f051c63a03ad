//! A port's GIDs and partitions, and the way to another port. Pure functions of what ports report.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use super::abi::{ibv_ah_attr, ibv_global_route};

/// The membership bit of a P_Key.
const FULL_MEMBER: u16 = 0x8000;
/// The most IP addresses of one family that a port offers.
const MOST_OF_A_FAMILY: usize = 4;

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

    pub fn is_roce_v2(self) -> bool {
        matches!(self, Self::RoceV2Ipv4 | Self::RoceV2Ipv6 | Self::RoceV2LinkLocal)
    }

    /// Whether it is an address that an administrator has given to the port's interface.
    pub fn is_routable_ip(self) -> bool {
        matches!(self, Self::RoceV2Ipv4 | Self::RoceV2Ipv6)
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
    /// The bits of `value` that name its IP subnet, or 0 if it is no address of this network namespace.
    pub prefix: u8,
}

impl Gid {
    /// The leading bits that it shares with another.
    pub fn likeness(self, other: Self) -> u32 {
        (self.value ^ other.value).leading_zeros()
    }

    /// Whether both lie in one subnet, as far as that can be told.
    pub fn is_neighbour(self, other: Self) -> bool {
        match (self.kind, flid(self.value).and(flid(other.value))) {
            (GidKind::InfiniBand, Some(_)) => {
                (self.value >> 64) as u16 == (other.value >> 64) as u16
            }
            (GidKind::InfiniBand, None) => self.likeness(other) >= 64,
            (kind, _) => {
                let prefix = self.prefix.max(other.prefix);
                kind.is_routable_ip() && prefix > 0 && self.likeness(other) >= prefix.into()
            }
        }
    }

    fn is_self_assigned(self) -> bool {
        Ipv6Addr::from_bits(self.value).to_ipv4_mapped().is_some_and(|ip| ip.is_link_local())
    }
}

/// The LID by which InfiniBand routers reach a port from other subnets. A site-local GID has it
/// between its first 32 bits and the 16 that name the subnet.
pub fn flid(gid: u128) -> Option<u16> {
    Some((gid >> 80) as u16).filter(|&flid| flid != 0 && gid >> 96 == 0xfec0_0000)
}

/// The entries of `table` that are worth offering, best first. An entry that fails the test of
/// whether it `works` is left out, unless all do.
pub fn best_gids(mut table: Vec<Gid>, mut works: impl FnMut(Gid) -> bool) -> Vec<Gid> {
    // Containers that share a device see each other's addresses, which end with their owners.
    let is_proper = |gid: &Gid| gid.prefix > 0 && !gid.is_self_assigned();
    if table.iter().any(|gid| gid.kind.is_routable_ip() && is_proper(gid)) {
        table.retain(|gid| !gid.kind.is_routable_ip() || is_proper(gid));
    }
    table.sort_by_key(|gid| (gid.kind, gid.is_self_assigned(), gid.prefix == 0, gid.index));
    let choose = |works: &mut dyn FnMut(Gid) -> bool| {
        let mut chosen = Vec::<Gid>::new();
        for &gid in &table {
            let group =
                |it: &Gid| (it.kind, it.kind == GidKind::InfiniBand && flid(it.value).is_some());
            let most = if gid.kind.is_routable_ip() { MOST_OF_A_FAMILY } else { 1 };
            if chosen.iter().filter(|it| group(it) == group(&gid)).count() < most && works(gid) {
                chosen.push(gid);
            }
        }
        chosen
    };
    let proven = choose(&mut works);
    if proven.is_empty() { choose(&mut |_| true) } else { proven }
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
        (0..=u16::MAX).zip(table).map(|(index, value)| Pkey { index, value }).collect();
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

impl Addresses {
    /// The first partition in which the two ports can talk. Two limited members cannot.
    pub fn common_partition(&self, other: &Self) -> Option<u16> {
        let shared = self.pkeys.iter().find(|pkey| {
            let admits = |it: &Pkey| (pkey.value | it.value) & FULL_MEMBER != 0;
            other.pkeys.iter().any(|it| it.partition() == pkey.partition() && admits(it))
        });
        shared.map(|pkey| pkey.partition())
    }
}

/// What every packet of a link says about how to carry it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marks {
    pub traffic_class: u8,
    pub service_level: u8,
    /// On RoCE v2 it picks the UDP source port, by which bonds and switches pick a cable.
    pub flow: u16,
    pub needs_header: bool,
}

/// The way from the port with `source` to the one with `gid` and `lid`. Inside an InfiniBand subnet
/// the LID is enough, unless a port demands a global header.
pub fn route(port_num: u8, source: Gid, (gid, lid): (u128, u16), marks: Marks) -> ibv_ah_attr {
    let is_infiniband = source.kind == GidKind::InfiniBand;
    let is_local = is_infiniband && source.is_neighbour(Gid { value: gid, ..source });
    let via_router = flid(source.value).and(flid(gid)).filter(|_| is_infiniband && !is_local);
    let grh = ibv_global_route {
        dgid: [(gid >> 64) as u64, gid as u64].map(u64::to_be),
        flow_label: if source.kind.is_roce_v2() { marks.flow.into() } else { 0 },
        sgid_index: source.index,
        hop_limit: 64,
        traffic_class: marks.traffic_class,
    };
    let (dlid, is_global) = (via_router.unwrap_or(lid), u8::from(marks.needs_header || !is_local));
    ibv_ah_attr { grh, dlid, sl: marks.service_level, is_global, port_num, ..Default::default() }
}
