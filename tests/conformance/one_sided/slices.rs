//! A window's owner works on its memory as a slice.

use ucr::{Access, Atomic, Block, Context, ErrorKind, Lane, Match, Subwindow};
use ucr_testkit::{check, fill, pattern};

use super::{MEMORIES, Memory, OWNED, create, hear_key, open, share};
use crate::lanes::{message_lane, ranks};
use crate::support::{LARGE, Member, Pair, SMALL, kind};
use crate::threads::Side;

on_every_lane!(
    no_key_writes_a_slice_and_all_do_again_afterwards,
    peers_read_a_window_while_its_owner_changes_the_slice,
    a_window_that_was_opened_during_a_borrow_is_reached_directly_afterwards,
    a_put_that_crosses_a_slice_fails_although_its_end_lies_outside,
);
on_every_lane!(shared => a_progress_thread_lends_a_slice);
between_processes!(a_slice_stands_still_under_a_peer_that_never_stops_writing);

/// Has the sender hear of all that the owner has done so far, as a program's own messages would.
fn announce(pair: &Pair) {
    if pair.receives() {
        pair.peer.send(1, &[0_u8]).unwrap();
    }
    if pair.sends() {
        pair.worker.recv(Match::tag(1), &mut [0_u8]).unwrap();
    }
}

fn no_key_writes_a_slice_and_all_do_again_afterwards(pair: &Pair, _: Lane) {
    for (memory, len) in MEMORIES.into_iter().flat_map(|it| [(it, SMALL), (it, LARGE)]) {
        let (mut window, whole) = share(pair, memory, len, Access::all());
        let part = window.as_ref().map(|it| it.part(8..len, Access::all()).unwrap());
        let remotes = whole.zip(open(pair, part.as_ref().map(Subwindow::key)));
        for round in 1..=3 {
            let mut slice = window.as_mut().map(|it| it.borrow(16..len));
            slice.iter_mut().for_each(|slice| fill(round, slice));
            announce(pair);
            for remote in remotes.iter().flat_map(|(whole, part)| [whole, part]) {
                let refusal = remote.put(16, &vec![0_u8; remote.len() - 16]).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::Access, "{memory:?}");
                assert!(refusal.to_string().contains("as a slice"), "{refusal}");
                assert_eq!(kind(remote.atomic(16, Atomic::Swap(0_u64))), ErrorKind::Access);
                remote.put(0, &[round]).unwrap();
            }
            pair.sync();
            slice.inspect(|slice| check(round, slice));
            announce(pair);
            if let Some((whole, part)) = &remotes {
                whole.put(16, &[!round]).unwrap();
                part.put(16, &[round << 8]).unwrap();
            }
            pair.sync();
            let words = [round, round, !round, round << 8].map(u64::to_ne_bytes).concat();
            window.iter().for_each(|window| assert_eq!(window.bytes()[..32], words));
        }
    }
}

fn peers_read_a_window_while_its_owner_changes_the_slice(pair: &Pair, _: Lane) {
    for (memory, access) in
        MEMORIES.into_iter().flat_map(|it| [(it, Access::READ), (it, Access::all())])
    {
        let (mut window, remote) = share(pair, memory, LARGE, access);
        let mut slice = window.as_mut().map(|it| it.borrow(0..LARGE));
        slice.iter().for_each(|slice| check(OWNED, slice));
        for seed in 1..=2 {
            slice.iter_mut().for_each(|slice| fill(seed, slice));
            announce(pair);
            if let Some(remote) = &remote {
                let (result, bytes) = remote.iget(0, vec![0_u8; LARGE]).wait();
                result.unwrap();
                check(seed, &bytes);
            }
            pair.sync();
        }
    }
}

fn a_window_that_was_opened_during_a_borrow_is_reached_directly_afterwards(
    pair: &Pair,
    lane: Lane,
) {
    for (len, access) in [(SMALL, Access::READ), (SMALL, Access::all()), (LARGE, Access::all())] {
        let mut window =
            pair.receives().then(|| create(&pair.worker, Memory::Library, len, access));
        let key = window.as_ref().map(|it| it.key());
        let mut slice = window.as_mut().map(|it| it.borrow(0..len));
        let remote = open(pair, key);
        remote.iter().for_each(|remote| assert_eq!(remote.as_ptr(), None));
        pair.sync();
        slice.iter_mut().for_each(|slice| fill(1, slice));
        drop(slice);
        announce(pair);
        if let Some(remote) = remote {
            let (zero_copy, mut bytes) =
                (|| pair.peer.lanes().traffic(message_lane(lane)).zero_copy, vec![0; len]);
            let before = zero_copy();
            loop {
                remote.get(0, &mut bytes).unwrap();
                check(1, &bytes);
                if zero_copy() > before || !matches!(message_lane(lane), Lane::Mm | Lane::Rc) {
                    break;
                }
                pair.progress();
            }
        }
        pair.sync();
    }
}

fn a_put_that_crosses_a_slice_fails_although_its_end_lies_outside(pair: &Pair, _: Lane) {
    let (mut window, remote) = share(pair, Memory::Application, LARGE, Access::all());
    let slice = window.as_mut().map(|it| it.borrow(0..8));
    announce(pair);
    if let Some(remote) = remote {
        let data = pattern(1, LARGE);
        let blocks = [0, 64].map(|at| Block { local: at, remote: at, len: 8 });
        assert_eq!(kind(remote.iput_batch(&blocks, data.clone()).wait().0), ErrorKind::Access);
        // SAFETY: the data outlives the flush, which the put does not outlast.
        unsafe { remote.post_put(0, data.as_ptr(), LARGE, 1) }.unwrap();
        assert_eq!(kind(remote.flush()), ErrorKind::Access);
    }
    pair.sync();
    drop(slice);
    window.inspect(|window| check(OWNED, &window.bytes()));
}

fn a_slice_stands_still_under_a_peer_that_never_stops_writing(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let (remote, mut added) =
                (member.connect(1).open(&hear_key(&member, 1)).unwrap(), 0_u64);
            while rank.try_hear(1).is_none() {
                let outcomes = [
                    remote.put(8, &[added; 512]),
                    remote.atomic(0, Atomic::Add(1_u64)).map(|_| added += 1),
                ];
                for error in outcomes.into_iter().filter_map(Result::err) {
                    let is_cut_off = lane == Lane::Rc && error.kind() == ErrorKind::OutcomeUnknown;
                    assert!(error.kind() == ErrorKind::Access || is_cut_off, "{error}");
                }
            }
            return rank.tell(1, &added.to_le_bytes());
        }
        let mut window = member.worker.window(8 + 4096, Access::all()).unwrap();
        rank.tell(0, &window.key().to_bytes());
        for _ in 0..20 {
            let count = || window.atomic(0, Atomic::Add(0_u64)).unwrap();
            let before = count();
            while count() < before + 3 {
                member.progress();
            }
            let words = window.slice::<u64>(..).unwrap();
            let copy = words.to_vec();
            (0..200).for_each(|_| member.progress());
            assert!(*std::hint::black_box(&*words) == copy);
        }
        rank.tell(0, &[]);
        // No addition was lost in a move, and none that failed took effect.
        assert_eq!(member.hear(0), window.slice::<u8>(..8).unwrap()[..]);
    });
}

#[test]
fn a_peer_that_has_mapped_a_window_cannot_store_to_a_slice_and_needs_no_help_afterwards() {
    ranks(Lane::Mm, 2).run(|rank| {
        let pair = Pair::join(rank);
        for len in [SMALL, LARGE] {
            let (mut window, remote) = share(&pair, Memory::Library, len, Access::all());
            let start = remote.as_ref().map(|it| it.as_ptr().unwrap());
            rank.barrier();
            let slice = window.as_mut().map(|it| it.borrow(0..len));
            rank.barrier();
            // SAFETY: the mapping is writable, and lives as long as the handle.
            start.inspect(|start| unsafe { start.write_bytes(0xEE, len) });
            rank.barrier();
            slice.inspect(|slice| check(OWNED, slice));
            rank.barrier();
            remote.inspect(|remote| remote.put(0, &pattern(1, len)).unwrap());
            rank.barrier();
            window.inspect(|window| check(1, &window.bytes()));
        }
    });
}

fn a_progress_thread_lends_a_slice(side: &Side, _: Lane) {
    let window = side.worker.window(24, Access::all()).wait().unwrap();
    let count = |numbers: &mut [u64]| {
        numbers.iter_mut().zip(1..).for_each(|(number, value)| *number = value);
        Ok(())
    };
    window.with_slice(8.., count).wait().unwrap();
    let keys = side.rank.allgather(&window.key().to_bytes());
    let key = ucr::Key::from_bytes(&keys[side.rank.size() - 1 - side.rank.index()]).unwrap();
    let remote = side.peer.open(&key).wait().unwrap();
    remote.put_pages(&[0], vec![vec![9_u64]]).wait().0.unwrap();
    assert_eq!(remote.get(0, vec![0_u64; 3]).wait().1, [9, 1, 2]);
    side.rank.barrier();
}

#[test]
fn a_slice_needs_bytes_of_the_window_that_suit_its_type() {
    let mut window = Context::new().unwrap().worker().unwrap().window(64, Access::all()).unwrap();
    assert_eq!(kind(window.slice::<u8>(..65)), ErrorKind::Access);
    assert_eq!(kind(window.slice::<u64>(4..12)), ErrorKind::InvalidInput);
    assert_eq!(kind(window.slice::<u64>(..12)), ErrorKind::InvalidInput);
    assert_eq!(kind(window.slice::<[u8; 0]>(..)), ErrorKind::InvalidInput);
    assert!(window.slice::<u64>(3..3).unwrap().is_empty());
}
