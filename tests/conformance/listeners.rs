//! Clients and servers that meet at an ip:port. Rank 0 is the server.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::{fs, iter};

use ucr::{Access, Endpoint, ErrorKind, Lane, Listener, Match};
use ucr_testkit::{check, fill, pattern, usage};

use crate::lanes::{message_lane, ranks, scaled};
use crate::support::{LARGE, MOMENT, Member, SMALL, carried, finish, kind};

between_processes!(
    a_client_is_accepted_over_ipv4_and_ipv6,
    a_rejected_client_learns_it_and_may_try_again,
    a_client_is_accepted_on_another_worker,
    flooding_stalled_and_dying_clients_hurt_no_other,
);

/// The server's listener, and its address for everybody.
fn listen(member: &Member, at: &str) -> (Option<Listener>, SocketAddr) {
    let listener =
        (member.rank.index() == 0).then(|| member.worker.listen(at.parse().unwrap()).unwrap());
    let address = listener.as_ref().map(|listener| listener.local_addr().to_string());
    let all = member.rank.allgather(address.unwrap_or_default().as_bytes());
    (listener, str::from_utf8(&all[0]).unwrap().parse().unwrap())
}

/// Accepts on the server, and dials on a client.
fn meet(member: &Member, (listener, address): &(Option<Listener>, SocketAddr)) -> Endpoint {
    let endpoint = match listener {
        Some(listener) => {
            let incoming = listener.accept().unwrap();
            assert_eq!(incoming.client_addr().ip(), address.ip());
            assert_ne!(incoming.client_addr().port(), address.port());
            incoming.accept().unwrap()
        }
        None => member.worker.dial(*address).unwrap(),
    };
    finish([endpoint.connected()]);
    endpoint
}

fn dial_error(member: &Member, address: SocketAddr) -> ErrorKind {
    kind(member.worker.dial(address).and_then(|server| server.connected().wait().0))
}

fn a_client_is_accepted_on_another_worker(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        let (listener, address) = listen(&member, "127.0.0.1:0");
        let peer = match listener {
            Some(listener) => {
                let other = member.worker.context().worker().unwrap();
                let caller = listener.accept().unwrap().detach();
                let client = std::thread::spawn(|| caller).join().unwrap().accept(&other).unwrap();
                assert_eq!(client.worker().address(), other.address());
                client
            }
            None => member.worker.dial(address).unwrap(),
        };
        let incoming = peer.worker().irecv(Match::tag(1), Vec::<u8>::with_capacity(LARGE));
        peer.send(1, &pattern(1, LARGE)).unwrap();
        crate::support::verify(incoming, 1, LARGE);
        assert_eq!(peer.lanes().message, Some(message_lane(lane)));
    });
}

fn a_client_is_accepted_over_ipv4_and_ipv6(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        for at in ["127.0.0.1:0", "[::1]:0"] {
            let peer = meet(&member, &listen(&member, at));
            member.exchange(&peer);
            assert_eq!(peer.lanes().message, Some(message_lane(lane)));
            assert!(carried(&peer, lane) + carried(&peer, message_lane(lane)) >= 2 * LARGE);
            member.sync();
            // Dropping the client's only handle closes the connection.
            finish((rank.index() == 0).then(|| peer.closed()));
            drop(peer);
            member.sync();
        }
    });
}

fn a_rejected_client_learns_it_and_may_try_again(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        let place = listen(&member, "127.0.0.1:0");
        if let Some(listener) = &place.0 {
            listener.accept().unwrap().reject();
            drop(listener.accept().unwrap());
            assert!(member.worker.probe(Match::any()).unwrap().is_none());
        } else {
            let server = member.worker.dial(place.1).unwrap();
            let unheard = server.isend_sync(1, "let me in");
            assert_eq!(kind(unheard.wait().0), ErrorKind::Rejected);
            assert_eq!(dial_error(&member, place.1), ErrorKind::Rejected);
        }
        let peer = meet(&member, &place);
        member.exchange(&peer);
        member.sync();
    });
}

fn flooding_stalled_and_dying_clients_hurt_no_other(lane: Lane) {
    let [flooder, stalled, dying, honest] = [1, 2, 3, 4];
    let ranks = ranks(lane, 5).env("UCR_EAGER_LIMIT", "256k").env("UCR_UNEXPECTED_LIMIT", "64");
    ranks.env("UCR_PEER_TIMEOUT", "10s").run(|rank| {
        let member = Member::join(rank);
        let place = listen(&member, "127.0.0.1:0");
        if rank.index() > 0 {
            member.hear(0);
            let server = meet(&member, &place);
            if rank.index() == honest {
                member.hear(0);
                (0..3).for_each(|_| member.exchange(&server));
                member.hear(0);
                return;
            }
            member.hear(0);
            let count = if rank.index() == flooder { 1000 + scaled(lane, 20_000) } else { 1 };
            (0..count).for_each(|_| drop(server.isend(7, &[0_u8; 4096])));
            rank.tell(0, &[]);
            member.worker.progress_until(None, || false).unwrap();
        }
        let admit = |client| {
            rank.tell(client, &[]);
            meet(&member, &place)
        };
        let (bad, before) = ([flooder, stalled, dying].map(admit), usage::resident());
        for client in [flooder, stalled, dying] {
            rank.tell(client, &[]);
            member.hear(client);
        }
        member.linger(5 * MOMENT);
        assert!(usage::resident() < before + (8 << 20), "the flood of 80 MiB was let in");
        rank.stop(stalled);
        let stuck: Vec<_> = iter::repeat_n(SMALL, 2000)
            .chain([LARGE])
            .map(|len| bad[1].isend(1, pattern(1, len)))
            .collect();
        let lost = bad[2].isend(1, pattern(1, LARGE));
        rank.kill(dying);

        let good = admit(honest);
        rank.tell(honest, &[]);
        (0..3).for_each(|_| member.exchange(&good));
        rank.tell(honest, &[]);
        assert_eq!(kind(lost.wait().0), ErrorKind::PeerLost);
        rank.kill(flooder);
        rank.kill(stalled);
        assert_eq!(kind(stuck.into_iter().last().unwrap().wait().0), ErrorKind::PeerLost);
    });
}

#[test]
fn a_client_on_the_same_host_moves_to_shared_memory_and_sees_no_shared_heap() {
    ranks(Lane::Mm, 2).env("UCR_TLS", "all").confine(1, "userns").run(|rank| {
        let member = Member::join(rank);
        let peer = meet(&member, &listen(&member, "127.0.0.1:0"));
        let context = member.worker.context();
        if rank.index() == 0 {
            let [mut sent, exposed] = [(); 2].map(|()| context.alloc(LARGE).unwrap());
            fill(1, &mut sent);
            let window = member.worker.expose(exposed, Access::READ).unwrap();
            finish([peer.isend(1, sent)]);
            peer.send(2, &window.key().to_bytes()).unwrap();
            member.sync();
        } else {
            member.expect(1, LARGE);
            let key =
                ucr::Key::from_bytes(&member.worker.recv_vec(Match::tag(2)).unwrap().1).unwrap();
            let window = peer.open(&key).unwrap();
            finish([window.iget(0, vec![0_u8; LARGE])]);
            assert!(!holds_a_heap());
            let _own = context.alloc(LARGE).unwrap();
            assert!(holds_a_heap(), "this test would not notice a heap");
            member.sync();
        }
        assert_eq!((peer.lanes().message, carried(&peer, Lane::Tcp)), (Some(Lane::Mm), 0));
    });
}

fn holds_a_heap() -> bool {
    let files =
        fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry?.path()));
    let files: String = files.map(|file| file.display().to_string()).collect();
    (files + &fs::read_to_string("/proc/self/maps").unwrap()).contains("ucr-heap")
}

#[test]
fn junk_and_silence_on_the_port_never_become_clients() {
    ranks(Lane::Tcp, 2).run(|rank| {
        let member = Member::join(rank);
        let place = listen(&member, "127.0.0.1:0");
        let intrude = |seed| {
            let mut socket = TcpStream::connect(place.1).unwrap();
            socket.write_all(&pattern(seed, seed as usize % 3 * 500)).unwrap();
            socket
        };
        let _intruders: Vec<_> = (0..100).filter(|_| rank.index() == 1).map(intrude).collect();
        let peer = meet(&member, &place);
        member.exchange(&peer);
        assert!(place.0.is_none_or(|listener| !listener.iaccept().is_done()));
        member.sync();
    });
}

#[test]
fn a_port_in_use_and_a_port_with_no_server_are_errors() {
    // In its own network namespace, nobody else can take the port in between.
    ranks(Lane::Tcp, 1).confine_all("netns").run(|rank| {
        let member = Member::join(rank);
        let (listener, address) = listen(&member, "127.0.0.1:0");
        let error = member.worker.listen(address).unwrap_err().to_string();
        assert!(error.contains(&address.to_string()), "{error}");
        drop(listener);
        assert_eq!(dial_error(&member, address), ErrorKind::Unreachable);
        assert_eq!(member.worker.listen(address).unwrap().local_addr(), address);
    });
}

#[test]
fn a_worker_can_be_its_own_client() {
    ranks(Lane::Loopback, 1).run(|rank| {
        let member = Member::join(rank);
        let place = listen(&member, "127.0.0.1:0");
        let server = member.worker.dial(place.1).unwrap();
        let send = server.isend(1, pattern(1, LARGE));
        let client = meet(&member, &place);
        check(1, &member.worker.recv_vec(Match::any().from(&client)).unwrap().1);
        finish([send]);
    });
}
