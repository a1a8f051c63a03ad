//! What lies between two ports: addresses, switches, bonds and classes of traffic.

use std::ffi::c_int;
use std::io::Read;

use parking_lot::Mutex;
use socket2::{Domain, Protocol, Socket, Type};

use super::*;

static ROUTES: Mutex<Vec<ibv_ah_attr>> = Mutex::new(Vec::new());

/// Notes in [`ROUTES`] the way of every link to another queue pair.
fn recording() -> &'static Library {
    unsafe extern "C" fn modify(qp: *mut ibv_qp, to: *mut ibv_qp_attr, mask: u32) -> c_int {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            ROUTES.lock().extend((mask & IBV_QP_AV != 0).then_some((*to).ah_attr));
            (real().ibv_modify_qp)(qp, to, mask)
        }
    }
    unsafe extern "C" fn create(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            // Only a link has a flow label, and the survey's trials have none.
            ROUTES.lock().extend(Some(*route).filter(|route| route.grh.flow_label != 0));
            (real().ibv_create_ah)(pd, route)
        }
    }
    ROUTES.lock().clear();
    altered(|library| (library.ibv_modify_qp, library.ibv_create_ah) = (modify, create))
}

fn between(devices: [&'static str; 2], library: &'static Library, transport: Transport) -> Pair {
    Pair::of(devices.map(|it| adapters(library, settings(it, only(transport)))), 1, false)
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn packets_carry_the_traffic_class_and_the_service_level() {
    let chosen = |it: &mut Settings| (it.traffic_class, it.service_level) = (Some(0x22), 3);
    for transport in Transport::ALL {
        for (adjust, class, level) in [((|_| {}) as fn(&mut Settings), 0x6a, 0), (chosen, 0x22, 3)]
        {
            let mut pair = Pair::with(recording(), only(transport), true, adjust);
            let ip = Protocol::from(i32::from((libc::ETH_P_IP as u16).to_be()));
            let mut capture = Socket::new(Domain::PACKET, Type::DGRAM, Some(ip)).unwrap();
            pair.exchange(2);
            let mut packet = [0; 24];
            while packet[22..] != 4791_u16.to_be_bytes() {
                capture.read_exact(&mut packet).unwrap();
            }
            assert_eq!(packet[1], class);
            assert_eq!(ROUTES.lock().iter().map(|route| route.sl).collect::<Vec<_>>(), [level; 2]);
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_second_address_of_a_port_is_used_if_only_that_reaches_the_peer() {
    let _addresses = Changed::new(
        &[
            "ip address add 192.0.2.3/24 dev veth0",
            "ip rule add pref 1 from 192.0.2.1 to 192.0.2.2 blackhole",
            "ip rule add pref 2 iif lo from 192.0.2.3 to 192.0.2.2 lookup main oif veth0",
            "ip rule add pref 3 iif lo from 192.0.2.2 to 192.0.2.3 lookup main oif veth1",
        ],
        &[
            "ip address delete 192.0.2.3/24 dev veth0",
            "ip rule delete pref 1",
            "ip rule delete pref 2",
            "ip rule delete pref 3",
        ],
    );
    wait_for(|| format!("{:?}", survey(settings("rxe0", [true; 2]))).contains("192.0.2.3"));
    let mut pair = Pair::with(real(), only(Transport::Rc), false, |_| {});
    pair.exchange_on(Transport::Rc);
    let link = pair.0[0].fabric.session(0).0.active().unwrap();
    assert_eq!(link.local.gid as u32, u32::from_be_bytes([192, 0, 2, 3]));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_link_outlives_the_coming_and_going_of_other_addresses() {
    let mut pair = Pair::new(only(Transport::Rc));
    for verb in ["add", "delete"] {
        run(&format!("ip address {verb} 203.0.113.1/24 dev veth0"));
        pair.until(|side| {
            let ports = &side.fabric.session(0).1.ports;
            let has_it = ports.open[0].profile.addresses.gids.len() == 3;
            ports.open[0].name.device == "rxe1" || has_it == (verb == "add")
        });
        pair.exchange_more();
    }
    assert_eq!(pair.0[0].carriers, [Some(Transport::Rc)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_switch_with_a_smaller_mtu_than_both_ports_lowers_the_links() {
    // Without a queue the veth would report each drop, and Linux 6.1 would then send for ever.
    let _queues = Changed::new(
        &["tc qdisc add dev veth2 root netem", "tc qdisc add dev veth3 root netem"],
        &["tc qdisc delete dev veth2 root", "tc qdisc delete dev veth3 root"],
    );
    let _jumbo = Changed::new(
        &["ip link set veth2 mtu 4200", "ip link set veth3 mtu 4200"],
        &["ip link set veth2 mtu 1500", "ip link set veth3 mtu 1500"],
    );
    for transport in Transport::ALL {
        let mut pair = between(["rxe2", "rxe3"], real(), transport);
        pair.exchange_on(transport);
        assert!(pair.0.iter_mut().all(|side| side.routes()[0].lowered_mtu == Some(1024)));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_bond_gets_a_link_for_each_cable_with_a_flow_label_of_its_own() {
    let _bond = Changed::new(
        &[
            "ip link add bond1 type bond mode balance-xor",
            "ip link add cable0 type veth peer name cable1",
            "ip link set cable0 master bond1",
            "ip link set cable1 master bond1",
            "ip address add 203.0.113.1/24 dev bond1",
            "ip link set bond1 up",
            "rdma link add rxe9 type rxe netdev bond1",
        ],
        &["rdma link delete rxe9", "ip link delete bond1", "ip link delete cable0"],
    );
    wait_for(|| format!("{:?}", survey(settings("rxe9", [true; 2]))).contains("203.0.113.1"));
    let mut pair = between(["rxe9"; 2], recording(), Transport::Rc);
    pair.until(|side| side.routes().len() == 2);
    let labels: Vec<_> = ROUTES.lock().iter().map(|route| route.grh.flow_label).collect();
    // The follower connects its end of each link first.
    assert_eq!((labels.len(), labels[2], labels[3]), (4, labels[0] + 1, labels[1] + 1));
}
