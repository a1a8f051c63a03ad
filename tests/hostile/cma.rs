//! Cross-memory attach that is refused, one-sided, or revoked with messages in flight.

use std::{ptr, slice};

use ucr::{Cause, Lane, Match};
use ucr_testkit::{CMA_CALLS, Ranks, Verdict, check, deny, fill};

use crate::common::{Warnings, cause, preferring_cma};
use crate::support::{LARGE, Pair, SMALL, carried, finish, verify};

fn assert_refused(ranks: Ranks, causes: &[Cause]) {
    ranks.run(|rank| {
        let pair = Pair::join(rank);
        pair.exchange(&pair.peer);
        let cause = cause(&pair.peer, Lane::Cma);
        assert!(causes.contains(&cause), "{}", pair.peer.lanes());
        assert_eq!(pair.peer.lanes().bulk, [Lane::Mm]);
        assert_eq!(carried(&pair.peer, Lane::Mm), 2 * (SMALL + LARGE));
        pair.sync();
    });
}

#[test]
fn each_refusal_has_its_cause_and_leaves_shared_memory() {
    for (scenario, causes) in [
        ("userns", &[Cause::UserNamespace][..]),
        // Without root, these two come with a user namespace.
        ("pidns", &[Cause::PidNamespace, Cause::UserNamespace]),
        ("nodump", &[Cause::NotDumpable, Cause::UserNamespace]),
        ("seccomp-eperm", &[Cause::Seccomp]),
        ("seccomp-enosys", &[Cause::Seccomp]),
        ("seccomp-kill", &[Cause::Seccomp]),
    ] {
        assert_refused(preferring_cma(2).confine_all(scenario), causes);
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_is_named_as_the_cause() {
    assert_refused(preferring_cma(2).confine(1, "other-uid"), &[Cause::OtherUser]);
}

#[test]
#[ignore = "needs Yama at scope 1, 2 or 3, which .ci/hostile sets in a virtual machine"]
fn yama_leaves_shared_memory_and_opting_in_lifts_scope_1() {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap();
    assert!(matches!(scope.trim(), "1" | "2" | "3"));
    assert_refused(Ranks::new(2), &[Cause::PtraceScope]);
    if scope.trim() == "1" {
        assert_cma_carries_both_ways(preferring_cma(2));
    } else {
        assert_refused(preferring_cma(2), &[Cause::PtraceScope]);
    }
}

fn assert_cma_carries_both_ways(ranks: Ranks) {
    ranks.run(|rank| {
        let pair = Pair::join(rank);
        pair.exchange(&pair.peer);
        let traffic = pair.peer.lanes().traffic(Lane::Cma);
        assert_eq!(
            (traffic.sent, traffic.received, traffic.fallbacks),
            (LARGE as _, LARGE as _, 0)
        );
        pair.sync();
    });
}

#[test]
fn the_permitted_side_copies_in_both_directions() {
    for scenario in ["seccomp-eperm", "seccomp-enosys", "seccomp-kill", "nodump", "pidns"] {
        for confined in 0..2 {
            assert_cma_carries_both_ways(preferring_cma(2).confine(confined, scenario));
        }
    }
}

/// Calls `revoke` on the `revoking` ranks while a window of large and small messages is in flight,
/// after `grace` rounds of progress. Every byte must arrive, in order.
fn revoke_in_flight(ranks: Ranks, revoking: &[usize], grace: usize, revoke: fn()) {
    const WINDOW: u64 = 12;
    let len = |tag: u64| if tag % 3 == 2 { SMALL } else { 3 * LARGE };
    ranks.run(|rank| {
        let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
        pair.transfer(99, LARGE);
        assert_eq!(carried(&pair.peer, Lane::Cma), LARGE);
        let sends: Vec<_> = (0..WINDOW).filter_map(|tag| pair.offer(tag, len(tag))).collect();
        pair.receives().then(|| pair.await_arrival(Match::tag(WINDOW - 1)));
        pair.sync();
        let post = |tag| pair.post(Match::any(), len(tag));
        let mut receives: Vec<_> = (0..WINDOW / 2).filter_map(post).collect();
        (0..grace).for_each(|_| pair.progress());
        if revoking.contains(&rank.index()) {
            revoke();
        }
        rank.barrier();
        receives.extend((WINDOW / 2..WINDOW).filter_map(post));
        receives.into_iter().zip(0..).for_each(|(receive, tag)| verify(receive, tag, len(tag)));
        finish(sends);

        let by_cma = carried(&pair.peer, Lane::Cma);
        pair.sync();
        pair.transfer(100, LARGE);
        let (lanes, warnings) = (pair.peer.lanes(), warnings.so_far());
        assert!(warnings.len() <= 1 && warnings.iter().all(|w| w.contains("cma")), "{warnings:?}");
        if revoking.len() == 2 {
            assert_eq!(carried(&pair.peer, Lane::Cma), by_cma, "{lanes}");
            assert!(carried(&pair.peer, Lane::Mm) >= 4 * 3 * LARGE, "{lanes}");
            if pair.receives() {
                assert!(lanes.traffic(Lane::Cma).fallbacks > 0 && warnings.len() == 1, "{lanes}");
            }
        }
        pair.exchange(&pair.peer);
        pair.sync();
    });
}

fn revoke_in_every_way(revoke: fn()) {
    for revoking in [&[0, 1][..], &[0], &[1]] {
        for grace in [0, 2] {
            revoke_in_flight(preferring_cma(2), revoking, grace, revoke);
        }
    }
    // Only the sender could copy to begin with.
    revoke_in_flight(preferring_cma(2).confine(1, "seccomp-eperm"), &[0, 1], 1, revoke);
}

#[test]
fn a_new_seccomp_filter_loses_no_byte() {
    revoke_in_every_way(|| deny(CMA_CALLS, Verdict::Errno(libc::EPERM)));
}

#[test]
fn becoming_undumpable_loses_no_byte() {
    // SAFETY: this option takes no pointer.
    revoke_in_every_way(|| assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }, 0));
}

#[test]
fn a_sender_whose_share_of_the_copy_fails_loses_no_byte() {
    revoke_in_flight(preferring_cma(2), &[0], 0, || {
        deny(&[libc::SYS_process_vm_writev], Verdict::Errno(libc::ENOMEM));
    });
}

#[test]
#[ignore = "needs memfd_secret, which many kernels turn off"]
fn memory_that_cma_cannot_pin_goes_through_shared_memory() {
    const LEN: usize = 1 << 20;
    for secret in 0..2 {
        preferring_cma(2).run(|rank| {
            let pair = Pair::join(rank);
            // SAFETY: the mappings are fresh and never unmapped; the second replaces part of the first.
            let bytes = unsafe {
                let (both, private) =
                    (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
                let start = libc::mmap(ptr::null_mut(), LEN, both, private, -1, 0);
                if rank.index() == secret {
                    // One unpinnable stretch makes the other side's call come up short. The receiver
                    // copies at least the first quarter, and the sender may copy the last.
                    let file = libc::syscall(libc::SYS_memfd_secret, 0) as i32;
                    assert_eq!(libc::ftruncate(file, 1 << 16), 0);
                    let stretch = start.add([1, 7][secret] * LEN / 8);
                    let fixed = libc::MAP_SHARED | libc::MAP_FIXED;
                    assert_eq!(libc::mmap(stretch, 1 << 16, both, fixed, file, 0), stretch);
                }
                slice::from_raw_parts_mut(start.cast::<u8>(), LEN)
            };
            for tag in 0..8 {
                if pair.sends() {
                    fill(tag, bytes);
                    pair.peer.send(tag, bytes).unwrap();
                } else {
                    assert_eq!(pair.worker.recv(Match::tag(tag), bytes).unwrap().len, LEN);
                    check(tag, bytes);
                }
            }
            assert!(
                secret == 1 || carried(&pair.peer, Lane::Mm) >= 1 << 16,
                "{}",
                pair.peer.lanes()
            );
            pair.sync();
        });
    }
}

#[test]
fn a_stopped_sender_does_not_hold_up_a_shared_copy() {
    for library_memory in [false, true] {
        preferring_cma(2).run(|rank| {
            let pair = Pair::join(rank);
            let (mut buf, mut vec) =
                (pair.worker.context().alloc(8 * LARGE).unwrap(), vec![0; 8 * LARGE]);
            let bytes = if library_memory { &mut buf[..] } else { &mut vec[..] };
            for (tag, stops) in [(1, false), (2, true)] {
                if pair.sends() {
                    fill(tag, bytes);
                    pair.peer.send(tag, bytes).unwrap();
                } else {
                    pair.await_arrival(Match::tag(tag));
                    stops.then(|| rank.stop(0));
                    pair.expect(tag, bytes.len());
                    rank.resume(0);
                }
            }
            let zero_copy = pair.peer.lanes().traffic(Lane::Mm).zero_copy as usize;
            let direct = if library_memory { zero_copy } else { carried(&pair.peer, Lane::Cma) };
            assert!(direct >= bytes.len(), "{}", pair.peer.lanes());
            pair.sync();
        });
    }
}

#[test]
fn library_memory_is_one_copy_in_a_container_and_still_arrives_without_memfd() {
    for (scenario, direct) in [("container,seccomp-kill", true), ("userns,no-memfd", false)] {
        preferring_cma(2).confine_all(scenario).run(|rank| {
            let pair = Pair::join(rank);
            let mut buf = pair.worker.context().alloc(LARGE).unwrap();
            fill(1, &mut buf);
            let send = pair.peer.isend(1, buf);
            pair.expect(1, LARGE);
            finish([send]);
            let traffic = pair.peer.lanes().traffic(Lane::Mm);
            assert_eq!((traffic.sent, traffic.received), (LARGE as _, LARGE as _));
            assert_eq!(traffic.zero_copy, if direct { 2 * LARGE as u64 } else { 0 });
            pair.sync();
        });
    }
}
