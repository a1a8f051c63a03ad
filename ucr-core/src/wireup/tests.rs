//! Peers that have the secret, but abuse the handshake.

use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use rustix::thread::Uid;
use ucr_transports::frame::{DIVISIBLE, Header};

use super::local::{Host, Local};
use super::message::{Hello, Message};
use super::network::gauge::FULL_BYTES;
use super::{auth, listeners};
use crate::proto::id::WorkerId;
use crate::select::Attach;
use crate::{Config, Context, Facts, Match, Worker};

fn config() -> Config {
    Config::default().set("TLS", "sm").unwrap()
}

fn local() -> Local {
    Local::new(Host::new(config(), Facts::default())).unwrap()
}

/// The worker's answer, or `None` if it closes the socket.
fn ask(worker: &Worker, socket: &mut UnixStream, message: &Message) -> Option<Message> {
    let (header, body) = message.encode();
    socket.write_all(&[&header.encode(body.len() as u32), &body[..]].concat()).unwrap();
    let mut bytes = [0; 1024];
    let len = loop {
        worker.progress().unwrap();
        if let Ok(len) = socket.read(&mut bytes) {
            break len;
        }
    };
    let (header, body) = bytes[..len].split_first_chunk()?;
    Some(Message::decode(Header::decode(*header).0, body).unwrap())
}

/// Greets the worker as a dialer, and returns the socket with the proof to give on it.
fn greet(worker: &Worker, dialer: WorkerId) -> (UnixStream, u128) {
    let address = worker.address();
    let name = SocketAddr::from_abstract_name(listeners::socket_name(address.id)).unwrap();
    let mut socket = UnixStream::connect_addr(&name).unwrap();
    socket.set_nonblocking(true).unwrap();
    let hello = Hello { target: address.id.0, dialer, nonce: 1 };
    let Some(Message::Welcome { nonce, mac }) = ask(worker, &mut socket, &Message::Hello(hello))
    else {
        panic!()
    };
    (socket, auth::confirm(address.secret, &hello, nonce, mac).unwrap())
}

/// Proves a socket as a dialer's, and returns it with the session that the worker has given it.
fn prove(worker: &Worker, dialer: WorkerId, session: u64) -> Option<(UnixStream, u64)> {
    let (mut socket, mac) = greet(worker, dialer);
    let profile = local().profile(session, Default::default(), false, 0);
    match ask(worker, &mut socket, &Message::Confirm { mac, profile })? {
        Message::Profile(profile) => Some((socket, profile.session)),
        _ => None,
    }
}

/// The greatest id leads, and these tests never commit.
const LEADER: WorkerId = WorkerId(u64::MAX);

#[test]
fn one_peer_cannot_fill_the_room_for_handshakes() {
    let worker = Context::with_config(config()).unwrap().worker().unwrap();
    assert_eq!((0..60).filter_map(|_| prove(&worker, LEADER, 1)).collect::<Vec<_>>().len(), 40);
}

#[test]
fn neither_probes_nor_filler_go_on_for_ever() {
    let worker = Context::with_config(config()).unwrap().worker().unwrap();
    let (mut socket, mac) = greet(&worker, LEADER);
    assert!((0..300).any(|_| ask(&worker, &mut socket, &Message::Probe { mac }).is_none()));

    let (mut socket, mac) = greet(&worker, LEADER);
    assert!(matches!(ask(&worker, &mut socket, &Message::Probe { mac }), Some(Message::Probed(_))));
    socket.write_all(&Header::new(DIVISIBLE, 0).encode(u32::MAX)).unwrap();
    let mut written = 0;
    loop {
        match socket.write(&[0; 1 << 16]) {
            Ok(count) => written += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => _ = worker.progress().unwrap(),
            Err(_) => break,
        }
        assert!(written < 3 * FULL_BYTES);
    }
    assert!(written > FULL_BYTES);
}

#[test]
fn a_socket_that_lost_an_old_race_does_not_replace_the_connection() {
    let context = Context::with_config(config()).unwrap();
    let mut workers = [(); 2].map(|()| context.worker().unwrap());
    workers.sort_by_key(|worker| worker.address().id);
    let [worker, peer] = workers;
    let (_, old_session) = prove(&peer, LEADER, 1).unwrap();
    let current = worker.connect(peer.address()).unwrap();
    let connected = [current.connected(), peer.connect(worker.address()).unwrap().connected()];
    while !connected.iter().all(|connected| connected.is_done()) {
        worker.progress().and(peer.progress()).unwrap();
    }
    let _late = prove(&worker, peer.address().id, old_session).unwrap();
    assert_eq!(worker.connect(peer.address()).unwrap().id(), current.id());
}

#[test]
fn a_caller_that_computes_before_its_last_step_keeps_the_connection() {
    let worker = |timeout| {
        let config = Config::default().set("TLS", "tcp").unwrap().set("NET_DEVICES", "lo").unwrap();
        let config = config.set("CONNECT_TIMEOUT", timeout).unwrap();
        Context::with_config(config).unwrap().worker().unwrap()
    };
    let mut pairs = std::iter::repeat_with(|| (worker("inf"), worker("50ms")));
    let (caller, leader) = pairs.find(|(caller, leader)| caller.id() < leader.id()).unwrap();
    let peer = caller.connect(leader.address()).unwrap();
    for (worker, millis) in [(&caller, 20), (&leader, 20), (&caller, 20), (&leader, 200)] {
        _ = worker.progress_until(Some(Instant::now() + Duration::from_millis(millis)), || false);
    }
    let (_receive, send) = (leader.irecv_vec::<u8>(Match::any()), peer.isend_sync(1, vec![1_u8]));
    while !send.is_done() {
        caller.progress().and(leader.progress()).unwrap();
    }
    send.wait().0.unwrap();
}

#[test]
#[ignore = "needs root"]
fn root_does_not_attach_to_another_users_process() {
    let local = local();
    let attach = |uid| {
        // A socket keeps the credentials of the thread that made it.
        let make = move || {
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            UnixStream::pair().unwrap()
        };
        let (socket, _other) = std::thread::spawn(make).join().unwrap();
        local.try_attach(&socket.into(), &local.profile(1, Default::default(), true, 0)).0.attach
    };
    assert_eq!([attach(0), attach(1)], [Attach::Works, Attach::Failed(libc::EPERM)]);
}
