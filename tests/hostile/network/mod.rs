//! TCP between two network namespaces: odd addresses, many interfaces, cut links.

mod listening;
mod names;
mod offers;
mod one_way;
mod plans;
mod speed;

use std::io::Write;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use ucr::{Context, Endpoint, ErrorKind, Lane, Match};
use ucr_testkit::{Ranks, pattern};

use crate::common::{own_listeners, own_tcp_connections, using};
use crate::support::{LARGE, Member, Pair, SMALL, carried, kind};
use crate::timeouts::{CUT, MEND};

fn two_hosts() -> Ranks {
    Ranks::new(2).hosts(&[0, 1])
}

/// Answers calls that come in through `eth0` with `verdict`, but for those that `exception` takes.
fn firewall(exception: &str, verdict: &str) -> String {
    format!(
        "nft 'add table inet f; add chain inet f in {{ type filter hook input priority 0; }}'
         nft add rule inet f in {exception} accept
         nft add rule inet f in iif eth0 tcp flags == syn {verdict}"
    )
}

/// Hides host 1.
fn behind(ranks: Ranks, verdict: &str) -> Ranks {
    ranks.prepare(1, &firewall("iif lo", verdict))
}

/// Both ranks must end up with one connection, to an address that starts with `prefix`.
fn assert_connects_by(ranks: Ranks, prefix: &str) {
    ranks.run(|rank| {
        let pair = Pair::join(rank);
        pair.exchange(&pair.peer);
        assert_eq!(carried(&pair.peer, Lane::Tcp), 2 * (SMALL + LARGE));
        while own_tcp_connections().len() > 1 {
            pair.progress();
        }
        let peer = own_tcp_connections()[0].peer_addr().unwrap().as_socket().unwrap();
        assert!(peer.ip().to_canonical().to_string().starts_with(prefix), "{peer}");
        pair.sync();
    });
}

fn on_both(ranks: Ranks, script: impl Fn(usize) -> String) -> Ranks {
    ranks.prepare(0, &script(1)).prepare(1, &script(2))
}

#[test]
#[ignore = "needs root and iproute2"]
fn ipv4_alone_and_ipv6_alone_both_work() {
    assert_connects_by(
        on_both(two_hosts(), |_| "ip -4 address flush dev eth0".into()),
        "2001:db8::",
    );
    let no_ipv6 = |_| "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6".into();
    assert_connects_by(on_both(two_hosts(), no_ipv6), "192.0.2.");
}

/// Joins the hosts by a further veth, with an address for each host's number.
fn cable(ranks: Ranks, name: &str, address: impl Fn(usize) -> String) -> Ranks {
    let add = format!("ip link add name {name} type veth peer name {name} netns $OTHER_HOST");
    let ranks = on_both(ranks.prepare(0, &add), |n| {
        format!("ip address add {} dev {name}; ip link set {name} up", address(n))
    });
    on_both(ranks, |_| {
        format!("until ip link show {name} | grep -q 'state UP'; do sleep 0.02; done")
    })
}

/// Connects the two ranks, of which only the `dialers` use the other's address.
fn meet(member: &Member, dialers: &[usize]) -> Endpoint {
    let own = member.rank.index();
    if dialers.contains(&own) {
        let peer = member.connect(1 - own);
        (dialers.len() == 1).then(|| peer.send(0, b"here").unwrap());
        return peer;
    }
    let (received, _) = member.worker.recv_vec::<u8>(Match::tag(0)).unwrap();
    member.worker.endpoint(received.source).unwrap()
}

/// The interface that the endpoint says it uses.
fn device(peer: &Endpoint) -> String {
    match &peer.lanes().routes[..] {
        [route] if route.lane == Lane::Tcp => route.device.clone(),
        routes => panic!("{routes:?}"),
    }
}

/// How many bytes have left this host through an interface.
fn sent_on(device: &str) -> usize {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix(device)?.strip_prefix(':'));
    row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// Both ranks' messages must leave through `expected`, and their endpoints must say so.
#[track_caller]
fn assert_carried_by(member: &Member, peer: &Endpoint, expected: &str) {
    peer.connected().wait().0.unwrap();
    assert_eq!(device(peer), expected);
    let before = sent_on(expected);
    member.sync();
    member.exchange(peer);
    assert!(sent_on(expected) - before > LARGE);
    member.sync();
}

/// Adds a live interface that leads to no other host.
fn dead_end(name: &str, address: &str) -> String {
    format!(
        "ip link add name {name} type veth peer name {name}p
         ip address add {address} dev {name}
         ip link set {name} up; ip link set {name}p up
         until ip link show {name} | grep -q 'state UP'; do sleep 0.02; done\n"
    )
}

#[test]
#[ignore = "needs root and iproute2"]
fn addresses_that_lead_home_or_nowhere_do_not_sink_the_endpoint() {
    // Only the IPv6 address, which ranks last, works. With one port for both, 172.17.0.1 and
    // 127.0.0.1 lead each worker to itself; 203.0.113.x swallows packets.
    let script = |n| {
        let decoys =
            dead_end("docker0", "172.17.0.1/16") + &dead_end("a0", &format!("203.0.113.{n}/24"));
        decoys
            + &format!(
                "ip neighbour add 203.0.113.{} lladdr 02:00:00:00:00:09 dev a0\nip -4 address flush dev eth0",
                3 - n
            )
    };
    assert_connects_by(
        on_both(two_hosts(), script).env("UCR_TCP_PORT_RANGE", "7000"),
        "2001:db8::",
    );
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_stranger_at_an_advertised_address_is_passed_over() {
    for answer in [&b""[..], b"SSH-2.0-OpenSSH_9.2\r\n"] {
        let ranks = two_hosts().env("UCR_TCP_PORT_RANGE", "7000");
        ranks.env_of(1, "UCR_TCP_ADVERTISE", "192.0.2.2:9000").run(|rank| {
            let stranger = TcpListener::bind("0.0.0.0:9000").unwrap();
            let member = Member::join(rank);
            // The worker answers only after the stranger has.
            let _call = (rank.index() == 1).then(|| {
                let (mut call, _) = stranger.accept().unwrap();
                call.write_all(answer).unwrap();
                call
            });
            assert_carried_by(&member, &meet(&member, &[0]), "eth0");
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn hundreds_of_interfaces_work_with_few_descriptors() {
    let script = |n| {
        format!(
            "for i in $(seq 0 199); do
               echo link add name veth$i up type veth peer name peer$i
               echo link set peer$i up
               echo address add 10.{n}.$i.1/24 dev veth$i
             done | ip -batch -
             until ip link show veth199 | grep -q 'state UP'; do sleep 0.02; done"
        )
    };
    assert_connects_by(on_both(two_hosts(), script).confine_all("low-nofile=32"), "");
}

#[test]
fn the_port_range_is_kept_and_a_full_one_is_named() {
    using("tcp", 1).confine(0, "netns").env("UCR_TCP_PORT_RANGE", "7000-7002").run(|_| {
        let (_taken, context) =
            (TcpListener::bind("0.0.0.0:7001").unwrap(), Context::new().unwrap());
        let workers = [(); 2].map(|()| context.worker().unwrap());
        let mut ports: Vec<_> =
            own_listeners().iter().filter_map(|at| Some(at.as_socket()?.port())).collect();
        ports.sort();
        ports.dedup();
        assert_eq!(ports, [7000, 7001, 7002]);
        let third = context.worker();
        let error =
            third.and_then(|third| workers[0].connect(third.address())?.connected().wait().0);
        let error = error.unwrap_err().to_string();
        assert!(error.contains("UCR_TCP_PORT_RANGE"), "{error}");
    });
}

/// Cuts the link while `prepare` has left the connection idle, busy or blocked.
fn assert_a_cut_is_an_error_in_time(before: fn(&Pair), after: fn(&Pair)) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    two_hosts().env("UCR_PEER_TIMEOUT", "2s").run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.receives() {
            rank.park();
        }
        before(&pair);
        rank.shell(1, CUT);
        let cut = Instant::now();
        after(&pair);
        assert_eq!(
            kind(pair.worker.recv_vec::<u8>(Match::any().from(&pair.peer))),
            ErrorKind::PeerLost
        );
        // The kernel's probes come in whole seconds.
        assert!(cut.elapsed() < TIMEOUT + Duration::from_secs(5), "{:?}", cut.elapsed());
        rank.kill(1);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_silent_cut_of_an_idle_link_is_an_error_in_time() {
    assert_a_cut_is_an_error_in_time(|_| {}, |_| {});
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_silent_cut_with_data_in_flight_is_an_error_in_time() {
    assert_a_cut_is_an_error_in_time(|_| {}, |pair| drop(pair.offer(1, SMALL)));
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_silent_cut_behind_a_closed_window_is_an_error_in_time() {
    let fill_the_window = |pair: &Pair| {
        (0..1500).for_each(|tag| drop(pair.offer(tag, 8000)));
        pair.linger(Duration::from_millis(500));
    };
    assert_a_cut_is_an_error_in_time(fill_the_window, |_| {});
}

#[test]
#[ignore = "needs root and iproute2"]
fn losing_the_route_with_data_in_flight_is_an_error_in_time() {
    // The first retransmission comes after the last acknowledgement, when the route is gone.
    let patient = "ip route change 192.0.2.0/24 dev eth0 rto_min 1s; ip -6 address flush dev eth0";
    two_hosts().prepare(0, patient).env("UCR_PEER_TIMEOUT", "2s").run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.receives() {
            rank.barrier();
            pair.peer.send(1, b"acknowledges nothing new").unwrap();
            rank.park();
        }
        rank.shell(0, "ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:01 dev eth0");
        pair.peer.send(1, b"lost").unwrap();
        rank.barrier();
        pair.worker.recv_vec::<u8>(Match::tag(1)).unwrap();
        rank.shell(0, "ip link set eth0 down");
        let error = pair.worker.recv_vec::<u8>(Match::any().from(&pair.peer)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        // The kernel would give up too, but much later.
        assert!(error.to_string().contains("UCR_PEER_TIMEOUT"), "{error}");
        rank.kill(1);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_link_that_returns_in_time_loses_nothing() {
    two_hosts().run(|rank| {
        let pair = Pair::join(rank);
        pair.sends().then(|| rank.shell(1, CUT));
        pair.sync();
        let send = pair.peer.isend(1, pattern(1, LARGE));
        pair.linger(Duration::from_secs(1));
        pair.sends().then(|| rank.shell(1, MEND));
        pair.expect(1, LARGE);
        send.wait().0.unwrap();
        pair.sync();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_peer_that_never_answers_is_unreachable_in_time() {
    let ranks = two_hosts().prepare(1, CUT).env("UCR_CONNECT_TIMEOUT", "1s");
    ranks.deadline(Duration::from_secs(30)).run(|rank| {
        let member = Member::join(rank);
        let peer = member.worker.connect(&member.addresses[1 - rank.index()]).unwrap();
        let error = peer.send_sync(1, b"hello").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("tcp:"), "{error}");
        member.sync();
    });
}
