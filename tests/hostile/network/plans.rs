//! Address plans: what the kernel can route, the workers can use.

use ucr::{Address, Context, Lane};
use ucr_testkit::{Ranks, Verdict, deny_when};

use super::{assert_carried_by, cable, dead_end, meet, on_both, two_hosts};
use crate::support::Member;

/// One rank dials, so that no way back hides a fault.
fn assert_uses(ranks: Ranks, device: &str) {
    ranks.run(|rank| {
        let member = Member::join(rank);
        assert_carried_by(&member, &meet(&member, &[0]), device);
    });
}

/// Two hosts whose `eth0` has no address until `script` runs, with `$n` as the host's number and
/// `$o` as the other's.
fn planned(script: &str) -> Ranks {
    on_both(two_hosts(), |n| format!("n={n}; o={}; ip address flush dev eth0\n{script}", 3 - n))
}

const ON_LO: &str = "ip address add 10.$n.0.1/32 dev lo; ip route add 10.$o.0.1 dev eth0";

#[test]
#[ignore = "needs root and iproute2"]
fn link_local_point_to_point_and_loopback_addresses_work() {
    let link_local = "ip address add fe80::$n/64 dev eth0 nodad";
    let peer = "ip address add 10.$n.0.1 peer 10.$o.0.1/32 dev eth0";
    for (script, devices) in [
        (link_local, "all"),
        (link_local, "eth0"),
        ("ip address add 169.254.0.$n/16 dev eth0", "all"),
        (peer, "all"),
        (peer, "eth0"),
        (ON_LO, "all"),
        (ON_LO, "lo"),
    ] {
        assert_uses(planned(script).env("UCR_NET_DEVICES", devices), "eth0");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_alias_goes_by_its_own_name_and_by_its_devices() {
    for devices in ["ETH0:1", "eth0"] {
        let ranks = planned("ip address add 10.0.0.$n/24 dev eth0 label eth0:1");
        assert_uses(ranks.env("UCR_NET_DEVICES", devices), "eth0");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_second_of_two_interfaces_in_one_subnet_can_be_chosen() {
    let by_source = |n| {
        format!(
            "ip route add 192.0.2.0/24 dev eth1 table 7; ip rule add from 192.0.2.1{n} table 7
             echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter"
        )
    };
    let twins = || cable(two_hosts(), "eth1", |n| format!("192.0.2.1{n}/24"));
    assert_uses(twins().env("UCR_NET_DEVICES", "eth1"), "eth1");
    assert_uses(on_both(twins(), by_source).env("UCR_NET_DEVICES", "eth1"), "eth1");
    let slow = "tc qdisc add dev eth0 root tbf rate 20mbit burst 32k latency 50ms";
    assert_uses(on_both(twins(), |n| format!("{}\n{slow}", by_source(n))), "eth1");
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_caller_that_arp_sends_to_the_other_interface_of_the_subnet_gets_in() {
    let ranks = two_hosts().prepare(1, &dead_end("eth1", "192.0.2.12/24"));
    ranks.env_of(1, "UCR_NET_DEVICES", "eth1").env("UCR_TCP_PORT_RANGE", "7000-7001").run(|rank| {
        let _on_the_first_port = Context::new().unwrap().worker().unwrap();
        let member = Member::join(rank);
        assert!(format!("{:?}", member.addresses[1]).contains("192.0.2.12:7001"));
        assert_carried_by(&member, &meet(&member, &[0]), "eth0");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_ipv6_address_is_listened_on_while_the_kernel_still_looks_for_a_duplicate() {
    let twins = cable(two_hosts(), "eth1", |n| format!("2001:db8::1{n}/64"));
    twins.env("UCR_NET_DEVICES", "eth1").run(|rank| {
        let member = Member::join(rank);
        let own = format!("2001:db8::1{}", rank.index() + 1);
        assert!(format!("{:?}", member.worker.address()).contains(&own));
        rank.shell(
            rank.index(),
            "while ip address show tentative | grep -q .; do sleep 0.02; done",
        );
        rank.barrier();
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_interface_with_a_gateway_of_its_own_can_be_chosen() {
    let ranks = cable(two_hosts(), "eth1", |n| format!("10.{n}.0.1/24"));
    let ranks = on_both(ranks, |n| {
        format!(
            "ip route add default via 192.0.2.{0}; ip rule add from 10.{n}.0.1 table 7
             ip route add default via 10.{0}.0.1 dev eth1 onlink table 7",
            3 - n
        )
    });
    assert_uses(ranks.env("UCR_NET_DEVICES", "eth1"), "eth1");
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_one_working_address_is_found_behind_more_than_fit() {
    let crowd = |n| {
        format!(
            "ip address flush dev eth0
             for i in $(seq 100); do echo address add 10.{n}.$i.1/24 dev eth0; done | ip -batch -"
        )
    };
    let ranks = cable(on_both(two_hosts(), crowd), "eth1", |n| format!("198.51.100.{n}/24"));
    ranks.run(|rank| {
        let mut member = Member::join(rank);
        assert!(member.addresses.iter().all(|it| (300..=400).contains(&it.to_bytes().len())));
        member.addresses =
            member.addresses.iter().map(|it| it.shortened(112)).collect::<Vec<Address>>();
        assert_carried_by(&member, &meet(&member, &[0]), "eth1");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_bridge_with_the_same_subnet_on_both_hosts_misleads_nobody() {
    let ranks = on_both(two_hosts(), |n| dead_end("docker0", &format!("172.17.0.{n}/16")));
    assert_uses(ranks, "eth0");
}

#[test]
#[ignore = "needs root and iproute2"]
fn interfaces_are_found_where_netlink_is_forbidden() {
    for (flushed, devices) in [("-6", "all"), ("-4", "eth0")] {
        let ranks = on_both(two_hosts(), |_| format!("ip {flushed} address flush dev eth0"));
        ranks.env("UCR_NET_DEVICES", devices).run(|rank| {
            deny_when(
                libc::SYS_socket,
                0,
                libc::AF_NETLINK as u32,
                Verdict::Errno(libc::EAFNOSUPPORT),
            );
            let member = Member::join(rank);
            assert_carried_by(&member, &meet(&member, &[0]), "eth0");
        });
    }
}

#[test]
fn a_host_whose_interfaces_cannot_be_listed_says_so() {
    Ranks::new(1).confine(0, "netns").run(|_| {
        deny_when(libc::SYS_socket, 0, libc::AF_INET as u32, Verdict::Errno(libc::EAFNOSUPPORT));
        let devices = Context::new().unwrap().devices();
        let refusal = devices.into_iter().find(|it| it.lane == Lane::Tcp).unwrap().refusal.unwrap();
        assert!(refusal.reason.contains("cannot be listed: Address family"), "{refusal}");
    });
}
