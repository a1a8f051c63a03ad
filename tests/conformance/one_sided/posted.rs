//! Posted one-sided operations, and what tells of puts that get no reply.

use ucr::{Access, Atomic, ErrorKind, Lane, Match, RemoteWindow};
use ucr_testkit::{check, pattern};

use super::{MEMORIES, Memory, OWNED, on_each_memory, share};
use crate::lanes::{assert_carried, message_lane, ranks};
use crate::support::posts::{Posts, Ticket};
use crate::support::{LARGE, Pair, SMALL, finish, kind};

on_every_lane!(
    gets_and_atomics_end_as_completions,
    a_flush_or_a_fence_waits_for_posted_puts,
    a_notification_follows_posted_puts,
);
// A denied RDMA write ends the rc link, which the tests of failover cover.
on_every_lane!(but_rc => a_posted_put_to_a_revoked_window_fails_one_flush);
between_processes!(a_close_waits_for_posted_puts_and_tells_of_a_denied_one);

fn put(posts: &Posts, remote: &RemoteWindow, seed: u64, len: usize) -> Ticket {
    // SAFETY: the ticket keeps the bytes.
    posts.start(pattern(seed, len), |start, token| unsafe { remote.post_put(0, start, len, token) })
}

fn get(posts: &Posts, remote: &RemoteWindow, len: usize) -> Ticket {
    // SAFETY: the ticket keeps the bytes.
    posts.start(vec![0; len], |start, token| unsafe { remote.post_get(0, start, len, token) })
}

fn gets_and_atomics_end_as_completions(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    let first = u64::from_le_bytes(pattern(OWNED, 8).try_into().unwrap());
    let reach = |remote: &RemoteWindow, _| {
        for len in [SMALL, LARGE] {
            let ended = posts.wait(get(&posts, remote, len));
            ended.result.unwrap();
            check(OWNED, &ended.bytes);
        }
        let add = |_, token| remote.post_atomic(0, Atomic::Add(1_u64), token);
        assert_eq!(posts.wait(posts.start(Vec::new(), add)).received.tag, first);
        assert_eq!(kind(remote.post_atomic(1, Atomic::Add(1_u64), 0)), ErrorKind::InvalidInput);
    };
    let inspect = |bytes: &[u8]| assert_eq!(bytes[..8], (first + 1).to_le_bytes());
    on_each_memory(pair, LARGE, Access::all(), reach, inspect);
}

fn a_flush_or_a_fence_waits_for_posted_puts(pair: &Pair, lane: Lane) {
    let posts = Posts::new(&pair.worker);
    let flushes: [fn(&RemoteWindow); 3] = [
        |remote| remote.flush().unwrap(),
        |remote| remote.endpoint().flush().unwrap(),
        |remote| finish([remote.endpoint().worker().iflush_windows()]),
    ];
    for memory in [Memory::Library, Memory::Application] {
        let (owned, remote) = share(pair, memory, LARGE, Access::all());
        for (seed, (flush, len)) in (1..).zip(flushes.iter().zip([LARGE, SMALL, SMALL])) {
            if let Some(remote) = &remote {
                posts.finish([put(&posts, remote, seed, len)]);
                flush(remote);
                pair.rank.tell(pair.rank.size() - 1, &[]);
            }
            if let Some(owned) = &owned {
                pair.hear(0);
                check(seed, &owned.bytes()[..len]);
            }
            pair.sync();
        }
        if let Some(remote) = &remote {
            let sent = put(&posts, remote, 9, LARGE);
            remote.fence();
            check(9, &posts.wait(get(&posts, remote, LARGE)).bytes);
            posts.finish([sent]);
            assert_carried(pair, message_lane(lane), 2 * LARGE);
        }
        pair.sync();
    }
}

fn a_notification_follows_posted_puts(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    for memory in MEMORIES {
        let (owned, remote) = share(pair, memory, LARGE, Access::all());
        let started = remote.as_ref().map(|it| (put(&posts, it, 1, LARGE), it.notify(7, "done")));
        if let Some(owned) = &owned {
            pair.worker.recv_vec::<u8>(Match::tag(7)).unwrap();
            check(1, &owned.bytes());
        }
        if let Some((sent, notification)) = started {
            posts.finish([sent]);
            finish([notification]);
        }
        pair.sync();
    }
}

fn a_posted_put_to_a_revoked_window_fails_one_flush(pair: &Pair, _: Lane) {
    let posts = Posts::new(&pair.worker);
    let (owned, remote) = share(pair, Memory::Application, SMALL, Access::all());
    drop(owned);
    pair.sync();
    let reports: [fn(&RemoteWindow) -> ucr::Result<()>; 4] = [
        RemoteWindow::flush,
        |remote| remote.endpoint().flush(),
        |remote| remote.endpoint().worker().iflush_windows().wait().0,
        |remote| remote.notify(7, "done").wait().0.or_else(|_| remote.flush()),
    ];
    for (index, report) in reports.iter().enumerate() {
        let Some(remote) = &remote else { break };
        println!("report {index}");
        posts.finish([put(&posts, remote, 1, SMALL)]);
        assert_eq!(kind(report(remote)), ErrorKind::Access);
        pair.peer.flush().unwrap();
    }
    pair.sync();
    assert_eq!(pair.worker.probe(Match::tag(7)).unwrap(), None);
}

fn a_close_waits_for_posted_puts_and_tells_of_a_denied_one(lane: Lane) {
    for revokes in [false, true].into_iter().filter(|&revokes| !revokes || lane != Lane::Rc) {
        ranks(lane, 2).run(|rank| {
            let pair = Pair::join(rank);
            let (owned, remote) = share(&pair, Memory::Application, LARGE, Access::all());
            let (owned, posts) = (owned.filter(|_| !revokes), Posts::new(&pair.worker));
            pair.sync();
            if let Some(remote) = &remote {
                posts.finish([put(&posts, remote, 1, LARGE)]);
                let closed = pair.peer.close().map_err(|error| error.kind());
                assert_eq!(closed, if revokes { Err(ErrorKind::Access) } else { Ok(()) });
            }
            pair.sync();
            owned.inspect(|owned| check(1, &owned.bytes()));
        });
    }
}
