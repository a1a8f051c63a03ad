//! Operations that fail: what a flush and a notification make of them, and what they leave behind.

use ucr::{Access, ErrorKind, Lane, Match, RemoteWindow};
use ucr_testkit::pattern;

use super::{MEMORIES, Memory, pass_key, share};
use crate::lanes::ranks;
use crate::support::{LARGE, Pair, SMALL, finish, kind};
use crate::threads::Side;

on_every_lane!(a_put_that_fails_unseen_withholds_notify_until_a_flush_reports_it);
on_every_lane!(shared => a_shared_put_that_fails_unseen_does_the_same);
between_processes!(
    a_get_that_crosses_a_close_does_not_fail_it,
    a_failed_get_holds_nothing_that_was_written_after_the_revocation
);

fn a_put_that_fails_unseen_withholds_notify_until_a_flush_reports_it(pair: &Pair, _: Lane) {
    let flushes: [fn(&RemoteWindow) -> ucr::Result<()>; 2] =
        [RemoteWindow::flush, |it| it.endpoint().flush()];
    for (memory, flush) in MEMORIES.into_iter().zip(flushes.into_iter().cycle()) {
        let (owned, remote) = share(pair, memory, SMALL, Access::all());
        drop(owned);
        pair.sync();
        if let Some(remote) = remote {
            let withheld =
                || assert_eq!(kind(remote.notify(1, "done").wait().0), ErrorKind::Access);
            // The put's window is gone, or its range is wrong.
            for offset in [0, SMALL] {
                drop(remote.iput(offset, vec![7_u8; SMALL]));
                withheld();
                withheld();
                assert_eq!(kind(flush(&remote)), ErrorKind::Access);
                flush(&remote).unwrap();
            }
            // Looking at the put comes too late for a notification that was asked for before.
            let (put, notified) = (remote.iput(0, vec![7_u8; SMALL]), remote.notify(1, "done"));
            assert_eq!(
                (kind(put.wait().0), kind(notified.wait().0)),
                (ErrorKind::Access, ErrorKind::Access)
            );
            assert_eq!(kind(remote.put(0, &[7_u8])), ErrorKind::Access);
            finish([remote.notify(2, "seen")]);
            flush(&remote).unwrap();
        }
        if pair.receives() {
            assert_eq!(pair.worker.recv_vec::<u8>(Match::any()).unwrap().1, b"seen");
        }
    }
}

fn a_shared_put_that_fails_unseen_does_the_same(side: &Side, _: Lane) {
    let window = side.worker.window(SMALL, Access::all()).wait().unwrap();
    side.peer.send(1, window.key().to_bytes()).wait().0.unwrap();
    let key = side.worker.recv_vec::<u8>(Match::tag(1)).wait().unwrap().1;
    let remote = side.peer.open(&ucr::Key::from_bytes(&key).unwrap()).wait().unwrap();
    assert_eq!(kind(remote.put(SMALL, "outside").wait().0), ErrorKind::Access);
    remote.flush().wait().unwrap();
    let unseen = remote.put(SMALL, "outside");
    assert_eq!(kind(remote.notify(2, "done").wait().0), ErrorKind::Access);
    drop(unseen);
    assert_eq!(kind(remote.flush().wait()), ErrorKind::Access);
    remote.flush().wait().unwrap();
    side.rank.barrier();
}

fn a_failed_get_holds_nothing_that_was_written_after_the_revocation(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let pair = Pair::join(rank);
        for len in [SMALL, LARGE] {
            let window =
                pair.receives().then(|| pair.worker.expose(pattern(1, len), Access::READ).unwrap());
            let remote = pass_key(&pair, window.as_ref().map(|it| it.key()))
                .map(|key| pair.peer.open(&key).unwrap());
            pair.sync();
            let mut private = window.map(|window| window.revoke());
            private.iter_mut().for_each(|bytes| bytes.fill(0xEE));
            pair.sync();
            if let Some(remote) = remote {
                let mut buffer = vec![0_u8; len];
                assert_eq!(kind(remote.get(0, &mut buffer)), ErrorKind::Access);
                assert!(!buffer.contains(&0xEE));
            }
            pair.sync();
            std::hint::black_box(private);
        }
    });
}

fn a_get_that_crosses_a_close_does_not_fail_it(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let pair = Pair::join(rank);
        let (_owned, remote) = share(&pair, Memory::Application, LARGE, Access::READ);
        rank.barrier();
        let close = pair.receives().then(|| pair.peer.iclose());
        rank.barrier();
        remote.inspect(|remote| _ = remote.get(0, &mut vec![0_u8; LARGE]));
        finish([pair.peer.closed()]);
        finish(close);
    });
}

#[test]
fn cancelling_a_later_put_does_not_withhold_a_notification() {
    ranks(Lane::Tcp, 2).run(|rank| {
        let pair = Pair::join(rank);
        let (_owned, remote) = share(&pair, Memory::Application, SMALL, Access::all());
        match remote {
            Some(remote) => {
                let requests = [remote.iput(0, "first"), remote.notify(1, "done")];
                remote.iput(0, "later").cancel();
                finish(requests);
            }
            None => assert_eq!(pair.worker.recv_vec::<u8>(Match::tag(1)).unwrap().1, b"done"),
        }
        pair.sync();
    });
}
