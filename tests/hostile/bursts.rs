//! What a burst has used goes back, and a worker that lacks memory says so.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucr::{Access, Block, ErrorKind, Match};
use ucr_testkit::{Ranks, usage};

use crate::common::{Warnings, using};
use crate::support::{MOMENT, Member, Pair, SMALL, finish, kind, verify};

#[test]
fn a_burst_of_requests_leaves_nothing_behind() {
    const COUNT: u64 = 100_000;
    using("mm", 2).run(|rank| {
        let (pair, before) = (Pair::join(rank), usage::heap());
        // One that is posted again and again must not keep the last place of a table.
        let mut standing = None;
        for is_unexpected in [false, true] {
            let receive = |tag| pair.post(Match::tag(tag), 8);
            let early: Vec<_> = (0..COUNT).filter(|_| !is_unexpected).filter_map(receive).collect();
            standing = receive(COUNT);
            pair.sync();
            let send = |tag| pair.peer.isend_sync(tag, ucr_testkit::pattern(tag, 8));
            let sends: Vec<_> = (0..COUNT).rev().filter(|_| pair.sends()).map(send).collect();
            pair.transfer(COUNT + 1, SMALL);
            let late = (0..COUNT).filter(|_| is_unexpected).filter_map(receive);
            (0..).zip(early.into_iter().chain(late)).for_each(|(tag, it)| verify(it, tag, 8));
            // Requests that are dropped leave their buffers with the worker.
            drop(sends);
            pair.peer.flush().unwrap();
            pair.sync();
        }
        ucr_testkit::eventually("the tables shrink", || {
            drop(standing.take());
            standing = pair.post(Match::tag(COUNT), 8);
            pair.linger(MOMENT);
            usage::heap().saturating_sub(before) < 1 << 20
        });
        pair.sync();
    });
}

#[test]
fn requests_that_are_given_up_do_not_pile_up_behind_one_that_waits() {
    using("tcp", 2).run(|rank| {
        let pair = Pair::join(rank);
        let window = pair.worker.window(8, Access::all()).unwrap();
        let keys = rank.allgather(&window.key().to_bytes());
        let remote =
            pair.peer.open(&ucr::Key::from_bytes(&keys[1 - rank.index()]).unwrap()).unwrap();
        pair.sync();
        rank.barrier();
        if pair.sends() {
            let stuck: Vec<_> =
                (0..2000).map(|_| pair.peer.isend(1, vec![0_u8; 1 << 16])).collect();
            let put = remote.iput(0, vec![1_u8]);
            let before = usage::heap();
            for _ in 0..50_000 {
                pair.peer.isend(2, "no").cancel();
                pair.peer.iflush().cancel();
                remote.iflush().cancel();
                pair.progress();
            }
            let grown = usage::heap().saturating_sub(before);
            assert!(grown < 200 << 10, "{grown} more bytes are allocated");
            pair.peer.abort().unwrap();
            drop((stuck, put));
        }
        rank.barrier();
    });
}

#[test]
fn full_batches_that_are_denied_one_after_another_are_no_abuse() {
    const BLOCKS: usize = 1 << 16;
    using("mm", 1).run(|_| {
        let (to_owner, to_reader) = crate::support::threadless::pair();
        let workers = [to_owner.worker(), to_reader.worker()];
        let blocks: Vec<_> =
            (0..BLOCKS).map(|at| Block { local: at, remote: at, len: 1 }).collect();
        let opened: Vec<_> = (0..6)
            .map(|_| {
                let window = to_reader.worker().expose(vec![1_u8; BLOCKS], Access::READ).unwrap();
                let open = to_owner.iopen(&window.key());
                crate::support::threadless::alternate(workers, || open.is_done());
                (window, open.wait().0.unwrap())
            })
            .collect();
        for (window, remote) in opened {
            let get = remote.iget_batch(&blocks, vec![0_u8; BLOCKS]);
            (0..15).for_each(|_| workers.iter().for_each(|worker| _ = worker.progress().unwrap()));
            drop(window);
            crate::support::threadless::alternate(workers, || get.is_done());
            assert_eq!(kind(get.wait().0), ErrorKind::Access);
        }
        assert!(to_owner.status().is_ok() && to_reader.status().is_ok());
    });
}

/// Leaves this process `bytes` more of address space.
fn limit_address_space(bytes: u64) {
    let used: u64 = usage::status("VmSize").trim_end_matches(" kB").parse().unwrap();
    let limit = Rlimit { current: Some((used << 10) + bytes), ..getrlimit(Resource::As) };
    setrlimit(Resource::As, limit).unwrap();
}

/// Ranks whose allocator takes its address space as it needs it, on the test's thread too.
fn with_one_arena(size: usize) -> Ranks {
    using("mm", size).env("MALLOC_ARENA_MAX", "1")
}

#[test]
fn a_worker_that_is_short_of_address_space_slows_its_senders_and_says_why() {
    const COUNT: u64 = 2000;
    const LEN: usize = 8193;
    with_one_arena(4).run(|rank| {
        let (warnings, member) = (Warnings::collect(), Member::join(rank));
        if rank.index() > 0 {
            let peer = member.connect(0);
            member.sync();
            member.hear(0);
            let send = |tag| peer.isend(tag, ucr_testkit::pattern(tag, LEN));
            finish((0..=COUNT).map(send).collect::<Vec<_>>());
            return member.sync();
        }
        let peers = [1, 2, 3].map(|rank| member.connect(rank));
        member.sync();
        limit_address_space(32 << 20);
        (1..4).for_each(|sender| rank.tell(sender, &[]));
        let receive = |tag, peer| {
            verify(
                member.worker.irecv(Match::tag(tag).from(peer), Vec::with_capacity(LEN)),
                tag,
                LEN,
            );
        };
        peers.iter().for_each(|peer| receive(COUNT, peer));
        peers.iter().for_each(|peer| (0..COUNT).for_each(|tag| receive(tag, peer)));
        assert!(
            matches!(&warnings.so_far()[..], [only] if only.contains("RLIMIT_AS")),
            "{:?}",
            warnings.so_far()
        );
        member.sync();
    });
}

#[test]
fn a_message_that_finds_no_memory_is_an_error() {
    with_one_arena(2).run(|rank| {
        let pair = Pair::join(rank);
        if pair.receives() {
            limit_address_space(256 << 10);
            rank.tell(0, &[]);
            let error = pair.worker.recv(Match::tag(2).from(&pair.peer), &mut [0_u8]).unwrap_err();
            setrlimit(Resource::As, Rlimit { current: None, maximum: None }).unwrap();
            assert_eq!(error.kind(), ErrorKind::Resource, "{error}");
            assert!(error.to_string().contains("RLIMIT_AS"), "{error}");
        } else {
            pair.hear(1);
            while pair.peer.send(1, &[0_u8; 8000]).is_ok() {}
        }
        pair.sync();
    });
}

#[test]
fn messages_that_fit_only_one_at_a_time_are_not_all_allocated() {
    using("mm", 1).run(|_| {
        let (sender, receiver) = crate::support::threadless::pair();
        let (len, workers) =
            (ucr::Headroom::measure().bytes() / 5 * 3, [sender.worker(), receiver.worker()]);
        // Nothing touches these pages, nor those of the receives: the sender stops before its first byte.
        let zeros = vec![0_u8; len];
        sender.worker().scope(|scope| {
            let _sends = [1, 2].map(|tag| scope.isend(&sender, tag, &zeros[..]));
            crate::support::threadless::alternate(workers, || {
                receiver.worker().peek(Match::tag(2)).unwrap().is_some()
            });
            let [first, second] =
                [1, 2].map(|tag| receiver.worker().irecv_vec::<u8>(Match::tag(tag)));
            assert!(!first.is_done() && second.is_done());
            assert_eq!(kind(second.wait().0), ErrorKind::Resource);
            _ = (sender.abort(), receiver.abort());
        });
    });
}
