//! Windows that are opened by their first operation, and the calls that need no window at hand.

use ucr::{Access, Atomic, ErrorKind, Lane, Region};
use ucr_testkit::{check, pattern};

use super::pass_key;
use crate::support::{LARGE, Pair, SMALL, finish, kind};

on_every_lane!(
    a_lazy_window_keeps_its_operations_in_order_and_is_then_mapped,
    a_lazy_window_gets_no_more_than_its_key_allows,
    a_context_counts_the_traffic_of_all_its_workers,
);

fn region(pair: &Pair, len: usize, access: Access) -> Option<Region> {
    pair.receives().then(|| pair.worker.context().region(len, access).unwrap())
}

fn a_lazy_window_keeps_its_operations_in_order_and_is_then_mapped(pair: &Pair, lane: Lane) {
    let region = region(pair, LARGE, Access::all());
    if let Some(key) = pass_key(pair, region.as_ref().map(Region::key)) {
        let remote = pair.peer.open_lazily(&key, LARGE, Access::all());
        assert_eq!((remote.as_ptr(), remote.try_put(0, &[1_u8]).unwrap()), (None, false));
        drop(remote.iput(0, pattern(1, LARGE)));
        pair.worker.fence_windows();
        let get = remote.iget(0, vec![0_u8; LARGE]);
        finish([pair.peer.iflush_windows()]);
        assert!(get.is_done());
        check(1, &get.wait().1);
        assert_eq!(remote.as_ptr().is_some(), matches!(lane, Lane::Mm | Lane::Cma));

        let (is_stored, mut first) = (remote.try_put(0, &pattern(2, SMALL)).unwrap(), [0; SMALL]);
        assert!(is_stored || remote.as_ptr().is_none());
        remote.get(0, &mut first).unwrap();
        check(if is_stored { 2 } else { 1 }, &first);
        assert_eq!(kind(remote.try_put(LARGE, &[1_u8])), ErrorKind::Access);
    }
    pair.sync();
}

fn a_lazy_window_gets_no_more_than_its_key_allows(pair: &Pair, _: Lane) {
    let region = region(pair, SMALL, Access::READ | Access::WRITE);
    let key = pass_key(pair, region.as_ref().map(Region::key));
    if let Some(key) = &key {
        let too_long = pair.peer.open_lazily(key, LARGE, Access::WRITE);
        too_long.put(0, &[1_u8]).unwrap();
        assert_eq!(kind(too_long.put(LARGE - 1, &[1_u8])), ErrorKind::Access);
        let too_free = pair.peer.open_lazily(key, SMALL, Access::all());
        assert_eq!(kind(too_free.atomic(0, Atomic::Add(1_u32))), ErrorKind::Access);
        assert_eq!((too_long.as_ptr(), too_free.as_ptr()), (None, None));
    }
    pair.sync();
    drop(region);
    pair.sync();
    if let Some(key) = &key {
        let revoked = pair.peer.open_lazily(key, SMALL, Access::READ);
        assert_eq!(kind(revoked.get(0, &mut [0_u8])), ErrorKind::Access);
    }
    pair.sync();
}

fn a_context_counts_the_traffic_of_all_its_workers(pair: &Pair, _: Lane) {
    let context = pair.worker.context().clone();
    let sent_to_self = move || {
        let all = context.traffic().unwrap();
        all.into_iter().find(|&(lane, _)| lane == Lane::Loopback).unwrap().1.sent
    };
    let (before, worker) = (sent_to_self(), pair.worker.context().worker().unwrap());
    let peer = worker.connect(worker.address()).unwrap();
    peer.send(1, &[0_u8; 100]).unwrap();
    assert_eq!(std::thread::spawn(sent_to_self.clone()).join().unwrap(), before + 100);
    peer.close().unwrap();
    drop(peer);
    assert_eq!(sent_to_self(), before + 100);
    drop(worker);
    assert_eq!(sent_to_self(), before + 100);
    pair.sync();
}
