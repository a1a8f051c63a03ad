//! Callers that stop at some step of the handshake, or wait for an accept, in great numbers.
//!
//! Rank 0 is a server with few descriptors. Rank 1 has the strangers and the real clients.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;

use socket2::{SockAddr, Socket, Type};
use ucr::{Endpoint, ErrorKind, Lane, Listener, Match, Request, Worker};
use ucr_testkit::{Ranks, usage};

use crate::common::{Warnings, using};
use crate::junk::{WIRE_VERSION, handshake};
use crate::support::{MOMENT, Member, finish};

const LIMIT: usize = 128;
const STRANGERS: usize = 400;
const OWN_PORT: u16 = 7000;

/// A server and its callers in one process's worth of descriptors each. No timeout helps the server.
fn server_and_callers(tls: &str) -> Ranks {
    let ranks = using(tls, 2).confine(0, &format!("low-nofile={LIMIT}"));
    ranks.env("UCR_PEER_TIMEOUT", "inf").env("UCR_CONNECT_TIMEOUT", "inf")
}

/// Where the server listens.
struct Doors {
    public: SocketAddr,
    own_tcp: SockAddr,
    own_unix: SockAddr,
}

fn open_doors(member: &Member) -> (Option<Listener>, Doors) {
    let listen = || member.worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = (member.rank.index() == 0).then(listen);
    let public = listener.as_ref().map(|it| it.local_addr().to_string()).unwrap_or_default();
    let public = String::from_utf8(member.rank.allgather(public.as_bytes()).remove(0)).unwrap();
    // `docs/wire-format.md` says where an address has its id and its port.
    let address = member.addresses[0].to_bytes();
    let name = format!("\0ucr-{:016x}", u64::from_le_bytes(address[5..13].try_into().unwrap()));
    let port = u16::from_le_bytes([address[38], address[39]]);
    let doors = Doors {
        public: public.parse().unwrap(),
        own_tcp: SocketAddr::from(([127, 0, 0, 1], port)).into(),
        own_unix: SockAddr::unix(std::ffi::OsStr::from_bytes(name.as_bytes())).unwrap(),
    };
    (listener, doors)
}

fn call(address: &SockAddr, words: &[u8]) -> Socket {
    let mut socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.connect(address).unwrap();
    socket.write_all(words).unwrap();
    socket
}

/// Lets everybody in until the other rank's note, and returns the most descriptors that were open.
fn serve(member: &Member, listener: &Listener) -> (Vec<Endpoint>, usize) {
    let (mut accept, mut clients, mut most) = (listener.iaccept(), Vec::new(), 0);
    member.rank.hear_while(1, || {
        member.progress();
        while accept.is_done() {
            let incoming = std::mem::replace(&mut accept, listener.iaccept()).wait().0.unwrap();
            clients.push(incoming.accept().unwrap());
        }
        most = most.max(usage::descriptors());
    });
    (clients, most)
}

#[track_caller]
fn assert_is_served(server: ucr::Result<Endpoint>, lane: Lane) {
    let server = server.unwrap();
    server.send(1, b"hello").unwrap();
    server.flush().unwrap();
    assert_eq!(server.lanes().message, Some(lane));
}

/// The strangers call first, and the real clients queue behind them.
fn assert_keep_nobody_out(
    tls: &str,
    lane: Lane,
    strangers: impl Fn(&Member, &Doors) -> Vec<Socket>,
) {
    server_and_callers(tls).run(|rank| {
        let (warnings, member) = (Warnings::collect(), Member::join(rank));
        let (listener, doors) = open_doors(&member);
        if let Some(listener) = listener {
            let before = usage::descriptors();
            let (_clients, most) = serve(&member, &listener);
            assert!(most < LIMIT / 2 + before + 12, "{most}");
            warnings.assert_none();
            while usage::descriptors() > before {
                member.linger(MOMENT);
            }
            return;
        }
        let strangers = strangers(&member, &doors);
        let peer = member.worker.connect(&member.addresses[0]).unwrap();
        assert_is_served(member.worker.dial(doors.public), lane);
        assert_is_served(Ok(peer), lane);
        drop(strangers);
        rank.tell(0, &[]);
    });
}

#[test]
fn strangers_that_stop_early_keep_nobody_out_of_any_listener() {
    assert_keep_nobody_out("mm,tcp", Lane::Mm, |member, doors| {
        let hello = [&member.addresses[0].to_bytes()[5..13], &[7; 24]].concat();
        let (hello, knock) =
            (handshake(128, WIRE_VERSION, &hello), handshake(134, WIRE_VERSION, &[]));
        let public = doors.public.into();
        let stranger = |n: usize| {
            let (door, first) =
                [(&public, &knock), (&doors.own_tcp, &hello), (&doors.own_unix, &hello)][n % 3];
            call(door, [&[][..], &first[..9], first][n / 3 % 3])
        };
        (0..2 * STRANGERS).map(stranger).collect()
    });
}

#[test]
fn clients_that_never_answer_their_invitation_keep_nobody_out() {
    assert_keep_nobody_out("tcp", Lane::Tcp, |_, doors| {
        let knock = handshake(134, WIRE_VERSION, &[]);
        (0..STRANGERS).map(|_| call(&doors.public.into(), &knock)).collect()
    });
}

/// Takes one turn that is sure to look at the sockets.
fn step(worker: &Worker) {
    worker.progress().and(worker.arm()).unwrap();
}

#[test]
fn clients_that_stop_at_a_later_step_make_way_and_come_back_unnoticed() {
    const CLIENTS: usize = 90;
    for (tls, lane) in [("mm,tcp", Lane::Mm), ("tcp", Lane::Tcp)] {
        server_and_callers(tls).run(|rank| {
            let member = Member::join(rank);
            let (listener, doors) = open_doors(&member);
            if let Some(listener) = listener {
                let (clients, _) = serve(&member, &listener);
                assert_eq!(clients.len(), CLIENTS + 1);
                assert_eq!(
                    clients.iter().filter(|client| client.status().is_ok()).count(),
                    CLIENTS
                );
                return rank.barrier();
            }
            let workers = [(); CLIENTS].map(|()| member.worker.context().worker().unwrap());
            let servers = workers.each_ref().map(|worker| worker.dial(doors.public).unwrap());
            // Each stops after another number of steps.
            for steps in 0..4 {
                member.linger(MOMENT);
                workers
                    .iter()
                    .enumerate()
                    .filter(|(n, _)| n % 6 > steps)
                    .for_each(|(_, it)| step(it));
            }
            let server = member.worker.dial(doors.public).unwrap();
            assert_is_served(Ok(server.clone()), lane);
            server.close().unwrap();
            let sends = servers.each_ref().map(|server| server.isend(1, "late"));
            while !sends.iter().all(Request::is_done) {
                workers.iter().for_each(step);
            }
            finish(sends);
            assert!(servers.iter().all(|server| server.lanes().message == Some(lane)));
            rank.tell(0, &[]);
            rank.barrier();
        });
    }
}

#[test]
fn a_client_that_stays_away_is_given_up_and_can_ask_anew() {
    server_and_callers("mm,tcp").env_of(0, "UCR_CONNECT_TIMEOUT", "3s").run(|rank| {
        let member = Member::join(rank);
        let (listener, doors) = open_doors(&member);
        if let Some(listener) = listener {
            let error = listener.accept().unwrap().accept().and_then(|client| {
                rank.tell(1, &[]);
                client.closed().wait().0
            });
            let error = error.unwrap_err();
            assert!(error.kind() == ErrorKind::Resource && error.to_string().contains("ulimit -n"));
            rank.tell(1, &[]);
            serve(&member, &listener);
            return;
        }
        let server = member.worker.dial(doors.public);
        rank.hear(0);
        let _strangers = [(); LIMIT].map(|()| call(&doors.public.into(), &[]));
        rank.hear(0);
        assert_is_served(server, Lane::Mm);
        rank.tell(0, &[]);
    });
}

#[test]
fn a_busy_client_keeps_its_place_while_there_is_room() {
    server_and_callers("mm,tcp").run(|rank| {
        let member = Member::join(rank);
        let (listener, doors) = open_doors(&member);
        if let Some(listener) = listener {
            let (clients, _) = serve(&member, &listener);
            assert_eq!(clients.len(), 2);
            member.worker.recv_vec::<u8>(Match::any().from(&clients[0])).unwrap();
            return rank.barrier();
        }
        let busy = member.worker.context().worker().unwrap();
        let server = busy.dial(doors.public);
        member.linger(20 * MOMENT);
        let _strangers = [(); LIMIT / 8].map(|()| call(&doors.public.into(), &[]));
        assert_is_served(member.worker.dial(doors.public), Lane::Mm);
        assert_is_served(server, Lane::Mm);
        rank.tell(0, &[]);
        rank.barrier();
    });
}

#[test]
fn clients_that_wait_for_an_accept_leave_descriptors_and_keep_their_turn() {
    server_and_callers("mm,tcp").run(|rank| {
        let member = Member::join(rank);
        let (listener, doors) = open_doors(&member);
        let Some(listener) = listener else {
            let dial = |_| member.worker.dial(doors.public).unwrap();
            let mut waiting: Vec<_> = (0..STRANGERS).map(dial).collect();
            assert_is_served(member.worker.connect(&member.addresses[0]), Lane::Mm);
            member.sync();
            member.sync();
            // All but the last few leave, and must not reach the application.
            waiting.drain(..STRANGERS - 8).for_each(|server| server.abort().unwrap());
            finish(waiting.iter().map(Endpoint::connected));
            return member.sync();
        };
        member.sync();
        let before = usage::cpu_time();
        member.linger(10 * MOMENT);
        assert!(usage::cpu_time() - before < MOMENT);
        assert!(usage::descriptors() < LIMIT / 3);
        File::open("/dev/null").unwrap();
        member.sync();
        let knocked = usage::descriptors();
        while usage::descriptors() > knocked - LIMIT / 8 + 8 {
            member.linger(MOMENT);
        }
        let _clients = [(); 8].map(|()| listener.accept().unwrap().accept().unwrap());
        member.sync();
    });
}

#[test]
fn a_stranger_cannot_make_the_server_buffer_a_long_frame() {
    using("tcp", 1)
        .confine(0, "netns")
        .env("UCR_TCP_PORT_RANGE", &OWN_PORT.to_string())
        .env("UCR_PEER_TIMEOUT", "inf")
        .run(|rank| {
            let (member, mut frame) = (Member::join(rank), handshake(128, WIRE_VERSION, &[]));
            frame[..4].copy_from_slice(&60_000_u32.to_le_bytes());
            frame.resize(10_000, 0);
            let socket = call(&SocketAddr::from(([127, 0, 0, 1], OWN_PORT)).into(), &frame);
            crate::junk::answer(&member, socket.set_nonblocking(true).map(|()| socket).unwrap());
        });
}
