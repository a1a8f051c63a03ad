//! Junk at a worker's doors, in its frames, in its ring and in its address.

use std::fs;
use std::io::{ErrorKind as IoKind, Read, Write};
use std::time::Duration;

use fastrand::Rng;
use socket2::{SockAddr, Socket, Type};
use ucr::{Address, Context, ErrorKind, Match};
use ucr_testkit::{Ranks, pattern, usage};

use crate::common::{Warnings, own_listeners, own_tcp_connections, using};
use crate::support::{LARGE, MOMENT, Member, SMALL};

/// One rank in a network namespace of its own, so that nothing it dials is anybody else's.
fn alone(tls: &str) -> Ranks {
    using(tls, 1).confine(0, "netns")
}

fn dial(address: &SockAddr) -> Socket {
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.connect(address).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// All that the member writes to `socket` before it closes it.
pub fn answer(member: &Member, mut socket: Socket) -> Vec<u8> {
    let mut bytes = Vec::new();
    while socket.read_to_end(&mut bytes).is_err_and(|error| error.kind() == IoKind::WouldBlock) {
        member.progress();
    }
    bytes
}

/// Connects a new worker to the member, within this thread, and delivers a message.
fn visit(member: &Member, address: &Address) -> ucr::Result<()> {
    let guest = Context::new()?.worker()?;
    let send = guest.connect(address)?.isend_sync(1, "hello");
    let receive = member.worker.irecv_vec::<u8>(Match::any());
    while !send.is_done() {
        member.progress();
        guest.progress()?;
    }
    send.wait().0.inspect_err(|_| assert!(!receive.is_done()))?;
    assert_eq!(receive.wait().1, b"hello");
    Ok(())
}

#[test]
fn scans_and_junk_are_dropped_quietly_and_learn_nothing() {
    alone("all").socket_dir().run(|rank| {
        let (warnings, member) = (Warnings::collect(), Member::join(rank));
        let (listeners, descriptors) = (own_listeners(), usage::descriptors());
        assert_eq!(listeners.len(), 3);
        let mut random = Rng::with_seed(1);
        for address in listeners.iter().cycle().take(300) {
            drop(dial(address));
            let mut socket = dial(address);
            let mut junk: Vec<u8> = (0..random.usize(1..3000)).map(|_| random.u8(..)).collect();
            if junk.len() > 16 && random.bool() {
                // A well-formed frame gets past the first check.
                let len = junk.len() as u32 - 16;
                junk[..4].copy_from_slice(&len.to_le_bytes());
            }
            socket.write_all(&junk).unwrap();
            socket.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(answer(&member, socket), [0_u8; 0]);
        }
        while usage::descriptors() > descriptors {
            member.progress();
        }
        assert!(member.worker.probe(Match::any()).unwrap().is_none());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("ucr-ring"));
        visit(&member, member.worker.address()).unwrap();
        warnings.assert_none();
    });
}

#[test]
fn silent_connections_cost_little_and_keep_nobody_out() {
    const SILENT: usize = 600;
    for tls in ["sm", "tcp"] {
        using(tls, 1).confine(0, "netns,low-nofile=1000").run(|rank| {
            let member = Member::join(rank);
            let (address, resident) = (own_listeners().remove(0), usage::resident());
            // Each takes a descriptor here too, so they fit only if the worker limits its share.
            let knock = |_| {
                member.linger(Duration::ZERO);
                dial(&address)
            };
            let _silent: Vec<_> = (0..SILENT).map(knock).collect();
            // This guest queues behind them, so afterwards none is left to deal with.
            visit(&member, member.worker.address()).unwrap();
            member.linger(MOMENT);
            let before = usage::cpu_time();
            member.linger(10 * MOMENT);
            assert!(usage::cpu_time() - before < MOMENT);
            assert!(usage::resident() < resident + (4 << 20));
        });
    }
}

#[test]
fn a_truncated_or_altered_address_is_refused_with_the_cause() {
    alone("all").run(|rank| {
        let member = Member::join(rank);
        let (bytes, text) =
            (member.worker.address().to_bytes(), member.worker.address().to_string());
        assert_eq!(&text.parse::<Address>().unwrap(), member.worker.address());
        let refused = |result: ucr::Result<Address>| {
            let error = result.unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Protocol));
            assert!(error.to_string().contains("address"), "{error}");
        };
        (0..bytes.len()).for_each(|len| refused(Address::from_bytes(&bytes[..len])));
        (0..text.len()).for_each(|len| refused(text[..len].parse()));
        for bit in 0..8 * bytes.len() {
            let mut altered = bytes.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            refused(Address::from_bytes(&altered));
        }
        refused(Address::from_bytes(&[&bytes[..], &[0]].concat()));
        refused("é".repeat(1 << 20).parse());
    });
}

/// Changes an address as `docs/wire-format.md` lays it out, and mends its checksum.
fn forge(address: &Address, change: impl FnOnce(&mut [u8])) -> ucr::Result<Address> {
    let mut bytes = address.to_bytes();
    let (content, checksum) = bytes.split_last_chunk_mut::<4>().unwrap();
    change(content);
    *checksum = (siphasher::sip::SipHasher13::new().hash(content) as u32).to_le_bytes();
    Address::from_bytes(&bytes)
}

#[test]
fn nothing_passes_without_the_secret() {
    const SECRET: usize = 13;
    for tls in ["sm", "tcp"] {
        alone(tls).run(|rank| {
            let member = Member::join(rank);
            let guessed = forge(member.worker.address(), |bytes| bytes[SECRET] ^= 1).unwrap();
            let error = visit(&member, &guessed).unwrap_err();
            assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("secret"));

            // A dialer that ignores the worker's proof, and guesses its own, gets nothing more.
            let hello = [&member.worker.address().to_bytes()[5..SECRET], &[7; 24]].concat();
            for confirm_probe_or_filler in [130, 137, 255] {
                let mut socket = dial(&own_listeners()[0]);
                let next = handshake(confirm_probe_or_filler, WIRE_VERSION, &[0; 200]);
                socket.write_all(&[handshake(128, WIRE_VERSION, &hello), next].concat()).unwrap();
                let welcome = handshake(129, WIRE_VERSION, &[0; 32]);
                assert_eq!(answer(&member, socket).len(), welcome.len());
            }
            visit(&member, member.worker.address()).unwrap();
        });
    }
}

pub const WIRE_VERSION: u8 = 9;

pub fn handshake(kind: u8, version: u8, body: &[u8]) -> Vec<u8> {
    [&[body.len() as u8, 0, 0, 0, kind, 0, 0, 0][..], b"ucrW", &[version, 0, 0, 0], body].concat()
}

#[test]
fn another_version_is_an_error_that_names_both() {
    let assert_names_both = |error: ucr::Error, own: u8| {
        let text = error.to_string();
        assert!(text.contains("version 99") && text.contains(&format!("version {own}")), "{text}");
    };
    alone("tcp").env("UCR_TCP_PORT_RANGE", "7000-7001").run(|rank| {
        let member = Member::join(rank);
        assert_names_both(forge(member.worker.address(), |bytes| bytes[4] = 99).unwrap_err(), 1);

        // A later release that dials learns this one's version.
        let mut socket = dial(&own_listeners()[0]);
        socket.write_all(&handshake(128, 99, &[0; 32])).unwrap();
        assert_eq!(answer(&member, socket), handshake(136, WIRE_VERSION, &[]));

        let address = Context::new().unwrap().worker().unwrap().address().clone();
        let later_release = std::net::TcpListener::bind("127.0.0.1:7001").unwrap();
        let peer = member.worker.connect(&address).unwrap();
        let (mut socket, _) = later_release.accept().unwrap();
        socket.write_all(&handshake(136, 99, &[])).unwrap();
        assert_names_both(peer.connected().wait().0.unwrap_err(), WIRE_VERSION);
    });
}

/// Rank 1 misbehaves towards rank 0, whose endpoint to it must fail. Rank 2 must notice nothing.
fn assert_only_its_endpoint_fails(tls: &str, seeds: u64, misbehave: fn(&mut Rng)) {
    for seed in 0..seeds {
        using(tls, 3).run(|rank| {
            let member = Member::join(rank);
            let peer = member.connect(usize::from(rank.index() == 0));
            if rank.index() == 2 {
                member.hear(0);
                return member.exchange(&peer);
            }
            member.exchange(&peer);
            // Junk may name these, in either direction.
            let sends: Vec<_> = (0..4).map(|tag| peer.isend(tag, pattern(tag, LARGE))).collect();
            if rank.index() == 1 {
                member.hear(0);
                misbehave(&mut Rng::with_seed(seed));
                rank.tell(0, &[]);
                rank.park();
            }
            let mut guarded = vec![0xAA_u8; LARGE + 4096];
            member.worker.scope(|scope| {
                member.await_arrival(Match::tag(3));
                let _receive = scope.irecv(Match::any().from(&peer), &mut guarded[..LARGE]);
                rank.tell(1, &[]);
                member.hear(1);
                // A message wakes the ring, should it have gone to sleep.
                drop(peer.isend(9, pattern(9, SMALL)));
                let error = peer.closed().wait().0.unwrap_err();
                assert!(
                    matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost),
                    "{error}"
                );
                rank.kill(1);
            });
            assert_eq!(guarded[LARGE..], [0xAA; 4096]);
            sends.into_iter().for_each(|send| drop(send.wait()));
            rank.tell(2, &[]);
            member.exchange(&member.connect(2));
        });
    }
}

#[test]
fn junk_in_a_tcp_stream_fails_that_endpoint_alone() {
    assert_only_its_endpoint_fails("tcp", 12, |random| {
        let mut stream = Vec::new();
        for _ in 0..200 {
            // Plausible headers: a short length, a low kind, and a word that may be a live id.
            let len = random.u32(..64);
            stream.extend(len.to_le_bytes());
            stream.extend([random.u8(..32), random.u8(..4), 0, 0]);
            stream.extend(random.u64(..6).to_le_bytes());
            stream.extend((0..len).map(|_| [0, 0, 1, random.u8(..)][random.usize(..4)]));
        }
        stream.extend([0xEE; 16]);
        own_tcp_connections().iter().for_each(|socket| _ = socket.send(&stream));
    });
}

#[test]
fn junk_in_the_shared_ring_fails_that_endpoint_alone() {
    assert_only_its_endpoint_fails("sm", 12, |random| {
        for word in crate::common::mappings("ucr-ring").remove(0).step_by(8) {
            let word = std::ptr::with_exposed_provenance_mut::<u64>(word);
            // The low bits of 1 make a slot look written, with whatever kind and length follow.
            let plausible = 1 | random.u64(..32) << 16 | random.u64(..200) << 32;
            let value = [plausible, plausible, random.u64(..), random.u64(1..6)][random.usize(..4)];
            // SAFETY: the word lies in a writable mapping that this rank never reads again.
            unsafe { word.write_volatile(value) };
        }
    });
}
