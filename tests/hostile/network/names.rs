//! Dialling a listener by its host's name, with a name server of the test's own on host 0.

use std::net::UdpSocket;
use std::time::Instant;
use std::{fs, thread};

use ucr::{Context, ErrorKind, Match};
use ucr_testkit::Ranks;

use super::{assert_carried_by, two_hosts};
use crate::support::{MOMENT, Member, kind};

/// Host 0 gets the address at which its resolver looks for a server.
fn with_name_server() -> Ranks {
    let settings = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = settings.lines().find_map(|line| line.strip_prefix("nameserver"));
    let script = format!(
        "ip address replace {} dev lo; echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
         ip neighbour add 192.0.2.66 lladdr 02:00:00:00:00:09 dev eth0",
        server.map_or("127.0.0.1", str::trim)
    );
    two_hosts().prepare(0, &script).prepare(1, "ip address add 192.0.2.3/24 dev eth0")
}

/// Knows `server`, never answers for `silent`, and denies every other name. Of the server's
/// addresses the first swallows packets, the second refuses, and the last two lead to host 1.
fn serve_names() {
    let socket = UdpSocket::bind("[::]:53").unwrap();
    let mut query = [0; 512];
    thread::spawn(move || {
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let (is_known, is_for_ipv4) = (query[13..].starts_with(b"server"), query[end - 3] == 1);
            let hosts = if is_known && is_for_ipv4 { &[66, 1, 2, 3][..] } else { &[] };
            let header =
                [0x81, if is_known { 0x80 } else { 0x83 }, 0, 1, 0, hosts.len() as u8, 0, 0, 0, 0];
            let mut answer = [&query[..2], &header, &query[12..end]].concat();
            for &host in hosts {
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, host]);
            }
            if !query[13..].starts_with(b"silent") {
                socket.send_to(&answer, client).unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_name_with_several_addresses_reaches_its_listener_as_one_client() {
    with_name_server().run(|rank| {
        let member = Member::join(rank);
        let listener =
            (rank.index() == 1).then(|| member.worker.listen(([0; 4], 7000).into()).unwrap());
        rank.barrier();
        let peer = if let Some(listener) = &listener {
            let incoming = listener.accept().unwrap();
            // Meanwhile the next address would have had its turn.
            member.linger(20 * MOMENT);
            let peer = incoming.accept().unwrap();
            assert!(!listener.iaccept().is_done());
            peer
        } else {
            serve_names();
            member.worker.dial_host("server.test.:7000").unwrap()
        };
        assert_carried_by(&member, &peer, "eth0");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_resolver_that_fails_or_hangs_fails_only_its_endpoint() {
    let ranks = with_name_server().env("RES_OPTIONS", "timeout:30 attempts:5");
    ranks.env("UCR_CONNECT_TIMEOUT", "1s").run(|rank| {
        if rank.index() == 1 {
            return;
        }
        serve_names();
        let worker = Context::new().unwrap().worker().unwrap();
        let [silent, unknown] =
            ["silent.test.:1", "unknown.test.:1"].map(|it| worker.dial_host(it).unwrap());
        let waited = worker.recv_until(Match::any(), &mut [0_u8], Instant::now() + MOMENT);
        assert_eq!(kind(waited), ErrorKind::TimedOut);
        for (peer, cause) in [
            (unknown, "unknown.test.:1: its name cannot be resolved"),
            (silent, "the resolver gave no answer within UCR_CONNECT_TIMEOUT"),
        ] {
            let error = peer.connected().wait().0.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Unreachable && error.to_string().contains(cause),
                "{error}"
            );
        }
    });
}

#[test]
fn a_listeners_name_needs_a_host_and_a_port() {
    Ranks::new(1).confine(0, "netns").run(|_| {
        let worker = Context::new().unwrap().worker().unwrap();
        for text in ["", "node", "node:", ":7000", "node:http", "node:70000", "::1", "[::1]"] {
            assert_eq!(kind(worker.dial_host(text)), ErrorKind::InvalidInput, "{text}");
        }
        let listener = worker.listen("[::1]:7000".parse().unwrap()).unwrap();
        for text in ["[::1]:7000", " LocalHost:7000 "] {
            let server = worker.dial_host(text).unwrap();
            let client = listener.accept().unwrap().accept().unwrap();
            server.send(1, b"hello").unwrap();
            assert_eq!(worker.recv_vec::<u8>(Match::any().from(&client)).unwrap().1, b"hello");
        }
    });
}
