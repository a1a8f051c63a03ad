//! The choice of GIDs, partitions and paths, on tables that no device here has.

use std::net::Ipv6Addr;

use crate::verbs::Transport;
use crate::verbs::address::*;
use crate::verbs::locality::Locality;
use crate::verbs::paths::*;
use crate::verbs::profile::global_class;

fn bits(address: &str) -> u128 {
    address.parse::<Ipv6Addr>().unwrap().to_bits()
}

/// An address of this namespace, in a subnet of 256.
fn roce(index: u8, address: &str, version_2: bool) -> Gid {
    let value = bits(address);
    Gid { kind: GidKind::of_roce(value, version_2), index, value, prefix: 120 }
}

fn ib(index: u8, address: &str) -> Gid {
    Gid { kind: GidKind::InfiniBand, index, value: bits(address), prefix: 0 }
}

fn port(device: &str, gids: &[Gid], pkeys: &[u16]) -> PortOffer {
    let (gids, pkeys) =
        (best_gids(gids.to_vec(), |_| true), usable_pkeys(pkeys.iter().copied(), None));
    let name = PortName { device: device.into(), number: 1 };
    let (transports, addresses) = ([true; 2], Addresses { lid: 0, gids, pkeys });
    PortOffer { name, transports, megabits: 100_000, cables: 1, distance: 10, place: 0, addresses }
}

fn infiniband(device: &str, pkeys: &[u16]) -> PortOffer {
    port(device, &[ib(0, "fe80::7")], pkeys)
}

/// Eight ports, of which one half is near.
fn rails(near_half: usize, gid: impl Fn(usize) -> Gid) -> Vec<PortOffer> {
    let rail = |rail| {
        let distance = if rail / 4 == near_half { 10 } else { 32 };
        PortOffer { distance, ..port(&format!("mlx5_{rail}"), &[gid(rail)], &[0xffff]) }
    };
    (0..8).map(rail).collect()
}

fn devices(paths: &[Path]) -> Vec<[&str; 2]> {
    paths.iter().map(|path| [&*path.local.port.device, &*path.remote.port.device]).collect()
}

pub fn any_path() -> Path {
    rank(&[infiniband("a", &[0xffff])], &[infiniband("b", &[0xffff])]).remove(0)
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
fn another_containers_gids_are_offered_only_for_want_of_any_other() {
    let foreign = |index, address| Gid { prefix: 0, ..roce(index, address, true) };
    let mut table = vec![foreign(1, "::ffff:192.0.2.1"), foreign(2, "2001:db8::1")];
    let indices = |table: &[Gid]| {
        best_gids(table.into(), |_| true).iter().map(|gid| gid.index).collect::<Vec<_>>()
    };
    assert_eq!(indices(&table), [1, 2]);
    table.extend([roce(7, "::ffff:192.0.2.7", true), roce(5, "2001:db8::7", true)]);
    assert_eq!(indices(&table), [7, 5]);
}

#[test]
fn rc_precedes_ud_and_speed_precedes_distance() {
    let plain = |device| infiniband(device, &[0xffff]);
    let ours = [
        PortOffer { megabits: 25_000, ..plain("slow") },
        PortOffer { distance: 32, ..plain("far") },
        PortOffer { distance: 12, ..plain("close") },
        PortOffer { transports: [false, true], ..plain("datagrams") },
        plain("best"),
    ];
    let paths = rank(&ours, &[plain("peer")]);
    let order: Vec<_> = devices(&paths).iter().map(|ends| ends[0]).collect();
    assert_eq!(
        order,
        ["best", "close", "far", "slow", "datagrams", "best", "close", "far", "slow"]
    );
    assert_eq!(paths.iter().position(|path| path.transport == Transport::Ud), Some(4));
}

#[test]
fn every_rail_is_tried_before_any_pair_across_rails_although_the_near_halves_are_opposite() {
    let in_subnets = |host| move |rail| roce(1, &format!("::ffff:10.0.{rail}.{host}"), true);
    let routed = |host| move |rail| roce(1, &format!("::ffff:10.{rail}.{host}.1"), true);
    let one_prefix = |host| move |rail| ib(0, &format!("fe80::{host}:{rail}"));
    for (ours, theirs) in [
        (rails(0, in_subnets(1)), rails(1, in_subnets(2))),
        (rails(0, routed(1)), rails(1, routed(2))),
        (rails(0, one_prefix(1)), rails(1, one_prefix(2))),
    ] {
        let paths = rank(&ours, &theirs);
        let mut first = devices(&paths[..8]);
        assert!(first.iter().all(|[ours, theirs]| ours == theirs), "{first:?}");
        first.dedup();
        assert_eq!(first.len(), 8);
    }
}

#[test]
fn in_one_subnet_each_side_takes_its_near_ports_and_the_workers_of_a_host_take_turns() {
    let side = |host: usize, turn| {
        let ports = rails(0, |rail| roce(1, &format!("::ffff:10.0.0.{}", 8 * host + rail), true));
        let mut ports: Vec<_> = ports.into_iter().zip((0..8).map(|it| Some(it / 4))).collect();
        Locality::made_up(&[(host as u32, 10), (1 - host as u32, 21)], turn).rate(&mut ports);
        ports.into_iter().map(|(port, _)| port).collect::<Vec<_>>()
    };
    for turn in 0..8 {
        let paths = rank(&side(0, turn), &side(1, turn));
        let ports = |turn: u64| [0, 4].map(|first| format!("mlx5_{}", first + turn % 4));
        assert_eq!(devices(&paths[..2]), [ports(turn), ports(turn + 1)]);
    }
}

#[test]
fn on_rails_the_pairs_of_two_hosts_workers_load_all_equal_ports_alike() {
    let side = |host, turn| {
        let ports = rails(0, |rail| roce(1, &format!("::ffff:10.0.{rail}.{host}"), true));
        let mut ports: Vec<_> = ports.into_iter().map(|port| (port, None)).collect();
        Locality::made_up(&[], turn).rate(&mut ports);
        ports.into_iter().map(|(port, _)| port).collect::<Vec<_>>()
    };
    let first =
        |pair: u64| rank(&side(1, pair / 8), &side(2, pair % 8)).remove(0).local.port.device;
    let chosen: Vec<_> = (0..64).map(first).collect();
    for port in 0..8 {
        let name = format!("mlx5_{port}");
        assert_eq!(
            (chosen.iter().filter(|it| **it == name).count(), &chosen[9 * port]),
            (8, &name)
        );
    }
}

#[test]
fn only_infiniband_inside_a_subnet_goes_without_a_global_header() {
    let (source, marks) = (ib(0, "fe80::7"), Marks::default());
    let local = route(1, source, (source.value + 1, 42), marks);
    assert_eq!((local.is_global, local.dlid), (0, 42));
    let demanded = Marks { needs_header: true, ..marks };
    assert_eq!(route(1, source, (source.value + 1, 42), demanded).is_global, 1);
    assert_eq!(route(1, source, (source.value + (1 << 64), 42), marks).is_global, 1);
    let source = roce(3, "::ffff:192.0.2.1", true);
    let routed = route(1, source, (source.value + 1, 0), marks);
    assert_eq!((routed.is_global, routed.grh.sgid_index), (1, 3));
}

#[test]
fn between_infiniband_subnets_packets_go_to_the_lid_in_the_peers_routable_gid() {
    let host = |subnet, flid| {
        let gids =
            [ib(0, &format!("fec0:0:0:{subnet}::1")), ib(1, &format!("fec0:0:{flid}:{subnet}::2"))];
        [port("mlx5_0", &gids, &[0xffff])]
    };
    let way_to = |theirs: &[PortOffer]| {
        let path = rank(&host(1, "a1"), theirs).remove(0);
        let source = Gid { value: path.local.gid, ..ib(0, "::1") };
        let route = route(1, source, (path.remote.gid, 42), Marks::default());
        (route.dlid, route.is_global)
    };
    assert_eq!(way_to(&host(2, "b2")), (0xb2, 1));
    assert_eq!(way_to(&host(1, "a2")), (42, 0));
}

#[test]
fn a_ports_own_traffic_class_is_read_from_its_first_line() {
    let texts =
        ["Global tclass=162", "Global tclass=0\ndst_ip=10.0.0.1,tclass=8", "", "Global tclass=-1"];
    assert_eq!(texts.map(global_class), [Some(162), Some(0), None, None]);
}
