//! Keys to a part of a window.

use ucr::{Access, Atomic, ErrorKind, Key, Lane, RemoteWindow, Subwindow};
use ucr_testkit::{check, pattern, usage};

use super::{MEMORIES, Memory, OWNED, create, hear_key, open, pass_key, share};
use crate::lanes::ranks;
use crate::support::{LARGE, Member, Pair, SMALL, kind};
use crate::threads::Side;

on_every_lane!(
    a_subwindow_reaches_only_its_bytes_with_only_its_rights,
    a_revoked_subwindow_reaches_nothing_and_the_other_keys_go_on,
    revoking_a_window_revokes_its_subwindows,
);
on_every_lane!(shared => a_progress_thread_gives_and_takes_back_a_subwindow);
between_processes!(a_subwindow_follows_its_window_when_another_peer_is_shut_out);

/// Not at the start of a page, so that a way which works by pages would show.
const START: usize = 24;

fn get(remote: &RemoteWindow) -> ucr::Result<Vec<u8>> {
    let (result, bytes) = remote.iget(0, vec![0_u8; remote.len()]).wait();
    result.map(|()| bytes)
}

#[track_caller]
fn assert_revoked(remote: &RemoteWindow) {
    let mut bytes = vec![0_u8; remote.len()];
    assert_eq!(kind(remote.get(0, &mut bytes)), ErrorKind::Access);
    assert!(bytes.iter().all(|&byte| byte == 0));
    assert_eq!(kind(remote.put(0, &bytes)), ErrorKind::Access);
    assert_eq!(kind(remote.atomic(0, Atomic::Swap(1_u64))), ErrorKind::Access);
}

fn a_subwindow_reaches_only_its_bytes_with_only_its_rights(pair: &Pair, lane: Lane) {
    for (memory, len) in MEMORIES.into_iter().flat_map(|it| [(it, SMALL), (it, LARGE)]) {
        let window = pair.receives().then(|| create(&pair.worker, memory, len + 64, Access::all()));
        let part = |access| window.as_ref().map(|it| it.part(START..START + len, access).unwrap());
        let parts = [part(Access::READ), part(Access::all())];
        let [read_key, full_key] =
            parts.each_ref().map(|it| pass_key(pair, it.as_ref().map(Subwindow::key)));
        let mut model = pattern(OWNED, len + 64);
        if let Some((read_key, full_key)) = read_key.zip(full_key) {
            let [reader, writer] = [&read_key, &full_key].map(|key| pair.peer.open(key).unwrap());
            assert_eq!((reader.len(), reader.access(), writer.as_ptr()), (len, Access::READ, None));
            let before = pair.peer.lanes().traffic(lane).received;
            assert!(get(&reader).unwrap() == model[START..][..len]);
            assert!(pair.peer.lanes().traffic(lane).received >= before + len as u64);

            // A peer that claims more gets past its own side's checks, and meets the owner's.
            let claim = |key: &Key| pair.peer.open_lazily(key, len + 8, Access::all());
            for _ in 0..2 {
                assert_eq!(kind(claim(&read_key).put(0, &[0_u8])), ErrorKind::Access);
                assert_eq!(
                    kind(claim(&read_key).atomic(0, Atomic::Swap(0_u64))),
                    ErrorKind::Access
                );
                assert_eq!(kind(claim(&full_key).put(len, &[0_u8])), ErrorKind::Access);
                assert_eq!(kind(claim(&full_key).get(len, &mut [0_u8])), ErrorKind::Access);
            }
            writer.put(0, &pattern(1, len)).unwrap();
            writer.atomic(8, Atomic::Swap(0_u64)).unwrap();
        }
        pair.sync();
        model[START..][..len].copy_from_slice(&pattern(1, len));
        model[START + 8..][..8].fill(0);
        window.inspect(|window| assert!(window.bytes() == model, "{memory:?}"));
    }
}

fn a_revoked_subwindow_reaches_nothing_and_the_other_keys_go_on(pair: &Pair, _: Lane) {
    for (memory, len) in MEMORIES.into_iter().flat_map(|it| [(it, SMALL), (it, LARGE)]) {
        let window = pair.receives().then(|| create(&pair.worker, memory, len, Access::all()));
        let part = || window.as_ref().map(|it| it.part(START..len, Access::all()).unwrap());
        let (revoked, kept) = (part(), part());
        let [former, other] =
            [&revoked, &kept].map(|it| open(pair, it.as_ref().map(Subwindow::key)));
        let whole = open(pair, window.as_ref().map(|it| it.key()));
        let key = pass_key(pair, revoked.as_ref().map(Subwindow::key));
        former.iter().for_each(|remote| drop(get(remote).unwrap()));
        pair.sync();
        revoked.into_iter().for_each(Subwindow::revoke);
        pair.sync();
        if let (Some(former), Some(other), Some(whole), Some(key)) = (former, other, whole, key) {
            assert_revoked(&former);
            assert_eq!(kind(pair.peer.open(&key)), ErrorKind::Access);
            check(OWNED, &get(&whole).unwrap());
            whole.put(START, &pattern(1, len - START)).unwrap();
            check(1, &get(&other).unwrap());
        }
        pair.sync();
    }
}

fn revoking_a_window_revokes_its_subwindows(pair: &Pair, _: Lane) {
    for memory in MEMORIES {
        let (window, _) = share(pair, memory, LARGE, Access::all());
        let part = window.as_ref().map(|it| it.part(START..LARGE, Access::all()).unwrap());
        let remote = open(pair, part.as_ref().map(Subwindow::key));
        drop(window);
        let successor = pair.receives().then(|| create(&pair.worker, memory, LARGE, Access::all()));
        pair.sync();
        remote.inspect(assert_revoked);
        pair.sync();
        successor.inspect(|window| check(OWNED, &window.bytes()));
    }
}

fn a_subwindow_follows_its_window_when_another_peer_is_shut_out(lane: Lane) {
    ranks(lane, 3).run(|rank| {
        let member = Member::join(rank);
        for len in [SMALL, LARGE] {
            if rank.index() == 0 {
                let window = create(&member.worker, Memory::Library, len, Access::all());
                let part = window.part(START..len, Access::all()).unwrap();
                rank.tell(1, &part.key().to_bytes());
                rank.tell(2, &window.key().to_bytes());
                member.sync();
                member.connect(2).abort().unwrap();
                window.apply(START, Atomic::Swap(7));
                member.sync();
                member.sync();
                check(1, &window.bytes()[START..]);
                continue;
            }
            let remote = member.connect(0).open(&hear_key(&member, 0)).unwrap();
            member.sync();
            member.sync();
            if rank.index() == 1 {
                assert_eq!(get(&remote).unwrap()[..8], 7_u64.to_ne_bytes());
                remote.put(0, &pattern(1, len - START)).unwrap();
            } else {
                remote.endpoint().closed().wait().0.unwrap_err();
            }
            member.sync();
        }
    });
}

fn a_progress_thread_gives_and_takes_back_a_subwindow(side: &Side, _: Lane) {
    let window = side.worker.expose(pattern(1, SMALL), Access::all()).wait().unwrap();
    let part = window.subwindow(START..32, Access::READ).wait().unwrap();
    let keys = side.rank.allgather(&part.key().to_bytes());
    let key = Key::from_bytes(&keys[side.rank.size() - 1 - side.rank.index()]).unwrap();
    let remote = side.peer.open(&key).wait().unwrap();
    assert_eq!(remote.get(0, vec![0_u8; 8]).wait().1, pattern(1, SMALL)[START..32]);
    side.rank.barrier();
    part.revoke().wait().unwrap();
    side.rank.barrier();
    assert_eq!(kind(remote.get(0, vec![0_u8; 8]).wait().0), ErrorKind::Access);
}

#[test]
fn a_subwindow_has_no_byte_or_right_that_its_window_lacks() {
    let worker = ucr::Context::new().unwrap().worker().unwrap();
    let window = worker.window(64, Access::READ | Access::ATOMIC).unwrap();
    assert_eq!(kind(window.subwindow(.., Access::WRITE)), ErrorKind::Access);
    assert_eq!(kind(window.subwindow(..=64, Access::READ)), ErrorKind::Access);
    assert_eq!(kind(window.subwindow(65.., Access::READ)), ErrorKind::Access);
    assert_eq!(kind(window.subwindow(..=usize::MAX, Access::READ)), ErrorKind::Access);
    assert_eq!(kind(window.subwindow(window.len()..8, Access::READ)), ErrorKind::InvalidInput);
    assert_eq!(kind(window.subwindow(4.., Access::ATOMIC)), ErrorKind::InvalidInput);
    assert!(window.subwindow(64.., Access::READ).unwrap().is_empty());
}

#[test]
fn a_small_window_gives_its_file_back_with_its_last_subwindow() {
    ranks(Lane::Mm, 1).run(|rank| {
        let window = create(&Member::join(rank).worker, Memory::Library, SMALL, Access::all());
        let before = usage::descriptors();
        let [first, second] = [(); 2].map(|()| window.part(0..8, Access::READ).unwrap());
        first.revoke();
        assert_eq!(usage::descriptors(), before + 1);
        second.revoke();
        assert_eq!(usage::descriptors(), before);
        check(OWNED, &window.bytes());
    });
}
