//! A peer sees only what it was given, also where the kernel does less than it says.

use std::time::Instant;

use ucr::{Access, Lane, Match};
use ucr_testkit::{Ranks, Verdict, deny_when, fill, pattern};

use crate::common::{Warnings, mappings, using};
use crate::support::{LARGE, MOMENT, Pair, SMALL};

/// Sends a `Buf`, and checks whether the receiver was shown the heap that it lies in.
fn assert_heap_is_shown(ranks: Ranks, shown: bool) {
    ranks.run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            let mut sent = pair.worker.context().alloc(LARGE).unwrap();
            fill(1, &mut sent);
            pair.peer.send(1, &sent).unwrap();
        } else {
            pair.expect(1, LARGE);
            assert_eq!(mappings("ucr-heap").len(), usize::from(shown));
        }
        let traffic = pair.peer.lanes().traffic(Lane::Mm);
        assert_eq!((traffic.sent + traffic.received, traffic.zero_copy > 0), (LARGE as u64, shown));
        pair.sync();
    });
}

#[test]
fn the_heap_is_shown_to_the_same_user_in_any_container() {
    assert_heap_is_shown(using("mm", 2).confine_all("container"), true);
}

#[test]
#[ignore = "needs root"]
fn the_heap_is_shown_to_no_other_user() {
    // In a user namespace, the kernel reports every user that is not mapped as 65534.
    for (sender, receiver) in
        [("none", "other-uid"), ("other-uid", "none"), ("other-uid=65534,userns", "other-uid")]
    {
        assert_heap_is_shown(using("mm", 2).confine(0, sender).confine(1, receiver), false);
    }
    assert_heap_is_shown(using("mm", 2).confine_all("other-uid=65534,userns"), true);
}

#[test]
fn memory_is_not_shared_where_a_seal_is_accepted_and_not_enforced() {
    // This stands in for gVisor: adding seals reports success, and does nothing.
    using("mm", 2).run(|rank| {
        let pair = Pair::join(rank);
        deny_when(libc::SYS_fcntl, 1, libc::F_ADD_SEALS as u32, Verdict::Errno(0));
        let _buf = pair.worker.context().alloc(LARGE).unwrap();
        let _windows =
            [Access::READ, Access::all()].map(|it| pair.worker.window(LARGE, it).unwrap());
        assert_eq!((mappings("ucr-heap").len(), mappings("ucr-window").len()), (0, 1));
        pair.sync();
    });
}

#[test]
fn a_kernel_that_cannot_tell_what_is_acknowledged_is_not_taken_to_say_everything() {
    // This stands in for gVisor too, where asking for the unacknowledged bytes fails.
    using("tcp", 2).env("UCR_CLOSE_TIMEOUT", "100ms").run(|rank| {
        let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
        rank.barrier();
        if pair.sends() {
            deny_when(libc::SYS_ioctl, 1, libc::TIOCOUTQ as u32, Verdict::Errno(libc::ENOTTY));
            pair.peer.send(1, &pattern(1, SMALL)).unwrap();
            drop(pair);
            assert!(warnings.so_far()[0].contains("UCR_CLOSE_TIMEOUT"));
        }
        rank.barrier();
    });
}

#[test]
fn a_receive_that_gives_up_holds_nothing_that_its_sender_wrote_after_giving_up() {
    for (tls, from_heap) in [("sm", false), ("mm", true)] {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            let mut buffer = vec![0_u8; LARGE];
            if pair.sends() {
                let mut buf = pair.worker.context().alloc(LARGE).unwrap();
                let source = if from_heap { &mut buf[..] } else { &mut buffer[..] };
                pair.worker.scope(|scope| {
                    let _send = scope.isend(&pair.peer, 1, source);
                    pair.hear(1);
                    scope.cancel();
                });
                source.fill(0xEE);
                rank.tell(1, &[]);
                rank.hear(1);
                return pair.sync();
            }
            pair.await_arrival(Match::tag(1));
            rank.tell(0, &[]);
            rank.hear(0);
            // It matches before the withdrawal is read, and the sender does not answer meanwhile.
            pair.worker
                .recv_until(Match::tag(1), &mut buffer, Instant::now() + MOMENT)
                .unwrap_err();
            assert!(!buffer.contains(&0xEE));
            rank.tell(0, &[]);
            pair.worker.recv(Match::tag(1), &mut buffer).unwrap_err();
            assert!(!buffer.contains(&0xEE));
            pair.sync();
        });
    }
}
