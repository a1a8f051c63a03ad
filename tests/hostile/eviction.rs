//! After `close`, `abort` or `revoke`, a peer can no longer write this process's memory.

use ucr::{Access, Atomic, ErrorKind, Key, Lane, Match, Window};
use ucr_testkit::{Verdict, check, deny, pattern, usage};

use crate::common::{Warnings, mappings, preferring_cma, using};
use crate::support::{LARGE, Member, Pair, finish, kind};

fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.len()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_peer_that_was_stopped_in_a_put_writes_nothing_when_it_resumes() {
    const LEN: usize = 16 << 20;
    for aborts in [false, true] {
        using("sm", 2).env("UCR_CLOSE_TIMEOUT", "100ms").run(|rank| {
            let pair = Pair::join(rank);
            if pair.sends() {
                let remote = pair.peer.open(&Key::from_bytes(&pair.hear(1)).unwrap()).unwrap();
                let data = vec![6_u8; LEN];
                remote.put(0, &data).unwrap();
                rank.tell(1, &[]);
                while remote.put(0, &data).is_ok() {}
                return;
            }
            let window = pair.worker.window(LEN, Access::all()).unwrap();
            rank.tell(0, &window.key().to_bytes());
            pair.hear(0);
            rank.stop(0);
            if aborts { pair.peer.abort() } else { pair.peer.close() }.unwrap();
            assert!(contents(&window) == vec![6; LEN]);
            window.write(0, &pattern(1, LEN)).unwrap();
            rank.resume(0);
            rank.await_exit(0);
            check(1, &contents(&window));
        });
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_that_says_goodbye_and_keeps_its_mapping_writes_nothing() {
    using("sm", 2).confine(0, "other-uid").run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            let _remote = pair.peer.open(&Key::from_bytes(&pair.hear(1)).unwrap()).unwrap();
            let pages = mappings("ucr-window").remove(0);
            // SAFETY: with an old length of zero this only maps the pages once more, which the
            // library then cannot let go of.
            let start =
                unsafe { libc::mremap(pages.start as _, 0, pages.len(), libc::MREMAP_MAYMOVE) };
            assert_ne!(start, libc::MAP_FAILED);
            rank.tell(1, &[]);
            finish([pair.peer.closed()]);
            rank.hear(1);
            // SAFETY: the second mapping is writable, and is never unmapped.
            unsafe { start.cast::<u8>().write_bytes(0xEE, LARGE) };
            return;
        }
        let window = pair.worker.window(LARGE, Access::all()).unwrap();
        window.write(0, &pattern(1, LARGE)).unwrap();
        rank.tell(0, &window.key().to_bytes());
        pair.hear(0);
        pair.peer.close().unwrap();
        rank.tell(0, &[]);
        rank.await_exit(0);
        check(1, &contents(&window));
    });
}

#[test]
fn other_peers_lose_and_repeat_nothing_while_a_window_moves() {
    // Rank 1 counts in a window of rank 0, all the while that rank 0 evicts the other ranks.
    using("sm", 12).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let window = member.worker.window(LARGE, Access::all()).unwrap();
            (1..rank.size()).for_each(|other| rank.tell(other, &window.key().to_bytes()));
            (1..rank.size()).for_each(|other| drop(member.hear(other)));
            let count = || window.atomic(0, Atomic::Add(0_u64)).unwrap();
            for evicted in 2..rank.size() {
                member.connect(evicted).abort().unwrap();
                // The other peer goes on without any progress here.
                let before = count();
                while count() < before + 1000 {
                    std::thread::yield_now();
                }
                rank.tell(evicted, &[]);
            }
            rank.tell(1, &[]);
            return assert_eq!(rank.hear(1), count().to_le_bytes());
        }
        let remote = member.connect(0).open(&Key::from_bytes(&member.hear(0)).unwrap()).unwrap();
        rank.tell(0, &[]);
        if rank.index() > 1 {
            rank.hear(0);
            return assert!(remote.atomic(0, Atomic::Add(1_u64)).is_err());
        }
        let (mut count, mut read) = (0_u64, [0_u64]);
        while count % 4096 != 0 || rank.try_hear(0).is_none() {
            assert_eq!(remote.atomic(0, Atomic::Add(1_u64)).unwrap(), count);
            count += 1;
            remote.put(LARGE - 8, &[count]).unwrap();
            remote.get(LARGE - 8, &mut read).unwrap();
            assert_eq!(read, [count]);
        }
        assert_eq!(remote.endpoint().lanes().traffic(Lane::Mm).fallbacks, 0);
        rank.tell(0, &count.to_le_bytes());
    });
}

#[test]
fn a_peer_that_was_busy_through_many_moves_pins_no_copies_and_finds_each_window() {
    using("sm", 1).run(|rank| {
        let owner = Member::join(rank).worker;
        let windows = [(); 2].map(|()| owner.window(LARGE, Access::all()).unwrap());
        let open_both = || {
            let peer = owner.context().worker().unwrap().connect(owner.address()).unwrap();
            let opening = windows.each_ref().map(|window| peer.iopen(&window.key()));
            while !opening.iter().all(|request| request.is_done()) {
                owner.progress().and(peer.worker().progress()).unwrap();
            }
            opening.map(|request| request.wait().0.unwrap())
        };
        let busy = open_both();
        windows.iter().for_each(|window| window.write(0, &pattern(1, LARGE)).unwrap());
        for _ in 0..20 {
            let evicted = open_both();
            owner.connect(evicted[0].endpoint().worker().address()).unwrap().abort().unwrap();
            assert!(evicted[0].get(0, &mut [0_u8]).is_err());
        }
        let is_empty = |pages: std::ops::Range<usize>| {
            let mut resident = vec![0_u8; pages.len().div_ceil(4096)];
            // SAFETY: the range is mapped, and there is a byte for each of its pages.
            unsafe { libc::mincore(pages.start as _, LARGE, resident.as_mut_ptr()) };
            // A refused access may have touched the first page, and the seal's.
            resident.iter().filter(|&&page| page == 1).count() <= 2
        };
        assert_eq!(mappings("ucr-window").into_iter().filter(|it| is_empty(it.clone())).count(), 2);
        for (seed, (remote, window)) in (2..).zip(busy.iter().zip(&windows)) {
            let put = remote.iput(0, pattern(seed, LARGE));
            while !put.is_done() {
                owner.progress().and(remote.endpoint().worker().progress()).unwrap();
            }
            finish([put]);
            check(seed, &contents(window));
        }
        // By now it has mapped both again, and needs the owner no more.
        busy.iter().for_each(|remote| remote.put(0, &pattern(9, LARGE)).unwrap());
        windows.iter().for_each(|window| check(9, &contents(window)));
    });
}

#[test]
fn an_abort_that_cannot_move_a_window_says_so() {
    using("sm", 2).run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            let _remote = pair.peer.open(&Key::from_bytes(&pair.hear(1)).unwrap()).unwrap();
            rank.tell(1, &[]);
            return drop(rank.hear(1));
        }
        let window = pair.worker.window(LARGE, Access::all()).unwrap();
        rank.tell(0, &window.key().to_bytes());
        pair.hear(0);
        deny(&[libc::SYS_memfd_create], Verdict::Errno(libc::ENOMEM));
        assert_eq!(kind(pair.peer.abort()), ErrorKind::Resource);
        assert_eq!(kind(pair.peer.abort()), ErrorKind::Resource);
        drop(window);
        pair.peer.abort().unwrap();
        rank.tell(0, &[]);
    });
}

#[test]
fn abort_takes_a_buffer_back_from_a_sender_that_was_stopped_while_filling_it() {
    const LEN: usize = 256 << 20;
    // The receiver may not read the sender, so the sender does all of the copying.
    preferring_cma(2).confine(1, "seccomp-eperm").run(|rank| {
        let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
        if pair.sends() {
            assert_eq!(kind(pair.peer.send(1, &vec![7_u8; LEN])), ErrorKind::PeerLost);
            return warnings.assert_none();
        }
        pair.await_arrival(Match::tag(1));
        let (buffer, before) = (Vec::<u8>::with_capacity(LEN), usage::resident());
        let receive = pair.worker.irecv(Match::tag(1), buffer);
        // The buffer's pages become resident as the sender writes them.
        while usage::resident() < before + LEN / 32 {
            std::thread::yield_now();
        }
        rank.stop(0);
        pair.peer.abort().unwrap();
        assert!(receive.is_done());
        let (result, mut buffer) = receive.wait();
        assert_eq!(kind(result), ErrorKind::Closed);
        buffer.resize(LEN, 1);
        rank.resume(0);
        rank.await_exit(0);
        assert!(buffer[..] == vec![1; LEN]);
    });
}
