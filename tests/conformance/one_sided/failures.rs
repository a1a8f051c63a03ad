//! One-sided operations when the owner is busy or dies, or cma is denied.

use ucr::{Access, Atomic, ErrorKind, Lane, RemoteWindow};
use ucr_testkit::{CMA_CALLS, Verdict, check, deny, pattern};

use super::{MEMORIES, Memory, OWNED, create, hear_key, on_each_memory, scattered, share};
use crate::lanes::ranks;
use crate::support::{LARGE, Member, Pair, carried, finish, kind};

between_processes!(
    a_dead_owner_fails_only_its_own_operations,
    an_owner_outlives_a_peer_that_dies_mid_put
);

fn a_dead_owner_fails_only_its_own_operations(lane: Lane) {
    for memory in [Memory::Library, Memory::Application] {
        ranks(lane, 3).env("UCR_PEER_TIMEOUT", "5s").run(|rank| {
            let member = Member::join(rank);
            if rank.index() > 0 {
                let window = create(&member.worker, memory, 2 * LARGE, Access::all());
                rank.tell(0, &window.key().to_bytes());
                member.hear(0);
                return;
            }
            let [doomed, steady] =
                [1, 2].map(|owner| member.connect(owner).open(&hear_key(&member, owner)).unwrap());
            rank.stop(1);
            let batch = doomed.iget_batch(&scattered(1000, 1000), vec![0_u8; LARGE]);
            rank.kill(1);
            // Where the owner need not take part, the batch was done before it died.
            let (result, buffer) = batch.wait();
            assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::PeerLost));
            assert_eq!(kind(doomed.endpoint().closed().wait().0), ErrorKind::PeerLost);

            let (result, mut buffer) = doomed.iget(0, buffer).wait();
            assert_eq!((kind(result), buffer.len()), (ErrorKind::PeerLost, LARGE));
            assert_eq!(kind(doomed.put(0, &[1_u8])), ErrorKind::PeerLost);
            assert_eq!(kind(doomed.atomic(0, Atomic::Add(1_u64))), ErrorKind::PeerLost);
            assert_eq!(kind(doomed.notify(1, "late").wait().0), ErrorKind::PeerLost);
            steady.get(0, &mut buffer).unwrap();
            check(OWNED, &buffer);
            rank.tell(2, &[]);
        });
    }
}

fn an_owner_outlives_a_peer_that_dies_mid_put(lane: Lane) {
    ranks(lane, 2).env("UCR_PEER_TIMEOUT", "5s").run(|rank| {
        let pair = Pair::join(rank);
        let window =
            pair.receives().then(|| pair.worker.expose(vec![0_u8; LARGE], Access::WRITE).unwrap());
        let Some(window) = window else {
            let remote = pair.peer.open(&hear_key(&pair, 1)).unwrap();
            remote.put(0, &pattern(1, LARGE)).unwrap();
            rank.tell(1, &[]);
            loop {
                remote.put(0, &pattern(1, LARGE)).unwrap();
            }
        };
        rank.tell(0, &window.key().to_bytes());
        pair.hear(0);
        rank.kill(0);
        check(1, &window.revoke());
        assert_eq!(kind(pair.peer.closed().wait().0), ErrorKind::PeerLost);
    });
}

#[test]
fn library_memory_on_one_host_needs_nothing_of_its_owner() {
    ranks(Lane::Mm, 2).confine_all("container").run(|rank| {
        let pair = Pair::join(rank);
        let (owned, remote) = share(&pair, Memory::Library, LARGE, Access::all());
        if let Some(remote) = remote {
            rank.stop(1);
            let (result, bytes) = remote.iget(0, vec![0_u8; LARGE]).wait();
            result.unwrap();
            check(OWNED, &bytes);
            remote.atomic(0, Atomic::Add(1_u64)).unwrap();
            remote.put(0, &pattern(1, LARGE)).unwrap();
            remote.flush().unwrap();
            rank.resume(1);
        }
        pair.sync();
        owned.inspect(|window| check(1, &window.bytes()));
    });
}

#[test]
fn windows_stay_on_shared_memory_where_cma_is_denied() {
    for scenario in ["userns", "seccomp-kill", "no-memfd"] {
        ranks(Lane::Cma, 2).env("UCR_TLS", "all").confine_all(&format!("nodump,{scenario}")).run(
            |rank| {
                let pair = Pair::join(rank);
                let reach = |remote: &RemoteWindow, _| {
                    let mut bytes = vec![0_u8; LARGE];
                    remote.get(0, &mut bytes).unwrap();
                    check(OWNED, &bytes);
                    remote.put(0, &pattern(1, LARGE)).unwrap();
                };
                on_each_memory(&pair, LARGE, Access::all(), reach, |bytes| check(1, bytes));
                assert!(
                    !pair.sends() || carried(&pair.peer, Lane::Mm) >= 2 * MEMORIES.len() * LARGE
                );
                assert_eq!(carried(&pair.peer, Lane::Cma) + carried(&pair.peer, Lane::Tcp), 0);
            },
        );
    }
}

#[test]
fn a_batch_finishes_on_shared_memory_when_cma_is_revoked() {
    ranks(Lane::Cma, 2).run(|rank| {
        let pair = Pair::join(rank);
        let (blocks, len) = (scattered(32, 32 << 10), 32 << 15);
        let (owned, remote) = share(&pair, Memory::Application, 2 * len, Access::all());
        if let Some(remote) = &remote {
            finish([remote.iput_batch(&blocks, pattern(1, len))]);
            finish([remote.iget_batch(&blocks, vec![0_u8; len])]);
            assert!(carried(&pair.peer, Lane::Cma) >= len, "{}", pair.peer.lanes());
        }
        pair.sync();
        deny(CMA_CALLS, Verdict::Errno(libc::EPERM));
        pair.sync();
        if let Some(remote) = &remote {
            for seed in [1, 2] {
                let (result, bytes) = remote.iget_batch(&blocks, vec![0_u8; len]).wait();
                result.unwrap();
                check(seed, &bytes);
                finish([remote.iput_batch(&blocks, pattern(seed + 1, len))]);
            }
            assert!(carried(&pair.peer, Lane::Mm) >= 4 * len, "{}", pair.peer.lanes());
        }
        pair.sync();
        drop(owned);
    });
}
