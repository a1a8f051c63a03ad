//! Names that mislead: pids, host names, boot ids and addresses.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{fs, thread};

use ucr::{Address, Cause, Context, ErrorKind, Lane, Match};
use ucr_testkit::{Ranks, check, eventually, fill, fork, pattern, reap};

use crate::common::{LOCAL_LANES, cause, preferring_cma, using};
use crate::support::{LARGE, Member, Pair, SMALL, carried, kind};

#[test]
fn equal_pids_in_different_namespaces_are_not_confused() {
    preferring_cma(2).confine_all("pidns").run(|rank| {
        assert_eq!(process::id(), 2);
        let pair = Pair::join(rank);
        // Both sides have a buffer at one address, so reading the wrong process would succeed.
        // SAFETY: the mapping replaces nothing, and is never unmapped.
        let bytes = unsafe {
            let (place, both) = (0x10_0000_0000 as *mut _, libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            assert_eq!(libc::mmap(place, LARGE, both, flags, -1, 0), place);
            std::slice::from_raw_parts_mut(place.cast(), LARGE)
        };
        fill(rank.index() as u64, bytes);
        if pair.sends() {
            pair.peer.send(0, bytes).unwrap();
        } else {
            pair.expect(0, LARGE);
        }
        assert_eq!(carried(&pair.peer, Lane::Mm), LARGE);
        pair.sync();
    });
}

#[test]
fn a_reused_pid_is_never_read() {
    preferring_cma(1).run(|_| {
        let outer = fork(|| {
            // SAFETY: new namespaces invalidate nothing.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID) }, 0);
            assert_eq!(reap(fork(receive_from_a_replaced_sender)), 0);
        });
        assert_eq!(reap(outer), 0);
    });
}

/// Runs as pid 1 of a namespace, where it may choose the next pid.
fn receive_from_a_replaced_sender() {
    // Forked children have this at the same address.
    let mut bytes = pattern(1, LARGE);
    let (mut here, mut there) = UnixStream::pair().unwrap();
    let sender = fork(|| {
        let worker = Context::new().unwrap().worker().unwrap();
        there.write_all(&worker.address().to_bytes()).unwrap();
        there.shutdown(std::net::Shutdown::Write).unwrap();
        let peer = worker.endpoint(worker.recv_vec::<u8>(Match::any()).unwrap().0.source).unwrap();
        (0..2).for_each(|tag| peer.send(tag, &bytes).unwrap());
    });
    let mut address = Vec::new();
    here.read_to_end(&mut address).unwrap();
    let worker = Context::new().unwrap().worker().unwrap();
    let peer = worker.connect(&Address::from_bytes(&address).unwrap()).unwrap();
    peer.send(0, b"start").unwrap();
    check(1, &worker.recv_vec(Match::tag(0)).unwrap().1);
    assert_eq!(carried(&peer, Lane::Cma), LARGE);
    let mut announced = None;
    eventually("the second message is announced", || {
        announced = worker.claim(Match::tag(1)).unwrap();
        announced.is_some()
    });

    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(sender, libc::SIGKILL) };
    reap(sender);
    fill(2, &mut bytes);
    fs::write("/proc/sys/kernel/ns_last_pid", (sender - 1).to_string()).unwrap();
    assert_eq!(
        fork(|| loop {
            thread::park()
        }),
        sender
    );
    assert_eq!(kind(announced.unwrap().recv(&mut bytes)), ErrorKind::PeerLost);
}

#[test]
fn a_peer_that_executes_another_program_is_lost() {
    preferring_cma(2).run(|rank| {
        let pair = Pair::join(rank);
        let _send = pair.offer(1, LARGE);
        if pair.sends() {
            pair.hear(1);
            panic!("{}", Command::new("sleep").arg("600").exec());
        }
        pair.await_arrival(Match::tag(1));
        rank.tell(0, &[]);
        assert_eq!(kind(pair.peer.closed().wait().0), ErrorKind::PeerLost);
        assert_eq!(
            kind(pair.worker.recv_vec::<u8>(Match::any().from(&pair.peer))),
            ErrorKind::PeerLost
        );
        rank.kill(0);
    });
}

#[test]
fn two_host_names_on_one_machine_still_share_memory() {
    Ranks::new(2).confine_all("uts").run(|rank| {
        let pair = Pair::join(rank);
        let names =
            rank.allgather(pair.worker.context().facts().host_name.as_ref().unwrap().as_bytes());
        assert_ne!(names[0], names[1]);
        pair.exchange(&pair.peer);
        assert_eq!(pair.peer.lanes().message, Some(Lane::Mm));
        pair.sync();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn one_host_name_and_boot_id_with_nothing_shared_falls_back_to_tcp() {
    Ranks::new(2).hosts(&[0, 1]).confine_all("container").run(|rank| {
        let pair = Pair::join(rank);
        pair.exchange(&pair.peer);
        assert_eq!(carried(&pair.peer, Lane::Tcp), 2 * (SMALL + LARGE));
        assert_eq!(cause(&pair.peer, Lane::Mm), Cause::NetworkNamespace);
        pair.sync();
    });
}

#[test]
fn a_restarted_peer_is_a_new_peer() {
    for (tls, lane) in LOCAL_LANES {
        // In a network namespace of its own, the rank can insist on one port.
        using(tls, 1).confine(0, "netns").env("UCR_TCP_PORT_RANGE", "7000-7001").run(|rank| {
            let member = Member::join(rank);
            let (mut here, mut there) = UnixStream::pair().unwrap();
            let mut start = || {
                let child = fork(|| {
                    let worker = Context::new().unwrap().worker().unwrap();
                    there.write_all(&worker.address().to_bytes()).unwrap();
                    loop {
                        let (received, bytes) = worker.recv_vec::<u8>(Match::any()).unwrap();
                        worker
                            .endpoint(received.source)
                            .unwrap()
                            .send(received.tag, &bytes)
                            .unwrap();
                    }
                });
                let mut bytes = [0; 1024];
                let len = here.read(&mut bytes).unwrap();
                (child, Address::from_bytes(&bytes[..len]).unwrap())
            };
            let mut earlier: Option<(ucr::Endpoint, Address)> = None;
            for tag in 0..2 {
                let (child, address) = start();
                if let Some((endpoint, address)) = &earlier {
                    assert_eq!(kind(endpoint.closed().wait().0), ErrorKind::PeerLost);
                    assert_eq!(kind(endpoint.send(9, b"stale")), ErrorKind::PeerLost);
                    member
                        .worker
                        .connect(address)
                        .and_then(|again| again.connected().wait().0)
                        .unwrap_err();
                }
                let peer = member.worker.connect(&address).unwrap();
                peer.send(tag, &pattern(tag, LARGE)).unwrap();
                member.expect(tag, LARGE);
                assert_eq!(carried(&peer, lane), 2 * LARGE);
                // SAFETY: `kill` touches no memory.
                unsafe { libc::kill(child, libc::SIGKILL) };
                reap(child);
                earlier = Some((peer, address));
            }
        });
    }
}
